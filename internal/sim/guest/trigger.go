package guest

import (
	"errors"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// trigger is a sysfs file that acts when it is written, whatever the text.
//
// A write to the real file returns only when the kernel has acted. To match that,
// the guest holds a lease on the file: a writer in any process or mount namespace
// then waits in open until the guest gives the lease up.
type trigger struct {
	path string
	act  func()

	mu     sync.Mutex
	closed bool
	leased *os.File
}

// armed holds the triggers that wait for a writer.
var armed sync.Map

var watchLeases = sync.OnceFunc(func() {
	// The signal does not say which lease is wanted.
	wanted := make(chan os.Signal, 1)
	signal.Notify(wanted, unix.SIGIO)
	go func() {
		for range wanted {
			for key := range armed.Range {
				key.(*trigger).fireIfWanted()
			}
		}
	}()
})

func (g *Guest) onWrite(files *tree, dir, name string, work func() error) *trigger {
	t := &trigger{path: g.path(dir, name), act: g.reaction(work)}
	if files.err == nil && g.privileged {
		watchLeases()
		t.mu.Lock()
		defer t.mu.Unlock()
		armed.Store(t, nil)
		files.err = t.arm()
	}
	return t
}

// arm puts a new file in place, since one that a writer has open cannot be leased.
func (t *trigger) arm() error {
	draft := filepath.Join(filepath.Dir(t.path), "."+filepath.Base(t.path))
	file, err := os.OpenFile(draft, os.O_RDONLY|os.O_CREATE, 0o200)
	if err != nil {
		return err
	}
	t.leased = file
	if _, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK); err != nil {
		return &fs.PathError{Op: "lease", Path: draft, Err: err}
	}
	// The signal would otherwise go by way of this thread, which may end first.
	if _, err := unix.FcntlInt(file.Fd(), unix.F_SETOWN, os.Getpid()); err != nil {
		return err
	}
	return os.Rename(draft, t.path)
}

func (t *trigger) fireIfWanted() {
	t.mu.Lock()
	defer t.mu.Unlock()
	file := t.leased
	if t.closed || file == nil {
		return
	}
	if lease, err := unix.FcntlInt(file.Fd(), unix.F_GETLEASE, 0); err != nil || lease != unix.F_UNLCK {
		return
	}
	t.leased = nil
	if err := t.arm(); !errors.Is(err, fs.ErrNotExist) {
		report(err)
	}
	go func() {
		t.act()
		release(file)
	}()
}

func (t *trigger) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	armed.Delete(t)
	if !t.closed && t.leased != nil {
		release(t.leased)
	}
	t.closed = true
}

// release does not count on close alone, since a child that is being started shares the file.
func release(file *os.File) {
	_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK)
	_ = file.Close()
}
