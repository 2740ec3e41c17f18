package vsphere_test

import (
	"context"
	"maps"
	"sync"
	"testing"

	"github.com/berth-csi/berth/internal/sim"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

// inTreePath is a PersistentVolume's spelling of the disk that inTreeDisk makes.
const inTreePath = cloud.VolumeID("[folder/shared]  kubevols/data 1.vmdk")

func (l *lab) inTreeDisk() cloud.DiskID {
	return of(l.vc.CreateVMDK(vcsim.SharedDatastore, "kubevols/data 1.vmdk", 8*mib)).must(l.t).ID
}

type migrations struct {
	mu    sync.Mutex
	disks map[cloud.VolumeID]cloud.DiskID
}

func (m *migrations) option(options *vsphere.Options) { options.Migrations = m }

func (m *migrations) List(context.Context) (map[cloud.VolumeID]cloud.DiskID, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.disks), nil
}

func (m *migrations) Add(_ context.Context, path cloud.VolumeID, disk cloud.DiskID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.disks[path] = disk
	return nil
}

func (m *migrations) Delete(_ context.Context, disk cloud.DiskID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.disks, func(_ cloud.VolumeID, other cloud.DiskID) bool { return other == disk })
	return nil
}

func TestReadingAnInTreeDiskWritesNothing(t *testing.T) {
	l := newLab(t)
	path := l.inTreeDisk()
	equal(t, "disk", of(l.ResolveDisk(l.ctx, inTreePath)).must(t), path)
	volume := of(l.GetVolume(l.ctx, inTreePath)).must(t)
	equal(t, "disk", volume.Disk, path)
	equal(t, "size", volume.Bytes, 8*mib)
	sameItems(t, "volumes", l.listed(inTreePath, "[shared] kubevols/gone.vmdk", "[gone] a.vmdk"), inTreePath)
	of(l.GetVolume(l.ctx, "[shared] kubevols/gone.vmdk")).fails(t, cloud.NotFound)
	// The account may only have lost sight of that datastore.
	wantError(t, l.DeleteVolume(l.ctx, "[gone] a.vmdk"), cloud.Precondition, `"gone"`)
	equal(t, "writes", l.vc.Calls().Counts().Writes(), 0)
	equal(t, "records", l.records.count(), 0)
}

func TestInTreeDiskIsProtectedBeforeItsFirstAttach(t *testing.T) {
	l := newLab(t)
	path := l.inTreeDisk()
	attachments := l.prepare(inTreePath)
	equal(t, "keepAfterDeleteVm", l.info(path).KeepAfterDeleteVM, true)
	equal(t, "disk", attachments[0].Disk, l.info(path).ID)
	l.apply(l.vms[0], cloud.DiskChange{Attach: attachments}).must(t)
	check(t, l.vc.DeleteVM(l.vms[0].ID))
	l.attach(l.vms[1], inTreePath).must(t)
}

func TestInTreeDiskIsNotAttachedUnprotected(t *testing.T) {
	l := newLab(t)
	l.inTreeDisk()
	l.vc.Faults().Inject(sim.Fault{Kind: sim.LoseReply, Operation: sim.UpdateDisk, Times: 1})
	prepare := func(d driver) outcome[cloud.Attachment] {
		return of(d.PrepareAttach(l.ctx, cloud.AttachRequest{Volume: inTreePath}))
	}
	prepare(l.driver).fails(t, cloud.Uncertain, "register")
	registered := l.vc.Disks()[0].ID
	equal(t, "the disk before it is on record", of(l.another().ResolveDisk(l.ctx, inTreePath)).must(t), registered)

	remove := l.vc.Faults().Inject(sim.Fault{Kind: sim.Refuse, Operation: sim.UpdateDisk})
	prepare(l.another()).fails(t, cloud.Denied, "keepAfterDeleteVm")
	remove()
	equal(t, "disk", prepare(l.another()).must(t).Disk, registered)
	equal(t, "keepAfterDeleteVm", l.info(registered).KeepAfterDeleteVM, true)
}

