package filesystem

import (
	"bytes"
	"fmt"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/node/internal/device"
)

// contents is what a device says of itself.
type contents struct {
	// signature and table are blkid's names for a file system or the like, and a partition table.
	signature, table string
	head             superblock
	markers          []marker
}

// Exit codes of blkid.
const blkidNothing, blkidAmbivalent = 2, 8

func inspect(disk *device.Handle) (contents, error) {
	// blkid reads through the cache, which may hold an earlier disk's blocks.
	if err := disk.DropCache(); err != nil {
		return contents{}, unreadable(disk, err)
	}
	head, err := readSuperblock(disk)
	if err != nil {
		return contents{}, err
	}
	found := contents{head: head}
	if found.markers, err = findMarkers(disk); err != nil {
		return contents{}, err
	}
	// blkid finds nothing on a disk that it cannot read, so that answer alone never allows a format.
	result := run(disk, killWithPlugin, "blkid", "-p", "-s", "TYPE", "-s", "PTTYPE", "-o", "export", devicePath)
	switch result.code {
	case 0, blkidNothing:
	case blkidAmbivalent:
		found.signature = "several kinds"
	default:
		return contents{}, result.failure("check the node plugin's image")
	}
	for line := range strings.Lines(result.output) {
		switch key, value, _ := strings.Cut(strings.TrimSpace(line), "="); key {
		case "TYPE":
			found.signature = value
		case "PTTYPE":
			found.table = value
		}
	}
	// An Atari table has no magic number, so blkid sees one in some sound file systems.
	if found.table == "atari" && found.signature != "" {
		found.table = ""
	}
	return found, nil
}

// describe is empty if no signature was found.
func (c contents) describe(asked mkfs.Type) string {
	_, unserved := mkfs.ParseType(c.signature)
	switch {
	case c.table != "":
		return fmt.Sprintf("a %s partition table (the volume attribute \"partition\" selects a partition)", c.table)
	case unserved != nil:
		return fmt.Sprintf("a signature of %s, which Berth cannot mount", c.signature)
	case c.signature != "":
		return fmt.Sprintf("a file system of type %s, but fsType is %s", c.signature, asked)
	default:
		return ""
	}
}

// region is a range of bytes on a device.
type region struct{ offset, length int64 }

// readAll reads side by side, since each read of a cloud disk takes milliseconds.
func readAll(disk *device.Handle, regions []region) ([][]byte, error) {
	var reads errgroup.Group
	reads.SetLimit(8)
	data := make([][]byte, len(regions))
	for i, part := range regions {
		reads.Go(func() (err error) {
			data[i], err = disk.Read(part.offset, part.length)
			return err
		})
	}
	if err := reads.Wait(); err != nil {
		return nil, unreadable(disk, err)
	}
	return data, nil
}

func readOne(disk *device.Handle, part region) ([]byte, error) {
	data, err := disk.Read(part.offset, part.length)
	if err != nil {
		return nil, unreadable(disk, err)
	}
	return data, nil
}

func unreadable(disk *device.Handle, err error) error {
	return cloud.Errorf(cloud.Precondition, "cannot read %s: %w; nothing was written. Check the disk in the cloud, and the kernel log", disk, err)
}

func isZero(data []byte) bool {
	return bytes.Count(data, []byte{0}) == len(data)
}
