package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// snapshot lives inside its disk. Its Id is never nil.
type snapshot = types.VStorageObjectSnapshotInfoVStorageObjectSnapshot

func snapshotID(d disk, of snapshot) cloud.SnapshotID {
	id, _ := normalUUID(of.Id.Id)
	return snapshotHandle{d.id, id}.id()
}

// snapshotOf takes the size from the disk, which cannot grow while it has snapshots.
func snapshotOf(d disk, of snapshot) cloud.Snapshot {
	_, cluster, _ := parseSnapshotDescription(of.Description)
	return cloud.Snapshot{
		ID: snapshotID(d, of), Source: cloud.VolumeID(d.id), Bytes: d.bytes, Created: of.CreateTime, Ready: true, Cluster: cloud.ClusterID(cluster),
	}
}

// snapshots returns those of a disk, oldest first.
func (d disk) snapshots(ctx context.Context) ([]snapshot, error) {
	if d.unregistered {
		return nil, nil
	}
	response, err := ask(ctx, d.store.vc, func(s *session) (*types.RetrieveSnapshotInfoResponse, error) {
		return methods.RetrieveSnapshotInfo(ctx, s, &types.RetrieveSnapshotInfo{This: s.diskManager(), Id: d.vimID(), Datastore: d.store.ref})
	})
	if err != nil {
		return nil, fmt.Errorf("cannot read the snapshots of disk %s: %w", d.id, err)
	}
	all := filter(response.Returnval.Snapshots, func(each snapshot) bool { return each.Id != nil })
	slices.SortStableFunc(all, func(a, b snapshot) int { return a.CreateTime.Compare(b.CreateTime) })
	return all, nil
}

// settledSnapshots also counts one that a killed controller had asked for.
func (d disk) settledSnapshots(ctx context.Context) ([]snapshot, error) {
	if err := d.store.vc.awaitStrayTasks(ctx, []*datastore{d.store}, snapshotTasks, string(d.id)); err != nil {
		return nil, err
	}
	return d.snapshots(ctx)
}

func (b *backend) checkNoSnapshots(ctx context.Context, d disk) error {
	all, err := d.settledSnapshots(ctx)
	if err != nil || len(all) == 0 {
		return err
	}
	return cloud.Errorf(cloud.Precondition, "its snapshots live inside the disk; delete them first: %s", snapshotNames(d, all))
}

func snapshotNames(d disk, all []snapshot) string {
	return some(convert(all, func(each snapshot) string {
		name, _, _ := parseSnapshotDescription(each.Description)
		return fmt.Sprintf("%.64s (%s)", name, snapshotID(d, each))
	}))
}

func (b *backend) CreateSnapshot(ctx context.Context, request cloud.SnapshotRequest) (cloud.Snapshot, error) {
	if err := checkSnapshotParameters(request.Parameters); err != nil {
		return cloud.Snapshot{}, err
	}
	b.sweepIntents()
	name := diskName(request.Name)
	return exclusively(ctx, b, "snapshot "+name, func(ctx context.Context) (taken cloud.Snapshot, err error) {
		err = b.withDisk(ctx, request.Source, func(d disk) (err error) {
			if d, err = b.adopt(ctx, request.Source, d); err == nil {
				taken, err = b.findOrTakeSnapshot(ctx, d, name)
			}
			return err
		})
		taken.Source = request.Source
		return taken, err
	})
}

