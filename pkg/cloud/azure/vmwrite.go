package azure

import (
	"context"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

// fallbackLife is how long VM updates are used before attachDetachDataDisks is tried again.
const fallbackLife = 10 * time.Minute

// writeScope is the VMs that are likely to share a role and an API.
type writeScope struct {
	resourceGroup
	uniform bool
}

func scopeOf(place vmPlace) writeScope { return writeScope{place.resourceGroup, place.uniform()} }

func (b *backend) usesUpdates(place vmPlace) bool {
	until, _ := b.updatesUntil.Get(scopeOf(place))
	return b.config.stack || time.Now().Before(until)
}

func (e *vmEdit) writeCall(place vmPlace, update bool) call {
	of := call{attachDetachCall, e.client.in(place.subscription), e.machine.actions, "change the disks of VM " + place.String()}
	if update {
		of.callKind, of.own = updateVMCall, e.machine.updates
	}
	return of
}

// send starts the operation. It prefers attachDetachDataDisks, which carries only
// the change, and tries the other way if the cloud or the role refuses one. Only an
// update is known to repeat a failed attach, or to attach beside a failed detach: it
// keeps that disk's mark, and If-Match shows that the mark is current.
func (e *vmEdit) send(ctx context.Context, p plan) (call, exchange, error) {
	place := e.vm.place
	update := p.repairs || e.usesUpdates(place)
	of, accepted, err := e.sendBy(ctx, p, update)
	// An update also needs rights on the VM's subnet, identities and the like.
	linked := update && armErrorIn(err).Code == "LinkedAuthorizationFailed"
	if !linked && !refusesMethod(err) {
		return of, accepted, err
	}
	of, accepted, otherErr := e.sendBy(ctx, p, !update)
	switch {
	case refusesMethod(otherErr) && cloud.KindOf(err) == cloud.Denied:
		return of, accepted, err
	case refusesMethod(otherErr):
	case update:
		e.updatesUntil.Remove(scopeOf(place))
	default:
		e.log.Info("Changing disks by VM update, since attachDetachDataDisks was refused", "vm", place.vmID(), "error", err)
		e.updatesUntil.Add(scopeOf(place), time.Now().Add(fallbackLife))
	}
	return of, accepted, otherErr
}

func refusesMethod(err error) bool {
	said := armErrorIn(err)
	return said.Code == "AuthorizationFailed" || said.unsupported()
}

func (e *vmEdit) sendBy(ctx context.Context, p plan, update bool) (call, exchange, error) {
	of := e.writeCall(e.vm.place, update)
	accepted, err := e.client.do(ctx, of, func(ctx context.Context) error {
		if update {
			return e.sendUpdate(ctx, of.in, p)
		}
		return e.sendAction(ctx, of.in, p)
	})
	return of, accepted, err
}

func (e *vmEdit) sendAction(ctx context.Context, in *subscription, p plan) (err error) {
	var request armcompute.AttachDetachDataDisksRequest
	for _, a := range p.attach {
		entry := a.entry()
		request.DataDisksToAttach = append(request.DataDisksToAttach, &armcompute.DataDisksToAttach{
			DiskID: entry.ManagedDisk.ID, Lun: entry.Lun, Caching: entry.Caching,
			DiskEncryptionSet: entry.ManagedDisk.DiskEncryptionSet, WriteAcceleratorEnabled: entry.WriteAcceleratorEnabled,
		})
	}
	for _, d := range p.detach {
		listed, _ := e.vm.find(d.disk)
		request.DataDisksToDetach = append(request.DataDisksToDetach, &armcompute.DataDisksToDetach{DiskID: listed.entry.ManagedDisk.ID, DetachOption: d.option()})
	}
	if place := e.vm.place; place.uniform() {
		_, err = in.instances.BeginAttachDetachDataDisks(ctx, place.group, place.name, place.instance, request, nil)
	} else {
		_, err = in.vms.BeginAttachDetachDataDisks(ctx, place.group, place.name, request, nil)
	}
	return err
}

// sendUpdate writes the whole list. If-Match makes Azure refuse it if anyone has
// changed the VM since it was read.
func (e *vmEdit) sendUpdate(ctx context.Context, in *subscription, p plan) (err error) {
	// The SDK leaves a nil list out, and Azure would then keep the last disk.
	profile := &armcompute.StorageProfile{DataDisks: []*armcompute.DataDisk{}}
	for _, d := range e.vm.disks {
		entry := *d.entry
		// These belong to the disk, and Azure refuses a VM update that disagrees with it.
		entry.DiskSizeGB, entry.DiskIOPSReadWrite, entry.DiskMBpsReadWrite = nil, nil, nil
		for _, leaving := range p.detach {
			if leaving.disk == d.id {
				entry.ToBeDetached, entry.DetachOption = new(true), leaving.option()
			}
		}
		if e.config.stack {
			// Its API has no toBeDetached: a disk that is left out is detached.
			if value(entry.ToBeDetached) {
				continue
			}
			entry.ToBeDetached = nil
		}
		profile.DataDisks = append(profile.DataDisks, &entry)
	}
	for _, a := range p.attach {
		if _, listed := e.vm.find(a.Disk); !listed {
			profile.DataDisks = append(profile.DataDisks, a.entry())
		}
	}
	if place, etag := e.vm.place, optional(e.vm.etag); place.uniform() {
		body := armcompute.VirtualMachineScaleSetVM{Location: &e.vm.location, Properties: &armcompute.VirtualMachineScaleSetVMProperties{StorageProfile: profile}}
		_, err = in.instances.BeginUpdate(ctx, place.group, place.name, place.instance, body, &armcompute.VirtualMachineScaleSetVMsClientBeginUpdateOptions{IfMatch: etag})
	} else {
		body := armcompute.VirtualMachineUpdate{Properties: &armcompute.VirtualMachineProperties{StorageProfile: profile}}
		_, err = in.vms.BeginUpdate(ctx, place.group, place.name, body, &armcompute.VirtualMachinesClientBeginUpdateOptions{IfMatch: etag})
	}
	return err
}

// entry leaves out deleteOption, whose default keeps the disk when the VM is
// deleted, because old API versions refuse that field.
func (a plannedAttach) entry() *armcompute.DataDisk {
	id := string(a.Disk)
	if parsed, err := parseDiskID(a.Disk); err == nil {
		id = parsed.String()
	}
	entry := &armcompute.DataDisk{
		Lun: new(int32(a.lun)), CreateOption: new(armcompute.DiskCreateOptionTypesAttach),
		Caching:                 new(armcompute.CachingTypesNone),
		WriteAcceleratorEnabled: optional(a.Settings[acceleratorSetting] == "true"),
		ManagedDisk:             &armcompute.ManagedDiskParameters{ID: &id},
	}
	if caching := a.Settings[cachingSetting]; caching != "" {
		entry.Caching = new(armcompute.CachingTypes(caching))
	}
	if set := a.Settings[encryptionSetting]; set != "" {
		entry.ManagedDisk.DiskEncryptionSet = &armcompute.DiskEncryptionSetParameters{ID: &set}
	}
	return entry
}

func (d plannedDetach) option() *armcompute.DiskDetachOptionTypes {
	if d.force {
		return new(armcompute.DiskDetachOptionTypesForceDetach)
	}
	return nil
}
