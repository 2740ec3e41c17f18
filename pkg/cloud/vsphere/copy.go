package vsphere

import (
	"context"
	"fmt"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// source is the disk, or the snapshot of it, that a new volume starts from.
type source struct {
	disk     disk
	snapshot *types.ID
}

func (c *creation) isCopy() bool { return c.request.FromSnapshot != "" || c.request.FromVolume != "" }

// findOrigin lets the source be gone: the clone may have been made before that.
func (c *creation) findOrigin(ctx context.Context) error {
	if c.request.FromVolume == "" {
		return nil
	}
	d, err := c.read(ctx, c.request.FromVolume)
	if err == nil {
		c.origin = []*datastore{d.store}
	} else if cloud.KindOf(err) == cloud.NotFound {
		return nil
	}
	return err
}

// findSource returns nil for an empty volume. It settles the size of a copy.
func (c *creation) findSource(ctx context.Context) (*source, error) {
	if !c.isCopy() {
		return nil, nil
	}
	var from source
	var err error
	if c.request.FromSnapshot != "" {
		var found snapshot
		from.disk, found, err = c.findSnapshot(ctx, c.request.FromSnapshot)
		from.snapshot = found.Id
	} else if from.disk, err = c.read(ctx, c.request.FromVolume); err == nil {
		from.disk, err = c.adopt(ctx, c.request.FromVolume, from.disk)
	}
	if err != nil {
		return nil, err
	}
	if c.bytes, err = sizeIn(c.request.Size, from.disk.bytes); err != nil {
		return nil, err
	}
	if c.bytes < from.disk.bytes {
		return nil, cloud.Errorf(cloud.OutOfRange, "its source has %s, and does not fit into %s; ask for at least as much", inUnits(from.disk.bytes), inUnits(c.bytes))
	}
	return &from, nil
}

// allows is true if vSphere can copy the source to the datastore.
func (s *source) allows(target *datastore) bool {
	return s == nil || target.is(s.disk.store) || (s.snapshot == nil && target.vc == s.disk.store.vc)
}

func (c *creation) startCopy(ctx context.Context, s *session, from *source, backing types.BaseVslmCreateSpecBackingSpec, profile []types.BaseVirtualMachineProfileSpec) (moRef, error) {
	name := c.unfinishedName(c.name)
	if from.snapshot != nil {
		return started(methods.CreateDiskFromSnapshot_Task(ctx, s, &types.CreateDiskFromSnapshot_Task{
			This: s.diskManager(), Id: from.disk.vimID(), Datastore: from.disk.store.ref, SnapshotId: *from.snapshot, Name: name, Profile: profile,
		}))
	}
	return started(methods.CloneVStorageObject_Task(ctx, s, &types.CloneVStorageObject_Task{
		This: s.diskManager(), Id: from.disk.vimID(), Datastore: from.disk.store.ref,
		Spec: types.VslmCloneSpec{
			VslmMigrateSpec: types.VslmMigrateSpec{BackingSpec: backing, Profile: profile, Consolidate: new(true)},
			Name:            name, KeepAfterDeleteVm: new(true),
		},
	}))
}

// finishCopy does what the copy itself cannot. Each step can be repeated, and
// the new name comes last.
func (c *creation) finishCopy(ctx context.Context, d disk) (disk, error) {
	if !c.isCopy() {
		return d, c.taken(d)
	}
	bytes, err := sizeIn(c.request.Size, d.bytes)
	if err != nil {
		return d, err
	}
	if d, err = c.protect(ctx, d); err != nil {
		return d, err
	}
	if d, err = c.grow(ctx, d, bytes, d.extend); err != nil {
		return d, err
	}
	if c.cluster == "" {
		if d, err = c.withTags(ctx, d); err != nil {
			return d, err
		}
	}
	if d, err = c.writeTags(ctx, d); err != nil {
		return d, err
	}
	_, err = inSession(ctx, d.store.vc, writes, func(s *session) (*types.RenameVStorageObjectResponse, error) {
		return methods.RenameVStorageObject(ctx, s, &types.RenameVStorageObject{This: s.diskManager(), Id: d.vimID(), Datastore: d.store.ref, Name: c.name})
	})
	if err != nil {
		return d, fmt.Errorf("cannot name disk %s: %w", d.id, err)
	}
	d.name = c.name
	return c.index.put(d), nil
}
