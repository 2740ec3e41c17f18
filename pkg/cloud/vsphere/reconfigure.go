package vsphere

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/vmware/govmomi/cns"
	cnstypes "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// send makes the steps in one task. Its changeVersion keeps a device key from
// naming another disk than the one that was read.
func (m *machine) send(ctx context.Context, steps []deviceChange) error {
	_, err := m.vc.runTask(ctx, string(m.summary.Ref.ID), func(ctx context.Context, s *session) (moRef, error) {
		return started(methods.ReconfigVM_Task(ctx, s, &types.ReconfigVM_Task{This: m.read.Self, Spec: types.VirtualMachineConfigSpec{
			ChangeVersion: m.read.Config.ChangeVersion,
			DeviceChange:  convert(steps, func(step deviceChange) types.BaseVirtualDeviceConfigSpec { return step.spec }),
		}}))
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
	} else if len(steps) == 1 && cloud.KindOf(err) == cloud.Precondition {
		return m.blame(steps[0], err)
	}
	return fmt.Errorf("%s: %w", m, onlyFullIsExhausted(err))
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
		return m.cannotAttach(step.disk, err)
	}
	if names := m.snapshotNames(); len(names) > 0 && cloud.KindOf(err) == cloud.Precondition {
		err = fmt.Errorf("%w; VM snapshot %s may hold it", err, some(slices.Sorted(maps.Values(names))))
	}
	return cloud.Blame(step.disk, fmt.Errorf("disk %s on %s: %w", step.disk, m, err))
}
