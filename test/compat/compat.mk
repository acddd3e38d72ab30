# Older releases of containerd, oldest first. Each is pinned by a module in test/compat.
OLDER_RELEASES := 1.7 2.2
OLDER_DIRS := $(OLDER_RELEASES:%=$(CURDIR)/bin/containerd-%)
OLDER_TESTS := $(OLDER_RELEASES:%=test-compat-%)

.PHONY: test-compat test-compat-current test-compat-upgrade $(OLDER_TESTS)

$(OLDER_TESTS) test-compat-current: TEST_TIMEOUT = $(if $(filter 1,$(TEST_SOAK)),3h,10m)

# One after another, even under -j: the suites hold time bounds.
test-compat: test-rig
	@$(MAKE) --no-print-directory -j1 test-compat-upgrade $(OLDER_TESTS) test-compat-current

test-compat-upgrade: $(OLDER_DIRS:%=%/containerd) test-rig
	TEST_OLDER_TOOLS=$(subst $() ,:,$(OLDER_DIRS)) $(GO_TEST) ./test/compat

$(OLDER_TESTS): test-compat-%: $(CURDIR)/bin/containerd-%/containerd test-rig
	TEST_TOOLS=$(<D):$(TEST_TOOLS) $(GO_TEST) ./test/e2e

test-compat-current: test-rig
	$(GO_TEST) ./test/e2e

# runc and cri-tools are not built again: they come from TEST_TOOLS.
$(CURDIR)/bin/containerd-%/containerd: test/compat/containerd-%/go.mod
	@echo "Building containerd $* into $(@D); the first time takes a few minutes."
	CGO_ENABLED=0 go -C $(<D) build -ldflags '-s -w' -tags no_btrfs,no_devmapper,no_zfs,no_aufs -o $(@D)/ tool
	touch $@
