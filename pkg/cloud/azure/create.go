package azure

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
)

// performancePlusGiB is the smallest disk that can have performance plus.
const performancePlusGiB = 513

// order is a request for a disk, checked and with its defaults filled in.
type order struct {
	cloud.CreateRequest
	class   storageClass
	id      resourceID
	site    site
	sizeGiB int64
	tags    tagSet
	// source is the zero value for an empty disk.
	source resourceID
}

func (b *backend) CreateVolume(ctx context.Context, request cloud.CreateRequest) (cloud.Volume, error) {
	o, err := b.newOrder(request)
	if err != nil {
		return cloud.Volume{}, err
	}
	unlock, err := b.lock(ctx, o.id)
	if err != nil {
		return cloud.Volume{}, err
	}
	defer unlock()
	disk, err := b.provide(ctx, o)
	if err = b.concludeCreate(o.id, err); err != nil {
		return cloud.Volume{}, err
	}
	volume := disk.volume()
	volume.Context = o.volumeContext(disk)
	return volume, nil
}

// concludeCreate makes an error Uncertain while the resource may exist, since a
// sidecar that gets a final code never deletes it.
func (b *backend) concludeCreate(id resourceID, err error) error {
	switch {
	case err == nil || cloud.KindOf(err) == cloud.AlreadyExists:
		b.unsure.Remove(id.canonical())
	case b.unsure.Contains(id.canonical()):
		return cloud.Errorf(cloud.Uncertain, "%w", err)
	}
	return err
}

// sendCreate sends a PUT, and keeps the resource unsure unless Azure refuses it outright.
func (b *backend) sendCreate(ctx context.Context, of call, id resourceID, send func(context.Context) error) (output []byte, err error) {
	accepted, err := b.client.do(ctx, of, send)
	if err == nil || cloud.KindOf(err) == cloud.Uncertain {
		b.unsure.Add(id.canonical(), struct{}{})
	}
	if err != nil {
		return nil, err
	}
	return b.client.follow(ctx, of, accepted)
}

// provide looks before it writes, because a PUT would update a disk of the same name.
func (b *backend) provide(ctx context.Context, o order) (managedDisk, error) {
	disk, err := readSettled(ctx, o.id, b.readDisk)
	switch {
	case isNotFound(err):
		b.unsure.Remove(o.id.canonical())
		if armErrorIn(err).Code == "ResourceGroupNotFound" {
			return managedDisk{}, missingGroupError(o.id)
		}
		if err := b.fitToSource(ctx, &o); err != nil {
			return managedDisk{}, err
		}
	case err != nil:
		return managedDisk{}, err
	case !b.madeFor(o.Name, o.id, tagsOf(disk.Tags)):
		return managedDisk{}, takenError(o.id, tagsOf(disk.Tags))
	case o.differenceFrom(disk) != "":
		return managedDisk{}, cloud.Errorf(cloud.AlreadyExists, "disk %s exists with another %s; delete it, or use another name", o.id, o.differenceFrom(disk))
	case disk.succeeded():
		return disk, nil
	default:
		// Its create failed. The same PUT again repeats that, and can destroy no data.
		b.unsure.Add(o.id.canonical(), struct{}{})
		o.site, o.sizeGiB = site{regionName(value(disk.Location)), firstZone(disk.Zones)}, disk.facts().sizeGiB
	}
	return b.putDisk(ctx, o)
}

func missingGroupError(id resourceID) error {
	return cloud.Errorf(cloud.Invalid, "resource group %s does not exist in subscription %s; create it, or correct resourceGroup in the class", id.group, id.subscription)
}

func (b *backend) putDisk(ctx context.Context, o order) (managedDisk, error) {
	of := b.callOn(createDiskCall, "create", o.id)
	output, err := b.sendCreate(ctx, of, o.id, func(ctx context.Context) error {
		_, err := of.in.disks.BeginCreateOrUpdate(ctx, o.id.group, o.id.name, b.diskBody(o), nil)
		return err
	})
	if err != nil {
		return managedDisk{}, err
	}
	disk := managedDisk{id: o.id}
	if json.Unmarshal(output, &disk.Disk) == nil && disk.succeeded() && disk.bytes() > 0 {
		return disk, nil
	}
	if disk, err = readSettled(ctx, o.id, b.readDisk); err == nil && !disk.succeeded() {
		err = cloud.Errorf(cloud.Uncertain, "disk %s is %s after its create; %s", o.id.name, disk.provisioning(), willRetry)
	}
	return disk, err
}

