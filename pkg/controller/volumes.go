package controller

import (
	"cmp"
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/internal/params"
)

func (s *service) CreateVolume(ctx context.Context, request *csi.CreateVolumeRequest) (*csi.CreateVolumeResponse, error) {
	if err := check(
		required("name", request.GetName()),
		s.checkServed(request.GetVolumeCapabilities()...),
		checkSize(request.GetCapacityRange()),
		checkSource(request.GetVolumeContentSource()),
		checkFileSystem(request),
	); err != nil {
		return nil, err
	}
	return run(ctx, s.calls, request, "create volume "+request.GetName(), func(wanted context.Context) (*csi.CreateVolumeResponse, error) {
		var volume cloud.Volume
		err := write(wanted, &s.naming, request.GetName(), func(ctx context.Context) (err error) {
			volume, err = s.backend.CreateVolume(ctx, cloud.CreateRequest{
				Name:         request.GetName(),
				Size:         sizeOf(request.GetCapacityRange()),
				Parameters:   request.GetParameters(),
				Mutable:      request.GetMutableParameters(),
				Shared:       slices.ContainsFunc(request.GetVolumeCapabilities(), isMultiNode),
				FromSnapshot: cloud.SnapshotID(request.GetVolumeContentSource().GetSnapshot().GetSnapshotId()),
				FromVolume:   cloud.VolumeID(request.GetVolumeContentSource().GetVolume().GetVolumeId()),
				Placements:   s.placements(request.GetAccessibilityRequirements()),
			})
			return s.made.conclude(request.GetName(), err)
		})
		created := describeVolume(volume)
		created.ContentSource = request.GetVolumeContentSource()
		return &csi.CreateVolumeResponse{Volume: created}, err
	})
}

// checkSource keeps a source without an ID from giving an empty volume.
func checkSource(source *csi.VolumeContentSource) error {
	if source == nil {
		return nil
	}
	return required("the ID in volume_content_source", source.GetSnapshot().GetSnapshotId()+source.GetVolume().GetVolumeId())
}

// checkFileSystem refuses now what the node would refuse once the disk is made.
// As on the node, an fsType among the parameters overrides the capability's.
func checkFileSystem(request *csi.CreateVolumeRequest) error {
	fsType, typeErr := params.Lookup(request.GetParameters(), "fsType")
	options, optionsErr := params.Lookup(request.GetParameters(), "mkfsOptions")
	if err := cmp.Or(typeErr, optionsErr); err != nil {
		return err
	}
	for _, capability := range request.GetVolumeCapabilities() {
		if capability.GetMount() == nil {
			continue
		}
		kind, err := mkfs.ParseType(cmp.Or(fsType, capability.GetMount().GetFsType()))
		if err != nil {
			return err
		}
		if _, err := mkfs.ParseOptions(kind, options); err != nil {
			return err
		}
	}
	return nil
}

func describeVolume(volume cloud.Volume) *csi.Volume {
	described := &csi.Volume{VolumeId: string(volume.ID), CapacityBytes: volume.Bytes, VolumeContext: volume.Context}
	for _, place := range volume.Reach {
		described.AccessibleTopology = append(described.AccessibleTopology, &csi.Topology{Segments: place})
	}
	return described
}

func (s *service) DeleteVolume(ctx context.Context, request *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	if err := check(required("volume_id", request.GetVolumeId())); err != nil {
		return nil, err
	}
	return run(ctx, s.calls, request, "delete volume "+request.GetVolumeId(), func(wanted context.Context) (*csi.DeleteVolumeResponse, error) {
		return &csi.DeleteVolumeResponse{}, ignoreNotFound(s.deleteVolume(wanted, cloud.VolumeID(request.GetVolumeId())))
	})
}

func (s *service) deleteVolume(wanted context.Context, id cloud.VolumeID) error {
	disk, err := s.backend.ResolveDisk(wanted, id)
	if err != nil {
		return err
	}
	unlock, err := s.attaching.Lock(wanted, disk)
	if err != nil {
		return err
	}
	defer unlock()
	err = write(wanted, &s.altering, disk, func(ctx context.Context) error { return s.backend.DeleteVolume(ctx, id) })
	if err == nil {
		s.slots.removeDeleted(disk)
	}
	return err
}

func (s *service) ControllerExpandVolume(ctx context.Context, request *csi.ControllerExpandVolumeRequest) (*csi.ControllerExpandVolumeResponse, error) {
	expander, ok := s.backend.(cloud.Expander)
	if !ok {
		return nil, errUnable
	}
	id, size := cloud.VolumeID(request.GetVolumeId()), sizeOf(request.GetCapacityRange())
	if err := check(required("volume_id", string(id)), checkSize(request.GetCapacityRange())); err != nil {
		return nil, err
	}
	if size == (cloud.SizeRange{}) {
		return nil, check(cloud.Errorf(cloud.Invalid, "capacity_range is required"))
	}
	return run(ctx, s.calls, request, "expand volume "+string(id), func(wanted context.Context) (*csi.ControllerExpandVolumeResponse, error) {
		// A raw block volume needs the node too: it sees the new size only after a rescan.
		response := &csi.ControllerExpandVolumeResponse{NodeExpansionRequired: true}
		return response, s.alter(wanted, id, func(ctx context.Context) (err error) {
			response.CapacityBytes, err = expander.ExpandVolume(ctx, id, size)
			return err
		})
	})
}

func (s *service) ControllerModifyVolume(ctx context.Context, request *csi.ControllerModifyVolumeRequest) (*csi.ControllerModifyVolumeResponse, error) {
	modifier, ok := s.backend.(cloud.Modifier)
	if !ok {
		return nil, errUnable
	}
	id := cloud.VolumeID(request.GetVolumeId())
	if err := check(required("volume_id", string(id))); err != nil {
		return nil, err
	}
	return run(ctx, s.calls, request, "modify volume "+string(id), func(wanted context.Context) (*csi.ControllerModifyVolumeResponse, error) {
		return &csi.ControllerModifyVolumeResponse{}, s.alter(wanted, id, func(ctx context.Context) error {
			return modifier.ModifyVolume(ctx, id, request.GetMutableParameters())
		})
	})
}

func (s *service) ValidateVolumeCapabilities(ctx context.Context, request *csi.ValidateVolumeCapabilitiesRequest) (*csi.ValidateVolumeCapabilitiesResponse, error) {
	capabilities := request.GetVolumeCapabilities()
	if err := check(required("volume_id", request.GetVolumeId()), checkComplete(capabilities...)); err != nil {
		return nil, err
	}
	volume, err := s.backend.GetVolume(ctx, cloud.VolumeID(request.GetVolumeId()))
	if err != nil {
		return nil, failure("read volume "+request.GetVolumeId(), err)
	}
	response := &csi.ValidateVolumeCapabilitiesResponse{}
	switch unserved := s.checkServed(capabilities...); {
	case unserved != nil:
		response.Message = unserved.Error()
	case !volume.Shareable && slices.ContainsFunc(capabilities, isMultiNode):
		response.Message = "disk " + volume.Name + " is not a shared disk, so it attaches to one node at a time"
	default:
		response.Confirmed = &csi.ValidateVolumeCapabilitiesResponse_Confirmed{VolumeCapabilities: capabilities}
	}
	return response, nil
}
