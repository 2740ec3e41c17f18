package chaos

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

// rule is something that must never happen.
type rule string

const (
	diskLost       rule = "a disk or snapshot is missing"
	dataLost       rule = "data is not as it was written"
	wrongDevice    rule = "a pod was given another disk"
	secondWriter   rule = "a disk is on two VMs"
	falseSuccess   rule = "a success was false"
	falseNotFound  rule = "a volume that exists was reported as not found"
	diskTaken      rule = "a disk left its VM unasked"
	strayDisk      rule = "a disk is on a VM for which nobody asks"
	foreignTouched rule = "a foreign disk was touched"
	leak           rule = "something was left behind"
	noProgress     rule = "a volume is stuck although faults have stopped"
	crash          rule = "berth crashed"
)

type violation struct {
	rule rule
	// object is the name under which the history has it.
	object, detail string
}

// truth is the part of a simulator that shows its true state.
type truth interface {
	VMs() []sim.VM
	Disks() []sim.Disk
	Snapshots() []sim.Snapshot
}

// checker compares what Berth has answered with what is true. It is told of a
// request before that is sent, and of a success after it has come, so that its
// rules hold at every instant.
type checker struct {
	cloud  truth
	report func(violation)

	mu        sync.Mutex
	volumes   map[string]*volumeRecord
	snapshots map[string]cloud.SnapshotID
	foreign   map[cloud.DiskID]*foreignRecord
}

type volumeRecord struct {
	disk  cloud.DiskID
	bytes int64
	// attachments has an entry from the first publish until an unpublish succeeds.
	attachments map[cloud.VMUUID]*attachment
	// upsets counts the times that something other than Berth took the device from a pod.
	upsets int
}

type attachment struct {
	// slot is set while Berth's word stands that the disk is there.
	slot cloud.PublishContext
	// overtaken excuses the next answer, which may have been true when it was given.
	overtaken bool
}

type foreignRecord struct {
	holder cloud.VMID
	digest digest
}

func newChecker(state truth, report func(violation)) *checker {
	return &checker{
		cloud: state, report: report,
		volumes: map[string]*volumeRecord{}, snapshots: map[string]cloud.SnapshotID{}, foreign: map[cloud.DiskID]*foreignRecord{},
	}
}

func (c *checker) violate(broken rule, object, format string, args ...any) {
	c.report(violation{broken, object, fmt.Sprintf(format, args...)})
}

// reading is the cloud at one moment.
type reading struct {
	disks map[cloud.DiskID]sim.Disk
	vms   map[cloud.VMID]sim.VM
}

func (c *checker) read() reading {
	now := reading{map[cloud.DiskID]sim.Disk{}, map[cloud.VMID]sim.VM{}}
	for _, disk := range c.cloud.Disks() {
		now.disks[disk.ID] = disk
	}
	for _, vm := range c.cloud.VMs() {
		now.vms[vm.ID] = vm
	}
	return now
}

// slots goes by UUID, since a rebuilt VM may keep its ID.
func (r reading) slots(disk cloud.DiskID) map[cloud.VMUUID]cloud.PublishContext {
	slots := map[cloud.VMUUID]cloud.PublishContext{}
	for holder, slot := range r.disks[disk].Holders {
		slots[r.vms[holder].UUID] = slot
	}
	return slots
}

// agrees allows the told slot to have further keys.
func agrees(told, actual cloud.PublishContext) bool {
	for key, value := range actual {
		if told[key] != value {
			return false
		}
	}
	return actual != nil
}

// created returns the true disk behind a volume.
func (c *checker) created(name string, id cloud.VolumeID, bytes int64) sim.Disk {
	c.mu.Lock()
	defer c.mu.Unlock()
	diskID := cloud.DiskID(strings.ToLower(string(id)))
	disk, exists := c.read().disks[diskID]
	switch earlier := c.volumes[name]; {
	case !exists || disk.Name != name || disk.Bytes < bytes:
		c.violate(falseSuccess, name, "created as %s with %d bytes, but the cloud has %+v", id, bytes, disk)
	case earlier != nil && earlier.disk != diskID:
		c.violate(falseSuccess, name, "created both as %s and as %s", earlier.disk, id)
	}
	c.volumes[name] = &volumeRecord{disk: diskID, bytes: bytes, attachments: map[cloud.VMUUID]*attachment{}}
	return disk
}

func (c *checker) grown(name string, bytes int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	volume := c.volumes[name]
	volume.bytes = bytes
	if actual := c.read().disks[volume.disk].Bytes; actual < bytes {
		c.violate(falseSuccess, name, "grown to %d bytes, but it has %d", bytes, actual)
	}
}

// deleting returns the check to make once the delete has succeeded.
func (c *checker) deleting(name string) (deleted func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	volume := c.volumes[name]
	c.audit(name, c.read())
	delete(c.volumes, name)
	return func() {
		if _, exists := c.read().disks[volume.disk]; exists {
			c.violate(falseSuccess, name, "deleted, but it exists")
		}
	}
}

func (c *checker) attaching(name string, vm cloud.VMUUID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if attachments := c.volumes[name].attachments; attachments[vm] == nil {
		attachments[vm] = &attachment{}
	}
}

