package node

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"sync"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/containerd/containerd/v2/core/remotes/docker/config"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// The images that every node has.
const (
	BusyboxImage = "images.test/busybox:latest"
	PauseImage   = "images.test/pause:latest"
)

// Image is a one-layer image assembled from local files.
type Image struct {
	Name   string          // the registry answers for every host, so any name will do
	Files  map[string]File // by path, without the leading slash; parent directories are implied
	Config ocispec.ImageConfig
}

// File is an entry in an image. A path that ends in a slash is a directory.
type File struct {
	Source  string // a file of the host to copy, or
	Content string // the content itself, or
	Link    string // the target of a symbolic link
	Mode    int64  // 0o755 by default
}

const busyboxPath = "/bin/busybox"

var busyboxApplets = sync.OnceValue(func() []string {
	// A missing busybox is reported when the layer is built.
	list, _ := exec.CommandContext(context.Background(), busyboxPath, "--list").Output()
	return strings.Fields(string(list))
})

// Busybox returns an image of the host's static busybox, with the named [Program]s in /bin.
func Busybox(name string, programs ...string) Image {
	files := map[string]File{
		"etc/passwd": {Mode: 0o644, Content: "root:x:0:0::/root:/bin/sh\nwww-data:x:33:33::/:/bin/false\nnobody:x:65534:65534::/:/bin/false\n"},
		"etc/group":  {Mode: 0o644, Content: "root:x:0:\nwww-data:x:33:\nnogroup:x:65534:\n"},
		"root/":      {Mode: 0o700},
		"tmp/":       {Mode: 0o1777},
	}
	for _, applet := range busyboxApplets() {
		files["bin/"+applet] = File{Link: "busybox"}
	}
	files["bin/busybox"] = File{Source: busyboxPath}
	for _, program := range programs {
		files["bin/"+program] = File{Source: Program(program)}
	}
	return Image{Name: name, Files: files, Config: ocispec.ImageConfig{
		Env: []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"},
		Cmd: []string{"sh"},
	}}
}

func pause() Image {
	return Image{
		Name:   PauseImage,
		Files:  map[string]File{"pause": {Source: Program("pause")}},
		Config: ocispec.ImageConfig{Entrypoint: []string{"/pause"}, User: "65535:65535"},
	}
}

// layer returns the image's files as a tar archive.
func (i Image) layer() ([]byte, error) {
	files := maps.Clone(i.Files)
	for name := range i.Files {
		for dir := path.Dir(name); dir != "." && dir != "/"; dir = path.Dir(dir) {
			files[dir+"/"] = i.Files[dir+"/"]
		}
	}
	var layer bytes.Buffer
	archive := tar.NewWriter(&layer)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if err := files[name].write(archive, name); err != nil {
			return nil, fmt.Errorf("image %s: %w", i.Name, err)
		}
	}
	err := archive.Close()
	return layer.Bytes(), err
}

func (f File) write(archive *tar.Writer, name string) error {
	content := []byte(f.Content)
	if f.Source != "" {
		var err error
		if content, err = os.ReadFile(f.Source); err != nil {
			return fmt.Errorf("%w: run `make test-rig`", err)
		}
	}
	header := &tar.Header{Name: name, Linkname: f.Link, Mode: cmp.Or(f.Mode, 0o755), Size: int64(len(content))}
	if f.Link != "" {
		header.Typeflag = tar.TypeSymlink
	}
	if err := archive.WriteHeader(header); err != nil {
		return err
	}
	_, err := archive.Write(content)
	return err
}

// AddImage puts an image in the node's registry.
func (n *Node) AddImage(image Image) error { return n.registry.add(image) }

// Image returns an image for plain tasks, pulling it into the context's namespace the first time.
func (n *Node) Image(ctx context.Context, name string) (containerd.Image, error) {
	n.pulling.Lock()
	defer n.pulling.Unlock()
	if image, err := n.Client.GetImage(ctx, name); err == nil {
		return image, nil
	}
	hosts := config.ConfigureHosts(ctx, config.HostOptions{HostDir: config.HostDirFromRoot(n.Path("hosts"))})
	return n.Client.Pull(ctx, name, containerd.WithPullUnpack,
		containerd.WithResolver(docker.NewResolver(docker.ResolverOptions{Hosts: hosts})))
}

// PullForPods pulls an image through CRI. [BusyboxImage] is already there.
func (n *Node) PullForPods(ctx context.Context, name string) error {
	_, err := n.CRIImages.PullImage(ctx, &cri.PullImageRequest{Image: &cri.ImageSpec{Image: name}})
	return err
}
