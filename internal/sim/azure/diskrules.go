package azure

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"
)

const (
	ultra     = "UltraSSD_LRS"
	premiumV2 = "PremiumV2_LRS"
	// cachingLimitGiB is the size from which a disk can have no host cache.
	cachingLimitGiB = 4096
)

var (
	diskSKUs        = []string{"Standard_LRS", "StandardSSD_LRS", "Premium_LRS", ultra, premiumV2, "StandardSSD_ZRS", "Premium_ZRS"}
	diskNamePattern = regexp.MustCompile(`^[A-Za-z0-9]([-\w.]{0,78}\w)?$`)
)

// tunable is true of the SKUs whose IOPS and throughput can be set.
func tunable(sku string) bool { return sku == ultra || sku == premiumV2 }

func invalid(target, format string, args ...any) *armError {
	return refusal(http.StatusBadRequest, "InvalidParameter", format, args...).about(target)
}

func notAllowed(format string, args ...any) *armError {
	return refusal(http.StatusConflict, "OperationNotAllowed", format, args...)
}

func (d *disk) applyDefaults() {
	p := &d.Properties
	d.Location = strings.ReplaceAll(lower(d.Location), " ", "")
	d.SKU.Name = cmp.Or(d.SKU.Name, "Standard_LRS")
	p.Encryption.Type = cmp.Or(p.Encryption.Type, "EncryptionAtRestWithPlatformKey")
	p.NetworkAccessPolicy = cmp.Or(p.NetworkAccessPolicy, "AllowAll")
	p.PublicNetworkAccess = cmp.Or(p.PublicNetworkAccess, "Enabled")
	switch d.SKU.Name {
	case premiumV2:
		p.IOPS, p.MBps = cmp.Or(p.IOPS, 3000), cmp.Or(p.MBps, 125)
	case ultra:
		p.IOPS, p.MBps = cmp.Or(p.IOPS, 500), cmp.Or(p.MBps, 100)
	}
	if tunable(d.SKU.Name) {
		p.CreationData.SectorSize = cmp.Or(p.CreationData.SectorSize, 4096)
	}
}

// check applies the rules that hold for any disk or snapshot.
func (d *disk) check() *armError {
	p := d.Properties
	switch {
	case !diskNamePattern.MatchString(d.name):
		return invalid("disk.name", "The entity name '%s' is invalid according to its validation rule.", d.name)
	case d.Location == "":
		return refusal(http.StatusBadRequest, "LocationRequired", "The location property is required for this definition.")
	case (p.NetworkAccessPolicy == "AllowPrivate") != (p.DiskAccessID != ""):
		return invalid("diskAccessId", "DiskAccessId must be set if, and only if, networkAccessPolicy is AllowPrivate.")
	case (p.Encryption.Type == "EncryptionAtRestWithPlatformKey") != (p.Encryption.SetID == ""):
		return invalid("encryption", "A disk encryption set must be set if, and only if, a customer key is used.")
	case len(d.Tags) > 50:
		return refusal(http.StatusBadRequest, "InvalidTagCount", "A resource can have at most 50 tags.")
	}
	for key, value := range d.Tags {
		if key == "" || len(key) > 512 || len([]rune(value)) > 256 || strings.ContainsAny(key, `<>%&\?/`) {
			return refusal(http.StatusBadRequest, "InvalidTag", "The tag '%s' has a reserved character or is too long.", key)
		}
	}
	if isSnapshot(d.id) {
		return nil
	}
	return cmp.Or(d.checkSKU(), d.checkPerformance())
}

func (d *disk) checkSKU() *armError {
	p, sku := d.Properties, d.SKU.Name
	least, most := int64(1), int64(32767)
	if tunable(sku) {
		most = 65536
	}
	if sku == ultra {
		least = 4
	}
	switch {
	case !slices.Contains(diskSKUs, sku):
		return invalid("sku.name", "The SKU '%s' is not supported.", sku)
	case p.SizeGiB < least || p.SizeGiB > most:
		return invalid("disk.diskSizeGb", "The size of a %s disk must be between %d and %d GiB.", sku, least, most)
	case len(d.Zones) > 0 && (strings.HasSuffix(sku, "_ZRS") || !slices.Contains([]string{"1", "2", "3"}, d.zone())):
		return refusal(http.StatusBadRequest, "InvalidAvailabilityZone", "The zone '%s' is not supported for a %s disk.", d.zone(), sku)
	case p.MaxShares > d.shareLimit():
		return invalid("maxShares", "The maximum for maxShares of this disk is %d.", d.shareLimit())
	case p.Bursting && (!strings.HasPrefix(sku, "Premium_") || p.SizeGiB <= 512):
		return invalid("burstingEnabled", "On-demand bursting needs a Premium SSD larger than 512 GiB.")
	case p.CreationData.PerformancePlus && (tunable(sku) || p.SizeGiB <= 512):
		return invalid("performancePlus", "Performance plus needs a Standard or Premium disk larger than 512 GiB.")
	case !tunable(sku) && p.CreationData.SectorSize == 4096:
		return invalid("logicalSectorSize", "A logical sector size of 4096 is supported only for UltraSSD_LRS and PremiumV2_LRS.")
	}
	return nil
}

