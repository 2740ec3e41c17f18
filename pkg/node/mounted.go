package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/node/internal/device"
	"github.com/berth-csi/berth/pkg/node/internal/filesystem"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

// parseVolumePath gives NotFound for a relative path, at which no volume can be.
func (s *service) parseVolumePath(volume, path string) (place, error) {
	if volume != "" && path != "" && !filepath.IsAbs(path) {
		return place{}, notMounted(path)
	}
	return s.parsePlace(volume, "volume_path", path)
}

func notMounted(path string) error {
	return cloud.Errorf(cloud.NotFound, "it is not mounted at %.300q; give the path at which it was published", path)
}

// mountAt returns the volume's mount at a path, and its device.
func (s *service) mountAt(at place, table mounts.Table) (mounts.Mount, device.Device, error) {
	mount, mounted := table.At(at.path)
	if !mounted || s.owners.foreign(mount, at.volume) {
		return mount, device.Device{}, notMounted(at.path)
	}
	under, ok := s.working(mount)
	if !ok {
		return mount, under, cloud.Errorf(cloud.Precondition, "%s", deviceLost(mount))
	}
	return mount, under, nil
}

func deviceLost(mount mounts.Mount) string {
	return fmt.Sprintf("the disk under %s is detached or offline; delete the pod so that it is attached and mounted again", mount.Path)
}

func (s *service) NodeGetVolumeStats(_ context.Context, request *csi.NodeGetVolumeStatsRequest) (*csi.NodeGetVolumeStatsResponse, error) {
	figures, err := s.stats(request)
	return reply(request.GetVolumeId(), &csi.NodeGetVolumeStatsResponse{Usage: figures}, err)
}

func (s *service) stats(request *csi.NodeGetVolumeStatsRequest) ([]*csi.VolumeUsage, error) {
	at, err := s.parseVolumePath(request.GetVolumeId(), request.GetVolumePath())
	if err != nil {
		return nil, err
	}
	table, err := mounts.Read()
	if err != nil {
		return nil, err
	}
	mount, under, err := s.mountAt(at, table)
	if err != nil {
		return nil, err
	}
	if mount.Raw {
		return []*csi.VolumeUsage{{Unit: csi.VolumeUsage_BYTES, Total: under.DiskBytes()}}, nil
	}
	var stat unix.Statfs_t
	if err := unix.Statfs(at.path, &stat); err != nil {
		return nil, fmt.Errorf("cannot measure %s: %w; check the kernel log", at.path, err)
	}
	bytes := func(blocks uint64) int64 { return int64(blocks) * stat.Bsize }
	return []*csi.VolumeUsage{
		{Unit: csi.VolumeUsage_BYTES, Total: bytes(stat.Blocks), Used: bytes(stat.Blocks - stat.Bfree), Available: bytes(stat.Bavail)},
		{Unit: csi.VolumeUsage_INODES, Total: int64(stat.Files), Used: int64(stat.Files - stat.Ffree), Available: int64(stat.Ffree)},
	}, nil
}

func (s *service) NodeGetVolumeHealth(_ context.Context, request *csi.NodeGetVolumeHealthRequest) (*csi.NodeGetVolumeHealthResponse, error) {
	health := &csi.VolumeHealth{VolumeId: request.GetVolumeId()}
	known, err := s.mountsToExamine(request)
	for _, mount := range known {
		if trouble := s.troubleOf(mount); trouble != nil {
			health.HealthStatuses = []*csi.VolumeHealth_VolumeHealthEntry{trouble}
			break
		}
	}
	return reply(request.GetVolumeId(), &csi.NodeGetVolumeHealthResponse{VolumeHealth: health}, err)
}

