package vsphere_test

import (
	"fmt"
	"maps"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

// disks makes disks behind the back end's back, which is quicker than through it.
func (l *lab) disks(count int) []cloud.VolumeID {
	var ids []cloud.VolumeID
	for i := range count {
		ids = append(ids, cloud.VolumeID(of(l.vc.CreateDisk(fmt.Sprint("disk-", i), mib, l.vms[0].ID)).must(l.t).ID))
	}
	return ids
}

func TestVMIsFoundByUUIDAlone(t *testing.T) {
	l := newLab(t)
	const id, swapped = "420bcf8f-a2f2-d154-329b-575d9bc5e19c", "8FCF0B42-F2A2-54D1-329B-575D9BC5E19C"
	vm := of(l.vc.AddVM(vcsim.VMSpec{Name: "node-1", UUID: id, HostName: "node-2", IP: "192.0.2.7"})).must(t)
	of(l.vc.AddVM(vcsim.VMSpec{Name: "template", UUID: id, Template: true})).must(t)
	equal(t, "by its UUID", of(l.FindVM(l.ctx, id)).must(t), refOf(vm))
	equal(t, "by its swapped UUID", of(l.FindVM(l.ctx, swapped)).must(t), refOf(vm))
	of(l.FindVM(l.ctx, "node-1")).fails(t, cloud.NotFound, "node-1")
	of(l.FindVM(l.ctx, "")).fails(t, cloud.NotFound)
	of(l.FindVM(l.ctx, nodeWithout)).fails(t, cloud.NotFound, string(nodeWithout))

	read := of(l.GetVM(l.ctx, refOf(vm))).must(t)
	equal(t, "summary", fmt.Sprint(read.NodeIDs, " ", read.Name, " ", read.HostName, " ", read.Addresses, " ", read.ProviderID, " ", read.Disks),
		fmt.Sprintf("[%s %s] node-1 node-2 [192.0.2.7] vsphere://%[1]s []", id, strings.ToLower(swapped)))
	of(l.GetVM(l.ctx, cloud.VMRef{ID: vm.ID, UUID: l.vms[0].UUID})).fails(t, cloud.NotFound, id)

	twin := of(l.vc.AddVM(vcsim.VMSpec{Name: "clone", UUID: id})).must(t)
	of(l.FindVM(l.ctx, id)).fails(t, cloud.Precondition, "node-1", string(vm.ID), "clone", string(twin.ID))

	l.vc.Faults().Inject(sim.Fault{Kind: sim.ServerError, Operation: sim.ReadVM})
	of(l.FindVM(l.ctx, nodeWithout)).fails(t, cloud.Unavailable)
}

func TestVMIsOffOnlyOnTheWordOfAConnectedHost(t *testing.T) {
	l := newLab(t)
	vm := l.vms[0]
	power := func() cloud.PowerState { return of(l.GetVM(l.ctx, refOf(vm))).must(t).Power }
	equal(t, "running", power(), cloud.PoweredOn)
	check(t, l.vc.SetHostConnected(l.vc.ESXHost(vm.ID), false))
	equal(t, "cut off", power(), cloud.PowerUnknown)
	check(t, l.vc.SetHostConnected(l.vc.ESXHost(vm.ID), true))
	check(t, l.vc.SetPower(vm.ID, cloud.PoweredOff))
	equal(t, "off", power(), cloud.PoweredOff)
}

func TestUnfitVMIsNamedWithItsSetting(t *testing.T) {
	l := newLab(t)
	volume := l.disks(1)[0]
	for mention, spec := range map[string]vcsim.VMSpec{
		"disk.EnableUUID": {Name: "blind", DisableUUID: true}, "hardware version 11": {Name: "old", HardwareVersion: 11},
	} {
		vm := of(l.vc.AddVM(spec)).must(t)
		wantError(t, of(l.GetVM(l.ctx, refOf(vm))).must(t).Unfit, cloud.Precondition, spec.Name, mention)
		l.attach(vm, volume).fails(t, cloud.Precondition, mention)
	}
	equal(t, "writes", l.vc.Calls().Counts().Writes(), 0)
}

func TestBatchIsOneTaskAndLeavesOtherDisksAlone(t *testing.T) {
	l := newLab(t)
	vm, volumes := l.vms[0], l.disks(18)
	foreign, leaving := cloud.DiskID(volumes[0]), cloud.DiskID(volumes[1])
	check(t, l.vc.Attach(foreign, vm.ID))
	check(t, l.vc.Attach(leaving, vm.ID))

	after := l.apply(vm, cloud.DiskChange{Attach: l.prepare(volumes[2:]...), Detach: []cloud.DiskID{leaving}}).must(t)
	equal(t, "writes", l.vc.Calls().Counts().Writes(), 1)
	equal(t, "disks", len(after.Disks), 17)
	for _, attached := range after.Disks {
		info := l.info(attached.Disk)
		slot := info.Slots[vm.ID]
		equal(t, "mode", slot.Mode, "persistent")
		equal(t, "slot", attached.Slot, fmt.Sprintf("SCSI %d:%d", slot.Bus, slot.Unit))
		if !maps.Equal(attached.Context, info.Holders[vm.ID]) {
			t.Errorf("publish context %v, want %v", attached.Context, info.Holders[vm.ID])
		}
	}
	equal(t, "holders of the foreign disk", len(l.info(foreign).Holders), 1)
	equal(t, "holders of the detached disk", len(l.info(leaving).Holders), 0)
}

func TestVMFillsUpToItsTrueLimit(t *testing.T) {
	l := newLab(t)
	equal(t, "slots beside a PVSCSI boot disk", of(l.GetVM(l.ctx, refOf(l.vms[0]))).must(t).FreeSlots, l.vms[0].FreeSlots)
	vm := of(l.vc.AddVM(vcsim.VMSpec{Name: "lsi", BootController: vcsim.LSILogic})).must(t)
	equal(t, "slots beside an LSI controller", of(l.GetVM(l.ctx, refOf(vm))).must(t).FreeSlots, 45)

	volumes := l.disks(46)
	equal(t, "slots", l.attach(vm, volumes[:8]...).must(t).FreeSlots, 37)
	equal(t, "slots", l.attach(vm, volumes[8:45]...).must(t).FreeSlots, 0)
	for _, volume := range volumes[:45] {
		if slot := l.info(cloud.DiskID(volume)).Slots[vm.ID]; slot.Controller != vcsim.PVSCSI || slot.Unit == 7 {
			t.Errorf("a disk is in %+v", slot)
		}
	}
	l.attach(vm, volumes[45]).fails(t, cloud.Exhausted, "lsi")
}

func TestHolderShowsBeforeAnyReconfigureEvenIfHidden(t *testing.T) {
	l := newLab(t)
	volume, holder := l.disks(1)[0], l.vms[0]
	check(t, l.vc.Attach(cloud.DiskID(volume), holder.ID))
	sameItems(t, "holders", l.prepare(volume)[0].Holders, holder.ID)

	check(t, l.vc.HideVM(holder.ID, true))
	of(l.FindVM(l.ctx, holder.NodeID)).fails(t, cloud.NotFound)
	equal(t, "holders to an attach", len(l.prepare(volume)[0].Holders), 1)
	equal(t, "holders to a read", len(l.holders(volume)), 1)
	wantError(t, l.DeleteVolume(l.ctx, volume), cloud.Precondition, "attached")
	equal(t, "writes", l.vc.Calls().Counts().Writes(), 0)
}

func TestDiskOutlivesItsVMAndIsFreeAgain(t *testing.T) {
	l := newLab(t)
	volume := l.disks(1)[0]
	check(t, l.vc.SetKeepAfterDeleteVM(cloud.DiskID(volume), false))
	l.attach(l.vms[0], volume).must(t)
	check(t, l.vc.DeleteVM(l.vms[0].ID))
	l.detach(l.vms[0], volume).fails(t, cloud.NotFound)
	sameItems(t, "holders", l.holders(volume))
	l.attach(l.vms[1], volume).must(t)
}

func TestCulpritOfABatchIsNamed(t *testing.T) {
	for mention, spoil := range map[string]func(*lab, cloud.DiskID) error{
		"changed block tracking": func(l *lab, id cloud.DiskID) error { return l.vc.SetDiskChangeTracking(id, true) },
		"has just taken":         func(l *lab, id cloud.DiskID) error { return l.vc.Attach(id, l.vms[1].ID) },
		"is on no datastore":     func(l *lab, id cloud.DiskID) error { return l.another().DeleteVolume(l.ctx, cloud.VolumeID(id)) },
		"does not mount": func(l *lab, id cloud.DiskID) error {
			l.addDatastore(vcsim.DatastoreSpec{Name: "local", Hosts: []string{l.vc.ESXHost(l.vms[1].ID)}})
			return of(l.vc.MoveDisk(id, "local")).err
		},
	} {
		t.Run(mention, func(t *testing.T) {
			l := newLab(t)
			volumes := l.disks(3)
			bad := cloud.DiskID(volumes[1])
			attachments := l.prepare(volumes...)
			check(t, spoil(l, bad))
			failed := l.apply(l.vms[0], cloud.DiskChange{Attach: attachments})
			failed.fails(t, cloud.Precondition, mention, string(bad))
			wantCulprit(t, failed.err, bad)
			equal(t, "tries at a locked disk", l.vc.LockConflicts(), 0)
			equal(t, "disks", len(l.attach(l.vms[0], volumes[0], volumes[2]).must(t).Disks), 2)
		})
	}
}

func TestDiskIsAttachedByTheFileThatItHasAtThatMoment(t *testing.T) {
	l := newLab(t)
	volumes := l.disks(2)
	attachments := l.prepare(volumes...)
	l.snapshot("puts a delta on top", volumes[0]).must(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "other"})
	of(l.vc.MoveDisk(cloud.DiskID(volumes[1]), "other")).must(t)
	equal(t, "disks", len(l.apply(l.vms[0], cloud.DiskChange{Attach: attachments}).must(t).Disks), 2)
}

