package main

import (
	"net"

	"containerd-shim-lifecycle-v2/platform/windows"
	"containerd-shim-lifecycle-v2/shim/server"
)

func system() server.System {
	return server.System{
		Version: version, Parts: windows.Parts, Features: windows.Features, Check: windows.Check,
		Platform: func(listen func(string) (net.Listener, string, error)) server.Platform { return windows.New(listen) },
	}
}