// mountsToExamine returns the mount at the request's path, or without a path all of the volume's.
func (s *service) mountsToExamine(request *csi.NodeGetVolumeHealthRequest) (mounts.Table, error) {
	if request.GetVolumeId() == "" {
		return nil, missing("volume_id")
	}
	table, err := mounts.Read()
	if err != nil {
		return nil, err
	}
	volume := s.guest.Canonical(cloud.VolumeID(request.GetVolumeId()))
	if path := cmp.Or(request.GetVolumePublishPath(), request.GetStagingTargetPath()); path != "" {
		if path, err = resolvePath("the path", path); err != nil {
			return nil, err
		}
		if mount, mounted := table.At(path); mounted && !s.owners.foreign(mount, volume) {
			return mounts.Table{mount}, nil
		}
	}
	return s.owners.mountsOf(table, volume), nil
}

func (s *service) troubleOf(mount mounts.Mount) *csi.VolumeHealth_VolumeHealthEntry {
	entry := func(status csi.VolumeHealthErrorType, reason, message string) *csi.VolumeHealth_VolumeHealthEntry {
		return &csi.VolumeHealth_VolumeHealthEntry{Status: status, Reason: reason, Message: message}
	}
	const next = " after an error; read the node's kernel log, then delete the pod so that it is checked and mounted again"
	switch _, ok := s.working(mount); {
	case !ok:
		return entry(csi.VolumeHealthErrorType_INACCESSIBLE, "DeviceLost", deviceLost(mount))
	case mount.ShutDown():
		return entry(csi.VolumeHealthErrorType_INACCESSIBLE, "FileSystemShutDown", "the file system at "+mount.Path+" has shut down"+next)
	case !mount.Raw && mount.FSReadOnly && !mount.ReadOnly:
		return entry(csi.VolumeHealthErrorType_DEGRADED, "FileSystemReadOnly", "the file system at "+mount.Path+" has become read-only"+next)
	default:
		return nil
	}
}

func (s *service) NodeExpandVolume(ctx context.Context, request *csi.NodeExpandVolumeRequest) (*csi.NodeExpandVolumeResponse, error) {
	response := &csi.NodeExpandVolumeResponse{}
	at, err := s.parseVolumePath(request.GetVolumeId(), request.GetVolumePath())
	required, limit := request.GetCapacityRange().GetRequiredBytes(), request.GetCapacityRange().GetLimitBytes()
	if err == nil && (required < 0 || limit < 0 || limit > 0 && required > limit) {
		err = cloud.Errorf(cloud.OutOfRange, "no size is at least %d and at most %d bytes; correct the capacity range", required, limit)
	}
	if err == nil {
		err = s.turns.take(ctx, at, func(table mounts.Table) (err error) {
			response.CapacityBytes, err = s.expand(ctx, at, required, table)
			return err
		})
	}
	return reply(request.GetVolumeId(), response, err)
}

func (s *service) expand(ctx context.Context, at place, required int64, table mounts.Table) (int64, error) {
	// For a raw volume kubelet gives the path of the last pod to start, even once that pod has gone.
	if _, mounted := table.At(at.path); !mounted {
		if others := s.owners.mountsOf(table, at.volume); len(others) > 0 && others[0].Raw {
			at.path = others[0].Path
		}
	}
	mount, under, err := s.mountAt(at, table)
	if err != nil {
		return 0, err
	}
	if err := s.host.AwaitSize(ctx, under, required); err != nil || mount.Raw {
		return under.DiskBytes(), err
	}
	writable := table.Of(mount.Device).Where(func(other mounts.Mount) bool { return !other.ReadOnly && !other.FSReadOnly })
	if len(writable) == 0 {
		return 0, cloud.Errorf(cloud.Precondition, "its file system is mounted read-only, and will grow when it is next staged for writing")
	}
	handle, err := under.Lock(ctx)
	if err != nil {
		return 0, err
	}
	defer handle.Close()
	err = filesystem.Grow(handle, writable[0].Path)
	if errors.Is(err, filesystem.ErrNeedsUnmount) {
		err = cloud.Errorf(cloud.Precondition, "%w", err)
	}
	return under.DiskBytes(), err
}