func (b *backend) findOrTakeSnapshot(ctx context.Context, d disk, name string) (cloud.Snapshot, error) {
	if err := b.claimSnapshotName(ctx, d, name); err != nil {
		return cloud.Snapshot{}, err
	}
	all, err := d.settledSnapshots(ctx)
	if err != nil {
		return cloud.Snapshot{}, cloud.Errorf(cloud.Uncertain, "%w", err)
	}
	twins := b.named(all, name)
	if len(twins) == 0 {
		if limit := b.snapshotLimit(d.store); len(all) >= limit {
			return cloud.Snapshot{}, cmp.Or(b.intents.drop(ctx, SnapshotRecord, name), cloud.Errorf(cloud.Exhausted,
				"it has %d snapshots, which is the limit; delete one, or raise global-max-snapshots-per-block-volume in the cloud config: %s", len(all), snapshotNames(d, all)))
		}
		takeErr := d.takeSnapshot(ctx, b.snapshotDescription(name))
		if all, err = d.settledSnapshots(ctx); err != nil {
			return cloud.Snapshot{}, cloud.Errorf(cloud.Uncertain, "%w", cmp.Or(takeErr, err))
		}
		if twins = b.named(all, name); len(twins) == 0 {
			return cloud.Snapshot{}, cmp.Or(takeErr, cloud.Errorf(cloud.Uncertain, "the disk does not list it yet; %s", adviceRetry))
		}
	}
	// As with disks, only the oldest of a name is ever handed out.
	for _, twin := range twins[1:] {
		if err := d.deleteSnapshot(ctx, twin); err != nil {
			return cloud.Snapshot{}, cloud.Errorf(cloud.Uncertain, "%w", err)
		}
	}
	return snapshotOf(d, twins[0]), nil
}

func (b *backend) named(all []snapshot, name string) []snapshot {
	return filter(all, func(each snapshot) bool { return each.Description == b.snapshotDescription(name) })
}

// claimSnapshotName fails if the name is that of another disk's snapshot.
func (b *backend) claimSnapshotName(ctx context.Context, d disk, name string) error {
	earlier, err := b.intents.get(ctx, SnapshotRecord, name)
	if err != nil || (earlier != nil && earlier.Disk == d.id) {
		return err
	}
	if earlier != nil {
		var all []snapshot
		other, err := b.locate(ctx, earlier.Disk)
		if err == nil {
			all, err = other.settledSnapshots(ctx)
		}
		if err != nil && cloud.KindOf(err) != cloud.NotFound {
			return err
		}
		if len(b.named(all, name)) > 0 {
			return cloud.Errorf(cloud.AlreadyExists, "a snapshot of disk %s has that name; choose another", other.id)
		}
		if err := b.intents.drop(ctx, SnapshotRecord, name); err != nil {
			return err
		}
	}
	return b.intents.claim(ctx, SnapshotRecord, name, intent{Disk: d.id})
}

func (b *backend) snapshotLimit(store *datastore) int {
	switch store.kind {
	case "vsan":
		return b.config.Snapshots.VSAN
	case "vvol":
		return b.config.Snapshots.VVol
	default:
		return b.config.Snapshots.Default
	}
}

func (d disk) takeSnapshot(ctx context.Context, description string) error {
	_, err := d.task(ctx, func(ctx context.Context, s *session) (moRef, error) {
		return started(methods.VStorageObjectCreateSnapshot_Task(ctx, s, &types.VStorageObjectCreateSnapshot_Task{
			This: s.diskManager(), Id: d.vimID(), Datastore: d.store.ref, Description: description,
		}))
	})
	return err
}

func (d disk) deleteSnapshot(ctx context.Context, doomed snapshot) error {
	_, err := d.task(ctx, func(ctx context.Context, s *session) (moRef, error) {
		return started(methods.DeleteSnapshot_Task(ctx, s, &types.DeleteSnapshot_Task{
			This: s.diskManager(), Id: d.vimID(), Datastore: d.store.ref, SnapshotId: *doomed.Id,
		}))
	})
	if err == nil {
		return nil
	}
	// An earlier try may have got there first.
	if left, again := d.snapshots(ctx); again == nil && !slices.ContainsFunc(left, func(each snapshot) bool { return *each.Id == *doomed.Id }) {
		return nil
	}
	return fmt.Errorf("snapshot %s: %w", snapshotID(d, doomed), err)
}

