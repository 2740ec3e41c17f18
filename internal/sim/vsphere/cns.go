package vsphere

import (
	"cmp"
	"maps"
	"slices"

	cns "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
)

const cnsTask = "com.vmware.cns.tasks."

func cnsMethods() []method {
	return []method{
		onTask(sim.CreateDisk, (*call).cnsCreate),
		onTask(sim.DeleteDisk, (*call).cnsDelete),
		onTask(sim.ChangeDisks, (*call).cnsAttach),
		onTask(sim.ChangeDisks, (*call).cnsDetach),
		onTask(sim.UpdateDisk, (*call).cnsExtend).from(Version70),
		onTask(sim.UpdateDisk, (*call).cnsSetPolicy).from(Version70),
		onTask(sim.Other, (*call).cnsUpdateMetadata),
		on(sim.ReadDisk, (*call).cnsQuery),
	}
}

// SetCNSDown stops or starts the service that CNS lives in. The rest of vCenter goes on.
func (c *Cloud) SetCNSDown(down bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cnsDown = down
}

func cnsFault(reason string) error {
	return faultf(&cns.CnsFault{Reason: reason}, "CnsFault error: %s", reason)
}

func (c *call) checkBatch(specs int) error {
	if specs == 0 || specs > 1 && c.settings.Version < Version91 {
		return invalidArgument("InputSpec")
	}
	return c.require(c.root, CNSSearchable)
}

// volume finds only a disk that is registered in CNS.
func (c *call) volume(id cns.CnsVolumeId) (*disk, error) {
	d := c.fcds[id.Id]
	if d == nil || d.volume == nil {
		return nil, faultf(&cns.CnsVolumeNotFoundFault{VolumeId: id}, "The volume %s was not found.", id.Id)
	}
	_, err := c.usableDatastore(d.store.self)
	return d, err
}

// batch succeeds even if every spec fails: the faults are in the results.
func batch[Spec any](specs []Spec, run func(Spec) cns.BaseCnsVolumeOperationResult) (any, error) {
	var result cns.CnsVolumeOperationBatchResult
	for _, spec := range specs {
		result.VolumeResults = append(result.VolumeResults, run(spec))
	}
	return result, nil
}

func (c *call) onVolume(id cns.CnsVolumeId, run func(*disk) error) *cns.CnsVolumeOperationResult {
	d, err := c.volume(id)
	if err == nil {
		err = run(d)
	}
	return &cns.CnsVolumeOperationResult{VolumeId: id, Fault: localized(err)}
}

// volumeJob is a task that does the same to the volume of each spec.
func volumeJob[Spec any](c *call, name string, specs []Spec, id func(Spec) cns.CnsVolumeId, run func(Spec, *disk) error) (job, error) {
	if err := c.checkBatch(len(specs)); err != nil {
		return job{}, err
	}
	work := job{descriptionID: cnsTask + name, on: c.root, duration: c.options.DiskTime, run: func() (any, error) {
		return batch(specs, func(spec Spec) cns.BaseCnsVolumeOperationResult {
			return c.onVolume(id(spec), func(d *disk) error { return run(spec, d) })
		})
	}}
	if d := c.fcds[id(specs[0]).Id]; d != nil {
		work.queue = &d.queue
	}
	return work, nil
}

func makesDisk(spec cns.CnsVolumeCreateSpec) bool {
	backing, ok := spec.BackingObjectDetails.(*cns.CnsBlockBackingDetails)
	return !ok || backing.BackingDiskId == "" && backing.BackingDiskUrlPath == ""
}

func (c *call) cnsCreate(request *cns.CnsCreateVolume) (job, error) {
	work := job{descriptionID: cnsTask + "createvolume", on: c.root, run: func() (any, error) {
		return batch(request.CreateSpecs, func(spec cns.CnsVolumeCreateSpec) cns.BaseCnsVolumeOperationResult {
			result := &cns.CnsVolumeCreateResult{Name: spec.Name}
			d, err := c.createVolume(spec)
			if result.Fault = localized(err); err == nil {
				result.VolumeId, result.PlacementResults = d.volume.VolumeId, []cns.CnsPlacementResult{{Datastore: d.store.self}}
			}
			return result
		})
	}}
	if slices.ContainsFunc(request.CreateSpecs, makesDisk) {
		work.duration = c.options.DiskTime
	}
	return work, c.checkBatch(len(request.CreateSpecs))
}

