package ctl

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"containerd-shim-lifecycle-v2/test/node"
)

const (
	idle      = "exec sleep 9999"
	untilTerm = "trap 'exit 42' TERM; echo ready; sleep 9999 & wait"
	patience  = 20 * time.Second
)

func TestMain(m *testing.M) { node.Main(m.Run) }

// rig is a node as one test sees it. Its methods fail the test instead of returning errors.
type rig struct {
	*node.Node
	*require.Assertions

	t   *testing.T
	ctx context.Context
}

func newRig(t *testing.T, config node.Config) *rig {
	t.Helper()
	if node.IsStock() {
		t.Skip("the stock shim has nothing to tell")
	}
	return (&rig{Node: node.ForTest(t, config)}).in(t)
}

func (r *rig) in(t *testing.T) *rig {
	t.Helper()
	return &rig{r.Node, require.New(t), t, t.Context()}
}

// side runs a subtest on the same node, beside the others.
func (r *rig) side(name string, body func(*rig)) {
	r.t.Run(name, func(t *testing.T) {
		t.Parallel()
		body(r.in(t))
	})
}

func (r *rig) eventually(check func() error) {
	r.t.Helper()
	r.NoError(node.Eventually(r.ctx, node.Scaled(patience), check))
}

func (r *rig) try(args ...string) node.Result {
	r.t.Helper()
	result, err := r.Operate(r.ctx, node.BuiltCtl(), args...)
	r.NoError(err)
	return result
}

// ctl runs a command that must succeed, and returns its output.
func (r *rig) ctl(args ...string) string {
	r.t.Helper()
	result := r.try(args...)
	r.Zero(result.Code, "%q: %s%s", args, result.Stdout, result.Stderr)
	return result.Stdout
}

// refused runs a command that must fail, and returns its error.
func (r *rig) refused(args ...string) string {
	r.t.Helper()
	result := r.try(args...)
	r.EqualValues(1, result.Code, "%q: %s", args, result.Stdout)
	return result.Stderr
}

func decode[T any](r *rig, text string) (values []T) {
	r.t.Helper()
	for decoder := json.NewDecoder(strings.NewReader(text)); ; {
		var value T
		err := decoder.Decode(&value)
		if err == io.EOF {
			return values
		}
		r.NoError(err, text)
		values = append(values, value)
	}
}

// These spell out the documented JSON anew, so that a renamed field fails a test.
type (
	process struct {
		ID, Name, State, Cause, Error, Summary string
		ExecID                                 string `json:"exec_id"`
		ExitCode                               *int   `json:"exit_code"`
		CleanedAt                              string `json:"cleaned_at"`
		OOM                                    struct {
			Limit int `json:"limit_bytes"`
			Peak  int `json:"peak_bytes"`
		}
		Survivors []string
		Timeline  []struct{ Event string }
	}
	server struct {
		Name, Version, Rejection, Error string
		Pid, Tasks, Recoveries          int
		KeeperPid                       int `json:"keeper_pid"`
		Memory                          int `json:"memory_bytes"`
		Unsent                          int `json:"unsent_events"`
		Outdated                        bool
		OnDisk                          struct{ Version string } `json:"on_disk"`
	}
	status struct {
		Servers []server
		Crashes []struct{ Server, Trace string }
	}
)

func (p process) verdict() string {
	if p.ExitCode == nil {
		return p.State
	}
	return fmt.Sprint(p.Cause, " ", *p.ExitCode)
}

func (p process) events() string {
	var events []string
	for _, moment := range p.Timeline {
		events = append(events, moment.Event)
	}
	return strings.Join(events, " ")
}

func (r *rig) why(what string) process {
	r.t.Helper()
	told := decode[process](r, r.ctl("why", "--json", what))
	r.Len(told, 1)
	return told[0]
}

func (r *rig) ps(args ...string) []process {
	r.t.Helper()
	return decode[[]process](r, r.ctl(append([]string{"ps", "--json"}, args...)...))[0]
}

func (r *rig) status() status {
	r.t.Helper()
	return decode[status](r, r.ctl("status", "--json"))[0]
}

func (r *rig) onlyServer() server {
	r.t.Helper()
	servers := r.status().Servers
	r.Len(servers, 1)
	return servers[0]
}

// strike ends the one server with a signal, and waits for the next.
func (r *rig) strike(sig syscall.Signal) {
	r.t.Helper()
	before := r.onlyServer()
	r.NoError(syscall.Kill(before.Pid, sig))
	r.eventually(func() error { return unless(r.onlyServer().Recoveries > before.Recoveries, "no recovery") })
}

func unless(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

func (r *rig) run(spec node.TaskSpec) *node.Task {
	r.t.Helper()
	task, err := r.RunTask(r.ctx, spec)
	r.NoError(err)
	return task
}

func (r *rig) shell(script string) *node.Task {
	r.t.Helper()
	return r.run(node.TaskSpec{Args: node.Shell(script)})
}

func (r *rig) awaitReady(task *node.Task) {
	r.t.Helper()
	r.eventually(node.Holds(task.Stdout.String, "ready\n"))
}

// finish waits for a task's exit, and deletes it.
func (r *rig) finish(task *node.Task) {
	r.t.Helper()
	_, err := node.WaitExit(r.ctx, task)
	r.NoError(err)
	r.NoError(task.Remove(r.ctx))
}

// empty removes everything, and waits until the servers have left.
func (r *rig) empty() {
	r.t.Helper()
	r.NoError(r.RemoveAll(r.ctx))
	r.NoError(r.CheckClean(r.ctx))
}

func (r *rig) read(path string) string {
	r.t.Helper()
	content, err := os.ReadFile(path)
	r.NoError(err)
	return string(content)
}

// file writes a program or a text, and returns its path.
func (r *rig) file(content string) string {
	r.t.Helper()
	path := r.Path("tmp", node.NewID("file"))
	r.NoError(os.WriteFile(path, []byte(content), 0o755))
	return path
}

// perPod is a node whose default handler is joined by "pod", with a server for each pod.
func perPod() node.Config {
	return node.Config{Handlers: map[string]node.Handler{"pod": {Type: node.LifecycleType, Options: "Grouping = 'pod'"}}}
}
