// Package logbook is the directory in which the servers of one containerd leave
// word for an operator: where they listen, how processes ended, and why a server
// crashed. Any number of them write at once, and none takes a file lock, so one
// that dies or freezes holds up no other.
package logbook

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// Book is the directory. It is made at the first write.
type Book struct{ Dir string }

// create opens a file for writing, in a directory that only the owner can enter.
func (b Book) create(folder, name string, flag int) (*os.File, error) {
	if err := makePrivate(b.Dir); err != nil {
		return nil, err
	}
	if err := os.Mkdir(filepath.Join(b.Dir, folder), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return nil, err
	}
	return os.OpenFile(filepath.Join(b.Dir, folder, name), os.O_WRONLY|os.O_CREATE|flag, 0o600)
}

// add writes a new file, and leaves none if that fails.
func (b Book) add(folder, name, content string) error {
	file, err := b.create(folder, name, os.O_EXCL)
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	if err = errors.Join(err, file.Close()); err != nil {
		_ = os.Remove(file.Name())
	}
	return err
}

// list returns a folder's names in order. A folder that is not there is empty.
func (b Book) list(folder string) ([]string, error) {
	entries, err := os.ReadDir(filepath.Join(b.Dir, folder))
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names, unlessGone(err)
}

// read returns a file's content: none, if a writer has just removed it.
func (b Book) read(folder, name string) ([]byte, error) {
	content, err := os.ReadFile(filepath.Join(b.Dir, folder, name))
	return content, unlessGone(err)
}

// keepLast removes all but the last few of a folder's files.
func (b Book) keepLast(folder string, names []string, keep int) {
	for _, name := range names[:max(0, len(names)-keep)] {
		_ = os.Remove(filepath.Join(b.Dir, folder, name))
	}
}

func unlessGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
