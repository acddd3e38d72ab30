// Command containerd-shim-lifecycle-v2 is the runtime io.containerd.lifecycle.v2.
//
// The runtime's optional work at start-up is left out, for each container pays it.
//
//go:debug decoratemappings=0
//go:debug containermaxprocs=0
//go:debug updatemaxprocs=0
package main

import (
	"os"

	"containerd-shim-lifecycle-v2/shim"
)

var version = "unknown" // set by the build

func main() { os.Exit(shim.Main(system())) }
