package node

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/node/internal/device"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

func (s *service) NodePublishVolume(ctx context.Context, request *csi.NodePublishVolumeRequest) (*csi.NodePublishVolumeResponse, error) {
	use, err := s.parseUsage(request, "target_path", request.GetTargetPath(), request.GetReadonly())
	var staging string
	if err == nil {
		staging, err = parseStaging(request.GetStagingTargetPath(), use)
	}
	if err == nil {
		err = s.turns.take(ctx, use.place, func(table mounts.Table) error {
			return s.uncertainIfMounted(use.place, s.publish(ctx, use, staging, table))
		})
	}
	return reply(request.GetVolumeId(), &csi.NodePublishVolumeResponse{}, err)
}

func parseStaging(path string, use usage) (string, error) {
	if path == "" {
		return "", cloud.Errorf(cloud.Precondition, "the request has no staging_target_path; stage the volume first, and give that path")
	}
	staging, err := resolvePath("staging_target_path", path)
	if err == nil && staging == use.path {
		return "", cloud.Errorf(cloud.Invalid, "target_path is the staging path; give each pod a path of its own")
	}
	return staging, err
}

func (s *service) publish(ctx context.Context, use usage, staging string, table mounts.Table) error {
	staged, isStaged := table.At(staging)
	if _, ok := s.working(staged); !use.raw && (!isStaged || !ok || s.owners.foreign(staged, use.volume) || staged.ShutDown()) {
		return cloud.Errorf(cloud.Precondition, "it has no working mount at %s; it must be staged again, which happens when its pods on this node are deleted", staging)
	}
	existing, err := s.clearDeadMount(ctx, use.place, table)
	if err != nil {
		return err
	}
	disk, err := s.identify(ctx, use, table)
	if err != nil {
		return err
	}
	source, readOnly := disk.Path, use.flags.ReadOnly()
	if !use.raw {
		if err := checkSameDevice(staged, disk, false); err != nil {
			return cloud.Errorf(cloud.Precondition, "%w", err)
		}
		source, readOnly = staging, readOnly || staged.ReadOnly
	}
	if existing != nil {
		return s.checkPublished(*existing, disk, use, readOnly)
	}

	handle, err := disk.Lock(ctx)
	if err != nil {
		return err
	}
	defer handle.Close()
	if err := s.admit(disk, handle, use, staging); err != nil {
		return err
	}
	if err := s.owners.remember(use.place, disk.Number, readOnly); err != nil {
		return err
	}
	if err := makeMountPoint(use); err != nil {
		s.owners.forget(use.path)
		return err
	}
	return mounts.Bind(source, use.path, disk.Number, use.flags)
}

// admit decides whether one more pod may have the volume.
func (s *service) admit(disk identified, handle *device.Handle, use usage, staging string) error {
	asStaged := use
	asStaged.path = staging
	users, err := s.usersOf(disk, asStaged)
	if err != nil {
		return err
	}
	pods := users.Besides(staging)
	if use.onePod && len(pods) > 0 {
		return cloud.Errorf(cloud.Precondition, "it is ReadWriteOncePod and already published at %s; stop that pod first", pods[0].Path)
	}
	if !use.raw {
		return nil
	}
	// A read-only mount of a device node does not stop writes. The device's own flag
	// does, but for every pod at once.
	readOnly, err := handle.ReadOnly()
	switch {
	case err != nil || readOnly == use.flags.ReadOnly():
		return err
	case len(pods) > 0:
		return cloud.Errorf(cloud.Precondition, "a raw block volume is read-only for all pods on a node or for none, and at %s read-only is %t; stop that pod first",
			pods[0].Path, readOnly)
	default:
		return disk.SetReadOnly(use.flags.ReadOnly())
	}
}

