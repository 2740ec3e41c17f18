package device

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/keylock"
	"github.com/berth-csi/berth/pkg/internal/poll"
)

// scanInterval spaces the scans for a missing disk. Hot-plug usually finds it first.
const scanInterval = time.Second

// Host is a kernel's view of its disks.
type Host struct {
	// Root holds sys/ and dev/.
	Root string
	// Wait is how long a disk may take to show, or to show its new size.
	Wait time.Duration
	// Mounted reads the mount table, and returns a test of whether a device is
	// mounted there, or its node bound into a pod.
	Mounted func() func(Number) bool

	removing keylock.Set[string]
}

func (h *Host) path(parts ...string) string {
	return filepath.Join(h.Root, filepath.Join(parts...))
}

// Find waits for the one working disk in a slot. It rescans what it finds there,
// so that a leftover shows as such, and replaces a dead device that nothing uses.
func (h *Host) Find(ctx context.Context, slot cloud.Slot) (Device, error) {
	s := search{host: h, slot: slot}
	var found Device
	var err error
	poll.Until(ctx, h.Wait, func() bool {
		found, err = s.try(ctx)
		return err == nil || cloud.KindOf(err) != cloud.Unavailable
	})
	return found, err
}

// search is the state of one Find. An error of kind Unavailable makes it try again.
type search struct {
	host     *Host
	slot     cloud.Slot
	scanned  time.Time
	replaced bool
}

func (s *search) try(ctx context.Context) (Device, error) {
	for _, disk := range s.host.Matching(s.slot) {
		if err := disk.Rescan(); err != nil {
			return Device{}, err
		}
	}
	var live, dead []Device
	for _, disk := range s.host.Matching(s.slot) {
		switch err := disk.respond(); {
		case err == nil:
			live = append(live, disk)
		case !errors.Is(err, errDead):
			return Device{}, cloud.Errorf(cloud.Unavailable, "the device for %s is not ready: %w", s.slot, err)
		case s.replaced && !disk.Lost():
			return Device{}, cloud.Errorf(cloud.Precondition, "%w, even after it was replaced; nothing was written. Check the disk in the cloud, and the kernel log", err)
		default:
			dead = append(dead, disk)
		}
	}
	switch {
	case len(live) == 0:
		return Device{}, s.recover(ctx, dead)
	case len(live) > 1:
		return Device{}, cloud.Errorf(cloud.Precondition, "the devices %v all claim %s, so none is used; detach the disk that is a copy", live, s.slot)
	case live[0].DiskBytes() < s.slot.Bytes:
		return Device{}, cloud.Errorf(cloud.Unavailable, "%s at %s has %d bytes but the disk has %d, so it may be another disk; check the VM's disks",
			live[0], s.slot, live[0].DiskBytes(), s.slot.Bytes)
	}
	return live[0], nil
}

// recover clears the way for a missing disk, and returns why it is not there yet.
func (s *search) recover(ctx context.Context, dead []Device) error {
	if time.Since(s.scanned) >= scanInterval {
		for _, disk := range dead {
			removed, err := s.host.removeIfDead(ctx, disk)
			if err != nil {
				return err
			}
			s.replaced = s.replaced || removed
		}
		if err := s.host.scan(ctx, s.slot); err != nil {
			return err
		}
		s.scanned = time.Now()
	}
	switch {
	case len(dead) > 0 && s.host.inUse(dead[0], s.host.Mounted()):
		return cloud.Errorf(cloud.Unavailable, "the dead device %s holds %s and is still in use; stop the pods that use it", dead[0], s.slot)
	case s.slot.Serial != nil:
		return cloud.Errorf(cloud.Unavailable, "no device has %s; check that the disk is attached to this VM, and that disk.EnableUUID is TRUE", s.slot)
	default:
		return cloud.Errorf(cloud.Unavailable, "no working device is at %s; check that the disk is attached to this VM", s.slot)
	}
}

func (h *Host) scan(ctx context.Context, slot cloud.Slot) error {
	if slot.Address != nil {
		return h.scanAddress(slot.Address)
	}
	if slot.Serial == nil {
		return errors.New("the slot has neither an address nor a serial")
	}
	// The disk's place is not known, so any leftover may be in its way.
	var failures []error
	mounted := h.Mounted()
	for _, disk := range h.disks(func(dir string) bool { return attribute(dir, "device/vendor") == slot.Serial.Vendor }) {
		if h.inUse(disk, mounted) {
			continue
		}
		if failures = append(failures, disk.Rescan()); disk.Lost() {
			_, err := h.removeIfDead(ctx, disk)
			failures = append(failures, err)
		}
	}
	for _, host := range h.linked("sys/class/scsi_host") {
		if slices.Contains(slot.Serial.HostDrivers, attribute(host, "proc_name")) {
			failures = append(failures, trigger(host, "scan", "- - -"))
		}
	}
	return errors.Join(failures...)
}

// scanAddress names the LUN, since a scan of all can stop at an empty LUN 0.
func (h *Host) scanAddress(address *cloud.SlotAddress) error {
	var failures []error
	for _, host := range h.linked("sys/class/scsi_host") {
		if h.onDataController(host, address) {
			failures = append(failures, trigger(host, "scan", fmt.Sprintf("- - %d", address.LUN)))
		}
	}
	for _, controller := range h.linked("sys/class/nvme") {
		if attribute(controller, "model") == address.NVMeModel {
			failures = append(failures, rescanNVMe(controller))
		}
	}
	return errors.Join(failures...)
}

// removeIfDead looks again under a lock, since another search may already have
// put a working device at the same address. Only a rescan removes an NVMe namespace.
func (h *Host) removeIfDead(ctx context.Context, disk Device) (bool, error) {
	unlock, err := h.removing.Lock(ctx, filepath.Dir(disk.diskDir))
	if err != nil {
		return false, err
	}
	defer unlock()
	if now, ok := h.at(disk.dir); !ok || now != disk || h.inUse(disk, h.Mounted()) || !errors.Is(disk.respond(), errDead) {
		return false, nil
	}
	return true, trigger(disk.diskDir, "device/delete", "1")
}

// inUse is true if any part of the disk is mounted, bound into a pod, or under another device.
func (h *Host) inUse(disk Device, mounted func(Number) bool) bool {
	return slices.ContainsFunc(h.Family(disk), func(member Device) bool {
		return len(member.Holders()) > 0 || mounted(member.Number)
	})
}

// AwaitSize rescans a device until its disk has at least that size.
func (h *Host) AwaitSize(ctx context.Context, grown Device, bytes int64) error {
	var err error
	if !poll.Until(ctx, h.Wait, func() bool {
		err = grown.Rescan()
		return err != nil || grown.DiskBytes() >= bytes
	}) {
		return cloud.Errorf(cloud.Unavailable, "%s still has %d bytes, not %d; the guest can take minutes to see a disk grow, so let Kubernetes retry",
			grown, grown.DiskBytes(), bytes)
	}
	return err
}

var errDead = errors.New("does not answer")

// respond reads the start of a disk. Its error is errDead if the disk is at fault.
func (d Device) respond() error {
	if d.Lost() {
		return fmt.Errorf("%s %w", d, errDead)
	}
	handle, err := d.Open()
	if err != nil {
		return err
	}
	defer handle.Close()
	// EBADE is a reservation conflict: another node has fenced a shared disk, which works.
	if _, err := handle.Read(0, BlockBytes); err != nil && !errors.Is(err, unix.EBADE) {
		return fmt.Errorf("%s %w (%w)", d, errDead, err)
	}
	return nil
}
