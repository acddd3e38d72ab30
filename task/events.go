package task

import (
	"context"
	"slices"
	"time"
)

// Kind is what an event tells.
type Kind string

// The kinds of event. Start and exit are also an exec's.
const (
	EventCreate       Kind = "create"
	EventStart        Kind = "start"
	EventExecAdded    Kind = "exec-added"
	EventPaused       Kind = "paused"
	EventResumed      Kind = "resumed"
	EventCheckpointed Kind = "checkpointed"
	EventOOM          Kind = "oom"
	EventExit         Kind = "exit"
	EventDelete       Kind = "delete"
)

// Notice is an event that is owed. It lives in its process's record, so one
// write journals both a change and the duty to tell of it.
type Notice struct {
	Kind     Kind
	Sequence uint64 // orders the events of one task
	At       time.Time
}

// Event is a notice with the record that it tells of.
type Event struct {
	Notice
	Record Record
}

func (t *Task) notice(kind Kind) Notice {
	t.sequence++
	return Notice{Kind: kind, Sequence: t.sequence, At: time.Now()}
}

func (t *Task) owe(p *process, kind Kind) {
	p.Owed = append(p.Owed, t.notice(kind))
	t.send()
}

func (s *State) owes(kind Kind) bool {
	return slices.ContainsFunc(s.Owed, func(n Notice) bool { return n.Kind == kind })
}

func (t *Task) send() {
	if !t.sending {
		t.sending = true
		go t.locked(t.runSend)
	}
}

func (t *Task) runSend() {
	_ = t.awaitPrevious(context.Background(), func(previous *Task) bool {
		return previous.previous == nil && previous.cleaned() && previous.nextToSend() == nil
	})
	t.previous = nil
	t.wake()
	for p := t.nextToSend(); p != nil; p = t.nextToSend() {
		event := Event{p.Owed[0], p.snapshot()}
		t.unlocked(func() { t.config.Publish(event) })
		p.Owed = p.Owed[1:]
		t.commit(p)
	}
	t.sending = false
}

func (t *Task) nextToSend() (first *process) {
	for _, p := range t.processes {
		if len(p.Owed) > 0 && (first == nil || p.Owed[0].Sequence < first.Owed[0].Sequence) {
			first = p
		}
	}
	return first
}
