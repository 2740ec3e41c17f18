package attacher

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/berth-csi/berth/internal/reconcile"
	"github.com/berth-csi/berth/internal/volumesource"
)

// The reasons of the events on claims and pods.
const (
	ReasonAttachFailed = "AttachFailed"
	ReasonDetachFailed = "DetachFailed"
)

// announce tells the claim, and the pods that the failure holds up: for an attach
// those on the node, and for a detach those that wait anywhere.
func (c *controller) announce(ctx context.Context, op operation, va *storagev1.VolumeAttachment, f failure) error {
	reason, action := ReasonAttachFailed, "attach the volume to"
	affected := fields.OneTermEqualSelector("spec.nodeName", va.Spec.NodeName)
	if op == opDetach {
		reason, action = ReasonDetachFailed, "detach the volume from"
		affected = fields.OneTermEqualSelector("status.phase", string(corev1.PodPending))
	}
	message := reconcile.Shorten(fmt.Sprintf("Cannot %s node %s: %s (VolumeAttachment %s)", action, va.Spec.NodeName, f.message, va.Name))

	claim, namespace := c.claimOf(va), metav1.NamespaceAll
	if claim != nil {
		namespace = claim.Namespace
		c.events.Event(claim, corev1.EventTypeWarning, reason, message)
	} else if va.Spec.Source.InlineVolumeSpec == nil {
		return nil
	}
	// Failures are rare, so a list from the API server's cache costs less than a watch.
	pods, err := c.client.CoreV1().Pods(namespace).List(ctx, metav1.ListOptions{FieldSelector: affected.String(), ResourceVersion: "0"})
	if err != nil {
		return apiFailure("list pods", err)
	}
	for _, pod := range pods.Items {
		if c.uses(&pod, claim, va.Spec.Source.InlineVolumeSpec) {
			c.events.Event(&pod, corev1.EventTypeWarning, reason, message)
		}
	}
	return nil
}

func (c *controller) claimOf(va *storagev1.VolumeAttachment) *corev1.ObjectReference {
	pv, err := c.caches.pvs.Get(pvName(va))
	if err != nil || pv.Spec.ClaimRef == nil {
		return nil
	}
	ref := pv.Spec.ClaimRef
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: ref.Namespace, Name: ref.Name, UID: ref.UID}
}

// uses reports whether the pod has the claim or, if that is nil, the inline volume.
func (c *controller) uses(pod *corev1.Pod, claim *corev1.ObjectReference, inline *corev1.PersistentVolumeSpec) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(volume corev1.Volume) bool {
		if claim != nil {
			return volumesource.ClaimName(pod, &volume) == claim.Name
		}
		spec, err := volumesource.OfInline(&volume, pod.Namespace, c.Driver)
		return err == nil && inline.CSI != nil && spec.CSI.VolumeHandle == inline.CSI.VolumeHandle
	})
}
