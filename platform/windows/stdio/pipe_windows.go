package stdio

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/Microsoft/go-winio"
	"github.com/containerd/errdefs"
)

const (
	dialWithin  = 10 * time.Second
	redialEvery = 200 * time.Millisecond
)

func isPipe(name string) bool { return strings.HasPrefix(name, `\\.\pipe\`) }

func dial(name string) (net.Conn, error) {
	if !isPipe(name) {
		return nil, fmt.Errorf("%q is no named pipe: %w", name, errdefs.ErrInvalidArgument)
	}
	timeout := dialWithin
	return winio.DialPipe(name, &timeout)
}

// pipe writes to a client's named pipe. That dies with a containerd that
// restarts, so a write waits for the next one to make it again.
type pipe struct {
	net.Conn
	name   string
	wanted context.Context
}

func openPipe(wanted context.Context, name string) (io.WriteCloser, error) {
	conn, err := dial(name)
	if err != nil {
		return nil, err
	}
	return &pipe{conn, name, wanted}, nil
}

func (p *pipe) Write(data []byte) (written int, err error) {
	for {
		n, err := p.Conn.Write(data[written:])
		if written += n; err == nil || !p.redial() {
			return written, err
		}
	}
}

func (p *pipe) redial() bool {
	_ = p.Close()
	for {
		// The last try follows the release, for a reader may have come just before it.
		last := p.wanted.Err() != nil
		timeout := redialEvery
		conn, err := winio.DialPipe(p.name, &timeout)
		if err == nil {
			p.Conn = conn
		}
		if err == nil || last {
			return err == nil
		}
		select {
		case <-p.wanted.Done():
		case <-time.After(redialEvery):
		}
	}
}
