package failover

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	corelisters "k8s.io/client-go/listers/core/v1"

	"github.com/berth-csi/berth/internal/sim/clouds"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

func TestUnregisteredDiskDoesNotProveThatAHiddenVMIsDeleted(t *testing.T) {
	c := &cluster{T: t}
	c.open(clouds.VSphere(), 1)
	vm := c.cloud.VMs()[0]
	disk, err := c.cloud.(*vcsim.Cloud).CreateVMDK(vcsim.SharedDatastore, "kubevols/a.vmdk", 1<<20)
	c.check(err)
	c.check(c.cloud.Attach(disk.ID, vm.ID))
	c.check(c.cloud.SetPower(vm.ID, cloud.PoweredOff))
	c.check(c.cloud.HideVM(vm.ID, true))

	attachment := &storagev1.VolumeAttachment{Status: storagev1.VolumeAttachmentStatus{Attached: true}}
	attachment.Spec.Attacher = driver
	attachment.Spec.Source.InlineVolumeSpec = &corev1.PersistentVolumeSpec{PersistentVolumeSource: corev1.PersistentVolumeSource{
		CSI: &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: string(disk.ID)},
	}}
	examiner := &controller{Options: Options{Backend: c.backend, Driver: driver}, pvs: corelisters.NewPersistentVolumeLister(nil)}
	if err := examiner.proveDeleted(t.Context(), "", []*storagev1.VolumeAttachment{attachment}); err == nil || !strings.Contains(err.Error(), "no disk") {
		t.Errorf("got %v, want no proof", err)
	}
}
