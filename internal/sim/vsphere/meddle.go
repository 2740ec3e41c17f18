package vsphere

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

func (c *Cloud) changeVM(id cloud.VMID, work func(*vm) error) error {
	return c.change(func() error {
		v, err := c.vmByID(id)
		if err != nil {
			return err
		}
		return work(v)
	})
}

func (c *Cloud) changeDisk(id cloud.DiskID, work func(*disk) error) error {
	return c.change(func() error {
		d, err := c.diskByID(id)
		if err != nil {
			return err
		}
		return work(d)
	})
}

func (c *Cloud) changeBoth(diskID cloud.DiskID, vmID cloud.VMID, work func(*vm, *disk) error) error {
	return c.changeVM(vmID, func(v *vm) error {
		d, err := c.diskByID(diskID)
		if err != nil {
			return err
		}
		return work(v, d)
	})
}

// reconfigureVM changes a VM's settings, and so its changeVersion.
func (c *Cloud) reconfigureVM(id cloud.VMID, work func(*vm)) error {
	return c.changeVM(id, func(v *vm) error {
		work(v)
		c.vmChanged(v)
		return nil
	})
}

// AddVM adds a VM that is on, with a boot disk.
func (c *Cloud) AddVM(spec VMSpec) (added sim.VM, err error) {
	err = c.change(func() error {
		if spec.Name == "" {
			return errors.New("a VM needs a name")
		}
		hosts, err := c.hostsNamed(strings.Fields(spec.ESXHost), spec.Datacenter)
		if err != nil {
			return err
		}
		v, err := c.addVM(spec, hosts[0])
		if err == nil {
			added = v.describe()
		}
		return err
	})
	return added, err
}

// DeleteVM destroys a VM, and with it every attached disk that lacks keepAfterDeleteVm.
func (c *Cloud) DeleteVM(id cloud.VMID) error { return c.changeVM(id, c.destroyVM) }

// RebuildVM destroys a VM and adds one of the same name. That has a new VMID too.
func (c *Cloud) RebuildVM(id cloud.VMID) (rebuilt sim.VM, err error) {
	err = c.changeVM(id, func(old *vm) error {
		spec := old.spec
		spec.UUID = ""
		v, err := c.addVM(spec, old.host)
		if err != nil {
			return err
		}
		rebuilt = v.describe()
		return c.destroyVM(old)
	})
	return rebuilt, err
}

// HideVM takes away, or gives back, the account's right to see a VM.
func (c *Cloud) HideVM(id cloud.VMID, hidden bool) error {
	return c.changeVM(id, func(v *vm) error {
		v.hidden = hidden
		return nil
	})
}

// SetPower with cloud.PowerUnknown leaves the VM running, but disconnected. A VM
// does not start while another has locked one of its disks.
func (c *Cloud) SetPower(id cloud.VMID, state cloud.PowerState) error {
	return c.changeVM(id, func(v *vm) error {
		if state == cloud.PoweredOn && v.find(func(s slot) bool { return s.disk.lockedAgainst(v) }) != nil {
			return fmt.Errorf("VM %s cannot start: another VM has locked one of its disks", v.name)
		}
		if v.lost = state == cloud.PowerUnknown; !v.lost {
			v.on = state == cloud.PoweredOn
		}
		c.vmChanged(v)
		return nil
	})
}

// SetEnableUUID changes disk.EnableUUID, with the effect on the guest of a power cycle.
func (c *Cloud) SetEnableUUID(id cloud.VMID, enabled bool) error {
	return c.reconfigureVM(id, func(v *vm) { v.spec.DisableUUID = !enabled })
}

// SetVMChangeTracking turns a VM's changed block tracking on or off.
func (c *Cloud) SetVMChangeTracking(id cloud.VMID, enabled bool) error {
	return c.reconfigureVM(id, func(v *vm) { v.spec.ChangeTracking = enabled })
}

// SnapshotVM takes a VM snapshot. The disks that it captures, all but the
// independent ones, can then be neither detached nor extended.
func (c *Cloud) SnapshotVM(id cloud.VMID, name string) error {
	return c.reconfigureVM(id, func(v *vm) {
		taken := vmSnapshot{self: c.newRef("VirtualMachineSnapshot", "snapshot-"), name: name, created: time.Now(), config: v.configInfo(c.settings)}
		for _, s := range v.slots {
			if !strings.HasPrefix(s.mode, "independent") {
				taken.disks = append(taken.disks, s.disk)
			}
		}
		v.snapshots, c.objects[taken.self] = append(v.snapshots, taken), taken
	})
}

// RemoveVMSnapshots removes all the snapshots of a VM.
func (c *Cloud) RemoveVMSnapshots(id cloud.VMID) error {
	return c.reconfigureVM(id, func(v *vm) {
		for _, s := range v.snapshots {
			delete(c.objects, s.self)
		}
		v.snapshots = nil
	})
}

