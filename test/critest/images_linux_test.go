package critest_test

import (
	"fmt"
	"runtime"

	"containerd-shim-lifecycle-v2/test/node"
)

// The node's registry answers for every host, so only the paths must be critest's.
const (
	e2eImages      = "images.test/e2e-test-images/"
	criToolsImages = "images.test/k8s-staging-cri-tools/"
)

// standIns returns, for each image that critest pulls, one that has what its specs look for.
func standIns() []node.Image {
	return []node.Image{
		busybox(e2eImages + "busybox:1.29-2"),
		busybox(criToolsImages + "test-image-tag:test"),
		webServer(e2eImages+"nginx:1.14-2", 80),
		webServer(e2eImages+"httpd:2.4.39-4", 80),
		webServer(criToolsImages+"hostnet-nginx-"+runtime.GOARCH, 12003),
		setuid(e2eImages + "nonewprivs:1.3"),
		predefinedGroup(criToolsImages + "test-image-predefined-group"),
	}
}

func script(body string) node.File { return node.File{Content: "#!/bin/sh\n" + body + "\n"} }

// busybox adds the two commands that Debian's build lacks.
func busybox(name string) node.Image {
	image := node.Busybox(name)
	image.Files["bin/ipcs"] = script("cat /proc/sysvipc/shm")
	image.Files["bin/pgrep"] = script(`pidof "$@"`)
	return image
}

// webServer has nginx's process name, command line and pid file, and logs the word httpd.
func webServer(name string, port int) node.Image {
	image := busybox(name)
	image.Files["www/index.html"] = node.File{Content: "hello\n"}
	image.Files["var/run/"] = node.File{}
	image.Files["bin/nginx"] = script(fmt.Sprintf(`trap exit TERM
httpd -f -p %d -h /www &
echo $$ >/var/run/nginx.pid
echo httpd started
wait`, port))
	image.Config.Cmd = []string{"nginx", "master process"}
	return image
}

func setuid(name string) node.Image {
	image := busybox(name)
	image.Files["bin/print-euid"] = node.File{Source: node.Program("print-euid"), Mode: 0o4755}
	image.Config.Cmd = []string{"print-euid"}
	return image
}

func predefinedGroup(name string) node.Image {
	image := busybox(name)
	image.Files["etc/passwd"] = node.File{Content: "root:x:0:0::/:/bin/sh\ndefault-user:x:1000:1000::/:/bin/sh\n"}
	image.Files["etc/group"] = node.File{Content: "root:x:0:\ndefault-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n"}
	image.Config.User = "1000"
	return image
}
