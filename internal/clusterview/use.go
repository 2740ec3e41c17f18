package clusterview

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"

	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller"
)

// Node implements controller.Cluster.
func (v *View) Node(ids []cloud.NodeID) controller.NodeUse {
	var use controller.NodeUse
	for _, name := range v.namesOf(ids) {
		if node, err := v.nodes.Get(name); err == nil {
			v.addNode(&use, node)
		}
		attachments, _ := v.attachmentIndex.ByIndex(byNodeName, name) // The index exists.
		for _, attachment := range attachments {
			// One whose PV is unknown has no slot to keep, and ConfirmNode is strict about it.
			_ = v.addAttachment(&use, attachment.(*storagev1.VolumeAttachment), v.volumes.Get)
		}
	}
	return use
}

// ConfirmNode implements controller.Cluster. VolumeAttachments cannot be listed by
// node, so it reads them all; it is asked only before a stray disk is taken.
func (v *View) ConfirmNode(ctx context.Context, ids []cloud.NodeID) (controller.NodeUse, error) {
	var use controller.NodeUse
	names := v.namesOf(ids)
	for _, name := range names {
		node, err := v.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return use, err
		}
		v.addNode(&use, node)
	}
	getPV := func(name string) (*corev1.PersistentVolume, error) {
		return v.client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
	}
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		return v.client.StorageV1().VolumeAttachments().List(ctx, options)
	})
	err := pages.EachListItem(ctx, metav1.ListOptions{}, func(object runtime.Object) error {
		if attachment := object.(*storagev1.VolumeAttachment); slices.Contains(names, attachment.Spec.NodeName) {
			return v.addAttachment(&use, attachment, getPV)
		}
		return nil
	})
	return use, err
}

// namesOf returns the nodes that registered under any of the IDs. There are two
// when a VM has joined again under a new name and its old Node remains.
func (v *View) namesOf(ids []cloud.NodeID) []string {
	var names []string
	for _, id := range ids {
		found, _ := v.csiNodeIndex.IndexKeys(byNodeID, strings.ToLower(string(id))) // The index exists.
		names = append(names, found...)
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

func (v *View) addNode(use *controller.NodeUse, node *corev1.Node) {
	ready := slices.ContainsFunc(node.Status.Conditions, func(condition corev1.NodeCondition) bool {
		return condition.Type == corev1.NodeReady && condition.Status == corev1.ConditionTrue
	})
	use.Ready = ready && (use.Ready || use.Name == "")
	use.Name = node.Name
	prefixes := []string{"kubernetes.io/csi/" + v.driver + "^", "kubernetes.io/azure-disk/", "kubernetes.io/vsphere-volume/"}
	for _, volume := range node.Status.VolumesInUse {
		for _, prefix := range prefixes {
			if id, ok := strings.CutPrefix(string(volume), prefix); ok {
				use.InUse = append(use.InUse, cloud.VolumeID(id))
			}
		}
	}
}

func (v *View) addAttachment(use *controller.NodeUse, attachment *storagev1.VolumeAttachment, getPV func(string) (*corev1.PersistentVolume, error)) error {
	spec, err := volumesource.OfAttachment(attachment, v.driver, getPV)
	if errors.Is(err, volumesource.ErrOtherDriver) {
		return nil
	} else if err != nil {
		return fmt.Errorf("VolumeAttachment %s: %w", attachment.Name, err)
	}
	if use.Attachments == nil {
		use.Attachments = map[cloud.VolumeID]cloud.PublishContext{}
	}
	use.Attachments[cloud.VolumeID(spec.CSI.VolumeHandle)] = attachment.Status.AttachmentMetadata
	return nil
}
