package azure

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

const gib = 1 << 30

// managedDisk is a disk as Azure showed it.
type managedDisk struct {
	id resourceID
	armcompute.Disk
}

func (d managedDisk) properties() armcompute.DiskProperties { return value(d.Properties) }
func (d managedDisk) provisioning() string                  { return value(d.properties().ProvisioningState) }
func (d managedDisk) succeeded() bool                       { return strings.EqualFold(d.provisioning(), "Succeeded") }
func (d managedDisk) sku() diskSKU                          { return diskSKU(value(value(d.SKU).Name)) }

func (d managedDisk) bytes() int64 {
	return cmp.Or(value(d.properties().DiskSizeBytes), int64(value(d.properties().DiskSizeGB))*gib)
}

func (d managedDisk) facts() attachFacts {
	p := d.properties()
	return attachFacts{
		sku: d.sku(), sizeGiB: int64(value(p.DiskSizeGB)), maxShares: int64(value(p.MaxShares)),
		accelerated:   strings.EqualFold(tagsOf(d.Tags).get(acceleratorTag), "true"),
		encryptionSet: value(value(p.Encryption).DiskEncryptionSetID),
	}
}

// holders keeps a manager that is no VM, so that the disk does not pass for free.
func (d managedDisk) holders() (holders []cloud.VMID) {
	for _, manager := range append([]*string{d.ManagedBy}, d.ManagedByExtended...) {
		holder := cloud.VMID(strings.ToLower(value(manager)))
		if place, ok := parseVMPlace(holder); ok {
			holder = place.vmID()
		}
		if holder != "" && !slices.Contains(holders, holder) {
			holders = append(holders, holder)
		}
	}
	return holders
}

func (d managedDisk) volume() cloud.Volume {
	return cloud.Volume{
		ID: cloud.VolumeID(d.id.String()), Disk: d.id.diskID(), Name: d.id.name, Bytes: d.bytes(), Created: value(d.properties().TimeCreated),
		Cluster: cloud.ClusterID(tagsOf(d.Tags).get(clusterTag)),
		Reach:   reachOf(d.sku(), regionName(value(d.Location)), firstZone(d.Zones)),
		Holders: d.holders(), Shareable: value(d.properties().MaxShares) > 1, Trouble: d.trouble(),
	}
}

func (d managedDisk) trouble() string {
	switch state := value(d.properties().DiskState); {
	case strings.EqualFold(d.provisioning(), "Failed"):
		return "the last operation on the disk failed; see its activity log in Azure"
	case strings.EqualFold(d.provisioning(), "Deleting"):
		return "the disk is being deleted"
	case slices.Contains([]armcompute.DiskState{"ActiveSAS", "ActiveSASFrozen", "ReadyToUpload", "ActiveUpload"}, state):
		return fmt.Sprintf("the disk is open for export or upload (%s); end that with az disk revoke-access", state)
	}
	return ""
}

func (b *backend) readDisk(ctx context.Context, id resourceID) (managedDisk, error) {
	disk, of := managedDisk{id: id}, b.callOn(getDiskCall, "read", id)
	_, err := b.client.do(ctx, of, func(ctx context.Context) error {
		got, err := of.in.disks.Get(ctx, id.group, id.name, nil)
		disk.Disk = got.Disk
		return err
	})
	if err == nil && disk.Properties == nil {
		// It would pass for a disk that has no holder.
		err = cloud.Errorf(cloud.Unavailable, "cannot %s: Azure's reply describes no disk; %s", of.doing, willRetry)
	}
	return disk, err
}

// lockDisk returns a disk once neither this process nor Azure is at work on it.
func (b *backend) lockDisk(ctx context.Context, volume cloud.VolumeID) (disk managedDisk, unlock func(), err error) {
	id, err := parseDiskID(volume)
	if err != nil {
		return managedDisk{}, nil, err
	}
	if unlock, err = b.lock(ctx, id); err != nil {
		return managedDisk{}, nil, err
	}
	if disk, err = readSettled(ctx, id, b.readDisk); err != nil {
		unlock()
		return managedDisk{}, nil, err
	}
	return disk, unlock, nil
}

func (b *backend) ResolveDisk(_ context.Context, volume cloud.VolumeID) (cloud.DiskID, error) {
	id, err := parseDiskID(volume)
	if err != nil {
		return "", err
	}
	return id.diskID(), nil
}

