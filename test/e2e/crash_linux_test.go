package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/containerd/containerd/api/events"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"containerd-shim-lifecycle-v2/test/node"
)

// role is one of the two processes that serve a task.
type role string

const (
	server role = "server"
	keeper role = "keeper"
)

// pair finds the two processes that serve a task, and waits while one is being replaced.
func pair(ctx context.Context, n *node.Node, namespace, id string) (pids map[role]int, err error) {
	err = node.Eventually(ctx, patience, func() error {
		pid, err := n.ServerPid(ctx, namespace, id)
		if err != nil {
			return err
		}
		process, _ := node.FindProcess(pid)
		if parent, _ := node.FindProcess(process.Parent); !node.IsStock() && !serves(parent) {
			return fmt.Errorf("%v has no keeper", process)
		}
		pids = map[role]int{server: pid, keeper: process.Parent}
		return nil
	})
	return pids, err
}

func serves(p node.Process) bool { return len(p.Args) > 1 && p.Args[1] == "serve" }

// strike signals one of a task's two processes, and returns once both are in place again.
func strike(ctx context.Context, n *node.Node, namespace, id string, victim role, signal syscall.Signal) error {
	before, err := pair(ctx, n, namespace, id)
	if err != nil {
		return err
	}
	if err := syscall.Kill(before[victim], signal); err != nil {
		return err
	}
	return node.Eventually(ctx, patience, func() error {
		after, err := pair(ctx, n, namespace, id)
		if err == nil && after[server] == before[server] {
			err = fmt.Errorf("the %s was not replaced: %v", victim, after)
		}
		return errors.Join(err, dead(before[victim]))
	})
}

func (r *rig) pair(task *node.Task) map[role]int {
	r.t.Helper()
	pids, err := pair(r.patient(), r.Node, node.Namespace, task.ID())
	r.NoError(err)
	return pids
}

func (r *rig) kill(victim role, task *node.Task) {
	r.t.Helper()
	r.NoError(strike(r.patient(), r.Node, node.Namespace, task.ID(), victim, syscall.SIGKILL))
}

// forBothRoles runs a test once for the server and once for the keeper.
func forBothRoles(t *testing.T, body func(*rig, role)) {
	t.Helper()
	inParallel(t)
	for _, victim := range []role{server, keeper} {
		t.Run(string(victim), func(t *testing.T) {
			if victim == keeper {
				skipOnStock(t)
			}
			alone(t, node.Config{}, func(r *rig) { body(r, victim) })
		})
	}
}

// trickle counts aloud until SIGTERM, then exits with 42.
const trickle = `trap 'exit 42' TERM; i=0; while :; do seq $((i+1)) $((i+500)); i=$((i+500)); usleep 10000; done`

func unbrokenCount(output string) error {
	return sameText(counted(max(1, strings.Count(output, "\n"))), output)
}

