package azure_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
)

func (r *rig) foreignOn(vm sim.VM, name string) sim.Disk {
	r.t.Helper()
	disk, err := r.sim.CreateDisk(name, oneGiB, vm.ID)
	r.must(err)
	r.must(r.sim.Attach(disk.ID, vm.ID))
	return disk
}

func (r *rig) wantCulprit(err error, volume cloud.Volume) {
	r.t.Helper()
	culprit, _ := cloud.Culprit(err)
	r.wantEqual(fmt.Sprintf("culprit of %q", err), culprit, volume.Disk)
}

// leaveRunning starts a change, and gives up on it once Azure is at work on it.
func (r *rig) leaveRunning(vm sim.VM, change cloud.DiskChange, takes time.Duration) {
	r.t.Helper()
	r.inject(sim.Fault{Kind: sim.SlowOperation, Operation: sim.ChangeDisks, Delay: takes})
	defer r.sim.Faults().Clear()
	ctx, cancel := context.WithCancel(r.ctx)
	edit, done := r.edit(vm), make(chan error)
	go func() {
		_, err := edit.Apply(ctx, change)
		done <- err
	}()
	r.await("the operation to start", func() bool { return !r.sim.Idle() })
	cancel()
	r.wantError(<-done, cloud.Uncertain)
}

func TestAttachesAndDetachesShareOneWriteThatLeavesForeignDisks(t *testing.T) {
	inEachCloud(t, func(r *rig, _ azuresim.Switches) {
		vm, a, b, c := r.vms[0], r.disk("a"), r.disk("b"), r.disk("c")
		r.foreignOn(vm, "foreign")
		r.apply(vm, r.attaching(a))
		r.sim.Calls().Reset()
		change := r.attaching(b, c)
		change.Detach = []cloud.DiskID{a.Disk}
		r.apply(vm, change)
		r.wantEqual("disks", r.plugged(vm), "[b@2 c@3 foreign@0]")
		counts := r.sim.Calls().Counts()
		r.wantEqual("writes, disk reads, lists", []int{counts.Writes(), counts.Of(sim.ReadDisk), counts.Of(sim.List)}, []int{1, 0, 0})

		// What is so already needs no write.
		change.Detach = append(change.Detach, "")
		r.apply(vm, change)
		r.wantEqual("writes", r.sim.Calls().Counts().Writes(), 1)
	})
}

func TestDiskAddedBetweenReadAndWriteStays(t *testing.T) {
	inEachCloud(t, func(r *rig, switches azuresim.Switches) {
		vm, a := r.vms[0], r.disk("a")
		r.apply(vm, r.attaching(a))
		edit := r.edit(vm)
		r.foreignOn(vm, "foreign")
		if _, err := edit.Apply(r.ctx, detaching(a)); switches.NoAttachDetach {
			r.wantError(err, cloud.Busy, "PreconditionFailed")
			r.apply(vm, detaching(a))
		} else {
			r.must(err)
		}
		r.wantEqual("disks", r.plugged(vm), "[foreign@1]")
	})
}

func TestRoleThatAllowsOnlyOneWayToWriteIsEnough(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.sim.SetRole("*", "!*/attachDetachDataDisks/action")
	r.apply(r.vms[0], r.attaching(r.disk("a")))
	r.apply(r.vms[1], r.attaching(r.disk("b")))
	r.wantEqual("refused actions, updates", []int{r.callsTo("attachDetach"), r.callsTo("PATCH virtualMachines")}, []int{1, 2})

	r.sim.SetRole("*", "!*/virtualMachines/write")
	r.apply(r.vms[0], r.attaching(r.disk("c")))
	r.apply(r.vms[1], r.attaching(r.disk("d")))
	r.wantEqual("actions, updates", []int{r.callsTo("attachDetach"), r.callsTo("PATCH virtualMachines")}, []int{3, 3})

	r.sim.SetRole("*", "!*/virtualMachines/write", "!*/attachDetachDataDisks/action")
	r.wantError(r.try(r.vms[0], r.attaching(r.disk("e"))), cloud.Denied, "attachDetachDataDisks/action")
}

