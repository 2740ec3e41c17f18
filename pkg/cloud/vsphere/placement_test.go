package vsphere_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/berth-csi/berth/internal/sim"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	zoneKey     = "topology.csi.vmware.com/" + vcsim.ZoneCategory
	nodeWithout = cloud.NodeID("421c7e09-5a33-b1d4-8e60-2f91c70a445b")
)

func placeOf(vms ...sim.VM) cloud.Placement {
	placement := cloud.Placement{Topology: vms[0].Topology}
	for _, vm := range vms {
		placement.Nodes = append(placement.Nodes, vm.NodeID)
	}
	return placement
}

func (d driver) createIn(r cloud.CreateRequest, placements ...cloud.Placement) outcome[cloud.Volume] {
	r.Placements = placements
	return of(d.CreateVolume(d.ctx, r))
}

func zonesOf(volume cloud.Volume) []string {
	var zones []string
	for _, place := range volume.Reach {
		zones = append(zones, place[zoneKey])
	}
	return zones
}

func TestClassNamesItsDatastoreInAnyForm(t *testing.T) {
	l := newLab(t)
	l.create("warms the caches")
	url := l.addDatastore(vcsim.DatastoreSpec{Name: "ds-08", Pod: "Pod1", Bytes: gib})
	l.addDatastore(vcsim.DatastoreSpec{Name: "ds-09", Pod: "Pod1", Bytes: 2 * gib})
	for _, form := range [][3]string{
		{"datastore", "/Lab/Pod1/ds-08", "ds-08"},
		{"datastore", "/Lab/datastore/Pod1/ds-08", "ds-08"},
		{"datastore-migrationparam", "Pod1/ds-08", "ds-08"},
		{"datastore", "ds-08", "ds-08"},
		{"DatastoreURL", url, "ds-08"},
		{"datastoreurl", strings.TrimSuffix(url, "/"), "ds-08"},
		{"datastore", "Pod1", "ds-09"},
	} {
		equal(t, form[1], l.info(l.create(form[1], form[0], form[1]).Disk).Datastore, form[2])
	}
	of(l.CreateVolume(l.ctx, request("a", "datastore", "/Lab/Pod1/ds08"))).fails(t, cloud.Invalid, `did you mean "/Lab/Pod1/ds-08"`)
}

func TestDiskGoesToTheRoomiestDatastoreThatAllNodesReach(t *testing.T) {
	l := newLab(t)
	const huge = 500 << 40
	l.addDatastore(vcsim.DatastoreSpec{Name: "best", Bytes: 200 << 40})
	l.addDatastore(vcsim.DatastoreSpec{Name: "local", Bytes: huge, Hosts: []string{l.vc.ESXHost(l.vms[0].ID)}})
	l.addDatastore(vcsim.DatastoreSpec{Name: "down", Bytes: huge, State: vcsim.DatastoreState{Inaccessible: true}})
	l.addDatastore(vcsim.DatastoreSpec{Name: "serviced", Bytes: huge, State: vcsim.DatastoreState{Maintenance: true}})
	l.addDatastore(vcsim.DatastoreSpec{Name: "suspended", Bytes: huge, State: vcsim.DatastoreState{Suspended: true}})
	l.addDatastore(vcsim.DatastoreSpec{Name: "forbidden", Bytes: huge})
	check(t, l.vc.SetPrivilegeOn("forbidden", vcsim.FileManagement, false))

	withStranger := placeOf(l.vms...)
	withStranger.Nodes = append(withStranger.Nodes, nodeWithout, "a-host-name")
	for name, placements := range map[string][]cloud.Placement{
		"a node has no VM": {withStranger}, "one node": {placeOf(l.vms[0])}, "no nodes": nil,
	} {
		equal(t, name, l.info(l.createIn(request(name), placements...).must(t).Disk).Datastore, "best")
	}
	equal(t, "named", l.info(l.createIn(request("named", "datastore", "local"), withStranger).must(t).Disk).Datastore, "local")
	l.createIn(request("a", "datastore", "local"), placeOf(l.vms[1])).fails(t, cloud.Exhausted, "local", l.vc.ESXHost(l.vms[1].ID))
	l.createIn(request("a", "datastore", "forbidden")).fails(t, cloud.Precondition, vcsim.FileManagement)
}

func TestNewNodeNarrowsTheChoiceAtOnce(t *testing.T) {
	l := newLab(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "two hosts", Bytes: 200 << 40, Hosts: []string{l.vc.ESXHost(l.vms[0].ID), l.vc.ESXHost(l.vms[1].ID)}})
	equal(t, "before", l.info(l.createIn(request("a"), placeOf(l.vms[:2]...)).must(t).Disk).Datastore, "two hosts")
	added := of(l.vc.AddVM(vcsim.VMSpec{Name: "new", ESXHost: l.vc.ESXHost(l.vms[2].ID)})).must(t)
	equal(t, "after", l.info(l.createIn(request("b"), placeOf(l.vms[0], l.vms[1], added)).must(t).Disk).Datastore, vcsim.SharedDatastore)
}

