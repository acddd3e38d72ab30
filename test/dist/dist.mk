.PHONY: test-dist
test-dist: test-rig
	@test/tools/install-packages git zip unzip rpm
	@$(MAKE) --no-print-directory dist
	$(GO_TEST) ./test/dist
