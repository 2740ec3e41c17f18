package filesystem

import (
	"errors"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/node/internal/device"
)

// ErrNeedsUnmount means that this process may not grow a mounted ext file system.
var ErrNeedsUnmount = errors.New("the node plugin lacks CAP_SYS_RESOURCE, so the file system cannot grow while it is mounted; restart the pod, or make the plugin privileged")

// check lets e2fsck make the repairs that are safe without a person. XFS has no
// such step: its log is replayed when it is mounted.
func check(disk *device.Handle, flags ...string) error {
	const firstFailureCode = 4
	result := run(disk, outlivePlugin, "e2fsck", slices.Concat([]string{"-p"}, flags, []string{devicePath})...)
	if result.code < 0 || result.code >= firstFailureCode {
		return result.failure("nothing was forced. Take a snapshot, then run `e2fsck " + disk.Path + "` on the node")
	}
	return nil
}

// canGrowMounted is true in a privileged container. Growth while mounted is
// preferred, since it is journalled and so survives a crash.
var canGrowMounted = sync.OnceValue(func() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	return err == nil && sets[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0
})

// roomToGrow compares sizes itself, to spare most stages a program.
func roomToGrow(disk *device.Handle) (superblock, bool, error) {
	head, err := readSuperblock(disk)
	if err != nil {
		return nil, false, err
	}
	used := head.fileSystemBytes()
	return head, used > 0 && disk.Bytes-used >= mib, nil
}

func growUnmounted(disk *device.Handle) error {
	if canGrowMounted() {
		return nil
	}
	if _, room, err := roomToGrow(disk); !room {
		return err
	}
	if err := check(disk, "-f"); err != nil {
		return err
	}
	return grow(disk, "resize2fs", devicePath)
}

// Grow makes a file system fill its device. It must be mounted for writing at mountPath.
func Grow(disk *device.Handle, mountPath string) error {
	head, room, err := roomToGrow(disk)
	switch {
	case !room:
		return err
	case head.isXFS():
		return grow(disk, "xfs_growfs", "-d", mountPath)
	case canGrowMounted():
		return grow(disk, "resize2fs", devicePath)
	default:
		return ErrNeedsUnmount
	}
}

func grow(disk *device.Handle, name string, args ...string) error {
	if result := run(disk, outlivePlugin, name, args...); result.code != 0 {
		return result.failure("read the node's kernel log (dmesg) for the cause")
	}
	return nil
}
