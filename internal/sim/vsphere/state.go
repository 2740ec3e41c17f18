package vsphere

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

// VMs returns the VMs, oldest first, including hidden ones.
func (c *Cloud) VMs() []sim.VM {
	c.mu.Lock()
	defer c.mu.Unlock()
	var all []sim.VM
	for _, v := range c.vms {
		all = append(all, v.describe())
	}
	return all
}

func (v *vm) describe() sim.VM {
	described := sim.VM{
		ID: v.id, UUID: v.spec.UUID, Name: v.name, NodeID: cloud.NodeID(v.spec.UUID), Power: cloud.PoweredOff, FreeSlots: len(v.freeSlots()),
	}
	if !v.connected() {
		described.Power = cloud.PowerUnknown
	} else if v.on {
		described.Power = cloud.PoweredOn
	}
	if v.host.zone != "" {
		described.Topology = cloud.Topology{zoneLabel: v.host.zone}
	}
	if v.view != nil {
		described.HostRoot = v.view.guest.Root()
	}
	return described
}

func (c *Cloud) vmByID(id cloud.VMID) (*vm, error) {
	value, ours := strings.CutPrefix(string(id), c.Host()+"/")
	if v, ok := c.objects[ref{Type: vmType, Value: value}].(*vm); ok && ours {
		return v, nil
	}
	return nil, fmt.Errorf("there is no VM %q", id)
}

// dataDisks returns all disks but the boot disks, oldest first.
func (c *Cloud) dataDisks() []*disk {
	var all []*disk
	for _, store := range c.datastores {
		for _, d := range store.files {
			if d.file != "" {
				all = append(all, d)
			}
		}
	}
	slices.SortFunc(all, func(a, b *disk) int { return cmp.Or(a.created.Compare(b.created), cmp.Compare(a.file, b.file)) })
	return all
}

// Disks returns all disks but the boot disks, oldest first.
func (c *Cloud) Disks() []sim.Disk {
	c.mu.Lock()
	defer c.mu.Unlock()
	var all []sim.Disk
	for _, d := range c.dataDisks() {
		all = append(all, d.describe())
	}
	return all
}

func (d *disk) describe() sim.Disk {
	described := sim.Disk{ID: d.diskID(), Name: d.name, Bytes: d.bytes, File: d.file, Holders: map[cloud.VMID]cloud.PublishContext{}}
	for _, holder := range d.holders {
		described.Holders[holder.id] = cloud.PublishContext{"diskUUID": hexDigits(d.uuid), "type": "vSphere CNS Block Volume"}
	}
	return described
}

// Snapshots returns the FCDs' snapshots. A snapshot's name is its description.
func (c *Cloud) Snapshots() []sim.Snapshot {
	c.mu.Lock()
	defer c.mu.Unlock()
	var all []sim.Snapshot
	for _, d := range c.dataDisks() {
		for _, s := range d.snapshots {
			all = append(all, sim.Snapshot{ID: cloud.SnapshotID(d.id + "+" + s.id), Name: s.description, Source: d.diskID(), File: s.file})
		}
	}
	return all
}

// DiskInfo is what only vSphere knows of a disk.
type DiskInfo struct {
	sim.Disk
	Datastore string
	// Path is of the form "[datastore] dir/name.vmdk".
	Path string
	// Provisioning is thin, lazyZeroedThick or eagerZeroedThick.
	Provisioning string
	// Policy is the storage policy's name.
	Policy                                   string
	KeepAfterDeleteVM, ChangeTracking, InCNS bool
	Metadata                                 map[string]string
	Slots                                    map[cloud.VMID]Slot
}

// Slot is where and how a disk is attached.
type Slot struct {
	Controller ControllerKind
	Bus, Unit  int
	// Mode is persistent unless set.
	Mode string
}

// DiskInfo describes a disk, given its FCD ID or its current path.
func (c *Cloud) DiskInfo(id cloud.DiskID) (DiskInfo, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	d, err := c.diskByID(id)
	if err != nil {
		return DiskInfo{}, err
	}
	info := DiskInfo{
		Disk: d.describe(), Datastore: d.store.name, Path: d.fullPath(), Provisioning: d.provisioning,
		KeepAfterDeleteVM: d.keep, ChangeTracking: d.tracking, InCNS: d.volume != nil,
		Metadata: map[string]string{}, Slots: map[cloud.VMID]Slot{},
	}
	if d.policy != nil {
		info.Policy = d.policy.name
	}
	for _, pair := range d.metadata {
		info.Metadata[pair.Key] = pair.Value
	}
	for _, holder := range d.holders {
		s := holder.slotOf(d)
		info.Slots[holder.id] = Slot{Controller: s.controller.kind, Bus: int(s.controller.bus), Unit: int(s.unit), Mode: s.mode}
	}
	return info, nil
}

// ESXHost is the name of the host that runs a VM, or empty if there is no such VM.
func (c *Cloud) ESXHost(id cloud.VMID) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	v, err := c.vmByID(id)
	if err != nil {
		return ""
	}
	return v.host.name
}

// LockConflicts counts the tries to attach a locked disk. Each freezes a real VM for a while.
func (c *Cloud) LockConflicts() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.lockConflicts
}
