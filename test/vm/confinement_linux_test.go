package vm

import (
	"fmt"
	"testing"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"containerd-shim-lifecycle-v2/test/node"
)

func TestTheDefaultAppArmorProfileAppliesAndStopsWork(t *testing.T) {
	const profile = "cri-containerd.apparmor.d (enforce)"
	g := start(t)
	pod := g.pod()
	confined := func() *node.Container {
		config := pod.ContainerConfig(node.Shell(untilTerm)...)
		security := config.GetLinux().GetSecurityContext()
		security.Apparmor = &cri.SecurityProfile{ProfileType: cri.SecurityProfile_RuntimeDefault}
		security.Capabilities = &cri.Capability{AddCapabilities: []string{"SYS_ADMIN"}} // so that only AppArmor forbids a mount
		container, err := pod.Run(g.patient(), config)
		g.NoError(err)
		g.Equal(profile, g.read(fmt.Sprintf("/proc/%d/attr/current", g.ready(container))))
		return container
	}
	stopped, killed := confined(), confined()
	g.Equal(profile, g.probe(stopped, "cat /proc/self/attr/current"))
	g.Contains(g.probe(stopped, "! mount -t tmpfs none /tmp 2>&1"), "Permission denied")
	g.Equal("unconfined", g.read(fmt.Sprintf("/proc/%d/attr/current", g.server(node.PodNamespace, pod.ID))))

	g.NoError(stopped.Stop(g.ctx, patience))
	g.Equal("42 Error", g.verdict(stopped))
	g.NoError(killed.Stop(g.ctx, 0))
	g.Equal("137 Error", g.verdict(killed))
}

// A cgroup that hands controllers down can hold no process, so an exec must join init's.
func TestExecWorksInAContainerWithNestedCgroups(t *testing.T) {
	const nest = `set -e; umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup
		mkdir init work; echo $$ >init/cgroup.procs; echo +memory +pids >cgroup.subtree_control
		sleep 9999 & echo $! >work/cgroup.procs; `
	g := start(t)
	pod := g.pod()
	config := pod.ContainerConfig(node.Shell(nest + untilTerm)...)
	security := config.GetLinux().GetSecurityContext()
	security.Apparmor = &cri.SecurityProfile{ProfileType: cri.SecurityProfile_Unconfined}
	security.Capabilities = &cri.Capability{AddCapabilities: []string{"SYS_ADMIN"}}
	container, err := pod.Run(g.patient(), config)
	g.NoError(err)
	g.ready(container)

	g.Equal("0::/init", g.probe(container, "cat /proc/self/cgroup"))
	g.NoError(container.Stop(g.ctx, patience))
	g.Equal("42 Error", g.verdict(container))
}

func TestAUserNamespacePodRuns(t *testing.T) {
	g := start(t)
	ids := []*cri.IDMapping{{HostId: 200000, Length: 65536}}
	config := g.PodConfig("shifted")
	options := config.GetLinux().GetSecurityContext().GetNamespaceOptions()
	options.Network, options.UsernsOptions = cri.NamespaceMode_POD, &cri.UserNamespace{Mode: cri.NamespaceMode_POD, Uids: ids, Gids: ids}
	// containerd's client cannot add the streams' owner to a foreign runtime's options table.
	pod, err := g.RunPod(g.patient(), node.LifecycleAsRunc, config)
	g.NoError(err)
	container := g.container(pod, untilTerm, limited(64<<20))

	g.Contains(g.read(fmt.Sprintf("/proc/%d/status", g.ready(container))), "Uid:\t200000\t")
	g.Equal("0 0 200000 65536", g.probe(container, "echo $(id -u) $(cat /proc/self/uid_map) >/dev/stdout"))
	g.NoError(container.Stop(g.ctx, patience))
	g.Equal("42 Error", g.verdict(container))
}
