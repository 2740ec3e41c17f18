package azure

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/internal/params"
)

// diskSKU is a kind of managed disk.
type diskSKU string

const (
	standardHDD diskSKU = "Standard_LRS"
	standardSSD diskSKU = "StandardSSD_LRS"
	premiumSSD  diskSKU = "Premium_LRS"
	premiumV2   diskSKU = "PremiumV2_LRS"
	ultraSSD    diskSKU = "UltraSSD_LRS"
)

var (
	diskSKUs     = []diskSKU{standardHDD, standardSSD, "StandardSSD_ZRS", premiumSSD, "Premium_ZRS", premiumV2, ultraSSD}
	cachingModes = armcompute.PossibleCachingTypesValues()
)

// tunable is true of the SKUs whose IOPS, throughput and sector size can be set.
func (s diskSKU) tunable() bool       { return s == premiumV2 || s == ultraSSD }
func (s diskSKU) zoneRedundant() bool { return strings.HasSuffix(string(s), "_ZRS") }

// performance is a VolumeAttributesClass. Zero means not given.
type performance struct {
	sku        diskSKU
	iops, mbps int64
}

// placing is what a StorageClass and a VolumeSnapshotClass have in common.
type placing struct {
	resourceGroup
	location           string
	tags, tagDelimiter string
	networkPolicy      armcompute.NetworkAccessPolicy
	publicAccess       armcompute.PublicNetworkAccess
	diskAccess         string
	// objectName and objectNamespace are those of the claim or VolumeSnapshot, and
	// contentName that of the PersistentVolume or VolumeSnapshotContent.
	objectName, objectNamespace, contentName string
}

// storageClass is a StorageClass's parameters.
type storageClass struct {
	placing
	performance
	diskName                               string
	sectorSize, maxShares                  int64
	encryptionSet                          string
	encryptionType                         armcompute.EncryptionType
	accelerated, bursting, performancePlus bool
	fsType                                 mkfs.Type
	mkfsOptions                            string
}

// snapshotClass is a VolumeSnapshotClass's parameters.
type snapshotClass struct {
	placing
	incremental    bool
	authMode       armcompute.DataAccessAuthMode
	instantMinutes int64
}

// key makes a table's entry. An empty value counts as not given, as in the official driver.
func key[Class, Value any](name string, field func(*Class) *Value, parse func(string) (Value, error), aliases ...string) params.Key[Class] {
	return params.Key[Class]{Name: name, Aliases: aliases, Set: func(into *Class, text string) (err error) {
		if text != "" {
			*field(into), err = parse(text)
		}
		return err
	}}
}

// checked makes an entry for a key that is only passed on in the volume context.
func checked[Value any](name string, parse func(string) (Value, error)) params.Key[storageClass] {
	return key(name, func(*storageClass) *Value { return new(Value) }, parse)
}

// within applies the keys of a part of a class to the whole.
func within[Class, Part any](table params.Table[Part], part func(*Class) *Part) (keys params.Table[Class]) {
	for _, inner := range table {
		outer := params.Key[Class]{Name: inner.Name, Aliases: inner.Aliases}
		if inner.Set != nil {
			outer.Set = func(into *Class, text string) error { return inner.Set(part(into), text) }
		}
		keys = append(keys, outer)
	}
	return keys
}

func anyText(text string) (string, error) { return text, nil }

func oneOf[Value ~string](valid ...Value) func(string) (Value, error) {
	return func(text string) (Value, error) { return params.OneOf(text, valid...) }
}

func between(least, most int64) func(string) (int64, error) {
	return func(text string) (int64, error) { return params.Int(text, least, most) }
}

func matching(valid func(string) bool, what string) func(string) (string, error) {
	return func(text string) (string, error) {
		if !valid(text) {
			return "", fmt.Errorf("%.100q is not %s", text, what)
		}
		return text, nil
	}
}

func idOf(kind resourceType) func(string) (string, error) {
	return matching(func(text string) bool {
		_, ok := parseResourceID(text, kind)
		return ok
	}, "an ID of the form "+resourceID{resourceGroup{"SUBSCRIPTION", "GROUP"}, kind, "NAME"}.String())
}

const (
	encryptionSetType resourceType = "diskEncryptionSets"
	diskAccessType    resourceType = "diskAccesses"
	// deviceSettingKey stands in the table for every key that starts as it does.
	deviceSettingKey = "device-setting/*"
)

var errUnmanaged = errors.New("it asks for unmanaged disks, which Berth does not serve; use a class without it, for managed disks")

