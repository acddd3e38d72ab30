package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Pod is a CRI sandbox.
type Pod struct {
	ID     string
	Config *cri.PodSandboxConfig
	node   *Node
}

// Container is a container in a pod.
type Container struct {
	ID   string
	Pod  *Pod
	node *Node
}

// PodConfig describes a pod on the node's own network, with a pid namespace for each container.
// Setting its Network to NamespaceMode_POD gives it an address through CNI.
func (n *Node) PodConfig(name string) *cri.PodSandboxConfig {
	return &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: name, Uid: name, Namespace: "test"},
		LogDirectory: n.Path("logs", name),
		Linux: &cri.LinuxPodSandboxConfig{
			CgroupParent: CgroupParent(),
			SecurityContext: &cri.LinuxSandboxSecurityContext{
				NamespaceOptions: &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER},
			},
		},
	}
}

// RunPod starts a sandbox on a handler; "" is the shim under test.
func (n *Node) RunPod(ctx context.Context, handler string, config *cri.PodSandboxConfig) (*Pod, error) {
	response, err := n.CRI.RunPodSandbox(ctx, &cri.RunPodSandboxRequest{Config: config, RuntimeHandler: handler})
	if err != nil {
		return nil, err
	}
	return &Pod{ID: response.GetPodSandboxId(), Config: config, node: n}, nil
}

// ContainerConfig describes a busybox container with the pod's namespace options, as the kubelet would.
func (p *Pod) ContainerConfig(args ...string) *cri.ContainerConfig {
	name := NewID("container")
	return &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: name},
		Image:    &cri.ImageSpec{Image: BusyboxImage},
		Command:  args,
		LogPath:  name + ".log",
		Linux: &cri.LinuxContainerConfig{
			SecurityContext: &cri.LinuxContainerSecurityContext{
				NamespaceOptions: p.Config.GetLinux().GetSecurityContext().GetNamespaceOptions(),
			},
		},
	}
}

// Create creates a container. CRI gives it a task only when it is started.
func (p *Pod) Create(ctx context.Context, config *cri.ContainerConfig) (*Container, error) {
	response, err := p.node.CRI.CreateContainer(ctx, &cri.CreateContainerRequest{PodSandboxId: p.ID, Config: config, SandboxConfig: p.Config})
	if err != nil {
		return nil, err
	}
	return &Container{ID: response.GetContainerId(), Pod: p, node: p.node}, nil
}

// Run creates and starts a container.
func (p *Pod) Run(ctx context.Context, config *cri.ContainerConfig) (*Container, error) {
	container, err := p.Create(ctx, config)
	if err != nil {
		return nil, err
	}
	return container, container.Start(ctx)
}

// Stop stops the pod and its containers.
func (p *Pod) Stop(ctx context.Context) error {
	_, err := p.node.CRI.StopPodSandbox(ctx, &cri.StopPodSandboxRequest{PodSandboxId: p.ID})
	return err
}

// Remove stops and removes the pod and its containers.
func (p *Pod) Remove(ctx context.Context) error {
	if err := p.Stop(ctx); err != nil {
		return err
	}
	_, err := p.node.CRI.RemovePodSandbox(ctx, &cri.RemovePodSandboxRequest{PodSandboxId: p.ID})
	return err
}

// Start starts a created container.
func (c *Container) Start(ctx context.Context) error {
	_, err := c.node.CRI.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: c.ID})
	return err
}

// Stop sends the stop signal, and SIGKILL after the grace period, counted in whole seconds.
func (c *Container) Stop(ctx context.Context, grace time.Duration) error {
	_, err := c.node.CRI.StopContainer(ctx, &cri.StopContainerRequest{ContainerId: c.ID, Timeout: int64(grace.Seconds())})
	return err
}

// Status returns what the kubelet would be told.
func (c *Container) Status(ctx context.Context) (*cri.ContainerStatus, error) {
	response, err := c.node.CRI.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: c.ID})
	return response.GetStatus(), err
}

// WaitExit polls until CRI says that the container has exited, and returns the last status seen.
func (c *Container) WaitExit(ctx context.Context, timeout time.Duration) (*cri.ContainerStatus, error) {
	var status *cri.ContainerStatus
	err := Eventually(ctx, timeout, func() (err error) {
		if status, err = c.Status(ctx); err == nil && status.GetState() != cri.ContainerState_CONTAINER_EXITED {
			err = fmt.Errorf("container %s is %v", c.ID, status.GetState())
		}
		return err
	})
	return status, err
}

// Exec runs a command as the kubelet runs a probe. The timeout counts whole seconds; 0 is none.
func (c *Container) Exec(ctx context.Context, timeout time.Duration, args ...string) (Result, error) {
	response, err := c.node.CRI.ExecSync(ctx, &cri.ExecSyncRequest{ContainerId: c.ID, Cmd: args, Timeout: int64(timeout.Seconds())})
	return Result{uint32(response.GetExitCode()), string(response.GetStdout()), string(response.GetStderr())}, err
}

// Pid returns the pid of the container's process.
func (c *Container) Pid(ctx context.Context) (int, error) {
	return c.node.taskPid(ctx, PodNamespace, c.ID)
}

// Output returns what the container has written so far, decoded from its CRI log.
func (c *Container) Output(ctx context.Context) (stdout, stderr string, err error) {
	status, err := c.Status(ctx)
	if err != nil {
		return "", "", err
	}
	log, err := os.ReadFile(status.GetLogPath())
	if err != nil {
		return "", "", err
	}
	streams := map[string]*strings.Builder{"stdout": {}, "stderr": {}}
	for line := range strings.Lines(string(log)) {
		if !strings.HasSuffix(line, "\n") {
			break // still being written
		}
		// Each line is: time, stream, F for a full line or P for a part of one, text.
		fields := strings.SplitN(line, " ", 4)
		if len(fields) != 4 || streams[fields[1]] == nil {
			return "", "", errors.New("not a CRI log line: " + line)
		}
		if fields[2] == "P" {
			fields[3] = strings.TrimSuffix(fields[3], "\n")
		}
		streams[fields[1]].WriteString(fields[3])
	}
	return streams["stdout"].String(), streams["stderr"].String(), nil
}
