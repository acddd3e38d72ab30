// Package ctl tests every command of lifecyclectl against a real containerd.
package ctl
