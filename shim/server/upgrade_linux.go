package server

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/runc/libcontainer/exeseal"

	"containerd-shim-lifecycle-v2/shim/frames"
	"containerd-shim-lifecycle-v2/shim/keeper"
	"containerd-shim-lifecycle-v2/task"
	"containerd-shim-lifecycle-v2/task/journal"
)

const (
	selfTestWithin = 10 * time.Second
	// An upgrade waits this long for a quiet moment, to spare hooks a second run.
	settleWithin = time.Second
)

// format names the layout of all that one server leaves the next.
func format() string {
	return fmt.Sprintf("keeper%d.frames%d.journal%d", keeper.Format, frames.Format, journal.Version)
}

// SelfTest says why this binary cannot take over from a server of the given format.
func SelfTest(args []string, system System) error {
	if len(args) > 0 && args[0] != format() {
		return fmt.Errorf("the running server's state has format %q, and this build reads %q", args[0], format())
	}
	return system.Check()
}

// binary is an open executable.
type binary struct {
	*os.File
	name uint64 // changes when the file is replaced or rewritten
}

func nameOf(info os.FileInfo) uint64 {
	hash := fnv.New64a()
	fmt.Fprint(hash, info.Sys().(*syscall.Stat_t).Ino, info.Size(), info.ModTime().UnixNano())
	return hash.Sum64()
}

// openBinary opens an executable, or a sealed copy of it. libcontainer must hide
// the binary from every container, and a server that runs from a sealed copy has
// done that once for all. A copy for each pod would cost more than it saves.
func openBinary(path string, sealed bool) (binary, error) {
	file, err := os.Open(path)
	if err != nil {
		return binary{}, err
	}
	info, err := file.Stat()
	if err == nil && !sealed {
		return binary{file, nameOf(info)}, nil
	}
	defer file.Close()
	if err != nil {
		return binary{}, err
	}
	clone, err := exeseal.CloneBinary(file, info.Size(), "containerd-shim-lifecycle-v2", os.TempDir())
	return binary{clone, nameOf(info)}, err
}

func (b binary) command(ctx context.Context, args ...string) *exec.Cmd {
	// The child's own descriptors are renumbered before it executes.
	cmd := exec.CommandContext(ctx, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), b.Fd()), args...)
	cmd.Args[0], cmd.Dir = os.Args[0], "/"
	return cmd
}

// upgrader moves a server to the file that is now at its binary's path.
type upgrader struct {
	keeper  *keeper.Keeper
	tasks   *task.Table
	sealed  bool
	running uint64

	mu       sync.Mutex
	rejected atomic.Pointer[rejection]
}

// rejection is why a binary was turned down.
type rejection struct {
	binary uint64
	reason error
}

// offer upgrades if there is a binary that has not been tried yet.
func (u *upgrader) offer() { _ = u.upgrade() }

// insist gives a binary that was turned down another try.
func (u *upgrader) insist() error {
	u.rejected.Store(nil)
	return u.upgrade()
}

// upgrade does not return if it succeeds: the next server answers its caller.
func (u *upgrader) upgrade() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	info, err := os.Stat(os.Args[0])
	if err != nil || nameOf(info) == u.running {
		return err
	}
	if last := u.rejected.Load(); last != nil && last.binary == nameOf(info) {
		return last.reason
	}
	next, err := openBinary(os.Args[0], u.sealed)
	if err == nil {
		defer next.Close()
		err = u.test(next)
	}
	if err != nil {
		log.L.WithError(err).WithField("binary", os.Args[0]).Warn("the new binary failed its self-test, so the old one serves on")
		err = fmt.Errorf("the new binary failed its self-test: %w", err)
		u.rejected.Store(&rejection{nameOf(info), err})
		return err
	}
	log.L.WithField("binary", os.Args[0]).Info("moving the server to the new binary")
	for until := time.Now().Add(settleWithin); time.Now().Before(until) && slices.ContainsFunc(u.tasks.Tasks(), (*task.Task).Busy); {
		time.Sleep(2 * time.Millisecond)
	}
	u.keeper.Upgrade(next.File, next.name)
	return nil
}

func (u *upgrader) test(next binary) error {
	if next.name == u.keeper.Attempted() {
		return errors.New("the keeper could not execute it")
	}
	ctx, cancel := context.WithTimeout(context.Background(), selfTestWithin)
	defer cancel()
	cmd := next.command(ctx, "self-test", format())
	cmd.WaitDelay = time.Second
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%w: %.500s", err, bytes.TrimSpace(output))
	}
	return nil
}
