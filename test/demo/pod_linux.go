package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"containerd-shim-lifecycle-v2/test/node"
)

// showPod takes a pod through its life with crictl, showing each command and its output.
func showPod(ctx context.Context, n *node.Node) error {
	pod := &node.Pod{Config: n.PodConfig("demo")}
	container := pod.ContainerConfig(node.Shell("trap exit TERM; echo hello from a pod; sleep 600 & wait")...)
	container.Metadata.Name = "hello"
	podFile, containerFile := n.Path("pod.json"), n.Path("container.json")
	podJSON, podErr := json.Marshal(pod.Config)
	containerJSON, containerErr := json.Marshal(container)
	err := errors.Join(podErr, containerErr, os.WriteFile(podFile, podJSON, 0o644), os.WriteFile(containerFile, containerJSON, 0o644))

	// After a failure the remaining commands are passed over.
	crictl := func(args ...string) (shortID string) {
		if err != nil {
			return ""
		}
		fmt.Println("$ crictl", strings.ReplaceAll(strings.Join(args, " "), n.Dir+"/", ""))
		var output string
		output, err = n.Crictl(ctx, args...)
		fmt.Print(output)
		return output[:min(len(output), 13)]
	}
	fmt.Printf("\nA pod on runtime_type = %q:\n\n", node.LifecycleType)
	podID := crictl("runp", "--runtime", node.Lifecycle, podFile)
	id := crictl("create", podID, containerFile, podFile)
	crictl("start", id)
	crictl("exec", id, "ps")
	crictl("logs", id)
	crictl("pods")
	crictl("rmp", "--force", podID)
	return err
}
