// Command demo runs a pod through crictl on a private containerd, and then puts the stock shim and
// this one through the same mishaps.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"containerd-shim-lifecycle-v2/test/node"
)

func main() {
	node.Main(func() int {
		if err := run(); err != nil {
			fmt.Fprintln(os.Stderr, "demo:", err)
			return 1
		}
		return 0
	})
}

func run() (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()

	fmt.Println("Starting a private containerd, in namespaces of its own.")
	n, err := node.Start(ctx, node.Config{})
	if err != nil {
		return err
	}
	defer func() {
		if err != nil && ctx.Err() == nil {
			fmt.Fprintf(os.Stderr, "containerd's log ends:\n%s\n", n.LogTail())
		}
		err = errors.Join(err, n.Close())
	}()

	if err := showPod(ctx, n); err != nil {
		return err
	}
	return compare(ctx, n)
}
