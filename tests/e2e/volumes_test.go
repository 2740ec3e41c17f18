//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/berth-csi/berth/internal/sim"
)

var volumeSnapshots = schema.GroupVersionResource{Group: "snapshot.storage.k8s.io", Version: "v1", Resource: "volumesnapshots"}

// movableClass is the example class whose disks reach both zones.
func movableClass() string { return byCloud("berth-zrs", "berth") }

// createClass makes a class that waits for the first consumer, and returns its name.
func (s *scenario) createClass(parameters map[string]string) string {
	s.Helper()
	classes := cluster.Client.StorageV1().StorageClasses()
	class, err := classes.Create(s.ctx, &storagev1.StorageClass{
		ObjectMeta:  metav1.ObjectMeta{GenerateName: s.namespace + "-"},
		Provisioner: cluster.Kind.Driver(), Parameters: parameters,
		VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer), AllowVolumeExpansion: new(true),
	}, metav1.CreateOptions{})
	s.must(err)
	s.Cleanup(func() { s.must(classes.Delete(s.ctx, class.Name, metav1.DeleteOptions{})) })
	return class.Name
}

// newClaim describes a claim of 1 GiB.
func newClaim(name, class string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &class,
			AccessModes:      []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			Resources:        corev1.VolumeResourceRequirements{Requests: storage("1Gi")},
		},
	}
}

func storage(size string) corev1.ResourceList {
	return corev1.ResourceList{corev1.ResourceStorage: resource.MustParse(size)}
}

func (s *scenario) createClaim(claim *corev1.PersistentVolumeClaim) {
	s.Helper()
	_, err := cluster.Client.CoreV1().PersistentVolumeClaims(s.namespace).Create(s.ctx, claim, metav1.CreateOptions{})
	s.must(err)
}

func (s *scenario) claim(name string) *corev1.PersistentVolumeClaim {
	s.Helper()
	claim, err := cluster.Client.CoreV1().PersistentVolumeClaims(s.namespace).Get(s.ctx, name, metav1.GetOptions{})
	s.must(err)
	return claim
}

// createStatic makes a volume named after a disk that exists, and a claim for it.
// The volume counts as provisioned, so the disk is deleted with the claim.
func (s *scenario) createStatic(claimName string, disk sim.Disk, provisioner string, source corev1.PersistentVolumeSource) {
	s.Helper()
	claim := newClaim(claimName, "")
	claim.Spec.VolumeName = disk.Name
	_, err := cluster.Client.CoreV1().PersistentVolumes().Create(s.ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: claim.Spec.VolumeName, Annotations: map[string]string{"pv.kubernetes.io/provisioned-by": provisioner}},
		Spec: corev1.PersistentVolumeSpec{
			AccessModes: claim.Spec.AccessModes, Capacity: claim.Spec.Resources.Requests,
			PersistentVolumeReclaimPolicy: corev1.PersistentVolumeReclaimDelete, PersistentVolumeSource: source,
			ClaimRef: &corev1.ObjectReference{Namespace: s.namespace, Name: claimName},
		},
	}, metav1.CreateOptions{})
	s.must(err)
	s.createClaim(claim)
}

// volume returns the volume that a claim is bound to.
func (s *scenario) volume(claim string) *corev1.PersistentVolume {
	s.Helper()
	volume, err := cluster.Client.CoreV1().PersistentVolumes().Get(s.ctx, s.claim(claim).Spec.VolumeName, metav1.GetOptions{})
	s.must(err)
	return volume
}

func (s *scenario) volumes() []corev1.PersistentVolume {
	s.Helper()
	all, err := cluster.Client.CoreV1().PersistentVolumes().List(s.ctx, metav1.ListOptions{})
	s.must(err)
	return slices.DeleteFunc(all.Items, func(volume corev1.PersistentVolume) bool {
		return volume.Spec.ClaimRef == nil || volume.Spec.ClaimRef.Namespace != s.namespace
	})
}

func (s *scenario) attachments(volume string) []storagev1.VolumeAttachment {
	s.Helper()
	all, err := cluster.Client.StorageV1().VolumeAttachments().List(s.ctx, metav1.ListOptions{})
	s.must(err)
	return slices.DeleteFunc(all.Items, func(attachment storagev1.VolumeAttachment) bool {
		name := attachment.Spec.Source.PersistentVolumeName
		return name == nil || *name != volume
	})
}

// disksOf returns the cloud's disks that are named after a volume.
func disksOf(volume string) []sim.Disk {
	return slices.DeleteFunc(cluster.Cloud.Disks(), func(disk sim.Disk) bool { return !strings.Contains(disk.Name, volume) })
}

// disk returns the true state of a claim's disk, of which there must be exactly one.
func (s *scenario) disk(claim string) sim.Disk {
	s.Helper()
	disks := disksOf(s.volume(claim).Name)
	if len(disks) != 1 {
		s.Fatalf("claim %s has the disks %v, want one", claim, disks)
	}
	return disks[0]
}

// expectHolder fails unless a claim's disk is on that node's VM and no other.
func (s *scenario) expectHolder(claim, node string) {
	s.Helper()
	holders := s.disk(claim).Holders
	if _, held := holders[cluster.Node(node).VM().ID]; !held || len(holders) != 1 {
		s.Fatalf("the disk of claim %s is on %v, want only on %s", claim, holders, node)
	}
}

func (s *scenario) awaitDetached(claim string) {
	s.Helper()
	s.eventually(func() error {
		if left := s.attachments(s.volume(claim).Name); len(left) > 0 {
			return fmt.Errorf("claim %s still has an attachment: %+v", claim, left[0].Status)
		}
		return nil
	})
	if holders := s.disk(claim).Holders; len(holders) > 0 {
		s.Fatalf("claim %s has no attachment, but its disk is on %v", claim, holders)
	}
}

func (s *scenario) checkGone(volume corev1.PersistentVolume) error {
	if err := gone(cluster.Client.CoreV1().PersistentVolumes().Get(s.ctx, volume.Name, metav1.GetOptions{})); err != nil {
		return err
	}
	if err := gone(cluster.Client.CoreV1().PersistentVolumeClaims(s.namespace).Get(s.ctx, volume.Spec.ClaimRef.Name, metav1.GetOptions{})); err != nil {
		return err
	}
	if attachments, disks := s.attachments(volume.Name), disksOf(volume.Name); len(attachments)+len(disks) > 0 {
		return fmt.Errorf("volume %s has left %d attachments and the disks %v", volume.Name, len(attachments), disks)
	}
	return nil
}

// takeSnapshot uses the example class, and waits until the snapshot is ready.
func (s *scenario) takeSnapshot(name, claim string) {
	s.Helper()
	s.apply(`
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshot
metadata: {name: %s}
spec: {volumeSnapshotClassName: berth, source: {persistentVolumeClaimName: %s}}`, name, claim)
	s.kubectl("wait", "volumesnapshot/"+name, "--for=jsonpath={.status.readyToUse}=true", "--timeout=2m")
}

func fromSnapshot(name string) *corev1.TypedLocalObjectReference {
	return &corev1.TypedLocalObjectReference{APIGroup: &volumeSnapshots.Group, Kind: "VolumeSnapshot", Name: name}
}
