package vsphere

import (
	"cmp"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
)

const fcdTask = "vslm.vcenter.VStorageObjectManager."

func fcdMethods() []method {
	return []method{
		onTask(sim.CreateDisk, (*call).createDisk),
		onTask(sim.CreateDisk, (*call).cloneDisk),
		onTask(sim.CreateDisk, (*call).restoreDisk),
		onTask(sim.DeleteDisk, (*call).deleteDisk),
		onTask(sim.UpdateDisk, (*call).extendDisk),
		onTask(sim.UpdateDisk, (*call).updatePolicy),
		onTask(sim.UpdateDisk, (*call).updateDiskMetadata).from(Version70U2),
		on(sim.UpdateDisk, (*call).registerDisk),
		on(sim.UpdateDisk, (*call).renameDisk),
		on(sim.UpdateDisk, func(c *call, r *types.SetVStorageObjectControlFlags) (any, error) {
			return nil, c.setFlags(r.Id, r.Datastore, r.ControlFlags, true)
		}),
		on(sim.UpdateDisk, func(c *call, r *types.ClearVStorageObjectControlFlags) (any, error) {
			return nil, c.setFlags(r.Id, r.Datastore, r.ControlFlags, false)
		}),
		on(sim.ReadDisk, (*call).retrieveDisk),
		on(sim.ReadDisk, (*call).retrieveAssociations),
		on(sim.List, (*call).listDisks),
		onTask(sim.CreateSnapshot, (*call).createSnapshot),
		onTask(sim.DeleteSnapshot, (*call).deleteSnapshot),
		on(sim.ReadDisk, (*call).retrieveSnapshots),
	}
}

// fcd finds a disk only on the datastore that the call names.
func (c *call) fcd(id types.ID, on ref) (*disk, error) {
	store, err := c.usableDatastore(on)
	if err != nil {
		return nil, err
	}
	if d := c.fcds[id.Id]; d != nil && d.store == store {
		return d, nil
	}
	return nil, notFound()
}

// diskJob is a task on one disk. That the disk is missing shows only when the task runs.
func (c *call) diskJob(name string, id types.ID, on ref, run func(*disk) (any, error)) (job, error) {
	store, err := c.usableDatastore(on)
	if err != nil {
		return job{}, err
	}
	work := job{descriptionID: fcdTask + name, on: &store.entity, duration: c.options.DiskTime, run: func() (any, error) {
		d, err := c.fcd(id, on)
		if err != nil {
			return nil, err
		}
		return run(d)
	}}
	if d := c.fcds[id.Id]; d != nil {
		work.queue = &d.queue
	}
	return work, nil
}

// newDisk checks the parts of a spec that a create and a clone share.
func (c *call) newDisk(name string, backing types.BaseVslmCreateSpecBackingSpec, profiles []types.BaseVirtualMachineProfileSpec) (*disk, error) {
	spec, ok := backing.(*types.VslmCreateSpecDiskFileBackingSpec)
	if !ok || !slices.Contains([]string{"", thin, lazyZeroed, eagerZeroed}, spec.ProvisioningType) {
		return nil, invalidArgument("spec.backingSpec")
	}
	if name == "" {
		return nil, invalidArgument("spec.name")
	}
	store, err := c.usableDatastore(spec.Datastore)
	if err != nil {
		return nil, err
	}
	policy, err := c.policyOf(profiles)
	return &disk{name: name, store: store, provisioning: spec.ProvisioningType, policy: policy}, err
}

func (c *call) finishDisk(d *disk, source string) (any, error) {
	if err := c.addDisk(d, source); err != nil {
		return nil, err
	}
	return d.vStorageObject(), nil
}

// createDisk makes a second disk if the name is taken.
func (c *call) createDisk(request *types.CreateDisk_Task) (job, error) {
	spec := request.Spec
	d, err := c.newDisk(spec.Name, spec.BackingSpec, spec.Profile)
	if err != nil {
		return job{}, err
	}
	d.bytes = max(0, min(spec.CapacityInMB, maxDiskMiB+1)) << 20
	d.keep, d.metadata = spec.KeepAfterDeleteVm == nil || *spec.KeepAfterDeleteVm, spec.Metadata
	return job{descriptionID: fcdTask + "createDisk", on: &d.store.entity, duration: c.options.DiskTime, run: func() (any, error) {
		return c.finishDisk(d, "")
	}}, nil
}

