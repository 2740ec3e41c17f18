package node

import (
	"context"
	"slices"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/node/internal/device"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

// identified is a device that has passed every check of being a volume.
type identified struct {
	device.Device
	slot cloud.Slot
	// proven is true if the disk itself, or the cloud, names the volume.
	proven bool
}

// identify finds the volume's device afresh. When the request has no slot and the
// guest finds none, only a working mount that is known to be the volume's can stand in.
func (s *service) identify(ctx context.Context, use usage, table mounts.Table) (identified, error) {
	slot, err := s.guest.Locate(ctx, use.volume, use.publish)
	if err != nil {
		for _, mount := range s.owners.mountsOf(table, use.volume) {
			if found, ok := s.working(mount); ok && cloud.KindOf(err) != cloud.Invalid {
				return identified{Device: found}, nil
			}
		}
		return identified{}, err
	}
	disk, err := s.host.Find(ctx, slot)
	if err != nil {
		return identified{}, err
	}
	proven, err := s.guest.Verify(ctx, use.volume, slot)
	if err != nil {
		return identified{}, err
	}
	found, err := s.host.Partition(disk, use.partition)
	return identified{found, slot, proven}, err
}

// working returns the device under a mount, unless the kernel has given it up.
func (s *service) working(mount mounts.Mount) (device.Device, bool) {
	found, ok := s.host.ByNumber(mount.Device)
	return found, ok && !mount.Orphaned && !found.Lost()
}

// usersOf returns the mounts of a device, once it is clear that they and those of the
// rest of its disk belong to this volume. The caller holds the device's lock if it
// means to add one.
func (s *service) usersOf(disk identified, use usage) (mounts.Table, error) {
	table, err := mounts.Read()
	if err != nil {
		return nil, err
	}
	var all mounts.Table
	for _, member := range s.host.Family(disk.Device) {
		all = append(all, table.Of(member.Number)...)
	}
	vouched := disk.proven
	for _, mount := range all {
		owner := s.owners.of(mount)
		if owner != "" && owner != use.volume {
			return nil, cloud.Errorf(cloud.Precondition, "%s, found at %s, is in use as volume %s at %s; check the VM's disks, and delete the pod so that the volume is attached again",
				disk, disk.slot, owner, mount.Path)
		}
		// A mount at the very path that is asked for was made for this volume, by an earlier driver.
		vouched = vouched || owner == use.volume || mount.Path == use.path
	}
	if len(all) > 0 && !vouched {
		return nil, cloud.Errorf(cloud.Precondition, "%s, found at %s, is mounted at %s, and nothing shows that it is this volume; unmount it there if it is",
			disk, disk.slot, all[0].Path)
	}
	if i := slices.IndexFunc(all, func(mount mounts.Mount) bool { return mount.Raw != use.raw }); i >= 0 {
		return nil, cloud.Errorf(cloud.Precondition, "%s cannot be both a raw block device and a file system, and is in use the other way at %s; stop that pod first",
			disk, all[i].Path)
	}
	return all.Of(disk.Number), nil
}

// clearDeadMount unmounts what a lost device or a stopped file system has left at a
// path, and returns the mount that remains there, if any.
func (s *service) clearDeadMount(ctx context.Context, at place, table mounts.Table) (*mounts.Mount, error) {
	mount, mounted := table.At(at.path)
	if !mounted {
		return nil, nil
	}
	if s.owners.foreign(mount, at.volume) {
		return nil, cloud.Errorf(cloud.AlreadyExists, "something other than this volume is mounted at %s; unmount it, or use another path", at.path)
	}
	// A device can look alive until it is asked.
	if under, ok := s.host.ByNumber(mount.Device); ok {
		if err := under.Rescan(); err != nil {
			return nil, err
		}
	}
	if _, ok := s.working(mount); ok && !mount.ShutDown() {
		return &mount, nil
	}
	s.logger.Warn("replacing a dead mount", "volume", at.volume, "path", at.path)
	return nil, mounts.Unmount(ctx, at.path)
}

// checkSameDevice refuses a working mount that is not of the volume's device.
func checkSameDevice(mount mounts.Mount, disk identified, raw bool) error {
	if mount.Device == disk.Number && mount.Raw == raw {
		return nil
	}
	return cloud.Errorf(cloud.AlreadyExists, "%s is a mount of device %s, which is not %s (%s) in the volume mode asked for; delete the pod, and if the mount outlasts it, unmount it on the node",
		mount.Path, mount.Device, disk, disk.slot)
}
