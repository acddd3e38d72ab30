package main

import (
	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/platform/linux"
	"containerd-shim-lifecycle-v2/shim/keeper"
	"containerd-shim-lifecycle-v2/shim/server"
)

func system() server.System {
	return server.System{
		Version: version, Parts: linux.Parts, Features: linux.Features, Check: linux.Check,
		Platform: func(kept *keeper.Descriptors, memlock unix.Rlimit) server.Platform {
			return linux.New(kept, memlock)
		},
	}
}
