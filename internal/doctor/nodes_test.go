package doctor_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/berth-csi/berth/internal/doctor"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	vspheresim "github.com/berth-csi/berth/internal/sim/vsphere"
)

func TestNodesShowsRotatedNamesAndAddresses(t *testing.T) {
	w := newWorld(t, clouds.VSphere(), sim.Options{})
	w.install()
	name := func(i int) string { return fmt.Sprint("worker-", i%3) }
	address := func(i int) string { return fmt.Sprint("192.0.2.", 10+i%3) }
	var vms []sim.VM
	for i := range 3 {
		vms = append(vms, must(w.sim.(*vspheresim.Cloud).AddVM(vspheresim.VMSpec{Name: name(i + 1), HostName: name(i + 2), IP: address(i + 1)})))
		w.addNode(name(i), vms[i])
		w.patch(nodeKind, "", name(i), "status: {addresses: [{type: InternalIP, address: "+address(i)+"}]}", "status")
	}
	found := w.nodes().expectProblems(9).
		expect(doctor.Problem, doctor.CheckIdentity, "Node worker-0", "its VM is named worker-1", "which runs node worker-2").
		expect(doctor.Problem, doctor.CheckIdentity, "Node worker-0", "has the host name worker-2").
		expect(doctor.Problem, doctor.CheckIdentity, "Node worker-0", "it has the address 192.0.2.10", "has 192.0.2.11")
	for i, row := range found.Nodes {
		if row.VM.UUID != vms[i].UUID || !slices.Equal(row.Mismatches, []string{"name", "hostName", "addresses"}) {
			t.Errorf("%s has the VM %+v and the mismatches %v", row.Name, row.VM, row.Mismatches)
		}
		if !containsAll(found.text, string(vms[i].UUID), "name,hostName,addresses") {
			t.Errorf("the table lacks the UUID or the marks:\n%s", found.text)
		}
	}
}

func TestNodesGivesTheRightProviderID(t *testing.T) {
	onBothClouds(t, func(w *world) {
		bare, wrong := w.addVM("bare"), w.addVM("wrong")
		for name, providerID := range map[string]string{"bare": "", "wrong": w.providerID(w.vms[0])} {
			w.create(`{apiVersion: v1, kind: Node, metadata: {name: %s}, spec: {providerID: %q}}`, name, providerID)
		}
		w.register("bare", bare, 8)
		w.register("wrong", wrong, 8)
		right := func(vm sim.VM) string {
			return must(w.backend.GetVM(w.ctx, must(w.backend.FindVM(w.ctx, vm.NodeID)))).ProviderID
		}
		w.nodes().expectOnly(doctor.CheckProviderID, "Node wrong", "with the providerID "+right(wrong)).
			expect(doctor.Note, doctor.CheckProviderID, "FIX kubectl patch node bare", right(bare))
		// Berth needs no providerID, so a missing one is no matter for doctor.
		if found := w.doctor().expectOnly(doctor.CheckProviderID, "Node wrong"); len(found.Findings) != 1 {
			w.Errorf("got:\n%s", found.text)
		}
	})
}

func TestNodesShowsZonePowerAndSlots(t *testing.T) {
	onBothClouds(t, func(w *world) {
		w.addRunningPod("db", w.vms[0])
		w.must(w.sim.SetPower(w.vms[1].ID, "off"))
		w.patch(nodeKind, "", "node-1", "status: {addresses: [{type: InternalIP, address: 192.0.2.7}]}", "status")
		found := w.nodes().expectOnly(doctor.CheckVM, "node-2", "powered off")
		if !containsAll(found.text, "192.0.2.7") {
			w.Errorf("the node's address is not shown:\n%s", found.text)
		}
		rows := found.Nodes
		_, zone := zoneOf(w.vms[0])
		if vm := rows[0].VM; rows[0].Zone != zone || vm.Power != "on" || vm.SlotsUsed != 1 || vm.SlotsFree != w.vms[0].FreeSlots-1 || rows[1].VM.Power != "off" {
			w.Errorf("got %s", asJSON(rows))
		}
	})
}

func TestTwoNodesOnOneVMAreAProblem(t *testing.T) {
	w := healthyWorld(t, clouds.VSphere())
	w.addNode("twin", w.vms[0])
	w.doctor().expectOnly(doctor.CheckIdentity, "VM node-1", "node-1, twin")
}
