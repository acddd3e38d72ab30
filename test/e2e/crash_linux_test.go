package e2e

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/events"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"

	"containerd-shim-lifecycle-v2/test/node"
)

func TestATaskOutlivesASIGKILLOfItsShim(t *testing.T) {
	forBothRoles(t, func(r *rig, victim role) {
		r.outlives(func(task *node.Task) { r.kill(victim, task) })
	})
}

func TestAFrozenShimIsReplaced(t *testing.T) {
	forBothRoles(t, func(r *rig, victim role) {
		r.outlives(func(task *node.Task) {
			r.within(3*time.Second, "the replacement", func() {
				r.NoError(strike(r.patient(), r.Node, node.Namespace, task.ID(), victim, syscall.SIGSTOP))
			})
		})
	})
}

func TestPodsOutliveASIGKILLOfTheirShimAndAreSoonServed(t *testing.T) {
	forBothRoles(t, func(r *rig, victim role) {
		containers := r.runPods(node.Size(3, 110), 4)
		first := containers[0]
		r.within(100*time.Millisecond, "the return of service", func() {
			r.NoError(strike(r.patient(), r.Node, node.PodNamespace, first.ID, victim, syscall.SIGKILL))
		})
		r.repeat(len(containers), 4, func(i int) error {
			_, err := containers[i].Exec(r.ctx, 0, "true")
			return errors.Join(err, containers[i].Stop(r.ctx, 0))
		})
		for _, container := range containers {
			r.Equal("137 Error", r.verdict(container))
		}
	})
}

func TestAPausedMachineCausesNoFalseKill(t *testing.T) {
	skipOnStock(t)
	alone(t, node.Config{}, func(r *rig) {
		task := r.run(shell(idle))
		before := r.pair(task)
		signalBoth := func(signal syscall.Signal) {
			r.NoError(errors.Join(syscall.Kill(before[keeper], signal), syscall.Kill(before[server], signal)))
		}
		signalBoth(syscall.SIGSTOP)
		time.Sleep(node.Size(4*time.Second, time.Minute))
		signalBoth(syscall.SIGCONT)
		time.Sleep(time.Second)
		r.Equal(before, r.pair(task))
	})
}

func TestContainerdRestartsBesideAFrozenServer(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		task := r.runReady(shell(untilTerm))
		frozen := r.server(task)
		r.StopContainerd()
		r.NoError(syscall.Kill(frozen, syscall.SIGSTOP))
		r.terminate(int(task.Pid()))
		r.NoError(r.StartContainerd(r.ctx))
		r.Equal(42, r.wait(task))
	})
}

func TestEveryStateAndEveryLogOutlivesTheServer(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		created, paused, exited := r.create(shell("exit 5")), r.run(shell(idle)), r.run(shell("exit 7"))
		path := r.dir() + "/log"
		logged := r.run(node.TaskSpec{Args: node.Shell(trickle), IO: cio.LogURI(r.logger("binary", "trap '' TERM; exec cat <&3 5>&- >"+path))})
		filed := r.run(node.TaskSpec{Args: node.Shell(trickle), IO: cio.LogFile(path + ".file")})
		r.NoError(paused.Pause(r.ctx))
		before, err := node.WaitExit(r.ctx, exited)
		r.NoError(err)
		r.await(file(path+".file"), "1\n")

		for _, task := range []*node.Task{created, paused, exited, logged, filed} {
			r.kill(server, task)
		}

		after, err := node.WaitExit(r.ctx, exited)
		r.NoError(err)
		r.Equal(before, after)
		r.Equal(containerd.Paused, r.status(paused))
		r.NoError(paused.Resume(r.ctx))
		r.NotZero(r.usage(paused).cpu)
		r.NoError(created.Start(r.ctx))
		r.Equal(5, r.wait(created))
		for task, path := range map[*node.Task]string{logged: path, filed: path + ".file"} {
			r.NoError(task.Kill(r.ctx, syscall.SIGTERM))
			r.deleteWithCode(task, 42)
			r.NoError(unbrokenCount(r.read(path)))
		}
	})
}

func TestAnOOMKillIsStillToldAfterTheServerWasKilled(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		container := r.container(r.pod(), "until [ -e /go ]; do sleep 0.05; done; exec "+glutton, limitMemory)
		r.NoError(strike(r.patient(), r.Node, node.PodNamespace, container.ID, server, syscall.SIGKILL))
		pid, err := container.Pid(r.ctx)
		r.NoError(err)
		r.NoError(os.WriteFile(fmt.Sprintf("/proc/%d/root/go", pid), nil, 0o600))
		r.Equal("137 OOMKilled", r.verdict(container))
	})
}

