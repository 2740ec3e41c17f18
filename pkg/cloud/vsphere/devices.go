package vsphere

import (
	"cmp"
	"fmt"
	"path"
	"slices"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// A VM has four SCSI buses. More than 16 units on one are not fully supported for volumes.
const (
	scsiBuses   = 4
	unitsPerBus = 16
	// controllerUnit is where a controller sits on its own bus.
	controllerUnit = 7
	// newControllerKey is the temporary key of a new controller on bus 0. Those of new disks lie below.
	newControllerKey = -100
)

// diskDevice is a disk as a VM lists it.
type diskDevice struct {
	*types.VirtualDisk
	// fcd is empty if the disk was attached as a plain file.
	fcd cloud.DiskID
	// base is the first file of its chain: a VM snapshot puts another on top.
	base vmdkPath
	uuid string
	// independent is true if VM snapshots leave the disk out.
	independent bool
}

// diskDevices returns the disks that are backed by files, in the order of their keys.
func diskDevices(devices []types.BaseVirtualDevice) []diskDevice {
	var disks []diskDevice
	for _, device := range devices {
		virtual, ok := device.(*types.VirtualDisk)
		if !ok {
			continue
		}
		d := diskDevice{VirtualDisk: virtual}
		if virtual.VDiskId != nil {
			d.fcd, _ = parseFCD(virtual.VDiskId.Id)
		}
		var file, mode string
		switch backing := virtual.Backing.(type) {
		case *types.VirtualDiskFlatVer2BackingInfo:
			for d.uuid, mode = backing.Uuid, backing.DiskMode; backing != nil; backing = backing.Parent {
				file = backing.FileName
			}
		case *types.VirtualDiskSeSparseBackingInfo:
			for d.uuid, mode = backing.Uuid, backing.DiskMode; backing != nil; backing = backing.Parent {
				file = backing.FileName
			}
		case types.BaseVirtualDeviceFileBackingInfo:
			file = backing.GetVirtualDeviceFileBackingInfo().FileName
		}
		d.independent = mode == string(types.VirtualDiskModeIndependent_persistent) || mode == string(types.VirtualDiskModeIndependent_nonpersistent)
		if d.base, ok = parsePath(file); ok || d.fcd != "" {
			disks = append(disks, d)
		}
	}
	slices.SortFunc(disks, func(a, b diskDevice) int { return cmp.Compare(a.Key, b.Key) })
	return disks
}

// volumeDevices leaves out the boot disk: the first plain file in the VM's own folder.
func volumeDevices(config *types.VirtualMachineConfigInfo) []diskDevice {
	disks := diskDevices(config.Hardware.Device)
	home, _ := parsePath(config.Files.VmPathName + ".vmdk")
	boot := slices.IndexFunc(disks, func(d diskDevice) bool {
		return d.fcd == "" && d.base.datastore == home.datastore && path.Dir(d.base.file) == path.Dir(home.file)
	})
	if boot >= 0 {
		disks = slices.Delete(disks, boot, boot+1)
	}
	return disks
}

// slotName is for people.
func slotName(devices []types.BaseVirtualDevice, d diskDevice) string {
	for _, device := range devices {
		controller, ok := device.(types.BaseVirtualController)
		if !ok || device.GetVirtualDevice().Key != d.ControllerKey || d.UnitNumber == nil {
			continue
		}
		kind := "IDE"
		switch device.(type) {
		case types.BaseVirtualSCSIController:
			kind = "SCSI"
		case types.BaseVirtualSATAController:
			kind = "SATA"
		case *types.VirtualNVMEController:
			kind = "NVMe"
		}
		return fmt.Sprintf("%s %d:%d", kind, controller.GetVirtualController().BusNumber, *d.UnitNumber)
	}
	return fmt.Sprintf("device %d", d.Key)
}

// scsiSlot is a place for a disk. A negative controllerKey means that the
// controller has yet to be added.
type scsiSlot struct {
	bus, unit, controllerKey int32
}

// freeSlots returns every place where a volume could go, those on existing
// controllers first. Only paravirtual controllers that share no bus take volumes.
func freeSlots(devices []types.BaseVirtualDevice) []scsiSlot {
	taken := map[[2]int32]bool{}
	controllers := map[int32]types.BaseVirtualSCSIController{}
	for _, device := range devices {
		if plain := device.GetVirtualDevice(); plain.UnitNumber != nil {
			taken[[2]int32{plain.ControllerKey, *plain.UnitNumber}] = true
		}
		if controller, ok := device.(types.BaseVirtualSCSIController); ok {
			controllers[controller.GetVirtualSCSIController().BusNumber] = controller
		}
	}
	var existing, added []scsiSlot
	for bus := range int32(scsiBuses) {
		into, key := &added, newControllerKey+bus
		if controller, inUse := controllers[bus]; inUse {
			paravirtual, ok := controller.(*types.ParaVirtualSCSIController)
			if !ok || cmp.Or(paravirtual.SharedBus, types.VirtualSCSISharingNoSharing) != types.VirtualSCSISharingNoSharing {
				continue
			}
			into, key = &existing, paravirtual.Key
		}
		for unit := range int32(unitsPerBus) {
			if unit != controllerUnit && !taken[[2]int32{key, unit}] {
				*into = append(*into, scsiSlot{bus, unit, key})
			}
		}
	}
	return append(existing, added...)
}

// deviceChange is one step of a reconfigure, with the disk that it is for.
type deviceChange struct {
	spec *types.VirtualDeviceConfigSpec
	// disk and file are empty for a controller.
	disk cloud.DiskID
	file string
}

// removal has no file operation, so the disk's files are left alone.
func removal(id cloud.DiskID, d diskDevice) deviceChange {
	return deviceChange{&types.VirtualDeviceConfigSpec{Operation: types.VirtualDeviceConfigSpecOperationRemove, Device: d.VirtualDisk}, id, d.base.String()}
}

// additions puts disks into the slots, and adds each controller before its first disk.
func additions(slots []scsiSlot, disks []disk) []deviceChange {
	var changes []deviceChange
	add := func(device types.BaseVirtualDevice, id cloud.DiskID, file string) {
		changes = append(changes, deviceChange{&types.VirtualDeviceConfigSpec{Operation: types.VirtualDeviceConfigSpecOperationAdd, Device: device}, id, file})
	}
	for i, d := range disks {
		slot := slots[i]
		if slot.controllerKey < 0 && (i == 0 || slots[i-1].bus != slot.bus) {
			controller := &types.ParaVirtualSCSIController{}
			controller.Key, controller.BusNumber = slot.controllerKey, slot.bus
			controller.SharedBus, controller.HotAddRemove = types.VirtualSCSISharingNoSharing, new(true)
			add(controller, "", "")
		}
		add(&types.VirtualDisk{
			VDiskId: new(d.vimID()),
			VirtualDevice: types.VirtualDevice{
				Key: newControllerKey - 1 - int32(i), ControllerKey: slot.controllerKey, UnitNumber: &slot.unit,
				Backing: &types.VirtualDiskFlatVer2BackingInfo{
					DiskMode:                     string(types.VirtualDiskModePersistent),
					VirtualDeviceFileBackingInfo: types.VirtualDeviceFileBackingInfo{FileName: d.file, Datastore: &d.store.ref},
				},
			},
		}, d.id, d.file)
	}
	return changes
}
