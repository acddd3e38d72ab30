package node

import (
	"context"
	"testing"
	"time"
)

// ForTest starts a node for one test, whose subtests may share it in parallel. When the test ends,
// its pods and tasks are removed, and anything left after that fails it. A failure shows the log.
func ForTest(t *testing.T, config Config) *Node {
	t.Helper()
	n, err := Start(t.Context(), config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if !t.Failed() {
			if err := n.drain(); err != nil {
				t.Error(err)
			}
		}
		if t.Failed() {
			t.Logf("containerd's log ends:\n%s", n.LogTail())
		}
		if err := n.Close(); err != nil {
			t.Error(err)
		}
	})
	return n
}

func (n *Node) drain() error {
	ctx, cancel := context.WithTimeout(context.Background(), Scaled(Size(time.Minute, 10*time.Minute)))
	defer cancel()
	if n.daemon == nil {
		if err := n.StartContainerd(ctx); err != nil {
			return err
		}
	}
	if err := n.RemoveAll(ctx); err != nil {
		return err
	}
	return n.CheckClean(ctx)
}

// NeedControllers skips a test of pods or limits where the cgroup layout cannot have them.
func NeedControllers(t *testing.T) {
	t.Helper()
	if !HasControllers() {
		t.Skip("this cgroup v2 has no controllers, as the host binds them to v1: no pods and no limits")
	}
}