func TestACreateCutShortByACrashIsRedone(t *testing.T) {
	forBothRoles(t, func(r *rig, victim role) {
		hooks, stuck := r.stuckHook()
		spec := shell("echo ran; exit 42", withHooks(specs.Hooks{CreateRuntime: hooks}))
		spec.ID = node.NewID("task")
		var task *node.Task
		done := make(chan error, 1)
		go func() {
			var err error
			task, err = r.RunTask(r.ctx, spec)
			done <- err
		}()
		r.await(file(stuck), "stuck")
		for _, process := range r.Shims() {
			if parent, _ := node.FindProcess(process.Parent); serves(parent) == (victim == server) || node.IsStock() {
				r.NoError(syscall.Kill(process.Pid, syscall.SIGKILL))
				break
			}
		}
		r.eventually(func() error {
			_ = os.Remove(stuck) // The hook runs again.
			if len(done) == 0 {
				return errors.New("the create has not ended")
			}
			return nil
		})
		r.NoError(<-done)
		r.Equal(42, r.finish(task))
		r.Equal("ran\n", task.Stdout.String())
	})
}

func TestACrashLoopBacksOffWhileTheTaskRuns(t *testing.T) {
	skipOnStock(t)
	inParallel(t)
	// The keeper's pause grows to this within a dozen deaths.
	for signal, pause := range map[syscall.Signal]time.Duration{syscall.SIGABRT: 2 * time.Second, syscall.SIGKILL: 40 * time.Millisecond} {
		t.Run(signal.String(), func(t *testing.T) {
			alone(t, node.Config{}, func(r *rig) {
				r.outlives(func(task *node.Task) {
					period := node.Size(2*time.Second, 30*time.Second)
					servers := r.endEveryServer(r.pair(task)[keeper], signal, period)
					r.t.Logf("%d servers in %v", servers, period)
					r.Greater(servers, 1)
					r.Less(servers, 15+int(period/pause))
					r.pair(task)
				})
			})
		})
	}
}

// endEveryServer signals each server of a keeper as it appears, and returns how many did.
func (r *rig) endEveryServer(keeperPid int, signal syscall.Signal, period time.Duration) int {
	r.t.Helper()
	seen := map[int]bool{}
	for start := time.Now(); time.Since(start) < period; time.Sleep(time.Millisecond) {
		for child := range strings.FieldsSeq(r.read(fmt.Sprintf("/proc/%d/task/%[1]d/children", keeperPid))) {
			pid, err := strconv.Atoi(child)
			r.NoError(err)
			if process, _ := node.FindProcess(pid); serves(process) && !seen[pid] {
				seen[pid] = true
				_ = syscall.Kill(pid, signal)
			}
		}
	}
	return len(seen)
}

func TestKillingEveryShimProcessOrphansNothing(t *testing.T) {
	inParallel(t)
	for name, containerdToo := range map[string]bool{"with containerd up": false, "with containerd too": true} {
		t.Run(name, func(t *testing.T) {
			alone(t, node.Config{}, func(r *rig) {
				log := r.recordEvents()
				running, exited := r.runReady(shell(forker, oci.WithHostNamespace(specs.PIDNamespace))), r.run(shell("exit 42"))
				paused := r.run(shell(idle))
				r.NoError(paused.Pause(r.ctx))
				r.eventually(func() error { return log.expect(exited.ID(), "create start exit") })

				if containerdToo {
					r.KillContainerd()
				}
				shims := r.Shims()
				for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
					for _, process := range shims {
						r.NoError(syscall.Kill(process.Pid, signal))
					}
				}
				if containerdToo {
					r.NoError(r.StartContainerd(r.ctx))
				} else {
					r.eventually(func() error { return log.expect(exited.ID(), "create start exit exit delete") })
					r.EqualValues(42, log.of(exited.ID())[4].event.(*events.TaskDelete).GetExitStatus())
				}
				r.NoError(r.CheckClean(r.ctx, running.ID(), exited.ID(), paused.ID()))

				for _, task := range []*node.Task{running, exited, paused} {
					r.eventually(func() error {
						again, err := r.anotherTask(r.ctx, task.Container)
						if err != nil {
							return err
						}
						return again.Start(r.ctx)
					})
				}
			})
		})
	}
}

func TestAWorkloadCannotTellThatItsShimHasCrashed(t *testing.T) {
	needNodeServer(t)
	alone(t, node.Config{}, func(r *rig) {
		r.lowerFileLimit()
		task := r.run(shell(idle))
		for _, victim := range []role{server, keeper} {
			r.kill(victim, task)
			r.sameAsStock(nil, withoutRlimits)
		}
	})
}

// pkill finds keeper and server under one name.
func TestATaskOutlivesStraySignalsToKeeperAndServerAtOnce(t *testing.T) {
	skipOnStock(t)
	alone(t, node.Config{}, func(r *rig) {
		r.outlives(func(task *node.Task) {
			for _, signal := range []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGUSR1} {
				pids := r.pair(task)
				r.NoError(errors.Join(syscall.Kill(pids[keeper], signal), syscall.Kill(pids[server], signal)))
				time.Sleep(200 * time.Millisecond)
				r.Equal(pids[keeper], r.pair(task)[keeper], signal)
			}
		})
	})
}

func TestATaskOutlivesStraySignalsToItsShim(t *testing.T) {
	forBothRoles(t, func(r *rig, victim role) {
		r.outlives(func(task *node.Task) {
			for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGINT, syscall.SIGPIPE, syscall.SIGUSR1, syscall.SIGHUP} {
				r.NoError(syscall.Kill(r.pair(task)[victim], signal))
				time.Sleep(200 * time.Millisecond)
			}
		})
	})
}
