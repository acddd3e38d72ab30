package job

import (
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/windows"
)

// What x/sys/windows lacks, or takes a pointer for as a plain number.
var (
	kernel32 = windows.NewLazySystemDLL("kernel32.dll")

	createRemoteThread        = kernel32.NewProc("CreateRemoteThread")
	ctrlRoutine               = kernel32.NewProc("CtrlRoutine")
	isProcessInJob            = kernel32.NewProc("IsProcessInJob")
	queryInformationJobObject = kernel32.NewProc("QueryInformationJobObject")
	setConsoleCtrlHandler     = kernel32.NewProc("SetConsoleCtrlHandler")
	setInformationJobObject   = kernel32.NewProc("SetInformationJobObject")
	updateProcThreadAttribute = kernel32.NewProc("UpdateProcThreadAttribute")
	logonUser                 = windows.NewLazySystemDLL("advapi32.dll").NewProc("LogonUserW")
)

// failed gives the error of a call that returns zero when it fails.
func failed(result, _ uintptr, err error) error {
	if uint32(result) == 0 {
		return err
	}
	return nil
}

// handle can be closed while others use it: its number never reaches Windows
// once it may be another object's.
type handle struct {
	mu    sync.RWMutex
	value windows.Handle
}

func (h *handle) use(call string, do func(windows.Handle) error) error {
	h.mu.RLock()
	defer h.mu.RUnlock()
	err := os.ErrClosed
	if h.value != 0 {
		err = do(h.value)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", call, err)
	}
	return nil
}

// take hands the closing over to the caller. It returns zero the second time.
func (h *handle) take() windows.Handle {
	h.mu.Lock()
	defer h.mu.Unlock()
	value := h.value
	h.value = 0
	return value
}

func (h *handle) close() { closeHandles(h.take()) }

func closeHandles(handles ...windows.Handle) {
	for _, h := range handles {
		if h != 0 {
			_ = windows.CloseHandle(h)
		}
	}
}

func query[T any](o *object, class uintptr, info []T) error {
	return o.use("QueryInformationJobObject", func(h windows.Handle) error {
		return failed(queryInformationJobObject.Call(uintptr(h), class, uintptr(unsafe.Pointer(&info[0])), sizeOf(info), 0))
	})
}

func set[T any](o *object, class uintptr, info ...T) error {
	return o.use("SetInformationJobObject", func(h windows.Handle) error {
		return failed(setInformationJobObject.Call(uintptr(h), class, uintptr(unsafe.Pointer(&info[0])), sizeOf(info)))
	})
}

func sizeOf[T any](items []T) uintptr { return uintptr(len(items)) * unsafe.Sizeof(items[0]) }
