package windows

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/Microsoft/go-winio"
	runhcs "github.com/Microsoft/hcsshim/cmd/containerd-shim-runhcs-v1/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/windows"
	"google.golang.org/protobuf/proto"
)

const podAnnotation = "io.kubernetes.cri.sandbox-id"

func withOptions(options proto.Message) []containerd.NewContainerOpts {
	return []containerd.NewContainerOpts{containerd.WithRuntime("io.containerd.lifecycle.v2", options)}
}

func TestWhatCannotBeHonouredIsRefusedByName(t *testing.T) {
	t.Parallel()
	pod := newBox(t, bareJob, "sleep")
	pod.options = withOptions(&runhcs.Options{Debug: true, SandboxPlatform: "windows/amd64"})
	pod.start()
	for named, change := range map[string]func(*box){
		"Hyper-V":           func(b *box) { b.spec.Windows.HyperV = &specs.WindowsHyperV{} },
		"Linux containers":  func(b *box) { b.spec.Linux = &specs.Linux{} },
		"windows.network":   func(b *box) { b.spec.Windows.Network = &specs.WindowsNetwork{NetworkNamespace: "pod"} },
		"hostprocess":       func(b *box) { b.spec.Annotations["microsoft.com/hostprocess-container"] = "false" },
		"mounts":            func(b *box) { b.spec.Mounts = []specs.Mount{{Source: bin, Destination: `C:\data`}} },
		"root.path":         func(b *box) { b.spec.Root = &specs.Root{Path: bin} },
		"credentialSpec":    func(b *box) { b.spec.Windows.CredentialSpec = "{}" },
		"commandLine":       func(b *box) { b.spec.Process.Args = nil },
		"resources.cpu":     func(b *box) { b.spec.Windows.Resources = cpuMaximum(10001) },
		"sandbox_isolation": func(b *box) { b.options = withOptions(&runhcs.Options{SandboxIsolation: runhcs.Options_HYPERVISOR}) },
		"share_scratch":     func(b *box) { b.options = withOptions(&runhcs.Options{ShareScratch: true}) },
		"SystemdCgroup": func(b *box) {
			b.options = withOptions(&runtimeoptions.Options{ConfigBody: []byte("SystemdCgroup = true")})
		},
	} {
		b := newBox(t, bareJob)
		b.spec.Annotations[podAnnotation] = pod.id
		change(b)
		assert.ErrorContains(t, b.create(), named)
	}
}

func cpuMaximum(maximum uint16) *specs.WindowsResources {
	return &specs.WindowsResources{CPU: &specs.WindowsCPUResources{Maximum: &maximum}}
}

func TestEachPodHasOneServerThatOnlyAdministratorsCanOpen(t *testing.T) {
	t.Parallel()
	sandbox, other := newBox(t, bareJob, "sleep").start(), newBox(t, bareJob, "sleep").start()
	member := newBox(t, bareJob, "sleep")
	member.spec.Annotations[podAnnotation] = sandbox.id
	server := member.start().server()
	assert.Equal(t, sandbox.server().pid, server.pid)
	assert.NotEqual(t, other.server().pid, server.pid)

	timeout := patience
	conn, err := winio.DialPipe(sandbox.address(), &timeout)
	require.NoError(t, err)
	pipe, ok := conn.(interface{ Fd() uintptr })
	require.True(t, ok)
	security, err := windows.GetSecurityInfo(windows.Handle(pipe.Fd()), windows.SE_KERNEL_OBJECT, windows.DACL_SECURITY_INFORMATION)
	require.NoError(t, errors.Join(err, conn.Close()))
	assert.Regexp(t, `^D:P?\(A;;\w+;;;BA\)\(A;;\w+;;;SY\)$`, security.String())

	sandbox.remove()
	assert.Zero(t, member.exec().finish())
	member.remove()
	eventually(t, "the server leaves", server.gone)
}

