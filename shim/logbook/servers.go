package logbook

import (
	"os"
	"path/filepath"
	"strings"
	"time"
)

const (
	serversFolder = "servers"
	crashesFolder = "crashes"
	crashesKept   = 8
	crashTime     = "20060102T150405.000000Z"
)

// SignIn says where a server listens, unless the book says so already.
func (b Book) SignIn(server, address string) error {
	if known, _ := b.read(serversFolder, server); string(known) == address {
		return nil
	}
	b.SignOut(server)
	return b.add(serversFolder, server, address)
}

// SignOut undoes SignIn.
func (b Book) SignOut(server string) { _ = os.Remove(b.ServerFile(server)) }

// ServerFile is the file that SignIn writes.
func (b Book) ServerFile(server string) string { return filepath.Join(b.Dir, serversFolder, server) }

// Servers returns the addresses of the servers that are signed in, by name.
func (b Book) Servers() (map[string]string, error) {
	names, err := b.list(serversFolder)
	addresses := map[string]string{}
	for _, name := range names {
		address, err := b.read(serversFolder, name)
		if err != nil {
			return nil, err
		}
		if len(address) > 0 {
			addresses[name] = string(address)
		}
	}
	return addresses, err
}

// Crash is what a server wrote as it failed: its stacks, mostly.
type Crash struct {
	Server string    `json:"server"`
	At     time.Time `json:"at"` // when the next server found it
	Path   string    `json:"path"`
	Trace  string    `json:"trace"`
}

// SaveCrash keeps a server's last words, and drops the oldest to make room.
func (b Book) SaveCrash(server, words string) error {
	if err := b.add(crashesFolder, time.Now().UTC().Format(crashTime)+"-"+server, words); err != nil {
		return err
	}
	names, err := b.list(crashesFolder)
	b.keepLast(crashesFolder, names, crashesKept)
	return err
}

// Crashes returns those that are kept, oldest first.
func (b Book) Crashes() ([]Crash, error) {
	names, err := b.list(crashesFolder)
	crashes := []Crash{}
	for _, name := range names {
		stamp, server, _ := strings.Cut(name, "-")
		at, err := time.Parse(crashTime, stamp)
		if err != nil {
			continue
		}
		trace, err := b.read(crashesFolder, name)
		if err != nil {
			return nil, err
		}
		crashes = append(crashes, Crash{server, at, filepath.Join(b.Dir, crashesFolder, name), string(trace)})
	}
	return crashes, err
}
