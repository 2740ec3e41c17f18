package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// device is a disk as the kernel has it. It can outlive its attachment.
type device struct {
	disk     *attachment
	name     string
	at       place
	loop     *loop
	offline  bool
	links    []string
	triggers []*trigger
}

// nextName goes round a short list, so that a name soon belongs to another disk.
func (g *Guest) nextName() string {
	for {
		g.named++
		number := 2 + g.named%max(8, 2*len(g.attached)+len(g.devices))
		name := fmt.Sprintf("nvme0n%d", number)
		if g.options.Kind != AzureNVMe {
			for name = ""; number >= 0; number = number/26 - 1 {
				name = string(rune('a'+number%26)) + name
			}
			name = "sd" + name
		}
		if !slices.ContainsFunc(g.devices, func(shown *device) bool { return shown.name == name }) {
			return name
		}
	}
}

// discover makes a device for a disk, unless its slot has one.
func (g *Guest) discover(disk *attachment, name func() string) error {
	if disk.late != nil || g.deviceIn(disk.Disk) != nil {
		return nil
	}
	backing, err := newLoop(disk.File, g.path("dev"), g.unreadable[disk.File])
	if err != nil {
		return fmt.Errorf("cannot make a loop device for %s: %w", disk.File, err)
	}
	shown := &device{disk: disk, name: name(), at: g.placeOf(disk.Disk), loop: backing}
	g.devices = append(g.devices, shown)
	disk.grown = false

	files, dir := &tree{root: g.Root()}, shown.at.blockDir(shown.name)
	g.showBlock(files, shown.at, shown.name, backing.deviceNumber, backing.sectors)
	separator := "p"
	if shown.at.nsid == 0 {
		separator = ""
		showDiskUUID(files, shown.at.parent, disk.UUID)
		shown.triggers = []*trigger{
			g.onWrite(files, shown.at.parent, "rescan", func() error { return g.rescan(shown) }),
			g.onWrite(files, shown.at.parent, "delete", func() error { return g.remove(shown) }),
		}
	}
	for _, part := range backing.partitions {
		partDir := filepath.Join(dir, fmt.Sprint(shown.name, separator, part.index))
		files.write(partDir, "partition", part.index)
		g.showNode(files, partDir, part.deviceNumber, part.sectors)
	}
	if g.options.Kind != VSphere || disk.UUID != "" {
		files.link(g.udevLink(disk.Disk), "dev/"+shown.name)
	}
	files.link("sys/block/"+shown.name, dir)
	shown.links = files.made
	return files.err
}

func (g *Guest) remove(shown *device) error {
	if !slices.Contains(g.devices, shown) {
		return nil
	}
	g.devices = slices.DeleteFunc(g.devices, func(other *device) bool { return other == shown })
	for _, link := range slices.Backward(shown.links) {
		_ = os.Remove(g.path(link)) // A test may have removed it.
	}
	for _, file := range shown.triggers {
		file.close()
	}
	dir := shown.at.parent
	if shown.at.nsid != 0 {
		dir = shown.at.blockDir(shown.name)
	}
	err := errors.Join(os.RemoveAll(g.path(dir)), shown.loop.cutOff())
	g.freeing.Go(shown.loop.free)
	return err
}

func (g *Guest) takeOffline(shown *device) error {
	shown.offline = true
	files := tree{root: g.Root()}
	files.write(shown.at.parent, "state", "offline")
	return errors.Join(files.err, shown.loop.cutOff())
}

// scan finds the disks that have no device. Like the real one, it removes nothing.
func (g *Guest) scan(reaches func(Disk) bool) error {
	var failures []error
	for _, disk := range g.attached {
		if reaches(disk.Disk) {
			failures = append(failures, g.discover(disk, g.nextName))
		}
	}
	return errors.Join(failures...)
}

// rescan makes a device show what is in its slot now.
func (g *Guest) rescan(shown *device) error {
	if shown.offline || !slices.Contains(g.devices, shown) {
		return nil
	}
	present := find(g.attached, func(disk *attachment) bool { return disk.sameSlot(shown.disk.Disk) && disk.late == nil })
	switch {
	case present == shown.disk && !present.grown:
		return nil
	case present == shown.disk:
		present.grown = false
		if err := shown.loop.grow(); err != nil {
			return err
		}
	case present != nil:
		return errors.Join(g.remove(shown), g.discover(present, func() string { return shown.name }))
	case shown.at.nsid != 0:
		return g.remove(shown)
	default:
		if err := shown.loop.cutOff(); err != nil {
			return err
		}
	}
	files := tree{root: g.Root()}
	files.write(shown.at.blockDir(shown.name), "size", shown.loop.sectors)
	return files.err
}

func (g *Guest) rescanNamespaces() error {
	var failures []error
	for _, shown := range slices.Clone(g.devices) {
		failures = append(failures, g.rescan(shown))
	}
	return errors.Join(append(failures, g.scan(func(Disk) bool { return true }))...)
}
