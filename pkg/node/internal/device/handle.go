package device

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/poll"
)

// BlockBytes is a multiple of every sector size. Reads and writes are aligned to it.
const BlockBytes = 4096

// lockWait bounds the wait for a lock when the caller has no deadline.
const lockWait = 2 * time.Minute

// Handle is an open device. It stays with that device even if its name goes to another.
type Handle struct {
	Device
	// Bytes is the size when it was opened.
	Bytes int64
	file  *os.File
}

// Open checks that the device node is the device that sysfs describes.
func (d Device) Open() (*Handle, error) {
	file, err := os.OpenFile(d.Path, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return nil, err
	}
	handle := &Handle{Device: d, file: file}
	var stat unix.Stat_t
	err = unix.Fstat(handle.fd(), &stat)
	if err == nil && (stat.Mode&unix.S_IFMT != unix.S_IFBLK || Number(stat.Rdev) != d.Number) {
		err = fmt.Errorf("%s is not block device %s; check that the plugin has the node's own /dev", d, d.Number)
	}
	if err == nil {
		handle.Bytes, err = file.Seek(0, io.SeekEnd)
	}
	if err != nil {
		handle.Close()
		return nil, err
	}
	return handle, nil
}

// Lock opens a device and waits for its advisory lock. A program that is given
// File shares the lock, so a plugin that is killed and restarted cannot overtake it.
func (d Device) Lock(ctx context.Context) (*Handle, error) {
	handle, err := d.Open()
	if err != nil {
		return nil, cloud.Errorf(cloud.Unavailable, "cannot open the device: %w", err)
	}
	if !poll.Until(ctx, lockWait, func() bool { return unix.Flock(handle.fd(), unix.LOCK_EX|unix.LOCK_NB) == nil }) {
		handle.Close()
		return nil, cloud.Errorf(cloud.Busy, "%s is locked by another program, such as an earlier fsck; let it finish", d)
	}
	return handle, nil
}

func (h *Handle) fd() int { return int(h.file.Fd()) }

// File is for a child process.
func (h *Handle) File() *os.File { return h.file }

// Close unlocks first, since a child that is being started shares the file for a moment.
func (h *Handle) Close() {
	_ = unix.Flock(h.fd(), unix.LOCK_UN)
	_ = h.file.Close()
}

// Read goes to the disk, past every cache.
func (h *Handle) Read(offset, length int64) ([]byte, error) {
	buffer := aligned(int(length))
	if _, err := h.file.ReadAt(buffer, offset); err != nil {
		return nil, fmt.Errorf("at byte %d: %w", offset, err)
	}
	return buffer, nil
}

// Write returns once the data is on the disk.
func (h *Handle) Write(offset int64, data []byte) error {
	file, err := h.reopen(os.O_WRONLY | unix.O_DIRECT)
	if err == nil {
		buffer := aligned(len(data))
		copy(buffer, data)
		_, err = file.WriteAt(buffer, offset)
		err = errors.Join(err, file.Sync(), file.Close())
	}
	if err != nil {
		return fmt.Errorf("cannot write to %s: %w; check the kernel log", h, err)
	}
	return nil
}

func (h *Handle) reopen(flags int) (*os.File, error) {
	return os.OpenFile(fmt.Sprintf("/proc/self/fd/%d", h.fd()), flags, 0)
}

// Sync returns once all that was written to the device is on the disk.
func (h *Handle) Sync() error { return h.file.Sync() }

// DropCache makes the kernel forget blocks that it may have read from an earlier disk.
func (h *Handle) DropCache() error { return unix.IoctlSetInt(h.fd(), unix.BLKFLSBUF, 0) }

// Claimed is true while the kernel holds the device, as for a mount in any namespace.
func (h *Handle) Claimed() bool {
	// A child forked now would keep the test's own claim alive after it is closed.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	file, err := h.reopen(os.O_RDONLY | os.O_EXCL)
	if err == nil {
		_ = file.Close()
	}
	return errors.Is(err, unix.EBUSY)
}

// ReadOnly is true if the kernel refuses writes to the device.
func (h *Handle) ReadOnly() (bool, error) {
	flag, err := unix.IoctlGetUint32(h.fd(), unix.BLKROGET)
	return flag != 0, err
}

// SetReadOnly makes the kernel refuse, or allow, writes through every node of the device.
func (d Device) SetReadOnly(readOnly bool) error {
	handle, err := d.Open()
	if err != nil {
		return err
	}
	defer handle.Close()
	flag := 0
	if readOnly {
		flag = 1
	}
	return unix.IoctlSetPointerInt(handle.fd(), unix.BLKROSET, flag)
}

// aligned returns memory that is fit for direct I/O.
func aligned(length int) []byte {
	buffer := make([]byte, length+BlockBytes)
	skip := -uintptr(unsafe.Pointer(&buffer[0])) % BlockBytes
	return buffer[skip:][:length]
}
