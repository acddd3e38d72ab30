package server

import (
	"net"
	"sync"
	"time"

	"github.com/Microsoft/go-winio"
)

const (
	// Only an administrator can create a pipe under this prefix, so nobody else
	// can stand in for a server.
	protectedPipes = `\\.\pipe\ProtectedPrefix\Administrators\`
	// All access for Administrators and SYSTEM, and none inherited.
	administratorsOnly = "D:P(A;;GA;;;BA)(A;;GA;;;SY)"
	// How long a pipe may be busy with other clients.
	dialWithin = 5 * time.Second
)

// listen makes a named pipe that only administrators and SYSTEM can open.
func listen(path string) (net.Listener, error) {
	return winio.ListenPipe(path, &winio.PipeConfig{SecurityDescriptor: administratorsOnly})
}

func dial(path string) (net.Conn, error) {
	timeout := dialWithin
	return winio.DialPipe(path, &timeout)
}

// countingListener knows whether any of its connections is open.
type countingListener struct {
	net.Listener

	mu   sync.Mutex
	open int
}

func (l *countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.add(1)
	return countedConn{conn, sync.OnceFunc(func() { l.add(-1) })}, nil
}

func (l *countingListener) add(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.open += n
}

// ifUnused runs step if no connection is open, and admits none meanwhile.
func (l *countingListener) ifUnused(step func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open == 0 {
		step()
	}
}

type countedConn struct {
	net.Conn
	closed func()
}

func (c countedConn) Close() error {
	defer c.closed()
	return c.Conn.Close()
}
