package e2e

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

const (
	// idle is one process that does nothing.
	idle = "exec sleep 9999"
	// untilTerm says "ready", and on SIGTERM says "bye" and exits with 42.
	untilTerm = "trap 'echo bye; exit 42' TERM; sleep 9999 >/dev/null 2>&1 & echo ready; wait"
	// killed is the exit code of a process ended by SIGKILL.
	killed = 137
)

func shell(script string, opts ...oci.SpecOpts) node.TaskSpec {
	return node.TaskSpec{Args: node.Shell(script), Spec: opts}
}

// edit makes a spec option of a plain change.
func edit(change func(*specs.Spec)) oci.SpecOpts {
	return func(_ context.Context, _ oci.Client, _ *containers.Container, spec *specs.Spec) error {
		change(spec)
		return nil
	}
}

func bindMount(source, target string, options ...string) oci.SpecOpts {
	return oci.WithMounts([]specs.Mount{{Type: "bind", Source: source, Destination: target, Options: append([]string{"rbind"}, options...)}})
}

// create makes a task that is removed when the test ends.
func (r *rig) create(spec node.TaskSpec) *node.Task {
	r.t.Helper()
	task, err := r.CreateTask(r.ctx, spec)
	r.NoError(err)
	r.afterwards(func(ctx context.Context) error { return ignoreNotFound(task.Remove(ctx)) })
	return task
}

func (r *rig) run(spec node.TaskSpec) *node.Task {
	r.t.Helper()
	task := r.create(spec)
	r.NoError(task.Start(r.ctx))
	return task
}

// runReady runs a task until it has said "ready".
func (r *rig) runReady(spec node.TaskSpec) *node.Task {
	r.t.Helper()
	task := r.run(spec)
	r.await(task.Stdout.String, "ready")
	return task
}

// output runs a task to a successful end, and returns what it wrote.
func (r *rig) output(spec node.TaskSpec) string {
	r.t.Helper()
	task := r.run(spec)
	code := r.finish(task)
	r.Zero(code, "stdout: %s\nstderr: %s", &task.Stdout, &task.Stderr)
	return task.Stdout.String()
}

// exec runs a script in a task to a successful end, and returns what it wrote.
func (r *rig) exec(task *node.Task, script string) string {
	r.t.Helper()
	process, stdout := r.startExec(task, script)
	code := r.finish(process)
	r.Zero(code, "output: %s", stdout)
	_, err := process.Delete(r.ctx)
	r.NoError(err)
	return stdout.String()
}

// startExec starts a script in a task. The buffer receives both its streams.
func (r *rig) startExec(task *node.Task, script string) (containerd.Process, *node.Buffer) {
	r.t.Helper()
	output := new(node.Buffer)
	process, err := task.NewExec(r.ctx, r.Streams(cio.WithStreams(nil, output, output)), node.Shell(script)...)
	r.NoError(err)
	r.NoError(process.Start(r.ctx))
	return process, output
}

// wait returns a process's exit code.
func (r *rig) wait(process containerd.Process) int {
	r.t.Helper()
	status, err := node.WaitExit(r.patient(), process)
	r.NoError(err, "wait for %s", process.ID())
	return int(status.ExitCode())
}

// waitLater sends Wait now, and returns the way to collect its exit code.
func (r *rig) waitLater(process containerd.Process) func() int {
	r.t.Helper()
	exited, err := process.Wait(r.ctx)
	r.NoError(err)
	r.status(process) // By the end of a later call, the Wait has all but surely reached the shim.
	return func() int {
		r.t.Helper()
		select {
		case status := <-exited:
			r.NoError(status.Error())
			return int(status.ExitCode())
		case <-time.After(patience):
			r.FailNow("no exit was told to a pending Wait", process.ID())
			return 0
		}
	}
}

// finish waits for the exit and for the end of the output.
func (r *rig) finish(process containerd.Process) int {
	r.t.Helper()
	code := r.wait(process)
	r.NoError(outputEnd(r.patient(), process))
	return code
}

func outputEnd(ctx context.Context, process containerd.Process) error {
	ended := make(chan struct{})
	go func() {
		process.IO().Wait()
		close(ended)
	}()
	select {
	case <-ended:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("the output of %s did not end: %w", process.ID(), ctx.Err())
	}
}

func (r *rig) status(process containerd.Process) containerd.ProcessStatus {
	r.t.Helper()
	status, err := process.Status(r.ctx)
	r.NoError(err)
	return status.Status
}

