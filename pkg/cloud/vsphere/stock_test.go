package vsphere_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"testing"

	"github.com/vmware/govmomi"
	_ "github.com/vmware/govmomi/cns/simulator"
	"github.com/vmware/govmomi/find"
	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
	_ "github.com/vmware/govmomi/vslm/simulator"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

// govmomi's simulator is a vCenter that others wrote. It drops a new disk's
// metadata, and has no associations and no bulk catalog.
func TestLifeCycleOnGovmomisOwnSimulator(t *testing.T) {
	model := simulator.VPX()
	t.Cleanup(model.Remove)
	check(t, model.Create())
	model.Service.TLS, model.Service.RegisterEndpoints = new(tls.Config), true
	server := model.Service.NewServer()
	t.Cleanup(server.Close)

	ctx := t.Context()
	admin := of(govmomi.NewClient(ctx, server.URL, true)).must(t)
	machine := of(find.NewFinder(admin.Client).VirtualMachine(ctx, "DC0_C0_RP0_VM0")).must(t)
	enableUUID := types.VirtualMachineConfigSpec{ExtraConfig: []types.BaseOptionValue{&types.OptionValue{Key: "disk.EnableUUID", Value: "TRUE"}}}
	check(t, of(machine.Reconfigure(ctx, enableUUID)).must(t).Wait(ctx))
	devicesBefore := len(of(machine.Device(ctx)).must(t))

	config := fmt.Sprintf("[VirtualCenter %q]\nport = %s\nuser = \"user@vsphere.example\"\npassword = pass\nthumbprint = %q\ndatacenters = DC0\n",
		server.URL.Hostname(), server.URL.Port(), soap.ThumbprintSHA256(server.Certificate()))
	options := vsphere.Options{Options: cloud.Options{Cluster: "blue", Config: cloud.ConfigSource{
		Name: "test", Read: func(context.Context) ([]byte, error) { return []byte(config), nil },
	}}}
	d := newDriver(t, options)

	node := cloud.NodeID(machine.UUID(ctx))
	ref := of(d.FindVM(ctx, node)).must(t)
	vm := sim.VM{ID: ref.ID, UUID: ref.UUID}
	wanted := request("pvc-1")
	wanted.Placements = []cloud.Placement{{Nodes: []cloud.NodeID{node}}}
	volume := of(d.CreateVolume(ctx, wanted)).must(t)
	equal(t, "the volume of a retry after a restart", of(newDriver(t, options).CreateVolume(ctx, wanted)).must(t).ID, volume.ID)

	attached := d.attach(vm, volume.ID).must(t)
	sameItems(t, "attached disks", disksOf(attached), volume.Disk)
	equal(t, "digits in diskUUID", len(attached.Disks[0].Context["diskUUID"]), 32)
	equal(t, "devices", len(of(machine.Device(ctx)).must(t)), devicesBefore+1)
	sameItems(t, "holders", d.holders(volume.ID), vm.ID)
	sameItems(t, "volumes", d.listed(), volume.ID)
	wantError(t, d.DeleteVolume(ctx, volume.ID), cloud.Precondition, string(vm.ID))

	sameItems(t, "attached disks", disksOf(d.detach(vm, volume.ID).must(t)))
	equal(t, "devices", len(of(machine.Device(ctx)).must(t)), devicesBefore)
	sameItems(t, "holders", d.holders(volume.ID))

	check(t, d.DeleteVolume(ctx, volume.ID))
	of(d.GetVolume(ctx, volume.ID)).fails(t, cloud.NotFound)
	check(t, d.DeleteVolume(ctx, volume.ID))
}
