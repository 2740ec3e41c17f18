package guest

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	sectorBytes = 512
	loopMajor   = 7
	// Loop devices are machine-wide, and a device node or its bind mount is only a
	// number. Each attach therefore makes a device with a random high number, so
	// that a stale node reaches nothing.
	firstLoop, loopNumbers = 1 << 16, 1<<20 - 1<<16
	// underOneSector is a size limit at which a loop device has no sectors. A huge
	// offset would do that too, but a write that is under way would land at it.
	underOneSector = 1
)

// loop is a loop device that unbinds itself when its last user, this process
// included, closes it.
type loop struct {
	number       int
	deviceNumber uint64
	file         *os.File
	sectors      int64
	partitions   []partition
}

var sweepOnce sync.Once

// newLoop opens its device through a node in scratchDir, and so needs no devtmpfs.
func newLoop(path, scratchDir string, bad byteRange) (*loop, error) {
	sweepOnce.Do(SweepLoops)
	backing, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer backing.Close()
	partitions := readPartitions(backing)
	config := unix.LoopConfig{Fd: uint32(backing.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	if bad != (byteRange{}) {
		fd, err := openWithBadRange(path, bad)
		if err != nil {
			return nil, err
		}
		defer unix.Close(fd)
		config.Fd = uint32(fd)
	}
	if len(partitions) > 0 {
		config.Info.Flags |= unix.LO_FLAGS_PARTSCAN
	}
	copy(config.Info.File_name[:unix.LO_NAME_SIZE-1], path)

	// Another process can take or sweep a new device before it is bound.
	for range 20 {
		l := &loop{number: firstLoop + rand.IntN(loopNumbers)}
		if err = l.bind(&config, scratchDir); err != nil {
			continue
		}
		if err := errors.Join(l.measure(), l.addPartitions(partitions)); err != nil {
			l.free()
			return nil, err
		}
		return l, nil
	}
	return nil, err
}

func (l *loop) bind(config *unix.LoopConfig, scratchDir string) (err error) {
	if err := controlLoop(unix.LOOP_CTL_ADD, l.number); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			l.free()
		}
	}()
	l.deviceNumber = unix.Mkdev(loopMajor, uint32(l.number))
	node := filepath.Join(scratchDir, fmt.Sprint(".loop", l.number))
	if err := unix.Mknod(node, unix.S_IFBLK|0o600, int(l.deviceNumber)); err != nil {
		return err
	}
	defer os.Remove(node)
	if l.file, err = os.OpenFile(node, os.O_RDWR, 0); err != nil {
		return err
	}
	return unix.IoctlLoopConfigure(int(l.file.Fd()), config)
}

func (l *loop) measure() error {
	bytes, err := l.file.Seek(0, io.SeekEnd)
	l.sectors = bytes / sectorBytes
	return err
}

func (l *loop) grow() error {
	if err := unix.IoctlSetInt(int(l.file.Fd()), unix.LOOP_SET_CAPACITY, 0); err != nil {
		return err
	}
	return l.measure()
}

// cutOff parts the device from its file, so that a mount which outlives a detach
// cannot write to a disk that another VM has by then.
func (l *loop) cutOff() error {
	info, err := unix.IoctlLoopGetStatus64(int(l.file.Fd()))
	if err != nil {
		return err
	}
	info.Sizelimit, l.sectors = underOneSector, 0
	return unix.IoctlLoopSetStatus64(int(l.file.Fd()), info)
}

func (l *loop) free() {
	_ = l.file.Close()
	if controlLoop(unix.LOOP_CTL_REMOVE, l.number) != nil {
		SweepLoops() // This one is still in use; take the chance to remove earlier such ones.
	}
}

// SweepLoops removes the unbound devices that a killed guest, or a late unmount,
// has left. The kernel refuses to remove one that is bound or open.
func SweepLoops() {
	entries, _ := os.ReadDir("/sys/block") // Without sysfs they stay, and hold nothing.
	for _, entry := range entries {
		var number int
		if _, err := fmt.Sscanf(entry.Name(), "loop%d", &number); err == nil && number >= firstLoop {
			_ = controlLoop(unix.LOOP_CTL_REMOVE, number)
		}
	}
}

func controlLoop(request uint, number int) error {
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer control.Close()
	return unix.IoctlSetInt(int(control.Fd()), request, number)
}
