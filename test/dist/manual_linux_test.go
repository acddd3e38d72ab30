package dist

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"containerd-shim-lifecycle-v2/test/node"
)

// bareNode is a node that has only the stock shim.
func bareNode(t *testing.T) *node.Node {
	t.Helper()
	node.NeedControllers(t)
	n := node.ForTest(t, node.Config{})
	require.NoError(t, os.Remove(n.ShimPath()))
	require.NoError(t, n.Reconfigure(t.Context(), configured(node.Stock, "")))
	return n
}

// configured takes the node's own handlers for the shim out of its config, and puts lines in.
func configured(defaultHandler, lines string) func(string) string {
	return func(config string) string {
		config = regexp.MustCompile(`(?m)^\[.*\.runtimes\.'lifecycle.*\n([^\[].*\n)*`).ReplaceAllString(config, "")
		return regexp.MustCompile(`default_runtime_name = .*`).ReplaceAllString(config, "default_runtime_name = '"+defaultHandler+"'") + lines
	}
}

// followManual takes the steps of docs/install.md, in order.
func followManual(t *testing.T, n *node.Node, prefix string, install, upgrade, uninstall func()) {
	t.Helper()
	ctx, is := t.Context(), require.New(t)
	ctl := func(args ...string) string {
		result, err := n.Operate(ctx, prefix+"/bin/lifecyclectl", args...)
		is.NoError(err)
		is.Zero(result.Code, "%q: %s%s", args, result.Stdout, result.Stderr)
		t.Logf("lifecyclectl %s\n%s", strings.Join(args, " "), result.Stdout)
		return result.Stdout
	}
	runPod := func(name, handler string) *node.Container {
		pod, err := n.RunPod(ctx, handler, n.PodConfig(name))
		is.NoError(err)
		container, err := pod.Run(ctx, pod.ContainerConfig("sleep", "9999"))
		is.NoError(err)
		return container
	}
	answers := func(c *node.Container) {
		result, err := c.Exec(ctx, 0, "echo", "here")
		is.NoError(err)
		is.Equal("here\n", result.Stdout)
	}
	elder := runPod("elder", "")

	install()
	lines := ctl("config")
	is.NoError(n.Reconfigure(ctx, configured(node.Stock, lines)))
	is.Contains(ctl("doctor"), prefix+"/bin/"+node.ShimName)
	trial := runPod("trial", "lifecycle")
	answers(trial)

	is.NoError(n.Reconfigure(ctx, configured("lifecycle", lines)))
	ordinary := runPod("ordinary", "")
	listed := ctl("ps")
	is.Contains(listed, "/trial")
	is.Contains(listed, "/ordinary")
	is.NotContains(listed, "/elder")

	upgrade()
	is.NotContains(ctl("status"), "the same")
	is.Contains(ctl("upgrade"), "moved from")
	is.Contains(ctl("status"), "the same")
	answers(trial)

	is.NoError(trial.Stop(ctx, time.Second))
	is.Contains(ctl("why", "trial"), "outlived SIGTERM")

	is.NoError(n.Reconfigure(ctx, configured(node.Stock, lines)))
	answers(ordinary)
	successor := runPod("successor", "")
	is.NoError(trial.Pod.Remove(ctx))
	is.NoError(ordinary.Pod.Remove(ctx))
	is.NoError(node.Eventually(ctx, node.Scaled(10*time.Second), func() error {
		return os.Remove(n.Path("lifecycle", "servers")) // which is empty once they have left
	}))
	is.Contains(ctl("status"), "No server is running")
	is.NoError(n.Reconfigure(ctx, configured(node.Stock, "")))
	uninstall()
	answers(elder)
	answers(successor)
	_ = filepath.WalkDir(prefix, func(path string, entry fs.DirEntry, err error) error {
		is.True(err != nil || entry.IsDir(), "%s is still installed", path)
		return nil
	})
}
