package guest

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Linger says what becomes of a device when its disk is unplugged.
type Linger int

const (
	// LingerNever removes the device at once.
	LingerNever Linger = iota
	// LingerDead leaves a SCSI device offline in its slot. The next disk there shows
	// only after a write to the device's delete file and then to its host's scan file.
	LingerDead
	// LingerStale leaves the device running, with the old disk's data, until a rescan.
	LingerStale
)

// SetLinger applies to later calls of Unplug.
func (g *Guest) SetLinger(linger Linger) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.linger = linger
}

// MissHotplug makes disks that arrive from now on show only after a scan.
func (g *Guest) MissHotplug(miss bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.silent = miss
}

// DevicePath returns the device node that shows a file, or "" if none does.
func (g *Guest) DevicePath(file string) string {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, shown := range slices.Backward(g.devices) {
		if shown.disk.File == file {
			return g.path("dev", shown.name)
		}
	}
	return ""
}

// Mislink points the udev link of one disk at the device of another.
func (g *Guest) Mislink(file, toFile string) error {
	target := g.DevicePath(toFile)
	g.mu.Lock()
	defer g.mu.Unlock()
	disk := g.attachmentOf(file)
	if disk == nil || target == "" {
		return fmt.Errorf("%s and %s are not both plugged", file, toFile)
	}
	files := tree{root: g.Root()}
	files.link(g.udevLink(disk.Disk), filepath.Join("dev", filepath.Base(target)))
	return files.err
}

// SwapUUID makes the firmware show no serial, and the UUID with the bytes of its
// first three groups reversed. It lasts until a reboot.
func (g *Guest) SwapUUID() error {
	groups := strings.Split(string(g.options.UUID), "-")
	for i := range min(3, len(groups)) {
		pairs := hexPairs(groups[i])
		slices.Reverse(pairs)
		groups[i] = strings.Join(pairs, "")
	}
	files := tree{root: g.Root()}
	files.write(dmiDir, "product_uuid", strings.ToUpper(strings.Join(groups, "-")))
	if files.err != nil {
		return files.err
	}
	return os.Remove(g.path(dmiDir, "product_serial"))
}

func hexPairs(digits string) []string {
	var pairs []string
	for pair := range slices.Chunk([]byte(digits), 2) {
		pairs = append(pairs, string(pair))
	}
	return pairs
}
