package guest

import (
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

type partition struct {
	index          int
	start, sectors int64
	deviceNumber   uint64
}

// readPartitions reads a GPT or the primary entries of an MBR, since the host's
// kernel may be built without those parsers.
func readPartitions(disk io.ReaderAt) []partition {
	const entriesAt, entryBytes, entries, protectiveType = 2 * sectorBytes, 128, 128, 0xee
	head := make([]byte, entriesAt+entries*entryBytes)
	if _, err := disk.ReadAt(head, 0); err != nil || head[510] != 0x55 || head[511] != 0xaa {
		return nil
	}
	var found []partition
	add := func(i int, start, sectors int64) {
		if start > 0 && sectors > 0 {
			found = append(found, partition{index: i + 1, start: start, sectors: sectors})
		}
	}
	if head[446+4] == protectiveType {
		for i := range entries {
			entry := head[entriesAt+i*entryBytes:]
			first, last := int64(binary.LittleEndian.Uint64(entry[32:])), int64(binary.LittleEndian.Uint64(entry[40:]))
			add(i, first, last-first+1)
		}
		return found
	}
	for i := range 4 {
		entry := head[446+16*i:]
		add(i, int64(binary.LittleEndian.Uint32(entry[8:])), int64(binary.LittleEndian.Uint32(entry[12:])))
	}
	return found
}

// addPartitions passes over those that do not fit the disk, as a kernel does.
func (l *loop) addPartitions(partitions []partition) error {
	for _, part := range partitions {
		described := unix.BlkpgPartition{Start: part.start * sectorBytes, Length: part.sectors * sectorBytes, Pno: int32(part.index)}
		argument := unix.BlkpgIoctlArg{Op: unix.BLKPG_ADD_PARTITION, Datalen: int32(unsafe.Sizeof(described)), Data: (*byte)(unsafe.Pointer(&described))}
		// EBUSY means that the kernel has read the table itself.
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, l.file.Fd(), unix.BLKPG, uintptr(unsafe.Pointer(&argument))); errno != 0 && errno != unix.EBUSY {
			continue
		}
		numbers, err := os.ReadFile(fmt.Sprintf("/sys/block/loop%d/loop%[1]dp%d/dev", l.number, part.index))
		if err != nil {
			continue
		}
		var major, minor uint32
		if _, err := fmt.Sscanf(string(numbers), "%d:%d", &major, &minor); err != nil {
			return err
		}
		part.deviceNumber = unix.Mkdev(major, minor)
		l.partitions = append(l.partitions, part)
	}
	return nil
}