func TestLongSnapshotHoldsUpOnlyItsOwnDisk(t *testing.T) {
	l := newLab(t)
	volumes := l.disks(2)
	attachments := l.prepare(volumes...)
	l.vc.Faults().Inject(sim.Fault{Kind: sim.SlowOperation, Operation: sim.CreateSnapshot, Delay: time.Hour})
	go l.snapshot("slow", volumes[1])
	l.waitUntil("the snapshot has begun", func() bool { return !l.vc.Idle() })
	wantCulprit(t, l.apply(l.vms[0], cloud.DiskChange{Attach: attachments}).err, cloud.DiskID(volumes[1]))
	l.apply(l.vms[0], cloud.DiskChange{Attach: attachments[:1]}).must(t)
}

func TestDetachNamesTheVMSnapshotThatBlocksIt(t *testing.T) {
	l := newLab(t)
	vm, volumes := l.vms[0], l.disks(2)
	l.attach(vm, volumes[0]).must(t)
	check(t, l.vc.SnapshotVM(vm.ID, "before upgrade"))
	l.attach(vm, volumes[1]).must(t)

	failed := l.apply(vm, cloud.DiskChange{Detach: []cloud.DiskID{cloud.DiskID(volumes[1]), cloud.DiskID(volumes[0])}})
	failed.fails(t, cloud.Precondition, "before upgrade")
	wantCulprit(t, failed.err, cloud.DiskID(volumes[0]))
	l.detach(vm, volumes[1]).must(t)
	check(t, l.vc.RemoveVMSnapshots(vm.ID))
	l.detach(vm, volumes[0]).must(t)
}

