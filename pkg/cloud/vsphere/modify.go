package vsphere

import (
	"cmp"
	"context"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

func (b *backend) ExpandVolume(ctx context.Context, id cloud.VolumeID, size cloud.SizeRange) (int64, error) {
	var bytes int64
	err := b.withDisk(ctx, id, func(d disk) (err error) {
		if bytes, err = sizeIn(size, d.bytes); err != nil {
			return err
		}
		if size.Limit > 0 && d.bytes > size.Limit {
			return cloud.Errorf(cloud.OutOfRange, "it has %s already, and a disk cannot shrink; raise the limit", inUnits(d.bytes))
		}
		if d.bytes < bytes {
			d, err = b.expand(ctx, id, d, bytes)
		}
		bytes = d.bytes
		return err
	})
	if err != nil {
		return 0, err
	}
	return bytes, nil
}

func (b *backend) expand(ctx context.Context, id cloud.VolumeID, d disk, bytes int64) (disk, error) {
	d, err := b.adopt(ctx, id, d)
	if err != nil {
		return d, err
	}
	if err := b.checkNoSnapshots(ctx, d); err != nil {
		return d, err
	}
	holders, err := b.holders(ctx, d)
	if err != nil {
		return d, err
	}
	if len(holders) == 0 {
		return b.grow(ctx, d, bytes, d.extend)
	}
	return b.grow(ctx, d, bytes, func(ctx context.Context, bytes int64) error { return b.extendAttached(ctx, d, bytes) })
}

// grow goes by the size that it reads back, since an earlier try may have got there first.
func (b *backend) grow(ctx context.Context, d disk, bytes int64, extend func(context.Context, int64) error) (disk, error) {
	if d.bytes >= bytes {
		return d, nil
	}
	extendErr := extend(ctx, bytes)
	grown, err := b.readDisk(ctx, d.store, d.id)
	if err != nil || grown.bytes < bytes {
		return d, cmp.Or(extendErr, err, cloud.Errorf(cloud.Uncertain, "disk %s does not show its new size yet; %s", d.id, adviceRetry))
	}
	return grown, nil
}

// extend grows a disk that no VM has.
func (d disk) extend(ctx context.Context, bytes int64) error {
	_, err := d.task(ctx, func(ctx context.Context, s *session) (moRef, error) {
		return started(methods.ExtendDisk_Task(ctx, s, &types.ExtendDisk_Task{
			This: s.diskManager(), Id: d.vimID(), Datastore: d.store.ref, NewCapacityInMB: bytes / mebibyte,
		}))
	})
	return err
}

func (b *backend) ModifyVolume(ctx context.Context, id cloud.VolumeID, mutable cloud.Parameters) error {
	var wanted class
	if err := parse(mutableKeys, mutable, &wanted); err != nil {
		return err
	}
	return b.withDisk(ctx, id, func(d disk) error {
		if wanted.policy == "" {
			return nil
		}
		return b.setPolicy(ctx, id, d, wanted.policy)
	})
}

// setPolicy never moves a disk, so its datastore must satisfy the policy.
func (b *backend) setPolicy(ctx context.Context, id cloud.VolumeID, d disk, policy string) error {
	if _, err := b.compliant(ctx, policy, []*datastore{d.store}, fresh); err != nil {
		return err
	}
	profile, err := d.store.vc.profile(ctx, policy)
	if err != nil {
		return err
	}
	if d, err = b.adopt(ctx, id, d); err != nil {
		return err
	}
	holders, err := b.holders(ctx, d)
	if err != nil {
		return err
	}
	if len(holders) > 0 {
		return b.setPolicyAttached(ctx, d, profile)
	}
	_, err = d.task(ctx, func(ctx context.Context, s *session) (moRef, error) {
		return started(methods.UpdateVStorageObjectPolicy_Task(ctx, s, &types.UpdateVStorageObjectPolicy_Task{
			This: s.diskManager(), Id: d.vimID(), Datastore: d.store.ref, Profile: profile,
		}))
	})
	return err
}
