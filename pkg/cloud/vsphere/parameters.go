package vsphere

import (
	"errors"
	"fmt"
	"maps"
	"strings"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/internal/params"
)

const (
	// migrated ends the in-tree keys in a class that Kubernetes has translated.
	migrated = "-migrationparam"
	// sidecarPrefix starts the keys that are for the sidecars, or from them.
	sidecarPrefix = "csi.storage.k8s.io/"
)

type diskFormat string

const (
	thin             diskFormat = "thin"
	zeroedThick      diskFormat = "zeroedthick"
	eagerZeroedThick diskFormat = "eagerzeroedthick"
)

var provisioningTypes = map[diskFormat]types.BaseConfigInfoDiskFileBackingInfoProvisioningType{
	thin:             types.BaseConfigInfoDiskFileBackingInfoProvisioningTypeThin,
	zeroedThick:      types.BaseConfigInfoDiskFileBackingInfoProvisioningTypeLazyZeroedThick,
	eagerZeroedThick: types.BaseConfigInfoDiskFileBackingInfoProvisioningTypeEagerZeroedThick,
}

// class is a parsed StorageClass.
type class struct {
	datastoreURL, datastore string
	policy                  string
	// format is empty if the class leaves it open.
	format      diskFormat
	inTree      bool
	mkfsOptions string
	claim       claim
}

// claim is what the provisioner tells of the volume's use, for vCenter's UI.
type claim struct {
	volume, namespace, name string
}

func text(field func(*class) *string) func(*class, string) error {
	return func(c *class, value string) error {
		*field(c) = value
		return nil
	}
}

var policyKey = params.Key[class]{Name: "storagepolicyname", Set: text(func(c *class) *string { return &c.policy })}

// vsanKey is a key of the in-tree plugin that made a one-off vSAN policy.
func vsanKey(name string) params.Key[class] {
	return params.Key[class]{Name: name + migrated, Aliases: []string{name}, Set: func(*class, string) error {
		return errors.New("vSAN rules in a class are not served; put the rule into a storage policy, and name that in storagepolicyname")
	}}
}

var classKeys = params.Table[class]{
	{Name: "datastoreurl", Set: text(func(c *class) *string { return &c.datastoreURL })},
	{Name: "datastore", Aliases: []string{"datastore" + migrated}, Set: text(func(c *class) *string { return &c.datastore })},
	policyKey,
	{Name: "diskformat", Aliases: []string{"diskformat" + migrated}, Set: func(c *class, value string) (err error) {
		if value != "" {
			c.format, err = params.OneOf(value, thin, zeroedThick, eagerZeroedThick)
		}
		return err
	}},
	{Name: contextMkfsOptions, Set: func(c *class, value string) error {
		// The file system is not known here, so the options need suit only one kind.
		c.mkfsOptions = value
		_, extErr := mkfs.ParseOptions(mkfs.Ext4, value)
		if _, xfsErr := mkfs.ParseOptions(mkfs.XFS, value); extErr != nil && xfsErr != nil {
			return fmt.Errorf("for ext4, %w. For XFS, %w", extErr, xfsErr)
		}
		return nil
	}},
	{Name: "csimigration", Set: func(c *class, value string) (err error) {
		c.inTree, err = params.Bool(value)
		return err
	}},
	{Name: "fstype"},
	{Name: sidecarPrefix + "pv/name", Set: text(func(c *class) *string { return &c.claim.volume })},
	{Name: sidecarPrefix + "pvc/namespace", Set: text(func(c *class) *string { return &c.claim.namespace })},
	{Name: sidecarPrefix + "pvc/name", Set: text(func(c *class) *string { return &c.claim.name })},
	vsanKey("hostfailurestotolerate"),
	vsanKey("forceprovisioning"),
	vsanKey("cachereservation"),
	vsanKey("diskstripes"),
	vsanKey("objectspacereservation"),
	vsanKey("iopslimit"),
}

// mutableKeys are those of a VolumeAttributesClass.
var mutableKeys = params.Table[class]{policyKey}

// parse leaves to the sidecars the keys of theirs that the table lacks.
func parse(table params.Table[class], given cloud.Parameters, into *class) error {
	own := maps.Clone(given)
	maps.DeleteFunc(own, func(key, _ string) bool {
		_, inTable := table.Find(key)
		return !inTable && strings.HasPrefix(key, sidecarPrefix)
	})
	return table.Parse(own, into)
}

func parseClass(given cloud.Parameters) (class, error) {
	var c class
	if err := parse(classKeys, given, &c); err != nil {
		return class{}, err
	}
	if c.datastore != "" && c.datastoreURL != "" {
		return class{}, cloud.Errorf(cloud.Invalid, "parameters datastore and datastoreurl both choose the datastore; remove one")
	}
	return c, nil
}

// CheckParameters says whether a StorageClass's parameters are well formed. It makes no call.
func CheckParameters(given cloud.Parameters) error {
	_, err := parseClass(given)
	return err
}

func checkSnapshotParameters(given cloud.Parameters) error {
	for key := range given {
		if !strings.HasPrefix(key, sidecarPrefix) {
			return cloud.Errorf(cloud.Invalid, "unknown parameter %.64q; a VolumeSnapshotClass takes none on vSphere", key)
		}
	}
	return nil
}

const (
	defaultBytes = 10 << 30
	// largestBytes is vSphere's limit for a virtual disk.
	largestBytes = 62 << 40
)

// sizeIn returns the size in whole MiB that a range asks for, or as near to
// fallback as it allows if it has no lower bound.
func sizeIn(size cloud.SizeRange, fallback int64) (int64, error) {
	if size.Required < 0 || size.Limit < 0 {
		return 0, cloud.Errorf(cloud.Invalid, "a size cannot be negative")
	}
	if size.Required > largestBytes {
		return 0, cloud.Errorf(cloud.OutOfRange, "%s is more than vSphere's limit of 62 TiB for a disk; ask for less", inUnits(size.Required))
	}
	bytes := (size.Required + mebibyte - 1) / mebibyte * mebibyte
	if size.Required == 0 {
		bytes = fallback
		if size.Limit > 0 {
			bytes = max(min(bytes, size.Limit/mebibyte*mebibyte), mebibyte)
		}
	}
	if size.Limit > 0 && bytes > size.Limit {
		return 0, cloud.Errorf(cloud.OutOfRange, "disks come in whole MiB, and no such size is from %d to %d bytes; raise the limit", size.Required, size.Limit)
	}
	return bytes, nil
}

func inUnits(bytes int64) string {
	if bytes < 1<<30 {
		return fmt.Sprintf("%d MiB", bytes/mebibyte)
	}
	return fmt.Sprintf("%.1f GiB", float64(bytes)/(1<<30))
}
