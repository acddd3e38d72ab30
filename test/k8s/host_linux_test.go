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

// removeKubeletCgroups removes the cgroups that outlast all pods. It fails while a pod's is left.
func removeKubeletCgroups() error {
	for _, root := range node.CgroupParentDirs() {
		for _, name := range []string{"kubepods/besteffort", "kubepods/burstable", "kubepods"} {
			if err := os.Remove(filepath.Join(root, name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
	}
	return nil
}
