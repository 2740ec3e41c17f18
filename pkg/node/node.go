// Package node is the CSI Node service. It knows no cloud SDK and needs no
// Kubernetes API: what differs by cloud comes from a cloud.Guest.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/rpcstatus"
	"github.com/berth-csi/berth/pkg/node/internal/device"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

const defaultDeviceWait = 30 * time.Second

// Options are the settings of a node. Guest and StateDir are required.
type Options struct {
	Guest cloud.Guest
	// StateDir keeps, across restarts, which volume each mount was made for.
	StateDir string
	// HostRoot holds sys/ and dev/. The default is /.
	HostRoot string
	// DeviceWait is how long a call waits for a disk to show or grow. The default is 30 s.
	DeviceWait time.Duration
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

type service struct {
	csi.UnimplementedNodeServer
	guest  cloud.Guest
	host   *device.Host
	owners *owners
	logger *slog.Logger
	turns  turns
}

// New returns the Node service.
func New(options Options) (csi.NodeServer, error) {
	if options.Guest == nil || options.StateDir == "" {
		return nil, errors.New("a node needs a guest and a state directory")
	}
	root, err := filepath.Abs(cmp.Or(options.HostRoot, "/"))
	if err != nil {
		return nil, err
	}
	known, err := loadOwners(options.StateDir, options.Guest)
	if err != nil {
		return nil, fmt.Errorf("cannot use the state directory: %w; check --state-dir", err)
	}
	return &service{
		guest:  options.Guest,
		host:   &device.Host{Root: root, Wait: cmp.Or(options.DeviceWait, defaultDeviceWait), Mounted: mountedDevices},
		owners: known,
		logger: cmp.Or(options.Logger, slog.Default()),
	}, nil
}

// mountedDevices takes a mount table that cannot be read to mean that all are.
func mountedDevices() func(device.Number) bool {
	table, err := mounts.Read()
	return func(number device.Number) bool { return err != nil || len(table.Of(number)) > 0 }
}

// reply names the volume in an error, and gives it its gRPC code.
func reply[Response any](volume string, response *Response, err error) (*Response, error) {
	switch {
	case err == nil:
		return response, nil
	case volume == "":
		return nil, rpcstatus.From(err)
	default:
		return nil, rpcstatus.From(fmt.Errorf("volume %.300s: %w", volume, err))
	}
}

func (s *service) NodeGetInfo(ctx context.Context, _ *csi.NodeGetInfoRequest) (*csi.NodeGetInfoResponse, error) {
	info, err := s.guest.Identify(ctx)
	// A limit of 0 would mean no limit.
	response := &csi.NodeGetInfoResponse{NodeId: string(info.NodeID), MaxVolumesPerNode: max(1, info.Limit)}
	if len(info.Topology) > 0 {
		response.AccessibleTopology = &csi.Topology{Segments: info.Topology}
	}
	return reply("", response, err)
}

func (*service) NodeGetCapabilities(context.Context, *csi.NodeGetCapabilitiesRequest) (*csi.NodeGetCapabilitiesResponse, error) {
	response := &csi.NodeGetCapabilitiesResponse{}
	for _, kind := range []csi.NodeServiceCapability_RPC_Type{
		csi.NodeServiceCapability_RPC_STAGE_UNSTAGE_VOLUME,
		csi.NodeServiceCapability_RPC_GET_VOLUME_STATS,
		csi.NodeServiceCapability_RPC_EXPAND_VOLUME,
		csi.NodeServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		csi.NodeServiceCapability_RPC_GET_VOLUME_HEALTH,
	} {
		response.Capabilities = append(response.Capabilities, &csi.NodeServiceCapability{
			Type: &csi.NodeServiceCapability_Rpc{Rpc: &csi.NodeServiceCapability_RPC{Type: kind}},
		})
	}
	return response, nil
}
