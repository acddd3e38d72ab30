# BENCH_FLAGS picks scenarios, runtimes and counts: see `bin/bench -help`.
CRUN_PREFIX := $(CURDIR)/bin/crun

.PHONY: bench
bench: test-rig $(if $(shell command -v micromamba),$(CRUN_PREFIX)/bin/crun)
	go build -o bin/bench ./test/bench
	@PATH="$(CRUN_PREFIX)/bin:$$PATH" bin/bench $(BENCH_FLAGS)

# Debian's crun is too old for this containerd.
$(CRUN_PREFIX)/bin/crun:
	micromamba create -y -q -p $(CRUN_PREFIX) -c conda-forge crun=1.27
