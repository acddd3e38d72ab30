package hcs

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/Microsoft/hcsshim"
	"github.com/Microsoft/hcsshim/hcn"
	"github.com/Microsoft/hcsshim/pkg/annotations"
	"github.com/opencontainers/runtime-spec/specs-go"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
	"containerd-shim-lifecycle-v2/platform/windows/layers"
	"containerd-shim-lifecycle-v2/task"
)

const pipePrefix = `\\.\pipe\`

// document describes a container to HCS, in schema 1: hcsshim has no other in public.
func document(t *task.Spec, spec *specs.Spec, image *layers.Image) (*hcsshim.ContainerConfig, error) {
	d := &hcsshim.ContainerConfig{
		SystemType: "Container", Name: t.ID, Owner: owner(t), HostName: spec.Hostname,
		VolumePath: strings.TrimSuffix(image.Volume, `\`), LayerFolderPath: image.Scratch,
		IgnoreFlushesDuringBoot:     spec.Windows.IgnoreFlushesDuringBoot,
		TerminateOnLastHandleClosed: true,
	}
	for _, path := range image.Parents {
		id, err := hcsshim.NameToGuid(filepath.Base(path))
		if err != nil {
			return nil, fmt.Errorf("the layer %s: %w", path, err)
		}
		d.Layers = append(d.Layers, hcsshim.Layer{ID: id.ToString(), Path: path})
	}
	if credentials := spec.Windows.CredentialSpec; credentials != nil {
		var ok bool
		if d.Credentials, ok = credentials.(string); !ok {
			return nil, backend.Invalid("windows.credentialSpec must be a string")
		}
	}
	for _, add := range []func(*hcsshim.ContainerConfig, *specs.Spec) error{addResources, addMounts, addDevices, addNetwork} {
		if err := add(d, spec); err != nil {
			return nil, err
		}
	}
	return d, nil
}

// owner tells a task's compute system from any other of the same id.
func owner(t *task.Spec) string { return fmt.Sprintf("containerd-shim-lifecycle-v2-%x", t.Serial) }

func addResources(d *hcsshim.ContainerConfig, spec *specs.Spec) error {
	l, err := backend.LimitsOf(spec.Windows.Resources)
	if len(l.Affinity) > 0 {
		return backend.Invalid("windows.resources.cpu.affinity is not supported in a process-isolated container")
	}
	d.ProcessorCount, d.ProcessorMaximum, d.ProcessorWeight = uint32(l.CPUCount), int64(l.CPUMaximum), uint64(l.CPUShares)
	d.StorageIOPSMaximum, d.StorageBandwidthMaximum, d.StorageSandboxSize = l.IOPS, l.BPS, l.SandboxSize
	if l.Memory != 0 {
		d.MemoryMaximumInMB = int64(max(1, l.Memory>>20)) // zero would be no limit
	}
	return err
}

func addMounts(d *hcsshim.ContainerConfig, spec *specs.Spec) error {
	for _, m := range spec.Mounts {
		name, isPipe := strings.CutPrefix(m.Destination, pipePrefix)
		switch {
		case m.Type != "":
			return backend.Invalid("the mount %q has the type %q, and only directories and pipes are supported", m.Destination, m.Type)
		case isPipe != strings.HasPrefix(m.Source, pipePrefix):
			return backend.Invalid("the mount %q joins a pipe and a directory", m.Destination)
		case isPipe:
			d.MappedPipes = append(d.MappedPipes, hcsshim.MappedPipe{HostPath: m.Source, ContainerPipeName: name})
		default:
			readOnly := slices.ContainsFunc(m.Options, func(o string) bool { return strings.EqualFold(o, "ro") })
			d.MappedDirectories = append(d.MappedDirectories, hcsshim.MappedDir{HostPath: m.Source, ContainerPath: m.Destination, ReadOnly: readOnly})
		}
	}
	return nil
}

func addDevices(d *hcsshim.ContainerConfig, spec *specs.Spec) error {
	for _, device := range spec.Windows.Devices {
		if device.IDType != "class" && device.IDType != "vpci-class-guid" {
			return backend.Invalid("the device %q has the id type %q, and only class is supported", device.ID, device.IDType)
		}
		d.AssignedDevices = append(d.AssignedDevices, hcsshim.AssignedDevice{InterfaceClassGUID: device.ID})
	}
	return nil
}

// addNetwork has no field for a namespace. Its endpoints go to the pod's
// sandbox, and the pod's containers share the sandbox's network.
func addNetwork(d *hcsshim.ContainerConfig, spec *specs.Spec) error {
	network := spec.Windows.Network
	if network == nil {
		return nil
	}
	d.EndpointList, d.NetworkSharedContainerName = network.EndpointList, network.NetworkSharedContainerName
	d.AllowUnqualifiedDNSQuery, d.DNSSearchList = network.AllowUnqualifiedDNSQuery, strings.Join(network.DNSSearchList, ",")
	if network.NetworkNamespace == "" {
		return nil
	}
	if spec.Annotations[annotations.KubernetesContainerType] == "container" {
		d.NetworkSharedContainerName = spec.Annotations[annotations.KubernetesSandboxID]
		return nil
	}
	endpoints, err := hcn.GetNamespaceEndpointIds(network.NetworkNamespace)
	if err != nil {
		return fmt.Errorf("the network namespace %q: %w", network.NetworkNamespace, err)
	}
	d.EndpointList = append(d.EndpointList, endpoints...)
	return nil
}

func processDocument(program backend.Program) *hcsshim.ProcessConfig {
	streams := program.Stdio
	d := &hcsshim.ProcessConfig{
		CommandLine: program.Line(), WorkingDirectory: program.Cwd, User: program.User.Username,
		Environment:     map[string]string{},
		EmulateConsole:  streams.Terminal,
		CreateStdInPipe: streams.Stdin != "", CreateStdOutPipe: true, CreateStdErrPipe: !streams.Terminal,
	}
	for _, variable := range program.Env {
		if name, value := backend.SplitVariable(variable); name != "" {
			d.Environment[name] = value
		}
	}
	if streams.Terminal {
		width, height := program.Size()
		d.ConsoleSize = [2]uint{uint(height), uint(width)}
	}
	return d
}
