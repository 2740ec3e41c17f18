package doctor_test

import (
	"fmt"
	"reflect"
	"testing"

	"github.com/berth-csi/berth/internal/doctor"
	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/clouds"
)

// Azure gives the controller and these commands 25 reads a second between them.
func TestAzureVMsAreReadInBulk(t *testing.T) {
	w := newWorld(t, clouds.Azure(), sim.Options{})
	w.install()
	w.addClass("fast", "parameters: {skuName: Premium_LRS}")
	add := func(from, to int) (vms []sim.VM) {
		for i := from; i < to; i++ {
			spec := azuresim.VMSpec{Name: fmt.Sprintf("vm-%02d", i), Kind: []azuresim.Kind{azuresim.Standalone, azuresim.Uniform}[i%2]}
			vm := must(w.sim.(*azuresim.Cloud).AddVM(spec))
			w.addBareNode(spec.Name, vm)
			w.register(spec.Name, vm, vm.FreeSlots)
			vms = append(vms, vm)
		}
		return vms
	}
	// These are few enough to be read one by one.
	vms := add(0, 8)
	w.must(w.sim.SetPower(vms[4].ID, "off"))
	w.must(w.sim.SetPower(vms[5].ID, "off"))
	w.must(w.sim.Attach(must(w.sim.CreateDisk("data", gib, vms[6].ID)).ID, vms[6].ID))
	must(w.sim.RebuildVM(vms[7].ID))
	few := w.nodes().expectProblems(3).expect(doctor.Problem, doctor.CheckNoVM, "vm-07").Nodes

	add(8, 24)
	if many := w.nodes().expectProblems(3).Nodes; !reflect.DeepEqual(many[:len(few)], few) {
		t.Errorf("read in bulk:\n%s\none by one:\n%s", asJSON(many[:len(few)]), asJSON(few))
	}
	w.doctor().expectProblems(3)
	before := w.sim.Calls().Counts()
	add(24, 48)
	w.doctor().expectProblems(3)
	if after := w.sim.Calls().Counts(); after.Total() != before.Total() {
		t.Errorf("doctor's calls for 24 nodes: %v\nfor 48: %v", before, after)
	}
}
