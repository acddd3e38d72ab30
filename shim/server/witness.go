package server

import (
	"sync"

	"containerd-shim-lifecycle-v2/shim/bootstrap"
	"containerd-shim-lifecycle-v2/shim/logbook"
	"containerd-shim-lifecycle-v2/shim/report"
	"containerd-shim-lifecycle-v2/task"
)

// witness counts exits and writes them into the history. It is a task.Witness.
type witness struct {
	report.Meter
	book logbook.Book

	writing sync.Mutex // so that a slow disk holds one thread
	failing bool
}

func newWitness(containerd string) *witness { return &witness{book: logbook.For(containerd)} }

// Archive drops what cannot be written: waiting for room would keep the task.
func (w *witness) Archive(record task.Record) {
	w.writing.Lock()
	defer w.writing.Unlock()
	err := w.book.Append(report.Describe(&record))
	if err != nil {
		w.HistoryDrop()
		if !w.failing {
			record.Log().WithError(err).Warn("cannot write the exit history")
		}
	}
	w.failing = err != nil
}

// Refuse puts into the history a task whose start command has failed.
func Refuse(c bootstrap.Command, cause error) {
	record := task.Refusal(task.Spec{Key: c.Key, Names: bootstrap.NamesOf(c.Bundle)}, cause)
	// containerd is about to show the cause, and a second error would only hide it.
	_ = logbook.For(c.Containerd).Append(report.Describe(&record))
}
