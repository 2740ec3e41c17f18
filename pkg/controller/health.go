package controller

import (
	"context"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/pkg/cloud"
)

func (s *service) ControllerGetVolumeHealth(ctx context.Context, request *csi.ControllerGetVolumeHealthRequest) (*csi.ControllerGetVolumeHealthResponse, error) {
	volume, err := s.getVolume(ctx, request.GetVolumeId())
	if err != nil {
		return nil, err
	}
	return &csi.ControllerGetVolumeHealthResponse{VolumeHealth: healthOf(volume)}, nil
}

func (s *service) ControllerListVolumeHealth(ctx context.Context, request *csi.ControllerListVolumeHealthRequest) (*csi.ControllerListVolumeHealthResponse, error) {
	wanted, err := parsePage(request.GetStartingToken(), request.GetMaxEntries())
	if err != nil {
		return nil, check(err)
	}
	volumes, err := s.volumesFor(ctx, wanted)
	if err != nil {
		return nil, failure("list volumes", err)
	}
	var troubled []*csi.VolumeHealth
	for _, volume := range volumes {
		if volume.Trouble != "" {
			troubled = append(troubled, healthOf(volume))
		}
	}
	entries, next := page(wanted, troubled, (*csi.VolumeHealth).GetVolumeId)
	return &csi.ControllerListVolumeHealthResponse{Entries: entries, NextToken: next}, nil
}

func healthOf(volume cloud.Volume) *csi.VolumeHealth {
	health := &csi.VolumeHealth{VolumeId: string(volume.ID)}
	if volume.Trouble != "" {
		health.HealthStatuses = []*csi.VolumeHealth_VolumeHealthEntry{{
			Status: csi.VolumeHealthErrorType_INACCESSIBLE, Reason: "DiskUnusable", Message: volume.Trouble,
		}}
	}
	return health
}