// CreateDisk makes an FCD, with keepAfterDeleteVm, on the datastore of the VM's boot disk.
func (c *Cloud) CreateDisk(name string, bytes int64, near cloud.VMID) (made sim.Disk, err error) {
	err = c.changeVM(near, func(v *vm) error {
		made, err = c.addByHand(&disk{name: name, store: v.home, bytes: bytes, keep: true})
		return err
	})
	return made, err
}

// CreateVMDK makes a disk that is not an FCD, as the in-tree plugin did, at a path
// such as kubevols/a.vmdk. Its ID is its full path until it is registered.
func (c *Cloud) CreateVMDK(datastoreName, file string, bytes int64) (made sim.Disk, err error) {
	err = c.change(func() error {
		store, err := named[*datastore](c, datastoreName)
		if err != nil {
			return err
		}
		if file = store.truePath(file); !strings.HasSuffix(file, ".vmdk") || store.files[file] != nil {
			return fmt.Errorf("the path %q is taken, or does not end in .vmdk", file)
		}
		made, err = c.addByHand(&disk{name: strings.TrimSuffix(path.Base(file), ".vmdk"), store: store, path: file, bytes: bytes})
		return err
	})
	return made, err
}

func (c *Cloud) addByHand(d *disk) (sim.Disk, error) {
	const mebibyte = 1 << 20
	d.bytes = (d.bytes + mebibyte - 1) / mebibyte * mebibyte
	if err := c.addDisk(d, ""); err != nil {
		return sim.Disk{}, err
	}
	return d.describe(), nil
}

// Attach puts a disk into the VM's first free PVSCSI slot.
func (c *Cloud) Attach(diskID cloud.DiskID, vmID cloud.VMID) error {
	return c.changeBoth(diskID, vmID, c.attach)
}

// AttachAt puts a disk into that slot, and adds the controller if it is missing.
func (c *Cloud) AttachAt(diskID cloud.DiskID, vmID cloud.VMID, at Slot) error {
	return c.changeBoth(diskID, vmID, func(v *vm, d *disk) error {
		on := controller{at.Controller, int32(at.Bus)}
		present, exists := v.controllerWithKey(on.key())
		if exists && present != on || at.Bus < 0 || at.Bus >= scsiBuses || !slices.Contains(v.freeUnits(on), int32(at.Unit)) {
			return fmt.Errorf("the slot %+v of VM %s is taken or cannot exist", at, v.name)
		}
		return c.attachAt(v, d, slot{controller: on, unit: int32(at.Unit), mode: cmp.Or(at.Mode, persistent)})
	})
}

// Detach takes a disk from a VM.
func (c *Cloud) Detach(diskID cloud.DiskID, vmID cloud.VMID) error {
	return c.changeBoth(diskID, vmID, c.detach)
}

// SetDiskChangeTracking turns a disk's changed block tracking on or off.
func (c *Cloud) SetDiskChangeTracking(id cloud.DiskID, enabled bool) error {
	return c.changeDisk(id, func(d *disk) error {
		d.tracking = enabled
		return nil
	})
}

// SetKeepAfterDeleteVM sets or clears an FCD's protection from its VM's deletion.
func (c *Cloud) SetKeepAfterDeleteVM(id cloud.DiskID, keep bool) error {
	return c.changeDisk(id, func(d *disk) error {
		d.keep = keep
		return nil
	})
}

// MoveDisk is Storage vMotion, and returns the new path. An attached disk is
// renamed into its VM's folder. Only an FCD keeps its ID.
func (c *Cloud) MoveDisk(id cloud.DiskID, datastoreName string) (newPath string, err error) {
	err = c.changeDisk(id, func(d *disk) error {
		to, err := named[*datastore](c, datastoreName)
		if err != nil {
			return err
		}
		if err := to.checkRoom(d.bytes); err != nil {
			return err
		}
		file := "fcd/" + hexDigits(c.newUUID()) + ".vmdk"
		for _, holder := range d.holders {
			if !holder.host.mounts(to) {
				return fmt.Errorf("the host of VM %s does not mount datastore %s", holder.name, to.name)
			}
			file = c.newRef("", holder.directory()+"/"+holder.name+"_").Value + ".vmdk"
		}
		c.move(d, to, file)
		newPath = d.fullPath()
		return nil
	})
	return newPath, err
}

func (c *Cloud) move(d *disk, to *datastore, file string) {
	for _, holder := range d.holders {
		d.store.use(holder, -1)
		to.use(holder, 1)
	}
	delete(d.store.files, d.path)
	d.store.used -= d.bytes
	d.store, d.path = to, file
	to.files[file] = d
	to.used += d.bytes
	c.diskChanged(d)
}