func TestUpdateThatLacksNetworkRightsGivesWayToTheAction(t *testing.T) {
	r := newRig(t, rigOptions{switches: azuresim.Switches{UpdatesJoinNetwork: true}})
	change := r.attaching(r.disk("a"))
	r.sim.SetRole("Microsoft.Compute/*", "!*/attachDetachDataDisks/action")
	for range 2 {
		r.wantError(r.try(r.vms[0], change), cloud.Denied, "join/action")
	}
	r.sim.SetRole("Microsoft.Compute/*")
	r.apply(r.vms[0], change)
}

func TestRecordedLUNWaitsForItsDiskAcrossARestart(t *testing.T) {
	r := newRig(t, rigOptions{})
	vm, a, b := r.vms[0], r.disk("a"), r.disk("b")
	r.apply(vm, r.attaching(a))
	r.must(r.sim.Detach(a.Disk, vm.ID))
	for _, volume := range []cloud.Volume{b, a} {
		r = r.restarted(azure.Options{})
		change := r.attaching(volume)
		change.Recorded = map[cloud.DiskID]cloud.PublishContext{a.Disk: {"LUN": "/dev/disk/azure/scsi1/lun0"}}
		r.apply(vm, change)
	}
	r.wantEqual("disks", r.plugged(vm), "[a@0 b@1]")
}

func TestFreedLUNIsNotReusedAtOnce(t *testing.T) {
	r := newRig(t, rigOptions{})
	a := r.disk("a")
	r.apply(r.vms[0], r.attaching(a))
	r.apply(r.vms[0], detaching(a))
	r.apply(r.vms[0], r.attaching(r.disk("b")))
	r.wantEqual("disks", r.plugged(r.vms[0]), "[b@1]")
}

func TestLUNStaysReservedOnlyWhileItsAttachIsUncertain(t *testing.T) {
	r := newRig(t, rigOptions{})
	vm, a := r.vms[0], r.disk("a")
	r.inject(sim.Fault{Kind: sim.ServerError, Operation: sim.ChangeDisks, Times: 1})
	r.wantError(r.try(vm, r.attaching(a)), cloud.Uncertain)
	r.inject(sim.Fault{Kind: sim.Throttle, Operation: sim.ChangeDisks, Times: 2})
	r.wantError(r.try(vm, r.attaching(a)), cloud.Unavailable)
	r.wantError(r.try(vm, r.attaching(r.disk("refused"))), cloud.Unavailable)
	r.apply(vm, r.attaching(r.disk("b"), a))
	r.wantEqual("disks", r.plugged(vm), "[a@0 b@1]")
}

func TestLostReplyIsUncertainAndNotRepeated(t *testing.T) {
	inEachCloud(t, func(r *rig, _ azuresim.Switches) {
		vm := r.vms[0]
		r.apply(vm, r.attaching(r.disk("a")))
		change := r.attaching(r.disk("b"))
		r.sim.Calls().Reset()
		r.inject(sim.Fault{Kind: sim.LoseReply, Operation: sim.ChangeDisks, Times: 1})
		r.wantError(r.try(vm, change), cloud.Uncertain)
		r.wantEqual("confirmed disks", confirmedOn(r.edit(vm).VM()), "[a@0 b@1]")
		r.wantEqual("writes", r.sim.Calls().Counts().Writes(), 1)
	})
}

func TestNextWriteWaitsOutARunningAttach(t *testing.T) {
	inEachCloud(t, func(r *rig, _ azuresim.Switches) {
		vm, b := r.vms[0], r.disk("b")
		r.leaveRunning(vm, r.attaching(r.disk("a")), 2*time.Second)
		listed, err := r.GetVM(r.ctx, refOf(vm))
		r.must(err)
		if len(confirmedOn(listed)) > len(r.plugged(vm)) {
			r.t.Error("a disk that was only listed passed for attached")
		}
		r = r.restarted(azure.Options{})
		edit := r.edit(vm)
		r.wantEqual("disks when the VM can be edited", r.plugged(vm), "[a@0]")
		after, err := edit.Apply(r.ctx, r.attaching(b))
		r.must(err)
		r.wantEqual("disks", confirmedOn(after), "[a@0 b@1]")
	})
}

