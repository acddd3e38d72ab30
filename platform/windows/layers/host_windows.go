package layers

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/windows"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
)

// MountOnHost shows a HostProcess container's files in a directory of the host,
// which it returns. Its mounts become links there. Release follows an error.
func (s *Stack) MountOnHost(image *Image, mounts []specs.Mount) (root string, err error) {
	if err := s.combine(image); err != nil {
		return "", err
	}
	root = image.Volume
	if strings.HasPrefix(root, `\\?\Volume{`) {
		// Few programs take a volume's name, and the bundle's path is too long for many.
		root = fmt.Sprintf(`%s\hpc\%x`, os.Getenv("SystemDrive"), s.serial)
		s.note.MountPoint = root
		if err := s.save(); err != nil {
			return "", err
		}
		if err := mountVolume(image.Volume, root); err != nil {
			return "", fmt.Errorf("mounting the layers at %s: %w", root, err)
		}
	}
	for _, m := range mounts {
		if err := link(root, m); err != nil {
			return "", fmt.Errorf("the mount %q: %w", m.Destination, err)
		}
	}
	return root, nil
}

func mountVolume(volume, dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	name, err := windows.UTF16PtrFromString(strings.TrimSuffix(volume, `\`) + `\`)
	if err != nil {
		return err
	}
	return windows.SetVolumeMountPoint(windows.StringToUTF16Ptr(dir+`\`), name)
}

func unmountVolume(dir string) error {
	if dir == "" {
		return nil
	}
	// This fails where nothing was mounted, and the removal shows whether that matters.
	unmounted := windows.DeleteVolumeMountPoint(windows.StringToUTF16Ptr(dir + `\`))
	if err := os.Remove(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return errors.Join(unmounted, err)
	}
	return nil
}

func link(root string, m specs.Mount) error {
	if strings.HasPrefix(m.Destination, `\\.\pipe\`) {
		if strings.EqualFold(m.Source, m.Destination) {
			return nil // the host's pipes are in reach as they are
		}
		return backend.Invalid("a HostProcess container cannot have a pipe under another name")
	}
	inside := strings.TrimLeft(m.Destination[len(filepath.VolumeName(m.Destination)):], `\/`)
	if m.Type != "" || !filepath.IsLocal(inside) {
		return backend.Invalid("it must have no type, and lie below the container's root")
	}
	path := filepath.Join(root, inside)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	_ = os.Remove(path) // an empty directory of the image, or the link of an earlier run
	return os.Symlink(m.Source, path)
}