// cloneDisk leaves keepAfterDeleteVm off unless asked, and carries the source's metadata over.
func (c *call) cloneDisk(request *types.CloneVStorageObject_Task) (job, error) {
	spec := request.Spec
	d, err := c.newDisk(spec.Name, spec.BackingSpec, spec.Profile)
	if err != nil {
		return job{}, err
	}
	work, err := c.diskJob("cloneVStorageObject", request.Id, request.Datastore, func(source *disk) (any, error) {
		d.bytes, d.keep, d.metadata = source.bytes, isTrue(spec.KeepAfterDeleteVm), source.metadata
		c.updateMetadata(d, spec.Metadata, nil)
		return c.finishDisk(c.copyOf(source, d), source.file)
	})
	if !c.settings.CloneTaskOnSource {
		work.on = &d.store.entity
	}
	return work, err
}

// restoreDisk makes the disk on its source's datastore, with keepAfterDeleteVm off
// and the metadata that the source had at the snapshot.
func (c *call) restoreDisk(request *types.CreateDiskFromSnapshot_Task) (job, error) {
	policy, err := c.policyOf(request.Profile)
	if err != nil {
		return job{}, err
	}
	return c.diskJob("createDiskFromSnapshot", request.Id, request.Datastore, func(source *disk) (any, error) {
		from, err := source.snapshot(request.SnapshotId)
		if err != nil {
			return nil, err
		}
		d := &disk{name: request.Name, store: source.store, bytes: from.bytes, policy: policy, metadata: from.metadata}
		return c.finishDisk(c.copyOf(source, d), from.file)
	})
}

func (c *call) copyOf(source, d *disk) *disk {
	d.provisioning = cmp.Or(d.provisioning, source.provisioning)
	if c.settings.CopiesKeepDiskUUID {
		d.uuid = source.uuid
	}
	return d
}

func (c *call) deleteDisk(request *types.DeleteVStorageObject_Task) (job, error) {
	return c.diskJob("deleteVStorageObject", request.Id, request.Datastore, func(d *disk) (any, error) {
		switch {
		case len(d.holders) > 0:
			return nil, invalidState("The disk is attached to a virtual machine.")
		case len(d.snapshots) > 0 && c.settings.SnapshotsBlockDelete:
			return nil, invalidState("The disk has snapshots.")
		}
		return nil, c.removeDisk(d)
	})
}

func (c *call) extendDisk(request *types.ExtendDisk_Task) (job, error) {
	return c.diskJob("extendDisk", request.Id, request.Datastore, func(d *disk) (any, error) {
		if len(d.holders) > 0 {
			return nil, invalidState("The disk is attached to a virtual machine.")
		}
		return nil, c.extend(d, request.NewCapacityInMB)
	})
}

func (c *call) updatePolicy(request *types.UpdateVStorageObjectPolicy_Task) (job, error) {
	return c.diskJob("updateVStorageObjectPolicy", request.Id, request.Datastore, func(d *disk) (any, error) {
		return nil, c.setPolicy(d, request.Profile)
	})
}

func (c *call) updateDiskMetadata(request *types.VCenterUpdateVStorageObjectMetadataEx_Task) (job, error) {
	work, err := c.diskJob("updateVStorageObjectMetadataEx", request.Id, request.Datastore, func(d *disk) (any, error) {
		c.updateMetadata(d, request.Metadata, request.DeleteKeys)
		return nil, nil
	})
	work.duration = 0
	return work, err
}

// fileAtURL reads https://HOST/folder/PATH?dcPath=DATACENTER&dsName=DATASTORE.
func (c *call) fileAtURL(text string) (*disk, error) {
	address, err := url.Parse(text)
	if err != nil || !strings.HasPrefix(address.Path, "/folder/") {
		return nil, invalidArgument("path")
	}
	// A plus sign stands for itself.
	address.RawQuery = strings.ReplaceAll(address.RawQuery, "+", "%2B")
	query := address.Query()
	for _, store := range c.datastores {
		if store.name != query.Get("dsName") || store.datacenter.name != strings.TrimPrefix(query.Get("dcPath"), "/") {
			continue
		}
		if _, err := c.usableDatastore(store.self); err != nil {
			return nil, err
		}
		if d := store.files[strings.TrimPrefix(address.Path, "/folder/")]; d != nil && d.file != "" {
			return d, nil
		}
		return nil, fileNotFound(text)
	}
	return nil, faultf(&types.InvalidDatastore{Name: query.Get("dsName")}, "Invalid datastore '%s'.", query.Get("dsName"))
}

