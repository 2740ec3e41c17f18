package guest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// byteRange is from its first byte up to, but not including, to.
type byteRange struct{ from, to int64 }

// FailReads makes reads of a range of a file give EIO, from when it is next plugged.
// Writes still succeed. It needs /dev/fuse, since a loop device alone never fails.
func (g *Guest) FailReads(file string, from, to int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.unreadable == nil {
		g.unreadable = map[string]byteRange{}
	}
	g.unreadable[file] = byteRange{from, to}
}

// The part of the FUSE protocol, version 7.31, that a file under a loop device needs.
const (
	fuseGetattr, fuseOpen, fuseRead, fuseWrite, fuseInit = 3, 14, 15, 16, 26
	fuseRequestHeader, fuseReplyHeader, fuseIOHeader     = 40, 16, 40
	fuseMaxWrite                                         = 128 << 10
	fuseDirectIO                                         = 1
)

// badDisk is a FUSE file system of one file.
type badDisk struct {
	file *os.File
	bad  byteRange
}

// openWithBadRange returns a descriptor of a file that passes all but the bad reads
// on to path. Its mount is in no namespace, and ends with the last user.
func openWithBadRange(path string, bad byteRange) (fd int, err error) {
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return 0, err
	}
	connection, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, errors.Join(err, file.Close())
	}
	mount, err := mountFUSE(connection)
	if err != nil {
		return 0, errors.Join(err, file.Close(), unix.Close(connection))
	}
	defer unix.Close(mount)
	go badDisk{file, bad}.serve(connection)
	return unix.Open(fmt.Sprint("/proc/self/fd/", mount), unix.O_RDWR|unix.O_CLOEXEC, 0)
}

func mountFUSE(connection int) (int, error) {
	config, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return 0, err
	}
	defer unix.Close(config)
	for key, value := range map[string]string{"fd": fmt.Sprint(connection), "rootmode": "100600", "user_id": "0", "group_id": "0"} {
		if err := unix.FsconfigSetString(config, key, value); err != nil {
			return 0, err
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return 0, err
	}
	return unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
}

func (d badDisk) serve(connection int) {
	defer d.file.Close()
	defer unix.Close(connection)
	request := make([]byte, 2*fuseMaxWrite)
	for {
		length, err := unix.Read(connection, request)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return
		}
		body, errno := d.answer(binary.NativeEndian.Uint32(request[4:]), request[fuseRequestHeader:length])
		header := words(uint32(fuseReplyHeader+len(body)), uint32(-int32(errno)))
		_, _ = unix.Write(connection, slices.Concat(header, request[8:16], body)) // Some requests take no reply.
	}
}

func (d badDisk) answer(operation uint32, body []byte) ([]byte, unix.Errno) {
	switch operation {
	case fuseInit:
		return words(7, 31, 0, 0, 0, fuseMaxWrite), 0
	case fuseOpen:
		return words(0, 0, fuseDirectIO, 0), 0
	case fuseGetattr:
		info, err := d.file.Stat()
		if err != nil {
			return nil, unix.EIO
		}
		attributes := make([]byte, 104)
		binary.NativeEndian.PutUint64(attributes[24:], uint64(info.Size()))
		copy(attributes[76:], words(unix.S_IFREG|0o600, 1))
		return attributes, 0
	case fuseRead, fuseWrite:
		offset, length := int64(binary.NativeEndian.Uint64(body[8:])), binary.NativeEndian.Uint32(body[16:])
		if operation == fuseWrite {
			if _, err := d.file.WriteAt(body[fuseIOHeader:], offset); err != nil {
				return nil, unix.EIO
			}
			return words(length, 0), 0
		}
		data := make([]byte, length)
		if _, err := d.file.ReadAt(data, offset); err != nil || offset < d.bad.to && offset+int64(length) > d.bad.from {
			return nil, unix.EIO
		}
		return data, 0
	default:
		return nil, unix.ENOSYS
	}
}

func words(values ...uint32) []byte {
	var encoded []byte
	for _, value := range values {
		encoded = binary.NativeEndian.AppendUint32(encoded, value)
	}
	return encoded
}
