package compat

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) { node.Main(m.Run) }

// releases returns a value of TEST_TOOLS for each release of containerd, oldest first.
func releases(t *testing.T) []string {
	t.Helper()
	older := filepath.SplitList(os.Getenv("TEST_OLDER_TOOLS"))
	require.NotEmpty(t, older, "TEST_OLDER_TOOLS is not set: run `make test-compat`")
	var all []string
	for _, dir := range older {
		all = append(all, dir+string(filepath.ListSeparator)+os.Getenv("TEST_TOOLS"))
	}
	return append(all, os.Getenv("TEST_TOOLS"))
}

func TestPodsOutliveUpgradesOfContainerd(t *testing.T) {
	node.NeedControllers(t)
	all := releases(t)
	for name, path := range map[string][]string{"through every release": all, "from the oldest to the newest": {all[0], all[len(all)-1]}} {
		t.Run(name, func(t *testing.T) { upgradeAlong(t, path) })
	}
}

// upgradeAlong starts pods under each release, and requires that all of them work under the later ones.
func upgradeAlong(t *testing.T, path []string) {
	t.Helper()
	t.Setenv("TEST_TOOLS", path[0])
	r := &rig{Node: node.ForTest(t, node.Config{}), Assertions: require.New(t), ctx: t.Context()}
	versions := []string{r.version()}
	residents := r.startPods()

	for _, tools := range path[1:] {
		// One container of each pod is added before the upgrade, and ends in the middle of it.
		var leavers []*workload
		for _, resident := range residents {
			leavers = append(leavers, r.start(resident.Pod))
		}
		r.StopContainerd()
		from := time.Now()
		for _, leaver := range leavers {
			r.terminate(leaver)
		}
		to := time.Now().Add(time.Second)
		time.Sleep(2 * time.Second)
		t.Setenv("TEST_TOOLS", tools)
		r.NoError(r.StartContainerd(r.ctx))
		r.NotContains(versions, r.version())
		versions = append(versions, r.version())

		for _, leaver := range leavers {
			r.WithinRange(r.requireExit(leaver), from, to)
		}
		residents = slices.Concat(residents, r.startPods())
		for _, resident := range residents {
			r.requireWorking(resident)
			r.requireStop(r.start(resident.Pod))
		}
	}
	for _, resident := range residents {
		r.requireStop(resident)
	}
	t.Logf("%d pods went through %v", len(residents), versions)
}

type rig struct {
	*node.Node
	*require.Assertions

	ctx context.Context
}

// workload is a container that answers SIGUSR1 with a line, and SIGTERM with exit code 42.
type workload struct {
	*node.Container

	pid     int
	answers int
}

func (r *rig) version() string {
	version, err := r.Client.Version(r.ctx)
	r.NoError(err)
	return version.Version
}

// startPods starts a pod under each of the two ways to configure the shim.
func (r *rig) startPods() []*workload {
	var started []*workload
	for _, handler := range []string{"", node.LifecycleAsRunc} {
		pod, err := r.RunPod(r.ctx, handler, r.PodConfig(node.NewID("pod")))
		r.NoError(err)
		started = append(started, r.start(pod))
	}
	return started
}

func (r *rig) start(pod *node.Pod) *workload {
	const script = `trap 'exit 42' TERM; trap 'echo here' USR1; sleep 9999 & echo here; while :; do wait; done`
	container, err := pod.Run(r.ctx, pod.ContainerConfig(node.Shell(script)...))
	r.NoError(err)
	w := &workload{Container: container}
	r.awaitAnswer(w)
	w.pid, err = container.Pid(r.ctx)
	r.NoError(err)
	return w
}

func (r *rig) awaitAnswer(w *workload) {
	w.answers++
	r.NoError(node.Eventually(r.ctx, patience, func() error {
		stdout, _, err := w.Output(r.ctx)
		if err == nil && stdout != strings.Repeat("here\n", w.answers) {
			err = fmt.Errorf("the log holds %q, want %d lines", stdout, w.answers)
		}
		return err
	}))
}

// terminate ends a workload behind containerd's back.
func (r *rig) terminate(w *workload) {
	r.NoError(syscall.Kill(w.pid, syscall.SIGTERM))
	r.NoError(node.Eventually(r.ctx, patience, func() error { return node.Dead(w.pid) }))
}

func (r *rig) requireWorking(w *workload) {
	sandbox, err := r.CRI.PodSandboxStatus(r.ctx, &cri.PodSandboxStatusRequest{PodSandboxId: w.Pod.ID})
	r.NoError(err)
	r.Equal(cri.PodSandboxState_SANDBOX_READY, sandbox.GetStatus().GetState())
	pid, err := w.Pid(r.ctx)
	r.NoError(err)
	r.Equal(w.pid, pid)

	result, err := w.Exec(r.ctx, patience, node.Shell("kill -USR1 1; echo sent; exit 3")...)
	r.NoError(err)
	r.Equal(node.Result{Code: 3, Stdout: "sent\n"}, result)
	r.awaitAnswer(w)

	stats, err := r.CRI.ContainerStats(r.ctx, &cri.ContainerStatsRequest{ContainerId: w.ID})
	r.NoError(err)
	r.Positive(stats.GetStats().GetCpu().GetUsageCoreNanoSeconds().GetValue())
}

func (r *rig) requireStop(w *workload) {
	r.NoError(w.Stop(r.ctx, patience))
	r.requireExit(w)
}

// requireExit returns the time of the exit.
func (r *rig) requireExit(w *workload) time.Time {
	status, err := w.WaitExit(r.ctx, patience)
	r.NoError(err)
	r.EqualValues(42, status.GetExitCode())
	return time.Unix(0, status.GetFinishedAt())
}