func (b *backend) DeleteSnapshot(ctx context.Context, id cloud.SnapshotID) error {
	h, err := parseSnapshotID(id)
	if err == nil {
		err = b.withDisk(ctx, cloud.VolumeID(h.disk), func(d disk) error {
			doomed, err := d.snapshot(ctx, h)
			if err != nil {
				return err
			}
			if name, cluster, isBerths := parseSnapshotDescription(doomed.Description); isBerths && cluster == string(b.cluster) {
				if err := b.intents.drop(ctx, SnapshotRecord, name); err != nil {
					return err
				}
			}
			return d.deleteSnapshot(ctx, doomed)
		})
	}
	if cloud.KindOf(err) == cloud.NotFound {
		return nil
	}
	return err
}

func (d disk) snapshot(ctx context.Context, h snapshotHandle) (snapshot, error) {
	all, err := d.snapshots(ctx)
	if err != nil {
		return snapshot{}, err
	}
	at := slices.IndexFunc(all, func(each snapshot) bool { return snapshotID(d, each) == h.id() })
	if at < 0 {
		return snapshot{}, cloud.Errorf(cloud.NotFound, "disk %s has no snapshot %s; check the VolumeSnapshotContent", d.id, h.snapshot)
	}
	return all[at], nil
}

func (b *backend) findSnapshot(ctx context.Context, id cloud.SnapshotID) (disk, snapshot, error) {
	h, err := parseSnapshotID(id)
	if err != nil {
		return disk{}, snapshot{}, err
	}
	d, err := b.locate(ctx, h.disk)
	if err != nil {
		return disk{}, snapshot{}, err
	}
	found, err := d.snapshot(ctx, h)
	return d, found, err
}

func (b *backend) GetSnapshot(ctx context.Context, id cloud.SnapshotID) (cloud.Snapshot, error) {
	d, found, err := b.findSnapshot(ctx, id)
	if err != nil {
		return cloud.Snapshot{}, err
	}
	return snapshotOf(d, found), nil
}

func (b *backend) ListSnapshots(ctx context.Context, source cloud.VolumeID) ([]cloud.Snapshot, error) {
	if source == "" {
		return b.listOwnSnapshots(ctx)
	}
	d, err := b.read(ctx, source)
	if cloud.KindOf(err) == cloud.NotFound {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	all, err := d.snapshots(ctx)
	return convert(all, func(each snapshot) cloud.Snapshot {
		found := snapshotOf(d, each)
		found.Source = source
		return found
	}), err
}

// listOwnSnapshots asks the disks that have snapshots by the catalog's word, and
// those whose snapshots may be too new for it.
func (b *backend) listOwnSnapshots(ctx context.Context) ([]cloud.Snapshot, error) {
	records, err := b.intents.records.List(ctx, SnapshotRecord)
	if err != nil {
		return nil, recordError(SnapshotRecord, "*", err)
	}
	recorded := map[cloud.DiskID]bool{}
	for key, value := range records {
		if parsed, err := parseIntent(SnapshotRecord, key, value); err == nil {
			recorded[parsed.Disk] = true
		}
	}
	disks, err := b.listAll(ctx, nil)
	if err != nil {
		return nil, err
	}
	found, err := gather(filter(disks, func(d disk) bool {
		_, ours := b.ownName(d)
		return d.store.accessible && (d.hasSnapshots || recorded[d.id] || (ours && !b.intents.durable))
	}), func(d disk) ([]cloud.Snapshot, error) {
		all, err := d.snapshots(ctx)
		if isAbsent(err) {
			return nil, nil
		}
		own := filter(all, func(each snapshot) bool {
			_, cluster, isBerths := parseSnapshotDescription(each.Description)
			return isBerths && cluster == string(b.cluster)
		})
		return convert(own, func(each snapshot) cloud.Snapshot { return snapshotOf(d, each) }), err
	})
	slices.SortFunc(found, func(a, b cloud.Snapshot) int { return cmp.Compare(a.ID, b.ID) })
	return found, err
}