var performanceKeys = params.Table[performance]{
	key("skuName", func(p *performance) *diskSKU { return &p.sku }, oneOf(diskSKUs...), "storageAccountType"),
	key("DiskIOPSReadWrite", func(p *performance) *int64 { return &p.iops }, between(100, 400_000)),
	key("DiskMBpsReadWrite", func(p *performance) *int64 { return &p.mbps }, between(1, 10_000)),
}

// placingKeys takes the sidecar's three keys, which differ between the kinds of class.
func placingKeys(name, namespace, content string) params.Table[placing] {
	return params.Table[placing]{
		key("resourceGroup", func(p *placing) *string { return &p.group }, matching(groupPattern.MatchString, "the name of a resource group")),
		key("subscriptionID", func(p *placing) *string { return &p.subscription }, matching(subscriptionPattern.MatchString, "a subscription's ID")),
		key("location", func(p *placing) *string { return &p.location }, func(text string) (string, error) {
			return matching(regionPattern.MatchString, "a region, such as westeurope")(regionName(text))
		}),
		key("tags", func(p *placing) *string { return &p.tags }, anyText),
		key("tagValueDelimiter", func(p *placing) *string { return &p.tagDelimiter }, anyText),
		key("networkAccessPolicy", func(p *placing) *armcompute.NetworkAccessPolicy { return &p.networkPolicy }, oneOf(armcompute.PossibleNetworkAccessPolicyValues()...)),
		key("publicNetworkAccess", func(p *placing) *armcompute.PublicNetworkAccess { return &p.publicAccess }, oneOf(armcompute.PossiblePublicNetworkAccessValues()...)),
		key("diskAccessID", func(p *placing) *string { return &p.diskAccess }, idOf(diskAccessType)),
		{Name: "userAgent"},
		key("csi.storage.k8s.io/"+name, func(p *placing) *string { return &p.objectName }, anyText),
		key("csi.storage.k8s.io/"+namespace, func(p *placing) *string { return &p.objectNamespace }, anyText),
		key("csi.storage.k8s.io/"+content, func(p *placing) *string { return &p.contentName }, anyText),
	}
}

var storageClassKeys = append(append(
	within(performanceKeys, func(c *storageClass) *performance { return &c.performance }),
	within(placingKeys("pvc/name", "pvc/namespace", "pv/name"), func(c *storageClass) *placing { return &c.placing })...),

	key("diskName", func(c *storageClass) *string { return &c.diskName }, anyText),
	key("maxShares", func(c *storageClass) *int64 { return &c.maxShares }, between(1, 15)),
	key("LogicalSectorSize", func(c *storageClass) *int64 { return &c.sectorSize }, func(text string) (int64, error) {
		size, err := params.OneOf(text, "512", "4096")
		return map[string]int64{"512": 512, "4096": 4096}[size], err
	}),
	key("diskEncryptionSetID", func(c *storageClass) *string { return &c.encryptionSet }, idOf(encryptionSetType)),
	key("diskEncryptionType", func(c *storageClass) *armcompute.EncryptionType { return &c.encryptionType },
		oneOf(armcompute.EncryptionTypeEncryptionAtRestWithCustomerKey, armcompute.EncryptionTypeEncryptionAtRestWithPlatformAndCustomerKeys)),
	key("writeAcceleratorEnabled", func(c *storageClass) *bool { return &c.accelerated }, params.Bool),
	key("enableBursting", func(c *storageClass) *bool { return &c.bursting }, params.Bool),
	key("enablePerformancePlus", func(c *storageClass) *bool { return &c.performancePlus }, params.Bool),
	key("fsType", func(c *storageClass) *mkfs.Type { return &c.fsType }, func(text string) (mkfs.Type, error) {
		if strings.EqualFold(text, "ntfs") {
			return "", errors.New("ntfs is for Windows nodes, which Berth does not serve; use ext4 or xfs")
		}
		return params.OneOf(text, mkfs.Ext4, mkfs.Ext3, mkfs.Ext2, mkfs.XFS)
	}),
	key("mkfsOptions", func(c *storageClass) *string { return &c.mkfsOptions }, anyText),

	checked("cachingMode", oneOf(cachingModes...)),
	checked("kind", func(text string) (string, error) {
		if strings.EqualFold(text, "shared") || strings.EqualFold(text, "dedicated") {
			return "", errUnmanaged
		}
		return params.OneOf(text, "Managed")
	}),
	checked("storageAccount", func(string) (string, error) { return "", errUnmanaged }),
	checked("perfProfile", oneOf("none", "basic", "advanced")),
	params.Key[storageClass]{Name: deviceSettingKey},
	params.Key[storageClass]{Name: "attachDiskInitialDelay"},
	params.Key[storageClass]{Name: "enableAsyncAttach"},
	params.Key[storageClass]{Name: "zoned"},
)

