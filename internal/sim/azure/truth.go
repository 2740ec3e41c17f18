package azure

import (
	"maps"
	"slices"
	"strconv"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/pkg/cloud"
)

// VMs returns the VMs in the order in which they were added.
func (c *Cloud) VMs() (vms []sim.VM) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, vm := range slices.SortedFunc(maps.Values(c.vms), func(a, b *machine) int { return a.serial - b.serial }) {
		vms = append(vms, c.describe(vm))
	}
	return vms
}

// Disks returns the disks, oldest first. A disk's holders are the VMs whose
// guests have it, which a VM that only lists it does not.
func (c *Cloud) Disks() (disks []sim.Disk) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, d := range oldestFirst(c.disks) {
		disks = append(disks, d.describe())
	}
	return disks
}

// Snapshots returns the snapshots, oldest first.
func (c *Cloud) Snapshots() (snapshots []sim.Snapshot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, d := range oldestFirst(c.snapshots) {
		snapshots = append(snapshots, sim.Snapshot{
			ID: cloud.SnapshotID(d.id), Name: d.name, Source: cloud.DiskID(lower(d.Properties.CreationData.Source)), File: d.file,
		})
	}
	return snapshots
}

func oldestFirst(disks map[string]*disk) []*disk {
	return slices.SortedFunc(maps.Values(disks), func(a, b *disk) int { return a.serial - b.serial })
}

func (d *disk) describe() sim.Disk {
	holders := map[cloud.VMID]cloud.PublishContext{}
	for _, vm := range d.holders {
		if a := vm.find(d); a.plugged {
			holders[vm.vmID()] = cloud.PublishContext{"LUN": strconv.Itoa(a.lun)}
		}
	}
	return sim.Disk{ID: cloud.DiskID(lower(d.id)), Name: d.name, Bytes: d.Properties.SizeGiB * gib, File: d.file, Holders: holders}
}

// Resource returns a disk, snapshot or VM as a GET would, and nil if there is none.
func (c *Cloud) Resource(id string) map[string]any {
	c.mu.Lock()
	defer c.mu.Unlock()
	if d := c.store(id)[lower(id)]; d != nil {
		return d.json(d.holders)
	}
	if vm := c.vms[lower(id)]; vm != nil {
		return vm.json(nil)
	}
	return nil
}

// Guest returns a VM's guest, or nil if it has none.
func (c *Cloud) Guest(id cloud.VMID) *guest.Guest {
	c.mu.Lock()
	defer c.mu.Unlock()
	if vm := c.vms[lower(id)]; vm != nil {
		return vm.guest
	}
	return nil
}

// FewestWritesLeft returns the lowest that any write bucket of a VM has been.
func (c *Cloud) FewestWritesLeft(id cloud.VMID) (left int, err error) {
	err = c.withVM(id, func(vm *machine) error {
		left = int(attachDetach.resource.capacity)
		for _, of := range vmWritePolicies {
			left = min(left, int(vm.buckets.refilled(Subscription, of.resource, c.options.Speedup).lowest))
		}
		return nil
	})
	return left, err
}
