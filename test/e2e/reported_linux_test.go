package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"containerd-shim-lifecycle-v2/test/node"
)

// These cases come from, or are kin to, the bug reports of containerd and runc.

// containerd/containerd#4016
func TestKillAndDeleteWorkAfterTheRuntimesStateIsLost(t *testing.T) {
	r := shared(t)
	task := r.runReady(shell(untilTerm))
	state := filepath.Join("/run/containerd/runc", node.Namespace, task.ID())
	r.DirExists(state)
	r.NoError(os.RemoveAll(state))
	r.NoError(task.Kill(r.ctx, syscall.SIGTERM))
	r.deleteWithCode(task, 42)
	r.NoError(r.CheckClean(r.ctx, task.ID()))
}

// containerd/containerd#13849
func TestNoExitIsLostInABurstOfExits(t *testing.T) {
	r := shared(t)
	// In the host's pid namespace the orphans, too, fall to the shim.
	task := r.runReady(shell("for i in $(seq 200); do (sleep 9999 &); done; echo ready; "+idle, oci.WithHostNamespace(specs.PIDNamespace)))
	processes := []containerd.Process{task}
	for range node.Size(10, 200) {
		process, _ := r.startExec(task, idle)
		processes = append(processes, process)
	}
	all := members(task.ID())
	r.NoError(task.Kill(r.ctx, syscall.SIGKILL, containerd.WithKillAll))
	for _, process := range processes {
		r.Equal(killed, r.wait(process))
	}
	r.eventually(func() error {
		for _, member := range all {
			if zombie, ok := node.FindProcess(member.Pid); ok {
				return fmt.Errorf("%v was not reaped", zombie)
			}
		}
		return nil
	})
}

// opencontainers/runc#3223
func TestAnExecInAPausedTaskIsRefused(t *testing.T) {
	r := shared(t)
	task := r.run(shell(idle))
	process, err := task.NewExec(r.ctx, cio.NullIO, "true")
	r.NoError(err)
	r.NoError(task.Pause(r.ctx))
	r.ErrorContains(process.Start(r.patient()), "paused")
	r.NoError(task.Resume(r.ctx))
	r.Equal("ok\n", r.exec(task, "echo ok"))
}

// opencontainers/runc#3132
func TestACreateInAnotherTasksCgroupIsRefusedAndHarmsNobody(t *testing.T) {
	r := shared(t)
	owner := r.run(shell(idle))
	_ = r.refused(shell("true", oci.WithCgroup(node.CgroupsPath(node.Namespace+"-"+owner.ID()))))
	r.Equal("ok\n", r.exec(owner, "echo ok"))
}

// opencontainers/runc#2530
func TestAnExecAtThePidsLimitEndsAndSparesTheTask(t *testing.T) {
	r := shared(t)
	node.NeedControllers(t)
	task := r.run(shell(idle))
	for limit := range int64(6) {
		r.NoError(task.Update(r.ctx, containerd.WithResources(&specs.LinuxResources{Pids: &specs.LinuxPids{Limit: new(limit + 1)}})))
		ctx := r.patient()
		_, _ = task.Run(ctx, "true") // The runtime's own threads count, so it may or may not fit.
		r.NoError(ctx.Err())
		r.awaitMembers(task.ID(), 1)
	}
	r.awaitReaping()
	r.Equal(containerd.Running, r.status(task))
}

func TestAMemoryLimitTooSmallToStartLeavesNothing(t *testing.T) {
	r := shared(t)
	node.NeedControllers(t)
	_ = r.refused(shell("true", oci.WithMemoryLimit(16<<10), oci.WithMemorySwap(16<<10)))
}

// stuckExec returns an exec whose Start hangs, and a check that the Start has returned.
func (r *rig) stuckExec() (task *node.Task, process containerd.Process, returned func()) {
	r.t.Helper()
	// The runtime looks up the user's home, and opening a fifo blocks.
	task = r.runReady(shell("rm /etc/passwd; mkfifo /etc/passwd; " + untilTerm))
	process, err := task.NewExec(r.ctx, cio.NullIO, "true")
	r.NoError(err)
	started := make(chan error, 1)
	go func() { started <- process.Start(r.ctx) }()
	r.await(func() string { return waitChannels(task.ID()) }, "wait_for_partner")
	return task, process, func() { r.NotErrorIs(<-started, context.DeadlineExceeded) }
}

// opencontainers/runc#1432
func TestKillEndsATaskWhoseExecIsStuckStarting(t *testing.T) {
	r := shared(t)
	task, _, returned := r.stuckExec()
	r.within(time.Second, "State, Kill and Wait", func() {
		r.Equal(containerd.Running, r.status(task))
		r.NoError(task.Kill(r.patient(), syscall.SIGKILL))
		r.Equal(killed, r.wait(task))
	})
	returned()
}

func TestKillEndsAnExecThatIsStuckStarting(t *testing.T) {
	r := shared(t)
	task, process, returned := r.stuckExec()
	r.NoError(process.Kill(r.patient(), syscall.SIGKILL))
	r.Equal(killed, r.wait(process))
	returned()
	r.awaitMembers(task.ID(), 2)
	r.Equal(containerd.Running, r.status(task))
}

// containerd/containerd#9423
func TestStdinClosedBeforeTheStartIsDeliveredAndEnds(t *testing.T) {
	r := shared(t)
	var output node.Buffer
	process, err := r.run(shell(idle)).NewExec(r.ctx, r.Streams(cio.WithStreams(strings.NewReader("short\n"), &output, &output)), "cat")
	r.NoError(err)
	r.NoError(process.CloseIO(r.ctx, containerd.WithStdinCloser))
	r.NoError(process.Start(r.ctx))
	r.Zero(r.finish(process))
	r.Equal("short\n", output.String())
}

// opencontainers/runc#3448
func TestATaskKilledBeforeItsStartIsToldDead(t *testing.T) {
	r := shared(t)
	task := r.create(shell("true"))
	r.NoError(syscall.Kill(int(task.Pid()), syscall.SIGKILL))
	r.Equal(killed, r.wait(task))
	r.Error(task.Start(r.patient()))
	r.deleteWithCode(task, killed)
}
