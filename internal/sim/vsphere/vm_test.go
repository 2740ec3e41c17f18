package vsphere_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
)

func TestEveryAPIShowsTheSameAttachment(t *testing.T) {
	l := newLab(t)
	id, vm := l.create("a"), l.vms[0]
	check(l.register(id))
	check(l.reconfigure(vm, l.add(id, 1)))

	device := l.disks(vm)[0]
	uuid := backingOf(device).Uuid
	l.want("vDiskId", device.VDiskId.Id, string(id))
	l.want("UUID prefix", uuid[:7], "6000C29")
	l.want("diskUUID", l.info(id).Holders[vm.ID]["diskUUID"], strings.ToLower(strings.ReplaceAll(uuid, "-", "")))
	l.want("consumers", len(must(l.fcds.Retrieve(t.Context(), l.store, string(id))).Config.ConsumerId), 1)
	associations := must(methods.RetrieveVStorageObjectAssociations(t.Context(), l.client, &types.RetrieveVStorageObjectAssociations{
		This: l.fcds.Reference(), Ids: []types.RetrieveVStorageObjSpec{{Id: *device.VDiskId, Datastore: l.store.Reference()}},
	})).Returnval
	l.want("holder", associations[0].VmDiskAssociations[0].VmId, l.vm(vm).Reference().Value)
	l.wantFault(l.finish(l.fcds.Delete(t.Context(), l.store, string(id))), &types.InvalidState{})
	l.wantFault(l.cnsAttach(l.vms[1], id), &types.ResourceInUse{})

	l.wantFault(l.cnsDetach(l.vms[1], id), &types.NotFound{})
	check(l.cnsDetach(vm, id))
	check(l.vm(l.vms[1]).AttachDisk(t.Context(), string(id), l.store, 0, nil))
	l.want("disks left behind", len(l.disks(vm)), 0)
	l.want("UUID on the next VM", backingOf(l.disks(l.vms[1])[0]).Uuid, uuid)
}

func TestBadReconfigureChangesNothing(t *testing.T) {
	l := newLab(t)
	good, other, held, tracked, vm := l.create("good"), l.create("other"), l.create("held"), l.create("tracked"), l.vms[0]
	check(l.Attach(held, l.vms[1].ID))
	check(l.SetDiskChangeTracking(tracked, true))
	must(l.AddDatastore(vsphere.DatastoreSpec{Name: "local", Hosts: []string{l.ESXHost(l.vms[1].ID)}}))
	far := must(l.CreateVMDK("local", "far.vmdk", mebibyte))
	version := l.read(vm).Config.ChangeVersion

	for _, bad := range []struct {
		change change
		want   types.BaseMethodFault
	}{
		{l.add(other, 7), &types.InvalidDeviceSpec{}},
		{l.add(other, 16), &types.InvalidDeviceSpec{}},
		{l.add(other, 1), &types.InvalidDeviceSpec{}},
		{addPath(l.info(other).Path, 1001, 0), &types.InvalidDeviceSpec{}},
		{addController(-1, 0), &types.InvalidDeviceSpec{}},
		{addController(-1, 4), &types.TooManyDevices{}},
		{remove(2009), &types.InvalidDeviceSpec{}},
		{&types.VirtualDeviceConfigSpec{Operation: "add"}, &types.InvalidDeviceSpec{}},
		{addPath("[shared] missing.vmdk", 1000, 2), &types.FileNotFound{}},
		{l.add(far.ID, 2), &types.InvalidDatastore{}},
		{l.add(good, 2), &types.GenericVmConfigFault{}},
		{l.add(held, 2), &types.GenericVmConfigFault{}},
		{l.add(tracked, 2), &types.GenericVmConfigFault{}},
	} {
		l.wantFault(l.reconfigure(vm, l.add(good, 1), bad.change), bad.want)
		l.want("holders", len(l.info(good).Holders), 0)
	}
	l.want("lock conflicts", l.LockConflicts(), 2)

	spec := types.VirtualMachineConfigSpec{ChangeVersion: version, DeviceChange: []change{l.add(good, 1)}}
	check(l.finish(l.vm(vm).Reconfigure(t.Context(), spec)))
	spec.DeviceChange = []change{l.add(other, 2)}
	l.wantFault(l.finish(l.vm(vm).Reconfigure(t.Context(), spec)), &types.ConcurrentAccess{})
}

