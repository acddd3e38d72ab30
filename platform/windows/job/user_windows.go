package job

import (
	"fmt"
	"strings"
	"unsafe"

	"golang.org/x/sys/windows"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
)

const (
	localService = `NT AUTHORITY\LocalService`
	logonService = 5 // LOGON32_LOGON_SERVICE
)

// The accounts that log on without a password, by their names without spaces.
var serviceAccounts = map[string]struct {
	logon string
	sid   string
}{
	`nt authority\system`:         {"SYSTEM", "S-1-5-18"},
	`nt authority\localservice`:   {"LocalService", "S-1-5-19"},
	`nt authority\networkservice`: {"NetworkService", "S-1-5-20"},
}

// tokenOf logs a user on. It returns zero for the shim's own user, and for none.
func tokenOf(name string) (token windows.Token, err error) {
	if name == "" {
		return 0, nil
	}
	own, err := windows.GetCurrentProcessToken().GetTokenUser()
	if err != nil {
		return 0, err
	}
	account, ok := serviceAccounts[strings.Replace(strings.ToLower(name), " service", "service", 1)]
	if !ok {
		if sid, _, _, err := windows.LookupSID("", name); err == nil && sid.Equals(own.User.Sid) {
			return 0, nil
		}
		return 0, backend.Invalid(`the user %q cannot run on the host: use NT AUTHORITY\SYSTEM, LocalService or NetworkService`, name)
	}
	if account.sid == own.User.Sid.String() {
		return 0, nil
	}
	user, domain := windows.StringToUTF16Ptr(account.logon), windows.StringToUTF16Ptr("NT AUTHORITY")
	err = failed(logonUser.Call(uintptr(unsafe.Pointer(user)), uintptr(unsafe.Pointer(domain)), 0, logonService, 0, uintptr(unsafe.Pointer(&token))))
	if err != nil {
		return 0, fmt.Errorf("logging on as %q, for which containerd must run as SYSTEM: %w", name, err)
	}
	return token, nil
}
