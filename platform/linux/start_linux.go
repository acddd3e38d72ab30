package linux

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// libcontainer's init waits to write to this fifo, in its state directory.
	startFifo     = "exec.fifo"
	roleStartFifo = "go"
)

// Start does what libcontainer's Exec does, but can be repeated, and leaves no
// thread behind if init dies first.
func (c *container) Start() (int, error) {
	c.starting.Lock()
	defer c.starting.Unlock()
	defer c.streams.Flow()
	if c.spec.Checkpoint != "" {
		return c.restore()
	}
	handle := c.handle.Load()
	if handle == nil {
		return 0, errStopped()
	}
	if err := c.openStartFifo(); err != nil {
		return handle.Pid, err
	}
	err := c.awaitProgram()
	// libcontainer takes a container without this file for a running one.
	_ = os.Remove(filepath.Join(c.stateDir(), startFifo))
	c.closeStartFifo()
	return handle.Pid, err
}

func (c *container) openStartFifo() (err error) {
	if c.startFD >= 0 {
		return nil
	}
	c.startFD, err = c.store.Open(roleStartFifo, c.spec.Serial, func() (int, error) {
		return unix.Open(filepath.Join(c.stateDir(), startFifo), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	})
	if errors.Is(err, unix.ENOENT) && c.recovered {
		return nil // an earlier server got further
	}
	return os.NewSyscallError("open "+startFifo, err)
}

func (c *container) closeStartFifo() {
	if c.startFD >= 0 {
		c.store.Close(c.startFD)
		c.startFD = -1
	}
}
