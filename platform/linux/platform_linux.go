// Package linux runs tasks with runc's libcontainer, in this process. Once a
// process exists, it is signalled and waited for by pidfd and cgroup alone.
package linux

import (
	"fmt"
	"maps"
	"os"

	"github.com/opencontainers/cgroups"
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
	return &Platform{store, changed(limits)}
}

// changed leaves out the limits that a child inherits anyway. Setting even those
// needs CAP_SYS_RESOURCE if the child is in another owner's user namespace.
func changed(limits map[int]unix.Rlimit) map[int]unix.Rlimit {
	if cgroups.IsCgroup2UnifiedMode() {
		// Loading a device filter would do this later, between a look and a fork.
		_ = unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY})
	}
	limits = maps.Clone(limits)
	maps.DeleteFunc(limits, func(resource int, limit unix.Rlimit) bool {
		var own unix.Rlimit
		// Go hands its children a soft limit other than its own, unless that is at the top.
		return unix.Getrlimit(resource, &own) == nil && own == limit && own.Cur == own.Max
	})
	return limits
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
