package azure_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
)

func (r *rig) addVM(spec azuresim.VMSpec) sim.VM {
	r.t.Helper()
	vm, err := r.sim.AddVM(spec)
	r.must(err)
	return vm
}

func TestEveryKindOfVMIsFoundAndTakesDisksBothWays(t *testing.T) {
	for _, kind := range []azuresim.Kind{azuresim.Standalone, azuresim.Uniform, azuresim.Flexible} {
		for _, byUpdate := range []bool{false, true} {
			t.Run(fmt.Sprint(kind, byUpdate), func(t *testing.T) {
				t.Parallel()
				r := newRig(t, rigOptions{
					Options: sim.Options{Zones: 2}, vm: azuresim.VMSpec{Kind: kind, Size: azuresim.Size32Slots}, switches: azuresim.Switches{NoAttachDetach: byUpdate},
				})
				vm := r.vms[1]
				for _, node := range []cloud.NodeID{vm.NodeID, cloud.NodeID(strings.ToUpper(string(vm.NodeID))), "NODE-2"} {
					ref, err := r.FindVM(r.ctx, node)
					r.must(err)
					r.wantEqual(string(node), ref, refOf(vm))
				}
				topology, err := r.Topology(r.ctx, refOf(vm))
				r.must(err)
				r.wantEqual("topology", topology, vm.Topology)

				request := order("a", 3, nil)
				request.Placements = []cloud.Placement{{Topology: topology}}
				a := r.create(request)
				r.apply(vm, r.attaching(a))
				read, err := r.GetVM(r.ctx, cloud.VMRef{ID: vm.ID})
				r.must(err)
				r.wantEqual("VM", []any{read.Ref, read.NodeIDs, read.FreeSlots, read.Power}, []any{refOf(vm), []cloud.NodeID{vm.NodeID, "node-2"}, 31, cloud.PoweredOn})
				r.wantEqual("publish context", read.Disks[0].Context, cloud.PublishContext{"LUN": "0", "diskSizeGiB": "3"})
				r.wantEqual("provider ID", strings.ToLower(read.ProviderID), "azure://"+vm.ID)
				held, err := r.GetVolume(r.ctx, a.ID)
				r.must(err)
				r.wantEqual("holders", held.Holders, []cloud.VMID{vm.ID})

				r.apply(vm, detaching(a))
				r.wantEqual("disks", r.plugged(vm), "[]")
			})
		}
	}
}

func TestRebuiltOrDeletedVMIsNotFoundButHiddenVMIsDenied(t *testing.T) {
	for _, kind := range []azuresim.Kind{azuresim.Standalone, azuresim.Uniform} {
		r := newRig(t, rigOptions{Options: sim.Options{VMs: 3}, vm: azuresim.VMSpec{Kind: kind}})
		byName, err := r.FindVM(r.ctx, "node-1")
		r.must(err)
		rebuilt, err := r.sim.RebuildVM(r.vms[0].ID)
		r.must(err)
		_, err = r.EditVM(r.ctx, byName)
		r.wantError(err, cloud.NotFound, string(byName.UUID), string(rebuilt.UUID))
		byName, err = r.FindVM(r.ctx, "node-1")
		r.must(err)
		r.wantEqual("the name's VM after the rebuild", byName, refOf(rebuilt))

		r.must(r.sim.DeleteVM(r.vms[1].ID))
		_, err = r.GetVM(r.ctx, refOf(r.vms[1]))
		r.wantError(err, cloud.NotFound)

		r.must(r.sim.HideVM(r.vms[2].ID, true))
		_, err = r.GetVM(r.ctx, refOf(r.vms[2]))
		r.wantError(err, cloud.Denied, "role")
	}
}

func TestVMRebuiltDuringAWriteIsNotReportedAsAttached(t *testing.T) {
	r := newRig(t, rigOptions{})
	change, edit := r.attaching(r.disk("a")), r.edit(r.vms[0])
	_, err := r.sim.RebuildVM(r.vms[0].ID)
	r.must(err)
	_, err = edit.Apply(r.ctx, change)
	r.wantError(err, cloud.NotFound, "is gone")
}

