package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

const (
	// patience bounds every wait: speed means nothing under emulation.
	patience = 3 * time.Minute
	// untilTerm says "ready", and exits with 42 on SIGTERM.
	untilTerm = "trap 'exit 42' TERM; sleep 9999 & echo ready; wait"
)

func TestMain(m *testing.M) {
	if !node.UsesSystemd() {
		fmt.Println("These tests run in a guest: make test-vm")
		return
	}
	node.Main(func() int {
		code := m.Run()
		if shared != nil {
			if err := shared.Close(); err != nil {
				fmt.Println(err)
				return 1
			}
		}
		return code
	})
}

var complaint = regexp.MustCompile(`.* level=(warning|error) .*`)

// shared passes from one test to the next until one fails, as a node is slow to start here.
var shared *node.Node

// guest is the machine with a node on it. Its methods fail the test instead of returning errors.
type guest struct {
	*node.Node
	*require.Assertions

	t   *testing.T
	ctx context.Context
}

// start gives a test the node. When the test ends nothing may be left, not even a scope in systemd.
func start(t *testing.T) *guest {
	t.Helper()
	if shared == nil {
		var err error
		shared, err = node.Start(t.Context(), node.Config{})
		require.NoError(t, err)
	}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), patience)
		defer cancel()
		assert.NoError(t, errors.Join(shared.RemoveAll(ctx), shared.CheckClean(ctx), node.Eventually(ctx, patience, noScopes)))
		if t.Failed() {
			t.Logf("containerd's log has:\n%s", strings.Join(complaint.FindAllString(shared.Log(), -1), "\n"))
			assert.NoError(t, shared.Close())
			shared = nil
		}
	})
	return &guest{shared, require.New(t), t, t.Context()}
}

func noScopes() error {
	units, err := exec.Command("systemctl", "list-units", "--all", "--no-legend", "cri-containerd-*.scope", "test-*.scope").CombinedOutput()
	if len(units) > 0 {
		return fmt.Errorf("systemd still has:\n%s", units)
	}
	return err
}

func (g *guest) sub(name string, body func(*guest)) {
	g.t.Run(name, func(t *testing.T) { body(&guest{g.Node, require.New(t), t, t.Context()}) })
}

func (g *guest) patient() context.Context {
	ctx, cancel := context.WithTimeout(g.ctx, patience)
	g.t.Cleanup(cancel)
	return ctx
}

func (g *guest) eventually(check func() error) {
	g.t.Helper()
	g.NoError(node.Eventually(g.ctx, patience, check))
}

func (g *guest) await(text func() string, want string) {
	g.t.Helper()
	g.eventually(node.Holds(text, want))
}

// host runs a program outside any container, also during a test's clean-up.
func (g *guest) host(args ...string) string {
	g.t.Helper()
	output, err := exec.CommandContext(context.WithoutCancel(g.ctx), args[0], args[1:]...).CombinedOutput()
	g.NoError(err, "%q: %s", args, output)
	return strings.TrimSpace(string(output))
}

func (g *guest) read(path ...string) string {
	g.t.Helper()
	data, err := os.ReadFile(filepath.Join(path...))
	g.NoError(err)
	return strings.TrimSpace(string(data))
}

func (g *guest) cgroupOf(pid int) string {
	g.t.Helper()
	return "/sys/fs/cgroup" + strings.TrimPrefix(g.read(fmt.Sprintf("/proc/%d/cgroup", pid)), "0::")
}

// task runs a script until it has said "ready".
func (g *guest) task(script string, opts ...oci.SpecOpts) *node.Task {
	g.t.Helper()
	task, err := g.RunTask(g.patient(), node.TaskSpec{Args: node.Shell(script), Spec: opts})
	g.NoError(err)
	g.await(task.Stdout.String, "ready")
	return task
}

func (g *guest) exec(task *node.Task, script string) string {
	g.t.Helper()
	result, err := task.Run(g.patient(), node.Shell(script)...)
	g.NoError(err)
	g.Zero(result.Code, result.Stderr)
	return strings.TrimSpace(result.Stdout)
}

// stop signals a process and returns its exit code.
func (g *guest) stop(process containerd.Process, signal syscall.Signal) int {
	g.t.Helper()
	g.NoError(process.Kill(g.patient(), signal))
	status, err := node.WaitExit(g.patient(), process)
	g.NoError(err)
	return int(status.ExitCode())
}

// pod runs a pod in a slice of its own, as the kubelet does, with the given systemd properties.
func (g *guest) pod(properties ...string) *node.Pod {
	g.t.Helper()
	name := strings.ReplaceAll(node.NewID("pod"), "-", "")
	slice := strings.TrimSuffix(filepath.Base(node.CgroupParent()), ".slice") + "-" + name + ".slice"
	g.host("systemctl", "start", slice)
	g.t.Cleanup(func() { g.host("systemctl", "stop", slice) })
	if len(properties) > 0 {
		g.host(append([]string{"systemctl", "set-property", "--runtime", slice}, properties...)...)
	}
	config := g.PodConfig(name)
	config.Linux.CgroupParent = filepath.Join(node.CgroupParent(), slice)
	pod, err := g.RunPod(g.patient(), "", config)
	g.NoError(err)
	g.t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(g.ctx), patience)
		defer cancel()
		g.NoError(pod.Remove(ctx))
		g.NoError(node.Eventually(ctx, patience, func() error { return noneBelow(config.Linux.CgroupParent) }))
	})
	return pod
}

// noneBelow is asked before a slice is stopped, which would take its scopes along unseen.
func noneBelow(slice string) error {
	scopes, err := filepath.Glob("/sys/fs/cgroup" + slice + "/*.scope")
	if len(scopes) > 0 {
		return fmt.Errorf("left behind: %v", scopes)
	}
	return err
}

// container runs a script in a pod. Unless its resources are nil, they are the container's.
func (g *guest) container(pod *node.Pod, script string, resources *cri.LinuxContainerResources) *node.Container {
	g.t.Helper()
	config := pod.ContainerConfig(node.Shell(script)...)
	config.Linux.Resources = resources
	container, err := pod.Run(g.patient(), config)
	g.NoError(err)
	return container
}

// ready waits until a container has said "ready", and returns its pid.
func (g *guest) ready(container *node.Container) int {
	g.t.Helper()
	g.await(func() string {
		stdout, _, _ := container.Output(g.ctx)
		return stdout
	}, "ready")
	pid, err := container.Pid(g.ctx)
	g.NoError(err)
	return pid
}

func (g *guest) probe(container *node.Container, script string) string {
	g.t.Helper()
	result, err := container.Exec(g.ctx, patience, node.Shell(script)...)
	g.NoError(err)
	g.Zero(result.Code, result.Stderr)
	return strings.TrimSpace(result.Stdout)
}

// verdict waits for a container's exit, and returns the code and reason that the kubelet would show.
func (g *guest) verdict(container *node.Container) string {
	g.t.Helper()
	status, err := container.WaitExit(g.ctx, patience)
	g.NoError(err)
	return fmt.Sprint(status.GetExitCode(), " ", status.GetReason())
}

func (g *guest) server(namespace, id string) int {
	g.t.Helper()
	pid, err := g.ServerPid(g.patient(), namespace, id)
	g.NoError(err)
	return pid
}
