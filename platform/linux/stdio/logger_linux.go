package stdio

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/platform/linux/pidfd"
)

const (
	loggerReadyWithin = 30 * time.Second
	// After Delete, a logger has these times to read the rest, to leave by
	// itself, and to leave after SIGTERM.
	loggerReadsWithin  = 2 * time.Minute
	loggerLeavesWithin = 250 * time.Millisecond
	loggerStopsWithin  = 12 * time.Second
)

// startLogger runs a logging binary as containerd's protocol has it: stdout and
// stderr on descriptors 3 and 4, and 5 to say that it is ready.
func (s *Streams) startLogger(uri *url.URL) error {
	ready, readyChild, err := os.Pipe()
	if err != nil {
		return err
	}
	defer ready.Close()
	err = s.spawnLogger(uri, readyChild)
	_ = readyChild.Close()
	if err == nil {
		_ = ready.SetReadDeadline(time.Now().Add(loggerReadyWithin))
		_, err = ready.Read(make([]byte, 1))
	}
	switch {
	case err == nil || errors.Is(err, io.EOF) && uri.Scheme == "binary":
		return nil
	case errors.Is(err, io.EOF):
		err = errors.New("it did not say that it is ready")
	}
	return fmt.Errorf("logging binary %q: %w: %w", uri.Path, err, errdefs.ErrFailedPrecondition)
}

func (s *Streams) spawnLogger(uri *url.URL, ready *os.File) error {
	cmd := exec.Command(uri.Path)
	query := uri.Query()
	for _, key := range slices.Sorted(maps.Keys(query)) {
		cmd.Args = append(cmd.Args, key, query.Get(key))
	}
	cmd.Env = []string{"CONTAINER_ID=" + cmp.Or(s.spec.ExecID, s.spec.ID), "CONTAINER_NAMESPACE=" + s.spec.Namespace}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.logger != nil { // of an attempt that an earlier server did not finish
		s.logger.Abandon()
		s.logger = nil
	}
	for _, role := range []string{stdout + dst, stderr + dst} {
		theirs, err := s.pipe(role, 1)
		if err != nil {
			return err
		}
		defer theirs.Close()
		cmd.ExtraFiles = append(cmd.ExtraFiles, theirs)
	}
	cmd.ExtraFiles = append(cmd.ExtraFiles, ready)
	err := cmd.Start()
	if err != nil {
		return err
	}
	if s.logger, err = pidfd.Open(s.store, roleLogger, s.spec.Serial, cmd.Process.Pid); err != nil {
		return errors.Join(err, cmd.Process.Kill(), cmd.Wait())
	}
	return cmd.Process.Release()
}

// dismiss waits for the output to be delivered, and sees a logger out.
func dismiss(logger *pidfd.Process, delivered <-chan struct{}) {
	within(loggerReadsWithin, delivered)
	if logger == nil {
		return
	}
	defer logger.Close()
	left := make(chan struct{})
	logger.Watch(func(pidfd.End) { close(left) })
	if within(loggerLeavesWithin, left) {
		return
	}
	_ = logger.Signal(unix.SIGTERM)
	if !within(loggerStopsWithin, left) {
		_ = logger.Signal(unix.SIGKILL)
		<-left
	}
}
