// Package job runs a container's processes on the host, in a job object: for
// HostProcess containers, and for specs without layers. Handles are held from
// the start, and the job dies with the last of them.
package job

import (
	"context"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"github.com/Microsoft/hcsshim/pkg/annotations"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/windows"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
	"containerd-shim-lifecycle-v2/task"
)

// killedCode is the exit code that SIGKILL gives, as on Linux.
const killedCode = 128 + uint32(task.SIGKILL)

type container struct {
	job     *object
	root    string // of the mounted layers, if there are any
	user    string // if set, it replaces that of each process
	created time.Time
}

// Create makes an empty job. A container beside an error is to be closed.
func Create(spec *specs.Spec, root string) (backend.Container, error) {
	switch {
	case spec.Windows.CredentialSpec != nil:
		return nil, backend.Invalid("windows.credentialSpec needs a process-isolated container")
	case len(spec.Windows.Devices) > 0:
		return nil, backend.Invalid("windows.devices needs a process-isolated container")
	}
	job, err := newObject()
	if err != nil {
		return nil, err
	}
	c := &container{job: job, root: root, created: time.Now()}
	if root != "" && spec.Annotations[annotations.KubernetesContainerType] == "sandbox" {
		c.user = localService // a pause image names a user that only containers have
	}
	if err := job.limitMemory(0); err != nil {
		return c, err
	}
	return c, c.Update(spec.Windows.Resources)
}

func (c *container) Empty(ctx context.Context) error {
	for delay := time.Millisecond; ; delay = min(2*delay, 50*time.Millisecond) {
		if pids, err := c.job.pids(); err != nil || len(pids) == 0 {
			return err
		}
		// Only an empty job tells whether this worked.
		err := c.job.terminate()
		select {
		case <-ctx.Done():
			return errors.Join(fmt.Errorf("the job is not empty: %w", ctx.Err()), err)
		case <-time.After(delay):
		}
	}
}

func (*container) Pause() error {
	return fmt.Errorf("pausing a job object: %w", errdefs.ErrNotImplemented)
}

func (*container) Resume() error {
	return fmt.Errorf("resuming a job object: %w", errdefs.ErrNotImplemented)
}

func (c *container) Close() { c.job.close() }

// object is a job object. It has no name, so nobody else can open it.
type object struct{ handle }

func newObject() (*object, error) {
	h, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, fmt.Errorf("CreateJobObject: %w", err)
	}
	return &object{handle{value: h}}, nil
}

func (o *object) terminate() error {
	return o.use("TerminateJobObject", func(h windows.Handle) error { return windows.TerminateJobObject(h, killedCode) })
}

func (o *object) pids() ([]int, error) {
	// JOBOBJECT_BASIC_PROCESS_ID_LIST is two 32-bit counts, then the ids.
	const header = 8 / unsafe.Sizeof(uintptr(0))
	for room := 64; ; room *= 4 {
		list := make([]uintptr, room)
		err := query(o, windows.JobObjectBasicProcessIdList, list)
		counts := (*[2]uint32)(unsafe.Pointer(&list[0]))
		if errors.Is(err, windows.ERROR_MORE_DATA) || err == nil && int(counts[1]) == room-int(header) {
			continue
		}
		var pids []int
		for _, pid := range list[header:][:counts[1]] {
			pids = append(pids, int(pid))
		}
		return pids, err
	}
}
