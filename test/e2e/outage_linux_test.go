package e2e

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/opencontainers/runtime-spec/specs-go"

	"containerd-shim-lifecycle-v2/test/node"
)

func TestAnExitWhileContainerdIsDownKeepsItsCodeAndTime(t *testing.T) {
	inParallel(t)
	for _, outage := range node.Size([]time.Duration{time.Second}, []time.Duration{3 * time.Second, time.Minute}) {
		// exitDuringOutage returns the times between which the process ended.
		exitDuringOutage := func(r *rig, pid int) (from, to time.Time) {
			r.KillContainerd()
			from = time.Now()
			r.terminate(pid)
			to = time.Now().Add(outage / 2)
			time.Sleep(outage)
			r.NoError(r.StartContainerd(r.ctx))
			return from, to
		}
		t.Run(fmt.Sprint("task ", outage), func(t *testing.T) {
			alone(t, node.Config{}, func(r *rig) {
				task := r.runReady(shell(untilTerm))
				from, to := exitDuringOutage(r, int(task.Pid()))
				status, err := task.Status(r.ctx)
				r.NoError(err)
				r.EqualValues(42, status.ExitStatus)
				r.WithinRange(status.ExitTime, from, to)
				r.Equal(42, r.finish(task))
				r.Equal("ready\nbye\n", task.Stdout.String())
			})
		})
		t.Run(fmt.Sprint("pod ", outage), func(t *testing.T) {
			alone(t, node.Config{}, func(r *rig) {
				container, pid := r.readyContainer(r.pod(), untilTerm)
				from, to := exitDuringOutage(r, pid)
				status := r.exited(container)
				r.Equal("42 Error", fmt.Sprint(status.GetExitCode(), " ", status.GetReason()))
				r.WithinRange(time.Unix(0, status.GetFinishedAt()), from, to)
				r.t.Logf("the log holds %q", r.logOf(container)())
			})
		})
	}
}

func TestAMebibytePerStreamIsTakenWhileContainerdIsDown(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		// Counting to 165,000 takes just under 1 MiB. One long line spares CRI a write for each number.
		line := func(count int) string { return strings.ReplaceAll(counted(count), "\n", " ") + "\n" }
		const fits, more = 165000, 900000
		container, pid := r.readyContainer(r.pod(), fmt.Sprintf(`
			line() { seq $1 | tr '\n' ' '; echo; }
			trap 'line %d; line %[1]d >&2; echo yes >/taken; line %d; echo yes >/passed' TERM
			sleep 9999 & echo ready; wait; wait`, fits, more))
		root := fmt.Sprintf("/proc/%d/root/", pid)
		r.StopContainerd()
		r.NoError(syscall.Kill(pid, syscall.SIGTERM))
		r.await(file(root+"taken"), "yes")
		time.Sleep(time.Second)
		r.NoFileExists(root+"passed", "beyond its buffer a writer must block")

		r.NoError(r.StartContainerd(r.ctx))
		r.await(file(root+"passed"), "yes")
		want := "ready\n" + line(fits) + line(more)
		r.eventually(func() error {
			stdout, stderr, err := container.Output(r.ctx)
			return errors.Join(err, sameText(want, stdout), sameText(line(fits), stderr))
		})
	})
}

func TestTasksInEveryStateOutliveARestart(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		created, paused, running := r.create(shell("exit 5")), r.run(shell(idle)), r.run(shell(idle))
		process, output := r.startExec(running, untilTerm)
		r.await(output.String, "ready")
		r.NoError(paused.Pause(r.ctx))

		r.KillContainerd()
		r.terminate(int(process.Pid()))
		r.NoError(r.StartContainerd(r.ctx))

		r.Equal(42, r.wait(process))
		r.Equal(containerd.Paused, r.status(paused))
		r.NoError(paused.Resume(r.ctx))
		r.NoError(created.Start(r.ctx))
		r.Equal(5, r.wait(created))
		r.Equal("ok\n", r.exec(running, "echo ok"))
	})
}

func TestEventsOfAnOutageArriveInOrderAfterIt(t *testing.T) {
	// A subscriber could not be back in time, so the events are read from containerd's log.
	alone(t, node.Config{LogLevel: "trace"}, func(r *rig) {
		task := r.runReady(shell(untilTerm))
		r.startExec(task, idle)
		forwarded := func(log string) string {
			var topics []string
			for _, match := range regexp.MustCompile(`event forwarded.* topic=/tasks/(\S+) `).FindAllStringSubmatch(log, -1) {
				topics = append(topics, match[1])
			}
			return strings.Join(topics, " ")
		}
		r.await(func() string { return forwarded(r.Log()) }, "create start exec-added exec-started")

		r.StopContainerd()
		before := len(r.Log())
		r.terminate(int(task.Pid()))
		time.Sleep(node.Size(time.Second, time.Minute))
		r.NoError(r.StartContainerd(r.ctx))
		r.NoError(task.Remove(r.ctx))
		r.await(func() string { return forwarded(r.Log()[before:]) }, "exit exit delete")
	})
}

func TestContainerdKilledDuringACreateLeavesNothing(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		hooks, stuck := r.stuckHook()
		spec := shell(idle, withHooks(specs.Hooks{CreateRuntime: hooks}))
		spec.ID = node.NewID("task")
		container, err := r.NewContainer(r.ctx, spec)
		r.NoError(err)
		failed := make(chan error, 1)
		go func() {
			_, err := r.NewTask(r.ctx, container, spec)
			failed <- err
		}()
		r.await(file(stuck), "stuck")
		r.KillContainerd()
		r.Error(<-failed)
		r.NoError(os.Remove(stuck))
		r.NoError(r.StartContainerd(r.ctx))

		r.NoError(r.RemoveAll(r.ctx))
		r.NoError(r.CheckClean(r.ctx))
		r.Equal("ok\n", r.output(node.TaskSpec{ID: spec.ID, Args: []string{"echo", "ok"}}))
	})
}