// checkPublished compares a working mount with a repeated request.
func (s *service) checkPublished(existing mounts.Mount, disk identified, use usage, readOnly bool) error {
	if err := checkSameDevice(existing, disk, use.raw); err != nil {
		return err
	}
	users, err := s.usersOf(disk, use)
	if err != nil {
		return err
	}
	earlier, own := s.owners.recordOf(use.place)
	if existing.ReadOnly && !readOnly || own && earlier.ReadOnly != readOnly {
		return cloud.Errorf(cloud.AlreadyExists, "it is already published at %s with read-only %t; unpublish it before asking for something else", use.path, !readOnly)
	}
	// A mount that was made in two steps, or by another driver, may be less read-only than was asked.
	if readOnly && !existing.ReadOnly {
		err = mounts.MakeReadOnly(use.path)
	}
	if readOnly && use.raw && !own {
		err = errors.Join(err, s.protectAdopted(disk, users.Besides(use.path)))
	}
	if err != nil {
		return err
	}
	return s.owners.remember(use.place, disk.Number, readOnly)
}

// protectAdopted stops writes to a raw volume that another driver published read-only.
func (s *service) protectAdopted(disk identified, others mounts.Table) error {
	for _, other := range others {
		if !other.ReadOnly && s.owners.of(other) != "" {
			return cloud.Errorf(cloud.Precondition, "a raw block volume cannot be read-only while it is published for writing at %s; stop one of the pods", other.Path)
		}
	}
	return disk.SetReadOnly(true)
}

// makeMountPoint makes a directory, or for a device node an empty file.
func makeMountPoint(use usage) error {
	if !use.raw {
		if err := os.MkdirAll(use.path, 0o750); err != nil {
			return cloud.Errorf(cloud.Invalid, "a file system needs a directory to be mounted on: %w", err)
		}
		return nil
	}
	if info, err := os.Lstat(use.path); err == nil {
		if !isEmptyFile(info) {
			return cloud.Errorf(cloud.Invalid, "target_path %s exists and is not an empty file; give another path", use.path)
		}
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(use.path), 0o750); err != nil {
		return err
	}
	return os.WriteFile(use.path, nil, 0o600)
}

func isEmptyFile(info os.FileInfo) bool { return info.Mode().IsRegular() && info.Size() == 0 }

func (s *service) NodeUnpublishVolume(ctx context.Context, request *csi.NodeUnpublishVolumeRequest) (*csi.NodeUnpublishVolumeResponse, error) {
	at, err := s.parsePlace(request.GetVolumeId(), "target_path", request.GetTargetPath())
	if err == nil {
		err = s.turns.take(ctx, at, func(table mounts.Table) error { return s.unpublish(ctx, at, table) })
	}
	return reply(request.GetVolumeId(), &csi.NodeUnpublishVolumeResponse{}, err)
}

// unpublish removes only a path that held this volume, and only if it is empty.
func (s *service) unpublish(ctx context.Context, at place, table mounts.Table) error {
	if mount, mounted := table.At(at.path); mounted {
		if s.owners.foreign(mount, at.volume) {
			return nil // The volume is not published here.
		}
		if err := s.unmount(ctx, at, mount); err != nil {
			return err
		}
		if under, ok := s.working(mount); ok && mount.Raw && len(table.Of(mount.Device).Besides(at.path)) == 0 {
			if err := under.SetReadOnly(false); err != nil {
				s.logger.Warn("cannot clear the read-only flag; the next publish will", "volume", at.volume, "error", err)
			}
		}
	}
	// After a reboot, another driver's target has neither a mount nor a record.
	if _, own := s.owners.recordOf(at); !own && s.owners.namedByKubelet(at.path) != at.volume {
		return nil
	}
	if info, err := os.Lstat(at.path); err == nil && (info.IsDir() || isEmptyFile(info)) {
		if err := os.Remove(at.path); err != nil {
			s.logger.Warn("leaving the target path in place", "volume", at.volume, "error", err)
		}
	}
	s.owners.forget(at.path)
	return nil
}
