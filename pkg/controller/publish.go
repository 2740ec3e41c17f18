package controller

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller/internal/attachqueue"
)

func (s *service) ControllerPublishVolume(ctx context.Context, request *csi.ControllerPublishVolumeRequest) (*csi.ControllerPublishVolumeResponse, error) {
	p := &publication{
		service: s,
		arrived: time.Now(),
		node:    cloud.NodeID(request.GetNodeId()),
		request: cloud.AttachRequest{Volume: cloud.VolumeID(request.GetVolumeId()), Context: request.GetVolumeContext()},
		shared:  isMultiNode(request.GetVolumeCapability()),
	}
	if err := check(
		required("volume_id", request.GetVolumeId()),
		required("node_id", request.GetNodeId()),
		s.checkServed(request.GetVolumeCapability()),
	); err != nil {
		return nil, err
	}
	action := fmt.Sprintf("attach volume %s to node %s", p.request.Volume, p.node)
	return run(ctx, s.calls, request, action, func(wanted context.Context) (*csi.ControllerPublishVolumeResponse, error) {
		slot, err := p.publish(wanted)
		return &csi.ControllerPublishVolumeResponse{PublishContext: slot}, err
	})
}

// publication is one volume on its way to one node.
type publication struct {
	*service
	arrived time.Time
	node    cloud.NodeID
	request cloud.AttachRequest
	// shared is true if the claim lets several nodes use the volume.
	shared bool

	disk cloud.DiskID
	vm   cloud.VMRef
}

// tryAgain is an attach that failed for a cause which has since been removed.
type tryAgain struct{ error }

func (p *publication) publish(wanted context.Context) (slot cloud.PublishContext, err error) {
	if p.disk, err = p.backend.ResolveDisk(wanted, p.request.Volume); err != nil {
		return nil, err
	}
	p.request.Inspect = p.queues.IsSuspect(p.disk)
	// Each cause of a tryAgain can strike once.
	for range 4 {
		slot, err = p.attempt(wanted)
		again, ok := err.(tryAgain) //nolint:errorlint // Never wrapped.
		if !ok {
			break
		}
		err, p.arrived = again.error, time.Now()
	}
	return slot, err
}

func (p *publication) attempt(wanted context.Context) (slot cloud.PublishContext, err error) {
	if p.vm, err = p.vms.find(wanted, p.node); err != nil {
		return nil, err
	}
	unlock, err := p.attaching.Lock(wanted, p.disk)
	if err != nil {
		return nil, err
	}
	defer unlock()
	ticket := p.queues.Join(p.vm, p.arrived)
	defer ticket.Leave()

	attachment, err := ticket.Prepare(wanted, p.request)
	if err != nil {
		return nil, err
	}
	if attachment.Disk != p.disk {
		// Preparing an in-tree disk gave it its lasting ID, which has its own lock.
		p.disk = attachment.Disk
		return nil, tryAgain{cloud.Errorf(cloud.Busy, "the disk is being registered; it will be tried again")}
	}
	if rivals := p.rivals(attachment); len(rivals) > 0 {
		ticket.Leave()
		return nil, p.evict(wanted, rivals)
	}
	outcome, err := ticket.Attach(wanted, attachqueue.Attach{Attachment: attachment, Request: p.request})
	if err != nil {
		return nil, p.explain(wanted, err)
	}
	if !outcome.Written && !slices.Contains(attachment.Holders, p.vm.ID) {
		if err := p.confirmHeld(wanted); err != nil {
			return nil, err
		}
	}
	p.slots.add(p.vm, p.disk, outcome.Context)
	return outcome.Context, nil
}

// rivals returns the holders that keep the disk from this VM.
func (p *publication) rivals(attachment cloud.Attachment) []cloud.VMID {
	if (p.shared && attachment.Shareable) || slices.Contains(attachment.Holders, p.vm.ID) {
		return nil
	}
	return attachment.Holders
}

func (p *publication) evict(wanted context.Context, rivals []cloud.VMID) error {
	for _, holder := range rivals {
		if err := p.detachStray(wanted, p.disk, holder); err != nil {
			return err
		}
	}
	p.request.Inspect = true
	return tryAgain{cloud.Errorf(cloud.Precondition, "VM %s still holds the disk; find what attaches it there", rivals[0])}
}

// explain looks for a cause of a failed attach that is plainer than the cloud's
// own words, or that can be removed.
func (p *publication) explain(wanted context.Context, cause error) error {
	if wanted.Err() != nil || cloud.KindOf(cause) == cloud.Exhausted {
		return cause
	}
	if isNotFound(cause) {
		// A VM that was registered anew keeps its UUID in another place.
		p.vms.forget(p.node)
		if now, err := p.vms.find(wanted, p.node); err == nil && now != p.vm {
			return tryAgain{cause}
		}
	}
	if p.request.Inspect {
		return cause
	}
	attachment, err := p.inspect(wanted)
	if isNotFound(err) {
		return err
	}
	if rivals := p.rivals(attachment); len(rivals) > 0 {
		return p.evict(wanted, rivals)
	}
	return cause
}

// confirmHeld checks a VM's word that it has the disk against the disk's own.
func (p *publication) confirmHeld(ctx context.Context) error {
	attachment, err := p.inspect(ctx)
	if err == nil && !slices.Contains(attachment.Holders, p.vm.ID) {
		return cloud.Errorf(cloud.Unavailable, "VM %s lists the disk, but the disk does not name that VM as its holder; it will be checked again", p.vm.ID)
	}
	return err
}

func (p *publication) inspect(ctx context.Context) (cloud.Attachment, error) {
	request := p.request
	request.Inspect = true
	return p.backend.PrepareAttach(ctx, request)
}
