package node

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/manager"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot    = "/sys/fs/cgroup"
	cgroupUnified = cgroupRoot + "/unified"
)

// Layout is an arrangement of /sys/fs/cgroup.
type Layout string

// The layouts that Linux has.
const (
	CgroupV1     Layout = "v1"
	CgroupHybrid Layout = "hybrid"
	CgroupV2     Layout = "v2"
)

// CgroupLayout returns the layout that this process sees.
func CgroupLayout() Layout {
	switch {
	case isCgroup2(cgroupRoot):
		return CgroupV2
	case isCgroup2(cgroupUnified):
		return CgroupHybrid
	default:
		return CgroupV1
	}
}

// HasControllers reports whether limits can be set, which every CRI pod needs. A v2 layout
// arranged on a v1 host has no controllers, because the kernel gives each to one hierarchy only.
func HasControllers() bool {
	controllers, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
	return err != nil || strings.Contains(string(controllers), "memory")
}

// CgroupParent returns the cgroup, relative to a hierarchy's root, that holds every container.
func CgroupParent() string {
	if UsesSystemd() {
		return "/" + os.Getenv(cgroupVar) + ".slice"
	}
	return "/" + os.Getenv(cgroupVar)
}

// CgroupsPath returns the OCI spec's cgroupsPath for a container of the given name.
func CgroupsPath(name string) string {
	if UsesSystemd() {
		return filepath.Base(CgroupParent()) + ":test:" + name
	}
	return filepath.Join(CgroupParent(), name)
}

func isCgroup2(path string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(path, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
}

// arrangeCgroups changes the layout in this mount namespace.
func arrangeCgroups(want string) error {
	host := CgroupLayout()
	switch {
	case want == "" || want == "host" || Layout(want) == host:
		return nil
	case host != CgroupHybrid:
		return fmt.Errorf("cgroup %s cannot be arranged on a cgroup %s host", want, host)
	}
	// The host's own mounts are reused: mounting a hierarchy afresh can reset its options machine-wide.
	const stash = "/run/host-cgroups"
	if err := bind(cgroupRoot, stash, unix.MS_REC); err != nil {
		return err
	}
	if err := unix.Unmount(cgroupRoot, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", cgroupRoot, err)
	}
	var err error
	if Layout(want) == CgroupV2 {
		err = bind(stash+"/unified", cgroupRoot, 0)
	} else {
		err = mountV1(stash)
	}
	return errors.Join(err, unix.Unmount(stash, unix.MNT_DETACH))
}

// mountV1 shows the v1 hierarchies on a new tmpfs. Merely unmounting unified would bare a directory
// of the host's, and crun would fill it with plain files.
func mountV1(hybrid string) error {
	if err := unix.Mount("tmpfs", cgroupRoot, "tmpfs", 0, "mode=755"); err != nil {
		return fmt.Errorf("mount %s: %w", cgroupRoot, err)
	}
	entries, err := os.ReadDir(hybrid)
	errs := []error{err}
	for _, entry := range entries {
		source, target := filepath.Join(hybrid, entry.Name()), filepath.Join(cgroupRoot, entry.Name())
		if link, err := os.Readlink(source); err == nil {
			errs = append(errs, os.Symlink(link, target))
		} else if target != cgroupUnified {
			errs = append(errs, bind(source, target, 0))
		}
	}
	return errors.Join(errs...)
}

func bind(source, target string, flags uintptr) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	return os.NewSyscallError("bind "+target, unix.Mount(source, target, "", unix.MS_BIND|flags, ""))
}

// MakeCgroupParent makes the parent ahead of the first container, as that would: with the CPUs
// and memory nodes of its hierarchy on v1, and with its controllers on v2.
func MakeCgroupParent() error {
	parent, err := manager.New(&cgroups.Cgroup{Path: CgroupParent(), Resources: &cgroups.Resources{}})
	if err != nil {
		return err
	}
	const noProcess = -1
	return parent.Apply(noProcess)
}

// CgroupParentDirs lists the parent in every hierarchy that has it.
func CgroupParentDirs() []string {
	pattern := cgroupRoot + "/*" + CgroupParent()
	if CgroupLayout() == CgroupV2 {
		pattern = cgroupRoot + CgroupParent()
	}
	parents, _ := filepath.Glob(pattern)
	return parents
}

// cgroupDirs lists the parent and all below it, in every hierarchy, children first.
func cgroupDirs() []string {
	var dirs []string
	for _, parent := range CgroupParentDirs() {
		_ = filepath.WalkDir(parent, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	slices.Reverse(dirs)
	return dirs
}

// removeCgroups fails while a cgroup still holds a process.
func removeCgroups() error {
	var errs []error
	for _, dir := range cgroupDirs() {
		// On v1 even SIGKILL waits for the thaw.
		if state := dir + "/freezer.state"; exists(state) {
			_ = os.WriteFile(state, []byte("THAWED"), 0)
		}
		if err := os.Remove(dir); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
