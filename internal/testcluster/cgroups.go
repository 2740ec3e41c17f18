package testcluster

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// cgroupsFile lets any later process find the cluster's cgroups.
	cgroupsFile = Dir + "/cgroups.json"
)

// hierarchy is one cgroup tree. Controllers is empty under cgroup v2.
type hierarchy struct {
	Controllers string
	// Parent holds a cgroup for each node.
	Parent string
}

func (h hierarchy) mountPoint() string {
	return filepath.Join(cgroupRoot, strings.TrimPrefix(h.Controllers, "name="))
}

func makeCgroups() error {
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	var hierarchies []hierarchy
	for line := range strings.Lines(string(own)) {
		if fields := strings.SplitN(strings.TrimSpace(line), ":", 3); len(fields) == 3 && fields[1] != "" {
			h := hierarchy{Controllers: fields[1]}
			h.Parent = filepath.Join(h.mountPoint(), fields[2], filepath.Base(Dir))
			hierarchies = append(hierarchies, h)
		}
	}
	if len(hierarchies) == 0 {
		// Under v2 a cgroup that has processes, such as ours, cannot share out its controllers.
		hierarchies = []hierarchy{{Parent: filepath.Join(cgroupRoot, filepath.Base(Dir))}}
	}
	text, err := json.Marshal(hierarchies)
	if err == nil {
		err = writeFile(cgroupsFile, text)
	}
	for _, h := range hierarchies {
		err = errors.Join(err, h.make(h.Parent))
	}
	return err
}

func readCgroups() (hierarchies []hierarchy, err error) {
	text, err := os.ReadFile(cgroupsFile)
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal(text, &hierarchies)
	return hierarchies, err
}

// make creates a cgroup that can use all that its parent can.
func (h hierarchy) make(dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	parent := filepath.Dir(dir)
	switch h.Controllers {
	case "":
		return delegate(parent)
	case "cpuset":
		return errors.Join(inherit(dir, "cpuset.cpus"), inherit(dir, "cpuset.mems"))
	default:
		return nil
	}
}

func inherit(dir, name string) error {
	value, err := os.ReadFile(filepath.Join(filepath.Dir(dir), name))
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, name), value, 0)
}

func delegate(dir string) error {
	available, err := os.ReadFile(filepath.Join(dir, "cgroup.controllers"))
	if err != nil {
		return err
	}
	enable := "+" + strings.Join(strings.Fields(string(available)), " +")
	return os.WriteFile(filepath.Join(dir, "cgroup.subtree_control"), []byte(enable), 0)
}

func join(dir string) error {
	return os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)
}

// enterCgroups makes a node's cgroups look like the root to this thread and its children.
func enterCgroups(node string) error {
	hierarchies, err := readCgroups()
	if err != nil {
		return err
	}
	for _, h := range hierarchies {
		dir := filepath.Join(h.Parent, node)
		// What an earlier boot has left goes first.
		if err := errors.Join(removeCgroup(dir), h.make(dir), join(dir)); err != nil {
			return err
		}
	}
	if err := errors.Join(unix.Unshare(unix.CLONE_NEWCGROUP), unix.Unmount(cgroupRoot, unix.MNT_DETACH)); err != nil {
		return err
	}
	if hierarchies[0].Controllers == "" {
		leaf := filepath.Join(cgroupRoot, "init")
		return errors.Join(mount("cgroup2", cgroupRoot, ""), os.Mkdir(leaf, 0o755), join(leaf), delegate(cgroupRoot))
	}
	err = mount("tmpfs", cgroupRoot, "mode=755")
	for _, h := range hierarchies {
		options := h.Controllers
		if strings.HasPrefix(options, "name=") {
			options = "none," + options
		}
		err = errors.Join(err, mount("cgroup", h.mountPoint(), options))
	}
	return err
}

func removeCgroups() error {
	hierarchies, err := readCgroups()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, h := range hierarchies {
		// A killed process can take a moment to leave its cgroup.
		err = errors.Join(err, await(context.Background(), func() error { return removeCgroup(h.Parent) }))
	}
	return err
}

func removeCgroup(dir string) error {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		if entry.IsDir() {
			err = errors.Join(err, removeCgroup(filepath.Join(dir, entry.Name())))
		}
	}
	return errors.Join(err, os.Remove(dir))
}
