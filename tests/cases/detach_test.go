package cases

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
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
