package windows

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/Microsoft/hcsshim"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/windows"
)

// These tests look inside HCS, or make it fail, so they need wine/vmcompute.c.

const (
	standIn   = `C:\standin`
	never     = -1
	faultExit = 42
	failure   = 0x80004005 // means nothing to hcsshim
)

var answers = map[string]uint32{
	"success":                 0,
	"access denied":           0x80070005,
	"already stopped":         0xC0370110,
	"system already stopped":  0x80370110,
	"process already stopped": 0x8037011F,
	"not found":               0x80070490,
	"no such system":          0xC037010E,
	"invalid state":           0xC0370105,
	"pending":                 0xC0370103,
	"unknown":                 failure,
}

func newStandInBox(t *testing.T, steps ...string) *box {
	t.Helper()
	if !underWine {
		t.Skip("this needs the stand-in for HCS")
	}
	return newBox(t, isolated, steps...)
}

// fail has a call return a code, and kill after a delay.
func (b *box) fail(call string, code uint32, delayMS int) (repair func()) {
	b.t.Helper()
	path := filepath.Join(standIn, b.id+".fault")
	require.NoError(b.t, os.WriteFile(path, fmt.Appendf(nil, "%s %x %d", call, code, delayMS), 0o644))
	return func() { require.NoError(b.t, os.WriteFile(path, nil, 0o644)) }
}

func documentOf[T hcsshim.ContainerConfig | hcsshim.ProcessConfig](b *box, kind string) (document T) {
	b.t.Helper()
	text, err := os.ReadFile(filepath.Join(standIn, b.id+"."+kind))
	require.NoError(b.t, err)
	require.NoError(b.t, json.Unmarshal(text, &document))
	return document
}

func TestWhateverHCSAnswersAKillIsJudgedByTheExit(t *testing.T) {
	t.Parallel()
	pod := newStandInBox(t, "sleep").start()
	boxes := map[string]*box{}
	for name := range answers {
		boxes[name] = newStandInBox(t, "sleep")
		boxes[name].spec.Annotations[podAnnotation] = pod.id
		boxes[name].start()
	}
	for _, target := range []struct {
		call string
		pick func(*box) *process
	}{
		{"HcsTerminateProcess", func(b *box) *process { return b.exec("sleep") }},
		{"HcsTerminateComputeSystem", func(b *box) *process { return b.process }},
	} {
		// Each refusal takes its full bound, so all are tried at once.
		var kills sync.WaitGroup
		for name, b := range boxes {
			p := target.pick(b)
			b.fail(target.call, answers[name], never)
			kills.Go(func() {
				err := p.Kill(ctx, sigkill)
				assert.ErrorContains(t, err, "is alive", "%s answers %s, and the process lives on", target.call, name)
				assert.False(t, errdefs.IsNotFound(err))
			})
		}
		kills.Wait()
		for name, b := range boxes {
			p := target.pick(b)
			repair := b.fail(target.call, answers[name], 100)
			require.NoError(t, p.Kill(ctx, sigkill), "%s answers %s, and the process exits", target.call, name)
			assert.EqualValues(t, faultExit, p.wait().ExitCode())
			repair()
		}
	}
}

func TestARefusedShutdownIsJudgedByTheExit(t *testing.T) {
	t.Parallel()
	b := newStandInBox(t, "sleep").start()
	b.fail("HcsShutdownComputeSystem", answers["access denied"], never)
	require.ErrorContains(t, b.Kill(ctx, sigterm), windows.ERROR_ACCESS_DENIED.Error())
	b.fail("HcsShutdownComputeSystem", answers["access denied"], 100)
	require.NoError(t, b.Kill(ctx, sigterm))
	assert.EqualValues(t, faultExit, b.finish())
}

func TestACodeThatHCSCannotTellIsUnknown(t *testing.T) {
	t.Parallel()
	b := newStandInBox(t, "exit", "1")
	b.fail("HcsGetProcessProperties", failure, never)
	assert.EqualValues(t, 255, b.start().finish())
}

func TestAFailedCreateReleasesItsOwnLayersOnly(t *testing.T) {
	t.Parallel()
	b := newStandInBox(t, "sleep")
	repair := b.fail("HcsStartComputeSystem", failure, never)
	require.Error(t, b.create())
	b.remove()
	repair()
	b.start()

	rival := newStandInBox(t, "sleep")
	rival.scratch = b.scratch
	require.ErrorContains(t, rival.create(), "activating")
	assert.DirExists(t, filepath.Join(b.scratch, "prepared"))
	b.remove()
}

