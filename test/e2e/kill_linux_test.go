package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

func TestKillsRacingOrFollowingAnExitNeverFail(t *testing.T) {
	r := shared(t)
	home := r.run(shell(idle))
	r.repeat(node.Size(48, 2000), 4, func(i int) error {
		code := uint32(1 + i%100)
		args := node.Shell(fmt.Sprint("exit ", code))
		if i%2 == 0 {
			task, err := r.CreateTask(r.ctx, node.TaskSpec{Args: args, IO: cio.NullIO})
			if err != nil {
				return err
			}
			return errors.Join(r.killAtExit(task, code, i/2), task.Remove(r.ctx))
		}
		process, err := home.NewExec(r.ctx, cio.NullIO, args...)
		if err != nil {
			return err
		}
		err = r.killAtExit(process, code, i/2)
		_, deleteErr := process.Delete(r.ctx)
		return errors.Join(err, deleteErr)
	})
}

// killAtExit starts a process that exits at once, and kills it in the round's manner.
func (r *rig) killAtExit(process containerd.Process, code uint32, round int) error {
	if err := process.Start(r.ctx); err != nil {
		return err
	}
	signal, codes := syscall.SIGKILL, []uint32{code}
	switch round % 3 {
	case 0: // after the exit was told
		if err := wantExit(r.ctx, process, code); err != nil {
			return err
		}
	case 1: // racing, with a signal that cannot change the code
		signal = syscall.SIGCONT
	case 2: // racing, and either may win
		codes = append(codes, killed)
	}
	var opts []containerd.KillOpts
	if round%2 == 0 {
		opts = append(opts, containerd.WithKillAll)
	}
	return errors.Join(process.Kill(r.ctx, signal, opts...), wantExit(r.ctx, process, codes...))
}

func TestKillRefusesAnUnknownExecAndABadSignal(t *testing.T) {
	r := shared(t)
	task := r.run(shell(idle))
	r.ErrorIs(task.Kill(r.ctx, syscall.SIGKILL, containerd.WithKillExecID("unknown")), errdefs.ErrNotFound)
	r.ErrorIs(task.Kill(r.ctx, 999), errdefs.ErrInvalidArgument)
	r.NoError(task.Kill(r.ctx, 0))
	r.Equal(containerd.Running, r.status(task))
}

func TestKillReachesInitAloneUnlessAllIsAsked(t *testing.T) {
	r := shared(t)
	const loop = "while :; do sleep 9999 & wait; done"
	task := r.runReady(shell(`trap 'echo init USR1' USR1; trap : USR2
		(trap 'echo child USR1' USR1; trap 'echo child USR2' USR2; echo ready; ` + loop + `) & ` + loop))
	r.NoError(task.Kill(r.ctx, syscall.SIGUSR1))
	r.await(task.Stdout.String, "init USR1")
	r.NoError(task.Kill(r.ctx, syscall.SIGUSR2, containerd.WithKillAll))
	r.await(task.Stdout.String, "child USR2")
	r.NotContains(task.Stdout.String(), "child USR1")
}

func TestKillOfAnUnstartedTaskReleasesItsWaiters(t *testing.T) {
	r := shared(t)
	task := r.create(shell("echo ran"))
	code := r.waitLater(task)
	r.NoError(task.Kill(r.ctx, syscall.SIGKILL))
	r.Equal(killed, code())
	r.finish(task)
	r.Empty(task.Stdout.String())
}

func TestKillOfAnUnstartedExecReleasesItsWaiters(t *testing.T) {
	r := shared(t)
	task := r.run(shell(idle))
	process, err := task.NewExec(r.ctx, cio.NullIO, "true")
	r.NoError(err)
	code := r.waitLater(process)
	r.NoError(process.Kill(r.ctx, syscall.SIGKILL))
	r.Equal(killed, code())
	r.Error(process.Start(r.ctx))
	r.Equal(containerd.Running, r.status(task))
}

