package vsphere_test

import (
	"os"
	"testing"
	"time"

	"github.com/vmware/govmomi/cns"
	cnstypes "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/fault"
	"github.com/vmware/govmomi/find"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/pbm"
	pbmtypes "github.com/vmware/govmomi/pbm/types"
	"github.com/vmware/govmomi/task"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"
	"github.com/vmware/govmomi/vslm"
	vslmtypes "github.com/vmware/govmomi/vslm/types"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

func (l *lab) cns() *cns.Client { return must(cns.NewClient(l.t.Context(), l.client)) }

func (l *lab) global() *vslm.GlobalObjectManager {
	return vslm.NewGlobalObjectManager(must(vslm.NewClient(l.t.Context(), l.client)))
}

// cnsResult also returns the fault of the first volume.
func (l *lab) cnsResult(started *object.Task, err error) error {
	result, err := l.wait(started, err)
	if err != nil {
		return err
	}
	if failed := result.(cnstypes.CnsVolumeOperationBatchResult).VolumeResults[0].GetCnsVolumeOperationResult().Fault; failed != nil {
		return task.Error{LocalizedMethodFault: failed}
	}
	return nil
}

func (l *lab) register(id cloud.DiskID) error {
	return l.cnsResult(l.cns().CreateVolume(l.t.Context(), []cnstypes.CnsVolumeCreateSpec{{
		Name: "volume", VolumeType: "BLOCK", BackingObjectDetails: &cnstypes.CnsBlockBackingDetails{BackingDiskId: string(id)},
		Metadata: cnstypes.CnsVolumeMetadata{ContainerCluster: cnstypes.CnsContainerCluster{ClusterId: "shop", VSphereUser: vsphere.User}},
	}}))
}

func volumeID(id cloud.DiskID) cnstypes.CnsVolumeId { return cnstypes.CnsVolumeId{Id: string(id)} }

func (l *lab) attachSpecs(vm sim.VM, ids ...cloud.DiskID) (specs []cnstypes.CnsVolumeAttachDetachSpec) {
	for _, id := range ids {
		specs = append(specs, cnstypes.CnsVolumeAttachDetachSpec{VolumeId: volumeID(id), Vm: l.vm(vm).Reference()})
	}
	return specs
}

func (l *lab) cnsAttach(vm sim.VM, ids ...cloud.DiskID) error {
	return l.cnsResult(l.cns().AttachVolume(l.t.Context(), l.attachSpecs(vm, ids...)))
}

func (l *lab) cnsDetach(vm sim.VM, id cloud.DiskID) error {
	return l.cnsResult(l.cns().DetachVolume(l.t.Context(), l.attachSpecs(vm, id)))
}

func (l *lab) cnsExtend(id cloud.DiskID, size int64) error {
	return l.cnsResult(l.cns().ExtendVolume(l.t.Context(), []cnstypes.CnsVolumeExtendSpec{{VolumeId: volumeID(id), CapacityInMb: size}}))
}

func (l *lab) cloneSpec(name string) types.VslmCloneSpec {
	return types.VslmCloneSpec{Name: name, VslmMigrateSpec: types.VslmMigrateSpec{BackingSpec: backingOn(l.store)}}
}

func TestCopiesHoldTheDataOfTheirMoment(t *testing.T) {
	l := newLab(t)
	source := l.create("source")
	write := func(text string) { check(os.WriteFile(l.info(source).File, []byte(text), 0)) }
	content := func(id cloud.DiskID) string { return string(must(os.ReadFile(l.info(id).File))[:3]) }
	write("old")
	snapshot := must(l.wait(l.fcds.CreateSnapshot(t.Context(), l.store, string(source), "nightly"))).(types.ID)
	write("new")

	clone := idOf(must(l.wait(l.fcds.Clone(t.Context(), l.store, string(source), l.cloneSpec("clone")))))
	request := &types.CreateDiskFromSnapshot_Task{
		This: l.fcds.Reference(), Id: types.ID{Id: string(source)}, Datastore: l.store.Reference(), SnapshotId: snapshot, Name: "restored",
	}
	restore := func() (any, error) {
		return l.wait(l.task(must(methods.CreateDiskFromSnapshot_Task(t.Context(), l.client, request)).Returnval), nil)
	}
	restored := idOf(must(restore()))
	l.want("data", content(clone)+content(restored), "newold")
	l.want("protected", []bool{l.info(source).KeepAfterDeleteVM, l.info(clone).KeepAfterDeleteVM, l.info(restored).KeepAfterDeleteVM}, []bool{true, false, false})
	must(methods.SetVStorageObjectControlFlags(t.Context(), l.client, &types.SetVStorageObjectControlFlags{
		This: l.fcds.Reference(), Id: types.ID{Id: string(clone)}, Datastore: l.store.Reference(), ControlFlags: []string{"keepAfterDeleteVm"},
	}))
	l.want("protected by the flag", *must(l.fcds.Retrieve(t.Context(), l.store, string(clone))).Config.KeepAfterDeleteVm, true)

	l.want("snapshot ID", string(l.Snapshots()[0].ID), string(source)+"+"+snapshot.Id)
	l.wantFault(l.finish(l.fcds.ExtendDisk(t.Context(), l.store, string(source), 2)), &types.InvalidState{})
	check(l.finish(l.fcds.Delete(t.Context(), l.store, string(source))))
	l.want("snapshots that outlive their disk", len(l.Snapshots()), 0)
	l.wantFault(second(restore()), &types.NotFound{})
}

func TestAttachedDiskGrowsOnlyThroughCNS(t *testing.T) {
	l := newLab(t)
	id := l.create("a")
	extend := func(size int64) error { return l.finish(l.fcds.ExtendDisk(t.Context(), l.store, string(id), size)) }
	check(extend(3))
	check(extend(3))
	l.wantFault(extend(2), &types.InvalidArgument{})
	check(l.Attach(id, l.vms[0].ID))
	l.wantFault(extend(4), &types.InvalidState{})
	l.wantFault(l.cnsExtend(id, 4), &cnstypes.CnsVolumeNotFoundFault{})
	check(l.register(id))
	l.wantFault(l.register(id), &cnstypes.CnsAlreadyRegisteredFault{})
	check(l.cnsExtend(id, 4))

	volumes := must(l.cns().QueryVolume(t.Context(), &cnstypes.CnsQueryFilter{VolumeIds: []cnstypes.CnsVolumeId{volumeID(id)}})).Volumes
	l.want("sizes", []int64{
		must(os.Stat(l.info(id).File)).Size(), l.disks(l.vms[0])[0].CapacityInBytes, volumes[0].BackingObjectDetails.GetCnsBackingObjectDetails().CapacityInMb << 20,
	}, []int64{4 << 20, 4 << 20, 4 << 20})
	l.SetCNSDown(true)
	l.wantText(l.cnsExtend(id, 5), "503")
}

func TestVersionDecidesWhatCNSDoes(t *testing.T) {
	t.Parallel()
	for version, want := range map[vsphere.Version][]bool{
		vsphere.Version67U3: {false, false, false},
		vsphere.Version70:   {false, false, false},
		vsphere.Version70U2: {true, false, false},
		vsphere.Version80U3: {true, true, false},
		vsphere.Version91:   {true, true, true},
	} {
		l := start(t, sim.Options{VMs: 1}, vsphere.Settings{Version: version})
		a, b, c := l.create("a"), l.create("b"), l.create("c")
		check(l.SetKeepAfterDeleteVM(a, false))
		for _, id := range []cloud.DiskID{a, b, c} {
			check(l.register(id))
		}
		check(l.cnsAttach(l.vms[0], a))
		l.want("version", l.client.ServiceContent.About.Version, version.String())
		l.want(version.String()+" extends online, protects, batches",
			[]bool{l.cnsExtend(a, 2) == nil, l.info(a).KeepAfterDeleteVM, l.cnsAttach(l.vms[0], b, c) == nil}, want)
	}
}

func TestInTreeDiskIsRegisteredOnce(t *testing.T) {
	l := newLab(t)
	made := must(l.CreateVMDK("shared", "kubevols/a b.vmdk", 2*mebibyte))
	l.want("ID", made.ID, cloud.DiskID("[shared] kubevols/a b.vmdk"))
	check(l.Attach(made.ID, l.vms[0].ID))
	found := must(l.wait(must(l.store.Browser(t.Context())).SearchDatastore(t.Context(), "[shared] kubevols", &types.HostDatastoreBrowserSearchSpec{
		MatchPattern: []string{"a b.vmdk"}, Query: []types.BaseFileQuery{&types.VmDiskFileQuery{Details: &types.VmDiskFileQueryFlags{CapacityKb: true}}},
	})))
	l.want("capacity", found.(types.HostDatastoreBrowserSearchResults).File[0].(*types.VmDiskFileInfo).CapacityKb, int64(2048))

	url := l.store.NewURL("kubevols/a b.vmdk").String()
	id := must(l.fcds.RegisterDisk(t.Context(), url, "a")).Config.Id.Id
	l.want("vDiskId of the older device", l.disks(l.vms[0])[0].VDiskId == nil, true)
	var exists *types.AlreadyExists
	fault.As(second(l.fcds.RegisterDisk(t.Context(), url, "a")), &exists)
	l.want("ID in the fault", exists.Name, id)
	l.wantFault(second(l.fcds.RegisterDisk(t.Context(), l.store.NewURL("none.vmdk").String(), "")), &types.FileNotFound{})
}

func TestCatalogueLagsButDatastoresDoNot(t *testing.T) {
	l := newLab(t)
	l.SetCatalogueLag(time.Hour)
	spec := l.spec("same")
	spec.Metadata = []types.KeyValue{{Key: "cluster", Value: "shop"}}
	id, global := types.ID{Id: string(idOf(must(l.wait(l.fcds.CreateDisk(t.Context(), spec)))))}, l.global()
	l.create("same")
	named := func() int {
		query := vslmtypes.VslmVsoVStorageObjectQuerySpec{QueryField: "name", QueryOperator: "equals", QueryValue: []string{"same"}}
		return len(must(global.ListObjectsForSpec(t.Context(), []vslmtypes.VslmVsoVStorageObjectQuerySpec{query}, 10)).Id)
	}
	l.want("on the datastore", len(must(l.fcds.List(t.Context(), l.store))), 2)
	l.want("metadata", must(global.RetrieveMetadata(t.Context(), id, nil, "clu")), spec.Metadata)
	l.want("in the catalogue", named(), 0)
	l.wantFault(second(global.Retrieve(t.Context(), id)), &types.NotFound{})

	l.SetCatalogueLag(0)
	l.want("in the catalogue", named(), 2)
	l.want("bulk metadata", must(global.RetrieveObjects(t.Context(), []types.ID{id}))[0].Metadata, spec.Metadata)
	l.Faults().Inject(sim.Fault{Kind: sim.StaleRead, Times: 1})
	l.wantFault(second(global.Retrieve(t.Context(), id)), &types.NotFound{})
	must(global.Retrieve(t.Context(), id))
}

func TestSyncFaultMeansTheWorkWasDone(t *testing.T) {
	l := newLab(t)
	l.Faults().Inject(sim.Fault{Kind: sim.Preempt})
	_, err := must(l.global().CreateDisk(t.Context(), l.spec("a"))).Wait(t.Context(), time.Minute)
	l.wantFault(err, &vslmtypes.VslmSyncFault{})
	l.want("disks", len(l.Disks()), 1)
}

func TestDiskNeedsRoomAndACompatibleDatastore(t *testing.T) {
	l := newLab(t)
	must(l.AddDatastore(vsphere.DatastoreSpec{Name: "ds-08", Pod: "Pod1", Bytes: mebibyte}))
	gold := must(l.AddPolicy("gold", "ds-08"))
	small := must(find.NewFinder(l.client).Datastore(t.Context(), "/Lab/datastore/Pod1/ds-08"))

	policies := must(pbm.NewClient(t.Context(), l.client))
	l.want("policy", must(policies.ProfileIDByName(t.Context(), "gold")), gold)
	placement := must(policies.CheckRequirements(t.Context(), nil, nil, []pbmtypes.BasePbmPlacementRequirement{
		&pbmtypes.PbmPlacementCapabilityProfileRequirement{ProfileId: pbmtypes.PbmProfileId{UniqueId: gold}},
	}))
	l.want("compatible", placement.CompatibleDatastores(), []pbmtypes.PbmPlacementHub{{HubType: "Datastore", HubId: small.Reference().Value}})

	spec := l.spec("a")
	spec.Profile = []types.BaseVirtualMachineProfileSpec{&types.VirtualMachineDefinedProfileSpec{ProfileId: gold}}
	l.wantFault(l.finish(l.fcds.CreateDisk(t.Context(), spec)), &types.InvalidDatastore{})
	spec.BackingSpec = backingOn(small)
	id := idOf(must(l.wait(l.fcds.CreateDisk(t.Context(), spec))))
	l.want("policy", l.info(id).Policy, "gold")
	l.wantFault(l.finish(l.fcds.CreateDisk(t.Context(), spec)), &types.NoDiskSpace{})
	check(l.finish(l.fcds.Delete(t.Context(), small, string(id))))
	check(l.finish(l.fcds.CreateDisk(t.Context(), spec)))
	check(l.SetDatastoreState("ds-08", vsphere.DatastoreState{Inaccessible: true}))
	l.wantFault(second(l.fcds.List(t.Context(), small)), &types.InaccessibleDatastore{})
}

func TestSwitchesShowTheOtherBehaviour(t *testing.T) {
	t.Parallel()
	for _, on := range []bool{false, true} {
		l := start(t, sim.Options{VMs: 1}, vsphere.Settings{
			CopiesKeepDiskUUID: on, OmitVDiskID: on, SnapshotsBlockDelete: on, StaleVMReads: on, WidePVSCSI: on,
		})
		vm, source, spare := l.vms[0], l.create("source"), l.create("spare")
		clone := idOf(must(l.wait(l.fcds.Clone(t.Context(), l.store, string(source), l.cloneSpec("clone")))))
		check(l.reconfigure(vm, l.add(source, 1), l.add(clone, 2)))
		disks := l.disks(vm)
		l.want("same disk UUID", backingOf(disks[0]).Uuid == backingOf(disks[1]).Uuid, on)
		l.want("no vDiskId", disks[0].VDiskId == nil, on)

		check(l.finish(l.fcds.CreateSnapshot(t.Context(), l.store, string(spare), "nightly")))
		l.want("delete refused", l.finish(l.fcds.Delete(t.Context(), l.store, string(spare))) != nil, on)

		check(l.Detach(clone, vm.ID))
		l.Faults().Inject(sim.Fault{Kind: sim.StaleRead, Times: 1})
		l.want("detached disk still shown", len(l.disks(vm)) == 2, on)
		l.want("unit 64 taken", l.reconfigure(vm, l.add(clone, 64)) == nil, on)
	}
}
