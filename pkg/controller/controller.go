// Package controller is the CSI Controller service. It knows no cloud.
package controller

import (
	"cmp"
	"context"
	"log/slog"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller/internal/attachqueue"
	"github.com/berth-csi/berth/pkg/internal/keylock"
)

// Options configure New. Only Backend is required.
type Options struct {
	Backend cloud.Backend
	// Cluster is nil without an API server. The controller then never takes a disk
	// from a VM unasked, and remembers slots only while it runs.
	Cluster Cluster
	Metrics prometheus.Registerer
	Logger  *slog.Logger
}

type service struct {
	csi.UnimplementedControllerServer
	backend cloud.Backend
	cluster Cluster
	logger  *slog.Logger

	calls   *calls
	vms     *directory
	slots   *slotRecords
	queues  *attachqueue.Queues
	listing listingCache
	made    madeNames

	// attaching keeps a disk from going to two VMs at once, or being deleted on
	// its way to one. Detaches do not take it: they are always obeyed.
	attaching keylock.Set[cloud.DiskID]
	// altering lets one call at a time grow, modify, snapshot or delete a disk.
	altering keylock.Set[cloud.DiskID]
	// naming lets one call at a time make the volume or snapshot of a name.
	naming keylock.Set[string]
}

// New returns the Controller service for a back end.
func New(options Options) csi.ControllerServer {
	s := &service{
		backend: options.Backend,
		cluster: options.Cluster,
		logger:  cmp.Or(options.Logger, slog.Default()),
		calls:   newCalls(options.Metrics),
		vms:     newDirectory(options.Backend),
		made:    newMadeNames(),
	}
	if s.cluster == nil {
		s.cluster = noCluster{}
	}
	s.slots = &slotRecords{volumes: s.backend, cluster: s.cluster}
	s.queues = attachqueue.New(attachqueue.Options{Cloud: s.backend, Recorded: s.slots.of, Metrics: options.Metrics})
	return s
}

func (s *service) ControllerGetCapabilities(context.Context, *csi.ControllerGetCapabilitiesRequest) (*csi.ControllerGetCapabilitiesResponse, error) {
	response := &csi.ControllerGetCapabilitiesResponse{}
	advertise := func(able bool, kinds ...csi.ControllerServiceCapability_RPC_Type) {
		if !able {
			return
		}
		for _, kind := range kinds {
			response.Capabilities = append(response.Capabilities, &csi.ControllerServiceCapability{
				Type: &csi.ControllerServiceCapability_Rpc{Rpc: &csi.ControllerServiceCapability_RPC{Type: kind}},
			})
		}
	}
	advertise(true,
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME,
		csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME,
		csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER,
		csi.ControllerServiceCapability_RPC_GET_VOLUME,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
		csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES,
		csi.ControllerServiceCapability_RPC_GET_VOLUME_HEALTH,
		csi.ControllerServiceCapability_RPC_LIST_VOLUME_HEALTH)
	advertise(can[cloud.Snapshotter](s),
		csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_GET_SNAPSHOT,
		csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS,
		csi.ControllerServiceCapability_RPC_CLONE_VOLUME)
	advertise(can[cloud.Expander](s), csi.ControllerServiceCapability_RPC_EXPAND_VOLUME)
	advertise(can[cloud.Modifier](s), csi.ControllerServiceCapability_RPC_MODIFY_VOLUME)
	advertise(can[cloud.CapacityReporter](s), csi.ControllerServiceCapability_RPC_GET_CAPACITY)
	return response, nil
}

func can[Ability any](s *service) bool {
	_, ok := s.backend.(Ability)
	return ok
}
