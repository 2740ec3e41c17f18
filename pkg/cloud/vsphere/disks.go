package vsphere

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"
	vslmmethods "github.com/vmware/govmomi/vslm/methods"
	vslmtypes "github.com/vmware/govmomi/vslm/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

const mebibyte = 1 << 20

// disk is one reading of a First Class Disk, or of an in-tree disk that is not one yet.
type disk struct {
	id    cloud.DiskID
	store *datastore
	name  string
	// file is the descriptor to attach, as vCenter spells it. base is the first
	// of its chain, which keeps its name when a snapshot is taken.
	file    string
	base    vmdkPath
	bytes   int64
	created time.Time
	// tags is nil if the metadata has not been read.
	tags map[string]string
	// unregistered is true of an in-tree disk, whose id is then its path.
	unregistered bool

	// read is when the datastore itself was asked. It is zero for the catalog's
	// word, which leaves out the three fields below.
	read time.Time
	// protected is keepAfterDeleteVm.
	protected      bool
	changesTracked bool
	// consumed is true if a VM has it, even one that the account cannot see.
	consumed bool

	// hasSnapshots is the catalog's word.
	hasSnapshots bool
}

func (d disk) vimID() types.ID { return types.ID{Id: string(d.id)} }

func diskFrom(store *datastore, config types.VStorageObjectConfigInfo) disk {
	id, _ := parseFCD(config.Id.Id)
	d := disk{
		id: id, store: store, name: config.Name, bytes: config.CapacityInMB * mebibyte, created: config.CreateTime,
		read:           time.Now(),
		protected:      isTrue(config.KeepAfterDeleteVm),
		changesTracked: isTrue(config.ChangedBlockTrackingEnabled),
		consumed:       len(config.ConsumerId) > 0,
	}
	if len(config.Metadata) > 0 {
		d.tags = tagsFrom(config.Metadata)
	}
	if backing, ok := config.Backing.(types.BaseBaseConfigInfoFileBackingInfo); ok {
		link := backing.GetBaseConfigInfoFileBackingInfo()
		d.file = link.FilePath
		for link.Parent != nil {
			link = link.Parent.GetBaseConfigInfoFileBackingInfo()
		}
		d.base, _ = parsePath(link.FilePath)
	}
	return d
}

func tagsFrom(metadata []types.KeyValue) map[string]string {
	tags := make(map[string]string, len(metadata))
	for _, pair := range metadata {
		tags[pair.Key] = pair.Value
	}
	return tags
}

func metadataFrom(tags map[string]string) []types.KeyValue {
	return convert(slices.Sorted(maps.Keys(tags)), func(key string) types.KeyValue { return types.KeyValue{Key: key, Value: tags[key]} })
}

// readDisk asks one datastore. isAbsent is true of its error if the disk is not there.
func (b *backend) readDisk(ctx context.Context, store *datastore, id cloud.DiskID) (disk, error) {
	d, err := ask(ctx, store.vc, func(s *session) (disk, error) {
		response, err := methods.RetrieveVStorageObject(ctx, s, &types.RetrieveVStorageObject{
			This: s.diskManager(), Id: types.ID{Id: string(id)}, Datastore: store.ref,
		})
		if err != nil {
			return disk{}, err
		}
		return diskFrom(store, response.Returnval.Config), nil
	})
	if err != nil {
		return disk{}, fmt.Errorf("cannot read disk %s on datastore %s: %w", id, store.name, err)
	}
	b.index.put(d)
	return d, nil
}

func isAbsent(err error) bool { return isFault[*types.NotFound](err) }

// locate reads a disk afresh, wherever it is now. It gives NotFound only after
// every datastore has been asked twice, since a disk may move during one round.
func (b *backend) locate(ctx context.Context, id cloud.DiskID) (disk, error) {
	if last, ok := b.index.get(id); ok {
		d, err := b.readDisk(ctx, last.store, id)
		if err == nil || (!isAbsent(err) && !isFault[*types.ManagedObjectNotFound](err)) {
			return d, err
		}
	}
	if d, ok := b.followCatalog(ctx, id); ok {
		return d, nil
	}
	if found, _ := b.scanFor(ctx, id, recent); len(found) > 0 {
		return found[0], nil
	}
	found, err := b.scanFor(ctx, id, fresh)
	if len(found) > 0 {
		return found[0], nil
	} else if err != nil {
		return disk{}, fmt.Errorf("cannot tell whether disk %s exists: %w", id, err)
	}
	b.index.drop(id)
	return disk{}, cloud.Errorf(cloud.NotFound, "disk %s is on no datastore of vCenter %s; check the volume's ID, and that the config lists its datacenter", id, b.vCenterNames())
}

func (b *backend) vCenterNames() string {
	return some(convert(b.vCenters, func(vc *vCenter) string { return vc.name }))
}

// followCatalog is a short cut. The catalog lags and can be down, so its failure means nothing.
func (b *backend) followCatalog(ctx context.Context, id cloud.DiskID) (disk, bool) {
	for _, vc := range b.vCenters {
		inv, err := vc.inventory(ctx, recent)
		if err != nil {
			continue
		}
		ref, err := vc.catalogedPlace(ctx, id)
		at := slices.IndexFunc(inv.datastores, func(store *datastore) bool { return store.ref == ref })
		if err != nil || at < 0 {
			continue
		}
		if d, err := b.readDisk(ctx, inv.datastores[at], id); err == nil {
			return d, true
		}
	}
	return disk{}, false
}

