package e2e

import (
	"fmt"
	"net/url"
	"os"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"

	"containerd-shim-lifecycle-v2/test/node"
)

// A logger reads stdout on descriptor 3 and stderr on 4, and closes 5 when it is ready.
func (r *rig) logger(scheme, script string) *url.URL {
	r.t.Helper()
	return &url.URL{Scheme: scheme, Path: r.script(script)}
}

// complete runs a task through to its deletion, by when its log must be whole.
func (r *rig) complete(spec node.TaskSpec) *node.Task {
	r.t.Helper()
	task := r.run(spec)
	r.Zero(r.wait(task))
	_, err := task.Delete(r.patient())
	r.NoError(err)
	return task
}

func TestAFileLogIsCreatedAndAppendedTo(t *testing.T) {
	r := shared(t)
	path := r.dir() + "/new/dir/log"
	r.complete(node.TaskSpec{Args: []string{"seq", "200000"}, IO: cio.LogFile(path)})
	r.complete(node.TaskSpec{Args: node.Shell("echo err >&2"), IO: cio.LogFile(path)})
	r.complete(node.TaskSpec{Args: []string{"echo", "tty"}, IO: cio.TerminalLogURI(&url.URL{Scheme: "file", Path: path}), Spec: []oci.SpecOpts{oci.WithTTY}})
	r.NoError(sameText(counted(200000)+"err\ntty\r\n", r.read(path)))
}

func TestAWorkloadCannotTruncateItsFileLog(t *testing.T) {
	r := shared(t)
	path := r.dir() + "/log"
	r.complete(node.TaskSpec{Args: node.Shell("echo first; echo second >/dev/stdout"), IO: cio.LogFile(path)})
	r.Equal("first\nsecond\n", r.read(path))
}

func TestALoggerGetsItsArgumentsAndAllOutput(t *testing.T) {
	r := shared(t)
	for scheme, ready := range map[string]string{"binary": "", "binary-v2": "echo >&5"} {
		r.sub(scheme, func(r *rig) {
			dir := r.dir()
			uri := r.logger(scheme, `trap '' TERM; cd "$2"; echo $1 $CONTAINER_NAMESPACE $CONTAINER_ID >who
				`+ready+`
				exec 5>&-; cat <&4 >err & cat <&3 >out; wait`)
			uri.RawQuery = url.Values{"dir": {dir}}.Encode()
			task := r.complete(node.TaskSpec{Args: node.Shell("seq 200000; echo err >&2"), IO: cio.LogURI(uri)})
			r.Equal("dir default "+task.ID()+"\n", r.read(dir+"/who"))
			r.NoError(sameText(counted(200000), r.read(dir+"/out")))
			r.Equal("err\n", r.read(dir+"/err"))
		})
	}
}

func TestALoggerGetsATerminalsOutput(t *testing.T) {
	r := shared(t)
	path := r.dir() + "/log"
	uri := r.logger("binary", "trap '' TERM; exec cat <&3 5>&- >"+path)
	r.complete(node.TaskSpec{Args: []string{"tty"}, IO: cio.TerminalLogURI(uri), Spec: []oci.SpecOpts{oci.WithTTY}})
	r.await(file(path), "/dev/pts/0\r\n")
}

func TestASlowLoggerGetsEveryByte(t *testing.T) {
	r := shared(t)
	path := r.dir() + "/log"
	uri := r.logger("binary", "exec 5>&-; sleep 1.5; exec cat <&3 >"+path)
	r.complete(node.TaskSpec{Args: []string{"seq", "5000"}, IO: cio.LogURI(uri)})
	r.eventually(func() error { return sameText(counted(5000), file(path)()) })
}

func TestALoggerThatDiesNeverWedgesTheTask(t *testing.T) {
	r := shared(t)
	uri := r.logger("binary", "exec 5>&-; head -c 100 <&3 >/dev/null")
	task := r.run(node.TaskSpec{Args: node.Shell("head -c 8000000 /dev/zero; exit 42"), IO: cio.LogURI(uri)})
	r.Equal(42, r.wait(task))
	r.NoError(task.Remove(r.patient()))
}

func TestALoggerThatNeverEndsIsEnded(t *testing.T) {
	r := shared(t)
	pidFile := r.dir() + "/pid"
	uri := r.logger("binary", node.Size("", "trap '' TERM; ")+"echo $$ >"+pidFile+"; exec 5>&-; cat <&3 >/dev/null; exec sleep 9999")
	task := r.run(node.TaskSpec{Args: []string{"echo", "hi"}, IO: cio.LogURI(uri)})
	r.Zero(r.wait(task))
	r.within(time.Second, "Delete", func() { r.NoError(task.Remove(r.patient())) })
	var pid int
	_, err := fmt.Sscan(r.read(pidFile), &pid)
	r.NoError(err)
	r.awaitDeath(pid)
}

func TestAFullLogDiskNeverWedgesTheTask(t *testing.T) {
	r := shared(t)
	disk := r.smallDisk(r.dir(), "64k")
	task := r.run(node.TaskSpec{Args: node.Shell("head -c 8000000 /dev/zero; exit 42"), IO: cio.LogFile(disk + "/log")})
	r.Equal(42, r.wait(task))
	r.Equal(containerd.Stopped, r.status(task))
	r.NoError(task.Remove(r.patient()))
}

// smallDisk mounts a tmpfs until the test ends.
func (r *rig) smallDisk(dir, size string) string {
	r.t.Helper()
	r.NoError(os.MkdirAll(dir, 0o755))
	r.NoError(syscall.Mount("tmpfs", dir, "tmpfs", 0, "size="+size))
	r.t.Cleanup(func() { r.NoError(syscall.Unmount(dir, syscall.MNT_DETACH)) })
	return dir
}
