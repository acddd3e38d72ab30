package vm

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/containerd/containerd/api/services/tasks/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/typeurl/v2"

	"containerd-shim-lifecycle-v2/test/node"
)

// counter keeps in its memory how often it has had SIGUSR1, and exits with that on SIGTERM.
const counter = `n=0; trap 'n=$((n+1)); echo count $n' USR1; trap 'exit $n' TERM; sleep 9999 & echo ready; while :; do wait; done`

func (g *guest) count(task *node.Task, want string) {
	g.t.Helper()
	g.NoError(task.Kill(g.ctx, syscall.SIGUSR1))
	g.await(task.Stdout.String, want)
}

func TestCtrCheckpointsAndRestoresAContainer(t *testing.T) {
	g := start(t)
	task := g.task("echo written >/file; " + counter)
	g.count(task, "count 1")
	g.count(task, "count 2")

	_, err := g.Ctr(g.patient(), "containers", "checkpoint", "--rw", "--task", task.ID(), "images.test/checkpoint:1")
	g.NoError(err)
	g.count(task, "count 3")
	g.Equal(3, g.stop(task, syscall.SIGTERM))
	g.NoError(task.Remove(g.patient()))

	_, err = g.Ctr(g.patient(), "containers", "restore", "--rw", "--live", "restored", "images.test/checkpoint:1")
	g.NoError(err)
	container, err := g.Client.LoadContainer(g.ctx, "restored")
	g.NoError(err)
	restored, err := container.Task(g.ctx, nil)
	g.NoError(err)
	output, err := g.Ctr(g.patient(), "tasks", "exec", "--exec-id", "read", "restored", "cat", "/file")
	g.NoError(err)
	g.Equal("written\n", output)
	g.Equal(2, g.stop(restored, syscall.SIGTERM))
}

// checkpoint writes a task's image to a directory, and ends the task.
func (g *guest) checkpoint(task containerd.Task) (dir string) {
	g.t.Helper()
	dir = g.Path("tmp", node.NewID("images"))
	options, err := typeurl.MarshalAnyToProto(&runcoptions.CheckpointOptions{Exit: true, ImagePath: dir})
	g.NoError(err)
	_, err = g.Client.TaskService().Checkpoint(g.patient(), &tasks.CheckpointTaskRequest{ContainerID: task.ID(), Options: options})
	g.NoError(err)
	_, err = node.WaitExit(g.patient(), task)
	g.NoError(err)
	_, err = task.Delete(g.patient())
	g.NoError(err)
	return dir
}

func (g *guest) restore(container containerd.Container, dir string) (*node.Task, error) {
	g.t.Helper()
	from := func(_ context.Context, _ *containerd.Client, info *containerd.TaskInfo) error {
		info.Options = &runcoptions.Options{CriuImagePath: dir}
		return nil
	}
	task, err := g.NewTask(g.patient(), container, node.TaskSpec{Options: []containerd.NewTaskOpts{from}})
	g.NoError(err)
	return task, task.Start(g.patient())
}

func TestARestoredTaskIsATaskLikeAnyOther(t *testing.T) {
	g := start(t)
	first := g.task(counter)
	g.count(first, "count 1")
	second, err := g.restore(first.Container, g.checkpoint(first))
	g.NoError(err)
	g.count(second, "count 2")

	third, err := g.restore(first.Container, g.checkpoint(second))
	g.NoError(err)
	g.Contains(g.cgroupOf(int(third.Pid())), third.ID()+".scope")
	g.NoError(syscall.Kill(g.server(node.Namespace, third.ID()), syscall.SIGKILL))
	g.count(third, "count 3")
	g.Equal("alive", g.exec(third, "echo alive"))
	g.Equal(3, g.stop(third, syscall.SIGTERM))
}

func TestAFailedRestoreSaysWhyAndLeavesNothing(t *testing.T) {
	g := start(t)
	task := g.task(counter)
	dir := g.checkpoint(task)
	g.NoError(os.Remove(filepath.Join(dir, "inventory.img")))

	restored, err := g.restore(task.Container, dir)
	g.ErrorContains(err, "inventory.img")
	_, err = node.WaitExit(g.patient(), restored)
	g.NoError(err)
}
