package server

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"sync"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/protobuf/types/known/emptypb"

	"containerd-shim-lifecycle-v2/shim/service"
	"containerd-shim-lifecycle-v2/task"
)

// The start and delete commands call a server by a service of the shim's own.
// Each request is a ConnectRequest, for it has only to name a task.
const (
	controlService = "lifecycle.v1.Server"
	methodJoin     = "Join"
	methodReclaim  = "Reclaim"
	debugKey       = "lifecycle-debug"
)

const (
	// How long, and how often, a start command tries to join a server.
	findWithin, findTries = 30 * time.Second, 5
	// How long a server stays for a containerd that was given its address.
	expectFor = 30 * time.Second
)

type control struct {
	tasks *task.Table
	// joined runs before a start command is answered.
	joined func()

	mu       sync.Mutex
	expected map[task.Key]time.Time
}

// newAPI returns a ttrpc server for containerd, the shim's commands and lifecyclectl.
func newAPI(binary string, inspect *inspector, joined func()) (*ttrpc.Server, *control, error) {
	server, err := ttrpc.NewServer()
	if err != nil {
		return nil, nil, err
	}
	c := &control{tasks: inspect.tasks, joined: joined, expected: map[task.Key]time.Time{}}
	(&service.Service{Tasks: c.tasks, Meter: &inspect.Meter, Binary: binary, Arrived: c.arrived}).Register(server)
	inspect.register(server)
	server.RegisterService(controlService, &ttrpc.ServiceDesc{Methods: map[string]ttrpc.Method{
		methodJoin:    service.Method(c.join),
		methodReclaim: service.Method(c.reclaim),
	}})
	return server, c, nil
}

func (c *control) join(ctx context.Context, key task.Key, _ *api.ConnectRequest) (*emptypb.Empty, error) {
	debug, _ := ttrpc.GetMetadataValue(ctx, debugKey)
	setDebug(debug == "true")
	c.joined()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.expected[key] = time.Now().Add(expectFor)
	return &emptypb.Empty{}, nil
}

func (c *control) arrived(key task.Key) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.expected, key)
}

// expecting reports whether containerd may yet connect for a start command.
func (c *control) expecting(stillWanted func(task.Key) bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, until := range c.expected {
		if time.Now().After(until) || !stillWanted(key) {
			delete(c.expected, key)
		}
	}
	return len(c.expected) > 0
}

func (c *control) reclaim(ctx context.Context, key task.Key, _ *api.ConnectRequest) (*emptypb.Empty, error) {
	t, err := c.tasks.Get(key)
	if err == nil {
		_, err = t.Reclaim(ctx)
	}
	return &emptypb.Empty{}, err
}

// call makes one call to a server, and closes the connection.
func call(ctx context.Context, conn net.Conn, method string, key task.Key, debug bool) error {
	client := ttrpc.NewClient(conn)
	defer client.Close()
	ctx = ttrpc.WithMetadata(ctx, ttrpc.MD{service.NamespaceKey: {key.Namespace}, debugKey: {strconv.FormatBool(debug)}})
	if err := client.Call(ctx, controlService, method, &api.ConnectRequest{ID: key.ID}, &emptypb.Empty{}); err != nil {
		return fmt.Errorf("calling the server: %w", err)
	}
	return nil
}

func setDebug(debug bool) {
	level := log.InfoLevel
	if debug {
		level = log.DebugLevel
	}
	log.L.Logger.SetLevel(level)
}
