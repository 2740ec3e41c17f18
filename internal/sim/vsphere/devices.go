package vsphere

import (
	"fmt"
	"slices"
	"strings"

	"github.com/vmware/govmomi/vim25/types"
)

// ControllerKind is a type of disk controller.
type ControllerKind int

// The kinds of controller. The first three share the four SCSI buses.
const (
	PVSCSI ControllerKind = iota
	LSILogic
	LSILogicSAS
	SATA
	NVMe
)

const (
	scsiBuses   = 4
	unitsPerBus = 16
	widestUnit  = 64
	// controllerUnit is the SCSI controller's own address.
	controllerUnit = 7
	persistent     = string(types.VirtualDiskModePersistent)
)

type controller struct {
	kind ControllerKind
	bus  int32
}

func (c controller) isSCSI() bool { return c.kind <= LSILogicSAS }

func (c controller) key() int32 {
	switch c.kind {
	case SATA:
		return 15000 + c.bus
	case NVMe:
		return 31000 + c.bus
	default:
		return 1000 + c.bus
	}
}

func (c controller) device(slots []slot) types.BaseVirtualDevice {
	common := types.VirtualController{VirtualDevice: types.VirtualDevice{Key: c.key(), ControllerKey: 100}, BusNumber: c.bus}
	for _, s := range slots {
		if s.controller == c {
			common.Device = append(common.Device, s.key())
		}
	}
	scsi := types.VirtualSCSIController{
		VirtualController: common, HotAddRemove: new(true), SharedBus: types.VirtualSCSISharingNoSharing, ScsiCtlrUnitNumber: controllerUnit,
	}
	switch c.kind {
	case LSILogic:
		return &types.VirtualLsiLogicController{VirtualSCSIController: scsi}
	case LSILogicSAS:
		return &types.VirtualLsiLogicSASController{VirtualSCSIController: scsi}
	case SATA:
		return &types.VirtualAHCIController{VirtualSATAController: types.VirtualSATAController{VirtualController: common}}
	case NVMe:
		return &types.VirtualNVMEController{VirtualController: common}
	default:
		return &types.ParaVirtualSCSIController{VirtualSCSIController: scsi}
	}
}

// slot is a disk on a controller.
type slot struct {
	disk       *disk
	controller controller
	unit       int32
	mode       string
	// anonymous devices have no vDiskId, even once their disk is an FCD.
	anonymous bool
}

// key follows from the address, so the next disk in a slot has the key of the last.
func (s slot) key() int32 {
	if s.unit >= unitsPerBus {
		return 131072 + s.controller.bus*256 + s.unit
	}
	return s.controller.key() - s.controller.bus + 1000 + s.controller.bus*unitsPerBus + s.unit
}

// device shows a disk that is in a VM snapshot by the name of its delta file.
func (s slot) device(inSnapshot bool) *types.VirtualDisk {
	d := s.disk
	backing := &types.VirtualDiskFlatVer2BackingInfo{
		VirtualDeviceFileBackingInfo: types.VirtualDeviceFileBackingInfo{FileName: d.fullPath(), Datastore: &d.store.self},
		DiskMode:                     s.mode, Uuid: d.uuid, ThinProvisioned: new(d.provisioning == thin), Sharing: "sharingNone",
	}
	if len(d.snapshots) > 0 {
		backing.Parent, backing.FileName = new(*backing), d.leafPath()
	}
	if inSnapshot {
		backing.Parent = new(*backing)
		backing.FileName = strings.TrimSuffix(backing.FileName, ".vmdk") + "-000001.vmdk"
	}
	device := &types.VirtualDisk{
		VirtualDevice: types.VirtualDevice{Key: s.key(), ControllerKey: s.controller.key(), UnitNumber: new(s.unit), Backing: backing},
		CapacityInKB:  d.bytes >> 10, CapacityInBytes: d.bytes,
	}
	if d.id != "" && !s.anonymous {
		device.VDiskId = &types.ID{Id: d.id}
	}
	return device
}

// devices are a VM's controllers and disks. A change is made to a copy.
type devices struct {
	controllers []controller
	slots       []slot
}

func (d devices) clone() devices { return devices{slices.Clone(d.controllers), slices.Clone(d.slots)} }

