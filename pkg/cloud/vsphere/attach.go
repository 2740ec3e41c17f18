package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// settingPrepared marks an Attachment whose disk is registered, on record and protected.
const settingPrepared = "prepared"

// lockPatience is how long a batch waits for other work on one of its disks.
const lockPatience = 2 * time.Second

// reconfigurePrivileges are what one reconfigure of a VM's disks can need.
var reconfigurePrivileges = []string{
	"VirtualMachine.Config.AddExistingDisk", "VirtualMachine.Config.AddRemoveDevice", "VirtualMachine.Config.RemoveDisk",
}

// PrepareAttach always reads the holders, since a try at a disk that another VM
// has locked freezes the VM for a while.
func (b *backend) PrepareAttach(ctx context.Context, request cloud.AttachRequest) (attachment cloud.Attachment, err error) {
	err = b.withDisk(ctx, request.Volume, func(d disk) error {
		d, safeErr := b.adopt(ctx, request.Volume, d)
		if safeErr == nil {
			d, safeErr = b.protect(ctx, d)
		}
		holders, err := b.holders(ctx, d)
		if err != nil || (safeErr != nil && len(holders) == 0) {
			return cmp.Or(safeErr, err)
		}
		attachment = cloud.Attachment{Disk: d.id, Holders: holders}
		if safeErr == nil {
			attachment.Settings = map[string]string{settingPrepared: "true"}
		} else {
			// It can stay where it is, and Apply attaches it nowhere else.
			b.log.Warn("An attached disk cannot be protected until it is detached", "volume", request.Volume, "error", safeErr)
		}
		return nil
	})
	return attachment, err
}

// EditVM reads the tasks before the VM, so that the reading shows all their work.
func (b *backend) EditVM(ctx context.Context, ref cloud.VMRef) (cloud.VMEdit, error) {
	vc, vm, err := b.parseVMID(ref.ID)
	if err != nil {
		return nil, err
	}
	var readErr error
	err = poll(ctx, func() (bool, error) {
		var tasks []types.TaskInfo
		tasks, readErr = vc.unfinishedTasks(ctx, vm)
		return readErr != nil || !slices.ContainsFunc(tasks, vmDiskTasks.match), nil
	})
	if err != nil {
		return nil, cloud.Errorf(cloud.Unavailable, "an earlier change to VM %s is still running (%w); see its tasks in vCenter", ref.ID, err)
	} else if readErr != nil {
		return nil, vmError(ref, vm, readErr)
	}
	m, err := b.readMachine(ctx, ref)
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (m *machine) Apply(ctx context.Context, change cloud.DiskChange) (cloud.VM, error) {
	attach := filter(change.Attach, func(attachment cloud.Attachment) bool { return m.devices[attachment.Disk].VirtualDisk == nil })
	unlock, err := m.lockDisks(ctx, attach)
	defer unlock()
	if err != nil {
		return cloud.VM{}, err
	}
	steps, err := m.plan(ctx, attach, change.Detach)
	if err != nil {
		return cloud.VM{}, err
	}
	after := m
	if len(steps) > 0 {
		if err := m.send(ctx, steps); err != nil {
			return cloud.VM{}, err
		}
		if after, err = m.readMachine(ctx, m.summary.Ref); err != nil {
			return cloud.VM{}, cloud.Errorf(cloud.Uncertain, "the change is not confirmed: %w", err)
		}
	}
	return after.summary, after.confirm(change)
}

// lockDisks keeps snapshots off the disks until they are attached. A snapshot
// changes which file is the disk, and a write to the former one would ruin it.
func (m *machine) lockDisks(ctx context.Context, attach []cloud.Attachment) (unlock func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, lockPatience)
	defer cancel()
	var unlocks []func()
	unlock = func() {
		for _, each := range unlocks {
			each()
		}
	}
	for _, attachment := range attach {
		one, err := m.disks.Lock(ctx, attachment.Disk)
		if err != nil {
			return unlock, m.cannotAttach(attachment.Disk, cloud.Errorf(cloud.Unavailable, "other work on the disk is under way; %s", adviceRetry))
		}
		unlocks = append(unlocks, one)
	}
	return unlock, nil
}

func (m *machine) cannotAttach(id cloud.DiskID, err error) error {
	if cloud.KindOf(err) == cloud.NotFound {
		// To the caller, NotFound would be about the VM.
		err = cloud.Errorf(cloud.Precondition, "%w", err)
	}
	return cloud.Blame(id, fmt.Errorf("disk %s on %s: %w", id, m, err))
}