// freezerDir returns a process's cgroup in the hierarchy that can freeze it.
func (r *rig) freezerDir(pid uint32) string {
	r.t.Helper()
	process, ok := node.FindProcess(int(pid))
	r.True(ok)
	controller := "freezer"
	if node.CgroupLayout() == node.CgroupV2 {
		controller = ""
	}
	return filepath.Join("/sys/fs/cgroup", controller, node.CgroupParent(), process.Cgroup)
}

func (r *rig) freeze(cgroup string) {
	r.t.Helper()
	control, order, report, frozen := "/freezer.state", "FROZEN", "/freezer.state", "FROZEN"
	if node.CgroupLayout() == node.CgroupV2 {
		control, order, report, frozen = "/cgroup.freeze", "1", "/cgroup.events", "frozen 1"
	}
	r.await(func() string {
		r.NoError(os.WriteFile(cgroup+control, []byte(order), 0)) // v1 may need telling again.
		return r.read(cgroup + report)
	}, frozen)
}

func TestSIGKILLEndsATaskHoweverItIsFrozen(t *testing.T) {
	r := shared(t)
	for name, freeze := range map[string]func(*rig, *node.Task){
		"by Pause":   func(r *rig, task *node.Task) { r.NoError(task.Pause(r.ctx)) },
		"by SIGSTOP": func(r *rig, task *node.Task) { r.NoError(task.Kill(r.ctx, syscall.SIGSTOP, containerd.WithKillAll)) },
		"by another": func(r *rig, task *node.Task) { r.freeze(r.freezerDir(task.Pid())) },
		"in a cgroup below its own": func(r *rig, task *node.Task) {
			below := r.freezerDir(task.Pid()) + "/below"
			r.NoError(os.Mkdir(below, 0o755))
			for _, member := range members(task.ID()) {
				r.NoError(os.WriteFile(below+"/cgroup.procs", []byte(strconv.Itoa(member.Pid)), 0))
			}
			r.freeze(below)
		},
	} {
		r.sub(name, func(r *rig) {
			task := r.runReady(shell(untilTerm))
			freeze(r, task)
			r.NoError(task.Kill(r.patient(), syscall.SIGKILL))
			r.Equal(killed, r.wait(task))
			r.Empty(members(task.ID()))
		})
	}
}

// On v1 a process must leave a frozen parent to die, and those that init leaves behind must not be lost that way.
func TestSIGKILLUnderAFrozenParentLeavesNoProcess(t *testing.T) {
	needPrivateNamespaces(t) // systemd would have a say in the parent
	skipOnStock(t)
	alone(t, node.Config{}, func(r *rig) {
		spec := shell(untilTerm, oci.WithHostNamespace(specs.PIDNamespace))
		spec.ID = node.NewID("task")
		spec.Spec = append(spec.Spec, oci.WithCgroup(node.CgroupsPath("parent/"+spec.ID)))
		task := r.runReady(spec)
		r.freeze(filepath.Dir(r.freezerDir(task.Pid())))
		r.NoError(task.Kill(r.patient(), syscall.SIGKILL))
		r.Equal(killed, r.wait(task))
		r.Empty(members(task.ID()))
		r.NoError(task.Remove(r.ctx))
		for _, dir := range node.CgroupParentDirs() {
			r.eventually(func() error { return os.Remove(dir + "/parent") })
		}
	})
}

// forker leaves children that keep forking, and exits with 42 on SIGTERM.
const forker = `for i in $(seq 100); do sleep 9999 & done >/dev/null 2>&1
	for i in 1 2 3; do (while :; do sleep 9999 & usleep 10000; done) >/dev/null 2>&1 & done; ` + untilTerm

