package azure

import (
	"context"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"
	"golang.org/x/sync/singleflight"

	"github.com/berth-csi/berth/pkg/cloud"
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
	refetchAt time.Time
	sizes     map[string]vmSize
	diskSKUs  map[string]bool
	// passingFailure is why the last fetch failed, unless it was refused.
	passingFailure error
}

type catalogCache struct {
	fetching singleflight.Group
	latest   atomic.Pointer[catalog]
}

// sizeOf fails only for a passing cause.
func (b *backend) sizeOf(ctx context.Context, vm reading) (vmSize, error) {
	size := strings.ToLower(vm.size)
	found, err := b.catalogOf(ctx, region{vm.place.subscription, vm.location}, size)
	return found.sizes[size], err
}

// catalogOf leaves the fetch running if the caller gives up, since it can take long.
func (b *backend) catalogOf(ctx context.Context, where region, neededSize string) (catalog, error) {
	cache := b.catalogs.get(where)
	if latest := cache.latest.Load(); latest != nil && (latest.sizes[neededSize].slots > 0 || time.Now().Before(latest.refetchAt)) {
		return *latest, latest.trouble(neededSize)
	}
	fetched := cache.fetching.DoChan("", func() (any, error) {
		cache.latest.Store(b.nextCatalog(where, value(cache.latest.Load())))
		return nil, nil
	})
	select {
	case <-fetched:
		latest := cache.latest.Load()
		return *latest, latest.trouble(neededSize)
	case <-ctx.Done():
		return catalog{}, cloud.Errorf(cloud.Unavailable, "the VM sizes of %s have not come yet; %s", where.location, willRetry)
	}
}

func (c *catalog) trouble(neededSize string) error {
	if c.sizes[neededSize].slots > 0 {
		return nil
	}
	return c.passingFailure
}

// nextCatalog keeps what was known if the fetch fails.
func (b *backend) nextCatalog(where region, known catalog) *catalog {
	fetched, err := b.fetchCatalog(b.client.life, where)
	next := catalog{sizes: known.sizes, diskSKUs: known.diskSKUs, refetchAt: time.Now().Add(catalogRetry)}
	switch kind := cloud.KindOf(err); {
	case err == nil:
		next.sizes, next.diskSKUs = fetched.sizes, fetched.diskSKUs
	case kind == cloud.Unavailable || kind == cloud.Unauthenticated:
		next.passingFailure, next.refetchAt = err, time.Now().Add(armErrorIn(err).retryAfter)
	default:
		b.log.Warn("VM sizes are unknown, so each node is taken to have "+strconv.Itoa(assumedSlots)+" slots", "error", err)
	}
	return &next
}

func (b *backend) fetchCatalog(ctx context.Context, where region) (catalog, error) {
	found := catalog{sizes: map[string]vmSize{}, diskSKUs: map[string]bool{}}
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
