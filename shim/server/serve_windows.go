package server

import (
	"context"
	"errors"
	"net"
	"os"
	"time"

	"containerd-shim-lifecycle-v2/task"
	"containerd-shim-lifecycle-v2/task/journal"
)

// NewPlatform makes the platform, given how to make a pipe for administrators alone.
type NewPlatform func(listen func(name string) (net.Listener, string, error)) Platform

// Platform is a task.Platform whose output passes through the server.
type Platform interface {
	task.Platform
	// Delivering reports whether a reader has yet to take some process's output.
	Delivering() bool
}

const tick = 100 * time.Millisecond

// Serve is a pod's server. Its last argument names the pipe of its log.
func Serve(args []string, system System) error {
	var s settings
	flags := s.flags()
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() != 1 {
		return errors.New("serve is for the start command to run")
	}
	platform := system.Platform(listenProtected)
	seen := newWitness(s.Containerd)
	tasks := s.newTable(platform, journal.Unheld{}, seen)
	joined := make(chan struct{}, 1)
	inspect := &inspector{witness: seen, tasks: tasks, settings: s, system: system, host: describeHost(), upgrade: cannotUpgrade}
	api, control, err := newAPI(os.Args[0], inspect, func() {
		select {
		case joined <- struct{}{}:
		default:
		}
	})
	if err != nil {
		return err
	}
	pipe, err := listen(s.pipe())
	if err != nil {
		return err
	}
	logToContainerd(s, flags.Arg(0))
	forget, err := keepLastWords(s)
	if err != nil {
		return err
	}
	inspect.signIn(s.pipe())
	leaving := func() {
		inspect.signOut()
		forget()
	}

	listener := &countingListener{Listener: pipe}
	go leaveWhen(listener, joined, leaving, func() bool {
		return tasks.Sweep() == 0 && !control.expecting(s.hasBundle) && !platform.Delivering()
	})
	return api.Serve(context.Background(), listener)
}

func listenProtected(name string) (net.Listener, string, error) {
	listener, err := listen(protectedPipes + name)
	return listener, protectedPipes + name, err
}

// leaveWhen ends the server once it is empty and nobody is connected.
func leaveWhen(listener *countingListener, joined <-chan struct{}, leaving func(), empty func() bool) {
	select {
	case <-joined:
	case <-time.After(expectFor): // the start command has died
	}
	for range time.Tick(tick) {
		if empty() {
			listener.ifUnused(func() {
				if empty() {
					leaving()
					os.Exit(0)
				}
			})
		}
	}
}

// SelfTest says why this machine cannot run every container. There is no server
// to take over from: a new binary serves new pods.
func SelfTest(_ []string, system System) error { return system.Check() }