func TestManyPlainNamesCostOneListing(t *testing.T) {
	r := newRig(t, rigOptions{Options: sim.Options{VMs: 7}, vm: azuresim.VMSpec{Kind: azuresim.Uniform}, switches: azuresim.Switches{PageSize: 4}})
	r.addVM(azuresim.VMSpec{Name: "flex_a1b2", ComputerName: "flex0", Kind: azuresim.Flexible})
	r.inject(sim.Fault{Kind: sim.EmptyPage, Times: 1})
	for _, vm := range append(r.vms, sim.VM{Name: "flex0"}) {
		_, err := r.FindVM(r.ctx, cloud.NodeID(vm.Name))
		r.must(err)
	}
	r.wantEqual("list calls: an empty page, VMs, sets, two pages of instances", r.sim.Calls().Counts().Of(sim.List), 5)

	late := r.addVM(azuresim.VMSpec{Kind: azuresim.Uniform})
	ref, err := r.FindVM(r.ctx, "pool000009")
	r.must(err)
	r.wantEqual("a VM added after the listing", ref, refOf(late))
}

func TestPlainNameMustFitExactlyOneVM(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.addVM(azuresim.VMSpec{Name: "other", ComputerName: "node-1"})
	_, err := r.FindVM(r.ctx, "node-1")
	r.wantError(err, cloud.Precondition, "berth-nodes/node-1", "berth-nodes/other")
	_, err = r.FindVM(r.ctx, "nobody")
	r.wantError(err, cloud.NotFound, "nobody")

	r.inject(sim.Fault{Kind: sim.ServerError, Operation: sim.List})
	_, err = r.FindVM(r.ctx, "nobody")
	r.wantError(err, cloud.Unavailable)
}

func TestNodeIDsOfBerthOrOfNothingCostNoCall(t *testing.T) {
	r := newRig(t, rigOptions{})
	_, err := r.FindVM(r.ctx, r.vms[0].NodeID)
	r.must(err)
	for _, node := range []cloud.NodeID{"", "../x", "a?b=c", r.vms[0].NodeID + "/../x", "00000000-0000-0000-0000-000000000000@s/g/n"} {
		_, err := r.FindVM(r.ctx, node)
		r.wantError(err, cloud.NotFound)
	}
	r.wantEqual("calls", r.sim.Calls().Counts().Total(), 0)
}

func TestFreeSlotsFollowTheSizeLessForeignDisks(t *testing.T) {
	r := newRig(t, rigOptions{vm: azuresim.VMSpec{Size: azuresim.Size4Slots}})
	foreign, err := r.sim.CreateDisk("foreign", oneGiB, r.vms[0].ID)
	r.must(err)
	r.must(r.sim.Attach(foreign.ID, r.vms[0].ID))
	r.wantEqual("free slots", []int{r.edit(r.vms[0]).VM().FreeSlots, r.edit(r.vms[1]).VM().FreeSlots}, []int{3, 4})
	r.wantEqual("SKU lists", r.callsTo("skus"), 1)

	remove := r.inject(sim.Fault{Kind: sim.ServerError, Operation: sim.Other})
	r = r.restarted(azure.Options{})
	_, err = r.GetVM(r.ctx, refOf(r.vms[0]))
	r.wantError(err, cloud.Unavailable, "VM sizes")
	r.apply(r.vms[0], r.attaching(r.disk("a")))
	remove()

	r.sim.SetRole("*", "!Microsoft.Compute/skus/read")
	vm, err := r.GetVM(r.ctx, refOf(r.vms[0]))
	r.must(err)
	r.wantEqual("free slots of an unknown size", vm.FreeSlots, 14)
	r.wantError(r.try(r.vms[0], r.attaching(r.disk("b"), r.disk("c"), r.disk("d"))), cloud.Exhausted, "is 4")
}

func TestPowerStateComesWithTheSameRead(t *testing.T) {
	r := newRig(t, rigOptions{})
	for _, power := range []cloud.PowerState{cloud.PoweredOff, cloud.PowerUnknown, cloud.PoweredOn} {
		r.must(r.sim.SetPower(r.vms[0].ID, power))
		vm, err := r.GetVM(r.ctx, refOf(r.vms[0]))
		r.must(err)
		r.wantEqual("power", vm.Power, power)
	}
	r.wantEqual("reads", r.sim.Calls().Counts().Of(sim.ReadVM), 3)
}