// attached is false if the disk is not in that slot. Otherwise it is there until
// the count of upsets changes.
func (c *checker) attached(name string, vm cloud.VMUUID, slot cloud.PublishContext) (upsets int, there bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	volume, now := c.volumes[name], c.read()
	actual, record := now.slots(volume.disk)[vm], volume.attachments[vm]
	if there = agrees(slot, actual); there {
		record.slot = slot
	} else if !record.overtaken {
		c.violate(falseSuccess, name, "attached to VM %s at %v, but it is at %v", vm, slot, now.slots(volume.disk))
	}
	record.overtaken = false
	c.audit(name, now)
	return volume.upsets, there
}

func (c *checker) detaching(name string, vm cloud.VMUUID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.audit(name, c.read())
	c.volumes[name].attachments[vm].slot = nil
}

func (c *checker) detached(name string, vm cloud.VMUUID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	volume, now := c.volumes[name], c.read()
	if slot, held := now.slots(volume.disk)[vm]; held {
		c.violate(falseSuccess, name, "detached from VM %s, but it is there at %v", vm, slot)
		return
	}
	delete(volume.attachments, vm)
	c.audit(name, now)
}

func (c *checker) upsets(name string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.volumes[name].upsets
}

// upset makes a change that takes devices from the pods on a VM: that of one disk,
// or with no disk named, all.
func (c *checker) upset(vm cloud.VMUUID, disk cloud.DiskID, change func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := change(); err != nil {
		return err
	}
	for _, volume := range c.volumes {
		if volume.attachments[vm] != nil && (disk == "" || disk == volume.disk) {
			volume.attachments[vm] = &attachment{overtaken: true}
			volume.upsets++
		}
	}
	return nil
}

// audit applies the rules that hold for a volume at all times.
func (c *checker) audit(name string, now reading) {
	volume := c.volumes[name]
	if disk, exists := now.disks[volume.disk]; !exists || disk.Bytes < volume.bytes {
		c.violate(diskLost, name, "it had %d bytes, and the cloud has %+v", volume.bytes, disk)
		return
	}
	slots := now.slots(volume.disk)
	if len(slots) > 1 {
		c.violate(secondWriter, name, "it is at %v", slots)
	}
	for vm := range slots {
		if volume.attachments[vm] == nil {
			c.violate(strayDisk, name, "VM %s has it", vm)
		}
	}
	for vm, record := range volume.attachments {
		if record.slot != nil && !agrees(record.slot, slots[vm]) {
			c.violate(diskTaken, name, "it was attached to VM %s at %v, and is at %v", vm, record.slot, slots)
		}
	}
}

func (c *checker) snapshotted(name, volume string, id cloud.SnapshotID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	snapshot, exists := c.findSnapshot(id)
	switch earlier, repeated := c.snapshots[name]; {
	case !exists || snapshot.Source != c.volumes[volume].disk:
		c.violate(falseSuccess, volume, "snapshot %s was taken as %s, but the cloud has %+v", name, id, snapshot)
	case repeated && earlier != id:
		c.violate(falseSuccess, volume, "snapshot %s was taken both as %s and as %s", name, earlier, id)
	}
	c.snapshots[name] = id
}

// deletingSnapshot returns the check to make once the delete has succeeded.
func (c *checker) deletingSnapshot(name string) (deleted func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	id := c.snapshots[name]
	if _, exists := c.findSnapshot(id); !exists {
		c.violate(diskLost, name, "snapshot %s is gone", id)
	}
	delete(c.snapshots, name)
	return func() {
		if _, exists := c.findSnapshot(id); exists {
			c.violate(falseSuccess, name, "snapshot %s was deleted, but it exists", id)
		}
	}
}

func (c *checker) findSnapshot(id cloud.SnapshotID) (sim.Snapshot, bool) {
	for _, snapshot := range c.cloud.Snapshots() {
		if strings.EqualFold(string(snapshot.ID), string(id)) {
			return snapshot, true
		}
	}
	return sim.Snapshot{}, false
}

func (c *checker) addForeign(disk sim.Disk) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.foreign[disk.ID] = &foreignRecord{digest: digestOf(disk.File)}
}

// moveForeign lets an administrator move a foreign disk. The move returns where it ends up.
func (c *checker) moveForeign(disk cloud.DiskID, move func(from cloud.VMID) cloud.VMID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.auditForeign(disk, c.read())
	c.foreign[disk].holder = move(c.foreign[disk].holder)
}

func (c *checker) auditForeign(id cloud.DiskID, now reading) {
	disk, exists := now.disks[id]
	record := c.foreign[id]
	holders := slices.Collect(maps.Keys(disk.Holders))
	switch {
	case !exists:
		c.violate(foreignTouched, string(id), "it is gone")
	case len(holders) > 1 || append(holders, "")[0] != record.holder:
		c.violate(foreignTouched, disk.Name, "it was left on VM %q, and is on %q", record.holder, holders)
	case digestOf(disk.File) != record.digest:
		c.violate(foreignTouched, disk.Name, "it was written to")
	}
}

// sweep audits every disk.
func (c *checker) sweep() {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.read()
	for name := range c.volumes {
		c.audit(name, now)
	}
	for id := range c.foreign {
		c.auditForeign(id, now)
	}
}

// finish is for when every volume and snapshot has been deleted, and the cloud is idle.
func (c *checker) finish() {
	c.sweep()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, disk := range c.cloud.Disks() {
		if c.foreign[disk.ID] == nil {
			c.violate(leak, disk.Name, "disk %s remains", disk.ID)
		}
	}
	for _, snapshot := range c.cloud.Snapshots() {
		c.violate(leak, snapshot.Name, "snapshot %s remains", snapshot.ID)
	}
}
