package node

import (
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/node/internal/device"
	"github.com/berth-csi/berth/pkg/node/internal/filesystem"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

func (s *service) NodeStageVolume(ctx context.Context, request *csi.NodeStageVolumeRequest) (*csi.NodeStageVolumeResponse, error) {
	use, err := s.parseUsage(request, "staging_target_path", request.GetStagingTargetPath(), false)
	if err == nil {
		err = s.turns.take(ctx, use.place, func(table mounts.Table) error {
			return s.uncertainIfMounted(use.place, s.stage(ctx, use, table))
		})
	}
	return reply(request.GetVolumeId(), &csi.NodeStageVolumeResponse{}, err)
}

func (s *service) stage(ctx context.Context, use usage, table mounts.Table) error {
	existing, err := s.clearDeadMount(ctx, use.place, table)
	if err != nil {
		return err
	}
	disk, err := s.identify(ctx, use, table)
	if err != nil {
		return err
	}
	if existing != nil {
		if err := s.checkStaged(*existing, disk, use); err != nil {
			return err
		}
	}
	if use.raw {
		return s.stageRaw(disk, use)
	}

	handle, err := disk.Lock(ctx)
	if err != nil {
		return err
	}
	defer handle.Close()
	users, err := s.usersOf(disk, use)
	if err != nil {
		return err
	}
	if existing == nil {
		err = s.mountFileSystem(ctx, disk, handle, users, use)
	} else {
		err = s.owners.remember(use.place, disk.Number, existing.ReadOnly)
	}
	if err != nil || use.flags.ReadOnly() || use.flags.Direct || existing != nil && existing.FSReadOnly {
		return err
	}
	// A disk can be larger than the snapshot it was made from. What cannot grow while
	// mounted has been grown before the mount.
	if err := filesystem.Grow(handle, use.path); err != nil && !errors.Is(err, filesystem.ErrNeedsUnmount) {
		return fmt.Errorf("it has not grown to its disk's size: %w", err)
	}
	return nil
}

// uncertainIfMounted changes the kind of a failure that leaves the volume mounted.
// After a final error kubelet takes the path for unmounted: it never asks for the
// unmount, and lets the disk be detached. The kinds that CSI prescribes for a bad
// or conflicting request stay.
func (s *service) uncertainIfMounted(at place, err error) error {
	if kind := cloud.KindOf(err); err == nil || kind != cloud.Precondition && kind != cloud.Internal {
		return err
	}
	if table, unread := mounts.ReadFor(at.path); unread == nil {
		if mount, mounted := table.At(at.path); !mounted || s.owners.of(mount) != at.volume {
			return err
		}
	}
	return cloud.Errorf(cloud.Uncertain, "it stays mounted, but %w", err)
}

// stageRaw leaves nothing at the staging path, where another driver expects nothing.
// Each publish identifies the device again.
func (s *service) stageRaw(disk identified, use usage) error {
	users, err := s.usersOf(disk, use)
	if err != nil || len(users) > 0 {
		return err
	}
	handle, err := disk.Open()
	if err != nil {
		return err
	}
	defer handle.Close()
	return handle.DropCache()
}

// checkStaged compares a working mount with a repeated request.
func (s *service) checkStaged(existing mounts.Mount, disk identified, use usage) error {
	if err := checkSameDevice(existing, disk, use.raw); err != nil {
		return err
	}
	// Another driver may have staged for writing what is only ever published read-only.
	_, own := s.owners.recordOf(use.place)
	if !filesystem.Satisfies(existing.FSType, use.fsType) || existing.ReadOnly != use.flags.ReadOnly() && (own || existing.ReadOnly) {
		return cloud.Errorf(cloud.AlreadyExists, "it is already staged at %s as %s with read-only %t; unstage it before asking for something else",
			use.path, existing.FSType, existing.ReadOnly)
	}
	return nil
}

func (s *service) mountFileSystem(ctx context.Context, disk identified, handle *device.Handle, users mounts.Table, use usage) error {
	kind, err := s.prepare(ctx, disk, handle, users, use)
	if err != nil {
		return err
	}
	if err := s.owners.remember(use.place, disk.Number, use.flags.ReadOnly()); err != nil {
		return err
	}
	if err = makeMountPoint(use); err == nil {
		err = mounts.FileSystem(disk.Device, use.path, kind, use.flags)
	}
	if err != nil && !handle.Claimed() {
		s.owners.forget(use.path)
	}
	return err
}

// prepare returns the type to mount. It writes only to a device that nothing holds.
func (s *service) prepare(ctx context.Context, disk identified, handle *device.Handle, users mounts.Table, use usage) (mkfs.Type, error) {
	request := filesystem.Request{
		Volume: use.volume, Type: use.fsType, Options: use.mkfs,
		ReadOnly: use.flags.ReadOnly(), Direct: use.flags.Direct, Proven: disk.proven,
		Consent: filesystem.Consent{Attribute: use.consent, Dir: s.owners.dir},
		Logger:  s.logger.With("volume", use.volume),
	}
	if holders := disk.Holders(); len(holders) > 0 {
		return "", cloud.Errorf(cloud.Precondition, "%s is part of the device %s; if that is multipathd's, blacklist the VM's disks in multipath.conf and run `multipath -f` on it",
			disk, holders[0])
	}
	if len(users) > 0 || handle.Claimed() {
		// Pods, or an unstage that could not finish, still hold the volume's own file system.
		if earlier, own := s.owners.recordOf(use.place); len(users) == 0 && (!own || earlier.Device != disk.Number) {
			return "", cloud.Errorf(cloud.Precondition, "%s is held by %s; stop that first", disk, describeHolder(disk.Number))
		}
		request.ReadOnly = true
	}
	kind, err := filesystem.Prepare(handle, request)
	if !errors.Is(err, filesystem.ErrUnproven) {
		return kind, err
	}
	if err := s.guest.AwaitProof(ctx, use.volume, disk.slot); err != nil {
		return "", err
	}
	// The disk is examined again, since time has passed.
	request.Proven = true
	return filesystem.Prepare(handle, request)
}