func TestAJobHasLimitsThatUpdateChanges(t *testing.T) {
	t.Parallel()
	memory := func(megabytes uint64) *specs.WindowsMemoryResources {
		return &specs.WindowsMemoryResources{Limit: new(megabytes << 20)}
	}
	b := newBox(t, bareJob, "sleep")
	b.spec.Windows.Resources = cpuMaximum(5000)
	b.spec.Windows.Resources.Memory = memory(256)
	b.start()
	before := b.exec("allocate", "400").stdout.all(t)
	require.NoError(t, b.task.Update(ctx, containerd.WithResources(&specs.WindowsResources{
		Memory: memory(1024), CPU: &specs.WindowsCPUResources{Shares: new(uint16(5000))},
	})))
	assert.Equal(t, "allocated=true\n", b.exec("allocate", "400").stdout.all(t))
	assert.True(t, errdefs.IsInvalidArgument(b.task.Update(ctx, containerd.WithResources(cpuMaximum(10001)))))
	if !underWine {
		assert.Equal(t, "allocated=false\n", before)
		return
	}
	asked, err := os.ReadFile(filepath.Join(standIn, "limits"))
	require.NoError(t, err)
	assert.Contains(t, string(asked), "memory MiB=256;cpu flags=5 value=5000;memory MiB=1024;cpu flags=3 value=5;")
}

func TestATerminalIsAConsole(t *testing.T) {
	t.Parallel()
	b := newBox(t, bareJob, "console", "read", "exit", "5")
	b.spec.Process.Terminal = true
	b.start().stdout.await(t, "console=true")
	if !underWine { // which cannot resize one
		require.NoError(t, b.Resize(ctx, 100, 30))
	}
	b.stdin.send(t, "\r")
	b.stdout.all(t)
	assert.EqualValues(t, 5, b.finish())
}

func TestAJobRunsAsTheUserOrNotAtAll(t *testing.T) {
	t.Parallel()
	b := newBox(t, bareJob, "sleep").start()
	as := func(name string) *process {
		spec := workload("user")
		spec.User.Username = name
		return b.addExec(spec)
	}
	require.ErrorContains(t, as("ContainerUser").Start(ctx), `"ContainerUser"`)

	own, err := windows.GetCurrentProcessToken().GetTokenUser()
	require.NoError(t, err)
	name, domain, _, err := own.User.Sid.LookupAccount("")
	require.NoError(t, err)
	p := as(domain + `\` + name)
	p.begin()
	assert.Equal(t, own.User.Sid.String()+"\n", p.stdout.all(t))

	if !own.User.Sid.IsWellKnown(windows.WinLocalSystemSid) {
		t.Skip("only SYSTEM can log a service account on")
	}
	p = as(`NT AUTHORITY\Local service`)
	p.begin()
	assert.Equal(t, "S-1-5-19\n", p.stdout.all(t))
}

func TestAHostProcessContainerSeesItsLayers(t *testing.T) {
	t.Parallel()
	b := newBox(t, hostProcess, "env", "CONTAINER_SANDBOX_MOUNT_POINT", "cwd", "say", "ready", "sleep")
	b.spec.Process.Cwd, b.spec.Hostname = `C:\hpc`, "pod" // as CRI sets them
	lines := strings.Split(b.start().stdout.await(t, "ready"), "\n")
	root := filepath.Clean(lines[0])
	assert.Equal(t, root, filepath.Clean(lines[1]))

	program, err := os.ReadFile(filepath.Join(bin, "workload.exe"))
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(root, "inside.exe"), program, 0o755))
	for _, name := range []string{"inside", "/inside.exe", `C:\hpc\inside.exe`, `%CONTAINER_SANDBOX_MOUNT_POINT%\inside.exe`} {
		p := b.addExec(&specs.Process{CommandLine: name + " exit 6"})
		p.begin()
		assert.EqualValues(t, 6, p.finish(), name)
	}
}
