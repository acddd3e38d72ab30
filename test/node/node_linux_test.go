package node_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

func TestMain(m *testing.M) { node.Main(m.Run) }

// Every suite relies on the leftovers check, so it must be seen to notice each kind.
func TestLeftoversNoticeARunningTask(t *testing.T) {
	n, ctx := node.ForTest(t, node.Config{}), t.Context()
	task, err := n.RunTask(ctx, node.TaskSpec{Args: []string{"sleep", "600"}})
	require.NoError(t, err)
	result, err := task.Run(ctx, node.Shell("echo out; echo err >&2; exit 3")...)
	require.NoError(t, err)
	if want := (node.Result{Code: 3, Stdout: "out\n", Stderr: "err\n"}); result != want {
		t.Errorf("exec gave %+v, want %+v", result, want)
	}

	found := strings.Join(n.Leftovers(), "\n")
	for _, want := range []string{`["sleep" "600"]`, "containerd-shim", "cgroup /sys/", "mount /run/", "file /run/containerd/s/"} {
		if !strings.Contains(found, want) {
			t.Errorf("no %s among:\n%s", want, found)
		}
	}
	server, err := n.ServerPid(ctx, node.Namespace, task.ID())
	require.NoError(t, err)
	if !slices.ContainsFunc(n.Shims(), func(p node.Process) bool { return p.Pid == server }) {
		t.Errorf("server %d is not among %v", server, n.Shims())
	}
}

func TestClientsOutliveARestart(t *testing.T) {
	node.NeedControllers(t)
	n, ctx := node.ForTest(t, node.Config{}), t.Context()
	config := n.PodConfig("pod")
	config.Linux.SecurityContext.NamespaceOptions.Network = cri.NamespaceMode_POD
	pod, err := n.RunPod(ctx, "", config)
	require.NoError(t, err)
	container, err := pod.Run(ctx, pod.ContainerConfig(node.Shell("until [ -e /go ]; do sleep 0.05; done; echo done; exit 7")...))
	require.NoError(t, err)

	n.KillContainerd()
	require.NoError(t, n.StartContainerd(ctx))

	listed, err := n.Crictl(ctx, "ps", "-q")
	require.NoError(t, err)
	if strings.TrimSpace(listed) != container.ID {
		t.Errorf("crictl lists %q, want %s", listed, container.ID)
	}
	_, err = container.Exec(ctx, 0, "touch", "/go")
	require.NoError(t, err)
	status, err := container.WaitExit(ctx, time.Minute)
	require.NoError(t, err)
	stdout, _, err := container.Output(ctx)
	require.NoError(t, err)
	if status.GetExitCode() != 7 || stdout != "done\n" {
		t.Errorf("exit code %d and output %q, want 7 and done", status.GetExitCode(), stdout)
	}
}