func TestSlowDetachIsWaitedForAndNeverForcedByDefault(t *testing.T) {
	r := newRig(t, rigOptions{})
	vm, a := r.vms[0], r.disk("a")
	r.apply(vm, r.attaching(a))
	r.leaveRunning(vm, detaching(a), time.Hour)
	r.sim.Calls().Reset()
	ctx, cancel := context.WithCancel(r.ctx)
	done := make(chan error)
	go func() {
		_, err := r.EditVM(ctx, refOf(vm))
		done <- err
	}()
	r.await("the VM to be read again and again", func() bool { return r.sim.Calls().Counts().Of(sim.ReadVM) >= 5 })
	cancel()
	if <-done == nil {
		t.Error("the VM could be edited during a detach")
	}
	r.wantEqual("writes and disks", []any{r.sim.Calls().Counts().Writes(), r.plugged(vm)}, "[0 [a@0]]")
}

func TestDetachIsForcedOnlyOnceItsTimeHasPassed(t *testing.T) {
	inEachCloud(t, func(r *rig, _ azuresim.Switches) {
		const patience = 300 * time.Millisecond
		r = r.restarted(azure.Options{ForceDetachAfter: patience})
		vm, a := r.vms[0], r.disk("a")
		r.apply(vm, r.attaching(a))
		r.inject(sim.Fault{Kind: sim.SlowOperation, Operation: sim.ChangeDisks, Delay: time.Hour, Times: 1})
		began := time.Now()
		r.wantError(r.try(vm, detaching(a)), cloud.Busy, "will be forced")
		r.wantEqual("disks before the force", r.plugged(vm), "[a@0]")
		r.apply(vm, detaching(a))
		r.wantEqual("disks", r.plugged(vm), "[]")
		if took := time.Since(began); took < patience {
			r.t.Errorf("forced after %s", took)
		}
	})
}

func TestRefusedDetachNeverLeadsToForce(t *testing.T) {
	r := newRig(t, rigOptions{switches: azuresim.Switches{RefuseOverlap: true}}).restarted(azure.Options{ForceDetachAfter: time.Nanosecond})
	vm, a := r.vms[0], r.disk("a")
	r.apply(vm, r.attaching(a))
	r.inject(sim.Fault{Kind: sim.ServerError, Operation: sim.ChangeDisks, Times: 1})
	r.wantError(r.try(vm, detaching(a)), cloud.Uncertain)
	// Only a forced detach would get past this update.
	r.must(r.sim.UpdateVM(vm.ID, time.Hour))
	r.wantError(r.try(vm, detaching(a)), cloud.Busy, "Conflict")
}

func TestEndlessUnrelatedUpdateHoldsUpNoAttach(t *testing.T) {
	r := newRig(t, rigOptions{})
	vm := r.vms[0]
	r.apply(vm, r.attaching(r.disk("a")))
	r.must(r.sim.UpdateVM(vm.ID, time.Hour))
	r.wantEqual("confirmed disks", confirmedOn(r.edit(vm).VM()), "[a@0]")
	r.apply(vm, r.attaching(r.disk("b")))
}

func TestUnrelatedUpdateIsWaitedForOnceItIsInTheWay(t *testing.T) {
	r := newRig(t, rigOptions{switches: azuresim.Switches{RefuseOverlap: true}})
	vm, change := r.vms[0], r.attaching(r.disk("a"))
	edit := r.edit(vm)
	r.must(r.sim.UpdateVM(vm.ID, 3*time.Second))
	_, err := edit.Apply(r.ctx, change)
	r.wantError(err, cloud.Busy)
	r.apply(vm, change)
	r.wantEqual("writes to the VM", r.sim.Calls().Counts().Of(sim.ChangeDisks), 2)
}

