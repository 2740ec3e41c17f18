package attacherbench

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	driverName   = "disk.csi.azure.com"
	disksPerNode = 16
	// lateComers are the volumes that are attached behind the detaches.
	lateComers = 2
)

// The names and IDs are as long as real ones, since that is what the memory goes on.

func pvName(i int) string         { return fmt.Sprintf("pvc-%036d", i) }
func nodeName(i int) string       { return fmt.Sprintf("worker-pool-a-%06d", i) }
func attachmentName(i int) string { return fmt.Sprintf("csi-%x", sha256.Sum256([]byte(pvName(i)))) }

func volumeID(i int) string {
	return fmt.Sprintf("/subscriptions/%036d/resourceGroups/production-cluster-nodes/providers/Microsoft.Compute/disks/%s", 0, pvName(i))
}

func (r *run) nodes() int { return (r.Attachments + disksPerNode - 1) / disksPerNode }

func inParallel(ctx context.Context, count int, do func(context.Context, int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for i := range count {
		group.Go(func() error { return do(ctx, i) })
	}
	return group.Wait()
}

func (r *run) populate(ctx context.Context) error {
	return errors.Join(
		inParallel(ctx, r.nodes(), r.createCSINode),
		inParallel(ctx, r.Attachments+lateComers, r.createWorkload),
		inParallel(ctx, r.Attachments, r.createAttachment),
	)
}

func (r *run) createCSINode(ctx context.Context, i int) error {
	_, err := r.api.Client.StorageV1().CSINodes().Create(ctx, &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: nodeName(i)},
		Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{
			Name: driverName, NodeID: fmt.Sprintf("%036d@%036d/production-cluster-nodes/%s", i, 0, nodeName(i)),
		}}},
	}, metav1.CreateOptions{})
	return err
}

func (r *run) createAttachment(ctx context.Context, i int) error {
	_, err := r.api.Client.StorageV1().VolumeAttachments().Create(ctx, &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: attachmentName(i)},
		Spec: storagev1.VolumeAttachmentSpec{
			Attacher: driverName, NodeName: nodeName(i % r.nodes()),
			Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: new(pvName(i))},
		},
	}, metav1.CreateOptions{})
	return err
}

func (r *run) createWorkload(ctx context.Context, i int) error {
	core, name := r.api.Client.CoreV1(), fmt.Sprint("database-", i)
	size := corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("10Gi")}
	modes := []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	claim, err := core.PersistentVolumeClaims(metav1.NamespaceDefault).Create(ctx, &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: "data-" + name},
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: modes, Resources: corev1.VolumeResourceRequirements{Requests: size}, VolumeName: pvName(i),
		},
	}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	_, pvErr := core.PersistentVolumes().Create(ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: pvName(i), Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": driverName}},
		Spec: corev1.PersistentVolumeSpec{
			AccessModes: modes, Capacity: size,
			ClaimRef: &corev1.ObjectReference{Kind: "PersistentVolumeClaim", Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
				Driver: driverName, VolumeHandle: volumeID(i), FSType: "ext4",
				VolumeAttributes: map[string]string{
					"skuName": "Premium_LRS", "cachingMode": "None", "requestedsizegib": "10",
					"storage.kubernetes.io/csiProvisionerIdentity": "1700000000000-1234-" + driverName,
				},
			}},
		},
	}, metav1.CreateOptions{})
	_, podErr := core.Pods(claim.Namespace).Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PodSpec{
			NodeName:   nodeName(i % r.nodes()),
			Containers: []corev1.Container{{Name: "database", Image: "database"}},
			Volumes: []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
			}}},
		},
	}, metav1.CreateOptions{})
	return errors.Join(pvErr, podErr)
}
