package cgroup

import (
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/opencontainers/cgroups/fscommon"
	"golang.org/x/sys/unix"
)

// tally shares out the OOM kills that a v2 slice counts. systemd removes a scope
// as soon as it is empty, often before its own count can be read. The slice keeps
// counting, so a kill that no remaining scope shows was in one that has just gone.
type tally struct {
	dir     string
	inode   uint64
	counted uint64
	present map[*share]bool // the scopes not yet known to be gone
	watch   *watch          // so that a stranger's kill is dismissed when it happens
}

// share is one scope's part of a tally. The methods of a nil share do nothing.
type share struct {
	tally *tally
	dir   string
	note  string // a file that tells the next server how far the tally had come
	kills uint64
	maybe bool // it went at the time of a kill that may have been another's
}

var tallies = struct {
	sync.Mutex
	byInode map[uint64]*tally // a slice that is made anew counts from zero
}{byInode: map[uint64]*tally{}}

// newShare enters a scope in its slice's tally.
func newShare(dir, note string) *share {
	tallies.Lock()
	defer tallies.Unlock()
	s := &share{dir: dir, note: note}
	if s.tally = tallyOf(filepath.Dir(dir)); s.tally == nil {
		return nil
	}
	s.tally.settle()
	var err error
	if s.kills, err = killsBelow(dir); err == nil {
		s.tally.present[s] = true
		s.takeNote()
	} else { // It went while no server was looking.
		text, _ := os.ReadFile(note)
		noted, _ := strconv.ParseUint(string(text), 10, 64)
		s.maybe = s.tally.counted > noted
		s.leave()
	}
	return s
}

func tallyOf(dir string) *tally {
	var stat unix.Stat_t
	if unix.Stat(dir, &stat) != nil {
		return nil
	}
	if t := tallies.byInode[stat.Ino]; t != nil {
		return t
	}
	t := &tally{dir: dir, inode: stat.Ino, present: map[*share]bool{}}
	var err error
	if t.watch, err = watchFile(filepath.Join(dir, v2Memory.events), func() {
		tallies.Lock()
		defer tallies.Unlock()
		t.settle()
	}); err != nil {
		return nil
	}
	tallies.byInode[t.inode] = t
	return t
}

func killsBelow(dir string) (uint64, error) {
	return fscommon.GetValueByKey(dir, v2Memory.events, "oom_kill")
}

// settle shares out the kills since the last time.
func (t *tally) settle() {
	var unclaimed int64
	var went []*share
	// The scopes are read between two equal counts of the slice, so that they add up.
	for {
		counted, err := killsBelow(t.dir)
		if err != nil || counted == t.counted {
			break
		}
		unclaimed, t.counted = unclaimed+int64(counted-t.counted), counted
		for s := range t.present {
			if kills, err := killsBelow(s.dir); gone(err) {
				went = append(went, s)
				delete(t.present, s)
			} else if err == nil {
				unclaimed, s.kills = unclaimed-int64(kills-s.kills), kills
				s.takeNote()
			}
		}
	}
	for _, s := range went {
		if len(went) == 1 && unclaimed > 0 {
			s.kills += uint64(unclaimed)
		} else {
			s.maybe = unclaimed > 0
		}
	}
}

func (s *share) takeNote() {
	if counted := s.tally.counted; counted > 0 {
		_ = os.WriteFile(s.note, strconv.AppendUint(nil, counted, 10), 0o600)
	}
}

// final returns the kills of a scope that is gone. One that it may have had counts
// only if its end is suspect.
func (s *share) final(suspect bool) uint64 {
	if s == nil {
		return 0
	}
	tallies.Lock()
	defer tallies.Unlock()
	s.tally.settle()
	s.leave()
	if s.maybe && suspect {
		return s.kills + 1
	}
	return s.kills
}

func (s *share) release() {
	if s != nil {
		tallies.Lock()
		defer tallies.Unlock()
		s.leave()
	}
}

func (s *share) leave() {
	t := s.tally
	delete(t.present, s)
	if len(t.present) == 0 && tallies.byInode[t.inode] == t {
		t.watch.close()
		delete(tallies.byInode, t.inode)
	}
}
