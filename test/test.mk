# The test rig: containerd and its tools, the programs that go into test images, and the suites.

# TEST_TOOLS lists the directories that hold containerd and its tools, the first match winning.
# The last one is built here; put another release of containerd in front of it to test that.
TEST_TOOLS ?= $(CURDIR)/bin/tools
export TEST_TOOLS
TOOLS_DIR := $(lastword $(subst :, ,$(TEST_TOOLS)))

# The stamp is named for the pinned versions, so checkouts with equal pins can share one build.
TOOLS_STAMP := $(TOOLS_DIR)/.built-$(firstword $(shell cksum test/tools/go.mod))
CONTAINERD_CMD := github.com/containerd/containerd/v2/cmd

.PHONY: test-packages test-tools test-programs test-rig

test-packages:
	@test/tools/install-packages gcc libc6-dev pkg-config libseccomp-dev busybox-static containernetworking-plugins iptables

test-tools: $(TOOLS_STAMP)

# runc and the stock shim are linked as their releases are, because the benchmark times them.
$(TOOLS_STAMP): | test-packages
	@echo "Building containerd, runc and cri-tools into $(TOOLS_DIR); the first time takes a few minutes."
	go -C test/tools build -ldflags '-s -w' -tags no_btrfs,no_devmapper,no_zfs -o $(TOOLS_DIR)/ \
		$(CONTAINERD_CMD)/containerd $(CONTAINERD_CMD)/ctr sigs.k8s.io/cri-tools/cmd/crictl
	CGO_ENABLED=0 go -C test/tools build -ldflags '-s -w' -tags no_grpc -o $(TOOLS_DIR)/ $(CONTAINERD_CMD)/containerd-shim-runc-v2
	go -C test/tools build -ldflags '-s -w -extldflags -static' -tags seccomp,netgo,osusergo,urfave_cli_no_docs \
		-o $(TOOLS_DIR)/ github.com/opencontainers/runc
	go -C test/tools test -c -vet=off -ldflags '-s -w' -o $(TOOLS_DIR)/critest sigs.k8s.io/cri-tools/cmd/critest
	rm -f $(TOOLS_DIR)/.built-*
	touch $@

# Every test/*/programs/NAME becomes the static program that node.Program("NAME") finds.
test-programs:
	CGO_ENABLED=0 go build -ldflags '-s -w' -o bin/programs/ $(addprefix ./,$(wildcard test/*/programs/*))

# Everything that test/node needs.
test-rig: test-packages
	@$(MAKE) --no-print-directory all test-tools test-programs
