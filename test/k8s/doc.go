// Package k8s tests the shim under a real Kubernetes, as an operator sees it through kubectl.
//
// `make test-k8s` installs Kubernetes and runs the tests. TEST_KUBERNETES names the directory that
// holds etcd, kube-apiserver, kube-controller-manager, kubelet and kubectl. The settings of
// package node apply too.
package k8s