func TestDiskAttachedBeforeBerthHasOneName(t *testing.T) {
	l := newLab(t)
	vm, path := l.vms[0], l.inTreeDisk()
	check(t, l.vc.AttachAt(path, vm.ID, vcsim.Slot{Controller: vcsim.LSILogicSAS, Bus: 1, Unit: 2, Mode: "independent_persistent"}))
	oneName := func(d driver) {
		t.Helper()
		listed := disksOf(of(d.GetVM(l.ctx, refOf(vm))).must(t))
		sameItems(t, "the VM's disks", listed, of(d.ResolveDisk(l.ctx, inTreePath)).must(t))
		sameItems(t, "holders", d.holders(inTreePath), vm.ID)
		sameItems(t, "holders in a list", of(d.ListVolumes(l.ctx, []cloud.VolumeID{inTreePath})).must(t)[0].Holders, vm.ID)
	}
	oneName(l.driver)
	wantError(t, l.DeleteVolume(l.ctx, inTreePath), cloud.Precondition, string(vm.ID))

	equal(t, "slot after a repeated attach", l.attach(vm, inTreePath).must(t).Disks[0].Slot, "SCSI 1:2")
	equal(t, "reconfigures", l.callsOf("ReconfigVM_Task"), 0)
	oneName(l.driver)
	oneName(l.another())
	oneName(l.another(withoutRecords))
	sameItems(t, "disks", disksOf(l.another().detach(vm, inTreePath).must(t)))
	equal(t, "holders", len(l.info(path).Holders), 0)
}

func TestUnregisteredDiskIsDetachedByItsPath(t *testing.T) {
	l := newLab(t)
	vm, path := l.vms[0], l.inTreeDisk()
	check(t, l.vc.AttachAt(path, vm.ID, vcsim.Slot{Controller: vcsim.SATA}))
	l.detach(vm, inTreePath).must(t)
	equal(t, "holders", len(l.info(path).Holders), 0)
}

func TestUnregisteredDiskOfAHiddenVMDoesNotLookFree(t *testing.T) {
	l := newLab(t)
	check(t, l.vc.AttachAt(l.inTreeDisk(), l.vms[0].ID, vcsim.Slot{Bus: 1}))
	check(t, l.vc.HideVM(l.vms[0].ID, true))
	equal(t, "holders to a read", len(l.holders(inTreePath)), 1)
	wantError(t, l.DeleteVolume(l.ctx, inTreePath), cloud.Precondition)
	equal(t, "holders to an attach", len(l.prepare(inTreePath)[0].Holders), 1)
}

func TestMovedDiskIsFollowedByItsID(t *testing.T) {
	l := newLab(t)
	l.inTreeDisk()
	volumes := []cloud.VolumeID{inTreePath, l.create("pvc-1").ID}
	attached := l.attach(l.vms[0], volumes...).must(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "new"})
	for _, id := range disksOf(attached) {
		of(l.vc.MoveDisk(id, "new")).must(t)
	}
	for i, d := range []driver{l.another(), l.driver} {
		for _, volume := range volumes {
			d.detach(l.vms[i], volume).must(t)
		}
		sameItems(t, "disks", disksOf(d.attach(l.vms[i+1], volumes...).must(t)), disksOf(attached)...)
		sameItems(t, "volumes", d.listed(inTreePath), volumes...)
	}
}

func TestOfficialDriversMapIsReadAndKeptUp(t *testing.T) {
	l := newLab(t)
	moved := cloud.DiskID(l.disks(1)[0])
	const stale = cloud.VolumeID("[retired] kubevols/old.vmdk")
	official := &migrations{disks: map[cloud.VolumeID]cloud.DiskID{stale: moved}}
	d := l.another(official.option)
	l.inTreeDisk()

	attachments := d.prepare(stale, inTreePath)
	equal(t, "the moved disk", attachments[0].Disk, moved)
	equal(t, "the official map", of(official.List(l.ctx)).must(t)[inTreePath], attachments[1].Disk)
	equal(t, "the moved disk once that map is gone", of(l.another().ResolveDisk(l.ctx, stale)).must(t), moved)

	check(t, d.DeleteVolume(l.ctx, stale))
	check(t, l.another(official.option).DeleteVolume(l.ctx, cloud.VolumeID(attachments[1].Disk)))
	equal(t, "disks, records and entries", len(l.vc.Disks())+l.records.count()+len(official.disks), 0)
}

