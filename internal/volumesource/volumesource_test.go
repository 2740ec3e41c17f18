package volumesource

import (
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
)

const azure, vsphere = "disk.csi.azure.com", "csi.vsphere.vmware.com"

func TestInTreePVBelongsToItsSuccessorOnly(t *testing.T) {
	pv := &corev1.PersistentVolume{}
	pv.Spec.AzureDisk = &corev1.AzureDiskVolumeSource{DataDiskURI: "/disks/a", CachingMode: new(corev1.AzureDataDiskCachingNone)}
	spec, err := OfPV(pv, azure)
	if err != nil || spec.CSI.VolumeHandle != "/disks/a" || spec.CSI.VolumeAttributes["cachingmode"] != "None" || pv.Spec.CSI != nil {
		t.Errorf("got %v, %v from %v", spec, err, pv)
	}
	if _, err := OfPV(pv, vsphere); !errors.Is(err, ErrOtherDriver) {
		t.Errorf("for the other driver: %v", err)
	}
	pv.Spec.AzureDisk.Kind = new(corev1.AzureSharedBlobDisk)
	if _, err := OfPV(pv, azure); err == nil || errors.Is(err, ErrOtherDriver) {
		t.Errorf("for an unmanaged disk: %v", err)
	}
}

func TestInlineVolumeWithAPolicyDoesNotPanic(t *testing.T) {
	volume := &corev1.Volume{Name: "data"}
	volume.VsphereVolume = &corev1.VsphereVirtualDiskVolumeSource{VolumePath: "[ds] a.vmdk"}
	if spec, err := OfInline(volume, "default", vsphere); err != nil || spec.CSI.VolumeHandle != "[ds] a.vmdk" {
		t.Errorf("got %v, %v", spec, err)
	}
	volume.VsphereVolume.StoragePolicyName = "gold"
	if _, err := OfInline(volume, "default", vsphere); err == nil || !strings.Contains(err.Error(), "inline volume data") {
		t.Errorf("got %v", err)
	}
}

func TestAttachmentNeedsExactlyOneSoundSource(t *testing.T) {
	errAbsent := errors.New("absent")
	getPV := func(string) (*corev1.PersistentVolume, error) { return nil, errAbsent }
	for text, source := range map[string]storagev1.VolumeAttachmentSource{
		"either":        {},
		"must have":     {PersistentVolumeName: new("pv"), InlineVolumeSpec: &corev1.PersistentVolumeSpec{}},
		"no CSI source": {InlineVolumeSpec: &corev1.PersistentVolumeSpec{}},
		"pv: absent":    {PersistentVolumeName: new("pv")},
	} {
		attachment := &storagev1.VolumeAttachment{Spec: storagev1.VolumeAttachmentSpec{Attacher: azure, Source: source}}
		if _, err := OfAttachment(attachment, azure, getPV); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want %q", err, text)
		}
	}
}

func TestInTreeClassIsTranslated(t *testing.T) {
	class := &storagev1.StorageClass{Provisioner: "kubernetes.io/vsphere-volume", Parameters: map[string]string{"diskformat": "thin"}}
	got, err := OfClass(class, vsphere)
	if err != nil || got.Parameters["diskformat-migrationparam"] != "thin" || len(class.Parameters) != 1 {
		t.Errorf("got %v, %v from %v", got, err, class)
	}
	if _, err := OfClass(class, azure); !errors.Is(err, ErrOtherDriver) {
		t.Errorf("for the other driver: %v", err)
	}
}
