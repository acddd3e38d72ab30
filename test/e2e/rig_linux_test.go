package e2e

import (
	"context"
	"flag"
	"math"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/test/node"
)

// patience bounds a wait for something whose speed is not the point of the test.
var patience = node.Scaled(20 * time.Second)

// aloneVar marks the process that runs a single test on a node of its own.
const aloneVar = "TEST_E2E_ALONE"

func TestMain(m *testing.M) {
	// The tests mostly wait, so more run at once than there are cores. The command line overrides this.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	// What the caller's shell left open would reach every child, and look like the shim's leak.
	_ = unix.CloseRange(3, math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC)
	node.Main(m.Run)
}

// rig is a node as one test sees it. Its methods fail the test instead of returning errors, so
// they belong to the test's goroutine.
type rig struct {
	*node.Node
	*require.Assertions

	t   *testing.T
	ctx context.Context
}

func newRig(t *testing.T, n *node.Node) *rig {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), node.Scaled(node.Size(2*time.Minute, 2*time.Hour)))
	t.Cleanup(cancel)
	return &rig{Node: n, Assertions: require.New(t), t: t, ctx: ctx}
}

// common is the node of the tests that disturb no other.
var common struct {
	sync.Mutex
	node   *node.Node
	users  int
	failed bool
}

// shared runs the test in parallel on the common node. The last test to end checks it for leftovers.
func shared(t *testing.T) *rig {
	t.Helper()
	common.Lock()
	common.users++ // Every user is counted before the first resumes from Parallel.
	common.Unlock()
	t.Cleanup(func() { leaveCommon(t) })
	t.Parallel()

	common.Lock()
	defer common.Unlock()
	if common.node == nil {
		n, err := node.Start(t.Context(), node.Config{})
		require.NoError(t, err)
		common.node = n
	}
	return newRig(t, common.node)
}

func leaveCommon(t *testing.T) {
	t.Helper()
	common.Lock()
	defer common.Unlock()
	common.users--
	common.failed = common.failed || t.Failed()
	if common.users > 0 || common.node == nil {
		return
	}
	if common.failed {
		t.Logf("the common node's log ends:\n%s", common.node.LogTail())
	} else {
		assert.NoError(t, common.node.CheckClean(context.WithoutCancel(t.Context())), "after all tests of the common node")
	}
	assert.NoError(t, common.node.Close())
	common.node = nil
}

// alone gives body a node that it may wreck. A process holds one node, so to run in parallel the
// test runs again in a process, and namespaces, of its own.
func alone(t *testing.T, config node.Config, body func(*rig)) {
	t.Helper()
	if os.Getenv(aloneVar) != "" || node.UsesSystemd() {
		body(newRig(t, node.ForTest(t, config)))
		return
	}
	t.Parallel()
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	args := []string{"-test.v", "-test.run=" + pattern, "-test.parallel=" + parallelism()}
	flag.Visit(func(f *flag.Flag) {
		if !strings.HasPrefix(f.Name, "test.") {
			args = append(args, "-"+f.Name+"="+f.Value.String())
		}
	})
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", args...)
	cmd.Env = append(node.OutsideEnv(), aloneVar+"=1")
	output, err := cmd.CombinedOutput()
	if said := regexp.MustCompile(`(?m)^(=== .*|\s*--- .*|PASS|FAIL)\n`).ReplaceAll(output, nil); len(said) > 0 {
		_, _ = t.Output().Write(said)
	}
	switch {
	case err != nil:
		t.Fatal(err)
	case strings.Contains(string(output), "--- SKIP: "+t.Name()+" "):
		t.SkipNow()
	case !strings.Contains(string(output), "--- PASS: "+t.Name()+" "):
		t.Fatal("the test did not run in its own process")
	}
}

// inParallel is for a test whose subtests are each alone. Under systemd they must take turns.
func inParallel(t *testing.T) {
	t.Helper()
	if !node.UsesSystemd() {
		t.Parallel()
	}
}

func parallelism() string { return flag.Lookup("test.parallel").Value.String() }

// sub runs a subtest on the same node.
func (r *rig) sub(name string, body func(*rig)) {
	r.t.Run(name, func(t *testing.T) { body(newRig(t, r.Node)) })
}

// loaded widens a bound when other tests compete for the machine.
func loaded(bound time.Duration) time.Duration {
	if parallelism() == "1" {
		return bound
	}
	return bound + 4*time.Second
}

// within requires that step ends in time.
func (r *rig) within(bound time.Duration, what string, step func()) {
	r.t.Helper()
	start := time.Now()
	step()
	took := time.Since(start)
	r.t.Logf("%s took %v", what, took.Round(100*time.Microsecond))
	r.LessOrEqual(took, node.Scaled(loaded(bound)), what)
}

// patient returns a context for one call that a faulty shim would never answer.
func (r *rig) patient() context.Context {
	ctx, cancel := context.WithTimeout(r.ctx, patience)
	r.t.Cleanup(cancel)
	return ctx
}

func (r *rig) eventually(check func() error) {
	r.t.Helper()
	r.NoError(node.Eventually(r.ctx, patience, check))
}

// repeat runs step count times, width at once, and requires that none fails.
func (r *rig) repeat(count, width int, step func(i int) error) {
	r.t.Helper()
	var group errgroup.Group
	group.SetLimit(width)
	failures := make(chan error, count)
	for i := range count {
		group.Go(func() error {
			err := step(i)
			if err != nil {
				failures <- err
			}
			return err
		})
	}
	err := group.Wait()
	r.NoError(err, "%d of %d failed", len(failures), count)
}

// afterwards registers clean-up, which runs when the test's own context has ended.
func (r *rig) afterwards(step func(context.Context) error) {
	r.t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.ctx), node.Size(patience, 10*time.Minute))
		defer cancel()
		if !r.t.Failed() {
			assert.NoError(r.t, step(ctx), "clean-up")
		}
	})
}

// dir makes a directory that any user of a container can reach.
func (r *rig) dir() string {
	r.t.Helper()
	dir := r.Path("tmp", node.NewID("dir"))
	r.NoError(os.Mkdir(dir, 0o777))
	r.NoError(os.Chmod(dir, 0o777))
	return dir
}

// script writes a shell script for the host to run, as a hook or a logger.
func (r *rig) script(body string) string {
	r.t.Helper()
	path := r.dir() + "/script"
	// A child writes it: a descriptor of ours, caught in a parallel test's fork, would make it busy.
	cmd := exec.CommandContext(r.ctx, "sh", "-c", `cat > "$0" && chmod +x "$0"`, path)
	cmd.Stdin = strings.NewReader("#!/bin/sh\n" + body + "\n")
	r.NoError(cmd.Run())
	return path
}

// host runs a program outside any container.
func (r *rig) host(args ...string) string {
	r.t.Helper()
	output, err := exec.CommandContext(r.ctx, args[0], args[1:]...).CombinedOutput()
	r.NoError(err, "%q: %s", args, output)
	return string(output)
}

func (r *rig) read(path string) string {
	r.t.Helper()
	data, err := os.ReadFile(path)
	r.NoError(err)
	return string(data)
}

// file returns a view of a file that may not exist yet.
func file(path string) func() string {
	return func() string {
		data, _ := os.ReadFile(path)
		return string(data)
	}
}

func skipOnStock(t *testing.T) {
	t.Helper()
	if node.IsStock() {
		t.Skip("the stock shim has no such feature")
	}
}

func needPrivateNamespaces(t *testing.T) {
	t.Helper()
	if node.UsesSystemd() {
		t.Skip("under systemd the node shares the machine's pids and mounts")
	}
}
