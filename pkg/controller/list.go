package controller

import (
	"context"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/pkg/cloud"
)

// listingKept is how long later pages are cut from the listing made for the first.
const listingKept = time.Minute

type listingCache struct {
	mu   sync.Mutex
	last dated[[]cloud.Volume]
}

func (s *service) ListVolumes(ctx context.Context, request *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	wanted, err := parsePage(request.GetStartingToken(), request.GetMaxEntries())
	if err != nil {
		return nil, check(err)
	}
	all, err := s.volumesFor(ctx, wanted)
	if err != nil {
		return nil, failure("list volumes", err)
	}
	volumes, next := page(wanted, all, func(volume cloud.Volume) string { return string(volume.ID) })
	response := &csi.ListVolumesResponse{NextToken: next}
	published := s.publishedNodes(ctx, volumes...)
	for i, volume := range volumes {
		response.Entries = append(response.Entries, &csi.ListVolumesResponse_Entry{
			Volume: describeVolume(volume),
			Status: &csi.ListVolumesResponse_VolumeStatus{PublishedNodeIds: published[i]},
		})
	}
	return response, nil
}

func (s *service) ControllerGetVolume(ctx context.Context, request *csi.ControllerGetVolumeRequest) (*csi.ControllerGetVolumeResponse, error) {
	volume, err := s.getVolume(ctx, request.GetVolumeId())
	if err != nil {
		return nil, err
	}
	return &csi.ControllerGetVolumeResponse{
		Volume: describeVolume(volume),
		Status: &csi.ControllerGetVolumeResponse_VolumeStatus{PublishedNodeIds: s.publishedNodes(ctx, volume)[0]},
	}, nil
}

// getVolume reads a volume for a caller, and keeps the caller's spelling of its ID.
func (s *service) getVolume(ctx context.Context, id string) (cloud.Volume, error) {
	if err := check(required("volume_id", id)); err != nil {
		return cloud.Volume{}, err
	}
	volume, err := s.backend.GetVolume(ctx, cloud.VolumeID(id))
	if err != nil {
		return cloud.Volume{}, failure("read volume "+id, err)
	}
	volume.ID = cloud.VolumeID(id)
	return volume, nil
}

func (s *service) volumesFor(ctx context.Context, wanted pageRequest) ([]cloud.Volume, error) {
	s.listing.mu.Lock()
	last := s.listing.last
	s.listing.mu.Unlock()
	if wanted.after != "" && time.Since(last.read) < listingKept {
		return last.value, nil
	}
	volumes, err := s.listVolumes(ctx)
	if err == nil {
		s.listing.mu.Lock()
		s.listing.last = dated[[]cloud.Volume]{volumes, time.Now()}
		s.listing.mu.Unlock()
	}
	return volumes, err
}

// listVolumes returns each disk under every spelling that Kubernetes has for it,
// since the attacher compares IDs as text.
func (s *service) listVolumes(ctx context.Context) ([]cloud.Volume, error) {
	known := s.cluster.Volumes()
	disks, err := s.backend.ListVolumes(ctx, known)
	if err != nil {
		return nil, err
	}
	spellings := map[cloud.DiskID][]cloud.VolumeID{}
	for _, id := range known {
		disk, err := s.backend.ResolveDisk(ctx, id)
		if ignoreNotFound(err) != nil {
			s.logger.Warn("cannot resolve a volume for the listing", "volume", id, "error", err)
		}
		spellings[disk] = append(spellings[disk], id)
	}
	volumes := make([]cloud.Volume, 0, len(disks))
	for _, volume := range disks {
		if len(spellings[volume.Disk]) == 0 {
			volumes = append(volumes, volume)
		}
		for _, volume.ID = range spellings[volume.Disk] {
			volumes = append(volumes, volume)
		}
	}
	return volumes, nil
}

// publishedNodes returns the node IDs of each volume's holders.
func (s *service) publishedNodes(ctx context.Context, volumes ...cloud.Volume) [][]string {
	var holders []cloud.VMID
	for _, volume := range volumes {
		holders = append(holders, volume.Holders...)
	}
	nodeIDs := s.vms.spellAll(ctx, holders, s.cluster.Nodes())
	published := make([][]string, len(volumes))
	for i, volume := range volumes {
		for _, holder := range volume.Holders {
			published[i] = append(published[i], string(nodeIDs[holder]))
		}
	}
	return published
}
