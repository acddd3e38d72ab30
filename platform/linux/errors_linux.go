package linux

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"
)

func errStopped() error {
	return fmt.Errorf("the container has stopped: %w", errdefs.ErrFailedPrecondition)
}

func invalid(err error) error { return fmt.Errorf("%w: %w", err, errdefs.ErrInvalidArgument) }

// classify gives a failure of libcontainer its kind. It is never NotFound, which
// to containerd means that the task is gone.
func classify(err error) error {
	switch {
	case err == nil:
		return nil
	case slices.ContainsFunc([]error{unix.ENOSPC, unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.EAGAIN}, func(e error) bool { return errors.Is(err, e) }):
		return fmt.Errorf("%w: %w", err, errdefs.ErrResourceExhausted)
	case strings.Contains(err.Error(), " hook #"): // an error from inside init arrives as text alone
		return fmt.Errorf("%w: %w", err, errdefs.ErrFailedPrecondition)
	}
	return invalid(err)
}
