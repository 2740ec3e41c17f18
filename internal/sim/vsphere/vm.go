package vsphere

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

const bootDiskBytes = 16 << 30

// VMSpec describes a VM. Only Name is required, and it need not be unique.
type VMSpec struct {
	Name string
	// UUID is the BIOS UUID, which another VM may have too.
	UUID cloud.VMUUID
	// HostName and IP are what VMware Tools reports. HostName is Name unless set.
	HostName, IP string
	// ESXHost runs the VM. Unless set it is the first of Datacenter, which is Lab unless set.
	ESXHost, Datacenter string
	BootController      ControllerKind
	// HardwareVersion is the number in vmx-19.
	HardwareVersion int
	DisableUUID     bool
	ChangeTracking  bool
	Template        bool
}

type vm struct {
	entity
	devices
	id           cloud.VMID
	spec         VMSpec
	instanceUUID string
	host         *host
	home         *datastore
	on           bool
	// lost means that vCenter has no word of the VM, although its host is connected.
	lost      bool
	snapshots []vmSnapshot
	queue     queue
	view      *guestView
	changedAt time.Time
	// config is nil after a change, until it is read. previous is the one read before.
	config, previous *types.VirtualMachineConfigInfo
}

type vmSnapshot struct {
	self    ref
	name    string
	created time.Time
	disks   []*disk
	// config is the VM's at the time.
	config *types.VirtualMachineConfigInfo
}

func (s vmSnapshot) properties(*call) any { return &mo.VirtualMachineSnapshot{Config: *s.config} }

func (c *Cloud) addVM(spec VMSpec, on *host) (*vm, error) {
	self := c.newRef(vmType, "vm-")
	spec.UUID = cloud.VMUUID(strings.ToLower(cmp.Or(string(spec.UUID), "42"+c.newUUID()[2:])))
	spec.HostName = cmp.Or(spec.HostName, spec.Name)
	spec.IP = cmp.Or(spec.IP, fmt.Sprintf("198.18.%d.%d", c.serial/250%250, c.serial%250+1))
	spec.HardwareVersion = cmp.Or(spec.HardwareVersion, c.settings.Version.hardware())
	added := &vm{
		id: cloud.VMID(c.Host() + "/" + self.Value), spec: spec, instanceUUID: "50" + c.newUUID()[2:],
		host: on, home: c.datastores[slices.IndexFunc(c.datastores, on.mounts)], on: !spec.Template,
	}
	if c.options.Guests {
		var err error
		root := filepath.Join(c.options.Dir, "hosts", self.Value)
		if added.view, err = newGuestView(root, spec.UUID, c.settings.GuestLag); err != nil {
			return nil, err
		}
	}
	c.vms = append(c.vms, place(c, added, self, spec.Name, on.datacenter.child("vm")))

	boot := &disk{store: added.home, path: added.directory() + "/boot.vmdk", uuid: c.newDiskUUID(), bytes: bootDiskBytes, provisioning: thin}
	boot.store.files[boot.path] = boot
	boot.store.used += boot.bytes
	first := controller{kind: spec.BootController}
	c.commit(added, devices{controllers: []controller{first}, slots: []slot{{disk: boot, controller: first, mode: persistent}}})
	return added, nil
}

func (v *vm) directory() string { return v.name + "_" + v.self.Value }

func (v *vm) connected() bool { return !v.lost && !v.host.disconnected }

func (v *vm) inSnapshot(d *disk) bool {
	return slices.ContainsFunc(v.snapshots, func(s vmSnapshot) bool { return slices.Contains(s.disks, d) })
}

// commit gives a VM other devices.
func (c *Cloud) commit(v *vm, next devices) {
	for _, old := range v.slots {
		old.disk.holders = without(old.disk.holders, v)
		old.disk.store.use(v, -1)
	}
	v.devices = next
	for _, s := range v.slots {
		s.disk.holders = append(s.disk.holders, v)
		s.disk.store.use(v, 1)
		// A VM that tracks changes turns tracking on for its disks, and they keep it.
		s.disk.tracking = s.disk.tracking || v.spec.ChangeTracking
	}
	c.vmChanged(v)
}

func (s *datastore) use(v *vm, change int) {
	if s.users[v] += change; s.users[v] == 0 {
		delete(s.users, v)
	}
}

// vmChanged gives a VM a new changeVersion.
func (c *Cloud) vmChanged(v *vm) {
	v.config, v.previous = nil, cmp.Or(v.config, v.previous)
	next := v.changedAt.Add(time.Microsecond)
	if v.changedAt = time.Now().Truncate(time.Microsecond); v.changedAt.Before(next) {
		v.changedAt = next
	}
	if v.view != nil && !slices.Contains(c.staleGuests, v) {
		c.staleGuests = append(c.staleGuests, v)
	}
}

