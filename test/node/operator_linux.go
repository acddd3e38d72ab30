package node

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// BuiltCtl returns the path of the lifecyclectl that make built.
func BuiltCtl() string { return filepath.Join(binDir(), "lifecyclectl") }

// Operate runs a program as the node's operator would: outside the checkout, with containerd's
// address in the environment. A program that runs and fails is no error.
func (n *Node) Operate(ctx context.Context, program string, args ...string) (Result, error) {
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = n.Dir, &stdout, &stderr
	cmd.Env = append(os.Environ(), "CONTAINERD_ADDRESS="+n.Address(), "CONTAINERD_NAMESPACE=")
	err := cmd.Run()
	if _, ran := errors.AsType[*exec.ExitError](err); ran {
		err = nil
	}
	return Result{uint32(cmd.ProcessState.ExitCode()), stdout.String(), stderr.String()}, err
}

// Reconfigure restarts containerd with an edit of the config.toml that the node began with.
func (n *Node) Reconfigure(ctx context.Context, edit func(config string) string) error {
	n.edit = edit
	return n.RestartContainerd(ctx)
}
