package azure

import (
	"fmt"
	"slices"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

var vmWritePolicies = []*policy{attachDetach, putVM, updateVM, updateInstance}

func (c *Cloud) withVM(id cloud.VMID, do func(*machine) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	vm := c.vms[lower(id)]
	if vm == nil {
		return fmt.Errorf("the simulator has no VM %s", id)
	}
	return do(vm)
}

// CreateDisk makes an untagged StandardSSD_LRS disk in the VM's zone, or with an
// empty VMID in none. Its size is rounded up to whole GiB.
func (c *Cloud) CreateDisk(name string, bytes int64, near cloud.VMID) (sim.Disk, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	spec := diskSpec{Location: Location, Properties: diskProperties{CreationData: creationData{Option: "Empty"}, SizeGiB: (bytes + gib - 1) / gib}}
	spec.SKU.Name = "StandardSSD_LRS"
	id, vm := computeID(Subscription, ResourceGroup, "disks/"+name), c.vms[lower(near)]
	switch {
	case vm == nil && near != "":
		return sim.Disk{}, fmt.Errorf("the simulator has no VM %s", near)
	case c.disks[lower(id)] != nil:
		return sim.Disk{}, fmt.Errorf("disk %s exists", name)
	case vm != nil && vm.Zone != "":
		spec.Zones = []string{vm.Zone}
	}
	d, err := c.newDisk(id, spec)
	if err != nil {
		return sim.Disk{}, err
	}
	return d.describe(), nil
}

// Attach puts a disk on the VM's lowest free LUN at once. Like any write, it
// preempts the VM's running operation, or is refused because of it.
func (c *Cloud) Attach(disk cloud.DiskID, vm cloud.VMID) error {
	return c.meddle(vm, []wanted{{DiskID: string(disk)}}, nil)
}

// AttachAt is Attach, on the given LUN.
func (c *Cloud) AttachAt(disk cloud.DiskID, vm cloud.VMID, lun int) error {
	return c.meddle(vm, []wanted{{DiskID: string(disk), LUN: &lun}}, nil)
}

// Detach takes a disk off a VM at once.
func (c *Cloud) Detach(disk cloud.DiskID, vm cloud.VMID) error {
	return c.meddle(vm, nil, []wanted{{DiskID: string(disk)}})
}

func (c *Cloud) meddle(id cloud.VMID, attach, detach []wanted) error {
	return c.withVM(id, func(vm *machine) error {
		// An administrator is not bound by the role of Berth's account.
		role := c.account.role
		defer func() { c.account.role = role }()
		c.account.role = []string{"*"}
		planned, err := c.plan(vm, attach, detach, true)
		if err != nil {
			return err
		}
		c.list(planned)
		c.settle(vm, nil)
		return nil
	})
}

// SetPower starts or deallocates a VM, which keeps its disks. With PowerUnknown
// its instance view gives no power state.
func (c *Cloud) SetPower(id cloud.VMID, power cloud.PowerState) error {
	return c.withVM(id, func(vm *machine) error {
		vm.remember()
		vm.power = power
		return nil
	})
}

// DeleteVM deletes a VM. Its data disks stay, detached.
func (c *Cloud) DeleteVM(id cloud.VMID) error { return c.withVM(id, c.destroy) }

func (c *Cloud) destroy(vm *machine) error {
	if vm.op.isRunning() {
		c.end(vm.op, canceled, errPreempted)
	}
	for _, a := range slices.Clone(vm.disks) {
		c.remove(vm, a)
	}
	delete(c.vms, lower(vm.id))
	if vm.guest == nil {
		return nil
	}
	return vm.guest.Close()
}

// RebuildVM replaces a VM by one with the same name, a new UUID and no disks.
func (c *Cloud) RebuildVM(id cloud.VMID) (rebuilt sim.VM, err error) {
	err = c.withVM(id, func(vm *machine) error {
		if err := c.destroy(vm); err != nil {
			return err
		}
		rebuilt, err = c.boot(&machine{VMSpec: vm.VMSpec, id: vm.id, instance: vm.instance, serial: vm.serial})
		return err
	})
	return rebuilt, err
}

// HideVM leaves a VM out of lists, and answers calls on it with 403.
func (c *Cloud) HideVM(id cloud.VMID, hidden bool) error {
	return c.withVM(id, func(vm *machine) error {
		vm.hidden = hidden
		return nil
	})
}

// UpdateVM keeps a VM Updating for that long, as installing an extension would.
func (c *Cloud) UpdateVM(id cloud.VMID, takes time.Duration) error {
	return c.withVM(id, func(vm *machine) error {
		c.beginUpdate(vm, takes)
		return nil
	})
}

// SpendWrites empties a VM's write buckets, as another client could.
func (c *Cloud) SpendWrites(id cloud.VMID) error {
	return c.withVM(id, func(vm *machine) error {
		for _, of := range vmWritePolicies {
			vm.buckets.refilled(Subscription, of.resource, c.options.Speedup).tokens = 0
		}
		return nil
	})
}