func (r *rig) await(text func() string, want string) {
	r.t.Helper()
	r.eventually(node.Holds(text, want))
}

// pod runs a pod that is removed when the test ends.
func (r *rig) pod(changes ...func(*cri.PodSandboxConfig)) *node.Pod {
	r.t.Helper()
	node.NeedControllers(r.t)
	config := r.PodConfig(node.NewID("pod"))
	for _, change := range changes {
		change(config)
	}
	pod, err := r.RunPod(r.ctx, "", config)
	r.NoError(err)
	r.afterwards(pod.Remove)
	return pod
}

func (r *rig) container(pod *node.Pod, script string, changes ...func(*cri.ContainerConfig)) *node.Container {
	r.t.Helper()
	config := pod.ContainerConfig(node.Shell(script)...)
	for _, change := range changes {
		change(config)
	}
	container, err := pod.Run(r.ctx, config)
	r.NoError(err)
	return container
}

// readyContainer runs a container until it has said "ready", and returns its pid as well.
func (r *rig) readyContainer(pod *node.Pod, script string) (*node.Container, int) {
	r.t.Helper()
	container := r.container(pod, script)
	r.await(r.logOf(container), "ready")
	pid, err := container.Pid(r.ctx)
	r.NoError(err)
	return container, pid
}

// logOf returns a view of a container's standard output.
func (r *rig) logOf(container *node.Container) func() string {
	return func() string {
		stdout, _, _ := container.Output(r.ctx)
		return stdout
	}
}

func (r *rig) exited(container *node.Container) *cri.ContainerStatus {
	r.t.Helper()
	status, err := container.WaitExit(r.ctx, patience)
	r.NoError(err)
	return status
}

// terminate ends a process behind the back of containerd and the shim.
func (r *rig) terminate(pid int) {
	r.t.Helper()
	r.NoError(syscall.Kill(pid, syscall.SIGTERM))
	r.awaitDeath(pid)
}

func (r *rig) awaitDeath(pid int) {
	r.t.Helper()
	r.eventually(func() error { return node.Dead(pid) })
}

func alive(pid int) bool { return node.Dead(pid) != nil }

// members lists the live processes of a container.
func members(id string) []node.Process {
	return slices.DeleteFunc(node.Processes(), func(p node.Process) bool {
		return !strings.Contains(p.Cgroup, id) || p.State == "Z" || p.State == "X"
	})
}

// waitChannels names the kernel functions in which a container's threads sleep.
func waitChannels(id string) string {
	var names []string
	for _, member := range members(id) {
		paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/wchan", member.Pid))
		for _, path := range paths {
			names = append(names, file(path)())
		}
	}
	return strings.Join(names, " ")
}

// awaitReaping requires that no zombie of this moment stays. One can keep a pid namespace from ending.
func (r *rig) awaitReaping() {
	r.t.Helper()
	for _, zombie := range node.Processes() {
		r.eventually(func() error {
			if now, ok := node.FindProcess(zombie.Pid); ok && zombie.State == "Z" && now.State == "Z" && strings.HasPrefix(now.Args[0], "runc:") {
				return fmt.Errorf("%v is not reaped", now)
			}
			return nil
		})
	}
}

func (r *rig) awaitMembers(id string, count int) {
	r.t.Helper()
	r.eventually(func() error {
		if found := members(id); len(found) != count {
			return fmt.Errorf("want %d processes, have %v", count, found)
		}
		return nil
	})
}

// counted returns what `seq count` prints.
func counted(count int) string {
	var text []byte
	for i := range count {
		text = append(strconv.AppendInt(text, int64(i+1), 10), '\n')
	}
	return string(text)
}

// sameText compares texts too long to print.
func sameText(want, got string) error {
	if want == got {
		return nil
	}
	at := 0
	for at < min(len(want), len(got)) && want[at] == got[at] {
		at++
	}
	return fmt.Errorf("got %d bytes, want %d; from byte %d got %.40q, want %.40q", len(got), len(want), at, got[at:], want[at:])
}

// wantExit waits for a process, and checks its code.
func wantExit(ctx context.Context, process containerd.Process, codes ...uint32) error {
	status, err := node.WaitExit(ctx, process)
	if err == nil && !slices.Contains(codes, status.ExitCode()) {
		err = fmt.Errorf("%s exited with %d, want one of %v", process.ID(), status.ExitCode(), codes)
	}
	return err
}

func ignoreNotFound(err error) error {
	if errors.Is(err, errdefs.ErrNotFound) {
		return nil
	}
	return err
}
