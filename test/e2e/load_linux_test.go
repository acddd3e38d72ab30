package e2e

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v2"

	"containerd-shim-lifecycle-v2/test/node"
)

// runPods runs pods named by their number, each with one container.
func (r *rig) runPods(count, width int) []*node.Container {
	r.t.Helper()
	node.NeedControllers(r.t)
	containers := make([]*node.Container, count)
	r.repeat(count, width, func(i int) error {
		pod, err := r.RunPod(r.ctx, "", r.PodConfig(fmt.Sprint("pod-", i)))
		if err == nil {
			containers[i], err = pod.Run(r.ctx, pod.ContainerConfig("sleep", "9999"))
		}
		return err
	})
	return containers
}

func (r *rig) removePodsAtOnce(containers []*node.Container) {
	r.t.Helper()
	r.repeat(len(containers), len(containers), func(i int) error { return containers[i].Pod.Remove(r.ctx) })
}

func TestPodsDeletedAtOnceAreRecreatedUnderTheirNames(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		count := node.Size(8, 200)
		for range 2 {
			containers := r.runPods(count, 16)
			start := time.Now()
			r.removePodsAtOnce(containers)
			r.t.Logf("removing %d pods took %v", count, time.Since(start).Round(time.Millisecond))
		}
		r.NoError(r.CheckClean(r.ctx))
	})
}

// footprint is what a server holds.
type footprint struct{ memoryKiB, threads, descriptors, files, fileBytes int }

func (r *rig) footprint(server int) footprint {
	r.t.Helper()
	status := r.read(fmt.Sprintf("/proc/%d/status", server))
	field := func(name string) int {
		value, err := strconv.Atoi(regexp.MustCompile(name + `:\s*(\d+)`).FindStringSubmatch(status)[1])
		r.NoError(err)
		return value
	}
	f := footprint{memoryKiB: field("RssAnon"), threads: field("Threads"), descriptors: len(descriptors(server))}
	for _, dir := range []string{"/run/containerd", r.Path("state", "io.containerd.runtime.v2.task")} {
		_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
			if err == nil && info.Name() == "rootfs" {
				return fs.SkipDir
			}
			if err == nil && info.Name() != "log.json" { // runc's log is not the stock shim's to bound.
				f.files, f.fileBytes = f.files+1, f.fileBytes+int(info.Size())
			}
			return nil
		})
	}
	return f
}

// descriptors lists what a process has open.
func descriptors(pid int) []string {
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for i, path := range paths {
		paths[i], _ = os.Readlink(path)
	}
	return paths
}

func TestExecsAndStateCallsLeaveTheServerFlat(t *testing.T) {
	alone(t, node.Config{}, func(r *rig) {
		task := r.run(shell(idle))
		server, shim := r.server(task), r.dial(task)
		work := func(execs, states int) {
			r.repeat(execs, 4, func(i int) error {
				if i%2 == 0 {
					_, err := task.Run(r.ctx, "echo", "hi")
					return err
				}
				if _, err := task.Run(r.ctx, "nosuchprogram"); err == nil {
					return errors.New("a missing program ran")
				}
				return nil
			})
			r.repeat(states/100, 4, func(int) (err error) {
				for i := 0; i < 100 && err == nil; i++ {
					err = shim.Call(r.ctx, "State", &taskapi.StateRequest{ID: task.ID()}, new(taskapi.StateResponse))
				}
				return err
			})
		}
		work(node.Size(20, 1000), node.Size(1000, 20000))
		before := r.footprint(server)
		work(node.Size(80, 20000), node.Size(5000, 1000000))

		var after footprint
		r.eventually(func() error {
			after = r.footprint(server)
			// Go keeps a few more threads and some more heap after a longer run.
			if after.descriptors > before.descriptors || after.files > before.files || after.fileBytes > 2*before.fileBytes ||
				after.threads > before.threads+8 || after.memoryKiB > before.memoryKiB+8<<10 {
				return fmt.Errorf("grew from %+v to %+v", before, after)
			}
			return nil
		})
		r.t.Logf("from %+v to %+v", before, after)
		r.Equal(server, r.server(task))
	})
}

// fill uses up the space of a file system, and returns the file that holds it.
func (r *rig) fill(dir string) string {
	r.t.Helper()
	path := dir + "/filler"
	r.ErrorIs(os.WriteFile(path, make([]byte, 32<<20), 0o600), syscall.ENOSPC)
	r.t.Cleanup(func() { os.Remove(path) })
	return path
}

func TestWithRunFullTasksEndAndCreateFailsClearly(t *testing.T) {
	needPrivateNamespaces(t)
	alone(t, node.Config{}, func(r *rig) {
		// On a real node the bundles are in /run too.
		bundles := r.smallDisk(r.Path("state", "io.containerd.runtime.v2.task"), "16m")
		r.NoError(syscall.Mount("", "/run", "", syscall.MS_REMOUNT, "size=16m"))
		exiting, doomed := r.runReady(shell(untilTerm)), r.run(shell(idle))
		process, _ := r.startExec(doomed, idle)

		r.fill("/run")
		_, err := r.RunTask(r.ctx, shell(idle))
		r.ErrorContains(err, "no space left on device")
		filler := r.fill(bundles)

		r.NoError(process.Kill(r.ctx, syscall.SIGKILL))
		r.Equal(killed, r.wait(process))
		r.NoError(doomed.Kill(r.ctx, syscall.SIGKILL))
		r.Equal(killed, r.wait(doomed))
		r.terminate(int(exiting.Pid()))
		r.Equal(42, r.wait(exiting))

		// Space comes back bit by bit, so that each of a create's writes fails in turn.
		r.NoError(os.Remove("/run/filler"))
		for size := int64(len(r.read(filler))); ; size -= 8 << 10 {
			r.NoError(os.Truncate(filler, size))
			if _, err = r.RunTask(r.ctx, shell(idle)); err == nil {
				break
			}
			r.ErrorContains(err, "no space left on device")
		}
		r.deleteWithCode(exiting, 42)
		r.NoError(r.RemoveAll(r.ctx))
	})
}
