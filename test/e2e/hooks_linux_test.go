package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

func withHooks(hooks specs.Hooks) oci.SpecOpts {
	return edit(func(spec *specs.Spec) { spec.Hooks = &hooks })
}

func hook(script string) []specs.Hook {
	return []specs.Hook{{Path: "/bin/sh", Args: node.Shell(script), Env: []string{"PATH=/usr/bin:/bin"}}}
}

func TestEachHookRunsOnceWithTheContainersState(t *testing.T) {
	r := shared(t)
	dir := r.dir()
	note := func(name string) []specs.Hook {
		return hook(fmt.Sprintf("cat >%s/%s; echo %[2]s >>%[1]s/order", dir, name))
	}
	task := r.complete(shell("true", bindMount(dir, dir), withHooks(specs.Hooks{
		Prestart:        note("prestart"),
		CreateRuntime:   note("createRuntime"),
		CreateContainer: note("createContainer"),
		StartContainer:  note("startContainer"),
		Poststart:       note("poststart"),
		Poststop:        note("poststop"),
	})))
	r.await(file(dir+"/order"), "poststop")
	order := strings.Fields(r.read(dir + "/order"))
	r.Len(order, 6)
	r.Equal([]string{"prestart", "createRuntime", "createContainer"}, order[:3])
	r.ElementsMatch([]string{"startContainer", "poststart"}, order[3:5])

	var state specs.State
	r.NoError(json.Unmarshal([]byte(r.read(dir+"/createRuntime")), &state))
	r.Equal(task.ID(), state.ID)
	r.EqualValues(task.Pid(), state.Pid)
	r.Equal(r.Bundle(node.Namespace, task.ID()), state.Bundle)
}

func TestAHookRunsInItsTasksBundle(t *testing.T) {
	r := shared(t)
	path := r.dir() + "/cwd"
	task := r.run(shell(idle, withHooks(specs.Hooks{CreateRuntime: hook("pwd -P >" + path)})))
	r.Equal(r.Bundle(node.Namespace, task.ID())+"\n", r.read(path))
}

func TestAFailingStartHookKeepsTheWorkloadFromRunning(t *testing.T) {
	r := shared(t)
	task := r.create(shell("echo ran", withHooks(specs.Hooks{StartContainer: hook("echo the hook objects >&2; exit 1")})))
	err := task.Start(r.ctx)
	r.NotZero(r.finish(task))
	r.Empty(task.Stdout.String())
	r.Contains(fmt.Sprint(err, task.Stderr.String()), "the hook objects")
}

func TestACDIDeviceBringsItsNodeEnvironmentAndHook(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		pod, marker := r.pod(), r.dir()+"/hooked"
		r.NoError(os.MkdirAll(r.Path("cdi"), 0o755))
		r.NoError(os.WriteFile(r.Path("cdi", "test.json"), fmt.Appendf(nil, `{"cdiVersion": "0.5.0", "kind": "vendor.test/zero",
			"devices": [{"name": "one", "containerEdits": {
				"env": ["DEVICE=/dev/vendor"],
				"deviceNodes": [{"path": "/dev/vendor", "hostPath": "/dev/zero"}],
				"hooks": [{"hookName": "createContainer", "path": %q}]}}]}`, r.script("echo yes >"+marker)), 0o644))
		r.NoError(r.RestartContainerd(r.ctx))

		container := r.container(pod, "head -c 3 $DEVICE | wc -c", func(config *cri.ContainerConfig) {
			config.CDIDevices = []*cri.CDIDevice{{Name: "vendor.test/zero=one"}}
		})
		r.exited(container)
		r.Equal("3\n", r.logOf(container)())
		r.Equal("yes\n", r.read(marker))
	})
}

// stuckHook says "stuck" in the file that it returns, and waits until that file is removed.
func (r *rig) stuckHook() (hooks []specs.Hook, path string) {
	path = r.dir() + "/stuck"
	r.t.Cleanup(func() { os.Remove(path) })
	return hook(fmt.Sprintf("echo stuck >%s; while [ -e %[1]s ]; do sleep 0.1; done", path)), path
}

func TestAStuckHookDelaysNoOtherTask(t *testing.T) {
	r := shared(t)
	neighbour := r.runReady(shell(untilTerm))
	hooks, stuck := r.stuckHook()
	created := make(chan error, 1)
	go func() {
		task, err := r.RunTask(r.ctx, shell("true", withHooks(specs.Hooks{CreateRuntime: hooks})))
		if err == nil {
			err = task.Remove(r.ctx)
		}
		created <- err
	}()
	r.await(file(stuck), "stuck")

	time.Sleep(node.Size(time.Second, 30*time.Second))
	r.Equal("ok\n", r.output(shell("echo ok")))
	r.within(100*time.Millisecond, "State, Stats, Kill and Wait", func() {
		r.Equal(containerd.Running, r.status(neighbour))
		r.NotZero(r.usage(neighbour).cpu)
		r.NoError(neighbour.Kill(r.ctx, syscall.SIGTERM))
		r.Equal(42, r.wait(neighbour))
	})
	r.Empty(created)
	r.NoError(os.Remove(stuck))
	r.NoError(<-created)
}

func TestSIGKILLEndsATaskStuckInItsStartHook(t *testing.T) {
	r := shared(t)
	hooks, stuck := r.stuckHook()
	dir := filepath.Dir(stuck)
	task := r.create(shell("true", bindMount(dir, dir), withHooks(specs.Hooks{StartContainer: hooks})))
	started := make(chan error, 1)
	go func() { started <- task.Start(r.ctx) }()
	r.await(file(stuck), "stuck")
	r.NoError(task.Kill(r.patient(), syscall.SIGKILL))
	r.NotZero(r.wait(task))
	<-started
	r.Empty(members(task.ID()))
}

func TestASlowPoststopHookDoesNotDelayDelete(t *testing.T) {
	r := shared(t)
	hooks, stuck := r.stuckHook()
	task := r.run(shell("exit 42", withHooks(specs.Hooks{Poststop: hooks})))
	r.Equal(42, r.wait(task))
	r.within(1500*time.Millisecond, "Delete", func() { r.NoError(task.Remove(r.patient())) })
	r.await(file(stuck), "stuck")
	r.NoError(os.Remove(stuck))
	r.NoError(r.CheckClean(r.ctx, task.ID()))
}
