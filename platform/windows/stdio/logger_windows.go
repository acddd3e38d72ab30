package stdio

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/url"
	"os/exec"
	"slices"
	"syscall"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/windows"
)

const (
	loggerReadyWithin  = 30 * time.Second
	loggerLeavesWithin = 12 * time.Second
)

type logger struct {
	cmd  *exec.Cmd
	left context.Context
}

// startLogger runs a logging binary as containerd's protocol for Windows has it:
// it opens three pipes that its environment names, and ends the third when ready.
func (s *Streams) startLogger(uri *url.URL) error {
	if err := s.runLogger(uri); err != nil {
		return fmt.Errorf("logging binary %q: %w: %w", pathOf(uri), err, errdefs.ErrFailedPrecondition)
	}
	return nil
}

func (s *Streams) runLogger(uri *url.URL) error {
	cmd := exec.Command(pathOf(uri))
	cmd.SysProcAttr = &syscall.SysProcAttr{CreationFlags: windows.DETACHED_PROCESS}
	query := uri.Query()
	for _, key := range slices.Sorted(maps.Keys(query)) {
		cmd.Args = append(cmd.Args, key, query.Get(key))
	}
	cmd.Env = []string{"CONTAINER_ID=" + cmp.Or(s.spec.ExecID, s.spec.ID), "CONTAINER_NAMESPACE=" + s.spec.Namespace}

	ctx, cancel := context.WithTimeout(context.Background(), loggerReadyWithin)
	defer cancel()
	var group errgroup.Group
	for role, end := range map[string]*io.WriteCloser{"STDOUT": &s.stdout, "STDERR": &s.stderr, "WAIT": nil} {
		listener, path, err := s.hub.Listen(fmt.Sprintf("containerd-shim-lifecycle-%x-%s", s.spec.Serial, role))
		if err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { _ = listener.Close() })
		cmd.Env = append(cmd.Env, "CONTAINER_"+role+"="+path)
		group.Go(func() error {
			conn, err := listener.Accept()
			if err != nil {
				return fmt.Errorf("it did not open CONTAINER_%s", role)
			}
			if end == nil {
				return awaitReady(conn, uri.Scheme)
			}
			*end = conn
			return nil
		})
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	left, leave := context.WithCancel(context.Background())
	s.logger = &logger{cmd, left}
	go func() {
		_ = cmd.Wait()
		cancel()
		leave()
	}()
	return group.Wait()
}

func awaitReady(conn net.Conn, scheme string) error {
	defer conn.Close()
	_ = conn.SetReadDeadline(time.Now().Add(loggerReadyWithin))
	_, err := conn.Read(make([]byte, 1))
	if err == nil || errors.Is(err, io.EOF) && scheme == "binary" {
		return nil
	}
	return errors.New("it did not say that it is ready")
}

// dismiss sees out a logger that has been given all of the output.
func (l *logger) dismiss() {
	select {
	case <-l.left.Done():
	case <-time.After(loggerLeavesWithin):
		_ = l.cmd.Process.Kill()
	}
}
