package azure

import (
	"cmp"
	"context"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

func (b *backend) ExpandVolume(ctx context.Context, volume cloud.VolumeID, size cloud.SizeRange) (int64, error) {
	disk, unlock, err := b.lockDisk(ctx, volume)
	if err != nil {
		return 0, err
	}
	defer unlock()
	before := disk.facts()
	after := before
	if after.sizeGiB, err = wholeGiB(size, before.sizeGiB, before.sku); err != nil {
		return 0, err
	}
	if after.sizeGiB == before.sizeGiB && disk.succeeded() {
		return disk.bytes(), nil
	}
	update := armcompute.DiskUpdate{Properties: &armcompute.DiskUpdateProperties{DiskSizeGB: new(int32(after.sizeGiB))}}
	if disk, err = b.updateDisk(ctx, "expand", disk, update, after); err != nil {
		return 0, err
	}
	if disk.bytes() < after.sizeGiB*gib {
		return 0, cloud.Errorf(cloud.Uncertain, "Azure reported success, but disk %s has only %d GiB; %s", disk.id.name, disk.bytes()/gib, willRetry)
	}
	return disk.bytes(), nil
}

func (b *backend) ModifyVolume(ctx context.Context, volume cloud.VolumeID, mutable cloud.Parameters) error {
	var wanted performance
	if err := attributesClassKeys.Parse(mutable, &wanted); err != nil {
		return err
	}
	disk, unlock, err := b.lockDisk(ctx, volume)
	if err != nil {
		return err
	}
	defer unlock()
	after := disk.facts()
	after.sku = cmp.Or(wanted.sku, after.sku)
	if err := wanted.check(after.sku); err != nil {
		return cloud.Errorf(cloud.Invalid, "disk %s: %w", disk.id.name, err)
	}
	// Azure allows only a few changes a day, so a retry must not count as one.
	if wanted.holdsOf(disk) && disk.succeeded() {
		return nil
	}
	update := armcompute.DiskUpdate{Properties: &armcompute.DiskUpdateProperties{DiskIOPSReadWrite: optional(wanted.iops), DiskMBpsReadWrite: optional(wanted.mbps)}}
	if after.sku != disk.sku() {
		update.SKU = &armcompute.DiskSKU{Name: new(armcompute.DiskStorageAccountTypes(after.sku))}
	}
	if disk, err = b.updateDisk(ctx, "modify", disk, update, after); err == nil && !wanted.holdsOf(disk) {
		return cloud.Errorf(cloud.Uncertain, "Azure reported success, but disk %s does not show the new attributes yet; %s", disk.id.name, willRetry)
	}
	return err
}

func (p performance) holdsOf(disk managedDisk) bool {
	now := performance{disk.sku(), value(disk.properties().DiskIOPSReadWrite), value(disk.properties().DiskMBpsReadWrite)}
	return now == performance{cmp.Or(p.sku, now.sku), cmp.Or(p.iops, now.iops), cmp.Or(p.mbps, now.mbps)}
}

// updateDisk returns the disk as it is after the update.
func (b *backend) updateDisk(ctx context.Context, verb string, disk managedDisk, update armcompute.DiskUpdate, after attachFacts) (managedDisk, error) {
	id := disk.id
	if disk.facts().cacheable() && !after.cacheable() {
		b.altered.Add(id.diskID(), struct{}{})
	}
	of := b.callOn(updateDiskCall, verb, id)
	_, err := b.client.write(ctx, of, func(ctx context.Context) error {
		_, err := of.in.disks.BeginUpdate(ctx, id.group, id.name, update, nil)
		return err
	})
	if said := armErrorIn(err); said.Code == "OperationNotAllowed" && cloud.KindOf(err) == cloud.Precondition && len(disk.holders()) > 0 {
		return managedDisk{}, cloud.Errorf(cloud.Precondition,
			"cannot %s: %w; a change of SKU, and growth of a shared disk or past 4 TiB, needs the disk detached, so stop its pods", of.doing, &said)
	}
	if err != nil {
		return managedDisk{}, err
	}
	return readSettled(ctx, id, b.readDisk)
}
