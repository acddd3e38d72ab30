package k8s

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"containerd-shim-lifecycle-v2/test/node"
)

const (
	nodeName = "node"
	// patience bounds every wait: no test here is about speed.
	patience = 2 * time.Minute
)

// cluster is a one-node Kubernetes as one test sees it. Methods that return no error fail the
// test, so they belong to the test's goroutine.
type cluster struct {
	*node.Node
	*require.Assertions

	t            *testing.T
	runtimeClass string // of every pod, unless it names its own
	pods         *podWatch
}

// startCluster starts Kubernetes on a new node. When the test ends, nothing of any pod may be left.
func startCluster(t *testing.T, config node.Config, runtimeClass string) *cluster {
	t.Helper()
	node.NeedControllers(t)
	c := &cluster{Node: node.ForTest(t, config), Assertions: require.New(t), t: t, runtimeClass: runtimeClass}
	c.configure()
	c.NoError(node.MakeCgroupParent())
	t.Cleanup(func() {
		if !t.Failed() {
			assert.NoError(t, removeKubeletCgroups())
		}
	})

	kubeconfig := "--kubeconfig=" + c.file("kubeconfig.yaml")
	c.daemon("etcd", "--data-dir="+c.file("etcd"), "--unsafe-no-fsync")
	c.daemon("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir="+c.file("certs"),
		"--advertise-address="+nodeAddress, "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24",
		"--token-auth-file="+c.file("tokens.csv"), "--disable-admission-plugins=ServiceAccount",
		"--kubelet-preferred-address-types=InternalIP", "--service-account-issuer=test",
		"--service-account-key-file="+c.file("signing.key"), "--service-account-signing-key-file="+c.file("signing.key"))
	c.eventually(func() error { return c.try("get", "namespace", "default") })
	c.daemon("kube-controller-manager", kubeconfig, "--leader-elect=false", "--secure-port=0",
		"--controllers=deployment,replicaset,job,garbagecollector")
	c.daemon("kubelet", kubeconfig, "--config="+c.file("kubelet.yaml"), "--root-dir="+c.file("kubelet"),
		"--cert-dir="+c.file("certs"), "--hostname-override="+nodeName, "--node-ip="+nodeAddress)
	c.eventually(func() error { return c.try("wait", "--for=condition=Ready", "--timeout=10s", "node/"+nodeName) })
	c.pods = c.watchPods()
	t.Cleanup(c.drain)
	return c
}

// file returns the path of one of Kubernetes' own files.
func (c *cluster) file(name string) string { return c.Path("kubernetes", name) }

func (c *cluster) configure() {
	c.NoError(os.MkdirAll(c.file("marks"), 0o755))
	settings := map[string]string{
		"ADDRESS": nodeAddress, "CGROUP": node.CgroupParent(), "CRI": c.Endpoint(), "DIR": c.file(""), "TOKEN": rand.Text(),
	}
	write := func(name, text string) {
		c.NoError(os.WriteFile(c.file(name), []byte(os.Expand(text, func(key string) string { return settings[key] })), 0o600))
	}
	for _, name := range []string{"kubelet.yaml", "kubeconfig.yaml"} {
		write(name, read(filepath.Join("testdata", name)))
	}
	write("tokens.csv", "${TOKEN},admin,admin,system:masters\n")
	write("signing.key", c.newKey())
}

// newKey returns a key for service account tokens, which the API server demands though no pod gets one.
func (c *cluster) newKey() string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	c.NoError(err)
	der, err := x509.MarshalECPrivateKey(key)
	c.NoError(err)
	return string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
}

func (c *cluster) command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, filepath.Join(os.Getenv("TEST_KUBERNETES"), program), args...)
	// Nothing is inherited: a proxy or a kubeconfig of the user's would lead to another cluster.
	cmd.Env = []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "HOME=" + c.file(""), "KUBECONFIG=" + c.file("kubeconfig.yaml")}
	cmd.WaitDelay = time.Second
	return cmd
}

// background starts a command that is killed when the test ends.
func (c *cluster) background(cmd *exec.Cmd) {
	c.t.Helper()
	c.NoError(cmd.Start())
	c.t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
}

func (c *cluster) daemon(program string, args ...string) {
	c.t.Helper()
	log, err := os.Create(c.file(program + ".log"))
	c.NoError(err)
	defer log.Close()
	cmd := c.command(context.WithoutCancel(c.t.Context()), program, args...)
	cmd.Stdout, cmd.Stderr = log, log
	c.background(cmd)
	c.t.Cleanup(func() {
		if c.t.Failed() {
			lines := strings.SplitAfter(read(log.Name()), "\n")
			c.t.Logf("the log of %s ends:\n%s", program, strings.Join(lines[max(0, len(lines)-15):], ""))
		}
	})
}

// drain deletes every pod, and waits until the kubelet has cleared up after them.
func (c *cluster) drain() {
	if c.t.Failed() {
		return
	}
	c.kubectl("delete", "deployments,jobs,pods", "--all", "--cascade=background")
	c.eventually(func() error {
		left := slices.DeleteFunc(c.Leftovers(), func(leftover string) bool { return !strings.Contains(leftover, "/pod") })
		if len(left) > 0 {
			return fmt.Errorf("left of pods: %q", left)
		}
		return nil
	})
}

// in returns the cluster as a subtest sees it.
func (c *cluster) in(t *testing.T) *cluster {
	t.Helper()
	sub := *c
	sub.t, sub.Assertions = t, require.New(t)
	return &sub
}

// poll also serves clean-up, which runs after the test's context has ended.
func (c *cluster) poll(check func() error) error {
	return node.Eventually(context.WithoutCancel(c.t.Context()), patience, check)
}

func (c *cluster) eventually(check func() error) {
	c.t.Helper()
	c.NoError(c.poll(check))
}

func (c *cluster) await(text func() string, want string) {
	c.t.Helper()
	c.eventually(node.Holds(text, want))
}

// read returns the text of a file, or none if it does not exist yet.
func read(path string) string {
	data, _ := os.ReadFile(path)
	return string(data)
}
