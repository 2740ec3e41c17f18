package filesystem

import (
	"encoding/binary"
	"slices"

	"github.com/google/uuid"

	"github.com/berth-csi/berth/pkg/node/internal/device"
)

// unfinishedFormat returns the marker of a format that was cut short. A marker
// alone does not show that: the plugin may have died just after mkfs, and another
// driver may since have used the disk. So the disk must also look unused.
func (c contents) unfinishedFormat(disk *device.Handle) (*marker, error) {
	if len(c.markers) == 0 || c.table != "" {
		return nil, nil
	}
	found := &c.markers[0]
	var used bool
	var err error
	switch {
	case c.head.isXFS() && c.head.xfsUUID() == found.fileSystem:
		used, err = xfsUsed(disk, c.head)
	case c.signature == "" && isZero(c.head[:2*extPrimaryOffset]):
		// mke2fs writes its first superblock last of all. But damage can zero one too.
		if used, err = extUsed(disk, found.fileSystem); !used && err == nil {
			used, err = hasXFSBackup(disk)
		}
	default:
		return nil, nil
	}
	if used || err != nil {
		return nil, err
	}
	return found, nil
}

// xfsUsed looks at the log, because mkfs.xfs can declare itself done before all its
// blocks are written. It leaves the log zero after one record, and the first mount
// writes far beyond that. A repair can zero the log again, but it counts the files.
func xfsUsed(disk *device.Handle, head superblock) (bool, error) {
	const largestRecord, inodesOfMkfs = 256 * kib, 3
	if head.xfsInProgress() {
		return false, nil
	}
	start := head.xfsLogOffset()
	if head.xfsInodesInUse() > inodesOfMkfs || start <= 0 || start > disk.Bytes-mib {
		return true, nil
	}
	log, err := readOne(disk, within(disk.Bytes, start+largestRecord+device.BlockBytes, start+mib))
	return !isZero(log), err
}

// hasXFSBackup shows that a missing first superblock was lost, since mkfs.xfs writes that one first.
func hasXFSBackup(disk *device.Handle) (bool, error) {
	const smallestBlock = kib / 2
	data, err := readAll(disk, telltales(disk.Bytes))
	for _, content := range data {
		for block := range slices.Chunk(content, smallestBlock) {
			if superblock(block).isXFS() {
				return true, nil
			}
		}
	}
	return false, err
}

// extUsed is true if a backup superblock is of a file system that somebody else has
// made, or that may have been written to.
func extUsed(disk *device.Handle, own uuid.UUID) (bool, error) {
	for _, group := range []int64{1, 3, 5} {
		// These are its places with blocks of 1, 2 and 4 KiB.
		for _, offset := range []int64{group*8*mib + extPrimaryOffset, group * 32 * mib, group * 128 * mib} {
			block, err := readKiB(disk, offset)
			if err != nil {
				return false, err
			}
			backup := extSuperblock(block)
			if !backup.valid() {
				continue
			}
			if backup.uuid() != own || !backup.hasJournal() {
				return true, nil
			}
			if used, err := journalUsed(disk, backup, offset); used || err != nil {
				return used, err
			}
		}
	}
	return false, nil
}

// journalUsed is true once a journal has held a transaction. mke2fs leaves it empty, expecting number 1.
func journalUsed(disk *device.Handle, backup extSuperblock, backupOffset int64) (bool, error) {
	const journalMagic = 0xc03b3998
	block, offset := backup.journalMap(), int64(0)
	// Each level of an extent tree leads to the next, and the last to the journal.
	for more, level := true, 0; more && level <= extMaxDepth && !isZero(block); level++ {
		var number int64
		var err error
		number, more = extFirstBlock(block)
		offset = number * backup.blockBytes()
		if block, err = readKiB(disk, offset); err != nil {
			return false, err
		}
	}
	if binary.BigEndian.Uint32(block) != journalMagic {
		// A power cut can lose a journal beyond the backup. One before it, as on ext3, went with the first superblock.
		return offset < backupOffset, nil
	}
	sequence, start := binary.BigEndian.Uint32(block[24:]), binary.BigEndian.Uint32(block[28:])
	return sequence != 1 || start != 0, nil
}

// readKiB gives zeros for a place that is not on the device.
func readKiB(disk *device.Handle, offset int64) ([]byte, error) {
	if offset < 0 || offset > disk.Bytes-kib {
		return make([]byte, kib), nil
	}
	part := within(disk.Bytes, offset, offset+kib)
	data, err := readOne(disk, part)
	if err != nil {
		return nil, err
	}
	return data[offset-part.offset:], nil
}