// outlives requires that all that a task has under way goes on across a mishap of its shim.
func (r *rig) outlives(mishap func(*node.Task)) {
	r.t.Helper()
	log := r.recordEvents()
	task := r.run(shell(trickle))
	exec, execOutput := r.startExec(task, untilTerm)
	terminal, s := r.terminalExec(task)
	input := r.session()
	filter, err := task.NewExec(r.ctx, input.io, "cat")
	r.NoError(err)
	r.NoError(filter.Start(r.ctx))
	unstarted, err := task.NewExec(r.ctx, cio.NullIO, node.Shell("exit 6")...)
	r.NoError(err)
	r.await(execOutput.String, "ready")
	r.ask(s, "x=21; echo $((x+1))nd", "22nd")
	r.ask(input, "before", "before")
	taskCode, execCode := r.waitLater(task), r.waitLater(exec)

	mishap(task)

	reloaded, err := task.Container.Task(r.ctx, nil)
	r.NoError(err)
	r.Equal(task.Pid(), reloaded.Pid())
	r.NoError(terminal.Resize(r.ctx, 99, 33))
	r.ask(s, "echo $((x*2))nd $(stty size); exit 5", "42nd 33 99")
	r.Equal(5, r.finish(terminal))
	r.ask(input, "after", "before\nafter\n")
	r.NoError(input.keys.Close())
	r.NoError(filter.CloseIO(r.ctx, containerd.WithStdinCloser))
	r.Zero(r.finish(filter))
	r.NoError(unstarted.Start(r.ctx))
	r.Equal(6, r.wait(unstarted))
	r.NoError(exec.Kill(r.ctx, syscall.SIGTERM))
	r.Equal(42, execCode())
	r.NoError(task.Kill(r.ctx, syscall.SIGTERM))
	r.Equal(42, taskCode())
	r.finish(task)
	r.NoError(unbrokenCount(task.Stdout.String()))
	r.NotContains(r.Log(), "shim disconnected\" id="+task.ID())

	r.NoError(task.Remove(r.ctx))
	r.eventually(func() error {
		var names []string
		// Only a crash may repeat an event, and then identically.
		for _, event := range slices.CompactFunc(log.of(task.ID()), sameEvent) {
			names = append(names, event.name)
		}
		return sameText("create start "+strings.Repeat("exec-added exec-started ", 3)+
			"exec-added exec-exit exec-exit exec-started exec-exit exec-exit exit delete", strings.Join(names, " "))
	})
}

func sameEvent(a, b namedEvent) bool { return proto.Equal(a.event, b.event) }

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
						again, err := task.Container.NewTask(r.ctx, cio.NullIO)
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

// hidePidfdInfo restarts containerd under a filter that answers PIDFD_GET_INFO as kernels before 6.13 do.
func (r *rig) hidePidfdInfo() {
	r.t.Helper()
	const (
		load, equal, and, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_ALU | unix.BPF_AND, unix.BPF_RET
		number, request          = 0, 24 // offsets in struct seccomp_data, on a little-endian machine
		withoutSize              = 0xffff
	)
	filter := []unix.SockFilter{
		{Code: load, K: number},
		{Code: equal, K: unix.SYS_IOCTL, Jf: 4},
		{Code: load, K: request},
		{Code: and, K: withoutSize},
		{Code: equal, K: unix.PIDFD_GET_INFO & withoutSize, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOTTY)},
		{Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	r.Zero(errno)
	r.NoError(r.RestartContainerd(r.ctx))
}

func TestOneDeathKeepsTheCodeWithoutPidfdInfo(t *testing.T) {
	needPrivateNamespaces(t) // The filter stays on the test's process.
	forBothRoles(t, func(r *rig, victim role) {
		r.hidePidfdInfo()
		r.outlives(func(task *node.Task) { r.kill(victim, task) })
	})
}

func TestTwoDeathsNeverInventACode(t *testing.T) {
	skipOnStock(t)
	inParallel(t)
	// The second death leaves the task to a reaper that is not the shim.
	codeAfterTwoDeaths := func(r *rig) int {
		task := r.runReady(shell(untilTerm))
		code := r.waitLater(task)
		r.kill(server, task)
		r.kill(keeper, task)
		r.NoError(task.Kill(r.ctx, syscall.SIGTERM))
		return code()
	}
	t.Run("with pidfd info", func(t *testing.T) {
		if !kernelAtLeast(6, 15) {
			t.Skip("PIDFD_INFO_EXIT needs Linux 6.15")
		}
		alone(t, node.Config{}, func(r *rig) { r.Equal(42, codeAfterTwoDeaths(r)) })
	})
	t.Run("without", func(t *testing.T) {
		needPrivateNamespaces(t)
		alone(t, node.Config{}, func(r *rig) {
			r.hidePidfdInfo()
			r.Contains([]int{42, 255}, codeAfterTwoDeaths(r))
		})
	})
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
