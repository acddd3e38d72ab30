package node

import (
	"context"
	"fmt"
	"strings"
	"time"
)

const pollInterval = 10 * time.Millisecond

// Eventually calls check until it returns nil. Past the timeout it returns check's last error.
func Eventually(ctx context.Context, timeout time.Duration, check func() error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("still so after %v", timeout))
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w (%w)", err, context.Cause(ctx))
		case <-time.After(Scaled(pollInterval)):
		}
	}
}

// retry is for clean-up, which no cancellation may cut short.
func retry(timeout time.Duration, step func() error) error {
	return Eventually(context.Background(), timeout, step)
}

// Holds is a check for [Eventually] that some growing text contains want.
func Holds(text func() string, want string) func() error {
	return func() error {
		if got := text(); !strings.Contains(got, want) {
			return fmt.Errorf("no %q in the %d bytes that end %q", want, len(got), got[max(0, len(got)-1000):])
		}
		return nil
	}
}
