package filesystem

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/node/internal/device"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// telltales are the regions that a used disk is not zero in: its first and last
// MiB, and around the places of backup superblocks.
func telltales(bytes int64) []region {
	var places []int64
	// Group 1 of ext at any block size, btrfs's mirrors, and XFS on a disk that has since grown.
	for place := int64(2 * mib); place < bytes; place *= 2 {
		places = append(places, place)
	}
	// Groups 3 and 5 of ext.
	for _, group := range []int64{8 * mib, 32 * mib, 128 * mib} {
		places = append(places, 3*group, 5*group)
	}
	// The allocation groups of XFS, as mkfs lays them out.
	places = append(places, bytes/32, bytes/16, bytes/8, bytes/4, bytes/2, bytes/4*3)
	slices.Sort(places)

	regions := []region{within(bytes, 0, mib), within(bytes, bytes-mib, bytes)}
	for _, place := range slices.Compact(places) {
		if place < bytes {
			regions = append(regions, within(bytes, place-16*kib, place+16*kib))
		}
	}
	return regions
}

// within fits a range to a device. Only the device's own end may be off a block boundary.
func within(bytes, from, to int64) region {
	const blockMask = device.BlockBytes - 1
	from = max(0, from) &^ blockMask
	return region{from, min(bytes, (to+blockMask)&^blockMask) - from}
}

// samples is what the telltale regions hold.
type samples struct {
	// used is the first region that is not zero.
	used *region
	// fingerprint names this content of this volume.
	fingerprint string
}

func sample(disk *device.Handle, volume cloud.VolumeID) (samples, error) {
	regions := telltales(disk.Bytes)
	data, err := readAll(disk, regions)
	if err != nil {
		return samples{}, err
	}
	var found samples
	hash := sha256.New()
	hash.Write([]byte(volume))
	for i, content := range data {
		if isZero(content) {
			continue
		}
		fmt.Fprintf(hash, "\x00%d\x00%s", regions[i].offset, content)
		if found.used == nil {
			found.used = &regions[i]
		}
	}
	found.fingerprint = fmt.Sprintf("%.8x", hash.Sum(nil))
	return found, nil
}

// describe is empty for a blank device.
func (s samples) describe() string {
	if s.used == nil {
		return ""
	}
	return fmt.Sprintf("no known signature, but data between bytes %d and %d, as a damaged file system would", s.used.offset, s.used.offset+s.used.length)
}

// wipe zeroes the telltale regions, and with them every signature.
func wipe(disk *device.Handle) error {
	for _, part := range telltales(disk.Bytes) {
		if err := disk.Write(part.offset, make([]byte, part.length)); err != nil {
			return err
		}
	}
	return nil
}

// Consent is an operator's leave to erase a disk. It names a fingerprint of the
// content, so the format that it allows also uses it up.
type Consent struct {
	// Attribute is the value of the volume attribute formatConsent.
	Attribute string
	// Dir may hold a file named after the fingerprint.
	Dir string
}

func (c Consent) file(fingerprint string) string {
	return filepath.Join(c.Dir, "erase-"+fingerprint)
}

func (c Consent) covers(fingerprint string) bool {
	_, err := os.Lstat(c.file(fingerprint))
	return err == nil || c.Attribute == fingerprint
}

func (c Consent) instructions(fingerprint string) string {
	return fmt.Sprintf("create the file %s on the node, or set the volume attribute formatConsent=%s", c.file(fingerprint), fingerprint)
}
