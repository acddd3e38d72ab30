// Package linux runs tasks with runc's libcontainer, in this process. Once a
// process exists, it is signalled and waited for by pidfd and cgroup alone.
package linux

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/platform/linux/held"
	"containerd-shim-lifecycle-v2/platform/linux/stdio"
	"containerd-shim-lifecycle-v2/task"
)

// Platform is a task.Platform.
type Platform struct {
	store  held.Store
	limits map[int]unix.Rlimit
}

// New takes where to keep descriptors, and the limits that a workload has unless
// its spec sets them: a server's own are no longer containerd's.
func New(store held.Store, limits map[int]unix.Rlimit) *Platform {
	// libcontainer hands this to each init, which starts faster with one thread.
	_ = os.Setenv("GOMAXPROCS", "1")
	return &Platform{store, limits}
}

// CheckSignal implements task.Platform.
func (*Platform) CheckSignal(sig task.Signal) error {
	const rtMax = 64
	if sig > rtMax {
		return fmt.Errorf("there is no signal %d", sig)
	}
	return nil
}

// AdoptRest takes up what an earlier server held for processes since deleted.
func (p *Platform) AdoptRest() { stdio.AdoptRest(p.store) }