// plan returns the steps of one reconfigure, or refuses what is known to fail.
func (m *machine) plan(ctx context.Context, attach []cloud.Attachment, detach []cloud.DiskID) ([]deviceChange, error) {
	var steps []deviceChange
	for _, id := range detach {
		if device, ok := m.devices[id]; ok {
			steps = append(steps, removal(id, device))
		}
	}
	if err := m.checkNotInSnapshot(ctx, steps); err != nil {
		return nil, err
	}
	slots := freeSlots(m.read.Config.Hardware.Device)
	if len(attach) > len(slots) {
		return nil, m.cannotAttach(attach[len(slots)].Disk, cloud.Errorf(cloud.Exhausted, "all the VM's SCSI slots are taken; move a pod with volumes to another node"))
	}
	disks, err := gather(attach, func(attachment cloud.Attachment) ([]disk, error) {
		d, err := m.readAttachable(ctx, attachment)
		if err != nil {
			return nil, m.cannotAttach(attachment.Disk, err)
		}
		return []disk{d}, nil
	})
	if err != nil {
		return nil, err
	}
	return append(steps, additions(slots, disks)...), nil
}

// readAttachable reads a disk at the last moment: it may have waited long in the VM's queue.
func (m *machine) readAttachable(ctx context.Context, attachment cloud.Attachment) (disk, error) {
	if m.summary.Unfit != nil {
		return disk{}, m.summary.Unfit
	}
	if attachment.Settings[settingPrepared] == "" {
		return disk{}, cloud.Errorf(cloud.Unavailable, "it could not be protected while it was attached elsewhere; %s", adviceRetry)
	}
	d, err := m.locate(ctx, attachment.Disk)
	switch {
	case err != nil:
		return d, err
	case d.store.vc != m.vc:
		return d, cloud.Errorf(cloud.Precondition, "the disk is in vCenter %s; run the pod on a node there", d.store.vc.name)
	case d.consumed:
		return d, cloud.Errorf(cloud.Precondition, "a VM has just taken the disk; a retry names it")
	case d.changesTracked && !isTrue(m.read.Config.ChangeTrackingEnabled):
		return d, cloud.Errorf(cloud.Precondition, "the disk has changed block tracking on, and the VM does not; set ctkEnabled on the VM, or turn tracking off on the disk")
	}
	return d, nil
}

// checkNotInSnapshot refuses to detach a disk whose newest data is in the files of a VM snapshot.
func (m *machine) checkNotInSnapshot(ctx context.Context, removals []deviceChange) error {
	names := m.snapshotNames()
	if len(names) == 0 || len(removals) == 0 {
		return nil
	}
	refs := slices.Collect(maps.Keys(names))
	contents, err := ask(ctx, m.vc, func(s *session) ([]types.ObjectContent, error) {
		return retrieve(ctx, s, objects(refs...), properties(refs[0].Type, "config.hardware.device"))
	})
	if err != nil {
		return fmt.Errorf("cannot read the snapshots of %s: %w", m, err)
	}
	snapshots := decodeReadable[mo.VirtualMachineSnapshot](contents)
	for _, step := range removals {
		device := m.devices[step.disk]
		holding := filter(snapshots, func(each mo.VirtualMachineSnapshot) bool {
			return slices.ContainsFunc(diskDevices(each.Config.Hardware.Device), func(other diskDevice) bool {
				return !other.independent && (other.base == device.base || (other.fcd != "" && other.fcd == device.fcd))
			})
		})
		if len(holding) > 0 {
			return cloud.Blame(step.disk, cloud.Errorf(cloud.Precondition, "disk %s on %s is part of VM snapshot %s; delete the snapshot",
				step.disk, m, some(convert(holding, func(each mo.VirtualMachineSnapshot) string { return names[each.Self] }))))
		}
	}
	return nil
}

// snapshotNames returns the quoted name of each of the VM's snapshots.
func (m *machine) snapshotNames() map[moRef]string {
	if m.read.Snapshot == nil {
		return nil
	}
	names := map[moRef]string{}
	for left := slices.Clone(m.read.Snapshot.RootSnapshotList); len(left) > 0; left = append(left[1:], left[0].ChildSnapshotList...) {
		names[left[0].Snapshot] = fmt.Sprintf("%q", left[0].Name)
	}
	return names
}

// confirm fails unless the VM shows all of the change.
func (m *machine) confirm(change cloud.DiskChange) error {
	listed := map[cloud.DiskID]cloud.AttachedDisk{}
	for _, attached := range m.summary.Disks {
		listed[attached.Disk] = attached
	}
	for _, id := range change.Detach {
		if _, ok := listed[id]; ok {
			return cloud.Blame(id, cloud.Errorf(cloud.Uncertain, "%s still lists disk %s after its detach; %s", m, id, adviceRetry))
		}
	}
	for _, attachment := range change.Attach {
		id := attachment.Disk
		if attached, ok := listed[id]; !ok {
			return cloud.Blame(id, cloud.Errorf(cloud.Uncertain, "%s does not list disk %s after its attach; %s", m, id, adviceRetry))
		} else if attached.Unconfirmed {
			return cloud.Blame(id, cloud.Errorf(cloud.Precondition,
				"disk %s has no UUID of its own on %s (%q), so the guest could take another disk for it; detach it, and give it one with `vmkfstools -J setuuid`",
				id, m, attached.Context[contextDiskUUID]))
		}
	}
	return nil
}