func (c *call) createVolume(spec cns.CnsVolumeCreateSpec) (*disk, error) {
	switch {
	case spec.VolumeType != string(cns.CnsVolumeTypeBlock) || spec.Name == "" || spec.BackingObjectDetails == nil:
		return nil, invalidArgument("createSpecs")
	case spec.Metadata.ContainerCluster.ClusterId == "" || spec.Metadata.ContainerCluster.VSphereUser == "":
		return nil, invalidArgument("createSpecs.metadata.containerCluster")
	case spec.VolumeSource != nil:
		return nil, notSupported("The simulator restores snapshots through the FCD calls only.")
	}
	find := c.existingDisk
	if makesDisk(spec) {
		find = c.placeVolume
	}
	d, err := find(spec)
	if err != nil {
		return nil, err
	}
	id := cns.CnsVolumeId{Id: d.id}
	if d.volume != nil {
		return nil, faultf(&cns.CnsAlreadyRegisteredFault{VolumeId: id}, "The volume %s is already registered.", d.id)
	}
	d.volume = &cns.CnsVolume{VolumeId: id, Name: spec.Name, VolumeType: spec.VolumeType, Metadata: spec.Metadata}
	d.keep = d.keep || c.settings.Version >= Version80U3
	return d, nil
}

func (c *call) existingDisk(spec cns.CnsVolumeCreateSpec) (*disk, error) {
	backing := spec.BackingObjectDetails.(*cns.CnsBlockBackingDetails)
	if backing.BackingDiskId != "" {
		d := c.fcds[backing.BackingDiskId]
		if d == nil {
			return nil, notFound()
		}
		return c.fcd(types.ID{Id: d.id}, d.store.self)
	}
	if c.settings.Version <= Version70 {
		return nil, invalidArgument("backingDiskUrlPath")
	}
	d, err := c.fileAtURL(backing.BackingDiskUrlPath)
	if err == nil && d.id == "" {
		c.register(d)
	}
	return d, err
}

// placeVolume makes the disk on the first of the datastores that can take it.
func (c *call) placeVolume(spec cns.CnsVolumeCreateSpec) (*disk, error) {
	policy, err := c.policyOf(spec.Profile)
	if err != nil {
		return nil, err
	}
	bytes := max(0, min(spec.BackingObjectDetails.GetCnsBackingObjectDetails().CapacityInMb, maxDiskMiB+1)) << 20
	for _, target := range spec.Datastores {
		if store, err := c.usableDatastore(target); err == nil && policy.check(store) == nil && store.checkRoom(bytes) == nil {
			d := &disk{name: spec.Name, store: store, bytes: bytes, policy: policy, keep: true}
			return d, c.addDisk(d, "")
		}
	}
	return nil, cnsFault("no datastore is compatible and has room")
}

func inUse() error {
	return faultf(&types.ResourceInUse{Type: "volume"}, "The resource 'volume' is in use.")
}

func (c *call) cnsDelete(request *cns.CnsDeleteVolume) (job, error) {
	itself := func(id cns.CnsVolumeId) cns.CnsVolumeId { return id }
	work, err := volumeJob(c, "deletevolume", request.VolumeIds, itself, func(_ cns.CnsVolumeId, d *disk) error {
		switch {
		case !request.DeleteDisk:
			d.volume = nil
			return nil
		case len(d.holders) > 0:
			return inUse()
		case len(d.snapshots) > 0:
			return cnsFault("a volume that has snapshots cannot be deleted")
		}
		return c.removeDisk(d)
	})
	if !request.DeleteDisk {
		work.duration = 0
	}
	return work, err
}

func (c *call) cnsExtend(request *cns.CnsExtendVolume) (job, error) {
	id := func(spec cns.CnsVolumeExtendSpec) cns.CnsVolumeId { return spec.VolumeId }
	return volumeJob(c, "extendvolume", request.ExtendSpecs, id, func(spec cns.CnsVolumeExtendSpec, d *disk) error {
		if len(d.holders) > 0 && c.settings.Version < Version70U2 {
			return inUse()
		}
		return c.extend(d, spec.CapacityInMb)
	})
}

func (c *call) cnsSetPolicy(request *cns.CnsReconfigVolumePolicy) (job, error) {
	id := func(spec cns.CnsVolumePolicyReconfigSpec) cns.CnsVolumeId { return spec.VolumeId }
	return volumeJob(c, "reconfigpolicy", request.VolumePolicyReconfigSpecs, id, func(spec cns.CnsVolumePolicyReconfigSpec, d *disk) error {
		return c.setPolicy(d, spec.Profile)
	})
}

