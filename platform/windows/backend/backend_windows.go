// Package backend is what job objects and HCS have in common: a container that
// runs processes. Like a platform, a back end reports facts and decides nothing.
package backend

import (
	"context"
	"fmt"
	"strings"

	"github.com/Microsoft/hcsshim/cmd/containerd-shim-runhcs-v1/stats"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/windows"

	"containerd-shim-lifecycle-v2/platform/windows/stdio"
	"containerd-shim-lifecycle-v2/task"
)

// Container is safe for concurrent use, also during and after Close.
type Container interface {
	Run(Program) (Process, stdio.Ends, error)
	// Empty kills every process, and waits until they are gone or the context ends.
	Empty(context.Context) error
	Members() ([]Member, error)
	Stats() (*stats.WindowsContainerStatistics, error)
	Pause() error
	Resume() error
	Update(*specs.WindowsResources) error
	Close()
}

// Process is safe for concurrent use, also during and after Close.
type Process interface {
	Pid() int
	// Wait is called once.
	Wait() task.Status
	// Signal is that of task.Process.
	Signal(sig task.Signal, all bool) error
	Resize(width, height uint16) error
	Close()
}

// Member is a process in a container.
type Member struct {
	Pid   int
	Image string
}

// Program is a process to run.
type Program struct {
	*specs.Process
	Init  bool
	Stdio task.Stdio // says which streams it has
}

// Line returns the command line.
func (p Program) Line() string {
	if p.CommandLine != "" {
		return p.CommandLine
	}
	return windows.ComposeCommandLine(p.Args)
}

// Size returns the terminal's first size.
func (p Program) Size() (width, height uint16) {
	if box := p.ConsoleSize; box != nil && box.Width != 0 && box.Height != 0 {
		return Cells(uint64(box.Width)), Cells(uint64(box.Height))
	}
	return 80, 25
}

// Cells fits a terminal's width or height into what a console can have.
func Cells(n uint64) uint16 { return uint16(min(n, 1<<15-1)) }

// SplitVariable splits NAME=value. Windows has names that begin with "=".
func SplitVariable(variable string) (name, value string) {
	if variable == "" {
		return "", ""
	}
	name, value, _ = strings.Cut(variable[1:], "=")
	return variable[:1] + name, value
}

// Invalid is the error for a spec that cannot be honoured. It is never
// Unimplemented, which containerd would take for an older task API.
func Invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %w", fmt.Errorf(format, args...), errdefs.ErrInvalidArgument)
}

// Limits are a spec's resources, with zero for what is not set.
type Limits struct {
	Memory                 uint64 // bytes
	CPUCount               uint64
	CPUMaximum, CPUShares  uint16 // of CPUScale
	Affinity               []specs.WindowsCPUGroupAffinity
	IOPS, BPS, SandboxSize uint64
}

// CPUScale is the whole machine, in the unit of CPUMaximum and CPUShares.
const CPUScale = 10000

// LimitsOf checks resources, which may be nil.
func LimitsOf(resources *specs.WindowsResources) (Limits, error) {
	r := valueOf(resources)
	cpu, storage := valueOf(r.CPU), valueOf(r.Storage)
	l := Limits{
		Memory:   valueOf(valueOf(r.Memory).Limit),
		CPUCount: valueOf(cpu.Count), CPUMaximum: valueOf(cpu.Maximum), CPUShares: valueOf(cpu.Shares), Affinity: cpu.Affinity,
		IOPS: valueOf(storage.Iops), BPS: valueOf(storage.Bps), SandboxSize: valueOf(storage.SandboxSize),
	}
	if l.CPUMaximum > CPUScale || l.CPUShares > CPUScale {
		return l, Invalid("windows.resources.cpu: maximum and shares must be at most %d", CPUScale)
	}
	// Windows takes one of the three, so a limit wins over a weight.
	l.CPUCount = min(l.CPUCount, Processors())
	if l.CPUCount != 0 {
		l.CPUMaximum = 0
	}
	if l.CPUCount != 0 || l.CPUMaximum != 0 {
		l.CPUShares = 0
	}
	return l, nil
}

// Processors counts the machine's, in all groups.
func Processors() uint64 {
	return uint64(max(1, windows.GetActiveProcessorCount(windows.ALL_PROCESSOR_GROUPS)))
}

func valueOf[T any](pointer *T) (value T) {
	if pointer != nil {
		value = *pointer
	}
	return value
}