func (d devices) find(match func(slot) bool) *slot {
	if index := slices.IndexFunc(d.slots, match); index >= 0 {
		return new(d.slots[index])
	}
	return nil
}

func (d devices) slotOf(held *disk) *slot { return d.find(func(s slot) bool { return s.disk == held }) }

func (d devices) slotWithKey(key int32) *slot {
	return d.find(func(s slot) bool { return s.key() == key })
}

func (d devices) controllerWithKey(key int32) (controller, bool) {
	for _, bus := range d.controllers {
		if bus.key() == key {
			return bus, true
		}
	}
	return controller{}, false
}

func (d devices) isFree(on controller, unit int32) bool {
	return (unit != controllerUnit || !on.isSCSI()) && d.find(func(s slot) bool { return s.controller == on && s.unit == unit }) == nil
}

func (d devices) freeUnits(on controller) []int32 {
	var free []int32
	for unit := range int32(unitsPerBus) {
		if d.isFree(on, unit) {
			free = append(free, unit)
		}
	}
	return free
}

// freeSlots are those on PVSCSI controllers, including controllers yet to be added.
func (d devices) freeSlots() []slot {
	var free []slot
	for bus := range int32(scsiBuses) {
		on := controller{PVSCSI, bus}
		if present, ok := d.controllerWithKey(on.key()); ok && present != on {
			continue
		}
		for _, unit := range d.freeUnits(on) {
			free = append(free, slot{controller: on, unit: unit, mode: persistent})
		}
	}
	return free
}

func tooManyDevices() error {
	return faultf(&types.TooManyDevices{}, "Number of virtual devices exceeds the maximum for a given controller.")
}

// checkAttach says why a VM cannot open a disk. A VM that is off holds no lock.
func (c *Cloud) checkAttach(v *vm, current devices, d *disk) error {
	switch {
	case !v.host.mounts(d.store):
		return faultf(&types.InvalidDatastore{Datastore: &d.store.self, Name: d.store.name},
			"Unable to access file %s: host %s does not mount the datastore", d.fullPath(), v.host.name)
	case current.slotOf(d) != nil || d.lockedAgainst(v):
		c.lockConflicts++
		return vmConfigFault("msg.fileio.lock", fmt.Sprintf("Cannot open the disk '%s' or one of the snapshot disks it depends on. Failed to lock the file", d.fullPath()))
	case d.tracking && !v.spec.ChangeTracking:
		return vmConfigFault("msg.disk.ctkMismatch", "Cannot attach a CBT enabled fcd to a CBT disabled VM")
	default:
		return d.store.checkAccessible()
	}
}

func (d *disk) lockedAgainst(v *vm) bool {
	return slices.ContainsFunc(d.holders, func(holder *vm) bool { return holder != v && holder.on })
}

func (v *vm) checkDetach(d *disk) error {
	if v.inSnapshot(d) {
		return vmConfigFault("msg.disk.hotremove.snapshot",
			"Cannot remove virtual disk from the virtual machine because it or one of its parent disks is part of a snapshot of the virtual machine.")
	}
	return nil
}

// attach puts a disk into the first free PVSCSI slot.
func (c *Cloud) attach(v *vm, d *disk) error {
	free := v.freeSlots()
	if len(free) == 0 {
		return tooManyDevices()
	}
	return c.attachAt(v, d, free[0])
}

// attachAt adds the slot's controller if it is missing.
func (c *Cloud) attachAt(v *vm, d *disk, at slot) error {
	if err := c.checkAttach(v, v.devices, d); err != nil {
		return err
	}
	next := v.clone()
	if !slices.Contains(next.controllers, at.controller) {
		next.controllers = append(next.controllers, at.controller)
	}
	at.disk, at.anonymous = d, d.id == ""
	next.slots = append(next.slots, at)
	c.commit(v, next)
	return nil
}

func (c *Cloud) detach(v *vm, d *disk) error {
	held := v.slotOf(d)
	if held == nil {
		return notFound()
	}
	if err := v.checkDetach(d); err != nil {
		return err
	}
	next := v.clone()
	next.slots = without(next.slots, *held)
	c.commit(v, next)
	return nil
}
