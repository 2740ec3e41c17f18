package controller

import (
	"context"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/types/known/wrapperspb"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/berth-csi/berth/pkg/cloud"
)

// placements lists where a new volume may go, the preferred places first.
func (s *service) placements(requirement *csi.TopologyRequirement) []cloud.Placement {
	nodes := s.cluster.Nodes()
	var placements []cloud.Placement
	seen := map[string]bool{}
	for _, place := range slices.Concat(requirement.GetPreferred(), requirement.GetRequisite()) {
		if key := labels.Set(place.GetSegments()).String(); !seen[key] {
			seen[key] = true
			placements = append(placements, placementOf(place.GetSegments(), nodes))
		}
	}
	if len(placements) == 0 && len(nodes) > 0 {
		return []cloud.Placement{placementOf(nil, nodes)}
	}
	return placements
}

func placementOf(topology cloud.Topology, nodes []Node) cloud.Placement {
	placement := cloud.Placement{Topology: topology}
	inPlace := labels.ValidatedSetSelector(topology)
	for _, node := range nodes {
		if inPlace.Matches(labels.Set(node.Labels)) {
			placement.Nodes = append(placement.Nodes, node.ID)
		}
	}
	return placement
}

func (s *service) GetCapacity(ctx context.Context, request *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error) {
	reporter, ok := s.backend.(cloud.CapacityReporter)
	if !ok {
		return nil, errUnable
	}
	place := placementOf(request.GetAccessibleTopology().GetSegments(), s.cluster.Nodes())
	capacity, err := reporter.Capacity(ctx, request.GetParameters(), place)
	if err != nil {
		return nil, failure("read the capacity", err)
	}
	return &csi.GetCapacityResponse{AvailableCapacity: capacity.Available, MaximumVolumeSize: wrapperspb.Int64(capacity.LargestVolume)}, nil
}
