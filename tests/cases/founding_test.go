package cases

import (
	"maps"
	"os"
	"path/filepath"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	vspheresim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
)

// nodes returns a rig for real node plugins.
func (l *lab) nodes() *rig.Rig {
	berth, err := rig.Build(l.dir)
	must(l.t, err)
	r := &rig.Rig{Berth: berth, Kind: l.kind.Name, Cloud: l.cloud, Dir: l.dir}
	l.t.Cleanup(func() { must(l.t, r.Close()) })
	return r
}

// reportedBy returns the VM with the node ID that its own plugin reports.
func (l *lab) reportedBy(r *rig.Rig, vm sim.VM) sim.VM {
	_, node, err := r.StartNode(l.ctx, vm)
	must(l.t, err)
	vm.NodeID, err = node.ID(l.ctx)
	must(l.t, err)
	return vm
}

func TestNodeWithoutProviderIDIsFoundByItsSerial(t *testing.T) {
	t.Parallel()
	const uuid, serial = "421c7e09-5a33-b1d4-8e60-2f91c70a445b", "VMware-42 1c 7e 09 5a 33 b1 d4-8e 60 2f 91 c7 0a 44 5b\n"
	l := newLab(t, clouds.VSphere(), sim.Options{Guests: true})
	vm, err := l.cloud.(*vspheresim.Cloud).AddVM(vspheresim.VMSpec{Name: "worker", UUID: uuid})
	must(t, err)
	if shown, _ := os.ReadFile(filepath.Join(vm.HostRoot, "sys/class/dmi/id/product_serial")); string(shown) != serial {
		t.Fatalf("the guest shows %q", shown)
	}
	if vm = l.reportedBy(l.nodes(), vm); vm.NodeID != uuid {
		t.Fatalf("the node ID is %s", vm.NodeID)
	}
	kube, lost := l.withKubernetes(), sim.VM{Name: "lost", NodeID: "42000000-0000-4000-8000-000000000001"}
	kube.join(lost, corev1.ConditionTrue)
	kube.join(vm, corev1.ConditionTrue)
	l.restart()
	l.attach(l.create("data"), vm)
}

func TestDatastoreInAClusterIsAcceptedAndAMisspeltFormatIsNot(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.VSphere(), sim.Options{})
	_, err := l.cloud.(*vspheresim.Cloud).AddDatastore(vspheresim.DatastoreSpec{Name: "ds-08", Pod: "Pod1", Bytes: 10 * rig.GiB})
	must(t, err)
	claim := rig.Claim("data")
	claim.Parameters = map[string]string{"datastore": "/Lab/Pod1/ds-08", "diskformat": "zeroedthink"}
	_, err = l.Create(l.ctx, claim)
	wantError(t, err, codes.InvalidArgument, `did you mean "zeroedthick"`, "thin", "eagerzeroedthick")
	l.wantDisks(0)

	claim.Parameters["diskformat"] = "zeroedthick"
	volume, err := l.Create(l.ctx, claim)
	must(t, err)
	info, err := l.cloud.(*vspheresim.Cloud).DiskInfo(l.disk(volume).ID)
	if must(t, err); info.Datastore != "ds-08" {
		t.Fatalf("the disk is %+v", info)
	}
}

func TestRotatedNamesAndAddressesDoNotChooseTheVM(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.VSphere(), sim.Options{Guests: true})
	names, addresses := []string{"k8s-a", "k8s-b", "k8s-c"}, []string{"192.0.2.1", "192.0.2.2", "192.0.2.3"}
	r, volumes := l.nodes(), l.createMany(3)
	var vms []sim.VM
	for n, name := range names {
		vm, err := l.cloud.(*vspheresim.Cloud).AddVM(vspheresim.VMSpec{Name: name, HostName: names[(n+1)%3], IP: addresses[(n+2)%3]})
		must(t, err)
		vms = append(vms, l.reportedBy(r, vm))
	}
	for n, vm := range vms {
		_, err := l.Attach(l.ctx, volumes[n], cloud.NodeID(vm.Name))
		wantError(t, err, codes.NotFound)
		l.attach(volumes[n], vm)
	}
}

func TestEveryStageFindsTheSameDiskFromItsLUN(t *testing.T) {
	t.Parallel()
	testenv.RequireRoot(t)
	l := newLab(t, clouds.Azure(), sim.Options{Guests: true})
	r, vm, volumes := l.nodes(), l.vms[0], l.createMany(2)
	plugin, node, err := r.StartNode(l.ctx, vm)
	must(t, err)
	slots := make([]cloud.PublishContext, len(volumes))
	marker := func(volume rig.Volume) string { return filepath.Join(node.TargetPath(volume), "id") }
	for n, volume := range volumes {
		slots[n] = l.attach(volume, vm)
		must(t, node.Mount(l.ctx, volume, slots[n]))
		must(t, os.WriteFile(marker(volume), []byte(volume.ID), 0o600))
	}
	volume, slot := volumes[1], slots[1]
	mountFrom := func(slot cloud.PublishContext) {
		t.Helper()
		must(t, node.Mount(l.ctx, volume, slot))
		if id, err := os.ReadFile(marker(volume)); string(id) != string(volume.ID) {
			t.Fatalf("%v led to %q, %v", slot, id, err)
		}
	}
	restartPlugin := func() {
		plugin.Kill()
		plugin, node, err = r.StartNode(l.ctx, vm)
		must(t, err)
	}

	restartPlugin()
	mountFrom(nil)
	for _, given := range []cloud.PublishContext{slot, {"LUN": ""}, nil, {"LUN": "/dev/disk/azure/scsi1/lun1"}} {
		must(t, node.Unmount(l.ctx, volume))
		mountFrom(given)
	}

	guest, file := l.cloud.(*azuresim.Cloud).Guest(vm.ID), l.disk(volume).File
	before := guest.DevicePath(file)
	must(t, node.Unmount(l.ctx, volumes[0]))
	must(t, node.Unmount(l.ctx, volume))
	must(t, guest.Reboot())
	restartPlugin()
	mountFrom(slot)
	if guest.DevicePath(file) == before {
		t.Fatalf("the reboot did not rename %s", before)
	}
	if again := l.attach(volume, vm); !maps.Equal(again, slot) {
		t.Fatalf("the publish context went from %v to %v", slot, again)
	}
}