func (c *call) cnsUpdateMetadata(request *cns.CnsUpdateVolumeMetadata) (job, error) {
	id := func(spec cns.CnsVolumeMetadataUpdateSpec) cns.CnsVolumeId { return spec.VolumeId }
	return volumeJob(c, "updatevolume", request.UpdateSpecs, id, func(spec cns.CnsVolumeMetadataUpdateSpec, d *disk) error {
		d.volume.Metadata = spec.Metadata
		return nil
	})
}

// cnsVMJob waits in the same queue as a reconfigure. Like the documented role for
// CNS, it does without RemoveDisk.
func (c *call) cnsVMJob(name string, specs []cns.CnsVolumeAttachDetachSpec, run func(*vm, cns.CnsVolumeId) cns.BaseCnsVolumeOperationResult) (job, error) {
	if err := c.checkBatch(len(specs)); err != nil {
		return job{}, err
	}
	if slices.ContainsFunc(specs, func(spec cns.CnsVolumeAttachDetachSpec) bool { return spec.Vm != specs[0].Vm }) {
		return job{}, invalidArgument("vm")
	}
	return c.vmJob(cnsTask+name, specs[0].Vm, len(specs), []string{AddExistingDisk, AddRemoveDevice}, func(v *vm) (any, error) {
		return batch(specs, func(spec cns.CnsVolumeAttachDetachSpec) cns.BaseCnsVolumeOperationResult {
			return run(v, spec.VolumeId)
		})
	})
}

// cnsAttach refuses a repeat, too.
func (c *call) cnsAttach(request *cns.CnsAttachVolume) (job, error) {
	return c.cnsVMJob("attachvolume", request.AttachSpecs, func(v *vm, id cns.CnsVolumeId) cns.BaseCnsVolumeOperationResult {
		result := &cns.CnsVolumeAttachResult{}
		result.CnsVolumeOperationResult = *c.onVolume(id, func(d *disk) error {
			if len(d.holders) > 0 {
				return inUse()
			}
			err := c.attach(v, d)
			if err == nil {
				result.DiskUUID = d.uuid
			}
			return err
		})
		return result
	})
}

func (c *call) cnsDetach(request *cns.CnsDetachVolume) (job, error) {
	return c.cnsVMJob("detachvolume", request.DetachSpecs, func(v *vm, id cns.CnsVolumeId) cns.BaseCnsVolumeOperationResult {
		return c.onVolume(id, func(d *disk) error { return c.detach(v, d) })
	})
}

func (c *call) cnsQuery(request *cns.CnsQueryVolume) (any, error) {
	if request.Filter == nil {
		return nil, invalidArgument("filter")
	}
	filter := request.Filter.GetCnsQueryFilter()
	var ids []string
	for _, id := range filter.VolumeIds {
		ids = append(ids, id.Id)
	}
	if len(ids) == 0 {
		ids = slices.Sorted(maps.Keys(c.fcds))
	}
	var found []cns.CnsVolume
	for _, id := range ids {
		if d := c.fcds[id]; d != nil && d.volume != nil && allows(filter.Names, d.volume.Name) &&
			allows(filter.ContainerClusterIds, d.volume.Metadata.ContainerCluster.ClusterId) && allows(filter.Datastores, d.store.self) {
			found = append(found, d.cnsVolume())
		}
	}
	cursor, total := *cmp.Or(filter.Cursor, &cns.CnsCursor{}), int64(len(found))
	limit := cmp.Or(max(0, min(cursor.Limit, total)), pageSize)
	start := min(max(0, cursor.Offset), total)
	end := min(start+limit, total)
	result := cns.CnsQueryResult{Volumes: found[start:end], Cursor: cns.CnsCursor{Offset: end, Limit: limit, TotalRecords: total}}
	return result, c.require(c.root, CNSSearchable)
}

// allows is true if a filter's list is empty or has the value.
func allows[T comparable](list []T, value T) bool {
	return len(list) == 0 || slices.Contains(list, value)
}

func (d *disk) cnsVolume() cns.CnsVolume {
	volume := *d.volume
	volume.DatastoreUrl = d.store.url
	volume.BackingObjectDetails = &cns.CnsBlockBackingDetails{
		CnsBackingObjectDetails: cns.CnsBackingObjectDetails{CapacityInMb: d.bytes >> 20}, BackingDiskId: d.id, BackingDiskPath: d.fullPath(),
	}
	if d.policy != nil {
		volume.StoragePolicyId = d.policy.id
	}
	return volume
}
