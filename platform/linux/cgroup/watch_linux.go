package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/platform/linux/poll"
)

// watch calls changed whenever a cgroup's memory events may have changed.
type watch struct {
	mu      sync.Mutex
	fd      int // -1 once closed
	events  uint32
	changed func()
}

// watchFile watches a file of events: v2's itself, and v1's through an eventfd.
func watchFile(path string, changed func()) (*watch, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	w := &watch{fd: fd, events: unix.EPOLLPRI, changed: changed}
	if !cgroups.IsCgroup2UnifiedMode() {
		defer unix.Close(fd)
		if w.fd, err = eventFD(filepath.Dir(path), fd); err != nil {
			return nil, err
		}
		w.events = unix.EPOLLIN
	}
	w.arm()
	return w, nil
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
func (w *watch) arm() (open bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.fd < 0 {
		return false
	}
	var discard [256]byte
	_, _ = unix.Seek(w.fd, 0, 0)
	if _, err := unix.Read(w.fd, discard[:]); !gone(err) {
		poll.Once(w.fd, w.events, func() { go w.ring() })
	}
	return true
}

func (w *watch) ring() {
	w.changed()
	// v1 rings before it kills, and v2 rings at every brush with the limit.
	time.Sleep(20 * time.Millisecond)
	open := w.arm()
	for pause := 50 * time.Millisecond; open && pause < time.Second; pause *= 4 {
		w.changed()
		time.Sleep(pause)
	}
}

func (w *watch) close() {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.fd >= 0 {
		poll.Forget(w.fd)
		_ = unix.Close(w.fd)
		w.fd = -1
	}
}
