package mounts

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/internal/poll"
	"github.com/berth-csi/berth/pkg/node/internal/device"
)

const (
	// restrictions have the same values in mount, mount_setattr and statfs.
	restrictions = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	// busyWait outlasts a passing user of a mount, such as a call for its statistics.
	busyWait = 2 * time.Second
)

// FileSystem mounts a device.
func FileSystem(source device.Device, path string, kind mkfs.Type, flags Flags) error {
	data := flags.data
	if kind == mkfs.XFS {
		// A clone has the UUID of its source.
		data = append([]string{"nouuid"}, data...)
	}
	if err := unix.Mount(source.Path, path, string(kind), flags.bits, strings.Join(data, ",")); err != nil {
		return cloud.Errorf(cloud.Precondition, "cannot mount %s as %s at %s: %w; check mountOptions, and read the node's kernel log (dmesg) for the cause",
			source, kind, path, err)
	}
	return confirm(path, source.Number)
}

// Bind shows a mounted file system, or a device node, at a second path.
func Bind(source, path string, number device.Number, flags Flags) error {
	if err := bind(source, path, flags.bits&restrictions); err != nil {
		return fmt.Errorf("cannot bind %s at %s: %w; the node plugin must be privileged", source, path, err)
	}
	return confirm(path, number)
}

func bind(source, path string, bits uintptr) error {
	if bits == 0 {
		return unix.Mount(source, path, "", unix.MS_BIND, "")
	}
	// Flags that are set before a mount is attached reach the host with it. A later remount's do not.
	if tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC); err == nil {
		defer unix.Close(tree)
		if unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: uint64(bits)}) == nil {
			return unix.MoveMount(tree, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH)
		}
	}
	// Kernels before 5.12 have only the way in two steps.
	if err := unix.Mount(source, path, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	if err := restrict(path, bits); err != nil {
		return errors.Join(err, unix.Unmount(path, unix.UMOUNT_NOFOLLOW))
	}
	return nil
}

// MakeReadOnly changes one mount, and no other of the same file system.
func MakeReadOnly(path string) error { return restrict(path, unix.MS_RDONLY) }

func restrict(path string, bits uintptr) error {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return err
	}
	return unix.Mount("", path, "", unix.MS_BIND|unix.MS_REMOUNT|bits|uintptr(stat.Flags)&restrictions, "")
}

// confirm undoes a mount whose source was replaced between the checks and the call.
func confirm(path string, want device.Number) error {
	if got, _, err := deviceAt(path); err == nil && got == want && !(Mount{Path: path}).ShutDown() {
		return nil
	}
	return errors.Join(
		cloud.Errorf(cloud.Unavailable, "device %s was replaced, or its file system has shut down; stop the pods that still use it, and retry", want),
		unix.Unmount(path, unix.UMOUNT_NOFOLLOW))
}

// Unmount removes every mount at a path. It needs no answer from the file system.
func Unmount(ctx context.Context, path string) error {
	var err error
	for err == nil {
		poll.Until(ctx, busyWait, func() bool {
			err = unix.Unmount(path, unix.UMOUNT_NOFOLLOW)
			return !errors.Is(err, unix.EBUSY)
		})
	}
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil
	}
	return cloud.Errorf(cloud.Precondition, "cannot unmount %s: %w; find what uses it with `fuser -vm` on the node", path, err)
}
