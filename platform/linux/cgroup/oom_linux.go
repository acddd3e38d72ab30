package cgroup

import (
	"fmt"
	"math"
	"path/filepath"
	"sync"
	"time"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fscommon"
	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/platform/linux/poll"
	"containerd-shim-lifecycle-v2/task"
)

// memoryFiles are where a cgroup version keeps the same three figures.
type memoryFiles struct{ events, limit, peak string }

func (g *Group) memory() (string, memoryFiles) {
	if cgroups.IsCgroup2UnifiedMode() {
		return g.paths[""], memoryFiles{"memory.events", "memory.max", "memory.peak"}
	}
	return g.paths["memory"], memoryFiles{"memory.oom_control", "memory.limit_in_bytes", "memory.max_usage_in_bytes"}
}

type oomState struct {
	sync.Mutex
	last     task.OOM
	watching bool
	fd       int
	parent   *tally
}

// OOM counts the kills for lack of memory, at this group's limit or any above it.
// The kernel counts a kill before its victim can exit.
func (g *Group) OOM(suspect bool) task.OOM {
	g.oom.Lock()
	defer g.oom.Unlock()
	dir, files := g.memory()
	last := &g.oom.last
	kills, err := killsIn(dir, files)
	if gone(err) && suspect && g.oom.parent.unexplained() {
		kills = last.Kills + 1
	}
	if kills > last.Kills {
		g.oom.parent.explain(kills - last.Kills)
		last.Kills = kills
		g.readUsage(dir, files)
	}
	return *last
}

func killsIn(dir string, files memoryFiles) (kills uint64, err error) {
	if dir == "" {
		return 0, nil
	}
	if cgroups.IsCgroup2UnifiedMode() {
		return fscommon.GetValueByKey(dir, files.events, "oom_kill")
	}
	// v1 counts a kill only in the victim's own cgroup.
	for _, group := range subtree(dir) {
		n, _ := fscommon.GetValueByKey(group, files.events, "oom_kill")
		kills += n
	}
	return kills, nil
}

func (g *Group) readUsage(dir string, files memoryFiles) {
	if limit, err := fscommon.GetCgroupParamUint(dir, files.limit); err == nil && limit < math.MaxInt64/2 {
		g.oom.last.Limit = limit
	}
	if peak, err := fscommon.GetCgroupParamUint(dir, files.peak); err == nil {
		g.oom.last.Peak = peak
	}
}

// WatchOOM calls changed whenever OOM may have a new answer, until Close.
func (g *Group) WatchOOM(changed func()) error {
	g.oom.Lock()
	defer g.oom.Unlock()
	dir, files := g.memory()
	if dir == "" || g.oom.fd < 0 {
		return nil
	}
	fd, err := unix.Open(filepath.Join(dir, files.events), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if gone(err) {
		return nil // no memory controller, or no container any more
	}
	if err != nil {
		return err
	}
	events := uint32(unix.EPOLLPRI)
	if cgroups.IsCgroup2UnifiedMode() {
		g.oom.parent = tallyOf(filepath.Dir(dir))
		g.readUsage(dir, files)
	} else {
		defer unix.Close(fd)
		if fd, err = eventFD(dir, fd); err != nil {
			return err
		}
		events = unix.EPOLLIN
	}
	g.oom.watching, g.oom.fd = true, fd
	g.arm(events, changed)
	return nil
}

func eventFD(dir string, control int) (int, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return -1, err
	}
	if err := cgroups.WriteFile(dir, "cgroup.event_control", fmt.Sprint(fd, control)); err != nil {
		_ = unix.Close(fd)
		return -1, err
	}
	return fd, nil
}

// arm reads the descriptor, which clears its event, and waits for the next.
func (g *Group) arm(events uint32, changed func()) {
	var discard [256]byte
	_, _ = unix.Seek(g.oom.fd, 0, 0)
	if _, err := unix.Read(g.oom.fd, discard[:]); gone(err) {
		return
	}
	poll.Once(g.oom.fd, events, func() {
		go func() {
			changed()
			// v1 rings before it kills, and v2 rings at every brush with the limit.
			time.Sleep(20 * time.Millisecond)
			g.oom.Lock()
			watching := g.oom.watching
			if watching {
				g.arm(events, changed)
			}
			g.oom.Unlock()
			for pause := 50 * time.Millisecond; watching && pause < time.Second; pause *= 4 {
				changed()
				time.Sleep(pause)
			}
		}()
	})
}

// endWatch also keeps one from starting.
func (g *Group) endWatch() {
	g.oom.Lock()
	defer g.oom.Unlock()
	if g.oom.watching {
		poll.Forget(g.oom.fd)
		_ = unix.Close(g.oom.fd)
		g.oom.parent.release()
	}
	g.oom.watching, g.oom.fd, g.oom.parent = false, -1, nil
}
