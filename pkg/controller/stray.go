package controller

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// detachStray takes a disk from a VM that nobody asked to give it up. It does so
// only for a cluster node that has no VolumeAttachment for the disk, and is
// either off, or ready and not using it. The caller holds the disk's lock.
func (s *service) detachStray(wanted context.Context, disk cloud.DiskID, holder cloud.VMID) error {
	vm, err := s.vms.read(wanted, holder)
	if err != nil {
		return cloud.Errorf(cloud.Precondition, "VM %s holds the disk, and cannot be read: %w", holder, err)
	}
	if err := s.checkStray(wanted, disk, vm, s.cluster.Node(vm.NodeIDs)); err != nil {
		return err
	}
	node, err := s.cluster.ConfirmNode(wanted, vm.NodeIDs)
	if err != nil {
		return cloud.Errorf(cloud.Unavailable, "VM %s holds the disk, and Kubernetes cannot say whether it is in use there: %w", vm.Name, err)
	}
	if err := s.checkStray(wanted, disk, vm, node); err != nil {
		return err
	}
	s.logger.Warn("detaching a stray disk", "volume", disk, "node", node.Name, "vm", vm.Name, "power", vm.Power)
	_, err = s.detach(wanted, vm.Ref, disk, time.Now())
	return err
}

func (s *service) checkStray(ctx context.Context, disk cloud.DiskID, vm cloud.VM, node NodeUse) error {
	refuse := func(why string) error {
		return cloud.Errorf(cloud.Precondition, "VM %s (node ID %s) holds the disk%s", vm.Name, vm.NodeIDs[0], why)
	}
	switch {
	case node.Name == "":
		return refuse(", and is not known as a node of this cluster; detach it there once nothing uses it")
	case s.mayName(ctx, slices.Collect(maps.Keys(node.Attachments)), disk):
		return refuse(" for node " + node.Name + "; it moves once the pod there has ended and its VolumeAttachment is gone")
	case vm.Power == cloud.PoweredOff:
		return nil
	case !node.Ready:
		return refuse(", and node " + node.Name + " is not ready, so it may still be writing; bring the node back or power the VM off")
	case s.mayName(ctx, node.InUse, disk):
		return refuse(", and node " + node.Name + " reports it in use; stop the pod that uses it there")
	}
	return nil
}

// mayName is false only if none of the volumes can be the disk.
func (s *service) mayName(ctx context.Context, volumes []cloud.VolumeID, disk cloud.DiskID) bool {
	return slices.ContainsFunc(volumes, func(volume cloud.VolumeID) bool {
		resolved, err := s.backend.ResolveDisk(ctx, volume)
		return resolved == disk || ignoreNotFound(err) != nil
	})
}