func TestInTreeClassGivesAPathThatKeepsWorking(t *testing.T) {
	l := newLab(t)
	url := l.addDatastore(vcsim.DatastoreSpec{Name: "legacy", Bytes: gib})
	d := l.another(l.withConfig(l.vc.ConfigSection() + "migration-datastore-url = \"" + url + "\"\n"))
	volume := d.create("pvc-1", "csimigration", "true", "diskformat-migrationparam", "thin")
	path := cloud.VolumeID(volume.Context["initialvolumefilepath"])
	equal(t, "path", string(path), l.info(volume.Disk).Path)
	equal(t, "datastore", l.info(volume.Disk).Datastore, "legacy")

	of(l.vc.MoveDisk(volume.Disk, vcsim.SharedDatastore)).must(t)
	equal(t, "size", of(l.another().ExpandVolume(l.ctx, path, cloud.SizeRange{Required: 9 * mib})).must(t), 9*mib)
	check(t, l.another().DeleteVolume(l.ctx, path))
	equal(t, "disks and records", len(l.vc.Disks())+l.records.count(), 0)
}

func TestUnregisteredDiskIsDeleted(t *testing.T) {
	l := newLab(t)
	l.inTreeDisk()
	check(t, l.DeleteVolume(l.ctx, inTreePath))
	check(t, l.DeleteVolume(l.ctx, inTreePath))
	equal(t, "disks and records", len(l.vc.Disks())+l.records.count(), 0)
}

func TestPathOnTwoDatastoresOfOneNameIsRefused(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, Zones: 1}, vcsim.Settings{})
	far := startVCenter(t, sim.Options{VMs: 1, Zones: 1}, vcsim.Settings{Host: "127.0.0.2"})
	for _, vc := range []*vcsim.Cloud{l.vc, far} {
		of(vc.CreateVMDK("zone-1-ds", "kubevols/a.vmdk", mib)).must(t)
	}
	d := l.another(l.withConfig(l.vc.ConfigSection() + far.ConfigSection() + "[Labels]\ntopology-categories = " + vcsim.ZoneCategory + "\n"))
	wantError(t, d.DeleteVolume(l.ctx, "[zone-1-ds] kubevols/a.vmdk"), cloud.Precondition, l.vc.Host(), far.Host())
}

func TestHiddenVMThatIsOffStillKeepsItsDiskFromDeletion(t *testing.T) {
	l := newLab(t)
	check(t, l.vc.AttachAt(l.inTreeDisk(), l.vms[0].ID, vcsim.Slot{Bus: 1}))
	check(t, l.vc.SetPower(l.vms[0].ID, cloud.PoweredOff))
	check(t, l.vc.HideVM(l.vms[0].ID, true))
	wantError(t, l.DeleteVolume(l.ctx, inTreePath), cloud.Precondition, "attached")
	equal(t, "deletes sent", l.callsOf("DeleteVStorageObject_Task"), 0)
}

func TestVSANFolderNameLeadsToTheDiskThatAVMListsByUUID(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 2}, vcsim.Settings{Version: vcsim.Version70U2})
	l.addDatastore(vcsim.DatastoreSpec{Name: "vsan", Type: "vsan"})
	const written = cloud.VolumeID("[vsan] kubevols/a.vmdk")
	actual := of(l.vc.CreateVMDK("vsan", "kubevols/a.vmdk", mib)).must(t).ID
	if actual == cloud.DiskID(written) {
		t.Fatal("the simulator gave the folder no UUID")
	}
	check(t, l.vc.AttachAt(actual, l.vms[0].ID, vcsim.Slot{Bus: 1}))
	sameItems(t, "volumes", l.listed(written), written)
	sameItems(t, "holders", l.holders(written), l.vms[0].ID)
	l.detach(l.vms[0], written).must(t)
	sameItems(t, "holders", l.holders(written))
	l.attach(l.vms[1], written).must(t)
	check(t, l.DeleteVolume(l.ctx, "[vsan] kubevols/gone.vmdk"))
}

func TestDiskIsRegisteredOnADatastoreWithASpaceInItsName(t *testing.T) {
	l := newLab(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "fast + large (1)"})
	path := of(l.vc.CreateVMDK("fast + large (1)", "kubevols/a.vmdk", mib)).must(t).ID
	sameItems(t, "disks", disksOf(l.attach(l.vms[0], cloud.VolumeID(path)).must(t)), l.info(path).ID)
}
