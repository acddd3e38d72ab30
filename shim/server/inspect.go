package server

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/types/known/anypb"

	"containerd-shim-lifecycle-v2/shim/bootstrap"
	"containerd-shim-lifecycle-v2/shim/logbook"
	"containerd-shim-lifecycle-v2/shim/report"
	"containerd-shim-lifecycle-v2/shim/service"
	"containerd-shim-lifecycle-v2/task"
)

// At its largest a process takes 12 KiB, and ttrpc carries 4 MiB.
const processesPerAnswer = 256

// inspector answers lifecyclectl.
type inspector struct {
	*witness
	tasks    *task.Table
	settings settings
	system   System
	since    time.Time
	// host adds to a report what depends on the operating system.
	host func(*report.Server)
	// upgrade returns once the server runs the binary on disk, or with the reason why not.
	upgrade func() error
	name    string // in the logbook
}

// An operator knows a server by the start of its name.
const shortName = "%.12s"

func (i *inspector) register(server *ttrpc.Server) {
	i.since = time.Now()
	server.RegisterService(report.Service, &ttrpc.ServiceDesc{Methods: map[string]ttrpc.Method{
		report.MethodStatus:    inJSON(func(string) (report.Server, error) { return i.status(), nil }),
		report.MethodProcesses: inJSON(func(after string) ([]report.Process, error) { return i.processes(after), nil }),
		report.MethodUpgrade: inJSON(func(string) (report.Server, error) {
			err := i.upgrade()
			return i.status(), err
		}),
	}})
}

// signIn lets lifecyclectl find the server.
func (i *inspector) signIn(address string) {
	i.name = nameAt(address)
	if err := i.book.SignIn(i.name, address); err != nil {
		log.L.WithError(err).Warn("lifecyclectl will not find this server")
	}
}

func (i *inspector) signOut() { i.book.SignOut(i.name) }

// signOutDead signs out a server that had no chance to.
func signOutDead(c bootstrap.Command, address string) {
	logbook.For(c.Containerd).SignOut(nameAt(address))
}

// nameAt returns the name that ends a server's address. Unlike its argv[0], the
// address stays the same when a server is executed anew through a script.
func nameAt(address string) string {
	return fmt.Sprintf(shortName, address[strings.LastIndexAny(address, "/-")+1:])
}

func inJSON[T report.Server | []report.Process](answer func(id string) (T, error)) ttrpc.Method {
	return service.Method(func(_ context.Context, key task.Key, _ *api.ConnectRequest) (*anypb.Any, error) {
		value, err := answer(key.ID)
		if err != nil {
			return nil, err
		}
		text, err := json.Marshal(value)
		return &anypb.Any{Value: text}, err
	})
}

func (i *inspector) status() report.Server {
	s := report.Server{
		Name: i.name, Pod: i.settings.Pod, Pid: os.Getpid(), Since: i.since,
		Binary: os.Args[0], Version: i.system.Version, Parts: i.system.Parts(), Counts: i.Counts(),
	}
	i.host(&s)
	for _, t := range i.tasks.Tasks() {
		for _, r := range t.Records() {
			switch {
			case r.Deleted():
			case r.ExecID == "":
				s.Tasks++
			default:
				s.Execs++
			}
			s.UnsentEvents += len(r.Owed)
			if len(r.Owed) > 0 && (s.OldestUnsent.IsZero() || r.Owed[0].At.Before(s.OldestUnsent)) {
				s.OldestUnsent = r.Owed[0].At
			}
		}
	}
	return s
}

func (i *inspector) processes(after string) []report.Process {
	var found []report.Process
	overdue := map[string]*task.Task{}
	for _, t := range i.tasks.Tasks() {
		for _, r := range t.Records() {
			p := report.Describe(&r)
			if p.Serial <= after {
				continue
			}
			found = append(found, p)
			if shouldBeGone(&r) {
				overdue[p.Serial] = t
			}
		}
	}
	slices.SortFunc(found, func(a, b report.Process) int { return strings.Compare(a.Serial, b.Serial) })
	found = found[:min(len(found), processesPerAnswer)]
	for n := range found {
		if t := overdue[found[n].Serial]; t != nil {
			found[n].Survivors = t.Survivors()
		}
	}
	return found
}

func shouldBeGone(r *task.Record) bool {
	if r.Phase == task.Exited {
		return r.ExecID == "" && r.Pid != 0 && r.CleanedAt.IsZero()
	}
	return r.Pid != 0 && (r.Removing || r.AskedToEnd())
}
