package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

// patience is how long a shim is given before it is called stuck.
const patience = 4 * time.Second

// trial is one shim facing one mishap.
type trial struct {
	node    *node.Node
	handler string
}

// Each mishap returns what it saw. An error means that the mishap could not be staged.
var mishaps = []struct {
	name  string
	stage func(trial, context.Context) (string, error)
}{
	{"Kill a task that has just exited", trial.killAfterExit},
	{"Exit 42 while containerd is down", trial.exitDuringOutage},
	{"Exit 42 while an outsider holds stdout", trial.exitWithStdoutHeld},
	{"Exec `echo hi; sleep 300 &`", trial.execLeavingChild},
	{"SIGKILL the shim, then exit 42", trial.killServer},
}

func compare(ctx context.Context, n *node.Node) error {
	const row = "%-41s %-32s %s\n"
	fmt.Printf("\nThe same mishaps on both shims, measured now:\n\n"+row, "", "STOCK SHIM", "THIS SHIM")
	for _, mishap := range mishaps {
		stock, stockErr := mishap.stage(trial{n, node.Stock}, ctx)
		ours, ourErr := mishap.stage(trial{n, node.Lifecycle}, ctx)
		if err := errors.Join(stockErr, ourErr, ctx.Err()); err != nil {
			return fmt.Errorf("%s: %w", mishap.name, err)
		}
		fmt.Printf(row, mishap.name, stock, ours)
	}
	return nil
}

func (t trial) killAfterExit(ctx context.Context) (string, error) {
	const kills = 20
	failed := 0
	for range kills {
		task, err := t.node.RunTask(ctx, node.TaskSpec{Handler: t.handler, Args: []string{"true"}})
		if err != nil {
			return "", err
		}
		if _, err := node.WaitExit(ctx, task); err != nil {
			return "", err
		}
		if task.Kill(ctx, syscall.SIGKILL) != nil {
			failed++
		}
		if err := task.Remove(ctx); err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%d of %d kills fail", failed, kills), nil
}

func (t trial) exitDuringOutage(ctx context.Context) (string, error) {
	w, err := t.startWorkload(ctx)
	if err != nil {
		return "", err
	}
	t.node.StopContainerd()
	if err := errors.Join(w.exit(ctx), t.node.StartContainerd(ctx)); err != nil {
		return "", err
	}
	return w.outcome(ctx)
}

func (t trial) exitWithStdoutHeld(ctx context.Context) (string, error) {
	w, err := t.startWorkload(ctx)
	if err != nil {
		return "", err
	}
	stdout, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/1", w.process.Pid), os.O_WRONLY, 0)
	if err != nil {
		return "", err
	}
	defer stdout.Close()
	if err := w.exit(ctx); err != nil {
		return "", err
	}
	return w.outcome(ctx)
}

func (t trial) execLeavingChild(ctx context.Context) (string, error) {
	w, err := t.startWorkload(ctx)
	if err != nil {
		return "", err
	}
	bounded, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	start := time.Now()
	result, err := w.Exec(bounded, 0, node.Shell("echo hi; sleep 300 &")...)
	took := time.Since(start)
	if took >= patience {
		return fmt.Sprintf("no answer after %v", patience), w.exit(ctx)
	}
	return fmt.Sprintf("%q after %v", result.Stdout, took.Round(time.Millisecond)), errors.Join(err, w.exit(ctx))
}

func (t trial) killServer(ctx context.Context) (string, error) {
	w, err := t.startWorkload(ctx)
	if err != nil {
		return "", err
	}
	server, err := t.node.ServerPid(ctx, node.PodNamespace, w.ID)
	if err != nil {
		return "", err
	}
	if err := syscall.Kill(server, syscall.SIGKILL); err != nil {
		return "", err
	}
	fate := "killed with it"
	if node.Eventually(ctx, time.Second, w.dead) != nil {
		fate = "runs on"
		if err := w.exit(ctx); err != nil {
			return "", err
		}
	}
	outcome, err := w.outcome(ctx)
	return fate + ", " + outcome, err
}

// workload is a pod's container that exits with code 42 when told to.
type workload struct {
	*node.Container
	process *os.Process
}

func (t trial) startWorkload(ctx context.Context) (workload, error) {
	pod, err := t.node.RunPod(ctx, t.handler, t.node.PodConfig(node.NewID("pod")))
	if err != nil {
		return workload{}, err
	}
	container, err := pod.Run(ctx, pod.ContainerConfig(node.Shell("trap 'exit 42' TERM; echo ready; sleep 600 & wait")...))
	if err != nil {
		return workload{}, err
	}
	err = node.Eventually(ctx, time.Minute, func() error {
		if stdout, _, err := container.Output(ctx); stdout == "" {
			return errors.Join(errors.New("the container is not ready"), err)
		}
		return nil
	})
	if err != nil {
		return workload{}, err
	}
	pid, err := container.Pid(ctx)
	if err != nil {
		return workload{}, err
	}
	process, err := os.FindProcess(pid)
	return workload{container, process}, err
}

// exit makes the workload exit without the help of containerd or the shim, and waits until it has.
func (w workload) exit(ctx context.Context) error {
	if err := w.process.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	return node.Eventually(ctx, time.Minute, w.dead)
}

func (w workload) dead() error { return node.Dead(w.process.Pid) }

// outcome describes what the kubelet would be told.
func (w workload) outcome(ctx context.Context) (string, error) {
	status, err := w.WaitExit(ctx, patience)
	if status.GetState() == cri.ContainerState_CONTAINER_RUNNING {
		return fmt.Sprintf("still running after %v", patience), nil
	}
	return fmt.Sprintf("exit code %d", status.GetExitCode()), err
}
