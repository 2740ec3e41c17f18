package failover

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
)

type vmState string

const (
	vmRunning vmState = "running"
	vmOff     vmState = "off"
	vmDeleted vmState = "deleted"
	vmUnknown vmState = "unknown"
)

// finding is one reading of a node's VM.
type finding struct {
	state  vmState
	nodeID cloud.NodeID
	// detail is a clause for an event.
	detail string
}

func (f finding) dead() bool { return f.state == vmOff || f.state == vmDeleted }

func (c *controller) examine(ctx context.Context, node *corev1.Node) finding {
	attachments := slices.DeleteFunc(c.attachmentsOn(node.Name), func(va *storagev1.VolumeAttachment) bool { return va.Spec.Attacher != c.Driver })
	id := c.nodeID(node, attachments)
	found := func(state vmState, format string, args ...any) finding {
		return finding{state, id, fmt.Sprintf(format, args...)}
	}
	if id == "" {
		return found(vmUnknown, "nothing on record says which VM it is; check that the node plugin of %s ran there", c.Driver)
	}

	ref, vm, err := c.readVM(ctx, id)
	switch {
	case cloud.KindOf(err) == cloud.NotFound:
		if err := c.proveDeleted(ctx, ref.ID, attachments); err != nil {
			return found(vmUnknown, "VM %s was not found, but lost rights look the same, and %v; if the VM is gone, delete the Node", id, err)
		}
		return found(vmDeleted, "VM %s is deleted and its disks have no holder", id)
	case err != nil:
		return found(vmUnknown, "VM %s cannot be read: %v", id, err)
	case vm.Power == cloud.PoweredOff:
		return found(vmOff, "VM %s is powered off", vm.Name)
	case vm.Power == cloud.PoweredOn:
		return found(vmRunning, "VM %s is running and may still write; to fail over, power it off", vm.Name)
	default:
		return found(vmUnknown, "the cloud does not know whether VM %s is running; check its host", vm.Name)
	}
}

func (c *controller) attachmentsOn(node string) []*storagev1.VolumeAttachment {
	all, _ := c.attachments.List(labels.Everything()) // Reading a cache cannot fail.
	return slices.DeleteFunc(all, func(va *storagev1.VolumeAttachment) bool { return va.Spec.NodeName != node })
}

// nodeID falls back on older records, since a node that shuts down in order takes
// the driver out of its CSINode.
func (c *controller) nodeID(node *corev1.Node, attachments []*storagev1.VolumeAttachment) cloud.NodeID {
	csiNode, _ := c.csiNodes.Get(node.Name) // Nil if absent.
	if id := volumesource.NodeID(csiNode, c.Driver); id != "" {
		return cloud.NodeID(id)
	}
	if facts, ok := nodefacts.Read(node.Annotations, c.Driver); ok && facts.NodeID != "" {
		return facts.NodeID
	}
	ids := sets.New[cloud.NodeID]()
	for _, va := range attachments {
		ids.Insert(cloud.NodeID(va.Annotations[volumesource.NodeIDAnnotation]))
	}
	if ids.Delete("").Len() != 1 {
		return ""
	}
	return ids.UnsortedList()[0]
}

// readVM returns an empty ref if the ID resolves to no VM.
func (c *controller) readVM(ctx context.Context, id cloud.NodeID) (cloud.VMRef, cloud.VM, error) {
	if err := c.reads.Wait(ctx); err != nil {
		return cloud.VMRef{}, cloud.VM{}, err
	}
	ref, err := c.Backend.FindVM(ctx, id)
	if err != nil {
		return cloud.VMRef{}, cloud.VM{}, err
	}
	vm, err := c.Backend.GetVM(ctx, ref)
	return ref, vm, err
}

// proveDeleted returns nil if no disk that Kubernetes has attached to the node may
// be held by its VM, and at least one that it must have held now has no holder.
func (c *controller) proveDeleted(ctx context.Context, vm cloud.VMID, attachments []*storagev1.VolumeAttachment) error {
	proven := false
	for _, va := range attachments {
		if !va.Status.Attached {
			continue
		}
		disk, err := c.readDisk(ctx, va)
		switch {
		case cloud.KindOf(err) == cloud.NotFound: // Gone or hidden: no evidence either way.
		case err != nil:
			return fmt.Errorf("the disk of VolumeAttachment %s cannot be read (%w)", va.Name, err)
		case len(disk.Holders) == 0 && disk.HoldersInDoubt: // It would look free on a hidden VM too.
		case len(disk.Holders) == 0:
			// A disk that is being detached has no holder whether the VM lives or not.
			proven = proven || va.DeletionTimestamp == nil
		case !disk.Shareable || vm == "" || slices.Contains(disk.Holders, vm):
			return fmt.Errorf("disk %s is still held by %v", disk.ID, disk.Holders)
		}
	}
	if !proven {
		return fmt.Errorf("the node has no disk of %s to prove it by", c.Driver)
	}
	return nil
}

func (c *controller) readDisk(ctx context.Context, va *storagev1.VolumeAttachment) (cloud.Volume, error) {
	spec, err := volumesource.OfAttachment(va, c.Driver, c.pvs.Get)
	if err != nil {
		return cloud.Volume{}, err
	}
	return c.Backend.GetVolume(ctx, cloud.VolumeID(spec.CSI.VolumeHandle))
}
