VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

SHIM := containerd-shim-lifecycle-v2
LDFLAGS := -s -w -X main.version=$(VERSION)
# The binary is executed for every container and exec, so what it links is paid for each time:
# no_grpc leaves out containerd's gRPC stubs, and a static binary needs no loader.
TAGS := seccomp,no_grpc,netgo,osusergo
# With code and constants in one segment, a server can have all of it in huge pages.
EXTLDFLAGS := -static -Wl,-z,noseparate-code

.PHONY: all clean bin/$(SHIM) bin/$(SHIM).exe
all: bin/$(SHIM) bin/$(SHIM).exe

bin/$(SHIM):
	CGO_ENABLED=1 go build -trimpath -tags $(TAGS) -ldflags '$(LDFLAGS) -extldflags "$(EXTLDFLAGS)"' -o $@ ./cmd/$(SHIM)

bin/$(SHIM).exe:
	GOOS=windows CGO_ENABLED=0 go build -trimpath -tags no_grpc -ldflags '$(LDFLAGS)' -o $@ ./cmd/$(SHIM)

clean:
	rm -rf bin dist

include $(wildcard test/*.mk test/*/*.mk packaging/*.mk)