func TestFailedAttachIsBlamedAndThenRepaired(t *testing.T) {
	inEachCloud(t, func(r *rig, _ azuresim.Switches) {
		vm, good, bad := r.vms[0], r.disk("good"), r.disk("bad")
		remove := r.inject(sim.Fault{Kind: sim.FailInOperation, Target: string(bad.Disk)})
		err := r.try(vm, r.attaching(good, bad))
		r.wantError(err, cloud.Uncertain, "DiskOperationFailed")
		r.wantCulprit(err, bad)
		for _, disk := range r.edit(vm).VM().Disks {
			if disk.Disk == bad.Disk && !disk.Unconfirmed {
				r.t.Error("a disk whose attach failed passed for attached")
			}
		}
		remove()
		r.apply(vm, r.attaching(good, bad))
		r.wantEqual("disks", len(r.plugged(vm)), 2)
	})
}

// withFailedDetach returns a disk whose every detach fails until the faults are cleared.
func (r *rig) withFailedDetach(vm sim.VM) cloud.Volume {
	r.t.Helper()
	stuck := r.disk("stuck")
	r.apply(vm, r.attaching(stuck))
	r.inject(sim.Fault{Kind: sim.FailInOperation, Target: string(stuck.Disk)})
	r.wantError(r.try(vm, detaching(stuck)), cloud.Uncertain)
	return stuck
}

func TestDetachThatKeepsFailingHoldsUpNoOtherDisk(t *testing.T) {
	r := newRig(t, rigOptions{})
	vm := r.vms[0]
	r.withFailedDetach(vm)
	// The operation fails on the one disk, and the reading that follows confirms the other.
	r.wantError(r.try(vm, r.attaching(r.disk("b"))), cloud.Uncertain, "stuck")
	r.wantEqual("confirmed disks", confirmedOn(r.edit(vm).VM()), "[b@1]")
	r.wantEqual("disks", r.plugged(vm), "[b@1 stuck@0]")

	r.sim.SetRole("*", "!*/virtualMachines/write")
	r.wantError(r.try(vm, r.attaching(r.disk("c"))), cloud.Precondition, "'stuck'", "az vm disk detach")
}

func TestAttachBesideAFailedDetachSparesThatDiskOnceItIsBack(t *testing.T) {
	r := newRig(t, rigOptions{})
	vm := r.vms[0]
	stuck, edit := r.withFailedDetach(vm), r.edit(vm)
	r.sim.Faults().Clear()
	r.must(r.sim.Detach(stuck.Disk, vm.ID))
	r.must(r.sim.Attach(stuck.Disk, vm.ID))
	_, err := edit.Apply(r.ctx, r.attaching(r.disk("b")))
	r.wantError(err, cloud.Busy, "PreconditionFailed")
	r.wantEqual("disks", r.plugged(vm), "[stuck@0]")
}

func TestFailedDetachIsFinishedBeforeThatDiskIsAttachedAgain(t *testing.T) {
	r := newRig(t, rigOptions{})
	vm := r.vms[0]
	stuck := r.withFailedDetach(vm)
	r.sim.Faults().Clear()
	r.wantError(r.try(vm, r.attaching(stuck)), cloud.Busy, "finished first")
	r.apply(vm, r.attaching(stuck))
	r.wantEqual("disks", len(r.plugged(vm)), 1)
}

func TestPreemptedWriteIsUncertainWhateverItDid(t *testing.T) {
	r := newRig(t, rigOptions{Options: sim.Options{VMs: 8}})
	r.inject(sim.Fault{Kind: sim.Preempt, Operation: sim.ChangeDisks})
	outcomes := map[int]bool{}
	for _, vm := range r.vms {
		r.wantError(r.try(vm, r.attaching(r.disk(vm.Name))), cloud.Uncertain, "OperationPreempted")
		r.wantEqual("confirmed disks", confirmedOn(r.edit(vm).VM()), r.plugged(vm))
		outcomes[len(r.plugged(vm))] = true
	}
	r.wantEqual("different outcomes", len(outcomes), 2)
}

func TestStaleReadingLosesNoDisk(t *testing.T) {
	inEachCloud(t, func(r *rig, _ azuresim.Switches) {
		vm, a := r.vms[0], r.disk("a")
		r.apply(vm, r.attaching(a))
		r.foreignOn(vm, "foreign")
		r.inject(sim.Fault{Kind: sim.StaleRead, Operation: sim.ReadVM, Times: 1})
		if r.try(vm, detaching(a)) != nil {
			r.apply(vm, detaching(a))
		}
		r.wantEqual("disks", r.plugged(vm), "[foreign@1]")
	})
}

