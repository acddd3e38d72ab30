// Package hcs runs process-isolated containers through the Host Compute Service.
//
// hcsshim answers a kill with success for a process that lives on, and with an
// error for one that is ending. So no answer is believed: only an exit is.
package hcs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/Microsoft/hcsshim"
	"github.com/Microsoft/hcsshim/cmd/containerd-shim-runhcs-v1/stats"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/timestamppb"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
	"containerd-shim-lifecycle-v2/platform/windows/layers"
	"containerd-shim-lifecycle-v2/task"
)

const askEvery = 250 * time.Millisecond

type container struct {
	system hcsshim.Container
	query  hcsshim.ComputeSystemQuery // finds it alone
	// over is closed when HCS says that the system has stopped, or stops answering.
	over    chan struct{}
	overErr error
}

func queryFor(t *task.Spec) hcsshim.ComputeSystemQuery {
	return hcsshim.ComputeSystemQuery{IDs: []string{t.ID}, Owners: []string{owner(t)}}
}

func watch(t *task.Spec, system hcsshim.Container) *container {
	c := &container{system: system, query: queryFor(t), over: make(chan struct{})}
	go func() {
		defer close(c.over)
		c.overErr = system.Wait()
	}()
	return c
}

// Create makes and boots a compute system. A container beside an error is to be
// emptied and closed.
func Create(t *task.Spec, spec *specs.Spec, image *layers.Image) (backend.Container, error) {
	d, err := document(t, spec, image)
	if err != nil {
		return nil, err
	}
	system, err := hcsshim.CreateContainer(t.ID, d)
	if err != nil {
		return nil, err
	}
	return watch(t, system), system.Start()
}

// Find returns the compute system that a dead server made for a task, or nil.
func Find(t *task.Spec) (backend.Container, error) {
	if there, err := exists(queryFor(t)); !there {
		return nil, err
	}
	system, err := hcsshim.OpenContainer(t.ID)
	if hcsshim.IsNotExist(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return watch(t, system), nil
}

func exists(query hcsshim.ComputeSystemQuery) (bool, error) {
	found, err := hcsshim.GetContainers(query)
	return slices.ContainsFunc(found, func(p hcsshim.ContainerProperties) bool { return !p.Stopped }), err
}

// accepted drops the error with which hcsshim says that a request is under way.
func accepted(err error) error {
	if hcsshim.IsPending(err) {
		return nil
	}
	return err
}

func (c *container) isOver() bool {
	select {
	case <-c.over:
		return true
	default:
		return false
	}
}

// Empty stops the system. Where no notification says so, as for one that stopped
// while it was being opened, the service's list decides.
func (c *container) Empty(ctx context.Context) error {
	if c.isOver() && c.overErr == nil {
		return nil
	}
	answer := accepted(c.system.Terminate())
	for over := c.over; ; {
		select {
		case <-over:
			if c.overErr == nil {
				return nil
			}
			over = nil
		case <-time.After(askEvery):
		case <-ctx.Done():
			return errors.Join(fmt.Errorf("the compute system has not stopped: %w", ctx.Err()), answer)
		}
		if there, err := exists(c.query); err == nil && !there {
			return nil
		}
	}
}

func (c *container) stopped(err error) bool {
	return err != nil && (c.isOver() || hcsshim.IsAlreadyStopped(err) || hcsshim.IsNotExist(err) || hcsshim.IsOperationInvalidState(err))
}

func (c *container) Members() (members []backend.Member, err error) {
	list, err := c.system.ProcessList()
	if c.stopped(err) {
		return nil, nil
	}
	for _, p := range list {
		members = append(members, backend.Member{Pid: int(p.ProcessId), Image: p.ImageName})
	}
	return members, err
}

func (c *container) Stats() (*stats.WindowsContainerStatistics, error) {
	s, err := c.system.Statistics()
	if c.stopped(err) {
		return nil, fmt.Errorf("the compute system has stopped: %w", errdefs.ErrNotFound)
	}
	return &stats.WindowsContainerStatistics{
		Timestamp: timestamppb.New(s.Timestamp), ContainerStartTime: timestamppb.New(s.ContainerStartTime), UptimeNS: 100 * s.Uptime100ns,
		Processor: &stats.WindowsContainerProcessorStatistics{
			TotalRuntimeNS: 100 * s.Processor.TotalRuntime100ns,
			RuntimeUserNS:  100 * s.Processor.RuntimeUser100ns, RuntimeKernelNS: 100 * s.Processor.RuntimeKernel100ns,
		},
		Memory: &stats.WindowsContainerMemoryStatistics{
			MemoryUsageCommitBytes: s.Memory.UsageCommitBytes, MemoryUsageCommitPeakBytes: s.Memory.UsageCommitPeakBytes,
			MemoryUsagePrivateWorkingSetBytes: s.Memory.UsagePrivateWorkingSetBytes,
		},
		Storage: &stats.WindowsContainerStorageStatistics{
			ReadCountNormalized: s.Storage.ReadCountNormalized, ReadSizeBytes: s.Storage.ReadSizeBytes,
			WriteCountNormalized: s.Storage.WriteCountNormalized, WriteSizeBytes: s.Storage.WriteSizeBytes,
		},
	}, err
}

func (c *container) Pause() error  { return c.system.Pause() }
func (c *container) Resume() error { return c.system.Resume() }

func (*container) Update(*specs.WindowsResources) error {
	return fmt.Errorf("updating the resources of a process-isolated container: %w", errdefs.ErrNotImplemented)
}

func (c *container) Close() { _ = c.system.Close() }