func TestStaleReadingNeverRemovesAnotherDisk(t *testing.T) {
	l := newLab(t)
	vm, volumes := l.vms[0], l.disks(2)
	ours, theirs := cloud.DiskID(volumes[0]), cloud.DiskID(volumes[1])
	check(t, l.vc.Attach(ours, vm.ID))
	edit := of(l.EditVM(l.ctx, refOf(vm))).must(t)
	check(t, l.vc.Detach(ours, vm.ID))
	check(t, l.vc.Attach(theirs, vm.ID))

	of(edit.Apply(l.ctx, cloud.DiskChange{Detach: []cloud.DiskID{ours}})).fails(t, cloud.Busy)
	equal(t, "holders of the disk that took the slot", len(l.info(theirs).Holders), 1)
}

func TestEditWaitsForTheTaskOfAKilledController(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, OperationTime: 500 * time.Millisecond}, vcsim.Settings{})
	volume, victim := l.disks(1)[0], l.another()
	attachments := victim.prepare(volume)
	l.kill(victim, func() { victim.apply(l.vms[0], cloud.DiskChange{Attach: attachments}) })
	sameItems(t, "disks", disksOf(of(l.EditVM(l.ctx, refOf(l.vms[0]))).must(t).VM()), cloud.DiskID(volume))
}

