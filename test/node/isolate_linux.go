package node

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// The program runs three times over: as started, as pid 1 of the new namespaces, and as that
// one's child, which does the work. These variables tell the three apart.
const (
	stageVar  = "TEST_NODE_STAGE"
	cgroupVar = "TEST_NODE_CGROUP"

	stageInit = "init"
	stageWork = "work"
)

// Main runs work in private pid, mount, network, IPC and UTS namespaces, and exits with its
// result. Every process and cgroup that work leaves is then removed. Main re-executes the
// program, so whatever precedes the call runs three times.
func Main(work func() int) {
	var code int
	var err error
	switch os.Getenv(stageVar) {
	case stageWork:
		code = work()
	case stageInit:
		code, err = runInit()
	default:
		code, err = isolate()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "private node:", err)
		code = 1
	}
	os.Exit(code)
}

// OutsideEnv returns the environment for a child that calls [Main] to get namespaces, and so a
// node, of its own.
func OutsideEnv() []string { return append(os.Environ(), stageVar+"=") }

func isolate() (int, error) {
	if err := checkEnv(); err != nil {
		return 0, err
	}
	if os.Geteuid() != 0 {
		return 0, errors.New("containerd needs root: run this with sudo")
	}
	cgroup := cgroupVar + "=lifecycle_test_" + strings.ToLower(rand.Text()[:8])
	cmd := reexec(stageInit, cgroup)
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Pdeathsig:  unix.SIGTERM,
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
	}
	if UsesSystemd() {
		cmd = reexec(stageWork, cgroup)
	}
	runtime.LockOSThread() // Pdeathsig follows the thread, not the process.
	if err := startForwardingSignals(cmd); err != nil {
		return 0, fmt.Errorf("enter new namespaces: %w", err)
	}
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, err
	}
	return cmd.ProcessState.ExitCode(), nil
}

// runInit is pid 1: it furnishes the namespaces, reaps orphans, and clears up after the work.
func runInit() (int, error) {
	if os.Getpid() != 1 {
		return 0, fmt.Errorf("%s is set outside a private pid namespace", stageVar)
	}
	if err := errors.Join(privateMounts(), loopbackUp()); err != nil {
		return 0, err
	}
	if err := arrangeCgroups(os.Getenv("TEST_CGROUPS")); err != nil {
		return 0, err
	}
	// Shared again, as on a real node, but no longer with the machine.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""); err != nil {
		return 0, fmt.Errorf("share mounts: %w", err)
	}
	cmd := reexec(stageWork)
	if err := startForwardingSignals(cmd); err != nil {
		return 0, err
	}
	var status unix.WaitStatus
	for pid := 0; pid != cmd.Process.Pid; {
		var err error
		if pid, err = unix.Wait4(-1, &status, unix.WALL, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return 0, fmt.Errorf("reap: %w", err)
		}
	}
	err := retry(10*time.Second, func() error {
		_ = unix.Kill(-1, unix.SIGKILL) // From pid 1 this reaches exactly the rest of the namespace.
		for pid := 1; pid > 0; {
			pid, _ = unix.Wait4(-1, nil, unix.WALL|unix.WNOHANG, nil)
		}
		return removeCgroups()
	})
	if status.Signaled() {
		return 128 + int(status.Signal()), err
	}
	return status.ExitStatus(), err
}

func reexec(stage string, env ...string) *exec.Cmd {
	return &exec.Cmd{
		Path:  "/proc/self/exe",
		Args:  os.Args,
		Env:   append(append(os.Environ(), stageVar+"="+stage), env...),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
	}
}

func startForwardingSignals(cmd *exec.Cmd) error {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGHUP, unix.SIGQUIT)
	if err := cmd.Start(); err != nil {
		return err
	}
	go func() {
		for s := range signals {
			_ = cmd.Process.Signal(s)
		}
	}()
	return nil
}

// privateMounts covers the places that shims (/run) and CNI (/var/lib) use whatever they are told.
func privateMounts() error {
	// CRI copies resolv.conf into every pod, and it is often a link into /run.
	resolvConf, _ := filepath.EvalSymlinks("/etc/resolv.conf")

	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make mounts private: %w", err)
	}
	// Our copies of another node's mounts would look like leftovers. It fails if /run is no mount.
	_ = unix.Unmount("/run", unix.MNT_DETACH)

	for _, m := range []struct{ fs, target, data string }{
		{fs: "proc", target: "/proc"},
		{fs: "tmpfs", target: "/run", data: "mode=755"},
		{fs: "tmpfs", target: "/var/lib", data: "mode=755"},
	} {
		if err := unix.Mount(m.fs, m.target, m.fs, 0, m.data); err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	if strings.HasPrefix(resolvConf, "/run/") {
		return writeFile(resolvConf, "")
	}
	return nil
}

func loopbackUp() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("bring up lo: %w", err)
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return os.NewSyscallError("bring up lo", unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request))
}
