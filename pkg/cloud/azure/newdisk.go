package azure

import (
	"cmp"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

func (b *backend) diskBody(o order) armcompute.Disk {
	class := o.class
	iops, mbps := class.iops, class.mbps
	if class.sku == ultraSSD && iops == 0 && mbps == 0 {
		iops = min(max(o.sizeGiB, 500), 160_000)
		mbps = min(max((iops+255)/256, 100), 4000)
	} else if class.sku == ultraSSD {
		iops, mbps = cmp.Or(iops, 500), cmp.Or(mbps, 100)
	}
	properties := &armcompute.DiskProperties{
		CreationData: &armcompute.CreationData{
			CreateOption: new(armcompute.DiskCreateOptionEmpty), LogicalSectorSize: optional(int32(class.sectorSize)), PerformancePlus: optional(class.performancePlus),
		},
		DiskSizeGB: new(int32(o.sizeGiB)), DiskIOPSReadWrite: optional(iops), DiskMBpsReadWrite: optional(mbps),
		BurstingEnabled: optional(class.bursting),
	}
	if !b.config.stack {
		properties.MaxShares, properties.DiskAccessID = new(int32(max(1, class.maxShares))), optional(class.diskAccess)
		properties.NetworkAccessPolicy = new(cmp.Or(class.access(), armcompute.NetworkAccessPolicyDenyAll))
		properties.PublicNetworkAccess = new(cmp.Or(class.publicAccess, armcompute.PublicNetworkAccessDisabled))
	}
	if o.source.name != "" {
		properties.CreationData.CreateOption, properties.CreationData.SourceResourceID = new(armcompute.DiskCreateOptionCopy), new(o.source.String())
	}
	if class.encryptionSet != "" {
		properties.Encryption = &armcompute.Encryption{
			DiskEncryptionSetID: &class.encryptionSet, Type: new(cmp.Or(class.encryptionType, armcompute.EncryptionTypeEncryptionAtRestWithCustomerKey)),
		}
	}
	body := armcompute.Disk{
		Location: &o.site.location, SKU: &armcompute.DiskSKU{Name: new(armcompute.DiskStorageAccountTypes(class.sku))}, Tags: o.tags.forSDK(), Properties: properties,
	}
	if o.site.zone != "" && !class.sku.zoneRedundant() {
		body.Zones = []*string{&o.site.zone}
	}
	body.ExtendedLocation = b.extendedLocation()
	return body
}

func (b *backend) extendedLocation() *armcompute.ExtendedLocation {
	if b.config.edgeZone == "" {
		return nil
	}
	return &armcompute.ExtendedLocation{Name: &b.config.edgeZone, Type: new(armcompute.ExtendedLocationTypes(b.config.edgeZoneType))}
}

// volumeContext holds every parameter, as the official driver's does, so that either
// can serve the volume. That driver minds spaces, empty numbers and the letter case of values.
func (o order) volumeContext(disk managedDisk) cloud.VolumeContext {
	context := cloud.VolumeContext{}
	for _, given := range []cloud.Parameters{o.Parameters, o.Mutable} {
		for _, written := range slices.Sorted(maps.Keys(given)) {
			if text := strings.TrimSpace(given[written]); text != "" {
				replaceKey(context, strings.TrimSpace(written), text)
			}
		}
	}
	maps.DeleteFunc(context, func(written, _ string) bool {
		key, _ := performanceKeys.Find(written)
		return key.Name == "skuName"
	})
	facts := disk.facts()
	context["skuName"], context[requestedSizeKey] = string(facts.sku), strconv.FormatInt(facts.sizeGiB, 10)
	for written, text := range context {
		if strings.EqualFold(written, "cachingMode") {
			mode, _ := oneOf(cachingModes...)(text)
			context[written] = string(mode)
		}
	}
	if !facts.cacheable() {
		replaceKey(context, "cachingmode", string(armcompute.CachingTypesNone))
	}
	if o.source.name != "" {
		// The source may be gone by a retry, and growing a full-sized file system does nothing.
		context[resizeRequiredKey] = "true"
	}
	return context
}
