package cases

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

func TestDetachFromADeletedVMEndsAndTheDiskMovesOn(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volumes := l.createMany(2)
		l.attach(volumes[0], l.vms[0])
		l.attach(volumes[1], l.vms[0])
		must(t, l.cloud.DeleteVM(l.vms[0].ID))
		// The first controller remembers the VM, and the second has to search for it.
		for _, volume := range volumes {
			must(t, l.Detach(l.ctx, volume, l.vms[0].NodeID))
			l.attach(volume, l.vms[1])
			must(t, l.Detach(l.ctx, volume, l.vms[0].NodeID))
			l.wantHolders(volume, l.vms[1])
			l.restart()
		}
	})
}

func TestVMThatCannotBeSeenDoesNotProveADetach(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volume, vm := l.create("data"), l.vms[0]
		l.attach(volume, vm)
		must(t, l.cloud.HideVM(vm.ID, true))
		for range 2 {
			if err := l.Detach(l.ctx, volume, vm.NodeID); err == nil || status.Code(err) == codes.NotFound {
				t.Fatalf("got %v while the disk is attached", err)
			}
			if _, err := l.Attach(l.ctx, volume, l.vms[1].NodeID); err == nil {
				t.Fatal("the disk was given to a second VM")
			}
			l.restart()
		}
		must(t, l.cloud.HideVM(vm.ID, false))
		must(t, l.Detach(l.ctx, volume, vm.NodeID))
		l.wantHolders(volume)
	})
}

func TestInTreeDiskOfAVMThatIsNotFoundIsDetachedOnlyOnProof(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.VSphere(), sim.Options{VMs: 3})
	var volumes []rig.Volume
	for _, vm := range l.vms {
		disk, err := l.cloud.(*vcsim.Cloud).CreateVMDK(vcsim.SharedDatastore, "kubevols/"+vm.Name+".vmdk", rig.GiB)
		must(t, err)
		must(t, l.cloud.Attach(disk.ID, vm.ID))
		volumes = append(volumes, rig.Volume{ID: cloud.VolumeID(disk.ID)})
	}
	hidden, emptied, destroyed := l.vms[0], l.vms[1], l.vms[2]
	// A VM that is off holds no file lock, so nothing that can be read tells of it.
	must(t, l.cloud.SetPower(hidden.ID, cloud.PoweredOff))
	must(t, l.cloud.HideVM(hidden.ID, true))
	must(t, l.cloud.Detach(cloud.DiskID(volumes[1].ID), emptied.ID))
	must(t, l.cloud.DeleteVM(emptied.ID))
	must(t, l.cloud.DeleteVM(destroyed.ID))

	remove := l.cloud.Faults().Inject(sim.Fault{Kind: sim.ServerError, Operation: sim.UpdateDisk})
	wantError(t, l.Detach(l.ctx, volumes[0], hidden.NodeID), codes.Unavailable, "register")
	remove()
	for range 2 {
		wantError(t, l.Detach(l.ctx, volumes[0], hidden.NodeID), codes.Unavailable, string(hidden.ID))
		must(t, l.Detach(l.ctx, volumes[1], emptied.NodeID))
		must(t, l.Detach(l.ctx, volumes[2], destroyed.NodeID))
		l.restart()
	}
	must(t, l.cloud.HideVM(hidden.ID, false))
	must(t, l.Detach(l.ctx, volumes[0], hidden.NodeID))
	for _, disk := range l.cloud.Disks() {
		if len(disk.Holders) > 0 {
			t.Errorf("%s still has the holders %v", disk.ID, disk.Holders)
		}
	}
}

func TestStaleReadOfAVMProvesNeitherDetachNorAttach(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.Azure(), sim.Options{})
	volume, vm := l.create("data"), l.vms[0]
	l.cloud.Faults().Inject(sim.Fault{Kind: sim.StaleRead, Operation: sim.ReadVM})
	must(t, l.cloud.Attach(l.disk(volume).ID, vm.ID))
	if l.Detach(l.ctx, volume, vm.NodeID) == nil {
		l.wantHolders(volume)
	} else {
		must(t, l.cloud.Detach(l.disk(volume).ID, vm.ID))
	}
	if _, err := l.Attach(l.ctx, volume, vm.NodeID); err == nil {
		l.wantHolders(volume, vm)
	}
	if l.cloud.Faults().Struck(sim.StaleRead) < 2 {
		t.Fatal("the reads were not stale")
	}
}

func TestVMRebuiltUnderItsNameIsNotTakenForTheOldOne(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volume, old := l.create("data"), l.vms[0]
		l.attach(volume, old)
		rebuilt, err := l.cloud.RebuildVM(old.ID)
		must(t, err)
		_, err = l.Attach(l.ctx, volume, old.NodeID)
		wantError(t, err, codes.NotFound, string(old.UUID))

		l.attach(volume, rebuilt)
		must(t, l.Detach(l.ctx, volume, old.NodeID))
		l.wantHolders(volume, rebuilt)
	})
}

func TestFailedLookUpIsNeverSuccessOrNotFound(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volume, vm := l.create("data"), l.vms[0]
		l.attach(volume, vm)
		l.restart()
		l.cloud.Faults().Inject(sim.Fault{Kind: sim.ServerError})
		for _, err := range atOnce(3, func(n int) (err error) {
			switch n {
			case 0:
				return l.Detach(l.ctx, volume, vm.NodeID)
			case 1:
				return l.Delete(l.ctx, volume)
			}
			_, err = l.Attach(l.ctx, volume, vm.NodeID)
			return err
		}) {
			wantError(t, err, codes.Unavailable, string(volume.ID))
		}
	})
}
