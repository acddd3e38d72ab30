// Package e2e tests a shim through a real containerd: its Go client, CRI, ctr and crictl.
//
// The variables of package node choose the shim, the grouping, the cgroup layout and the sizes.
// With TEST_SHIM=stock, the tests of what the stock shim does not promise fail.
//
// Tests run side by side, so each time bound has some slack for a loaded machine. With -parallel 1
// the bounds are exact, and -v shows what was measured.
package e2e
