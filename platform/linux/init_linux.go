package linux

import (
	"os"
	"runtime"

	_ "github.com/opencontainers/cgroups/devices" // device rules for libcontainer
	"github.com/opencontainers/runc/libcontainer"
	_ "github.com/opencontainers/runc/libcontainer/nsenter" // namespaces, entered before Go starts
)

// libcontainer executes this binary as "init" for each container and exec.
func init() {
	// The main thread keeps its namespaces, and adopts the children of the others.
	runtime.LockOSThread()
	if len(os.Args) > 1 && os.Args[1] == "init" {
		waitAtGate()
		libcontainer.Init()
	}
}
