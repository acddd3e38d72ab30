package job

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/windows"

	"containerd-shim-lifecycle-v2/platform/windows/backend"
)

const (
	mountPointVariable = "CONTAINER_SANDBOX_MOUNT_POINT"
	// CRI's working directory for a HostProcess container, which stands for its root.
	criRoot = `C:\hpc`
)

// command is a program as Windows is asked for it.
type command struct {
	program, line, dir string
	env                []string
}

func commandOf(program backend.Program, token windows.Token, root string) (c command, err error) {
	env, err := environment(token, program.Env, root)
	if err != nil {
		return c, err
	}
	for _, name := range slices.Sorted(maps.Keys(env)) { // as Windows wants them
		c.env = append(c.env, env[name])
	}
	process := *program.Process
	if root != "" {
		// No shell is there to expand these, and a path may need quoting afterwards.
		expand := strings.NewReplacer("%"+mountPointVariable+"%", root, "$env:"+mountPointVariable, root).Replace
		process.CommandLine, process.Cwd, process.Args = expand(process.CommandLine), expand(process.Cwd), nil
		for _, arg := range program.Args {
			process.Args = append(process.Args, expand(arg))
		}
	}
	c.line = backend.Program{Process: &process}.Line()
	if c.dir, err = directory(process.Cwd, root); err != nil {
		return c, err
	}
	_, path := backend.SplitVariable(env["PATH"])
	c.program, err = find(firstWord(c.line), root, c.dir, path)
	return c, err
}

// environment lays the spec's variables over the user's own. The shim's are left out.
func environment(token windows.Token, wanted []string, root string) (map[string]string, error) {
	if token == 0 {
		if err := windows.OpenProcessToken(windows.CurrentProcess(), windows.TOKEN_QUERY|windows.TOKEN_DUPLICATE|windows.TOKEN_IMPERSONATE, &token); err != nil {
			return nil, err
		}
		defer token.Close()
	}
	variables, err := token.Environ(false)
	if err != nil {
		return nil, fmt.Errorf("the user's environment: %w", err)
	}
	variables = append(variables, wanted...)
	if root != "" {
		variables = append(variables, mountPointVariable+"="+root+`\`)
	}
	env := map[string]string{}
	for _, variable := range variables {
		if name, value := backend.SplitVariable(variable); name != "" {
			env[strings.ToUpper(name)] = name + "=" + value
		}
	}
	return env, nil
}

// places lists what a path may mean: in the image if there is one, then on the host.
func places(path, root, dir string) []string {
	path = filepath.Clean(path)
	inside := path[len(filepath.VolumeName(path)):]
	switch {
	case !strings.HasPrefix(inside, `\`):
		return []string{filepath.Join(dir, path)}
	case inside == path:
		path = filepath.VolumeName(dir) + path
	}
	if root == "" {
		return []string{path}
	}
	found := []string{filepath.Join(root, inside), path}
	if rest, err := filepath.Rel(criRoot, path); err == nil && filepath.IsLocal(rest) {
		found = slices.Insert(found, 0, filepath.Join(root, rest))
	}
	return found
}

func directory(cwd, root string) (string, error) {
	for _, dir := range places(cwd, root, cmp.Or(root, os.Getenv("SystemDrive"))+`\`) {
		if info, err := os.Stat(dir); err == nil && info.IsDir() {
			return dir, nil
		}
	}
	return "", backend.Invalid("there is no working directory %q", cwd)
}

// find looks a program up as the process would. CreateProcess would search the
// shim's own directory and PATH.
func find(name, root, dir, path string) (string, error) {
	candidates := places(name, root, dir)
	if !strings.ContainsAny(name, `\/:`) {
		system, _ := windows.GetSystemDirectory()
		for _, entry := range append(filepath.SplitList(path), system) {
			candidates = append(candidates, places(filepath.Join(entry, name), root, dir)...)
		}
	}
	for _, candidate := range candidates {
		for _, file := range []string{candidate + ".exe", candidate} {
			if info, err := os.Stat(file); err == nil && !info.IsDir() {
				return file, nil
			}
		}
	}
	return "", backend.Invalid("there is no program %q in the working directory or PATH", name)
}

// firstWord is a command line's program, in which a backslash escapes nothing.
func firstWord(line string) string {
	line = strings.TrimLeft(line, " \t")
	if quoted, ok := strings.CutPrefix(line, `"`); ok {
		word, _, _ := strings.Cut(quoted, `"`)
		return word
	}
	if end := strings.IndexAny(line, " \t"); end >= 0 {
		return line[:end]
	}
	return line
}
