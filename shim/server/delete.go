package server

import (
	"context"
	"fmt"
	"os"
	"time"

	"containerd-shim-lifecycle-v2/shim/bootstrap"
	"containerd-shim-lifecycle-v2/task"
)

// containerd kills the delete command after five seconds.
const deleteWithin = 4500 * time.Millisecond

// neverCreated is the delete command's answer for a bundle without a record.
func neverCreated() task.State {
	return task.State{Exit: task.Exit{Code: task.UnknownCode, At: time.Now()}}
}

func askServer(ctx context.Context, c bootstrap.Command) error {
	address, err := bootstrap.ServerOf(c.Bundle)
	if err != nil {
		return err
	}
	conn, err := dial(address)
	if err != nil {
		return err
	}
	return call(ctx, conn, methodReclaim, c.Key, c.Debug)
}

// reclaimSaved is a server for one task and one call. containerd sends the events.
func reclaimSaved(ctx context.Context, c bootstrap.Command, saved task.Saved, platform task.Platform, files task.Journal) (task.State, error) {
	tasks := task.NewTable(task.Config{
		Platform: platform, Journal: files, Publish: func(task.Event) {}, Witness: newWitness(c.Containerd), Bounds: task.DefaultBounds,
	})
	saved.Record.Removing = true // so that nothing is started
	tasks.Load([]task.Saved{saved})
	tasks.Resume(false)
	record, err := tasks.Tasks()[0].Reclaim(ctx)
	return answerDespite(record.State, err)
}

// answerDespite keeps a known exit: with an error, containerd would put 255 in its place.
func answerDespite(state task.State, err error) (task.State, error) {
	if state.Phase == task.Exited && err != nil {
		fmt.Fprintln(os.Stderr, "the clean-up did not finish:", err)
		err = nil
	}
	return state, err
}
