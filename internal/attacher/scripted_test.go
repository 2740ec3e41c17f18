package attacher

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// scriptedDriver keeps a table of attachments, and fails or waits as a test says.
type scriptedDriver struct {
	csi.UnimplementedControllerServer
	// These are set before the driver serves.
	capabilities           []csi.ControllerServiceCapability_RPC_Type
	onPublish, onUnpublish func(context.Context, target) error

	mu          sync.Mutex
	holders     map[string]string
	publishes   []*csi.ControllerPublishVolumeRequest
	unpublishes []*csi.ControllerUnpublishVolumeRequest
	lists       int
}

func newScriptedDriver() *scriptedDriver {
	succeed := func(context.Context, target) error { return nil }
	return &scriptedDriver{
		capabilities: []csi.ControllerServiceCapability_RPC_Type{csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME},
		onPublish:    succeed, onUnpublish: succeed, holders: map[string]string{},
	}
}

func (d *scriptedDriver) locked(do func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	do()
}

func (d *scriptedDriver) published() (requests []*csi.ControllerPublishVolumeRequest) {
	d.locked(func() { requests = slices.Clone(d.publishes) })
	return requests
}

func (d *scriptedDriver) unpublished() (targets []target) {
	d.locked(func() {
		for _, request := range d.unpublishes {
			targets = append(targets, target{request.GetVolumeId(), request.GetNodeId()})
		}
	})
	return targets
}

func (d *scriptedDriver) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	reply := &csi.ControllerGetCapabilitiesResponse{}
	for _, kind := range d.capabilities {
		reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{
			Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}},
		})
	}
	return reply, nil
}

func (d *scriptedDriver) ControllerPublishVolume(ctx context.Context, request *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	var number int
	d.locked(func() { d.publishes = append(d.publishes, request); number = len(d.publishes) })
	if err := d.onPublish(ctx, target{request.GetVolumeId(), request.GetNodeId()}); err != nil {
		return nil, err
	}
	d.locked(func() { d.holders[request.GetVolumeId()] = request.GetNodeId() })
	return &csi.ControllerPublishVolumeResponse{PublishContext: map[string]string{"LUN": strconv.Itoa(number)}}, nil
}

func (d *scriptedDriver) ControllerUnpublishVolume(ctx context.Context, request *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	d.locked(func() { d.unpublishes = append(d.unpublishes, request) })
	if err := d.onUnpublish(ctx, target{request.GetVolumeId(), request.GetNodeId()}); err != nil {
		return nil, err
	}
	d.locked(func() { delete(d.holders, request.GetVolumeId()) })
	return &csi.ControllerUnpublishVolumeResponse{}, nil
}

// ListVolumes gives one volume a page.
func (d *scriptedDriver) ListVolumes(_ context.Context, request *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, volume := range slices.Sorted(maps.Keys(d.holders)) {
		if volume > request.GetStartingToken() {
			return &csi.ListVolumesResponse{NextToken: volume, Entries: []*csi.ListVolumesResponse_Entry{{
				Volume: &csi.Volume{VolumeId: volume},
				Status: &csi.ListVolumesResponse_VolumeStatus{PublishedNodeIds: []string{d.holders[volume]}},
			}}}, nil
		}
	}
	d.lists++
	return &csi.ListVolumesResponse{}, nil
}

// waitFor is a script that holds each call until the gate is closed.
func waitFor(gate <-chan struct{}) func(context.Context, target) error {
	return func(ctx context.Context, _ target) error {
		select {
		case <-gate:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// answers is a script that gives these results in turn, and then the last for ever.
func answers(results ...error) func(context.Context, target) error {
	var mu sync.Mutex
	return func(context.Context, target) error {
		mu.Lock()
		defer mu.Unlock()
		result := results[0]
		if len(results) > 1 {
			results = results[1:]
		}
		return result
	}
}