func (v *vm) changeVersion() string { return v.changedAt.UTC().Format("2006-01-02T15:04:05.000000Z") }

func (v *vm) properties(c *call) any {
	if v.config == nil {
		v.config = v.configInfo(c.settings)
	}
	properties := &mo.VirtualMachine{
		ManagedEntity: v.managedEntity(),
		Config:        v.config,
		Runtime: types.VirtualMachineRuntimeInfo{
			Host: &v.host.self, ConnectionState: types.VirtualMachineConnectionStateConnected, PowerState: types.VirtualMachinePowerStatePoweredOff,
		},
		Guest:     &types.GuestInfo{GuestState: "notRunning"},
		Snapshot:  v.snapshotInfo(),
		Datastore: refsOf(c.datastores, func(store *datastore) bool { return store.users[v] > 0 }),
	}
	if c.fault.Kind == sim.StaleRead && c.settings.StaleVMReads {
		properties.Config = cmp.Or(v.previous, v.config)
	}
	if !v.connected() {
		properties.Runtime.ConnectionState = types.VirtualMachineConnectionStateDisconnected
	} else if v.on {
		properties.Runtime.PowerState = types.VirtualMachinePowerStatePoweredOn
		properties.Guest = &types.GuestInfo{
			GuestState: "running", HostName: v.spec.HostName, IpAddress: v.spec.IP,
			Net: []types.GuestNicInfo{{Network: "VM Network", IpAddress: []string{v.spec.IP}, Connected: true}},
		}
	}
	properties.Summary = types.VirtualMachineSummary{Vm: &v.self, Runtime: properties.Runtime, Config: types.VirtualMachineConfigSummary{
		Name: v.name, Uuid: string(v.spec.UUID), InstanceUuid: v.instanceUUID, Template: v.spec.Template,
	}}
	return properties
}

func (v *vm) configInfo(settings Settings) *types.VirtualMachineConfigInfo {
	config := &types.VirtualMachineConfigInfo{
		Name: v.name, Uuid: string(v.spec.UUID), InstanceUuid: v.instanceUUID, ChangeVersion: v.changeVersion(),
		Version: fmt.Sprintf("vmx-%02d", v.spec.HardwareVersion), GuestId: "otherLinux64Guest", Template: v.spec.Template,
		ChangeTrackingEnabled: new(v.spec.ChangeTracking),
		Files:                 types.VirtualMachineFileInfo{VmPathName: fmt.Sprintf("[%s] %s/%s.vmx", v.home.name, v.directory(), v.name)},
		Hardware:              types.VirtualHardware{NumCPU: 4, MemoryMB: 8192},
		ExtraConfig:           []types.BaseOptionValue{&types.OptionValue{Key: "nvram", Value: v.name + ".nvram"}},
	}
	if settings.EnableUUIDAsFlag {
		config.Flags.DiskUuidEnabled = new(!v.spec.DisableUUID)
	} else if !v.spec.DisableUUID {
		config.ExtraConfig = append(config.ExtraConfig, &types.OptionValue{Key: "disk.EnableUUID", Value: "TRUE"})
	}
	for _, bus := range v.controllers {
		config.Hardware.Device = append(config.Hardware.Device, bus.device(v.slots))
	}
	for _, s := range v.slots {
		config.Hardware.Device = append(config.Hardware.Device, s.device(v.inSnapshot(s.disk)))
	}
	return config
}

// snapshotInfo shows each snapshot as the child of the one before.
func (v *vm) snapshotInfo() *types.VirtualMachineSnapshotInfo {
	if len(v.snapshots) == 0 {
		return nil
	}
	info := &types.VirtualMachineSnapshotInfo{CurrentSnapshot: new(v.snapshots[len(v.snapshots)-1].self)}
	for _, s := range slices.Backward(v.snapshots) {
		info.RootSnapshotList = []types.VirtualMachineSnapshotTree{{
			Snapshot: s.self, Vm: v.self, Name: s.name, CreateTime: s.created,
			State: types.VirtualMachinePowerStatePoweredOff, ChildSnapshotList: info.RootSnapshotList,
		}}
	}
	return info
}

// destroyVM also deletes the attached disks, except FCDs that have keepAfterDeleteVm.
func (c *Cloud) destroyVM(v *vm) error {
	slots := v.slots
	c.commit(v, devices{})
	c.vms, v.parent.children = without(c.vms, v), without(v.parent.children, &v.entity)
	delete(c.objects, v.self)
	for _, s := range slots {
		if d := s.disk; len(d.holders) == 0 && (d.id == "" || !d.keep) {
			if err := c.removeDisk(d); err != nil {
				return err
			}
		}
	}
	return c.unlocked(v.view.close)
}