func TestTheDeleteCommandStopsASystemThatOutlivesItsServer(t *testing.T) {
	t.Parallel()
	b := newStandInBox(t, "sleep").start()
	// With this handle the system stays, as a real one does while it is stopping.
	job, _ := windows.CreateJobObject(nil, windows.StringToUTF16Ptr(documentOf[hcsshim.ContainerConfig](b, "system").Owner))
	require.NotZero(t, job)
	defer func() { _ = windows.CloseHandle(job) }()
	init := hold(t, b.Pid())
	crash(t, b.server())
	b.exitEvent()
	assert.True(t, init.gone())
	b.awaitForgotten()
}

func TestTheSpecReachesHCS(t *testing.T) {
	t.Parallel()
	const networkNamespace = "0000abcd-0000-0000-0000-000000000000"
	sandbox := newStandInBox(t, "sleep")
	sandbox.spec.Hostname, sandbox.spec.Process.Env = "pod", []string{"A=b=c"}
	sandbox.spec.Mounts = append(sandbox.spec.Mounts, specs.Mount{Source: `\\.\pipe\outer`, Destination: `\\.\pipe\inner`})
	sandbox.spec.Windows = &specs.Windows{
		CredentialSpec: "{}", Resources: cpuMaximum(2500),
		Network: &specs.WindowsNetwork{NetworkNamespace: networkNamespace, DNSSearchList: []string{"a", "b"}},
	}
	sandbox.spec.Windows.Resources.CPU.Shares = new(uint16(2))
	sandbox.spec.Windows.Resources.Memory = &specs.WindowsMemoryResources{Limit: new(uint64(64 << 20))}
	got := documentOf[hcsshim.ContainerConfig](sandbox.start(), "system")
	require.Len(t, got.Layers, 2)
	assert.NotEqual(t, got.Layers[0].ID, got.Layers[1].ID)
	assert.Equal(t, hcsshim.ContainerConfig{
		SystemType: "Container", Name: sandbox.id, Owner: got.Owner, HostName: "pod", Credentials: "{}", TerminateOnLastHandleClosed: true,
		VolumePath: sandbox.scratch, LayerFolderPath: sandbox.scratch,
		Layers:           []hcsshim.Layer{{ID: got.Layers[0].ID, Path: `C:\layers\top`}, {ID: got.Layers[1].ID, Path: `C:\layers\base`}},
		ProcessorMaximum: 2500, MemoryMaximumInMB: 64,
		MappedDirectories: []hcsshim.MappedDir{{HostPath: bin, ContainerPath: bin, ReadOnly: true}},
		MappedPipes:       []hcsshim.MappedPipe{{HostPath: `\\.\pipe\outer`, ContainerPipeName: "inner"}},
		EndpointList:      []string{"endpoint-of-abcd"}, DNSSearchList: "a,b",
	}, got)
	assert.Equal(t, hcsshim.ProcessConfig{
		CommandLine: bin + `\workload.exe sleep`, User: "ContainerAdministrator", WorkingDirectory: `C:\`, Environment: map[string]string{"A": "b=c"},
		CreateStdInPipe: true, CreateStdOutPipe: true, CreateStdErrPipe: true,
	}, documentOf[hcsshim.ProcessConfig](sandbox, "process"))

	measured := sandbox.stats()
	cpu, memory := measured.GetProcessor(), measured.GetMemory()
	assert.Equal(t, []uint64{500, 300, 200, 6, 7, 8}, []uint64{
		cpu.GetTotalRuntimeNS(), cpu.GetRuntimeUserNS(), cpu.GetRuntimeKernelNS(),
		memory.GetMemoryUsagePrivateWorkingSetBytes(), memory.GetMemoryUsageCommitBytes(), memory.GetMemoryUsageCommitPeakBytes(),
	})
	assert.True(t, errdefs.IsNotImplemented(sandbox.task.Update(ctx, containerd.WithResources(cpuMaximum(1)))))

	member := newStandInBox(t, "sleep")
	member.spec.Annotations = map[string]string{podAnnotation: sandbox.id, "io.kubernetes.cri.container-type": "container"}
	member.spec.Windows.Network = &specs.WindowsNetwork{NetworkNamespace: networkNamespace}
	got = documentOf[hcsshim.ContainerConfig](member.start(), "system")
	assert.Equal(t, sandbox.id, got.NetworkSharedContainerName)
	assert.Empty(t, got.EndpointList)
}
