package guest

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// tree writes files under a root, and keeps the first error.
type tree struct {
	root string
	err  error
	// made lists the links and device nodes, which lie outside a device's directory.
	made []string
}

// put replaces a file in one step, so that a reader never sees half of it.
func (t *tree) put(name string, create func(path string) error) {
	if t.err != nil {
		return
	}
	path := filepath.Join(t.root, name)
	draft := filepath.Join(filepath.Dir(path), ".draft")
	_ = os.Remove(draft) // It exists only after a kill.
	if t.err = os.MkdirAll(filepath.Dir(path), 0o755); t.err != nil {
		return
	}
	if t.err = create(draft); t.err == nil {
		t.err = os.Rename(draft, path)
	}
}

// write makes an attribute, which ends in a newline as in sysfs.
func (t *tree) write(dir, name string, value any) {
	t.writeBytes(dir, name, fmt.Appendln(nil, value))
}

func (t *tree) writeBytes(dir, name string, content []byte) {
	t.put(filepath.Join(dir, name), func(path string) error { return os.WriteFile(path, content, 0o644) })
}

// link is relative, so that the root can be mounted anywhere.
func (t *tree) link(name, target string) {
	t.made = append(t.made, name)
	t.put(name, func(path string) error {
		relative, err := filepath.Rel(filepath.Dir(name), target)
		if err != nil {
			return err
		}
		return os.Symlink(relative, path)
	})
}

func (t *tree) node(name string, number uint64) {
	t.made = append(t.made, name)
	t.put(name, func(path string) error { return unix.Mknod(path, unix.S_IFBLK|0o660, int(number)) })
}