func TestRefusalNamesTheDiskAtFault(t *testing.T) {
	r := newRig(t, rigOptions{})
	good, held, gone := r.disk("disk"), r.disk("held"), r.disk("gone")
	zonal := order("zonal", 1, nil)
	zonal.Placements = []cloud.Placement{{Topology: cloud.Topology{"topology.kubernetes.io/zone": "westeurope-2"}}}
	r.apply(r.vms[1], r.attaching(held))
	r.must(r.DeleteVolume(r.ctx, gone.ID))
	for _, c := range []struct {
		bad  cloud.Volume
		kind cloud.Kind
		word string
	}{{held, cloud.Precondition, "node-2"}, {gone, cloud.NotFound, "gone"}, {r.create(zonal), cloud.Precondition, "zone"}} {
		err := r.try(r.vms[0], r.attaching(good, c.bad))
		r.wantError(err, c.kind, c.word)
		r.wantCulprit(err, c.bad)
	}
	r.wantEqual("disks", r.plugged(r.vms[0]), "[]")
}

func TestCachingIsLoweredWhereAzureForbidsIt(t *testing.T) {
	for name, c := range map[string]struct {
		sizeGiB    int64
		parameters cloud.Parameters
		want       string
	}{
		"default":     {1, nil, "ReadOnly"},
		"asked":       {1, cloud.Parameters{"CACHINGMODE": "readwrite"}, "ReadWrite"},
		"large":       {4096, cloud.Parameters{"cachingMode": "ReadWrite"}, "None"},
		"PremiumV2":   {1, cloud.Parameters{"storageaccounttype": "premiumv2_lrs"}, "None"},
		"Ultra":       {4, cloud.Parameters{"skuName": "UltraSSD_LRS"}, "None"},
		"shared":      {1, cloud.Parameters{"maxShares": "2"}, "None"},
		"accelerated": {1, cloud.Parameters{"skuName": "Premium_LRS", "cachingMode": "ReadWrite", "writeAcceleratorEnabled": "true"}, "ReadOnly"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, rigOptions{})
			dynamic, static := r.create(order("dynamic", c.sizeGiB, c.parameters)), r.create(order("static", c.sizeGiB, c.parameters))
			static.Context = cloud.VolumeContext{"cachingmode": c.parameters["cachingMode"] + c.parameters["CACHINGMODE"]}
			for i, volume := range []cloud.Volume{dynamic, static} {
				r.apply(r.vms[i], r.attaching(volume))
				r.wantEqual("caching", r.field(r.vms[i].ID, "properties.storageProfile.dataDisks.caching"), c.want)
				r.wantEqual("accelerator", r.field(r.vms[i].ID, "properties.storageProfile.dataDisks.writeAcceleratorEnabled"), name == "accelerated")
			}
		})
	}
}

func TestDiskThatOutgrewItsContextIsAttachedWithoutCache(t *testing.T) {
	r := newRig(t, rigOptions{})
	a := r.disk("a")
	_, err := r.ExpandVolume(r.ctx, a.ID, cloud.SizeRange{Required: 5000 * oneGiB})
	r.must(err)
	r.apply(r.vms[0], r.attaching(a))
}

func TestSharedDiskIsAlwaysReadAndTakesSeveralVMs(t *testing.T) {
	r := newRig(t, rigOptions{})
	request := order("shared", 1, nil)
	request.Shared = true
	_, err := r.CreateVolume(r.ctx, request)
	r.wantError(err, cloud.Invalid, "maxShares")
	request.Parameters = cloud.Parameters{"maxshares": "2"}
	shared := r.create(request)
	r.apply(r.vms[0], r.attaching(shared))
	r.apply(r.vms[1], r.attaching(shared))
	attachment := r.attaching(shared).Attach[0]
	r.wantEqual("attachment", []any{attachment.Shareable, attachment.Holders}, []any{true, []cloud.VMID{r.vms[0].ID, r.vms[1].ID}})
}
