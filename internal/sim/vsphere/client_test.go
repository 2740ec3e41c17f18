package vsphere_test

import (
	"errors"
	"net"
	"net/url"
	"reflect"
	"strconv"
	"strings"
	"testing"

	"github.com/vmware/govmomi/fault"
	"github.com/vmware/govmomi/find"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/session"
	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
	"github.com/vmware/govmomi/vslm"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
)

const mebibyte = 1 << 20

// lab is a simulator and a govmomi client that is logged in to it.
type lab struct {
	*vsphere.Cloud
	t      testing.TB
	client *vim25.Client
	fcds   *vslm.ObjectManager
	store  *object.Datastore
	vms    []sim.VM
}

// must is for set-up, whose failure says nothing of the rule under test.
func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func newLab(t *testing.T) *lab {
	t.Parallel()
	return start(t, sim.Options{VMs: 3}, vsphere.Settings{})
}

func start(t testing.TB, options sim.Options, settings vsphere.Settings) *lab {
	options.Dir = t.TempDir()
	l := &lab{Cloud: must(vsphere.StartWith(options, settings)), t: t}
	t.Cleanup(func() { check(l.Close()) })
	l.client, l.vms = must(l.login(l.Password())), l.VMs()
	l.fcds = vslm.NewObjectManager(l.client)
	l.store = must(find.NewFinder(l.client).DatastoreList(t.Context(), "/Lab/datastore/*"))[0]
	return l
}

func (l *lab) login(password string) (*vim25.Client, error) {
	address := &url.URL{Scheme: "https", Host: net.JoinHostPort(l.Host(), strconv.Itoa(l.Port())), Path: "/sdk"}
	transport := soap.NewClient(address, false)
	check(transport.SetRootCAs(l.CAFile()))
	client := must(vim25.NewClient(l.t.Context(), transport))
	return client, session.NewManager(client).Login(l.t.Context(), url.UserPassword(vsphere.User, password))
}

func (l *lab) wait(task *object.Task, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	info, err := task.WaitForResult(l.t.Context())
	if err != nil {
		return nil, err
	}
	return info.Result, nil
}

func (l *lab) finish(task *object.Task, err error) error {
	_, err = l.wait(task, err)
	return err
}

func (l *lab) task(self types.ManagedObjectReference) *object.Task {
	return object.NewTask(l.client, self)
}

func backingOn(store mo.Reference) *types.VslmCreateSpecDiskFileBackingSpec {
	return &types.VslmCreateSpecDiskFileBackingSpec{VslmCreateSpecBackingSpec: types.VslmCreateSpecBackingSpec{Datastore: store.Reference()}}
}

func (l *lab) spec(name string) types.VslmCreateSpec {
	return types.VslmCreateSpec{Name: name, CapacityInMB: 1, BackingSpec: backingOn(l.store)}
}

func idOf(result any) cloud.DiskID { return cloud.DiskID(result.(types.VStorageObject).Config.Id.Id) }

func (l *lab) create(name string) cloud.DiskID {
	return idOf(must(l.wait(l.fcds.CreateDisk(l.t.Context(), l.spec(name)))))
}

func (l *lab) info(id cloud.DiskID) vsphere.DiskInfo { return must(l.DiskInfo(id)) }

func (l *lab) vm(vm sim.VM) *object.VirtualMachine {
	_, value, _ := strings.Cut(string(vm.ID), "/")
	return object.NewVirtualMachine(l.client, types.ManagedObjectReference{Type: "VirtualMachine", Value: value})
}

func (l *lab) read(vm sim.VM) (properties mo.VirtualMachine) {
	check(l.vm(vm).Properties(l.t.Context(), l.vm(vm).Reference(), nil, &properties))
	return properties
}

// disks returns a VM's disks without the boot disk.
func (l *lab) disks(vm sim.VM) (disks []*types.VirtualDisk) {
	for _, device := range must(l.vm(vm).Device(l.t.Context())).SelectByType(&types.VirtualDisk{})[1:] {
		disks = append(disks, device.(*types.VirtualDisk))
	}
	return disks
}

func backingOf(disk *types.VirtualDisk) *types.VirtualDiskFlatVer2BackingInfo {
	return disk.Backing.(*types.VirtualDiskFlatVer2BackingInfo)
}

type change = types.BaseVirtualDeviceConfigSpec

func addPath(path string, controller, unit int32) change {
	return &types.VirtualDeviceConfigSpec{Operation: "add", Device: &types.VirtualDisk{VirtualDevice: types.VirtualDevice{
		Key: -100 - unit, ControllerKey: controller, UnitNumber: &unit,
		Backing: &types.VirtualDiskFlatVer2BackingInfo{VirtualDeviceFileBackingInfo: types.VirtualDeviceFileBackingInfo{FileName: path}, DiskMode: "persistent"},
	}}}
}

func (l *lab) add(id cloud.DiskID, unit int32) change { return addPath(l.info(id).Path, 1000, unit) }

func addController(key, bus int32) change {
	controller := &types.ParaVirtualSCSIController{}
	controller.Key, controller.BusNumber, controller.SharedBus = key, bus, types.VirtualSCSISharingNoSharing
	return &types.VirtualDeviceConfigSpec{Operation: "add", Device: controller}
}

func remove(key int32) change {
	return &types.VirtualDeviceConfigSpec{Operation: "remove", Device: &types.VirtualDisk{VirtualDevice: types.VirtualDevice{Key: key}}}
}

func (l *lab) begin(vm sim.VM, changes ...change) (*object.Task, error) {
	return l.vm(vm).Reconfigure(l.t.Context(), types.VirtualMachineConfigSpec{DeviceChange: changes})
}

func (l *lab) reconfigure(vm sim.VM, changes ...change) error {
	return l.finish(l.begin(vm, changes...))
}

func (l *lab) ping(client *vim25.Client) error {
	_, err := methods.GetCurrentTime(l.t.Context(), client)
	return err
}

func (l *lab) wantFault(err error, want types.BaseMethodFault) {
	l.t.Helper()
	if !fault.Is(err, want) {
		l.t.Fatalf("got %v, want %T", err, want)
	}
}

func (l *lab) wantText(err error, want string) {
	l.t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		l.t.Fatalf("got %v, want an error with %q", err, want)
	}
}

func (l *lab) want(what string, got, want any) {
	l.t.Helper()
	if !reflect.DeepEqual(got, want) {
		l.t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func (l *lab) await(what string, done func() bool) {
	l.t.Helper()
	testenv.Eventually(l.t, func() error {
		if done() {
			return nil
		}
		return errors.New("waiting until " + what)
	})
}

func second[T any](_ T, err error) error { return err }
