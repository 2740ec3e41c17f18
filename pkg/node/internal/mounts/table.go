// Package mounts reads the mount table and changes it by system calls. It starts
// no program, so no mount can land after the plugin has been killed.
package mounts

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/node/internal/device"
)

// Mount is one line of the mount table.
type Mount struct {
	Path string
	// Device is zero for a mount that is not of a block device.
	Device device.Number
	// Raw is true for a bind mount of a device node.
	Raw bool
	// Orphaned is true if that node has been deleted. Its number may be another disk's by now.
	Orphaned bool
	FSType   string
	// ReadOnly is this mount's flag. FSReadOnly is the file system's, which errors can set.
	ReadOnly, FSReadOnly bool
}

// Table is the mounts of this namespace, oldest first.
type Table []Mount

var nodeName = regexp.MustCompile(`/(sd[a-z]+\d*|nvme\d+n\d+(p\d+)?)(//deleted)?$`)

// Read touches no mounted file system, so one that hangs holds up nothing.
func Read() (Table, error) {
	lines, err := mountinfo.GetMounts(nil)
	if err != nil {
		return nil, fmt.Errorf("cannot read the mount table: %w", err)
	}
	table := make(Table, len(lines))
	for i, line := range lines {
		mount := Mount{Path: line.Mountpoint, FSType: line.FSType, ReadOnly: isReadOnly(line.Options), FSReadOnly: isReadOnly(line.VFSOptions)}
		if line.Major != 0 {
			mount.Device = device.Number(unix.Mkdev(uint32(line.Major), uint32(line.Minor)))
		}
		if nodeName.MatchString(line.Root) {
			if number, raw, err := deviceAt(mount.Path); err == nil && raw {
				mount.Device, mount.Raw, mount.Orphaned = number, true, strings.HasSuffix(line.Root, "//deleted")
			} else if errors.Is(err, unix.ENOENT) {
				mount.Device = 0 // It was unmounted just now.
			}
		}
		table[i] = mount
	}
	return table, nil
}

// ReadFor reads again before it takes a path to be unmounted. Kernels before 5.8
// can leave a line out when another mount goes during the read.
func ReadFor(path string) (Table, error) { return readFor(path, Read) }

func readFor(path string, read func() (Table, error)) (Table, error) {
	table, err := read()
	if _, mounted := table.At(path); mounted || err != nil {
		return table, err
	}
	return read()
}

// isReadOnly knows that a recent ext4 stays "rw" after an error, and adds "emergency_ro".
func isReadOnly(options string) bool {
	return options == "ro" || strings.HasPrefix(options, "ro,") || strings.Contains(options, ",emergency_ro")
}

// deviceAt returns the device that a path is a node of (raw), or else lies on.
func deviceAt(path string) (number device.Number, raw bool, err error) {
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat); err != nil {
		return 0, false, err
	}
	if stat.Mode&unix.S_IFMT == unix.S_IFBLK {
		return device.Number(unix.Mkdev(stat.Rdev_major, stat.Rdev_minor)), true, nil
	}
	return device.Number(unix.Mkdev(stat.Dev_major, stat.Dev_minor)), false, nil
}

// At returns the topmost mount at a path.
func (t Table) At(path string) (Mount, bool) {
	for _, mount := range slices.Backward(t) {
		if mount.Path == path {
			return mount, true
		}
	}
	return Mount{}, false
}

// Where returns the mounts that pass a test.
func (t Table) Where(wanted func(Mount) bool) Table {
	var found Table
	for _, mount := range t {
		if wanted(mount) {
			found = append(found, mount)
		}
	}
	return found
}

// Of returns the mounts of a device.
func (t Table) Of(number device.Number) Table {
	return t.Where(func(mount Mount) bool { return mount.Device == number })
}

// Besides leaves out the mounts at a path, and their echoes under another prefix,
// which exist where kubelet's directory is itself a bind mount.
func (t Table) Besides(path string) Table {
	tail := "/" + filepath.Join(filepath.Base(filepath.Dir(path)), filepath.Base(path))
	return t.Where(func(mount Mount) bool { return !strings.HasSuffix(mount.Path, tail) })
}

// ShutDown is true if the file system has stopped after an error.
func (m Mount) ShutDown() bool {
	if m.Raw {
		return false
	}
	// ext4 still answers stat from memory, but not a request for an attribute.
	_, _, statErr := deviceAt(m.Path)
	_, attributeErr := unix.Lgetxattr(m.Path, "user.berth", nil)
	return errors.Is(statErr, unix.EIO) || errors.Is(attributeErr, unix.EIO)
}
