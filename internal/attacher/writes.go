package attacher

import (
	"context"
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/component-helpers/storage/volume"

	"github.com/berth-csi/berth/internal/volumesource"
)

// metadataPatch is a strategic merge patch, which leaves others' finalizers alone.
// UID keeps it from a later object of the same name.
type metadataPatch struct {
	UID              types.UID         `json:"uid"`
	ResourceVersion  string            `json:"resourceVersion,omitempty"`
	Annotations      map[string]string `json:"annotations,omitempty"`
	AddFinalizers    []string          `json:"finalizers,omitempty"`
	RemoveFinalizers []string          `json:"$deleteFromPrimitiveList/finalizers,omitempty"`
}

func (p metadataPatch) encode() []byte {
	text, _ := json.Marshal(map[string]metadataPatch{"metadata": p}) // Strings always marshal.
	return text
}

// patchStep is one step of a JSON patch, which replaces maps where a merge would
// keep their old keys.
type patchStep struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	Value any    `json:"value"`
}

func (c *controller) patchAttachment(ctx context.Context, name string, patch metadataPatch) (*storagev1.VolumeAttachment, error) {
	va, err := c.client.StorageV1().VolumeAttachments().Patch(ctx, name, types.StrategicMergePatchType, patch.encode(), metav1.PatchOptions{})
	return va, writeFailure(name, err)
}

func (c *controller) patchStatus(ctx context.Context, va *storagev1.VolumeAttachment, steps ...patchStep) error {
	patch, err := json.Marshal(append([]patchStep{{"test", "/metadata/uid", va.UID}}, steps...))
	if err != nil {
		return err
	}
	_, err = c.client.StorageV1().VolumeAttachments().Patch(ctx, va.Name, types.JSONPatchType, patch, metav1.PatchOptions{}, "status")
	return writeFailure(va.Name, err)
}

func writeFailure(name string, err error) error {
	if apierrors.IsNotFound(err) {
		return errObsolete
	}
	return apiFailure("update VolumeAttachment "+name, err)
}

func (c *controller) setStatus(ctx context.Context, va *storagev1.VolumeAttachment, status storagev1.VolumeAttachmentStatus) error {
	return c.patchStatus(ctx, va, patchStep{"add", "/status", status})
}

// record writes the finalizer and the target, provided that va is the live copy.
func (c *controller) record(ctx context.Context, va *storagev1.VolumeAttachment, to target) (*storagev1.VolumeAttachment, error) {
	return c.patchAttachment(ctx, va.Name, metadataPatch{
		UID: va.UID, ResourceVersion: va.ResourceVersion, AddFinalizers: []string{c.caches.finalizer},
		Annotations: map[string]string{volumesource.NodeIDAnnotation: to.nodeID, c.caches.volumeIDAnnotation: to.volumeID},
	})
}

// markDetached removes the finalizer first, which usually ends the object and
// leaves no status to write.
func (c *controller) markDetached(ctx context.Context, va *storagev1.VolumeAttachment) error {
	va, err := c.patchAttachment(ctx, va.Name, metadataPatch{UID: va.UID, RemoveFinalizers: []string{c.caches.finalizer}})
	if err != nil || len(va.Finalizers) == 0 {
		return err
	}
	return c.setStatus(ctx, va, storagev1.VolumeAttachmentStatus{})
}

func (c *controller) patchPV(ctx context.Context, name string, patch metadataPatch) error {
	_, err := c.client.CoreV1().PersistentVolumes().Patch(ctx, name, types.StrategicMergePatchType, patch.encode(), metav1.PatchOptions{})
	return apiFailure("update PersistentVolume "+name, err)
}

// protectPV keeps the PV until its last detach.
func (c *controller) protectPV(ctx context.Context, va *storagev1.VolumeAttachment) error {
	if pvName(va) == "" {
		return nil
	}
	pv, err := c.caches.pvs.Get(pvName(va))
	switch {
	case err != nil:
		return apiFailure("read PersistentVolume "+pvName(va), err)
	case pv.DeletionTimestamp != nil:
		return fmt.Errorf("PersistentVolume %s is being deleted, so it is not attached; to keep the disk, set its reclaim policy to Retain and make a new PersistentVolume for it", pv.Name)
	case c.caches.protected(pv):
		return nil
	}
	return c.patchPV(ctx, pv.Name, metadataPatch{UID: pv.UID, AddFinalizers: []string{c.caches.finalizer}})
}

// releasable is true of a PV that no attachment needs, and that is being deleted
// or has gone back to its in-tree plugin.
func (c *controller) releasable(pv *corev1.PersistentVolume) bool {
	handedBack := pv.Spec.CSI == nil && pv.Annotations[volume.AnnMigratedTo] != c.Driver
	return c.caches.protected(pv) && (pv.DeletionTimestamp != nil || handedBack) && len(c.caches.attachmentsBy(byPV, pv.Name)) == 0
}

func (c *controller) release(ctx context.Context, name string) {
	if pv, err := c.caches.pvs.Get(name); err == nil && c.releasable(pv) {
		err := c.patchPV(ctx, name, metadataPatch{UID: pv.UID, RemoveFinalizers: []string{c.caches.finalizer}})
		if err != nil && !apierrors.IsNotFound(err) {
			c.Logger.Warn("cannot remove the finalizer", "volume", name, "error", err)
			c.releases.AddRateLimited(name)
			return
		}
	}
	c.releases.Forget(name)
}
