.PHONY: demo
demo: test-rig
	go build -o bin/demo ./test/demo
	@bin/demo