func TestDatastoreThatGoesDownStopsOnlyOneTry(t *testing.T) {
	l := newLab(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "other", Bytes: gib})
	d := l.another(withoutRecords)
	d.create("warms the caches")
	check(t, l.vc.SetDatastoreState("other", vcsim.DatastoreState{Inaccessible: true}))
	d.createIn(request("a")).fails(t, cloud.Uncertain, "other")
	d.create("a")
	equal(t, "disks", len(l.vc.Disks()), 2)
}

func TestFullDatastoreIsFinalAndLeavesNoRecord(t *testing.T) {
	l := newLab(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "small", Bytes: 10 * mib})
	l.create("fits", "datastore", "small")
	l.createIn(request("does not", "datastore", "small")).fails(t, cloud.Exhausted, "small", "8 MiB")
	equal(t, "records", l.records.count(), 1)
	equal(t, "capacity", of(l.Capacity(l.ctx, cloud.Parameters{"datastore": "small"}, placeOf(l.vms...))).must(t), cloud.Capacity{Available: 2 * mib, LargestVolume: 2 * mib})
}

func TestStoragePolicyChoosesTheDatastoreAndCanChange(t *testing.T) {
	l := newLab(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "flash", Bytes: gib})
	of(l.vc.AddPolicy("gold", "flash")).must(t)
	of(l.vc.AddPolicy("bronze", vcsim.SharedDatastore)).must(t)
	volume := l.create("pvc-1", "storagepolicyname", "gold")
	equal(t, "datastore", l.info(volume.Disk).Datastore, "flash")
	equal(t, "policy", l.info(volume.Disk).Policy, "gold")
	l.createIn(request("a", "storagepolicyname", "glod")).fails(t, cloud.Invalid, `did you mean "gold"`)
	l.createIn(request("a", "storagepolicyname", "bronze", "datastore", "flash")).fails(t, cloud.Invalid, "bronze", "flash")

	of(l.vc.AddPolicy("silver", "flash")).must(t)
	overridden := request("pvc-2", "storagepolicyname", "bronze")
	overridden.Mutable = cloud.Parameters{"storagePolicyName": "silver"}
	equal(t, "policy of the attributes class", l.info(l.createIn(overridden).must(t).Disk).Policy, "silver")

	modify := func(policy string) error {
		return l.ModifyVolume(l.ctx, volume.ID, cloud.Parameters{"storagepolicyname": policy})
	}
	check(t, modify("silver"))
	equal(t, "policy", l.info(volume.Disk).Policy, "silver")
	l.attach(l.vms[0], volume.ID).must(t)
	check(t, modify("gold"))
	equal(t, "policy while attached", l.info(volume.Disk).Policy, "gold")
	wantError(t, modify("bronze"), cloud.Invalid, "flash")
}

func TestZonesComeFromTagsAndBindTheDisk(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 2, Zones: 2}, vcsim.Settings{})
	first, second := placeOf(l.vms[0]), placeOf(l.vms[1])
	equal(t, "topology", l.Info().Topology, true)
	for _, vm := range l.vms {
		if got := of(l.Topology(l.ctx, refOf(vm))).must(t); !maps.Equal(got, vm.Topology) {
			t.Errorf("%s is in %v, want %v", vm.Name, got, vm.Topology)
		}
	}
	equal(t, "sessions", l.vc.Sessions(), 1)

	volume := l.createIn(request("a"), second, first).must(t)
	equal(t, "datastore", l.info(volume.Disk).Datastore, "zone-2-ds")
	sameItems(t, "reach", zonesOf(volume), "zone-2")
	l.createIn(request("a"), first).fails(t, cloud.AlreadyExists, "zone-2-ds")
	sameItems(t, "reach without nodes", zonesOf(l.createIn(request("b"), cloud.Placement{Topology: first.Topology}).must(t)), "zone-1")
	sameItems(t, "reach of a named datastore", zonesOf(l.createIn(request("c", "datastore", "zone-2-ds"), first, second).must(t)), "zone-2")
	sameItems(t, "reach without placements", zonesOf(l.create("d", "datastore", "zone-1-ds")), "zone-1")
	l.createIn(request("e"), cloud.Placement{Topology: cloud.Topology{zoneKey: "zone-9"}}).fails(t, cloud.Exhausted, "zone-9")
	equal(t, "capacity out of reach", of(l.Capacity(l.ctx, cloud.Parameters{"datastore": "zone-1-ds"}, second)).must(t), cloud.Capacity{})

	l.addDatastore(vcsim.DatastoreSpec{Name: "stretched", Bytes: gib})
	check(t, l.vc.Tag("stretched", "cns.vmware.topology-preferred-datastores", "zone-1"))
	sameItems(t, "reach of the preferred datastore", zonesOf(l.another().createIn(request("f"), first, second).must(t)), "zone-1", "zone-2")
}

