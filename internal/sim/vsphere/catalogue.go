package vsphere

import (
	"time"

	"github.com/vmware/govmomi/vim25/types"
	vslm "github.com/vmware/govmomi/vslm/types"

	"github.com/berth-csi/berth/internal/sim"
)

const defaultCatalogueLag = 2 * time.Second

// catalogue is vCenter's cache of the FCDs on all datastores. It learns of a change late.
type catalogue struct {
	catalogueLag  time.Duration
	catalogueDown bool
	listings      map[string]listing
	// unsynced are the changes that it has yet to learn of, oldest first.
	unsynced []catalogueChange
}

// record is nil for a disk that does not exist.
type record = *vslm.VslmVsoVStorageObjectResult

type listing struct{ current, previous record }

type catalogueChange struct {
	at    time.Time
	id    string
	state record
}

func newCatalogue(lag time.Duration) catalogue {
	return catalogue{catalogueLag: lag, listings: map[string]listing{}}
}

// SetCatalogueLag sets how late the global endpoint learns of a change. It starts
// as two seconds, divided by the speed-up.
func (c *Cloud) SetCatalogueLag(lag time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.catalogueLag = lag
}

// SetCatalogueDown stops or starts the service behind the global endpoint.
func (c *Cloud) SetCatalogueDown(down bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.catalogueDown = down
}

// publish sends a disk's state on its way to the catalogue.
func (c *catalogue) publish(d *disk) {
	if d.id == "" {
		return
	}
	change := catalogueChange{at: time.Now(), id: d.id}
	if !d.deleted {
		change.state = &vslm.VslmVsoVStorageObjectResult{
			Id: types.ID{Id: d.id}, Name: d.name, CapacityInMB: d.bytes >> 20, CreateTime: new(d.created),
			DatastoreUrl: d.store.url, DiskPath: d.fullPath(), Metadata: d.metadata,
		}
		for _, s := range d.snapshots {
			change.state.SnapshotInfo = append(change.state.SnapshotInfo,
				vslm.VslmVsoVStorageObjectSnapshotResult{SnapshotId: &types.ID{Id: s.id}, Description: s.description})
		}
	}
	c.unsynced = append(c.unsynced, change)
	c.syncCatalogue()
}

func (c *catalogue) syncCatalogue() {
	for len(c.unsynced) > 0 && time.Since(c.unsynced[0].at) >= c.catalogueLag {
		change := c.unsynced[0]
		c.unsynced = c.unsynced[1:]
		if change.state == nil {
			delete(c.listings, change.id)
		} else {
			c.listings[change.id] = listing{change.state, c.listings[change.id].current}
		}
	}
}

// listed is what the catalogue says of a disk. A stale read is one more change behind.
func (c *call) listed(id string) record {
	c.syncCatalogue()
	if c.fault.Kind == sim.StaleRead {
		return c.listings[id].previous
	}
	return c.listings[id].current
}