func (vc *vCenter) catalogedPlace(ctx context.Context, id cloud.DiskID) (moRef, error) {
	return ask(ctx, vc, func(s *session) (moRef, error) {
		catalog, err := s.catalog(ctx)
		if err != nil {
			return moRef{}, err
		}
		response, err := vslmmethods.VslmRetrieveVStorageObject(ctx, catalog, &vslmtypes.VslmRetrieveVStorageObject{
			This: catalog.manager, Id: types.ID{Id: string(id)},
		})
		if err != nil || response.Returnval.Config.Backing == nil {
			return moRef{}, err
		}
		return response.Returnval.Config.Backing.GetBaseConfigInfoBackingInfo().Datastore, nil
	})
}

// scanFor asks every datastore. It fails if one that might have the disk gave no answer.
func (b *backend) scanFor(ctx context.Context, id cloud.DiskID, maxAge time.Duration) ([]disk, error) {
	stores, listErr := b.datastores(ctx, maxAge)
	found, err := gather(distinct(filter(stores, func(store *datastore) bool { return store.permitted })), func(store *datastore) ([]disk, error) {
		if !store.accessible {
			return nil, cloud.Errorf(cloud.Unavailable, "datastore %s is not accessible; bring it back, or remove it from vCenter", store.name)
		}
		d, err := b.readDisk(ctx, store, id)
		if isAbsent(err) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		return []disk{d}, nil
	})
	switch {
	case len(found) > 0 || err != nil:
		return found, err
	case listErr != nil:
		return nil, listErr
	}
	return nil, b.ruleOutClosedDatastores(ctx, id, stores)
}

// ruleOutClosedDatastores fails if the disk may be where the account cannot look.
// Most accounts see datastores that are not theirs, so that alone is no failure.
func (b *backend) ruleOutClosedDatastores(ctx context.Context, id cloud.DiskID, stores []*datastore) error {
	open := filter(stores, func(store *datastore) bool { return store.permitted })
	closed := func(name string) error {
		return cloud.Errorf(cloud.Denied, "it may be on %s, where the account cannot look; grant it %s there", name, privilegeFiles)
	}
	if len(open) == 0 {
		return closed("any datastore")
	}
	if last, ok := b.index.get(id); ok && !last.store.in(open) && last.store.in(stores) {
		return closed("datastore " + last.store.name)
	}
	for _, vc := range b.vCenters {
		ref, err := vc.catalogedPlace(ctx, id)
		isOpen := slices.ContainsFunc(open, func(store *datastore) bool { return store.vc == vc && store.ref == ref })
		switch {
		case isAbsent(err) || isFault[*types.FileNotFound](err) || isFault[*types.ManagedObjectNotFound](err):
		case cloud.KindOf(err) == cloud.Denied || cloud.KindOf(err) == cloud.Unavailable:
			return fmt.Errorf("the disk catalog cannot be asked: %w", err)
		case err == nil && !isOpen:
			return closed("datastore " + ref.Value)
		}
	}
	return nil
}

// withTags returns d with its metadata, which not every vCenter sends along with a disk.
func (b *backend) withTags(ctx context.Context, d disk) (disk, error) {
	if d.tags != nil || d.unregistered {
		return d, nil
	}
	metadata, err := ask(ctx, d.store.vc, func(s *session) ([]types.KeyValue, error) {
		catalog, err := s.catalog(ctx)
		if err != nil {
			return nil, err
		}
		response, err := vslmmethods.VslmRetrieveVStorageObjectMetadata(ctx, catalog, &vslmtypes.VslmRetrieveVStorageObjectMetadata{
			This: catalog.manager, Id: d.vimID(),
		})
		if err != nil {
			return nil, err
		}
		return response.Returnval, nil
	})
	if err != nil {
		return d, fmt.Errorf("cannot read the metadata of disk %s: %w", d.id, err)
	}
	d.tags = tagsFrom(metadata)
	b.index.put(d)
	return d, nil
}

// task runs a task of the disk manager on one disk.
func (d disk) task(ctx context.Context, start func(context.Context, *session) (moRef, error)) (types.AnyType, error) {
	return d.store.vc.runTask(ctx, string(d.id), start)
}

// protect makes the disk outlive any VM that it is attached to, and reads that back.
func (b *backend) protect(ctx context.Context, d disk) (disk, error) {
	if d.protected {
		return d, nil
	}
	_, err := inSession(ctx, d.store.vc, writes, func(s *session) (*types.SetVStorageObjectControlFlagsResponse, error) {
		return methods.SetVStorageObjectControlFlags(ctx, s, &types.SetVStorageObjectControlFlags{
			This: s.diskManager(), Id: d.vimID(), Datastore: d.store.ref,
			ControlFlags: []string{string(types.VslmVStorageObjectControlFlagKeepAfterDeleteVm)},
		})
	})
	if err != nil {
		return d, fmt.Errorf("cannot set keepAfterDeleteVm on disk %s: %w", d.id, err)
	}
	again, err := b.readDisk(ctx, d.store, d.id)
	if err != nil {
		return d, err
	}
	if !again.protected {
		return d, cloud.Errorf(cloud.Precondition, "disk %s does not keep the keepAfterDeleteVm flag, so deleting a VM would delete it; check the disk in vCenter", d.id)
	}
	return again, nil
}

// destroy deletes a disk. The caller has made sure that nothing is lost by it.
func (b *backend) destroy(ctx context.Context, d disk) error {
	_, err := d.task(ctx, func(ctx context.Context, s *session) (moRef, error) {
		return started(methods.DeleteVStorageObject_Task(ctx, s, &types.DeleteVStorageObject_Task{This: s.diskManager(), Id: d.vimID(), Datastore: d.store.ref}))
	})
	if err != nil {
		// An earlier try may have got there first.
		if _, again := b.locate(ctx, d.id); cloud.KindOf(again) != cloud.NotFound {
			return fmt.Errorf("disk %s on datastore %s: %w", d.id, d.store.name, err)
		}
	}
	b.index.drop(d.id)
	return nil
}
