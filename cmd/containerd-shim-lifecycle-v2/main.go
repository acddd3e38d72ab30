//go:build linux

// Command containerd-shim-lifecycle-v2 is the runtime io.containerd.lifecycle.v2.
package main

import (
	"os"

	"containerd-shim-lifecycle-v2/shim"
)

var version = "unknown" // set by the build

func main() { os.Exit(shim.Main(system())) }
