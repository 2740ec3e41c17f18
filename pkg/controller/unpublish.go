package controller

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/pkg/cloud"
)

func (s *service) ControllerUnpublishVolume(ctx context.Context, request *csi.ControllerUnpublishVolumeRequest) (*csi.ControllerUnpublishVolumeResponse, error) {
	arrived := time.Now()
	volume, node := cloud.VolumeID(request.GetVolumeId()), cloud.NodeID(request.GetNodeId())
	if err := check(required("volume_id", string(volume)), optional("node_id", string(node))); err != nil {
		return nil, err
	}
	action := fmt.Sprintf("detach volume %s from node %s", volume, node)
	return run(ctx, s.calls, request, action, func(wanted context.Context) (*csi.ControllerUnpublishVolumeResponse, error) {
		return &csi.ControllerUnpublishVolumeResponse{}, s.unpublish(wanted, volume, node, arrived)
	})
}

func (s *service) unpublish(wanted context.Context, volume cloud.VolumeID, node cloud.NodeID, arrived time.Time) error {
	disk, err := s.backend.ResolveDisk(wanted, volume)
	if err != nil {
		return ignoreNotFound(err)
	}
	if node == "" {
		return s.detachFromHolders(wanted, volume, s.isNode)
	}
	isTheNode := func(vm cloud.VM) bool { return includes(vm.NodeIDs, node) }
	vm, err := s.vms.find(wanted, node)
	if kind := cloud.KindOf(err); kind == cloud.NotFound || kind == cloud.Precondition {
		return s.detachFromHolders(wanted, volume, isTheNode)
	} else if err != nil {
		return err
	}
	written, err := s.detach(wanted, vm, disk, arrived)
	switch {
	case isNotFound(err):
		s.vms.forget(node)
		if err = s.detachFromHolders(wanted, volume, isTheNode); err == nil {
			s.slots.remove(vm, disk)
		}
	case err == nil && !written:
		err = s.confirmReleased(wanted, disk, vm.ID)
	}
	return err
}

// isNode picks the VMs that a volume counts as published to. Without an API
// server, there is no telling a node from another VM.
func (s *service) isNode(vm cloud.VM) bool {
	return s.cluster == noCluster{} || s.cluster.Node(vm.NodeIDs).Name != ""
}

func (s *service) detach(wanted context.Context, vm cloud.VMRef, disk cloud.DiskID, arrived time.Time) (written bool, err error) {
	outcome, err := s.queues.Join(vm, arrived).Detach(wanted, disk)
	if err == nil {
		s.slots.remove(vm, disk)
	}
	return outcome.Written, err
}

// detachFromHolders starts from the disk, for when the node ID leads to no one
// VM. Finding no VM proves nothing, since lost rights look the same: each holder
// must be read, and then detached or shown to be another VM.
func (s *service) detachFromHolders(wanted context.Context, volume cloud.VolumeID, meant func(cloud.VM) bool) error {
	disk, holders, err := s.provenHolders(wanted, volume)
	if err != nil {
		return ignoreNotFound(err)
	}
	for _, holder := range holders {
		vm, err := s.vms.read(wanted, holder)
		if err != nil {
			return cloud.Errorf(cloud.Unavailable,
				"the disk still names VM %s as its holder, and that VM cannot be read; unless it is being deleted, check the account's rights on it: %w", holder, err)
		}
		if !meant(vm) {
			continue
		}
		written, err := s.detach(wanted, vm.Ref, disk, time.Now())
		if err == nil && !written {
			err = s.confirmReleased(wanted, disk, holder)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// provenHolders returns every VM that has a volume's disk, in sight or not.
func (s *service) provenHolders(ctx context.Context, id cloud.VolumeID) (cloud.DiskID, []cloud.VMID, error) {
	volume, err := s.backend.GetVolume(ctx, id)
	if err != nil || !volume.HoldersInDoubt || len(volume.Holders) > 0 {
		return volume.Disk, volume.Holders, err
	}
	attachment, err := s.backend.PrepareAttach(ctx, cloud.AttachRequest{Volume: id, Inspect: true})
	return attachment.Disk, attachment.Holders, err
}

// confirmReleased checks a VM's word that it lacks the disk against the disk's own.
func (s *service) confirmReleased(ctx context.Context, disk cloud.DiskID, vm cloud.VMID) error {
	volume, err := s.backend.GetVolume(ctx, cloud.VolumeID(disk))
	if err == nil && slices.Contains(volume.Holders, vm) {
		return cloud.Errorf(cloud.Unavailable, "VM %s does not list the disk, but the disk still names that VM as its holder; it will be checked again", vm)
	}
	return ignoreNotFound(err)
}