func TestRetryKeepsItsDiskThoughANewNodeCannotReachIt(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 3, Zones: 1}, vcsim.Settings{})
	l.addDatastore(vcsim.DatastoreSpec{Name: "two hosts", Hosts: []string{l.vc.ESXHost(l.vms[0].ID), l.vc.ESXHost(l.vms[1].ID)}})
	wanted := request("a", "datastore", "two hosts")
	first := l.createIn(wanted, placeOf(l.vms[:2]...)).must(t)
	equal(t, "volume", l.createIn(wanted, placeOf(l.vms...)).must(t).ID, first.ID)
}

func TestMissingZoneTagIsNamedAndSeenOnceAttached(t *testing.T) {
	l := newLab(t)
	d := l.another(l.withConfig(l.vc.ConfigSection() + "[Labels]\nzone = z\nregion = r\n"))
	check(t, l.vc.Tag(vcsim.Datacenter, "r", "north"))
	of(d.Topology(l.ctx, refOf(l.vms[0]))).fails(t, cloud.Precondition, l.vc.ESXHost(l.vms[0].ID), `"z"`)
	check(t, l.vc.Tag(l.vc.ESXHost(l.vms[0].ID), "z", "rack-1"))
	place := of(d.Topology(l.ctx, refOf(l.vms[0]))).must(t)
	equal(t, "region", place["failure-domain.beta.kubernetes.io/region"], "north")
	equal(t, "zone for in-tree volumes", place["topology.csi.vmware.com/zone"], "rack-1")
}

func TestOnlyConfiguredDatacentersAreUsed(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1}, vcsim.Settings{MoreDatacenters: []string{"East", "West"}})
	east := of(l.vc.AddVM(vcsim.VMSpec{Name: "east", Datacenter: "East"})).must(t)
	west := of(l.vc.AddVM(vcsim.VMSpec{Name: "west", Datacenter: "West"})).must(t)
	d := l.another(l.withConfig(l.vc.ConfigSection() + "datacenters = \"Lab, East\"\n"))
	equal(t, "VM", of(d.FindVM(l.ctx, east.NodeID)).must(t), refOf(east))
	of(d.FindVM(l.ctx, west.NodeID)).fails(t, cloud.NotFound)
	volume := d.createIn(request("a"), placeOf(east)).must(t)
	equal(t, "datastore", l.info(volume.Disk).Datastore, "East-shared")
	d.attach(east, volume.ID).must(t)
	d.createIn(request("b", "datastore", "West-shared")).fails(t, cloud.Invalid)

	misspelt := l.another(l.withConfig(l.vc.ConfigSection() + "datacenters = Est\n"))
	of(misspelt.FindVM(l.ctx, east.NodeID)).fails(t, cloud.Precondition, `"Est"`, "/East")
}

func TestSeveralVCenters(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, Zones: 1}, vcsim.Settings{})
	far := startVCenter(t, sim.Options{VMs: 2}, vcsim.Settings{Host: "127.0.0.2"})
	check(t, far.Tag(vcsim.Datacenter, vcsim.ZoneCategory, "far"))
	config := l.withConfig(l.vc.ConfigSection() + far.ConfigSection() + "[Labels]\ntopology-categories = " + vcsim.ZoneCategory + "\n")
	d := l.another(config)
	nearVM, farVM := l.vms[0], far.VMs()[0]
	farVM.Topology = of(d.Topology(l.ctx, of(d.FindVM(l.ctx, farVM.NodeID)).must(t))).must(t)

	volume := d.createIn(request("far"), placeOf(farVM), placeOf(nearVM)).must(t)
	sameItems(t, "reach", zonesOf(volume), "far")
	equal(t, "disks in the far vCenter", len(far.Disks()), 1)
	l.another(config).attach(nearVM, volume.ID).fails(t, cloud.Precondition, far.Host())
	l.another(config).attach(farVM, volume.ID).must(t)

	of(far.AddVM(vcsim.VMSpec{Name: "replica", UUID: nearVM.UUID})).must(t)
	of(d.FindVM(l.ctx, nearVM.NodeID)).fails(t, cloud.Precondition, "replica", nearVM.Name)

	// A vCenter that is down proves nothing absent, and holds up no other.
	far.Faults().Inject(sim.Fault{Kind: sim.ServerError})
	d = l.another(config)
	of(d.FindVM(l.ctx, farVM.NodeID)).fails(t, cloud.Unavailable, far.Host())
	wantError(t, d.DeleteVolume(l.ctx, volume.ID), cloud.Unavailable, far.Host())
	equal(t, "VM", of(d.FindVM(l.ctx, nearVM.NodeID)).must(t), refOf(nearVM))
	d.attach(nearVM, d.createIn(request("near"), placeOf(nearVM), placeOf(farVM)).must(t).ID).must(t)
}
