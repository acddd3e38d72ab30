package linux

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"
)

func (c *container) Update(resources []byte) error {
	return guarded(func() error {
		loaded, err := c.load()
		if err != nil {
			return err
		}
		config := loaded.Config()
		// Config is a shallow copy, and libcontainer goes back to its own on failure.
		group := *config.Cgroups
		if group.Resources, err = merge(group.Resources, resources); err != nil {
			return invalid(fmt.Errorf("resources: %w", err))
		}
		config.Cgroups = &group
		err = loaded.Set(config)
		c.cgroup().NoteLimit()
		if errors.Is(err, libcontainer.ErrNotRunning) {
			return errStopped()
		}
		return classify(err)
	})
}

// merge lays the resources that an update sets over the present ones.
func merge(present *cgroups.Resources, update []byte) (*cgroups.Resources, error) {
	spec := specs.Spec{Linux: &specs.Linux{Resources: &specs.LinuxResources{}}}
	if err := json.Unmarshal(update, spec.Linux.Resources); err != nil {
		return nil, err
	}
	spec.Linux.Resources.Devices = nil // as in runc, they stay as they were created
	changes, err := specconv.CreateCgroupConfig(&specconv.CreateOpts{Spec: &spec}, nil)
	if err != nil {
		return nil, err
	}
	// What is not set is left out of the JSON.
	var merged cgroups.Resources
	for _, layer := range []*cgroups.Resources{present, changes.Resources} {
		text, err := json.Marshal(layer)
		if err == nil {
			err = json.Unmarshal(text, &merged)
		}
		if err != nil {
			return nil, err
		}
	}
	// These are written last, so an old one would undo the update.
	merged.Unified = changes.Unified
	merged.SkipDevices, present.SkipDevices = true, true
	return &merged, nil
}
