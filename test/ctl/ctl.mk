.PHONY: test-ctl
test-ctl: test-rig bin/lifecyclectl
	$(GO_TEST) ./test/ctl
