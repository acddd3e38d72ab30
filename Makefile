VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)

.PHONY: all clean
all:

clean:
	rm -rf bin dist

include $(wildcard test/*.mk test/*/*.mk packaging/*.mk)
