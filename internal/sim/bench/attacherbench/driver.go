package attacherbench

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/internal/server"
)

// driver takes a fixed time to attach, and holds detaches until it is told.
type driver struct {
	csi.UnimplementedControllerServer
	operationTime time.Duration
	detachesDone  chan struct{}

	mu      sync.Mutex
	arrived map[string]time.Time
	holders map[string]string
}

func newDriver(operationTime time.Duration) *driver {
	return &driver{
		operationTime: operationTime, detachesDone: make(chan struct{}),
		arrived: map[string]time.Time{}, holders: map[string]string{},
	}
}

func (d *driver) serve(ctx context.Context, socket string) error {
	listener, err := server.Listen("unix://" + socket)
	if err != nil {
		return err
	}
	plugin := server.CSI{Identity: server.Identity{Driver: driverName}, Controller: d, Logger: slog.New(slog.DiscardHandler)}
	go func() { _ = plugin.Serve(ctx, listener) }() // The attacher would report a failure.
	return nil
}

func (d *driver) finishDetaches() { close(d.detachesDone) }

func (d *driver) arrival(volume string) (time.Time, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	at, ok := d.arrived[volume]
	return at, ok
}

func (d *driver) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	reply := &csi.ControllerGetCapabilitiesResponse{}
	for _, kind := range []csi.ControllerServiceCapability_RPC_Type{
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES,
	} {
		rpc := &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}}
		reply.Capabilities = append(reply.Capabilities, &csi.ControllerServiceCapability{Type: rpc})
	}
	return reply, nil
}

func (d *driver) ControllerPublishVolume(ctx context.Context, request *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	d.mu.Lock()
	if _, seen := d.arrived[request.GetVolumeId()]; !seen {
		d.arrived[request.GetVolumeId()] = time.Now()
	}
	d.mu.Unlock()
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(d.operationTime):
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.holders[request.GetVolumeId()] = request.GetNodeId()
	return &csi.ControllerPublishVolumeResponse{PublishContext: map[string]string{"LUN": "1"}}, nil
}

func (d *driver) ControllerUnpublishVolume(ctx context.Context, request *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-d.detachesDone:
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.holders, request.GetVolumeId())
	return &csi.ControllerUnpublishVolumeResponse{}, nil
}

func (d *driver) ListVolumes(context.Context, *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	reply := &csi.ListVolumesResponse{}
	for volume, node := range d.holders {
		reply.Entries = append(reply.Entries, &csi.ListVolumesResponse_Entry{
			Volume: &csi.Volume{VolumeId: volume},
			Status: &csi.ListVolumesResponse_VolumeStatus{PublishedNodeIds: []string{node}},
		})
	}
	return reply, nil
}
