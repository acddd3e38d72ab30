package critest_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/test/node"
)

// confineCgroups shows the node's cgroup parent as each hierarchy's root. critest names no parent
// under cgroupfs, so its pods would go to the machine's own /k8s.io.
func confineCgroups(t *testing.T) {
	t.Helper()
	if node.UsesSystemd() {
		return // the machine is thrown away
	}
	require.NoError(t, node.MakeCgroupParent())
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	require.NoError(t, err)
	for _, mount := range mounts {
		root, parent := mount.Mountpoint, mount.Mountpoint+node.CgroupParent()
		require.NoError(t, os.MkdirAll(parent, 0o755)) // in a hierarchy that libcontainer does not know
		whole, part := cloneMount(t, root), cloneMount(t, parent)
		require.NoError(t, replaceMount(root, part))
		t.Cleanup(func() {
			_ = os.Remove(filepath.Join(root, node.PodNamespace)) // the node names what keeps it
			assert.NoError(t, replaceMount(root, whole))
		})
	}
}

func cloneMount(t *testing.T, path string) int {
	t.Helper()
	fd, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	require.NoError(t, err)
	return fd
}

// replaceMount does not merely cover the old mount, which libcontainer would still find listed.
func replaceMount(path string, clone int) error {
	return errors.Join(
		unix.Unmount(path, unix.MNT_DETACH),
		unix.MoveMount(clone, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH),
		unix.Close(clone),
	)
}
