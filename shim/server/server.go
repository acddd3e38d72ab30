// Package server is the life of a server: how the start command finds or spawns
// one, how it recovers, serves, upgrades and leaves, and what the delete command
// does without one.
package server

import (
	"crypto/sha256"
	"flag"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go/features"

	"containerd-shim-lifecycle-v2/shim/bootstrap"
	"containerd-shim-lifecycle-v2/shim/events"
	"containerd-shim-lifecycle-v2/shim/options"
	"containerd-shim-lifecycle-v2/task"
)

// System is the build and the operating system that a server runs on.
type System struct {
	Version string
	// Parts lists the versions of what is built in, as lines for -v.
	Parts    func() string
	Features func() *features.Features
	// Check says why this build cannot run every container, if it cannot.
	Check    func() error
	Platform NewPlatform
}

// settings are a server's arguments, which stay for its whole life.
type settings struct {
	Containerd string // its gRPC address
	Events     string // its ttrpc address
	Bundles    string // the directory of its namespaces' bundles
	Pod        string // the namespace and pod that it serves; empty for the whole node
	Binary     uint64 // names the file that it was first run from
	Debug      bool
}

func settingsFor(start bootstrap.Start) (settings, error) {
	s := settings{Containerd: start.Containerd, Events: start.Events, Bundles: filepath.Dir(filepath.Dir(start.Bundle)), Debug: start.Debug}
	// A core-scheduling cookie is inherited, and must not be shared between pods.
	if start.Options.Grouping == options.Pod || os.Getenv("SCHED_CORE") != "" {
		pod, err := start.Pod()
		if err != nil {
			return s, err
		}
		s.Pod = start.Namespace + "/" + pod
	}
	return s, nil
}

// name tells servers apart: by containerd, by the binary's path, and by pod.
func (s *settings) name() string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(strings.Join([]string{s.Containerd, os.Args[0], s.Pod}, "\x00"))))
}

func (s *settings) hasBundle(key task.Key) bool {
	_, err := os.Stat(filepath.Join(s.Bundles, key.Namespace, key.ID))
	return err == nil
}

func (s *settings) newTable(platform task.Platform, files task.Journal, seen *witness) *task.Table {
	publisher := &events.Publisher{Dial: func() (net.Conn, error) { return dial(s.Events) }}
	return task.NewTable(task.Config{Platform: platform, Journal: files, Publish: publisher.Publish, Witness: seen, Bounds: task.DefaultBounds})
}

func (s *settings) flags() *flag.FlagSet {
	flags := flag.NewFlagSet("serve", flag.ContinueOnError)
	flags.StringVar(&s.Containerd, "address", s.Containerd, "")
	flags.StringVar(&s.Events, "events", s.Events, "")
	flags.StringVar(&s.Bundles, "bundles", s.Bundles, "")
	flags.StringVar(&s.Pod, "pod", s.Pod, "")
	flags.Uint64Var(&s.Binary, "binary", s.Binary, "")
	flags.BoolVar(&s.Debug, "debug", s.Debug, "")
	return flags
}

func (s *settings) args() []string {
	args := []string{"serve"}
	s.flags().VisitAll(func(f *flag.Flag) {
		if value := f.Value.String(); value != "" && value != "false" {
			args = append(args, "-"+f.Name+"="+value)
		}
	})
	return args
}