func TestVMThatIsOffHoldsNoLockButDisconnectedOneDoes(t *testing.T) {
	l := newLab(t)
	id, holder := l.create("a"), l.vms[0]
	check(l.Attach(id, holder.ID))
	check(l.SetHostConnected(l.ESXHost(holder.ID), false))
	l.want("connection", l.read(holder).Runtime.ConnectionState, types.VirtualMachineConnectionStateDisconnected)
	l.wantFault(l.reconfigure(holder, remove(2001)), &types.HostNotConnected{})
	l.wantText(l.reconfigure(l.vms[1], l.add(id, 1)), "Failed to lock the file")

	check(l.SetPower(holder.ID, cloud.PoweredOff))
	check(l.reconfigure(l.vms[1], l.add(id, 1)))
	l.want("holders", len(l.info(id).Holders), 2)
	l.wantText(l.SetPower(holder.ID, cloud.PoweredOn), "locked")
}

func TestSlotsRunOut(t *testing.T) {
	l := newLab(t)
	l.want("free slots", l.vms[0].FreeSlots, 59)
	vm := must(l.AddVM(vsphere.VMSpec{Name: "old", BootController: vsphere.LSILogic}))
	l.want("free slots beside an LSI controller", vm.FreeSlots, 45)
	check(l.reconfigure(vm, addController(-5, 2), addPath(l.info(l.create("first")).Path, -5, 0)))
	for range 44 {
		check(l.Attach(must(l.CreateDisk("filler", mebibyte, vm.ID)).ID, vm.ID))
	}
	keys := map[int32]bool{}
	for _, disk := range l.disks(vm) {
		keys[disk.Key] = true
	}
	l.want("distinct keys", len(keys), 45)
	last := l.create("last")
	check(l.register(last))
	l.wantFault(l.cnsAttach(vm, last), &types.TooManyDevices{})
}

func TestDestroyedVMTakesUnprotectedDisksWithIt(t *testing.T) {
	l := newLab(t)
	kept, vm := l.create("kept"), l.vms[0]
	clone := idOf(must(l.wait(l.fcds.Clone(t.Context(), l.store, string(kept), l.cloneSpec("clone")))))
	inTree := must(l.CreateVMDK("shared", "kubevols/a.vmdk", mebibyte))
	check(l.reconfigure(vm, l.add(kept, 1), l.add(clone, 2), l.add(inTree.ID, 3)))

	rebuilt := must(l.RebuildVM(vm.ID))
	l.want("survivors", l.Disks(), []sim.Disk{l.info(kept).Disk})
	l.want("holders", len(l.info(kept).Holders), 0)
	l.want("file is gone", os.IsNotExist(second(os.Stat(inTree.File))), true)
	l.want("new UUID, same name", rebuilt.UUID != vm.UUID && rebuilt.Name == vm.Name, true)
	l.wantFault(l.reconfigure(vm), &types.ManagedObjectNotFound{})
}

func TestStorageVMotionRenamesAnAttachedDisk(t *testing.T) {
	l := newLab(t)
	id, vm := l.create("a"), l.vms[0]
	stale := l.add(id, 1)
	check(l.reconfigure(vm, stale))
	before := backingOf(l.disks(vm)[0]).Uuid
	must(l.AddDatastore(vsphere.DatastoreSpec{Name: "new"}))
	path := must(l.MoveDisk(id, "new"))

	after := l.disks(vm)[0]
	l.want("device", []string{backingOf(after).FileName, backingOf(after).Uuid, after.VDiskId.Id}, []string{path, before, string(id)})
	l.want("in the VM's folder", strings.HasPrefix(path, "[new] node-1"), true)
	l.wantFault(second(l.fcds.Retrieve(t.Context(), l.store, string(id))), &types.NotFound{})
	check(l.Detach(id, vm.ID))
	l.wantFault(l.reconfigure(vm, stale), &types.FileNotFound{})
}

func TestVMSnapshotBlocksTheDetachOfDependentDisks(t *testing.T) {
	l := newLab(t)
	vm := l.vms[0]
	check(l.Attach(l.create("dependent"), vm.ID))
	check(l.AttachAt(l.create("independent"), vm.ID, vsphere.Slot{Unit: 2, Mode: "independent_persistent"}))
	check(l.SnapshotVM(vm.ID, "nightly"))
	l.want("snapshot", l.read(vm).Snapshot.RootSnapshotList[0].Name, "nightly")
	l.wantText(l.reconfigure(vm, remove(2001)), "part of a snapshot")
	check(l.reconfigure(vm, remove(2002)))
	check(l.RemoveVMSnapshots(vm.ID))
	check(l.reconfigure(vm, remove(2001)))
}

