package hcs

import (
	"errors"
	"io"
	"time"

	"github.com/Microsoft/hcsshim"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
	"containerd-shim-lifecycle-v2/platform/windows/stdio"
	"containerd-shim-lifecycle-v2/task"
)

const (
	// HCS works through a queue, so an accepted kill gets longer than a refused one.
	killTakesUpTo = 8 * time.Second
	// How long a process's exit may be told after that of its system.
	exitFollowsWithin = 2 * time.Second
)

type process struct {
	hcsshim.Process
	container *container
	init      bool
	exited    chan struct{}
}

func (c *container) Run(program backend.Program) (backend.Process, stdio.Ends, error) {
	var ends stdio.Ends
	made, err := c.system.CreateProcess(processDocument(program))
	if err != nil {
		return nil, ends, err
	}
	if ends.Stdin, ends.Stdout, ends.Stderr, err = made.Stdio(); err != nil {
		return nil, stdio.Ends{}, errors.Join(err, made.Kill(), made.Close())
	}
	if ends.Stdin != nil {
		ends.Stdin = stdin{ends.Stdin, made}
	}
	p := &process{Process: made, container: c, init: program.Init, exited: make(chan struct{})}
	go func() {
		defer close(p.exited)
		_ = made.Wait() // ExitCode repeats its error
	}()
	return p, ends, nil
}

// stdin ends only when the service closes its own end too.
type stdin struct {
	io.WriteCloser
	process hcsshim.Process
}

func (s stdin) Close() error { return errors.Join(s.WriteCloser.Close(), s.process.CloseStdin()) }

func (p *process) Wait() task.Status {
	select {
	case <-p.exited:
	case <-p.container.over:
		p.exitsWithin(exitFollowsWithin)
	}
	// hcsshim has -1 for a code that it could not learn; a real one is never negative.
	code, err := p.ExitCode()
	return task.Status{Unknown: err != nil || code < 0, Code: uint32(code), At: time.Now()}
}

func (p *process) exitsWithin(bound time.Duration) bool {
	select {
	case <-p.exited:
		return true
	case <-time.After(bound):
		return false
	}
}

// Signal has no signals to send. Init is asked to end by shutting its container
// down, and an exec can only be terminated.
func (p *process) Signal(sig task.Signal, _ bool) error {
	var answer error
	switch {
	case p.init && sig != task.SIGKILL:
		return accepted(p.container.system.Shutdown())
	case p.init:
		answer = accepted(p.container.system.Terminate())
	default:
		answer = p.Kill()
	}
	if answer == nil && !p.container.isOver() && !p.exitsWithin(killTakesUpTo) {
		return errors.New("HCS reported no failure, as it also does when access is denied, and no exit followed")
	}
	return answer
}

func (p *process) Resize(width, height uint16) error {
	if err := p.ResizeConsole(width, height); err != nil && !p.exitsWithin(askEvery) {
		return err
	}
	return nil
}

func (p *process) Close() { _ = p.Process.Close() }
