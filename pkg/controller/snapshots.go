package controller

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/berth-csi/berth/pkg/cloud"
)

func (s *service) CreateSnapshot(ctx context.Context, request *csi.CreateSnapshotRequest) (*csi.CreateSnapshotResponse, error) {
	snapshotter, ok := s.backend.(cloud.Snapshotter)
	if !ok {
		return nil, errUnable
	}
	name, source := request.GetName(), cloud.VolumeID(request.GetSourceVolumeId())
	if err := check(required("name", name), required("source_volume_id", string(source))); err != nil {
		return nil, err
	}
	return run(ctx, s.calls, request, "take snapshot "+name, func(wanted context.Context) (*csi.CreateSnapshotResponse, error) {
		unlock, err := s.naming.Lock(wanted, name)
		if err != nil {
			return nil, err
		}
		defer unlock()
		var snapshot cloud.Snapshot
		err = s.alter(wanted, source, func(ctx context.Context) (err error) {
			snapshot, err = snapshotter.CreateSnapshot(ctx, cloud.SnapshotRequest{Name: name, Source: source, Parameters: request.GetParameters()})
			return s.made.conclude(name, err)
		})
		snapshot.Source = source
		return &csi.CreateSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, err
	})
}

func (s *service) DeleteSnapshot(ctx context.Context, request *csi.DeleteSnapshotRequest) (*csi.DeleteSnapshotResponse, error) {
	snapshotter, ok := s.backend.(cloud.Snapshotter)
	if !ok {
		return nil, errUnable
	}
	id := request.GetSnapshotId()
	if err := check(required("snapshot_id", id)); err != nil {
		return nil, err
	}
	return run(ctx, s.calls, request, "delete snapshot "+id, func(wanted context.Context) (*csi.DeleteSnapshotResponse, error) {
		return &csi.DeleteSnapshotResponse{}, write(wanted, &s.naming, id, func(ctx context.Context) error {
			return ignoreNotFound(snapshotter.DeleteSnapshot(ctx, cloud.SnapshotID(id)))
		})
	})
}

func (s *service) GetSnapshot(ctx context.Context, request *csi.GetSnapshotRequest) (*csi.GetSnapshotResponse, error) {
	snapshotter, ok := s.backend.(cloud.Snapshotter)
	if !ok {
		return nil, errUnable
	}
	id := request.GetSnapshotId()
	if err := check(required("snapshot_id", id)); err != nil {
		return nil, err
	}
	snapshot, err := snapshotter.GetSnapshot(ctx, cloud.SnapshotID(id))
	if err != nil {
		return nil, failure("read snapshot "+id, err)
	}
	snapshot.ID = cloud.SnapshotID(id)
	return &csi.GetSnapshotResponse{Snapshot: describeSnapshot(snapshot)}, nil
}

func (s *service) ListSnapshots(ctx context.Context, request *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	snapshotter, ok := s.backend.(cloud.Snapshotter)
	if !ok {
		return nil, errUnable
	}
	wanted, err := parsePage(request.GetStartingToken(), request.GetMaxEntries())
	if err := check(err, optional("snapshot_id", request.GetSnapshotId()), optional("source_volume_id", request.GetSourceVolumeId())); err != nil {
		return nil, err
	}
	all, err := s.findSnapshots(ctx, snapshotter, cloud.SnapshotID(request.GetSnapshotId()), cloud.VolumeID(request.GetSourceVolumeId()))
	if ignoreNotFound(err) != nil {
		return nil, failure("list snapshots", err)
	}
	snapshots, next := page(wanted, all, func(snapshot cloud.Snapshot) string { return string(snapshot.ID) })
	response := &csi.ListSnapshotsResponse{NextToken: next}
	for _, snapshot := range snapshots {
		response.Entries = append(response.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: describeSnapshot(snapshot)})
	}
	return response, nil
}

// findSnapshots returns the snapshots that pass both filters, either of which may be empty.
func (s *service) findSnapshots(ctx context.Context, snapshotter cloud.Snapshotter, id cloud.SnapshotID, source cloud.VolumeID) ([]cloud.Snapshot, error) {
	if id == "" {
		return snapshotter.ListSnapshots(ctx, source)
	}
	snapshot, err := snapshotter.GetSnapshot(ctx, id)
	if err != nil {
		return nil, err
	}
	if source != "" {
		disk, err := s.backend.ResolveDisk(ctx, source)
		if err != nil || !s.mayName(ctx, []cloud.VolumeID{snapshot.Source}, disk) {
			return nil, err
		}
	}
	snapshot.ID = id
	return []cloud.Snapshot{snapshot}, nil
}

func describeSnapshot(snapshot cloud.Snapshot) *csi.Snapshot {
	return &csi.Snapshot{
		SnapshotId:     string(snapshot.ID),
		SourceVolumeId: string(snapshot.Source),
		SizeBytes:      snapshot.Bytes,
		CreationTime:   timestamppb.New(snapshot.Created),
		ReadyToUse:     snapshot.Ready,
	}
}