func (d *disk) shareLimit() int {
	switch size := d.Properties.SizeGiB; {
	case tunable(d.SKU.Name):
		return 15
	case d.SKU.Name == "Standard_LRS":
		return 1
	case size <= 512:
		return 3
	case size <= 4096:
		return 5
	default:
		return 10
	}
}

func (d *disk) checkPerformance() *armError {
	p := d.Properties
	var leastIOPS, mostIOPS, leastMBps, mostMBps int64
	switch d.SKU.Name {
	case ultra:
		leastIOPS, mostIOPS, leastMBps, mostMBps = 100, min(1000*p.SizeGiB, 400000), 1, min(p.IOPS/4, 10000)
	case premiumV2:
		leastIOPS, mostIOPS, leastMBps, mostMBps = 3000, max(3000, min(500*p.SizeGiB, 80000)), 125, min(p.IOPS/4, 1200)
	}
	if p.IOPS < leastIOPS || p.IOPS > mostIOPS {
		return invalid("diskIOPSReadWrite", "IOPS of this %s disk must be between %d and %d.", d.SKU.Name, leastIOPS, mostIOPS)
	}
	if p.MBps < leastMBps || p.MBps > mostMBps {
		return invalid("diskMBpsReadWrite", "Throughput of this %s disk must be between %d and %d MB/s.", d.SKU.Name, leastMBps, mostMBps)
	}
	return nil
}

// checkLinks checks the other resources that a new disk or snapshot names.
func (c *Cloud) checkLinks(p diskProperties) *armError {
	for action, id := range map[string]string{"diskEncryptionSets/read": p.Encryption.SetID, "diskAccesses/read": p.DiskAccessID} {
		if id == "" {
			continue
		}
		if err := c.authorizeLinked(action, id); err != nil {
			return err
		}
		if !c.present[lower(id)] {
			return refusal(http.StatusBadRequest, "InvalidResourceReference", "Resource %s referenced by the disk was not found.", id)
		}
	}
	if source := p.CreationData.Source; source != "" {
		return c.authorizeLinked("disks/beginGetAccess/action", source)
	}
	return nil
}

// resolveSource fills in what a new disk or snapshot takes from its source, and
// returns the source's file.
func (c *Cloud) resolveSource(d *disk) (string, *armError) {
	data := &d.Properties.CreationData
	if data.Option == "Empty" && data.Source == "" && !isSnapshot(d.id) {
		return "", nil
	}
	source := c.store(data.Source)[lower(data.Source)]
	switch {
	case data.Option != "Copy" && data.Option != "CopyStart":
		return "", invalid("creationData.createOption", "The createOption '%s' is not valid here.", data.Option)
	case source == nil:
		return "", refusal(http.StatusNotFound, "NotFound", "The source resource '%s' was not found.", data.Source)
	case source.state == deleting || source.state == failed || (source.copying() && source.Properties.CreationData.InstantAccessMinutes == 0):
		return "", notAllowed("The source resource '%s' is not ready to be copied.", source.id)
	case (data.Option == "CopyStart") == strings.EqualFold(source.Location, d.Location):
		return "", invalid("creationData", "A source in another region needs CopyStart, and one in the same region needs Copy.")
	case data.Option == "CopyStart" && (!d.Properties.Incremental || !source.Properties.Incremental):
		return "", invalid("creationData", "Only an incremental snapshot can be copied to another region.")
	}
	data.SourceUniqueID = source.uniqueID
	data.SectorSize = cmp.Or(data.SectorSize, source.Properties.CreationData.SectorSize, 512)
	d.Properties.SizeGiB = cmp.Or(d.Properties.SizeGiB, source.Properties.SizeGiB)
	if d.Properties.SizeGiB < source.Properties.SizeGiB {
		return "", invalid("disk.diskSizeGb", "The size must be at least that of the source, %d GiB.", source.Properties.SizeGiB)
	}
	if isSnapshot(d.id) {
		return source.file, c.checkSnapshotOf(source, d)
	}
	if !isSnapshot(source.id) && source.zone() != "" && d.zone() != source.zone() {
		return "", invalid("zones", "A copy of a disk must be in the zone of its source, '%s'.", source.zone())
	}
	return source.file, nil
}

