// Package guest simulates what a VM's kernel shows of its disks: a host root
// with sys/ and dev/, backed by real loop devices.
package guest

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Kind is the guest's hardware.
type Kind int

// The kinds of guest.
const (
	AzureSCSI Kind = iota
	AzureNVMe
	VSphere
)

// Options describe a guest.
type Options struct {
	// Root must be on a file system that allows device nodes. Its sys/ and dev/ are emptied.
	Root string
	Kind Kind
	UUID cloud.VMUUID
	// Lag is how late a disk shows up.
	Lag time.Duration
}

// Disk is a disk in a slot.
type Disk struct {
	File string
	// LUN is the slot on Azure.
	LUN int
	// Bus and Unit are the slot on vSphere.
	Bus, Unit int
	// UUID is a vSphere disk's, in any spelling, and empty when EnableUUID is off.
	UUID string
}

func (d Disk) sameSlot(other Disk) bool {
	return d.LUN == other.LUN && d.Bus == other.Bus && d.Unit == other.Unit
}

// attachment is a disk as the hypervisor has it.
type attachment struct {
	Disk
	// late is the timer of a disk that has not arrived yet.
	late *time.Timer
	// grown is true while the kernel has not been asked for the disk's new size.
	grown bool
}

// Guest is one VM's kernel. Its methods are safe for concurrent use.
type Guest struct {
	options Options
	// privileged is false without root: there are then no disks to show.
	privileged bool

	mu       sync.Mutex
	closed   bool
	attached []*attachment
	devices  []*device
	// boots and named make host numbers and device names change.
	boots, named int
	linger       Linger
	silent       bool
	unreadable   map[string]byteRange
	// controllers are the triggers that last until a reboot.
	controllers []*trigger
	freeing     sync.WaitGroup
}

// New boots a guest that has only its system and scratch disks.
func New(options Options) (*Guest, error) {
	if options.Root == "" {
		return nil, errors.New("a guest needs a root directory")
	}
	root, err := filepath.Abs(options.Root)
	if err != nil {
		return nil, err
	}
	options.Root = root
	g := &Guest{options: options, privileged: os.Geteuid() == 0}
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.boot(); err != nil {
		g.halt()
		return nil, fmt.Errorf("cannot make a guest in %s: %w", root, err)
	}
	return g, nil
}

// Root is the value for the node plugin's --host-root.
func (g *Guest) Root() string { return g.options.Root }

// Plug attaches a disk. Plugging it again in the same slot does nothing.
func (g *Guest) Plug(disk Disk) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.privileged || g.closed {
		return nil
	}
	for _, other := range g.attached {
		if other.Disk == disk {
			return nil
		} else if other.File == disk.File || other.sameSlot(disk) {
			return fmt.Errorf("cannot plug %+v beside %+v", disk, other.Disk)
		}
	}
	added := &attachment{Disk: disk}
	g.attached = append(g.attached, added)
	if g.options.Lag <= 0 {
		return g.arrive(added)
	}
	added.late = time.AfterFunc(g.options.Lag, g.reaction(func() error {
		if !slices.Contains(g.attached, added) {
			return nil
		}
		return g.arrive(added)
	}))
	return nil
}

func (g *Guest) arrive(disk *attachment) error {
	disk.late = nil
	if g.silent {
		return nil
	}
	return g.discover(disk, g.nextName)
}

// Unplug detaches a disk, if it is there. Whatever still uses it gets I/O errors.
func (g *Guest) Unplug(file string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	disk := g.attachmentOf(file)
	if disk == nil {
		return nil
	}
	if disk.late != nil {
		disk.late.Stop()
	}
	g.attached = slices.DeleteFunc(g.attached, func(other *attachment) bool { return other == disk })
	shown := g.deviceIn(disk.Disk)
	switch {
	case shown == nil || shown.disk != disk:
		return nil
	case g.linger == LingerStale:
		// The guest keeps the device open, so the flush of its last close has not happened.
		return shown.loop.file.Sync()
	case g.linger == LingerDead && g.options.Kind != AzureNVMe:
		return g.takeOffline(shown)
	default:
		return g.remove(shown)
	}
}

// Resize tells the guest that a disk's file has grown. The device follows only after a rescan.
func (g *Guest) Resize(file string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if disk := g.attachmentOf(file); disk != nil {
		disk.grown = true
	}
	return nil
}

// Reboot gives every disk and SCSI host a new name. Old mounts get I/O errors.
func (g *Guest) Reboot() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return nil
	}
	g.halt()
	g.boots++
	return g.boot()
}

// Close frees the loop devices. One that is still in use goes when its user does.
func (g *Guest) Close() error {
	g.mu.Lock()
	g.halt()
	g.closed, g.attached = true, nil
	g.mu.Unlock()
	g.freeing.Wait()
	if g.privileged {
		SweepLoops()
	}
	return nil
}

func (g *Guest) halt() {
	for _, shown := range slices.Clone(g.devices) {
		report(g.remove(shown))
	}
	for _, controller := range g.controllers {
		controller.close()
	}
	g.controllers = nil
}

// reaction wraps work that the guest does of its own accord.
func (g *Guest) reaction(work func() error) func() {
	return func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		if !g.closed {
			report(work())
		}
	}
}

func report(err error) {
	if err != nil {
		slog.Error("the simulated guest failed", "error", err)
	}
}

func (g *Guest) attachmentOf(file string) *attachment {
	return find(g.attached, func(disk *attachment) bool { return disk.File == file })
}

func (g *Guest) deviceIn(slot Disk) *device {
	return find(g.devices, func(shown *device) bool { return shown.disk.sameSlot(slot) })
}

func find[T any](items []*T, matches func(*T) bool) *T {
	if i := slices.IndexFunc(items, matches); i >= 0 {
		return items[i]
	}
	return nil
}
