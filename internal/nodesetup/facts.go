package nodesetup

import (
	"context"
	"time"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/pkg/cloud"
)

type reading struct {
	facts nodefacts.Facts
	taken time.Time
}

// factsOf returns the facts of a node's VM, from the cloud unless lately read.
func (s *setup) factsOf(ctx context.Context, name string, id cloud.NodeID) (nodefacts.Facts, error) {
	s.mu.Lock()
	last := s.readings[name]
	s.mu.Unlock()
	if last.facts.NodeID == id && time.Since(last.taken) < refreshAfter {
		return last.facts, nil
	}
	facts, err := s.read(ctx, id)
	if err == nil {
		s.mu.Lock()
		s.readings[name] = reading{facts, time.Now()}
		s.mu.Unlock()
	}
	return facts, err
}

func (s *setup) forget(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.readings, name)
}

func (s *setup) read(ctx context.Context, id cloud.NodeID) (nodefacts.Facts, error) {
	ref, err := s.Backend.FindVM(ctx, id)
	if err != nil {
		return nodefacts.Facts{}, err
	}
	// Looking both before and after the read keeps a volume that comes or goes
	// meanwhile from being counted as a foreign disk.
	ours := map[cloud.DiskID]bool{}
	s.addAttached(ctx, ours, id)
	vm, err := s.Backend.GetVM(ctx, ref)
	if err != nil {
		return nodefacts.Facts{}, err
	}
	s.addAttached(ctx, ours, id)

	limit := vm.FreeSlots
	for _, disk := range vm.Disks {
		if ours[disk.Disk] {
			limit++
		}
	}
	// Zero would tell Kubernetes that there is no limit.
	facts := nodefacts.Facts{VMUUID: vm.Ref.UUID, NodeID: id, Limit: int64(max(limit, 1))}
	if s.Backend.Info().Topology {
		facts.Topology, err = s.Backend.Topology(ctx, ref)
	}
	return facts, err
}

func (s *setup) addAttached(ctx context.Context, disks map[cloud.DiskID]bool, id cloud.NodeID) {
	for volume := range s.Cluster.Node([]cloud.NodeID{id}).Attachments {
		if disk, err := s.Backend.ResolveDisk(ctx, volume); err == nil {
			disks[disk] = true
		}
	}
}
