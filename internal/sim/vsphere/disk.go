package vsphere

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	cns "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	maxDiskMiB   = 62 << 20
	maxSnapshots = 32
	thin         = string(types.BaseConfigInfoDiskFileBackingInfoProvisioningTypeThin)
	lazyZeroed   = string(types.BaseConfigInfoDiskFileBackingInfoProvisioningTypeLazyZeroedThick)
	eagerZeroed  = string(types.BaseConfigInfoDiskFileBackingInfoProvisioningTypeEagerZeroedThick)
)

// disk is a vmdk. CNS, the FCD calls and the VMs' devices all show this one state.
type disk struct {
	// id is empty unless it is an FCD.
	id   string
	name string
	// uuid is what a guest sees.
	uuid  string
	store *datastore
	path  string
	// file holds the data. A boot disk has none.
	file         string
	bytes        int64
	created      time.Time
	provisioning string
	policy       *policy
	keep         bool
	tracking     bool
	metadata     []types.KeyValue
	snapshots    []*snapshot
	holders      []*vm
	// volume is nil unless CNS knows the disk.
	volume  *cns.CnsVolume
	queue   queue
	deleted bool
}

type snapshot struct {
	id, description, file string
	bytes                 int64
	created               time.Time
	metadata              []types.KeyValue
}

func (d *disk) fullPath() string { return "[" + d.store.name + "] " + d.path }

// leafPath is the file that takes the writes: a delta on top of fullPath while the FCD has snapshots.
func (d *disk) leafPath() string {
	if len(d.snapshots) == 0 {
		return d.fullPath()
	}
	return fmt.Sprintf("%s-%06d.vmdk", strings.TrimSuffix(d.fullPath(), ".vmdk"), len(d.snapshots))
}

func (d *disk) diskID() cloud.DiskID { return cloud.DiskID(cmp.Or(d.id, d.fullPath())) }

func (c *Cloud) newDiskUUID() string { return "6000C29" + c.newUUID()[7:] }

func hexDigits(id string) string { return strings.ToLower(strings.ReplaceAll(id, "-", "")) }

// newFile makes a data file. A copy can take long, so the lock is released for it.
func (c *Cloud) newFile(bytes int64, source string) (string, error) {
	file := filepath.Join(c.diskDir, c.newRef("", "").Value+".img")
	create := func() error { return sim.CreateDiskFile(file, bytes, source) }
	if source == "" {
		return file, create()
	}
	return file, c.unlocked(create)
}

// addDisk puts a disk on its datastore, with the data of the source file if there
// is one. Without a path it becomes an FCD.
func (c *Cloud) addDisk(d *disk, source string) (err error) {
	if d.bytes <= 0 || d.bytes > maxDiskMiB<<20 {
		return invalidArgument("capacityInMB")
	}
	if err := cmp.Or(d.policy.check(d.store), d.store.checkRoom(d.bytes)); err != nil {
		return err
	}
	d.store.used += d.bytes
	if d.file, err = c.newFile(d.bytes, source); err != nil {
		d.store.used -= d.bytes
		return err
	}
	d.uuid, d.provisioning, d.created = cmp.Or(d.uuid, c.newDiskUUID()), cmp.Or(d.provisioning, thin), time.Now()
	if d.path == "" {
		d.path = "fcd/" + hexDigits(c.newUUID()) + ".vmdk"
		c.register(d)
	}
	d.store.files[d.path] = d
	return nil
}

// register makes a disk an FCD.
func (c *Cloud) register(d *disk) {
	d.id, d.created = c.newUUID(), time.Now()
	c.fcds[d.id] = d
	c.publish(d)
}

// removeDisk deletes a disk, and the snapshots that live inside it.
func (c *Cloud) removeDisk(d *disk) error {
	d.deleted = true
	d.store.used -= d.bytes
	delete(d.store.files, d.path)
	delete(c.fcds, d.id)
	c.publish(d)
	for _, s := range d.snapshots {
		if err := os.Remove(s.file); err != nil {
			return err
		}
	}
	if d.file == "" {
		return nil
	}
	return os.Remove(d.file)
}

// diskChanged shows a change to the catalogue and to the VMs that hold the disk.
func (c *Cloud) diskChanged(d *disk) {
	c.publish(d)
	for _, holder := range d.holders {
		c.vmChanged(holder)
	}
}

func (c *Cloud) extend(d *disk, mebibytes int64) error {
	switch {
	case mebibytes == d.bytes>>20:
		return nil
	case mebibytes > maxDiskMiB || mebibytes < d.bytes>>20:
		return invalidArgument("newCapacityInMB")
	case len(d.snapshots) > 0 || slices.ContainsFunc(d.holders, func(holder *vm) bool { return holder.inSnapshot(d) }):
		return invalidState("A disk that has snapshots cannot be extended.")
	}
	bytes := mebibytes << 20
	if err := d.store.checkRoom(bytes - d.bytes); err != nil {
		return err
	}
	if err := os.Truncate(d.file, bytes); err != nil {
		return err
	}
	d.store.used += bytes - d.bytes
	d.bytes = bytes
	c.diskChanged(d)
	return nil
}

func (d *disk) snapshot(id types.ID) (*snapshot, error) {
	for _, s := range d.snapshots {
		if s.id == id.Id {
			return s, nil
		}
	}
	return nil, notFound()
}

// updateMetadata makes a new list, since replies and snapshots share the old one.
func (c *Cloud) updateMetadata(d *disk, set []types.KeyValue, remove []string) {
	kept := slices.DeleteFunc(slices.Clone(d.metadata), func(old types.KeyValue) bool {
		return slices.Contains(remove, old.Key) || slices.ContainsFunc(set, func(pair types.KeyValue) bool { return pair.Key == old.Key })
	})
	d.metadata = slices.Concat(kept, set)
	c.publish(d)
}

func (d *disk) vStorageObject() types.VStorageObject {
	backing := &types.BaseConfigInfoDiskFileBackingInfo{ProvisioningType: d.provisioning}
	backing.Datastore, backing.FilePath = d.store.self, d.fullPath()
	if len(d.snapshots) > 0 {
		backing.Parent, backing.FilePath = new(*backing), d.leafPath()
	}
	config := types.VStorageObjectConfigInfo{
		BaseConfigInfo: types.BaseConfigInfo{
			Id: types.ID{Id: d.id}, Name: d.name, CreateTime: d.created, Backing: backing,
			KeepAfterDeleteVm: new(d.keep), ChangedBlockTrackingEnabled: new(d.tracking),
		},
		CapacityInMB:    d.bytes >> 20,
		ConsumptionType: []string{"disk"},
	}
	for _, holder := range d.holders {
		config.ConsumerId = append(config.ConsumerId, types.ID{Id: holder.instanceUUID})
	}
	return types.VStorageObject{Config: config}
}

// diskByID finds a disk for a test, by its FCD ID or its path.
func (c *Cloud) diskByID(id cloud.DiskID) (*disk, error) {
	found := c.fcds[string(id)]
	for _, store := range c.datastores {
		if path, ok := strings.CutPrefix(string(id), "["+store.name+"] "); ok && found == nil {
			found = store.files[path]
		}
	}
	if found == nil || found.file == "" {
		return nil, fmt.Errorf("there is no disk %q", id)
	}
	return found, nil
}
