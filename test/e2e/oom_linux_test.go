package e2e

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

const (
	memoryLimit = 24 << 20
	glutton     = "dd if=/dev/zero of=/dev/null bs=200M count=1"
)

func limitMemory(config *cri.ContainerConfig) {
	config.Linux.Resources = &cri.LinuxContainerResources{MemoryLimitInBytes: memoryLimit, MemorySwapLimitInBytes: memoryLimit}
}

func limitTaskMemory() oci.SpecOpts {
	return oci.Compose(oci.WithMemoryLimit(memoryLimit), oci.WithMemorySwap(memoryLimit))
}

func (r *rig) verdict(container *node.Container) string {
	r.t.Helper()
	status := r.exited(container)
	return fmt.Sprint(status.GetExitCode(), " ", status.GetReason())
}

func TestAnOOMKillReadsOOMKilledEveryTime(t *testing.T) {
	r := shared(t)
	pod := r.pod()
	for i := range node.Size(5, 200) {
		r.Equal("137 OOMKilled", r.verdict(r.container(pod, "exec "+glutton, limitMemory)), "container %d", i)
	}
}

func TestAPlainSIGKILLNeverReadsOOMKilled(t *testing.T) {
	r := shared(t)
	pod := r.pod()
	for i := range node.Size(4, 200) {
		container := r.container(pod, idle, limitMemory)
		if i%2 == 0 {
			r.NoError(container.Stop(r.ctx, 0))
		} else {
			pid, err := container.Pid(r.ctx)
			r.NoError(err)
			r.NoError(syscall.Kill(pid, syscall.SIGKILL))
		}
		r.Equal("137 Error", r.verdict(container), "container %d", i)
	}
}

func TestAChildsOOMKillIsToldAndKeepsInitsCode(t *testing.T) {
	r := shared(t)
	node.NeedControllers(t)
	log := r.recordEvents()
	task := r.runReady(shell(glutton+"; "+untilTerm, limitTaskMemory()))
	r.eventually(func() error { return log.expect(task.ID(), "create start oom") })
	r.NoError(task.Kill(r.ctx, syscall.SIGTERM))
	r.Equal(42, r.wait(task))
}

func TestAnOOMKillIsToldBetweenStartAndExit(t *testing.T) {
	r := shared(t)
	node.NeedControllers(t)
	log := r.recordEvents()
	task := r.run(shell("exec "+glutton, limitTaskMemory()))
	r.Equal(killed, r.wait(task))
	r.NoError(task.Remove(r.ctx))
	r.eventually(func() error { return log.expect(task.ID(), "create start oom exit delete") })
}