// registerDisk leaves keepAfterDeleteVm off.
func (c *call) registerDisk(request *types.RegisterDisk) (any, error) {
	d, err := c.fileAtURL(request.Path)
	if err != nil {
		return nil, err
	}
	if d.id != "" {
		return nil, faultf(&types.AlreadyExists{Name: d.id}, "The specified key, name, or identifier '%s' already exists.", d.id)
	}
	d.name = cmp.Or(request.Name, d.name)
	c.register(d)
	return d.vStorageObject(), nil
}

func (c *call) renameDisk(request *types.RenameVStorageObject) (any, error) {
	d, err := c.fcd(request.Id, request.Datastore)
	if err != nil {
		return nil, err
	}
	d.name = request.Name
	c.publish(d)
	return nil, nil
}

func (c *call) setFlags(id types.ID, on ref, flags []string, value bool) error {
	d, err := c.fcd(id, on)
	if err != nil {
		return err
	}
	for _, flag := range flags {
		switch types.VslmVStorageObjectControlFlag(flag) {
		case types.VslmVStorageObjectControlFlagKeepAfterDeleteVm:
			d.keep = value
		case types.VslmVStorageObjectControlFlagEnableChangedBlockTracking:
			d.tracking = value
		default:
			return invalidArgument("controlFlags")
		}
	}
	return nil
}

func (c *call) retrieveDisk(request *types.RetrieveVStorageObject) (any, error) {
	d, err := c.fcd(request.Id, request.Datastore)
	if err != nil {
		return nil, err
	}
	return d.vStorageObject(), nil
}

// retrieveAssociations also names VMs that the account cannot see.
func (c *call) retrieveAssociations(request *types.RetrieveVStorageObjectAssociations) (any, error) {
	var all []types.VStorageObjectAssociations
	for _, spec := range request.Ids {
		d, err := c.fcd(spec.Id, spec.Datastore)
		one := types.VStorageObjectAssociations{Id: spec.Id, Fault: localized(err)}
		if err == nil {
			for _, holder := range d.holders {
				one.VmDiskAssociations = append(one.VmDiskAssociations,
					types.VStorageObjectAssociationsVmDiskAssociations{VmId: holder.self.Value, DiskKey: holder.slotOf(d).key()})
			}
		}
		all = append(all, one)
	}
	return all, nil
}

func (c *call) listDisks(request *types.ListVStorageObject) (any, error) {
	store, err := c.usableDatastore(request.Datastore)
	if err != nil {
		return nil, err
	}
	var ids []types.ID
	for _, d := range store.files {
		if d.id != "" {
			ids = append(ids, types.ID{Id: d.id})
		}
	}
	return ids, nil
}

func (c *call) createSnapshot(request *types.VStorageObjectCreateSnapshot_Task) (job, error) {
	return c.diskJob("createSnapshot", request.Id, request.Datastore, func(d *disk) (any, error) {
		if len(d.snapshots) >= maxSnapshots {
			return nil, faultf(&types.TooManySnapshotLevels{}, "The disk has too many levels of snapshots.")
		}
		file, err := c.newFile(d.bytes, d.file)
		if err != nil {
			return nil, err
		}
		if d.deleted {
			return nil, cmp.Or(os.Remove(file), notFound())
		}
		taken := &snapshot{id: c.newUUID(), description: request.Description, file: file, bytes: d.bytes, created: time.Now(), metadata: d.metadata}
		d.snapshots = append(d.snapshots, taken)
		c.diskChanged(d)
		return types.ID{Id: taken.id}, nil
	})
}

func (c *call) deleteSnapshot(request *types.DeleteSnapshot_Task) (job, error) {
	return c.diskJob("deleteSnapshot", request.Id, request.Datastore, func(d *disk) (any, error) {
		found, err := d.snapshot(request.SnapshotId)
		if err != nil {
			return nil, err
		}
		d.snapshots = without(d.snapshots, found)
		c.diskChanged(d)
		return nil, os.Remove(found.file)
	})
}

func (c *call) retrieveSnapshots(request *types.RetrieveSnapshotInfo) (any, error) {
	d, err := c.fcd(request.Id, request.Datastore)
	if err != nil {
		return nil, err
	}
	var info types.VStorageObjectSnapshotInfo
	for _, s := range d.snapshots {
		info.Snapshots = append(info.Snapshots,
			types.VStorageObjectSnapshotInfoVStorageObjectSnapshot{Id: &types.ID{Id: s.id}, CreateTime: s.created, Description: s.description})
	}
	return info, nil
}
