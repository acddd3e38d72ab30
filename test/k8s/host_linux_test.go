package k8s

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/test/node"
)

// nodeAddress is put on the private loopback device, since the kubelet refuses 127.0.0.1.
const nodeAddress = "10.99.0.1"

// tunables are the machine-wide settings that the kubelet insists on.
var tunables = map[string]string{
	"vm/overcommit_memory":      "1",
	"vm/panic_on_oom":           "0",
	"kernel/panic":              "10",
	"kernel/panic_on_oops":      "1",
	"kernel/keys/root_maxkeys":  "1000000",
	"kernel/keys/root_maxbytes": "25000000",
}

// furnishNamespaces shows the kubelet the machine that it expects, and keeps it off the real one.
func furnishNamespaces() error {
	if node.UsesSystemd() {
		return errors.New("the kubelet needs private namespaces, which TEST_SYSTEMD does without")
	}
	output, err := exec.CommandContext(context.Background(), "busybox", "ip", "address", "add", nodeAddress+"/32", "dev", "lo").CombinedOutput()
	if err != nil {
		return fmt.Errorf("add the node's address: %w: %s", err, output)
	}
	errs := []error{
		unix.Mount("tmpfs", "/var/log", "tmpfs", 0, "mode=755"),
		unix.Mount("/proc/sys", "/proc/sys", "", unix.MS_BIND, ""),
		unix.Mount("/proc/sys/net", "/proc/sys/net", "", unix.MS_BIND, ""),
		unix.Mount("", "/proc/sys", "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""),
	}
	for name, value := range tunables {
		standIn := filepath.Join("/run", filepath.Base(name))
		errs = append(errs,
			os.WriteFile(standIn, []byte(value+"\n"), 0o644),
			unix.Mount(standIn, filepath.Join("/proc/sys", name), "", unix.MS_BIND, ""))
	}
	return errors.Join(errs...)
}

// cgroupRoots returns the node's cgroup parent in every hierarchy.
func cgroupRoots() []string {
	hierarchies := []string{"/sys/fs/cgroup/cgroup.procs"}
	if node.CgroupLayout() != node.CgroupV2 {
		hierarchies, _ = filepath.Glob("/sys/fs/cgroup/*/cgroup.procs")
	}
	var roots []string
	for _, procs := range hierarchies {
		roots = append(roots, filepath.Dir(procs)+node.CgroupParent())
	}
	return roots
}

// makeCgroupRoots makes what the kubelet expects to find.
func makeCgroupRoots() error {
	var errs []error
	for _, root := range cgroupRoots() {
		errs = append(errs, os.MkdirAll(root, 0o755))
		for _, name := range []string{"cpuset.cpus", "cpuset.mems"} {
			// On v1 a new cpuset is empty, and so takes no process.
			if all, err := os.ReadFile(filepath.Join(root, "..", name)); err == nil {
				errs = append(errs, os.WriteFile(filepath.Join(root, name), all, 0))
			}
		}
	}
	return errors.Join(errs...)
}

// removeKubeletCgroups removes the cgroups that outlast all pods. It fails while a pod's is left.
func removeKubeletCgroups() error {
	for _, root := range cgroupRoots() {
		for _, name := range []string{"kubepods/besteffort", "kubepods/burstable", "kubepods"} {
			if err := os.Remove(filepath.Join(root, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}
