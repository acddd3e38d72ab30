package server

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/windows"

	"containerd-shim-lifecycle-v2/shim/bootstrap"
)

// lastWordsOf names the file that takes a server's stderr. It lies beside the
// namespaces' bundles, since an open file would keep a bundle from being removed.
func lastWordsOf(bundles, pipe string) string {
	return filepath.Join(bundles, filepath.Base(pipe)+".stderr")
}

// keepLastWords closes the stderr that the start command waits on, and sends a
// panic to the file instead. A server that leaves in peace calls forget.
func keepLastWords(s settings) (forget func(), err error) {
	file, err := os.Create(lastWordsOf(s.Bundles, s.pipe()))
	if err != nil {
		return nil, err
	}
	if err := windows.SetStdHandle(windows.STD_ERROR_HANDLE, windows.Handle(file.Fd())); err != nil {
		return nil, err
	}
	_ = os.Stderr.Close()
	os.Stderr = file
	return func() {
		_ = file.Close()
		_ = os.Remove(file.Name())
	}, nil
}

// tellLastWords passes a dead server's stderr on to containerd's log, once.
// The file of a live one cannot be removed.
func tellLastWords(bundle string) {
	pipe, err := bootstrap.ServerOf(bundle)
	if err != nil {
		return
	}
	path := lastWordsOf(filepath.Dir(filepath.Dir(bundle)), pipe)
	if words, err := os.ReadFile(path); err == nil && os.Remove(path) == nil {
		_, _ = os.Stderr.Write(words)
	}
}