func TestNoProcessOutlivesTheExitInASharedPidNamespace(t *testing.T) {
	r := shared(t)
	r.sub("the host's", func(r *rig) {
		hostPids := oci.WithHostNamespace(specs.PIDNamespace)
		neighbour, task := r.run(shell(idle, hostPids)), r.runReady(shell(forker, hostPids))
		code, procs := r.waitLater(task), file(r.freezerDir(task.Pid())+"/cgroup.procs")
		r.NotEmpty(procs())
		r.NoError(syscall.Kill(int(task.Pid()), syscall.SIGTERM))
		r.Equal(42, code())
		r.Zero(strings.Count(procs(), "\n"), "processes alive when the exit was told")
		r.True(alive(int(neighbour.Pid())))
	})
	r.sub("a pod's", func(r *rig) {
		pod := r.pod(func(config *cri.PodSandboxConfig) {
			config.Linux.SecurityContext.NamespaceOptions.Pid = cri.NamespaceMode_POD
		})
		_, neighbour := r.readyContainer(pod, untilTerm)
		container, pid := r.readyContainer(pod, forker)
		r.terminate(pid)
		r.EqualValues(42, r.exited(container).GetExitCode())
		r.Empty(members(container.ID))
		r.True(alive(neighbour))
	})
}

func TestARecycledPidIsNeitherSignalledNorCredited(t *testing.T) {
	needPrivateNamespaces(t)
	alone(t, node.Config{}, func(r *rig) {
		hostPids := oci.WithHostNamespace(specs.PIDNamespace)
		home, task := r.run(shell(idle, hostPids)), r.run(shell("exit 3", hostPids))
		process, _ := r.startExec(home, "exit 3")
		for _, gone := range []containerd.Process{task, process} {
			r.Equal(3, r.wait(gone))
			heir := r.startWithPid(int(gone.Pid()))
			r.NoError(ignoreNotFound(gone.Kill(r.ctx, syscall.SIGKILL)))
			r.NoError(ignoreNotFound(gone.Kill(r.ctx, syscall.SIGKILL, containerd.WithKillAll)))
			r.NoError(heir.Process.Signal(syscall.SIGTERM))
			r.EqualError(heir.Wait(), "signal: terminated")
		}

		// Another child of the shim takes the pid. Its helpers and threads use up an unknown few first.
		for lead := 1; ; lead++ {
			r.Less(lead, 200, "no exec got pid %d", process.Pid())
			r.NoError(os.WriteFile(lastPid, []byte(strconv.Itoa(int(process.Pid())-1-lead%20)), 0))
			heir, _ := r.startExec(home, "exit 4")
			r.Equal(4, r.wait(heir))
			if heir.Pid() == process.Pid() {
				break
			}
		}
		r.Equal([]int{3, 3}, []int{r.wait(task), r.wait(process)})
		r.Equal(containerd.Running, r.status(home))
	})
}

// startWithPid starts a bystander with a given pid. The counter belongs to the node's pid namespace.
func (r *rig) startWithPid(pid int) *exec.Cmd {
	r.t.Helper()
	var cmd *exec.Cmd
	r.eventually(func() error {
		r.NoError(os.WriteFile(lastPid, []byte(strconv.Itoa(pid-1)), 0))
		cmd = exec.CommandContext(r.ctx, "sleep", "9999")
		r.NoError(cmd.Start())
		if cmd.Process.Pid != pid {
			return errors.Join(fmt.Errorf("pid %d is not free", pid), cmd.Process.Kill(), cmd.Wait())
		}
		return nil
	})
	return cmd
}

const lastPid = "/proc/sys/kernel/ns_last_pid"

func TestAProcessThatCannotDieStaysRunningAndIsNamed(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		task := r.RunUndying(r.t)
		code := r.waitLater(task)
		r.within(time.Second, "Kill", func() { r.NoError(task.Kill(r.patient(), syscall.SIGKILL)) })
		r.await(r.Log, task.WaitsIn)
		r.Regexp(fmt.Sprintf(`\b%d\b.*%s`, task.Pid(), task.WaitsIn), r.Log())
		r.Equal(containerd.Running, r.status(task))

		task.Thaw()
		r.Equal(killed, code())
	})
}
