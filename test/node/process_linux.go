package node

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Process is a process as /proc showed it.
type Process struct {
	Pid, Parent int
	State       string   // R, S, Z and so on
	Args        []string // a zombie has only its name
	Cgroup      string   // its cgroup below CgroupParent, or "" if it is outside
}

func (p Process) String() string {
	return fmt.Sprintf("process %d (parent %d, state %s, cgroup %q) %q", p.Pid, p.Parent, p.State, p.Cgroup, p.Args)
}

// Processes lists the processes of the pid namespace.
func Processes() []Process {
	entries, _ := os.ReadDir("/proc")
	var processes []Process
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			if process, ok := FindProcess(pid); ok {
				processes = append(processes, process)
			}
		}
	}
	return processes
}

// FindProcess describes one process, if it exists.
func FindProcess(pid int) (Process, bool) {
	read := func(name string) string {
		data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
		return string(data)
	}
	p := Process{Pid: pid}
	stat := read("stat")
	if _, err := fmt.Sscan(stat[strings.LastIndexByte(stat, ')')+1:], &p.State, &p.Parent); err != nil {
		return p, false
	}
	p.Args = strings.Split(strings.TrimRight(read("cmdline"), "\x00"), "\x00")
	if p.Args[0] == "" {
		p.Args[0] = strings.TrimSpace(read("comm"))
	}
	if _, below, ok := strings.Cut(read("cgroup"), CgroupParent()+"/"); ok {
		p.Cgroup, _, _ = strings.Cut(below, "\n")
	}
	return p, true
}

// Dead returns an error while a process is there and no zombie.
func Dead(pid int) error {
	if process, ok := FindProcess(pid); ok && process.State != "Z" {
		return fmt.Errorf("%v is alive", process)
	}
	return nil
}

// Shims lists the processes of either shim: servers, keepers and passing commands.
func (n *Node) Shims() []Process {
	return slices.DeleteFunc(Processes(), func(p Process) bool { return !n.isShim(p) })
}

// isShim goes by argv[0], because this shim's executable is a memfd.
func (n *Node) isShim(p Process) bool {
	if UsesSystemd() && !strings.HasPrefix(p.Args[0], n.Dir) {
		return false // It may serve the machine's own containerd.
	}
	return strings.HasPrefix(filepath.Base(p.Args[0]), "containerd-shim") && !isNested(p.Pid)
}

// isNested reports whether a process is in a pid namespace below this one, as another node's are.
func isNested(pid int) bool {
	own, _ := os.Readlink("/proc/self/ns/pid")
	its, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid))
	return its != own
}

// strays lists shims, workloads, and whatever lost its parent, such as a logger or a hook.
func (n *Node) strays() []Process {
	return slices.DeleteFunc(Processes(), func(p Process) bool {
		orphan := !UsesSystemd() && p.Parent == 1 && p.Pid != os.Getpid()
		return !orphan && !n.isShim(p) && p.Cgroup == ""
	})
}
