package node

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"text/template"
)

//go:embed containerd.toml.tmpl
var containerdConfig string

const cniConfig = `{
  "cniVersion": "1.0.0",
  "name": "test",
  "plugins": [
    {
      "type": "bridge", "bridge": "cni0", "isGateway": true,
      "ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "routes": [{"dst": "0.0.0.0/0"}], "dataDir": %q}
    },
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}`

// writeConfig writes the configuration in the form that the given containerd reads.
func (n *Node) writeConfig(ctx context.Context, containerd string) error {
	version, err := exec.CommandContext(ctx, containerd, "--version").Output()
	if err != nil {
		return fmt.Errorf("%s --version: %w", containerd, err)
	}
	plugins, err := cniPlugins()
	if err != nil {
		return err
	}
	var config strings.Builder
	err = template.Must(template.New("config").Parse(containerdConfig)).Execute(&config, struct {
		Legacy                                                 bool
		Dir, Address, Pause, CNIPlugins, DefaultHandler, Extra string
		Handlers                                               map[string]Handler
	}{
		// 1.x is told by its module path, which lacks the /v2.
		Legacy: !strings.Contains(string(version), "containerd/v2"),
		Dir:    n.Dir, Address: n.Address(), Pause: PauseImage, CNIPlugins: plugins,
		DefaultHandler: DefaultHandler(), Extra: n.config.Extra, Handlers: n.handlers,
	})
	text := config.String()
	if n.edit != nil {
		text = n.edit(text)
	}
	return errors.Join(err,
		writeFile(n.Path("config.toml"), text),
		writeFile(n.Path("cni", "test.conflist"), fmt.Sprintf(cniConfig, n.Path("ipam"))),
		writeFile(n.Path("hosts", "_default", "hosts.toml"), fmt.Sprintf("server = %q\n", n.registry.server.URL)),
		writeFile(n.Path("crictl.yaml"), fmt.Sprintf("runtime-endpoint: %s\nimage-endpoint: %[1]s\ntimeout: 30\n", n.Endpoint())),
	)
}

func cniPlugins() (string, error) {
	for _, dir := range []string{"/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"} {
		if exists(filepath.Join(dir, "bridge")) {
			return dir, nil
		}
	}
	return "", errors.New("no CNI plugins: install containernetworking-plugins")
}

func writeFile(path, content string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, []byte(content), 0o644)
}
