package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/vmware/govmomi/cns"
	cnstypes "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// The keys of Attachment.Settings.
const (
	settingVCenter   = "vCenter"
	settingDatastore = "datastore"
	settingFile      = "file"
	settingTracked   = "changesTracked"
)

// reconfigurePrivileges are what one reconfigure of a VM's disks can need.
var reconfigurePrivileges = []string{
	"VirtualMachine.Config.AddExistingDisk", "VirtualMachine.Config.AddRemoveDevice", "VirtualMachine.Config.RemoveDisk",
}

// PrepareAttach always reads the holders, since a try at a disk that another VM
// has locked freezes the VM for a while.
func (b *backend) PrepareAttach(ctx context.Context, request cloud.AttachRequest) (cloud.Attachment, error) {
	d, err := b.read(ctx, request.Volume)
	if err != nil {
		return cloud.Attachment{}, err
	}
	d, safeErr := b.adopt(ctx, request.Volume, d)
	if safeErr == nil {
		d, safeErr = b.protect(ctx, d)
	}
	holders, err := b.holders(ctx, d)
	if err != nil || (safeErr != nil && len(holders) == 0) {
		return cloud.Attachment{}, cmp.Or(safeErr, err)
	}
	attachment := cloud.Attachment{Disk: d.id, Holders: holders}
	if safeErr != nil {
		// It can stay where it is. Without settings, it is attached nowhere else.
		b.log.Warn("An attached disk cannot be protected until it is detached", "volume", request.Volume, "error", safeErr)
		return attachment, nil
	}
	attachment.Settings = map[string]string{settingVCenter: d.store.vc.name, settingDatastore: d.store.ref.Value, settingFile: d.file}
	if d.changesTracked {
		attachment.Settings[settingTracked] = "true"
	}
	return attachment, nil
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
	steps, err := m.plan(ctx, change)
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

// plan returns the steps of one reconfigure, or refuses what is known to fail.
func (m *machine) plan(ctx context.Context, change cloud.DiskChange) ([]deviceChange, error) {
	var steps []deviceChange
	for _, id := range change.Detach {
		if device, ok := m.devices[id]; ok {
			steps = append(steps, removal(id, device))
		}
	}
	if err := m.checkNotInSnapshot(ctx, steps); err != nil {
		return nil, err
	}
	slots := freeSlots(m.read.Config.Hardware.Device)
	attach := filter(change.Attach, func(attachment cloud.Attachment) bool { return m.devices[attachment.Disk].VirtualDisk == nil })
	for i, attachment := range attach {
		err := m.checkAttachable(attachment)
		if err == nil && i >= len(slots) {
			err = cloud.Errorf(cloud.Exhausted, "all its SCSI slots are taken; move a pod with volumes to another node")
		}
		if err != nil {
			return nil, cloud.Blame(attachment.Disk, fmt.Errorf("cannot attach disk %s to %s: %w", attachment.Disk, m, err))
		}
	}
	return append(steps, additions(slots, attach)...), nil
}

func (m *machine) checkAttachable(attachment cloud.Attachment) error {
	settings := attachment.Settings
	switch {
	case m.summary.Unfit != nil:
		return m.summary.Unfit
	case settings[settingFile] == "":
		return cloud.Errorf(cloud.Unavailable, "it could not be protected while it was attached elsewhere; %s", adviceRetry)
	case settings[settingVCenter] != m.vc.name:
		return cloud.Errorf(cloud.Precondition, "the disk is in vCenter %s; run the pod on a node there", settings[settingVCenter])
	case settings[settingTracked] != "" && !isTrue(m.read.Config.ChangeTrackingEnabled):
		return cloud.Errorf(cloud.Precondition, "the disk has changed block tracking on, and the VM does not; set ctkEnabled on the VM, or turn tracking off on the disk")
	}
	return nil
}

// checkNotInSnapshot refuses to detach a disk whose newest data is in the files of a VM snapshot.
func (m *machine) checkNotInSnapshot(ctx context.Context, removals []deviceChange) error {
	names := m.snapshotNames()
	if len(names) == 0 || len(removals) == 0 {
		return nil
	}
	var refs []moRef
	for ref := range names {
		refs = append(refs, ref)
	}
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
			return cloud.Blame(step.disk, cloud.Errorf(cloud.Precondition, "cannot detach disk %s from %s: it is part of VM snapshot %s; delete the snapshot",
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

func (m *machine) send(ctx context.Context, steps []deviceChange) error {
	_, err := m.vc.runTask(ctx, string(m.summary.Ref.ID), func(ctx context.Context, s *session) (moRef, error) {
		response, err := methods.ReconfigVM_Task(ctx, s, &types.ReconfigVM_Task{This: m.read.Self, Spec: types.VirtualMachineConfigSpec{
			ChangeVersion: m.read.Config.ChangeVersion,
			DeviceChange:  convert(steps, func(step deviceChange) types.BaseVirtualDeviceConfigSpec { return step.spec }),
		}})
		if err != nil {
			return moRef{}, err
		}
		return response.Returnval, nil
	})
	switch {
	case err == nil:
		return nil
	case isUnsupported(err) || (cloud.KindOf(err) == cloud.Denied && m.mayNotReconfigure(ctx)):
		m.log.Debug("Changing disks one at a time through CNS", "vm", m.summary.Ref.ID, "error", err)
		return m.sendOneByOne(ctx, steps, err)
	}
	if step, ok := culprit(steps, err); ok {
		return m.blame(step, err)
	}
	return fmt.Errorf("cannot change the disks of %s: %w", m, onlyFullIsExhausted(err))
}

// onlyFullIsExhausted keeps Exhausted for a VM without a free slot, which is what Kubernetes takes it for.
func onlyFullIsExhausted(err error) error {
	if cloud.KindOf(err) == cloud.Exhausted && !isFault[*types.TooManyDevices](err) {
		return cloud.Errorf(cloud.Precondition, "%w", err)
	}
	return err
}

func (m *machine) mayNotReconfigure(ctx context.Context) bool {
	lacking, err := ask(ctx, m.vc, func(s *session) (map[moRef][]string, error) {
		return s.lackingPrivileges(ctx, []moRef{m.read.Self}, reconfigurePrivileges...)
	})
	return err == nil && len(lacking) > 0
}

// sendOneByOne serves the official driver's role, which may change a VM's disks only through CNS.
func (m *machine) sendOneByOne(ctx context.Context, steps []deviceChange, refusal error) error {
	for _, step := range filter(steps, func(step deviceChange) bool { return step.disk != "" }) {
		if _, isFCD := parseFCD(string(step.disk)); !isFCD {
			return m.blame(step, refusal)
		}
		d, err := m.locate(ctx, step.disk)
		if err == nil {
			specs := []cnstypes.CnsVolumeAttachDetachSpec{{VolumeId: cnsID(d.id), Vm: m.read.Self}}
			err = m.throughCNS(ctx, d, func(_ *session, client *cns.Client) (*object.Task, error) {
				if step.isRemoval() {
					return client.DetachVolume(ctx, specs)
				}
				return client.AttachVolume(ctx, specs)
			})
		}
		if cloud.KindOf(err) == cloud.NotFound {
			// To the caller, NotFound would be about the VM.
			err = cloud.Errorf(cloud.Unavailable, "%w", err)
		}
		if err != nil {
			return m.blame(step, err)
		}
	}
	return nil
}

func (c deviceChange) isRemoval() bool {
	return c.spec.Operation == types.VirtualDeviceConfigSpecOperationRemove
}

// culprit returns the step that a fault points at, by its number or by its file.
func culprit(steps []deviceChange, err error) (deviceChange, bool) {
	if invalid, ok := faultOf[types.BaseInvalidDeviceSpec](err); ok {
		if at := int(invalid.GetInvalidDeviceSpec().DeviceIndex); at >= 0 && at < len(steps) && steps[at].disk != "" {
			return steps[at], true
		}
	}
	said := err.Error()
	if fault, ok := faultOf[types.BaseFileFault](err); ok {
		said += " " + fault.GetFileFault().File
	}
	named := filter(steps, func(step deviceChange) bool {
		// A host names a file by its own path, which shares only the end with vCenter's.
		at, ok := parsePath(step.file)
		return ok && (strings.Contains(said, "/"+at.file) || strings.Contains(said, at.String()))
	})
	if len(named) != 1 {
		return deviceChange{}, false
	}
	return named[0], true
}

func (m *machine) blame(step deviceChange, err error) error {
	err = onlyFullIsExhausted(err)
	if !step.isRemoval() {
		return cloud.Blame(step.disk, fmt.Errorf("cannot attach disk %s to %s: %w", step.disk, m, err))
	}
	var hint string
	for _, name := range m.snapshotNames() {
		hint = cmp.Or(hint, "; it may be held by a VM snapshot:") + " " + name
	}
	return cloud.Blame(step.disk, fmt.Errorf("cannot detach disk %s from %s: %w%.200s", step.disk, m, err, hint))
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
