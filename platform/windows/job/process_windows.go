package job

import (
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/windows"

	"containerd-shim-lifecycle-v2/task"
)

type process struct {
	handle
	pid     int
	tree    *object // the container's job for init, and a nested one for an exec
	nested  bool
	console handle
	killed  atomic.Bool
}

func (p *process) Pid() int { return p.pid }

// Wait asks for the code only after the exit, since 259 also means "still active".
func (p *process) Wait() task.Status {
	var code uint32
	err := p.use("waiting", func(h windows.Handle) error {
		if _, err := windows.WaitForSingleObject(h, windows.INFINITE); err != nil {
			return err
		}
		return windows.GetExitCodeProcess(h, &code)
	})
	status := task.Status{Unknown: err != nil, Code: code, At: time.Now()}
	if code == killedCode && p.killed.Load() {
		status.Signal = task.SIGKILL
	}
	go p.closeConsole()
	return status
}

// closeConsole ends a terminal's output. It blocks until the rest of that is read.
func (p *process) closeConsole() {
	if console := p.console.take(); console != 0 {
		windows.ClosePseudoConsole(console)
	}
}

var consoleEvents = map[task.Signal]uintptr{
	task.SIGINT:  windows.CTRL_C_EVENT,
	task.SIGQUIT: windows.CTRL_BREAK_EVENT,
	task.SIGTERM: windows.CTRL_SHUTDOWN_EVENT,
}

var errNoEvents = errors.New("a 32-bit program cannot be sent console events")

// Signal passes on what Windows says. Access is denied to a process that is
// exiting just as to one that is out of reach, and only its exit tells which.
func (p *process) Signal(sig task.Signal, all bool) error {
	if event, ok := consoleEvents[sig]; ok {
		if all {
			p.raiseInTheRest(event)
		}
		err := p.use("sending a console event", func(h windows.Handle) error { return raise(h, event) })
		if !errors.Is(err, errNoEvents) {
			return err
		}
		// It ends as does a program that has no handler for the event.
	}
	p.killed.Store(true)
	return p.tree.terminate()
}

// raise delivers an event as a console does: on a new thread in the process,
// which runs its handlers. kernel32 lies at one address in every 64-bit process.
func raise(process windows.Handle, event uintptr) error {
	var is32Bit bool
	if err := errors.Join(windows.IsWow64Process(process, &is32Bit), ctrlRoutine.Find()); err != nil {
		return err
	}
	if is32Bit {
		return errNoEvents
	}
	thread, _, err := createRemoteThread.Call(uintptr(process), 0, 0, ctrlRoutine.Addr(), event, 0, 0)
	if thread == 0 {
		return err
	}
	return windows.CloseHandle(windows.Handle(thread))
}

// raiseInTheRest reaches the descendants, to which there is no handle. Each is
// checked to be in the job once it is open, for its pid may have been reused.
func (p *process) raiseInTheRest(event uintptr) {
	members, _ := p.tree.members()
	for _, m := range members {
		if m.Pid == p.pid || strings.EqualFold(m.Image, "conhost.exe") {
			continue
		}
		member, err := windows.OpenProcess(windows.PROCESS_ALL_ACCESS, false, uint32(m.Pid))
		if err != nil {
			continue
		}
		var inside uint32
		err = p.tree.use("IsProcessInJob", func(job windows.Handle) error {
			return failed(isProcessInJob.Call(uintptr(member), uintptr(job), uintptr(unsafe.Pointer(&inside))))
		})
		if err == nil && inside != 0 {
			_ = raise(member, event)
		}
		closeHandles(member)
	}
}

func (p *process) Resize(width, height uint16) error {
	err := p.console.use("ResizePseudoConsole", func(console windows.Handle) error {
		return windows.ResizePseudoConsole(console, windows.Coord{X: int16(width), Y: int16(height)})
	})
	if errors.Is(err, os.ErrClosed) {
		return nil // the process has exited
	}
	return err
}

// Close leaves what an exec has started to run on in the container's job.
func (p *process) Close() {
	go p.close() // a console event that met the exit may never return the handle
	if p.nested {
		p.tree.close()
	}
}
