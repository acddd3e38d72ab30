// Package layers mounts an image's layers, and releases them, also after a crash.
package layers

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/Microsoft/hcsshim"
	"github.com/opencontainers/runtime-spec/specs-go"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
	"containerd-shim-lifecycle-v2/task"
)

// Image is a container's layers.
type Image struct {
	Scratch string
	Parents []string // the topmost first
	// Volume is where they are combined. It is empty until they are mounted.
	Volume string
}

// Find returns the layers that containerd's mounts or the spec name, or nil.
func Find(spec *specs.Spec, rootfs []task.Mount) (*Image, error) {
	folders, root := spec.Windows.LayerFolders, ""
	if spec.Root != nil {
		root = spec.Root.Path
	}
	switch {
	case len(rootfs) > 0 && len(folders) > 0:
		return nil, backend.Invalid("the task has both a rootfs and windows.layerFolders")
	case len(rootfs) > 0:
		return fromMounts(rootfs)
	case len(folders) > 1:
		// With a root, the client has mounted them itself.
		last := len(folders) - 1
		return &Image{Scratch: folders[last], Parents: folders[:last], Volume: root}, nil
	case len(folders) > 0:
		return nil, backend.Invalid("windows.layerFolders needs a base layer and a scratch layer")
	case root != "":
		return nil, backend.Invalid("root.path needs windows.layerFolders")
	}
	return nil, nil
}

func fromMounts(rootfs []task.Mount) (*Image, error) {
	m := rootfs[0]
	if len(rootfs) > 1 || m.Type != "windows-layer" {
		return nil, backend.Invalid("a rootfs of %d mounts of type %q is not supported: it must be one windows-layer", len(rootfs), m.Type)
	}
	image := &Image{Scratch: m.Source}
	for _, option := range m.Options {
		if list, ok := strings.CutPrefix(option, "parentLayerPaths="); ok {
			if err := json.Unmarshal([]byte(list), &image.Parents); err != nil {
				return nil, backend.Invalid("the rootfs's parentLayerPaths: %w", err)
			}
		}
	}
	if len(image.Parents) == 0 || slices.Contains(m.Options, "ro") {
		return nil, backend.Invalid("the rootfs must be a writable layer with parents")
	}
	return image, nil
}

// Stack is what one task has mounted. Each step is noted in its bundle before it
// is taken, so that the delete command can undo it.
type Stack struct {
	path   string
	serial uint64
	note   note
}

type note struct {
	Isolated   bool   // the layers are a compute system's
	Scratch    string // was activated here
	MountPoint string
}

// Of returns a task's stack, as an earlier server may have left it.
func Of(spec *task.Spec) *Stack {
	s := &Stack{path: filepath.Join(spec.Bundle, fmt.Sprintf("lifecycle.layers.%x", spec.Serial)), serial: spec.Serial}
	// A note is a line, and the last whole one counts.
	text, _ := os.ReadFile(s.path)
	for line := range strings.Lines(string(text)) {
		_ = json.Unmarshal([]byte(line), &s.note)
	}
	return s
}

func (s *Stack) save() error {
	file, err := os.OpenFile(s.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(json.NewEncoder(file).Encode(s.note), file.Close())
}

// Isolated reports whether Mount was called.
func (s *Stack) Isolated() bool { return s.note.Isolated }

// Mount gives the image its Volume, for a compute system. Release follows an error.
func (s *Stack) Mount(image *Image) error {
	s.note.Isolated = true
	return s.combine(image)
}

func (s *Stack) combine(image *Image) (err error) {
	if image.Volume != "" {
		return s.save()
	}
	s.note.Scratch = image.Scratch
	if err = s.save(); err == nil {
		err = hcsshim.ActivateLayer(hcsshim.DriverInfo{}, image.Scratch)
	}
	if err != nil {
		s.note.Scratch = "" // it may be another task's
		return errors.Join(fmt.Errorf("activating the layer %s: %w", image.Scratch, err), s.save())
	}
	if err = hcsshim.PrepareLayer(hcsshim.DriverInfo{}, image.Scratch, image.Parents); err == nil {
		image.Volume, err = hcsshim.GetLayerMountPath(hcsshim.DriverInfo{}, image.Scratch)
	}
	if err == nil && image.Volume == "" {
		err = errors.New("it has no volume")
	}
	if err != nil {
		return fmt.Errorf("mounting the layer %s: %w", image.Scratch, err)
	}
	return nil
}

// Release undoes what was mounted, however far that came.
func (s *Stack) Release() error {
	if err := unmountVolume(s.note.MountPoint); err != nil {
		return err
	}
	if scratch := s.note.Scratch; scratch != "" {
		// This fails for a layer that was never prepared, which is no reason to stop.
		unprepared := hcsshim.UnprepareLayer(hcsshim.DriverInfo{}, scratch)
		if err := hcsshim.DeactivateLayer(hcsshim.DriverInfo{}, scratch); err != nil {
			return fmt.Errorf("releasing the layer %s: %w", scratch, errors.Join(unprepared, err))
		}
	}
	s.note.Scratch, s.note.MountPoint = "", ""
	_ = os.Remove(s.path)
	return nil
}
