package vsphere

import (
	"cmp"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/types"
)

// vmJob is a task in a VM's queue that changes that many disks.
func (c *call) vmJob(descriptionID string, target ref, disks int, privileges []string, run func(*vm) (any, error)) (job, error) {
	v, err := lookUp[*vm](c, target)
	if err != nil {
		return job{}, err
	}
	return job{
		descriptionID: descriptionID, on: &v.entity, queue: &v.queue,
		duration: c.options.OperationTime + c.options.OperationTime*time.Duration(disks)/10,
		run: func() (any, error) {
			switch {
			case c.objects[target] == nil:
				return nil, noSuchObject(target)
			case !v.connected():
				return nil, faultf(&types.HostNotConnected{}, "Unable to communicate with the remote host, since it is disconnected.")
			case v.spec.Template:
				return nil, notSupported("It is a template.")
			}
			return run(v)
		},
	}, c.require(&v.entity, append(privileges, "System.View")...)
}

// reconfigure makes all the device changes or none.
func (c *call) reconfigure(request *types.ReconfigVM_Task) (job, error) {
	var privileges []string
	disks := 0
	for _, change := range request.Spec.DeviceChange {
		spec, privilege := change.GetVirtualDeviceConfigSpec(), AddRemoveDevice
		if _, isDisk := spec.Device.(*types.VirtualDisk); isDisk {
			disks++
			if privilege = AddExistingDisk; spec.Operation == types.VirtualDeviceConfigSpecOperationRemove {
				privilege = RemoveDisk
			}
		}
		privileges = append(privileges, privilege)
	}
	return c.vmJob("VirtualMachine.reconfigure", request.This, disks, privileges, func(v *vm) (any, error) {
		if version := request.Spec.ChangeVersion; version != "" && version != v.changeVersion() {
			return nil, faultf(&types.ConcurrentAccess{}, "Cannot complete operation due to concurrent modification by another operation.")
		}
		edit := &edit{call: c, vm: v, devices: v.clone(), added: map[int32]controller{}}
		for _, change := range request.Spec.DeviceChange {
			if err := edit.apply(change.GetVirtualDeviceConfigSpec()); err != nil {
				return nil, err
			}
			edit.index++
		}
		c.commit(v, edit.devices)
		for _, d := range edit.destroyed {
			if err := c.removeDisk(d); err != nil {
				return nil, err
			}
		}
		return nil, nil
	})
}

// edit is a reconfigure under way.
type edit struct {
	devices
	call *call
	vm   *vm
	// index is that of the device change in hand.
	index int32
	// added are the new controllers, by the keys that the spec gave them.
	added     map[int32]controller
	destroyed []*disk
}

func (e *edit) invalid(property string) error {
	detail := &types.InvalidDeviceSpec{InvalidVmConfig: types.InvalidVmConfig{Property: property}, DeviceIndex: e.index}
	return faultf(detail, "Invalid configuration for device '%d'.", e.index)
}

func (e *edit) apply(spec *types.VirtualDeviceConfigSpec) error {
	adds := spec.Operation == types.VirtualDeviceConfigSpecOperationAdd
	switch device := spec.Device.(type) {
	case nil:
		return e.invalid("device")
	case *types.VirtualDisk:
		if adds {
			return e.addDisk(device, spec)
		} else if spec.Operation == types.VirtualDeviceConfigSpecOperationRemove {
			return e.removeDisk(device, spec.FileOperation)
		}
	case *types.ParaVirtualSCSIController:
		if adds {
			return e.addController(device)
		}
	}
	return notSupported("The simulator adds and removes disks, and adds PVSCSI controllers.")
}

func (e *edit) addController(device *types.ParaVirtualSCSIController) error {
	added := controller{PVSCSI, device.BusNumber}
	_, busTaken := e.controllerWithKey(added.key())
	_, keyTaken := e.added[device.Key]
	switch {
	case added.bus >= scsiBuses:
		return tooManyDevices()
	case added.bus < 0 || busTaken:
		return e.invalid("busNumber")
	case keyTaken:
		return e.invalid("key")
	case device.SharedBus == "":
		return e.invalid("sharedBus")
	}
	e.controllers, e.added[device.Key] = append(e.controllers, added), added
	return nil
}

