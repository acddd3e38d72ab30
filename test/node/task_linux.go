package node

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
)

var lastID atomic.Int64

// NewID returns a name that this program has not used yet.
func NewID(prefix string) string { return fmt.Sprintf("%s-%06d", prefix, lastID.Add(1)) }

// Shell returns the arguments that run a script.
func Shell(script string) []string { return []string{"sh", "-c", script} }

// TaskSpec describes a plain task: one made through containerd's client, as ctr and Docker do.
type TaskSpec struct {
	Args    []string
	ID      string                   // a new one by default
	Handler string                   // the shim under test by default
	Image   string                   // BusyboxImage by default
	Spec    []oci.SpecOpts           // applied last
	IO      cio.Creator              // by default, fifos read into the Task's Stdout and Stderr
	Options []containerd.NewTaskOpts // for the task's creation
}

// Task is a plain task with its container.
type Task struct {
	containerd.Task

	Container      containerd.Container
	Stdout, Stderr Buffer // complete once IO().Wait() or Delete has returned
	node           *Node
}

// NewContainer makes the container of a spec, without a task.
func (n *Node) NewContainer(ctx context.Context, spec TaskSpec) (containerd.Container, error) {
	handler, err := n.handler(spec.Handler)
	if err != nil {
		return nil, err
	}
	runtime, err := handler.runtime()
	if err != nil {
		return nil, fmt.Errorf("options of handler %q: %w", spec.Handler, err)
	}
	image, err := n.Image(ctx, cmp.Or(spec.Image, BusyboxImage))
	if err != nil {
		return nil, err
	}
	id := cmp.Or(spec.ID, NewID("task"))
	namespace, _ := namespaces.Namespace(ctx)
	opts := append([]oci.SpecOpts{
		oci.WithImageConfigArgs(image, spec.Args),
		oci.WithCgroup(CgroupsPath(cmp.Or(namespace, Namespace) + "-" + id)),
	}, spec.Spec...)
	return n.Client.NewContainer(ctx, id, runtime, containerd.WithNewSnapshot(id, image), containerd.WithNewSpec(opts...))
}

// NewTask creates a task, not yet started, in a container that NewContainer made from the same spec.
func (n *Node) NewTask(ctx context.Context, container containerd.Container, spec TaskSpec) (*Task, error) {
	handler, err := n.handler(spec.Handler)
	if err != nil {
		return nil, err
	}
	task := &Task{Container: container, node: n}
	if spec.IO == nil {
		spec.IO = n.Streams(cio.WithStreams(nil, &task.Stdout, &task.Stderr))
	}
	opts := append([]containerd.NewTaskOpts{containerd.WithRuntimePath(handler.Path)}, spec.Options...)
	if task.Task, err = container.NewTask(ctx, spec.IO, opts...); err != nil {
		return nil, err
	}
	return task, nil
}

// CreateTask makes a container and its task, not yet started.
func (n *Node) CreateTask(ctx context.Context, spec TaskSpec) (*Task, error) {
	container, err := n.NewContainer(ctx, spec)
	if err != nil {
		return nil, err
	}
	task, err := n.NewTask(ctx, container, spec)
	if err != nil {
		return nil, errors.Join(err, removeContainer(context.WithoutCancel(ctx), container))
	}
	return task, nil
}

// RunTask makes a container and starts its task.
func (n *Node) RunTask(ctx context.Context, spec TaskSpec) (*Task, error) {
	task, err := n.CreateTask(ctx, spec)
	if err != nil {
		return nil, err
	}
	if err := task.Start(ctx); err != nil {
		return nil, errors.Join(err, task.Remove(context.WithoutCancel(ctx)))
	}
	return task, nil
}

// Streams is cio.NewCreator with the fifos in the node's directory.
func (n *Node) Streams(opts ...cio.Opt) cio.Creator {
	return cio.NewCreator(append(opts, cio.WithFIFODir(n.Path("fifo")))...)
}

// WaitExit waits for a task or an exec to exit.
func WaitExit(ctx context.Context, process containerd.Process) (containerd.ExitStatus, error) {
	exited, err := process.Wait(ctx)
	if err != nil {
		return containerd.ExitStatus{}, err
	}
	status := <-exited
	return status, status.Error()
}

// NewExec adds an exec, not yet started, with the user and environment of the task's own process.
func (t *Task) NewExec(ctx context.Context, io cio.Creator, args ...string) (containerd.Process, error) {
	spec, err := t.Spec(ctx)
	if err != nil {
		return nil, err
	}
	spec.Process.Args, spec.Process.Terminal = args, false
	return t.Exec(ctx, NewID("exec"), spec.Process, io)
}

// Result is what a finished command left.
type Result struct {
	Code           uint32
	Stdout, Stderr string
}

// Run runs a command in the task as an exec, from creation to deletion.
func (t *Task) Run(ctx context.Context, args ...string) (Result, error) {
	var stdout, stderr Buffer
	process, err := t.NewExec(ctx, t.node.Streams(cio.WithStreams(nil, &stdout, &stderr)), args...)
	if err != nil {
		return Result{}, err
	}
	var status containerd.ExitStatus
	if err = process.Start(ctx); err == nil {
		status, err = WaitExit(ctx, process)
	}
	_, deleteErr := process.Delete(ctx)
	return Result{status.ExitCode(), stdout.String(), stderr.String()}, errors.Join(err, deleteErr)
}

// Remove kills the task if it still runs, and deletes it and its container.
func (t *Task) Remove(ctx context.Context) error {
	if _, err := t.Delete(ctx, containerd.WithProcessKill); err != nil && !errdefs.IsNotFound(err) {
		return err
	}
	return removeContainer(ctx, t.Container)
}

func removeContainer(ctx context.Context, container containerd.Container) error {
	if task, err := container.Task(ctx, nil); err == nil {
		if _, err := task.Delete(ctx, containerd.WithProcessKill); err != nil && !errdefs.IsNotFound(err) {
			return fmt.Errorf("delete task %s: %w", container.ID(), err)
		}
	}
	return container.Delete(ctx, containerd.WithSnapshotCleanup)
}

// Buffer collects output, and may be read while it is written.
type Buffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *Buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *Buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}