func (c *Cloud) checkSnapshotOf(source, d *disk) *armError {
	data := d.Properties.CreationData
	switch {
	case tunable(source.SKU.Name) && !d.Properties.Incremental:
		return invalid("incremental", "Only incremental snapshots are supported for %s disks.", source.SKU.Name)
	case data.InstantAccessMinutes != 0 && (!tunable(source.SKU.Name) || data.InstantAccessMinutes < 60 || data.InstantAccessMinutes > 300):
		return invalid("instantAccessDurationMinutes", "Instant access takes 60 to 300 minutes, and an Ultra or PremiumV2 disk.")
	case !d.Properties.Incremental:
		return nil
	case !strings.EqualFold(strings.Split(source.id, "/")[2], strings.Split(d.id, "/")[2]):
		return invalid("incremental", "An incremental snapshot must be in the subscription of its source.")
	}
	var all, lately int
	for _, other := range c.snapshots {
		if other.Properties.Incremental && other.Properties.CreationData.SourceUniqueID == source.uniqueID {
			if all++; time.Since(other.created) < c.scaled(5*time.Minute) {
				lately++
			}
		}
	}
	if all >= 500 || lately >= 7 {
		return notAllowed("Disk '%s' can have 500 incremental snapshots, and get 7 in five minutes.", source.id)
	}
	if tunable(source.SKU.Name) || data.Option == "CopyStart" {
		d.copied = time.Now().Add(c.options.DiskTime + c.switches.CopyTime)
	}
	return nil
}

func (c *Cloud) checkUpdate(d, next *disk) *armError {
	was, will := d.Properties, next.Properties
	switch {
	case next.Location != d.Location || next.zone() != d.zone() || will.CreationData.Option != was.CreationData.Option ||
		!strings.EqualFold(will.CreationData.Source, was.CreationData.Source):
		return refusal(http.StatusConflict, "PropertyChangeNotAllowed", "Changing the location, zone or creationData of '%s' is not allowed.", d.name)
	case will.SizeGiB < was.SizeGiB:
		return refusal(http.StatusBadRequest, "BadRequest", "Disk size can only be increased, and is %d GiB.", was.SizeGiB)
	case next.SKU != d.SKU && (tunable(d.SKU.Name) || next.SKU.Name == ultra):
		return notAllowed("Changing the SKU from %s to %s is not supported.", d.SKU.Name, next.SKU.Name)
	case d.retunedBy(next) && len(c.recentPerformanceChanges(d)) >= 4:
		return notAllowed("The performance of disk %s can be changed four times in 24 hours.", d.name)
	case len(d.holders) > 0 && max(will.MaxShares, 1) != max(was.MaxShares, 1):
		return notAllowed("maxShares of disk %s can be changed only while it is detached.", d.name)
	case !slices.ContainsFunc(d.holders, (*machine).running):
		return nil
	case next.SKU != d.SKU:
		return notAllowed("Cannot change the account type of disk %s while it is attached to running VM %s.", d.name, d.holders[0].managerID())
	case will.SizeGiB > was.SizeGiB && (was.MaxShares > 1 || !tunable(d.SKU.Name) && was.SizeGiB <= 4096 && will.SizeGiB > 4096):
		return notAllowed("Cannot resize disk %s while it is attached to running VM %s.", d.name, d.holders[0].managerID())
	}
	return nil
}

func (d *disk) retunedBy(next *disk) bool {
	return next.Properties.IOPS != d.Properties.IOPS || next.Properties.MBps != d.Properties.MBps
}

func (c *Cloud) recentPerformanceChanges(d *disk) []time.Time {
	return slices.DeleteFunc(slices.Clone(d.performanceChanges), func(at time.Time) bool { return time.Since(at) > c.scaled(24*time.Hour) })
}

func (d *disk) cacheable() bool {
	return !tunable(d.SKU.Name) && d.Properties.MaxShares <= 1 && d.Properties.SizeGiB < cachingLimitGiB
}