// address checks the place that a spec gives a disk.
func (e *edit) address(key int32, unit *int32) (slot, error) {
	on, found := e.added[key]
	if !found {
		if on, found = e.controllerWithKey(key); !found {
			return slot{}, e.invalid("controllerKey")
		}
	}
	highest := int32(unitsPerBus - 1)
	if on.kind == PVSCSI && e.call.settings.WidePVSCSI {
		highest = widestUnit
	}
	if unit == nil || *unit < 0 || *unit > highest || !e.isFree(on, *unit) {
		return slot{}, e.invalid("unitNumber")
	}
	return slot{controller: on, unit: *unit, mode: persistent}, nil
}

func (e *edit) addDisk(device *types.VirtualDisk, spec *types.VirtualDeviceConfigSpec) error {
	backing, ok := device.Backing.(*types.VirtualDiskFlatVer2BackingInfo)
	if !ok || !slices.Contains(types.VirtualDiskMode("").Strings(), backing.DiskMode) {
		return e.invalid("backing")
	}
	if spec.FileOperation != "" {
		return notSupported("The simulator makes no disk in a reconfigure.")
	}
	at, err := e.address(device.ControllerKey, device.UnitNumber)
	if err != nil {
		return err
	}
	// The path alone chooses the disk.
	d := e.call.fileIn(e.vm.host.datacenter, backing.FileName)
	if d == nil {
		return fileNotFound(backing.FileName)
	}
	// A real host might open the parent of a delta for writing, and so ruin the snapshot.
	if backing.FileName != d.leafPath() {
		return fileNotFound(backing.FileName)
	}
	if err := e.call.checkAttach(e.vm, e.devices, d); err != nil {
		return err
	}
	at.disk, at.mode = d, backing.DiskMode
	at.anonymous = d.id == "" || device.VDiskId == nil && e.call.settings.OmitVDiskID
	e.slots = append(e.slots, at)
	return nil
}

// removeDisk goes by the key alone, whichever disk has it now.
func (e *edit) removeDisk(device *types.VirtualDisk, operation types.VirtualDeviceConfigSpecFileOperation) error {
	held := e.slotWithKey(device.Key)
	if held == nil {
		return e.invalid("key")
	}
	e.slots = without(e.slots, *held)
	if operation == types.VirtualDeviceConfigSpecFileOperationDestroy && len(held.disk.holders) == 1 {
		e.destroyed = append(e.destroyed, held.disk)
	}
	return e.vm.checkDetach(held.disk)
}

// diskOfDevice is the disk that a device in a spec stands for, or nil.
func (c *Cloud) diskOfDevice(target ref, device *types.VirtualDisk) *disk {
	v, ok := c.objects[target].(*vm)
	if !ok {
		return nil
	}
	if held := v.slotWithKey(device.Key); held != nil {
		return held.disk
	}
	if backing, ok := device.Backing.(*types.VirtualDiskFlatVer2BackingInfo); ok {
		return c.fileIn(v.host.datacenter, backing.FileName)
	}
	return nil
}

// attachDisk adds no controller.
func (c *call) attachDisk(request *types.AttachDisk_Task) (job, error) {
	return c.vmJob("VirtualMachine.attachDisk", request.This, 1, []string{AddExistingDisk}, func(v *vm) (any, error) {
		d, err := c.fcd(request.DiskId, request.Datastore)
		if err != nil {
			return nil, err
		}
		key, unit := cmp.Or(request.ControllerKey, v.controllers[0].key()), request.UnitNumber
		if on, ok := v.controllerWithKey(key); ok && unit == nil {
			free := v.freeUnits(on)
			if len(free) == 0 {
				return nil, tooManyDevices()
			}
			unit = &free[0]
		}
		at, err := (&edit{call: c, devices: v.devices}).address(key, unit)
		if err != nil {
			return nil, err
		}
		return nil, c.attachAt(v, d, at)
	})
}

func (c *call) detachDisk(request *types.DetachDisk_Task) (job, error) {
	return c.vmJob("VirtualMachine.detachDisk", request.This, 1, []string{RemoveDisk}, func(v *vm) (any, error) {
		return nil, c.detach(v, c.fcds[request.DiskId.Id])
	})
}
