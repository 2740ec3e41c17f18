package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/params"
)

// site is one of a request's places, with the datastores that may take the disk.
type site struct {
	topology cloud.Topology
	stores   []*datastore
}

func storesOf(sites []site) []*datastore {
	var all []*datastore
	for _, each := range sites {
		all = append(all, each.stores...)
	}
	return distinct(all)
}

// sites returns the places that have a datastore for the class, best first. With
// warm caches it makes no call; only a refusal is checked against a fresh reading.
func (b *backend) sites(ctx context.Context, c class, placements []cloud.Placement) ([]site, error) {
	sites, err := b.sitesAsOf(ctx, c, placements, recent)
	if kind := cloud.KindOf(err); kind == cloud.Invalid || kind == cloud.Exhausted || kind == cloud.Precondition {
		return b.sitesAsOf(ctx, c, placements, fresh)
	}
	return sites, err
}

func (b *backend) sitesAsOf(ctx context.Context, c class, placements []cloud.Placement, maxAge time.Duration) ([]site, error) {
	// One vCenter that is down stops only the volumes that need it.
	all, downErr := b.datastores(ctx, maxAge)
	stores, named, err := b.allowedBy(ctx, c, all, maxAge)
	if err != nil {
		return nil, cmp.Or(downErr, err)
	}
	if len(placements) == 0 {
		placements = []cloud.Placement{{}}
	}
	var sites []site
	var refusal error
	for _, placement := range placements {
		hosts, err := b.hostsOf(ctx, placement, maxAge)
		if err != nil {
			downErr = cmp.Or(downErr, err)
			continue
		}
		if reached := hosts.sharedAmong(stores, named && len(placement.Topology) == 0); len(reached) > 0 {
			sites = append(sites, site{placement.Topology, reached})
		} else if refusal == nil {
			refusal = cloud.Errorf(cloud.Exhausted, "none of the datastores that the class allows (%s) is mounted on all of %s; mount one there, or change the class",
				storeNames(stores), hosts.describe(placement))
		}
	}
	if len(sites) == 0 {
		return nil, cmp.Or(downErr, refusal)
	}
	return sites, nil
}

// allowedBy returns the usable datastores that suit a class, and whether it names them.
func (b *backend) allowedBy(ctx context.Context, c class, all []*datastore, maxAge time.Duration) (stores []*datastore, named bool, err error) {
	if c.inTree && c.datastore == "" && c.datastoreURL == "" && c.policy == "" && len(b.config.Topology) == 0 {
		server := b.vCenters[0].server
		if c.datastoreURL = server.MigrationDatastoreURL; c.datastoreURL == "" {
			c.datastore = server.DefaultDatastore
		}
	}
	stores, named = all, c.datastore != "" || c.datastoreURL != ""
	if named {
		if stores, err = namedBy(c, all); err != nil {
			return nil, false, err
		}
	}
	usable := filter(stores, func(store *datastore) bool { return store.unusable() == "" })
	if len(usable) == 0 {
		return nil, false, cloud.Errorf(cloud.Precondition, "no datastore can take a new disk (%s); put that right, or name another in the class",
			cmp.Or(some(convert(stores, func(store *datastore) string { return store.name + " " + store.unusable() })), "the account sees none"))
	}
	if c.policy != "" {
		usable, err = b.compliant(ctx, c.policy, usable, maxAge)
	}
	return usable, named, err
}

// unusable says why a datastore takes no new disk, if that is so.
func (d *datastore) unusable() string {
	switch {
	case !d.accessible:
		return "is not accessible"
	case !d.permitted:
		return "needs the privilege " + privilegeFiles
	case d.suspended:
		return "has " + suspendedAttribute + " set"
	}
	return ""
}

func sameURL(a, b string) bool {
	bare := func(url string) string { return strings.TrimRight(strings.TrimPrefix(url, "ds://"), "/") }
	return bare(a) == bare(b)
}

