package cgroup

import (
	"sync"

	"github.com/opencontainers/cgroups/fscommon"
)

// tally follows the OOM kills below one v2 cgroup. systemd removes a container's
// cgroup as soon as it is empty, often before its count can be read. The parent
// keeps counting, so a kill there that no container has shown is still evidence.
// The methods of a nil tally do nothing.
type tally struct {
	dir       string
	users     int
	explained uint64
}

var tallies = struct {
	sync.Mutex
	byDir map[string]*tally
}{byDir: map[string]*tally{}}

func tallyOf(dir string) *tally {
	tallies.Lock()
	defer tallies.Unlock()
	t := tallies.byDir[dir]
	if t == nil {
		t = &tally{dir: dir}
		t.explained = t.kills()
		tallies.byDir[dir] = t
	}
	t.users++
	return t
}

func (t *tally) kills() uint64 {
	kills, _ := fscommon.GetValueByKey(t.dir, "memory.events", "oom_kill")
	return kills
}

func (t *tally) update(f func()) {
	if t != nil {
		tallies.Lock()
		defer tallies.Unlock()
		f()
	}
}

func (t *tally) unexplained() (found bool) {
	t.update(func() { found = t.kills() > t.explained })
	return found
}

// explain accounts for a container's kills. One that was killed as a group shows
// only some, so all that the parent has counted by now are taken as explained,
// but for one for each other container, which may be about to ask.
func (t *tally) explain(kills uint64) {
	t.update(func() {
		counted, others := t.kills(), uint64(t.users-1)
		t.explained = min(counted, max(t.explained+kills, counted-min(counted, others)))
	})
}

func (t *tally) release() {
	t.update(func() {
		if t.users--; t.users == 0 {
			delete(tallies.byDir, t.dir)
		}
	})
}
