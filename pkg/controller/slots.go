package controller

import (
	"context"
	"maps"
	"sync"

	"github.com/berth-csi/berth/pkg/cloud"
)

// slotRecords knows which slots nodes have been told of. A node may stage from
// such a slot at any time, so it stays reserved even if its disk is detached by hand.
type slotRecords struct {
	volumes cloud.Volumes
	cluster Cluster

	mu sync.Mutex
	// handedOut covers the time until a slot shows in a VolumeAttachment.
	handedOut map[cloud.VMRef]map[cloud.DiskID]cloud.PublishContext
}

func (r *slotRecords) of(ctx context.Context, vm cloud.VM) map[cloud.DiskID]cloud.PublishContext {
	slots := map[cloud.DiskID]cloud.PublishContext{}
	for volume, slot := range r.cluster.Node(vm.NodeIDs).Attachments {
		if disk, err := r.volumes.ResolveDisk(ctx, volume); err == nil && len(slot) > 0 {
			slots[disk] = slot
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.Copy(slots, r.handedOut[vm.Ref])
	return slots
}

func (r *slotRecords) add(vm cloud.VMRef, disk cloud.DiskID, slot cloud.PublishContext) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.handedOut == nil {
		r.handedOut = map[cloud.VMRef]map[cloud.DiskID]cloud.PublishContext{}
	}
	if r.handedOut[vm] == nil {
		r.handedOut[vm] = map[cloud.DiskID]cloud.PublishContext{}
	}
	r.handedOut[vm][disk] = slot
}

func (r *slotRecords) remove(vm cloud.VMRef, disk cloud.DiskID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.drop(vm, disk)
}

// removeDeleted also finds the records of VMs that were gone by the time of the detach.
func (r *slotRecords) removeDeleted(disk cloud.DiskID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for vm := range r.handedOut {
		r.drop(vm, disk)
	}
}

func (r *slotRecords) drop(vm cloud.VMRef, disk cloud.DiskID) {
	delete(r.handedOut[vm], disk)
	if len(r.handedOut[vm]) == 0 {
		delete(r.handedOut, vm)
	}
}