// namedBy returns the datastore that a class names, or the members of the datastore cluster.
func namedBy(c class, all []*datastore) ([]*datastore, error) {
	written, spelling := c.datastore, func(store *datastore) string { return store.name }
	matches := func(store *datastore) bool {
		return store.isAt(store.path, written) || store.isAt(store.cluster, written)
	}
	if c.datastoreURL != "" {
		written, spelling = c.datastoreURL, func(store *datastore) string { return store.url }
		matches = func(store *datastore) bool { return sameURL(store.url, written) }
	} else if strings.Contains(written, "/") {
		spelling = func(store *datastore) string { return store.path }
	}
	if stores := filter(all, matches); len(stores) > 0 {
		return stores, nil
	}
	valid := convert(all, spelling)
	return nil, cloud.Errorf(cloud.Invalid, "the account sees no datastore or datastore cluster %.200q; did you mean %q? Valid: %s",
		written, params.Nearest(written, valid), some(valid))
}

// isAt also takes the full inventory path, which has "datastore" after the datacenter.
func (d *datastore) isAt(path, written string) bool {
	full := d.datacenterPath + "/datastore" + strings.TrimPrefix(path, d.datacenterPath)
	return path != "" && (pathMatches(path, written) || pathMatches(full, written))
}

// freeSpace reads how many bytes each datastore has free. One that takes no disk just now is left out.
func (b *backend) freeSpace(ctx context.Context, stores []*datastore) (map[*datastore]int64, error) {
	free := map[*datastore]int64{}
	for _, vc := range b.vCenters {
		own := map[moRef]*datastore{}
		for _, store := range filter(stores, func(store *datastore) bool { return store.vc == vc }) {
			own[store.ref] = store
		}
		if len(own) == 0 {
			continue
		}
		contents, err := ask(ctx, vc, func(s *session) ([]types.ObjectContent, error) {
			return retrieve(ctx, s, objects(slices.Collect(maps.Keys(own))...), properties(typeDatastore, "summary"))
		})
		if err != nil {
			vc.refreshAfter(ctx, err)
			return nil, fmt.Errorf("cannot read the free space of %s: %w", storeNames(stores), err)
		}
		for _, read := range decodeReadable[mo.Datastore](contents) {
			mode := types.DatastoreSummaryMaintenanceModeState(read.Summary.MaintenanceMode)
			if read.Summary.Accessible && (mode == "" || mode == types.DatastoreSummaryMaintenanceModeStateNormal) {
				free[own[read.Self]] = read.Summary.FreeSpace
			}
		}
	}
	return free, nil
}

// choose returns the datastore with most room in the best place that has room.
func (c *creation) choose(ctx context.Context, sites []site, from *source) (*datastore, error) {
	var full []*datastore
	for _, each := range sites {
		stores := filter(each.stores, from.allows)
		free, err := c.freeSpace(ctx, stores)
		if err != nil {
			return nil, err
		}
		roomy := filter(stores, func(store *datastore) bool { return free[store] >= c.bytes })
		if len(roomy) == 0 {
			full = append(full, stores...)
			continue
		}
		if roomy, err = c.preferredAmong(ctx, roomy, each.topology); err != nil {
			return nil, err
		}
		return slices.MaxFunc(roomy, func(a, b *datastore) int { return cmp.Compare(free[a], free[b]) }), nil
	}
	if len(full) == 0 {
		return nil, cloud.Errorf(cloud.Exhausted, "its source is on datastore %s of vCenter %s, and a restore stays on its datastore, a clone in its vCenter; "+
			"use a class and a zone that allow that", from.disk.store.name, from.disk.store.vc.name)
	}
	return nil, cloud.Errorf(cloud.Exhausted, "none of the datastores %s is in service with %s free; make room, or name another in the class",
		storeNames(distinct(full)), inUnits(c.bytes))
}

func (b *backend) Capacity(ctx context.Context, parameters cloud.Parameters, place cloud.Placement) (cloud.Capacity, error) {
	parsed, err := parseClass(parameters)
	if err != nil {
		return cloud.Capacity{}, err
	}
	sites, err := b.sitesAsOf(ctx, parsed, []cloud.Placement{place}, recent)
	if cloud.KindOf(err) == cloud.Exhausted {
		return cloud.Capacity{}, nil
	} else if err != nil {
		return cloud.Capacity{}, err
	}
	free, err := b.freeSpace(ctx, storesOf(sites))
	var capacity cloud.Capacity
	for _, bytes := range free {
		capacity.Available += bytes
		capacity.LargestVolume = max(capacity.LargestVolume, min(bytes, largestBytes)/mebibyte*mebibyte)
	}
	return capacity, err
}
