package e2e

import (
	"context"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/errdefs/pkg/errgrpc"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

// hold opens one of a process's files from outside, as a monitoring agent might.
func (r *rig) hold(pid int, name string, flag int) *os.File {
	r.t.Helper()
	held, err := os.OpenFile(fmt.Sprintf("/proc/%d/%s", pid, name), flag|syscall.O_NOCTTY, 0)
	r.NoError(err)
	r.t.Cleanup(func() { held.Close() })
	return held
}

func TestAnExitIsToldWhileAnOutsiderHoldsStdout(t *testing.T) {
	r := shared(t)
	r.sub("of a pod", func(r *rig) {
		container, pid := r.readyContainer(r.pod(), untilTerm)
		r.hold(pid, "fd/1", os.O_WRONLY)
		r.terminate(pid)
		r.within(1500*time.Millisecond, "the exit", func() { r.EqualValues(42, r.exited(container).GetExitCode()) })
		r.Equal("ready\nbye\n", r.logOf(container)())
	})
	r.sub("of a terminal", func(r *rig) {
		task, s := r.terminalTask()
		r.hold(int(task.Pid()), "fd/1", os.O_WRONLY)
		r.ask(s, "echo $((6*7))nd; exit 42", "42nd")
		r.within(1500*time.Millisecond, "the exit", func() { r.Equal(42, r.finish(task)) })
	})
}

func TestAnExitIsToldWhileAnOutsiderKeepsWriting(t *testing.T) {
	r := shared(t)
	task := r.runReady(shell(untilTerm))
	stdout := r.hold(int(task.Pid()), "fd/1", os.O_WRONLY)
	go func() {
		for err := error(nil); err == nil; time.Sleep(time.Millisecond) {
			_, err = stdout.WriteString("noise\n")
		}
	}()
	r.terminate(int(task.Pid()))
	r.within(1500*time.Millisecond, "the exit", func() { r.Equal(42, r.finish(task)) })
	r.Contains(task.Stdout.String(), "bye\n")
}

func TestStopSucceedsWhileAnOutsiderHoldsAFileInTheRootfs(t *testing.T) {
	r := shared(t)
	container, pid := r.readyContainer(r.pod(), untilTerm)
	held, err := os.Open(r.Bundle(node.PodNamespace, container.ID) + "/rootfs/etc/passwd")
	r.NoError(err)
	defer held.Close()
	r.within(time.Second, "Stop", func() { r.NoError(container.Stop(r.patient(), time.Minute)) })
	r.EqualValues(42, r.exited(container).GetExitCode())
	r.False(alive(pid))
	r.NoError(held.Close())
	r.NoError(r.CheckClean(r.ctx, container.ID))
}

func TestAnExecReturnsWhileItsBackgroundChildLivesOn(t *testing.T) {
	r := shared(t)
	container, _ := r.readyContainer(r.pod(), untilTerm)
	probe := func(script string) node.Result {
		result, err := container.Exec(r.patient(), 10*time.Second, node.Shell(script)...)
		r.NoError(err)
		return result
	}
	r.within(1500*time.Millisecond, "the exec", func() {
		r.Equal(node.Result{Stdout: "hi\n"}, probe(
			"echo hi; (until [ -e /go ]; do sleep 0.1; done; seq 900000 && seq 900000 >&2 && touch /wrote) &"))
	})
	r.Zero(probe("touch /go; until [ -e /wrote ]; do sleep 0.1; done").Code)
}

func TestATimedOutProbeTakesItsProcessGroupAndNoMore(t *testing.T) {
	r := shared(t)
	container, _ := r.readyContainer(r.pod(), untilTerm)
	r.within(1500*time.Millisecond, "a probe with a timeout of 1s", func() {
		_, err := container.Exec(r.patient(), time.Second, node.Shell("sleep 999 | cat")...)
		r.ErrorContains(err, "timeout 1s exceeded")
	})
	r.awaitMembers(container.ID, 2)
	status, err := container.Status(r.ctx)
	r.NoError(err)
	r.Equal(cri.ContainerState_CONTAINER_RUNNING, status.GetState())
}

func TestKillAllOfAnExecSparesTheTask(t *testing.T) {
	r := shared(t)
	task := r.run(shell(idle))
	process, _ := r.startExec(task, "sleep 999 | cat; true")
	r.awaitMembers(task.ID(), 4)
	r.NoError(process.Kill(r.ctx, syscall.SIGKILL, containerd.WithKillAll))
	r.Equal(killed, r.finish(process))
	r.awaitMembers(task.ID(), 1)
	r.Equal(containerd.Running, r.status(task))
}

func TestAnExitIsToldWhileNobodyReadsStdinOrStdout(t *testing.T) {
	r := shared(t)
	reader := &pausedWriter{resumed: make(chan struct{})}
	defer close(reader.resumed)
	task := r.run(node.TaskSpec{
		Args: node.Shell("yes; true"),
		IO:   r.Streams(cio.WithStreams(strings.NewReader(counted(900000)), reader, reader)),
	})
	r.await(func() string { return waitChannels(task.ID()) }, "pipe_w")
	r.within(1500*time.Millisecond, "Kill, Wait and Delete", func() {
		r.NoError(task.Kill(r.ctx, syscall.SIGKILL))
		r.Equal(killed, r.wait(task))
		r.NoError(r.deleteTask(r.patient(), task.ID()))
	})
}

// deleteTask deletes without the client's own checks and its wait for the output.
func (r *rig) deleteTask(ctx context.Context, id string) error {
	_, err := r.Client.TaskService().Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id})
	return errgrpc.ToNative(err)
}
