package stdio

import (
	"io"
	"time"
)

// Once its writer is done, what is left of a stream lies in a pipe's buffer. It is
// read at once, so these bounds cut off only what another holder of the pipe adds.
// The wait is counted in steps, for a paused machine must not use it up.
const (
	lastBytes = 1 << 20
	lastWaits = 40
	waitStep  = 25 * time.Millisecond
)

// relay copies until src ends, or until done is closed and src has run dry. Time
// that dst takes never counts. Whatever follows is discarded, so that no writer
// blocks, and src is closed at its end.
func relay(dst io.Writer, src io.ReadCloser, done <-chan struct{}) error {
	chunks := make(chan []byte)
	go read(src, chunks)
	defer func() {
		go func() {
			for range chunks { //nolint:revive // they are discarded
			}
		}()
	}()
	for bytes, waits := 0, 0; bytes < lastBytes && waits < lastWaits; {
		var step <-chan time.Time
		if done == nil {
			step = time.After(waitStep)
		}
		select {
		case <-done:
			done = nil
		case <-step:
			waits++
		case chunk, ok := <-chunks:
			if !ok {
				return nil
			}
			if _, err := dst.Write(chunk); err != nil {
				return err
			}
			if done == nil {
				bytes += len(chunk)
			}
		}
	}
	return nil
}

// read fills one buffer while the other is being written.
func read(src io.ReadCloser, chunks chan<- []byte) {
	defer src.Close()
	defer close(chunks)
	const size = 16 << 10
	for buffer, other := make([]byte, size), make([]byte, size); ; {
		n, err := src.Read(buffer)
		if n > 0 {
			chunks <- buffer[:n]
			buffer, other = other, buffer
		}
		if err != nil {
			return
		}
	}
}