func (b *backend) GetVolume(ctx context.Context, volume cloud.VolumeID) (cloud.Volume, error) {
	id, err := parseDiskID(volume)
	if err != nil {
		return cloud.Volume{}, err
	}
	disk, err := b.readDisk(ctx, id)
	if err != nil {
		return cloud.Volume{}, err
	}
	return disk.volume(), nil
}

func (b *backend) DeleteVolume(ctx context.Context, volume cloud.VolumeID) error {
	if _, err := parseDiskID(volume); err != nil {
		return err
	}
	disk, unlock, err := b.lockDisk(ctx, volume)
	if err != nil {
		return ignoreNotFound(err)
	}
	defer unlock()
	if holders := disk.holders(); len(holders) > 0 {
		return cloud.Errorf(cloud.Precondition, "disk %s is attached to VM %s; it can be deleted once it is detached", disk.id.name, holders[0])
	}
	of := b.callOn(deleteDiskCall, "delete", disk.id)
	_, err = b.client.write(ctx, of, func(ctx context.Context) error {
		_, err := of.in.disks.BeginDelete(ctx, disk.id.group, disk.id.name, nil)
		return err
	})
	return ignoreNotFound(err)
}

func ignoreNotFound(err error) error {
	if isNotFound(err) {
		return nil
	}
	return err
}

func (b *backend) ListVolumes(ctx context.Context, known []cloud.VolumeID) ([]cloud.Volume, error) {
	wanted, groups := map[cloud.DiskID]bool{}, map[resourceGroup]bool{}
	for _, volume := range known {
		if id, err := parseDiskID(volume); err == nil {
			wanted[id.diskID()], groups[id.lower()] = true, true
		}
	}
	found := map[cloud.DiskID]cloud.Volume{}
	keep := func(disks []*armcompute.Disk) {
		for _, disk := range disks {
			if id, err := parseDiskID(value(value(disk).ID)); err == nil && (wanted[id.diskID()] || b.owns(tagsOf(disk.Tags))) {
				found[id.diskID()] = managedDisk{b.respell(id), *disk}.volume()
			}
		}
	}
	err := b.listEverywhere(slices.Collect(maps.Keys(groups)), func(scope resourceGroup) error {
		of := call{listDisksCall, b.client.in(scope.subscription), nil, "list the disks of " + scope.label()}
		if scope.group == "" {
			return eachPage(ctx, b.client, of, of.in.disks.NewListPager(nil), func(page armcompute.DisksClientListResponse) { keep(page.Value) })
		}
		return eachPage(ctx, b.client, of, of.in.disks.NewListByResourceGroupPager(scope.group, nil),
			func(page armcompute.DisksClientListByResourceGroupResponse) { keep(page.Value) })
	})
	if err != nil {
		return nil, err
	}
	return slices.SortedFunc(maps.Values(found), func(a, b cloud.Volume) int { return cmp.Compare(a.Disk, b.Disk) }), nil
}

// respell undoes the upper case that lists give a resource group, where it can.
func (b *backend) respell(id resourceID) resourceID {
	if id.lower() == b.config.home.lower() {
		id.resourceGroup = b.config.home
	}
	return id
}

func (g resourceGroup) label() string {
	if g.group == "" {
		return "subscription " + g.subscription
	}
	return "resource group " + g.group
}

// listEverywhere lists the subscriptions of the config's group and the others, as
// a scope with no group. Where the role does not reach that far, it lists the
// groups. One that cannot be listed hides only its own disks, unless it is the config's.
func (b *backend) listEverywhere(others []resourceGroup, list func(scope resourceGroup) error) error {
	home := b.config.home.lower()
	bySubscription := map[string][]resourceGroup{}
	for _, group := range append(others, home) {
		if !slices.Contains(bySubscription[group.subscription], group) {
			bySubscription[group.subscription] = append(bySubscription[group.subscription], group)
		}
	}
	for subscription, groups := range bySubscription {
		if err := list(resourceGroup{subscription: subscription}); err == nil {
			continue
		} else if cloud.KindOf(err) != cloud.Denied {
			return err
		}
		for _, group := range groups {
			if err := ignoreNotFound(list(group)); cloud.KindOf(err) == cloud.Denied && group != home {
				b.log.Warn("Leaving a resource group out of a list", "error", err)
			} else if err != nil {
				return err
			}
		}
	}
	return nil
}
