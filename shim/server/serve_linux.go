package server

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"containerd-shim-lifecycle-v2/shim/frames"
	"containerd-shim-lifecycle-v2/shim/keeper"
	"containerd-shim-lifecycle-v2/task"
	"containerd-shim-lifecycle-v2/task/journal"
)

// NewPlatform makes the platform, given where to keep descriptors and the
// RLIMIT_MEMLOCK that workloads inherit.
type NewPlatform func(*keeper.Descriptors, unix.Rlimit) Platform

// Platform is a task.Platform that can finish what an earlier server began.
type Platform interface {
	task.Platform
	// AdoptRest takes up what belongs to no record, once all are loaded.
	AdoptRest()
	// Expect says that a Create is on its way.
	Expect()
}

// An empty node server waits for the next task, since a warm one starts it sooner.
const nodeLinger = 1500 * time.Millisecond

// Serve is the server, whether the first or one that follows a death.
func Serve(args []string, system System) error {
	var s settings
	if err := s.flags().Parse(args); err != nil {
		return err
	}
	k, err := keeper.Attach()
	if err != nil {
		return err
	}
	logToContainerd(s)
	seen := newWitness(s.Containerd)
	if words := k.LastWords(); words != "" {
		_ = seen.book.SaveCrash(fmt.Sprintf(shortName, s.name()), words) // the log has them too
		log.L.WithField("stderr", words).Warn("the server failed and was restarted")
	} else if k.Restarts() > 0 {
		log.L.WithField("restarts", k.Restarts()).Debug("the server was restarted")
	}

	kept := &k.Descriptors
	platform := system.Platform(kept, k.Memlock())
	files := newJournalFiles(kept)
	tasks := s.newTable(platform, journal.Journal{Holder: files}, seen)
	listener, err := frames.Listen(kept, keeper.ListenerFD, k.Faults() > 0)
	if err != nil {
		return err
	}
	tasks.Load(files.inherit())
	platform.AdoptRest()
	kept.CloseUnclaimed()
	tasks.Resume(k.Faults() < 2)

	u := &upgrader{keeper: k, tasks: tasks, sealed: s.Pod == "", running: cmp.Or(k.Binary(), s.Binary)}
	inspect := &inspector{witness: seen, tasks: tasks, settings: s, system: system, host: u.describe, upgrade: u.insist}
	inspect.signIn(listener.Addr().String())
	api, control, err := newAPI(os.Args[0], inspect, func() {
		platform.Expect()
		u.offer()
	})
	if err != nil {
		return err
	}
	if s.Pod == "" {
		go useHugePages()
		go watchBundles(s.Bundles, platform.Expect)
	}
	go live(k, listener, s, inspect.signOut, func() bool {
		return tasks.Sweep() == 0 && !control.expecting(s.hasBundle)
	})
	return api.Serve(context.Background(), listener)
}

// live beats for as long as empty, which takes the server's locks, returns. It
// ends the server when that has been empty for long enough.
func live(k *keeper.Keeper, listener *frames.Listener, s settings, leaving func(), empty func() bool) {
	// A start command that an earlier server answered may be on its way.
	leaveAt, linger := time.Now().Add(nodeLinger), nodeLinger
	if s.Pod != "" {
		linger = 0
	}
	var seen uint64
	for range time.Tick(keeper.Tick) {
		stay := time.Now().Add(linger)
		if empty() {
			listener.IfUnused(func(requests uint64) {
				// With no request since the last tick, empty still holds.
				if requests == seen {
					stay = leaveAt
					if time.Now().After(leaveAt) {
						k.Leave(func() {
							leaving()
							_ = os.Remove(listener.Addr().String())
						})
					}
				}
				seen = requests
			})
		}
		if stay.After(leaveAt) {
			leaveAt = stay
		}
		k.Beat()
	}
}
