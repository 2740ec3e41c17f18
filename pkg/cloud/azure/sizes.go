package azure

import (
	"context"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/keylock"
)

const (
	// assumedSlots is the official driver's limit for a size that it does not know.
	assumedSlots = 16
	// catalogRetry is how soon the SKUs are fetched again for a size that they
	// lacked, or after the call was refused.
	catalogRetry = 10 * time.Minute
)

// region is a location as one subscription sees it.
type region struct {
	subscription, location string
}

// vmSize is the zero value for a size that Azure did not describe.
type vmSize struct {
	slots     int
	noPremium bool
}

// catalog is the little that Berth keeps of a region's megabytes of SKUs. Its
// keys are in lower case.
type catalog struct {
	fetched  time.Time
	sizes    map[string]vmSize
	diskSKUs map[string]bool
	// refusal is why the catalog is empty.
	refusal error
}

type catalogCache struct {
	fetching keylock.Set[struct{}]
	latest   atomic.Pointer[catalog]
}

// sizeOf fails only for a passing cause.
func (b *backend) sizeOf(ctx context.Context, vm reading) (vmSize, error) {
	size := strings.ToLower(vm.size)
	found, err := b.catalogOf(ctx, region{vm.place.subscription, vm.location}, size)
	return found.sizes[size], err
}

func (b *backend) catalogOf(ctx context.Context, where region, neededSize string) (catalog, error) {
	cache := b.catalogs.get(where)
	serves := func(c *catalog) bool {
		return c != nil && (c.sizes[neededSize].slots > 0 || time.Since(c.fetched) < catalogRetry)
	}
	if latest := cache.latest.Load(); serves(latest) {
		return *latest, nil
	}
	unlock, err := cache.fetching.Lock(ctx, struct{}{})
	if err != nil {
		return catalog{}, cloud.Errorf(cloud.Unavailable, "the VM sizes of %s have not come yet; %s", where.location, willRetry)
	}
	defer unlock()
	if latest := cache.latest.Load(); serves(latest) {
		return *latest, nil
	}
	fetched, err := b.fetchCatalog(ctx, where)
	switch cloud.KindOf(err) {
	case cloud.Unavailable, cloud.Unauthenticated:
		return catalog{}, err
	case cloud.Denied, cloud.NotFound, cloud.Precondition:
		b.log.Warn("VM sizes are unknown, so each node is taken to have "+strconv.Itoa(assumedSlots)+" slots", "error", err)
		fetched = value(cache.latest.Load())
		fetched.fetched, fetched.refusal = time.Now(), err
	}
	cache.latest.Store(&fetched)
	return fetched, nil
}

func (b *backend) fetchCatalog(ctx context.Context, where region) (catalog, error) {
	found := catalog{fetched: time.Now(), sizes: map[string]vmSize{}, diskSKUs: map[string]bool{}}
	if !regionPattern.MatchString(where.location) {
		return found, nil
	}
	in := b.client.in(where.subscription)
	pager := in.skus.NewListPager(&armcompute.ResourceSKUsClientListOptions{Filter: new("location eq '" + where.location + "'")})
	err := eachPage(ctx, b.client, call{listSKUsCall, in, nil, "list the VM sizes of " + where.location}, pager,
		func(page armcompute.ResourceSKUsClientListResponse) {
			for _, sku := range page.Value {
				found.add(value(sku))
			}
		})
	return found, err
}

func (c catalog) add(sku armcompute.ResourceSKU) {
	name := strings.ToLower(value(sku.Name))
	switch resourceType(value(sku.ResourceType)) {
	case diskType:
		c.diskSKUs[name] = true
	case vmType:
		var size vmSize
		for _, capability := range sku.Capabilities {
			switch text := value(value(capability).Value); value(value(capability).Name) {
			case "MaxDataDiskCount":
				slots, _ := strconv.Atoi(text)
				size.slots = min(slots, maxLUN+1)
			case "PremiumIO":
				size.noPremium = strings.EqualFold(text, "false")
			}
		}
		c.sizes[name] = size
	}
}