func (l *lab) taskInfo(task types.ManagedObjectReference) types.TaskInfo {
	var properties mo.Task
	check(l.store.Properties(l.t.Context(), task, []string{"info"}, &properties))
	return properties.Info
}

func TestTasksQueuePerVMAndBlockNoRead(t *testing.T) {
	l := newLab(t)
	a, b, c := l.create("a"), l.create("b"), l.create("c")
	check(l.register(b))
	l.Faults().Inject(sim.Fault{Kind: sim.SlowOperation, Target: string(a), Delay: time.Hour})
	slow := must(l.begin(l.vms[0], l.add(a, 1)))
	queued := must(l.cns().AttachVolume(t.Context(), l.attachSpecs(l.vms[0], b)))
	check(l.reconfigure(l.vms[1], l.add(c, 1)))

	l.await("the first task runs", func() bool { return l.taskInfo(slow.Reference()).State == types.TaskInfoStateRunning })
	l.want("second task", l.taskInfo(queued.Reference()).State, types.TaskInfoStateQueued)
	l.want("recent tasks", l.read(l.vms[0]).RecentTask, []types.ManagedObjectReference{slow.Reference(), queued.Reference()})
	l.want("disks so far", len(l.disks(l.vms[0])), 0)
	l.want("idle", l.Idle(), false)
}

func TestEachDiskAddsATenthToAChange(t *testing.T) {
	t.Parallel()
	l := start(t, sim.Options{VMs: 1, OperationTime: 100 * time.Millisecond}, vsphere.Settings{})
	task := must(l.begin(l.vms[0], l.add(l.create("a"), 1), l.add(l.create("b"), 2), l.add(l.create("c"), 3)))
	check(l.finish(task, nil))
	info := l.taskInfo(task.Reference())
	if took := info.CompleteTime.Sub(*info.StartTime); took < 130*time.Millisecond {
		t.Fatalf("three disks took %v", took)
	}
}

func TestSearchFindsDuplicatesButNoHiddenVM(t *testing.T) {
	l := newLab(t)
	vm := l.vms[0]
	twin := must(l.AddVM(vsphere.VMSpec{Name: "twin", UUID: vm.UUID, HostName: "node-2", IP: "192.0.2.7"}))
	search := func() int {
		return len(must(object.NewSearchIndex(l.client).FindAllByUuid(t.Context(), nil, string(vm.UUID), true, nil)))
	}
	l.want("matches", search(), 2)
	l.want("guest", []string{l.read(twin).Guest.HostName, l.read(twin).Guest.IpAddress}, []string{"node-2", "192.0.2.7"})
	check(l.HideVM(twin.ID, true))
	l.want("matches", search(), 1)
	l.wantFault(second(l.vm(twin).PowerState(t.Context())), &types.NoPermission{})
	l.wantFault(l.reconfigure(twin), &types.NoPermission{})
}

func TestGuestSeesTheDiskUUIDOnlyWithEnableUUID(t *testing.T) {
	testenv.RequireRoot(t)
	t.Parallel()
	l := start(t, sim.Options{VMs: 1, Guests: true}, vsphere.Settings{})
	id, vm := l.create("a"), l.vms[0]
	check(l.reconfigure(vm, l.add(id, 1)))
	uuid := l.info(id).Holders[vm.ID]["diskUUID"]
	seen := func() bool {
		return slices.ContainsFunc(must(filepath.Glob(vm.HostRoot+"/sys/block/*/device/wwid")), func(file string) bool {
			return strings.Contains(string(must(os.ReadFile(file))), uuid)
		})
	}
	l.want("seen once attached", seen(), true)
	check(l.SetEnableUUID(vm.ID, false))
	l.want("seen without EnableUUID", seen(), false)
	check(l.SetEnableUUID(vm.ID, true))
	l.want("seen with EnableUUID", seen(), true)
	check(l.reconfigure(vm, remove(2001)))
	l.want("seen once detached", seen(), false)
}