var snapshotClassKeys = append(
	within(placingKeys("volumesnapshot/name", "volumesnapshot/namespace", "volumesnapshotcontent/name"), func(c *snapshotClass) *placing { return &c.placing }),
	key("incremental", func(c *snapshotClass) *bool { return &c.incremental }, params.Bool),
	key("dataAccessAuthMode", func(c *snapshotClass) *armcompute.DataAccessAuthMode { return &c.authMode }, oneOf(armcompute.PossibleDataAccessAuthModeValues()...)),
	key("instantAccessDurationMinutes", func(c *snapshotClass) *int64 { return &c.instantMinutes }, between(60, 300)),
)

// attributesClassKeys also takes the names of the claim, which the resizer can be told to add.
var attributesClassKeys = append(params.Table[performance]{
	{Name: "csi.storage.k8s.io/pvc/name"}, {Name: "csi.storage.k8s.io/pvc/namespace"}, {Name: "csi.storage.k8s.io/pv/name"},
}, performanceKeys...)

// CheckParameters checks a StorageClass's parameters without calling Azure.
func CheckParameters(parameters cloud.Parameters) error {
	_, err := parseStorageClass(parameters, nil)
	return err
}

func parseStorageClass(given, mutable cloud.Parameters) (class storageClass, err error) {
	given = maps.Clone(given)
	maps.DeleteFunc(given, func(written, _ string) bool {
		return strings.HasPrefix(strings.ToLower(strings.TrimSpace(written)), strings.TrimSuffix(deviceSettingKey, "*"))
	})
	if err := cmp.Or(storageClassKeys.Parse(given, &class), attributesClassKeys.Parse(mutable, &class.performance)); err != nil {
		return storageClass{}, err
	}
	if err := cmp.Or(class.performance.check(cmp.Or(class.sku, standardSSD)), class.placing.check(), class.check()); err != nil {
		return storageClass{}, cloud.Errorf(cloud.Invalid, "%w", err)
	}
	return class, nil
}

func parseSnapshotClass(given cloud.Parameters, stack bool) (snapshotClass, error) {
	class := snapshotClass{incremental: true}
	if err := snapshotClassKeys.Parse(given, &class); err != nil {
		return snapshotClass{}, err
	}
	if err := class.check(); err != nil {
		return snapshotClass{}, cloud.Errorf(cloud.Invalid, "%w", err)
	}
	class.incremental = class.incremental && !stack
	return class, nil
}

func (p performance) check(sku diskSKU) error {
	if (p.iops != 0 || p.mbps != 0) && !sku.tunable() {
		return fmt.Errorf("DiskIOPSReadWrite and DiskMBpsReadWrite cannot be set on a %s disk; remove them, or use skuName %s or %s", sku, premiumV2, ultraSSD)
	}
	return nil
}

func (p placing) check() error {
	private := p.networkPolicy == armcompute.NetworkAccessPolicyAllowPrivate
	switch {
	case private && p.diskAccess == "":
		return errors.New("networkAccessPolicy AllowPrivate needs diskAccessID; add it")
	case !private && p.networkPolicy != "" && p.diskAccess != "":
		return errors.New("diskAccessID needs networkAccessPolicy AllowPrivate; set that, or remove it")
	}
	_, err := p.userTags(strings.NewReplacer())
	return err
}

// access returns the network policy, which a diskAccessID implies.
func (p placing) access() armcompute.NetworkAccessPolicy {
	if p.diskAccess != "" {
		return armcompute.NetworkAccessPolicyAllowPrivate
	}
	return p.networkPolicy
}

func (c storageClass) check() error {
	switch sku := cmp.Or(c.sku, standardSSD); {
	case c.sectorSize != 0 && !sku.tunable():
		return fmt.Errorf("LogicalSectorSize cannot be set on a %s disk; remove it, or use skuName %s or %s", sku, premiumV2, ultraSSD)
	case c.encryptionType != "" && c.encryptionSet == "":
		return errors.New("diskEncryptionType needs diskEncryptionSetID; add it")
	case c.maxShares > 1 && sku == standardHDD:
		return fmt.Errorf("a %s disk cannot be shared; remove maxShares, or use an SSD", sku)
	}
	_, err := mkfs.ParseOptions(c.fsType, c.mkfsOptions)
	// Without fsType here, the type may come with the volume's capability.
	if _, xfsErr := mkfs.ParseOptions(mkfs.XFS, c.mkfsOptions); c.fsType == "" && xfsErr == nil {
		return nil
	}
	return err
}
