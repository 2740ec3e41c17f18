package azure_test

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
)

// wantFindings takes a text that each finding must hold, in order.
func (r *rig) wantFindings(findings []cloud.Finding, want ...string) {
	r.t.Helper()
	if len(findings) != len(want) {
		r.t.Fatalf("got findings %q, want %q", findings, want)
	}
	for i, finding := range findings {
		if !strings.Contains(fmt.Sprint(finding), want[i]) || finding.Object == "" || finding.Problem == "" || finding.Fix == "" {
			r.t.Errorf("got finding %q, want a whole one with %q", finding, want[i])
		}
	}
}

func TestDocumentedRoleIsEnoughForEverything(t *testing.T) {
	page, err := os.ReadFile("../../../docs/azure.md")
	if err != nil {
		t.Fatal(err)
	}
	var role []string
	for _, match := range regexp.MustCompile(`(?m)^ +"(Microsoft\.Compute/[^"]+)",?$`).FindAllStringSubmatch(string(page), -1) {
		role = append(role, match[1])
	}
	for _, kind := range []azuresim.Kind{azuresim.Standalone, azuresim.Uniform} {
		r := newRig(t, rigOptions{vm: azuresim.VMSpec{Kind: kind}})
		r.sim.SetRole(role...)
		ref, err := r.FindVM(r.ctx, "node-1")
		r.must(err)
		r.wantFindings(r.DiagnoseAccess(r.ctx, []cloud.VMRef{ref}))
		a := r.disk("a")
		r.apply(r.vms[0], r.attaching(a))
		r.sim.SetSwitches(azuresim.Switches{NoAttachDetach: true})
		r.apply(r.vms[0], detaching(a))
		restore := order("b", 1, nil)
		restore.FromSnapshot = r.snapshot("s", a, nil).ID
		r.create(restore)
		r.must(r.DeleteSnapshot(r.ctx, restore.FromSnapshot))
		r.must(r.DeleteVolume(r.ctx, a.ID))
	}
}

func TestMissingRightsAreNamed(t *testing.T) {
	r := newRig(t, rigOptions{})
	refs := []cloud.VMRef{refOf(r.vms[0]), refOf(r.vms[1])}
	r.sim.SetRole("microsoft.compute/*", "!*/snapshots/delete", "!*/skus/read", "!*/virtualMachines/write")
	r.wantFindings(r.DiagnoseAccess(r.ctx, refs), "Microsoft.Compute/snapshots/delete", "Microsoft.Compute/skus/read")

	r.sim.SetRole("*")
	r.must(r.sim.HideVM(r.vms[1].ID, true))
	r.wantFindings(r.DiagnoseAccess(r.ctx, refs), "node-2 Berth's identity lacks Microsoft.Compute/virtualMachines/attachDetachDataDisks/action", "virtualMachines/read")
	r.wantEqual("writes", r.sim.Calls().Counts().Writes(), 0)

	r.sim.SetPassword("another")
	r.wantFindings(r.restarted(azure.Options{}).DiagnoseAccess(r.ctx, refs), "the secret is wrong")
}

func TestClassIsCheckedAgainstAzureAndTheVMs(t *testing.T) {
	r := newRig(t, rigOptions{})
	refs := []cloud.VMRef{refOf(r.vms[0]), refOf(r.addVM(azuresim.VMSpec{Name: "old", Size: azuresim.SizeNoPremium}))}
	r.sim.AddLinkedResource(linkedID("diskAccesses"))
	r.wantFindings(r.DiagnoseClass(r.ctx, cloud.Parameters{"diskAccessID": linkedID("diskAccesses"), "location": "westeurope"}, refs))
	for want, parameters := range map[string]cloud.Parameters{
		`did you mean "skuName"`:                 {"sku": "Premium_LRS"},
		"ResourceGroupNotFound":                  {"resourceGroup": "nowhere"},
		"diskEncryptionSets/one":                 {"diskEncryptionSetID": linkedID("diskEncryptionSets")},
		"berth-nodes/old size Standard_D2_v5":    {"skuName": "Premium_LRS"},
		"cannot attach the class's disks in far": {"location": "far"},
	} {
		r.wantFindings(r.DiagnoseClass(r.ctx, parameters, refs), want)
	}
}
