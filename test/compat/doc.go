// Package compat upgrades containerd under running pods.
//
// `make test-compat` builds older releases of containerd from the modules beside this file, and
// runs package e2e under each as well. TEST_OLDER_TOOLS lists their directories, oldest first.
package compat
