package azure

import (
	"cmp"
	"context"
	"strconv"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/params"
)

// Keys of Attachment.Settings.
const (
	cachingSetting     = "caching"
	acceleratorSetting = "writeAccelerator"
	encryptionSetting  = "encryptionSet"
)

// Keys that the official driver adds to a volume context.
const (
	requestedSizeKey  = "requestedsizegib"
	resizeRequiredKey = "resizeRequired"
)

// cachingLimitGiB is the size from which a disk can have no host cache.
const cachingLimitGiB = 4096

// attachFacts is what an attach needs to know of a disk.
type attachFacts struct {
	sku                diskSKU
	sizeGiB, maxShares int64
	accelerated        bool
	// encryptionSet comes only from the disk itself. An attach that names a set moves
	// the disk to it, so a context's would undo a later change of key.
	encryptionSet string
}

func (f attachFacts) cacheable() bool {
	return !f.sku.tunable() && f.maxShares <= 1 && f.sizeGiB < cachingLimitGiB
}

// PrepareAttach need not learn who holds an unshared disk, because Azure refuses
// a second holder and harms nothing in doing so.
func (b *backend) PrepareAttach(ctx context.Context, request cloud.AttachRequest) (cloud.Attachment, error) {
	id, err := parseDiskID(request.Volume)
	if err != nil {
		return cloud.Attachment{}, err
	}
	caching, err := params.OneOf(cmp.Or(lookUp(request.Context, "cachingMode"), "ReadOnly"), cachingModes...)
	if err != nil {
		return cloud.Attachment{}, cloud.Errorf(cloud.Invalid, "attribute cachingMode of volume %s: %w", id.name, err)
	}
	attachment := cloud.Attachment{Disk: id.diskID()}
	facts, complete := factsIn(request.Context)
	if request.Inspect || !complete || facts.maxShares > 1 || b.altered.Contains(attachment.Disk) {
		disk, err := b.readDisk(ctx, id)
		if err != nil {
			return cloud.Attachment{}, err
		}
		accelerated := facts.accelerated
		facts, attachment.Holders = disk.facts(), disk.holders()
		facts.accelerated = facts.accelerated || accelerated
	}
	if !facts.cacheable() {
		caching = armcompute.CachingTypesNone
	} else if facts.accelerated && caching == armcompute.CachingTypesReadWrite {
		caching = armcompute.CachingTypesReadOnly
	}
	attachment.Shareable, attachment.Settings = facts.maxShares > 1, map[string]string{cachingSetting: string(caching)}
	if facts.accelerated {
		attachment.Settings[acceleratorSetting] = "true"
	}
	if facts.encryptionSet != "" {
		attachment.Settings[encryptionSetting] = facts.encryptionSet
	}
	return attachment, nil
}

// factsIn reads a volume context. Berth and the official driver put the size there
// along with every class parameter, so with a size, what is absent has its default.
func factsIn(context cloud.VolumeContext) (facts attachFacts, complete bool) {
	sku, skuErr := params.OneOf(cmp.Or(lookUp(context, "skuName"), lookUp(context, "storageAccountType"), string(standardSSD)), diskSKUs...)
	size, sizeErr := strconv.ParseInt(lookUp(context, requestedSizeKey), 10, 64)
	sharesText, ambiguous := params.Lookup(context, "maxShares")
	shares, sharesErr := strconv.ParseInt(cmp.Or(sharesText, "1"), 10, 64)
	accelerated := strings.EqualFold(lookUp(context, "writeAcceleratorEnabled"), "true")
	return attachFacts{sku: sku, sizeGiB: size, maxShares: shares, accelerated: accelerated}, cmp.Or(skuErr, sizeErr, ambiguous, sharesErr) == nil
}

// lookUp takes the first of two spellings that disagree, since a PV cannot be corrected.
func lookUp(in map[string]string, key string) string {
	text, _ := params.Lookup(in, key)
	return text
}
