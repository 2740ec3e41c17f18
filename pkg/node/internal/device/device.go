// Package device finds, through sysfs, the block device that fills a slot. It
// reads no udev link, since a link can be missing, late or wrong.
package device

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
)

// sectorBytes is the unit of sizes in sysfs, whatever the disk's own sector size.
const sectorBytes = 512

// Number is the kernel's number for a block device. Zero is no device.
type Number uint64

func (n Number) String() string {
	return fmt.Sprintf("%d:%d", unix.Major(uint64(n)), unix.Minor(uint64(n)))
}

// Device is a disk or a partition as the kernel has it now. It is never stored.
type Device struct {
	Number Number
	// Path is the device node.
	Path string
	// dir is the device's directory in sysfs, and diskDir that of its whole disk.
	dir, diskDir string
}

func (d Device) String() string { return d.Path }

// at reads the device in a sysfs directory.
func (h *Host) at(dir string) (Device, bool) {
	var major, minor uint32
	if _, err := fmt.Sscanf(attribute(dir, "dev"), "%d:%d", &major, &minor); err != nil {
		return Device{}, false
	}
	found := Device{Number(unix.Mkdev(major, minor)), h.path("dev", filepath.Base(dir)), dir, dir}
	if attribute(dir, "partition") != "" {
		found.diskDir = filepath.Dir(dir)
	}
	return found, true
}

// ByNumber is false if the kernel has removed the device.
func (h *Host) ByNumber(number Number) (Device, bool) {
	dir, ok := follow(h.path("sys/dev/block", number.String()))
	if !ok {
		return Device{}, false
	}
	return h.at(dir)
}

// Family returns a device's whole disk and all its partitions.
func (h *Host) Family(member Device) []Device {
	dirs := []string{member.diskDir}
	entries, _ := os.ReadDir(member.diskDir) // A disk that has gone has no family.
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), filepath.Base(member.diskDir)) {
			dirs = append(dirs, filepath.Join(member.diskDir, entry.Name()))
		}
	}
	var family []Device
	for _, dir := range dirs {
		if found, ok := h.at(dir); ok {
			family = append(family, found)
		}
	}
	return family
}

// Partition returns a disk's partition, or for index 0 the disk.
func (h *Host) Partition(disk Device, index int) (Device, error) {
	if index == 0 {
		return disk, nil
	}
	for _, member := range h.Family(disk) {
		if attribute(member.dir, "partition") == strconv.Itoa(index) {
			return member, nil
		}
	}
	return Device{}, cloud.Errorf(cloud.Precondition, "%s has no partition %d; correct the partition attribute of the PersistentVolume", disk, index)
}

// Holders names the devices that are stacked on this one, as by multipathd or LVM.
func (d Device) Holders() []string {
	entries, _ := os.ReadDir(filepath.Join(d.dir, "holders")) // No directory, no holders.
	var names []string
	for _, entry := range entries {
		names = append(names, cmp.Or(attribute(filepath.Join(d.dir, "holders", entry.Name()), "dm/name"), entry.Name()))
	}
	return names
}

// DiskBytes is the size of the whole disk.
func (d Device) DiskBytes() int64 {
	sectors, _ := strconv.ParseInt(attribute(d.diskDir, "size"), 10, 64) // A disk that has gone has none.
	return sectors * sectorBytes
}

// Lost is true if the kernel has given the disk up. It does no I/O.
func (d Device) Lost() bool {
	state := attribute(d.diskDir, "device/state")
	return state == "offline" || state == "dead" || d.DiskBytes() == 0
}

// Rescan has the kernel read the disk's size and identity again. That disturbs no I/O.
func (d Device) Rescan() error {
	wasReadOnly := attribute(d.diskDir, "ro") == "1"
	var err error
	if strings.HasPrefix(filepath.Base(d.diskDir), "nvme") {
		err = rescanNVMe(filepath.Join(d.diskDir, "device"))
	} else {
		err = trigger(d.diskDir, "device/rescan", "1")
	}
	if err != nil || !wasReadOnly || attribute(d.diskDir, "ro") != "0" {
		return err
	}
	// Kernels before 5.12 forget the flag in a rescan.
	return d.SetReadOnly(true)
}

// rescanNVMe takes a controller, or with native multipath a subsystem of controllers.
func rescanNVMe(dir string) error {
	failures := []error{trigger(dir, "rescan_controller", "1")}
	entries, _ := os.ReadDir(dir) // A controller that has gone needs no rescan.
	for _, entry := range entries {
		if entry.Type() == os.ModeSymlink && strings.HasPrefix(entry.Name(), "nvme") {
			failures = append(failures, trigger(filepath.Join(dir, entry.Name()), "rescan_controller", "1"))
		}
	}
	return errors.Join(failures...)
}

// attribute is empty for a file that cannot be read, which in sysfs means that there is no value.
func attribute(dir, name string) string {
	content, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(content))
}

// trigger writes to a sysfs file, unless its device has gone.
func trigger(dir, name, text string) error {
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY, 0)
	if err == nil {
		_, err = file.WriteString(text)
		err = errors.Join(err, file.Close())
	}
	if err == nil || errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return fmt.Errorf("%w; the node plugin must be privileged, with /sys writable", err)
}

// follow resolves one of the relative links that make up sysfs.
func follow(link string) (string, bool) {
	target, err := os.Readlink(link)
	return filepath.Join(filepath.Dir(link), target), err == nil
}
