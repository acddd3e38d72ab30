// Package vm holds the tests that need a whole machine of their own: systemd as pid 1, cgroup v2
// with its controllers, AppArmor and criu. They restart the machine's services, so they run only
// in the QEMU guest that `make test-vm` boots, which runs the end-to-end tests and critest too.
package vm
