package attacher

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/accessmodes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/volumesource"
)

// errObsolete means that the cache was behind, and the task is no longer wanted.
var errObsolete = errors.New("no longer wanted")

func (c *controller) attach(ctx context.Context, a attempt, va *storagev1.VolumeAttachment) error {
	request, err := c.publishRequest(ctx, va)
	if err != nil {
		return err
	}
	if err := c.protectPV(ctx, va); err != nil {
		return err
	}
	to := target{request.GetVolumeId(), request.GetNodeId()}
	if va, err = c.declare(ctx, a, va, to, request.GetSecrets()); err != nil {
		return err
	}

	var publishContext map[string]string
	a.unslotted(func() { publishContext, err = c.driver.publish(ctx, request) })
	if err != nil {
		return err
	}
	if c.caches.recorded(va) != to {
		if _, err := c.record(ctx, va, to); err != nil {
			return err
		}
	}
	return c.setStatus(ctx, va, storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: publishContext})
}

// declare returns the live VolumeAttachment, once it has the finalizer and names
// the target. One that is already attached keeps its old record until the Publish
// has succeeded, since the disk may well still be there.
func (c *controller) declare(ctx context.Context, a attempt, va *storagev1.VolumeAttachment, to target, secrets map[string]string) (*storagev1.VolumeAttachment, error) {
	if c.caches.recorded(va).nodeID == "" {
		return c.record(ctx, va, to)
	}
	va, err := c.confirm(ctx, a.task)
	if err != nil {
		return nil, err
	}
	earlier := c.caches.recorded(va)
	if c.caches.protected(va) && (earlier == to || va.Status.Attached) {
		return va, nil
	}
	earlier.volumeID = cmp.Or(earlier.volumeID, to.volumeID)
	if !va.Status.Attached && earlier.nodeID != "" && earlier.folded() != to.folded() {
		if err := c.undo(ctx, a, earlier, secrets); err != nil {
			return nil, err
		}
	}
	return c.record(ctx, va, to)
}

// undo takes back an earlier try at another VM, which may have landed. A refusal
// does not stop the attach: the old ID may have been nonsense, and the driver
// allows no second holder anyway.
func (c *controller) undo(ctx context.Context, a attempt, earlier target, secrets map[string]string) (err error) {
	a.unslotted(func() { err = c.driver.unpublish(ctx, earlier, secrets) })
	if err == nil || describe(err).passing {
		return err
	}
	c.Logger.Warn("cannot detach from the node's earlier ID", "volume", earlier.volumeID, "node", earlier.nodeID, "error", err)
	return nil
}

// confirm reads the VolumeAttachment live. Acting on an old copy, as after a change
// of leader, could detach a disk that a new VolumeAttachment of that name has in use.
func (c *controller) confirm(ctx context.Context, t task) (*storagev1.VolumeAttachment, error) {
	va, err := c.client.StorageV1().VolumeAttachments().Get(ctx, t.name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err), err == nil && !c.stillWanted(t, va):
		return nil, errObsolete
	case err != nil:
		return nil, apiFailure("read VolumeAttachment "+t.name, err)
	}
	return va, nil
}

func (c *controller) publishRequest(ctx context.Context, va *storagev1.VolumeAttachment) (*csi.ControllerPublishVolumeRequest, error) {
	spec, err := c.caches.source(va)
	if apierrors.IsNotFound(err) {
		return nil, passing("PersistentVolume %s does not exist; create it again, or delete the pod", pvName(va))
	} else if err != nil {
		return nil, err
	}
	capability, err := c.capability(spec)
	if err != nil {
		return nil, fmt.Errorf("volume %s has access modes %v: %w; correct them in the PersistentVolume", spec.CSI.VolumeHandle, spec.AccessModes, err)
	}
	nodeID := c.caches.nodeID(va.Spec.NodeName)
	if nodeID == "" {
		return nil, c.unregistered(va)
	}
	secrets, err := c.secrets(ctx, spec)
	if err != nil {
		return nil, err
	}
	return &csi.ControllerPublishVolumeRequest{
		VolumeId: spec.CSI.VolumeHandle, NodeId: nodeID, VolumeCapability: capability,
		Readonly: spec.CSI.ReadOnly && c.abilities.readOnly, Secrets: secrets, VolumeContext: spec.CSI.VolumeAttributes,
	}, nil
}

func (c *controller) unregistered(va *storagev1.VolumeAttachment) error {
	return passing("driver %s is not registered on node %s (its CSINode has no such entry); check that the node plugin runs there", c.Driver, va.Spec.NodeName)
}

func (c *controller) capability(spec *corev1.PersistentVolumeSpec) (*csi.VolumeCapability, error) {
	mode, err := accessmodes.ToCSIAccessMode(spec.AccessModes, c.abilities.singleNodeMultiWriter)
	if err != nil {
		return nil, err
	}
	capability := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode}}
	if spec.VolumeMode != nil && *spec.VolumeMode == corev1.PersistentVolumeBlock {
		capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	} else {
		capability.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{
			FsType: cmp.Or(spec.CSI.FSType, c.DefaultFSType), MountFlags: spec.MountOptions,
		}}
	}
	return capability, nil
}

// secrets are read for every call, so that a rotation is seen at once.
func (c *controller) secrets(ctx context.Context, spec *corev1.PersistentVolumeSpec) (map[string]string, error) {
	ref := spec.CSI.ControllerPublishSecretRef
	if ref == nil {
		return nil, nil
	}
	secret, err := c.client.CoreV1().Secrets(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("Secret %s/%s, the controllerPublishSecretRef of volume %s, does not exist; create it", ref.Namespace, ref.Name, spec.CSI.VolumeHandle)
	} else if err != nil {
		return nil, apiFailure("read Secret "+ref.Namespace+"/"+ref.Name, err)
	}
	values := make(map[string]string, len(secret.Data))
	for key, value := range secret.Data {
		values[key] = string(value)
	}
	return values, nil
}

func (c *controller) detach(ctx context.Context, a attempt) error {
	va, err := c.confirm(ctx, a.task)
	if err != nil {
		return err
	}
	from, secrets, err := c.unpublishRequest(ctx, va)
	if err != nil {
		return err
	}
	a.unslotted(func() { err = c.driver.unpublish(ctx, from, secrets) })
	if err != nil {
		return err
	}
	return c.markDetached(ctx, va)
}

// unpublishRequest prefers what was recorded at attach: the node's name may have
// passed to another VM since, and the Node, CSINode and PV may be gone.
func (c *controller) unpublishRequest(ctx context.Context, va *storagev1.VolumeAttachment) (target, map[string]string, error) {
	from := c.caches.recorded(va)
	// An empty node ID would mean every node.
	if from.nodeID = cmp.Or(from.nodeID, c.caches.nodeID(va.Spec.NodeName)); from.nodeID == "" {
		return target{}, nil, passing("VolumeAttachment %s records no node ID, and driver %s is not registered on node %s; put the ID in its annotation %s",
			va.Name, c.Driver, va.Spec.NodeName, volumesource.NodeIDAnnotation)
	}
	spec, err := c.caches.source(va)
	switch {
	case err != nil && from.volumeID != "":
		return from, nil, nil
	case err != nil:
		return target{}, nil, fmt.Errorf("%w; to detach without it, put the volume's handle in the annotation %s of VolumeAttachment %s", err, c.caches.volumeIDAnnotation, va.Name)
	}
	from.volumeID = cmp.Or(from.volumeID, spec.CSI.VolumeHandle)
	secrets, err := c.secrets(ctx, spec)
	return from, secrets, err
}
