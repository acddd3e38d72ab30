package linux

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/task"
)

func checkCriu() error {
	if _, err := exec.LookPath("criu"); err != nil {
		return fmt.Errorf("checkpoint and restore need criu in containerd's PATH: %w", errdefs.ErrFailedPrecondition)
	}
	return nil
}

// criuOptions makes criu's directories. Its log stays in the one for work.
func (c *container) criuOptions(images, parent, work string) (*libcontainer.CriuOpts, error) {
	options := &libcontainer.CriuOpts{
		ImagesDirectory: images, ParentImage: parent, StatusFd: -1,
		WorkDirectory: cmp.Or(work, c.spec.Options.CriuWorkPath, filepath.Join(c.spec.Bundle, "work", "criu-work")),
		// Whoever made the network namespace restores what is in it.
		EmptyNs: unix.CLONE_NEWNET,
	}
	return options, errors.Join(checkCriu(), os.MkdirAll(options.WorkDirectory, 0o700))
}

func (c *container) Checkpoint(how task.Checkpoint) error {
	options, err := c.criuOptions(cmp.Or(how.Path, c.spec.Options.CriuImagePath), how.ParentPath, how.WorkPath)
	if err != nil {
		return err
	}
	for _, name := range how.EmptyNamespaces {
		if name != "network" {
			return invalid(fmt.Errorf("the %s namespace cannot be left empty: only network can", name))
		}
	}
	options.LeaveRunning, options.ManageCgroupsMode = !how.Exit, how.CgroupsMode
	options.TcpEstablished, options.ExternalUnixConnections = how.OpenTCP, how.ExternalUnixSockets
	options.ShellJob, options.FileLocks = how.Terminal, how.FileLocks
	return inBundle(context.Background(), c.spec.Bundle, func() error {
		loaded, err := c.load()
		if err == nil {
			err = os.MkdirAll(options.ImagesDirectory, 0o700)
		}
		if err == nil {
			err = loaded.Checkpoint(options)
		}
		return criuError(err, options, "dump.log")
	})
}

// restore is Start for a container that comes from a checkpoint.
func (c *container) restore() (pid int, err error) {
	if handle := c.handle.Load(); handle != nil { // an earlier server got that far
		return handle.Pid, c.streams.TakeTerminal()
	}
	options, err := c.criuOptions(c.spec.Checkpoint, c.spec.ParentCheckpoint, "")
	if err != nil {
		return 0, err
	}
	err = inBundle(context.Background(), c.spec.Bundle, func() error {
		if err := c.destroyAny(); err != nil {
			return err
		}
		pid, err = c.createInit(func(made *libcontainer.Container, child *libcontainer.Process) error {
			return criuError(made.Restore(child, options), options, "restore.log")
		})
		return err
	})
	return pid, err
}

// criuError adds the first error in criu's log, which may go with the task's bundle.
func criuError(err error, options *libcontainer.CriuOpts, logName string) error {
	if err == nil {
		return nil
	}
	path := filepath.Join(options.WorkDirectory, logName)
	log, _ := os.ReadFile(path)
	before := "" // often names what the error is about
	for line := range strings.Lines(string(log)) {
		if strings.Contains(line, "Error (") {
			return fmt.Errorf("%w: %q (from %s)", err, before+strings.TrimSpace(line), path)
		}
		before = line
	}
	return err
}
