package cgroup

import (
	"errors"
	"strings"
	"sync"

	"github.com/containerd/cgroups/v3/cgroup1"
	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	"github.com/containerd/cgroups/v3/cgroup2"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fs2"
	"google.golang.org/protobuf/proto"

	"containerd-shim-lifecycle-v2/task"
)

type statsState struct {
	sync.Mutex
	last task.Encoded
}

// Stats measures the group. Once systemd has removed it, the last figures stand:
// CRI asks for them after an exit.
func (g *Group) Stats() (task.Encoded, error) {
	g.stats.Lock()
	defer g.stats.Unlock()
	metrics, err := g.measure()
	if err != nil && g.stats.last.Data != nil {
		return g.stats.last, nil
	}
	if err != nil {
		return task.Encoded{}, err
	}
	data, err := proto.Marshal(metrics)
	g.stats.last = task.Encoded{Type: string(proto.MessageName(metrics)), Data: data}
	return g.stats.last, err
}

func (g *Group) measure() (proto.Message, error) {
	if len(g.paths) == 0 {
		return nil, errors.New("the container has no cgroup")
	}
	if cgroups.IsCgroup2UnifiedMode() {
		group, err := cgroup2.Load(strings.TrimPrefix(g.paths[""], fs2.UnifiedMountpoint))
		if err != nil {
			return nil, err
		}
		return group.Stat()
	}
	metrics := &v1.Metrics{CPU: &v1.CPUStat{Throttling: &v1.Throttle{}, Usage: &v1.CPUUsage{}}}
	for name, controller := range v1Controllers() {
		// The controllers were made without a root, and look in /NAME/PATH.
		if dir := g.paths[name]; dir != "" {
			if err := controller.Stat("../"+dir, metrics); err != nil && !gone(err) {
				return nil, err
			}
		}
	}
	return metrics, nil
}

type v1Controller interface {
	Stat(path string, into *v1.Metrics) error
}

// v1Controllers are asked in turn: cgroup1's own Stat starts a goroutine for each.
var v1Controllers = sync.OnceValue(func() map[string]v1Controller {
	controllers := map[string]v1Controller{
		"pids": cgroup1.NewPids("/"), "cpu": cgroup1.NewCpu("/"), "cpuacct": cgroup1.NewCpuacct("/"),
		"memory": cgroup1.NewMemory("/"), "blkio": cgroup1.NewBlkio("/"), "rdma": cgroup1.NewRdma("/"),
	}
	if hugetlb, err := cgroup1.NewHugetlb("/"); err == nil {
		controllers["hugetlb"] = hugetlb
	}
	return controllers
})