func TestChangeUnderFaultsIsNeverFalselyConfirmed(t *testing.T) {
	l := newLab(t)
	vm, volume := l.vms[0], l.disks(1)[0]
	for _, operation := range []sim.Operation{sim.ChangeDisks, sim.Poll, sim.ReadVM} {
		for _, kind := range []sim.FaultKind{sim.LoseReply, sim.ServerError, sim.FailInOperation, sim.Preempt, sim.ExpireLogin, sim.Refuse} {
			attachments := l.prepare(volume)
			for want, change := range []cloud.DiskChange{{Detach: []cloud.DiskID{cloud.DiskID(volume)}}, {Attach: attachments}} {
				edit := of(l.EditVM(l.ctx, refOf(vm))).must(t)
				remove := l.vc.Faults().Inject(sim.Fault{Kind: kind, Operation: operation, Times: 1})
				_, err := edit.Apply(l.ctx, change)
				remove()
				if done := len(l.info(cloud.DiskID(volume)).Holders) == want; (err == nil && !done) || (done && err != nil && cloud.KindOf(err) != cloud.Uncertain) {
					t.Errorf("%s on %s: done is %t, and the error %v", kind, operation, done, err)
				}
				equal(t, "disks after a retry", len(l.apply(vm, change).must(t).Disks), want)
			}
		}
	}
}

func TestRoleOfTheOfficialDriverDetachesThroughCNS(t *testing.T) {
	l := newLab(t)
	l.vc.SetPrivilege(vcsim.RemoveDisk, false)
	vm, volumes := l.vms[0], l.disks(2)
	l.attach(vm, volumes[0]).must(t)
	after := l.apply(vm, cloud.DiskChange{Attach: l.prepare(volumes[1]), Detach: []cloud.DiskID{cloud.DiskID(volumes[0])}}).must(t)
	sameItems(t, "disks", disksOf(after), cloud.DiskID(volumes[1]))
	equal(t, "CNS detaches", l.callsOf("CnsDetachVolume"), 1)

	l.vc.SetPrivilege(vcsim.AddExistingDisk, false)
	l.attach(vm, volumes[0]).fails(t, cloud.Denied, vcsim.AddExistingDisk)
}

func TestCopyWithTheUUIDOfItsSourceIsNotConfirmedBesideIt(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 2}, vcsim.Settings{CopiesKeepDiskUUID: true})
	source := l.create("source")
	clone := l.copyOf("clone", source.ID, "", 0).must(t)
	l.attach(l.vms[0], source.ID).must(t)
	l.attach(l.vms[0], clone.ID).fails(t, cloud.Precondition, "UUID")
	l.detach(l.vms[0], clone.ID).must(t)
	l.attach(l.vms[1], clone.ID).must(t)
}

func TestManyVMsShareOneWatch(t *testing.T) {
	const count = 100
	l := newLabWith(t, sim.Options{VMs: count, OperationTime: 100 * time.Millisecond}, vcsim.Settings{})
	attachments := l.prepare(l.disks(count)...)
	var running sync.WaitGroup
	for i, vm := range l.vms {
		running.Go(func() {
			if err := l.apply(vm, cloud.DiskChange{Attach: attachments[i : i+1]}).err; err != nil {
				t.Error(err)
			}
		})
	}
	running.Wait()
	equal(t, "writes", l.vc.Calls().Counts().Writes(), count)
	equal(t, "collectors", l.callsOf("CreatePropertyCollector"), 1)
	equal(t, "sessions", l.vc.Sessions(), 1)
}

func TestEndedSessionHidesNoRunningTask(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, OperationTime: time.Second}, vcsim.Settings{})
	vm, volume := l.vms[0], l.create("pvc-1")
	l.waitUntil("the disk is in CNS", func() bool { return l.info(volume.Disk).InCNS })
	next, victim := l.another(), l.another()
	check(t, l.touch(next))
	attachments := victim.prepare(volume.ID)
	l.kill(victim, func() { victim.apply(vm, cloud.DiskChange{Attach: attachments}) })
	l.vc.EndSessions()
	sameItems(t, "disks", disksOf(of(next.EditVM(l.ctx, refOf(vm))).must(t).VM()), volume.Disk)
}

func TestEnableUUIDIsAlsoReadFromTheVMsFlags(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1}, vcsim.Settings{EnableUUIDAsFlag: true})
	vm := l.vms[0]
	check(t, of(l.GetVM(l.ctx, refOf(vm))).must(t).Unfit)
	check(t, l.vc.SetEnableUUID(vm.ID, false))
	wantError(t, of(l.GetVM(l.ctx, refOf(vm))).must(t).Unfit, cloud.Precondition, "disk.EnableUUID")
}