func (b *backend) newOrder(request cloud.CreateRequest) (o order, err error) {
	o.CreateRequest = request
	if o.class, err = parseStorageClass(request.Parameters, request.Mutable); err != nil {
		return order{}, err
	}
	class := &o.class
	if b.config.stack {
		class.sku = cmp.Or(class.sku, standardHDD)
	}
	class.sku = cmp.Or(class.sku, standardSSD)
	switch {
	case b.config.stack && class.sku != standardHDD && class.sku != premiumSSD:
		return order{}, cloud.Errorf(cloud.Invalid, "Azure Stack Hub has no %s disks; set skuName to %s or %s", class.sku, standardHDD, premiumSSD)
	case b.config.stack && class.maxShares > 1:
		return order{}, cloud.Errorf(cloud.Invalid, "Azure Stack Hub has no shared disks; remove maxShares from the class")
	case request.Shared && class.maxShares < 2:
		return order{}, cloud.Errorf(cloud.Invalid, "a volume for several nodes needs a shared disk; set maxShares to 2 or more in the class")
	}
	templates := strings.NewReplacer("${pvc.metadata.name}", class.objectName, "${pvc.metadata.namespace}", class.objectNamespace, "${pv.metadata.name}", class.contentName)
	name := request.Name
	if class.diskName != "" {
		if name = templates.Replace(class.diskName); name != class.diskName && class.contentName == "" {
			return order{}, cloud.Errorf(cloud.Invalid, "parameter diskName needs the claim's name, which was not sent; run csi-provisioner with --extra-create-metadata")
		}
	}
	o.id = resourceID{class.or(b.config.home), diskType, resourceName(name, maxResourceName)}
	if o.tags, err = b.newTags(class.placing, templates, request.Name); err != nil {
		return order{}, err
	}
	o.tags.set(createdForTag+"pvc-name", class.objectName)
	o.tags.set(createdForTag+"pvc-namespace", class.objectNamespace)
	o.tags.set(createdForTag+"pv-name", class.contentName)
	if class.accelerated {
		o.tags.set(acceleratorTag, "true")
	}
	if o.site, err = chooseSite(request.Placements, class.location, b.config.location); err != nil {
		return order{}, err
	}
	if o.sizeGiB, err = wholeGiB(request.Size, class.leastGiB(), class.sku); err != nil {
		return order{}, err
	}
	if request.FromSnapshot != "" {
		o.source, err = parseSnapshotID(b.fullSnapshotID(request.FromSnapshot))
	} else if request.FromVolume != "" {
		o.source, err = parseDiskID(request.FromVolume)
	}
	return o, err
}

// or fills in what a class leaves open.
func (g resourceGroup) or(fallback resourceGroup) resourceGroup {
	return resourceGroup{cmp.Or(g.subscription, fallback.subscription), cmp.Or(g.group, fallback.group)}
}

// fullSnapshotID expands a bare name, as the official driver does for a source.
func (b *backend) fullSnapshotID(id cloud.SnapshotID) cloud.SnapshotID {
	if namePattern.MatchString(string(id)) {
		return cloud.SnapshotID(resourceID{b.config.home, snapshotType, string(id)}.String())
	}
	return id
}

func (c storageClass) leastGiB() int64 {
	switch {
	case c.performancePlus:
		return performancePlusGiB
	case c.sku == ultraSSD:
		return 4
	default:
		return 1
	}
}

// wholeGiB returns the smallest size in the range that Azure can make.
func wholeGiB(size cloud.SizeRange, least int64, sku diskSKU) (int64, error) {
	most := int64(32767)
	if sku.tunable() {
		most = 65536
	}
	if size.Required > most*gib {
		return 0, cloud.Errorf(cloud.OutOfRange, "a %s disk has at most %d GiB, and %d bytes were asked for; ask for less", sku, most, size.Required)
	}
	whole := max(least, (size.Required+gib-1)/gib)
	if size.Limit > 0 && whole*gib > size.Limit {
		return 0, cloud.Errorf(cloud.OutOfRange, "the disk needs %d GiB, which is above the limit of %d bytes; raise the limit", whole, size.Limit)
	}
	return whole, nil
}

func (o order) differenceFrom(disk managedDisk) string {
	source := value(value(disk.properties().CreationData).SourceResourceID)
	switch {
	case disk.bytes() < o.sizeGiB*gib || o.Size.Limit > 0 && disk.bytes() > o.Size.Limit:
		return fmt.Sprintf("size, %d GiB", disk.bytes()/gib)
	case (source != "" || o.source.name != "") && !strings.EqualFold(source, o.source.String()):
		return "source"
	case disk.sku() != o.class.sku:
		return "SKU, " + string(disk.sku())
	case max(1, disk.facts().maxShares) != max(1, o.class.maxShares):
		return "maxShares"
	}
	return ""
}

// fitToSource makes a copy at least as large as its source, and puts a clone in its source's zone.
func (b *backend) fitToSource(ctx context.Context, o *order) (err error) {
	var bytes int64
	var location string
	switch o.source.kind {
	case snapshotType:
		source, err := b.readSnapshot(ctx, o.source)
		if err != nil {
			return err
		}
		if !source.ready() {
			return cloud.Errorf(cloud.Unavailable, "snapshot %s is not ready to be restored; %s", o.source.name, willRetry)
		}
		bytes, location = source.bytes(), regionName(value(source.Location))
	case diskType:
		source, err := b.readDisk(ctx, o.source)
		if err != nil {
			return err
		}
		bytes, location = source.bytes(), regionName(value(source.Location))
		o.site.zone = cmp.Or(firstZone(source.Zones), o.site.zone)
	default:
		return nil
	}
	if location != o.site.location {
		return cloud.Errorf(cloud.Invalid, "source %s is in %s, and the disk would be in %s; take a snapshot with location %[3]s in its class, and restore that",
			o.source.name, location, o.site.location)
	}
	o.sizeGiB, err = wholeGiB(cloud.SizeRange{Required: bytes, Limit: o.Size.Limit}, o.sizeGiB, o.class.sku)
	return err
}
