package vsphere

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"
	vslmmethods "github.com/vmware/govmomi/vslm/methods"
	vslmtypes "github.com/vmware/govmomi/vslm/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	// bulkSize is how many disks one call asks about.
	bulkSize = 500
	// catalogLag is how long a disk's own word is taken over the catalog's.
	catalogLag = 10 * time.Minute
)

// diskIndex is the last sight of each disk. It says where to look and what a
// disk is called, and is never the proof of anything.
type diskIndex struct {
	mu    sync.Mutex
	disks map[cloud.DiskID]disk
}

func (x *diskIndex) get(id cloud.DiskID) (disk, bool) {
	x.mu.Lock()
	defer x.mu.Unlock()
	d, ok := x.disks[id]
	return d, ok
}

// put returns the entry that results.
func (x *diskIndex) put(d disk) disk {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.disks == nil {
		x.disks = map[cloud.DiskID]disk{}
	}
	last := x.disks[d.id]
	if fromCatalog := d.read.IsZero(); fromCatalog && time.Since(last.read) < catalogLag && last.store.is(d.store) {
		last.bytes, last.hasSnapshots = max(last.bytes, d.bytes), d.hasSnapshots
		d, last = last, d
	}
	if d.tags == nil {
		d.tags = last.tags
	}
	x.disks[d.id] = d
	return d
}

func (x *diskIndex) drop(id cloud.DiskID) {
	x.mu.Lock()
	defer x.mu.Unlock()
	delete(x.disks, id)
}

func (x *diskIndex) where(match func(disk) bool) []disk {
	x.mu.Lock()
	defer x.mu.Unlock()
	var found []disk
	for _, d := range x.disks {
		if match(d) {
			found = append(found, d)
		}
	}
	return found
}

// keepOnly forgets the disks that a datastore no longer listed at a time.
func (x *diskIndex) keepOnly(store *datastore, listed map[cloud.DiskID]bool, at time.Time) {
	x.mu.Lock()
	defer x.mu.Unlock()
	maps.DeleteFunc(x.disks, func(id cloud.DiskID, d disk) bool { return !listed[id] && d.store.is(store) && d.read.Before(at) })
}

// list returns the disks now on a datastore, each as it was last seen. That is
// one call, and one more in bulk for the disks that are new to this process.
func (b *backend) list(ctx context.Context, store *datastore) ([]disk, error) {
	return store.vc.listings.get(ctx, store.ref, fresh, func() ([]disk, error) {
		began := time.Now()
		response, err := ask(ctx, store.vc, func(s *session) (*types.ListVStorageObjectResponse, error) {
			return methods.ListVStorageObject(ctx, s, &types.ListVStorageObject{This: s.diskManager(), Datastore: store.ref})
		})
		if err != nil {
			store.vc.refreshAfter(ctx, err)
			return nil, fmt.Errorf("cannot list the disks on datastore %s: %w", store.name, err)
		}
		listed := make(map[cloud.DiskID]bool, len(response.Returnval))
		disks := make([]disk, 0, len(response.Returnval))
		var unseen []cloud.DiskID
		for _, vimID := range response.Returnval {
			id, _ := parseFCD(vimID.Id)
			listed[id] = true
			if last, ok := b.index.get(id); ok && last.store.is(store) {
				disks = append(disks, last)
			} else {
				unseen = append(unseen, id)
			}
		}
		b.index.keepOnly(store, listed, began)
		described, err := b.describe(ctx, store, unseen)
		return append(disks, described...), err
	})
}

// describe reads disks in bulk, and one by one those of which the catalog has not heard.
func (b *backend) describe(ctx context.Context, store *datastore, ids []cloud.DiskID) ([]disk, error) {
	cataloged := b.fromCatalog(ctx, store, ids)
	rest, err := gather(filter(ids, func(id cloud.DiskID) bool { return cataloged[id].id == "" }), func(id cloud.DiskID) ([]disk, error) {
		d, err := b.readDisk(ctx, store, id)
		// A disk whose files are damaged must not hold up its whole datastore.
		if isAbsent(err) || isFault[types.BaseFileFault](err) {
			return nil, nil
		}
		return []disk{d}, err
	})
	if err != nil {
		return nil, err
	}
	return slices.AppendSeq(rest, maps.Values(cataloged)), nil
}

// fromCatalog returns those of the disks that the catalog places on the datastore.
func (b *backend) fromCatalog(ctx context.Context, store *datastore, ids []cloud.DiskID) map[cloud.DiskID]disk {
	results, err := gather(slices.Collect(slices.Chunk(ids, bulkSize)), func(chunk []cloud.DiskID) ([]vslmtypes.VslmVsoVStorageObjectResult, error) {
		return store.vc.askCatalog(ctx, chunk)
	})
	if err != nil {
		b.log.Debug("The disk catalog did not answer", "error", err)
	}
	disks := map[cloud.DiskID]disk{}
	for _, result := range results {
		if result.Error != nil || result.CreateTime == nil || !sameURL(result.DatastoreUrl, store.url) {
			continue
		}
		d := disk{
			store: store, name: result.Name, file: result.DiskPath, bytes: result.CapacityInMB * mebibyte,
			created: *result.CreateTime, tags: tagsFrom(result.Metadata), hasSnapshots: len(result.SnapshotInfo) > 0,
		}
		d.id, _ = parseFCD(result.Id.Id)
		d.base, _ = parsePath(result.DiskPath)
		disks[d.id] = b.index.put(d)
	}
	return disks
}

func (vc *vCenter) askCatalog(ctx context.Context, ids []cloud.DiskID) ([]vslmtypes.VslmVsoVStorageObjectResult, error) {
	return ask(ctx, vc, func(s *session) ([]vslmtypes.VslmVsoVStorageObjectResult, error) {
		catalog, err := s.catalog(ctx)
		if err != nil {
			return nil, err
		}
		response, err := vslmmethods.VslmRetrieveVStorageObjects(ctx, catalog, &vslmtypes.VslmRetrieveVStorageObjects{
			This: catalog.manager, Ids: convert(ids, func(id cloud.DiskID) types.ID { return types.ID{Id: string(id)} }),
		})
		if err != nil {
			return nil, err
		}
		return response.Returnval, nil
	})
}

// listAll returns every disk that the account can manage, with its metadata.
// On a datastore that is down, those are the ones seen before or named in known.
func (b *backend) listAll(ctx context.Context, known []cloud.DiskID) ([]disk, error) {
	stores, err := b.datastores(ctx, fresh)
	if err != nil {
		return nil, err
	}
	return gather(distinct(filter(stores, func(store *datastore) bool { return store.permitted })), func(store *datastore) ([]disk, error) {
		if !store.accessible {
			b.fromCatalog(ctx, store, known)
			return convert(b.index.where(func(d disk) bool { return d.store.is(store) }), func(d disk) disk {
				d.store = store
				return d
			}), nil
		}
		disks, err := b.list(ctx, store)
		if err != nil {
			return nil, err
		}
		latest := b.fromCatalog(ctx, store, convert(disks, func(d disk) cloud.DiskID { return d.id }))
		return gather(disks, func(d disk) ([]disk, error) {
			if newer, ok := latest[d.id]; ok {
				d = newer
			}
			d.store = store
			d, err := b.withTags(ctx, d)
			if isAbsent(err) {
				err = nil
			}
			return []disk{d}, err
		})
	})
}
