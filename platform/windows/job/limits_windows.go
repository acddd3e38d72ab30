package job

import (
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/windows"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
)

// cpuRate is JOBOBJECT_CPU_RATE_CONTROL_INFORMATION.
type cpuRate struct{ flags, value uint32 }

const (
	rateEnable  = 1
	rateWeight  = 2
	rateHardCap = 4
	maxWeight   = 9
)

// groupAffinity is GROUP_AFFINITY.
type groupAffinity struct {
	mask  uintptr
	group uint16
	_     [3]uint16
}

// Update changes the limits that are set, and leaves the others.
func (c *container) Update(resources *specs.WindowsResources) error {
	limits, err := backend.LimitsOf(resources)
	if err != nil {
		return err
	}
	if limits.IOPS != 0 || limits.BPS != 0 || limits.SandboxSize != 0 {
		return backend.Invalid("windows.resources.storage needs a process-isolated container")
	}
	if limits.Memory != 0 {
		if err := c.job.limitMemory(limits.Memory); err != nil {
			return fmt.Errorf("the memory limit: %w", err)
		}
	}
	if rate := rateOf(limits); rate.flags != 0 {
		if err := set(c.job, windows.JobObjectCpuRateControlInformation, rate); err != nil {
			return fmt.Errorf("the CPU limit: %w", err)
		}
	}
	var groups []groupAffinity
	for _, a := range limits.Affinity {
		groups = append(groups, groupAffinity{mask: uintptr(a.Mask), group: uint16(a.Group)})
	}
	if len(groups) > 0 {
		if err := set(c.job, windows.JobObjectGroupInformationEx, groups...); err != nil {
			return fmt.Errorf("the CPU affinity: %w", err)
		}
	}
	return nil
}

// limitMemory also has the job die with the server, for one structure holds both.
func (o *object) limitMemory(bytes uint64) error {
	info := make([]windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION, 1)
	if err := query(o, windows.JobObjectExtendedLimitInformation, info); err != nil {
		return err
	}
	info[0].BasicLimitInformation.LimitFlags |= windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
	if bytes != 0 {
		info[0].BasicLimitInformation.LimitFlags |= windows.JOB_OBJECT_LIMIT_JOB_MEMORY
		info[0].JobMemoryLimit = uintptr(bytes)
	}
	return set(o, windows.JobObjectExtendedLimitInformation, info...)
}

func rateOf(l backend.Limits) cpuRate {
	switch {
	case l.CPUCount != 0:
		return cpuRate{rateEnable | rateHardCap, uint32(max(1, l.CPUCount*backend.CPUScale/backend.Processors()))}
	case l.CPUMaximum != 0:
		return cpuRate{rateEnable | rateHardCap, uint32(l.CPUMaximum)}
	case l.CPUShares != 0:
		return cpuRate{rateEnable | rateWeight, 1 + uint32(l.CPUShares)*(maxWeight-1)/backend.CPUScale}
	}
	return cpuRate{}
}
