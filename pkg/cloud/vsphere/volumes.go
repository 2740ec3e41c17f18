package vsphere

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/berth-csi/berth/pkg/cloud"
)

func (b *backend) volumeOf(d disk, holders []cloud.VMID) cloud.Volume {
	volume := cloud.Volume{ID: cloud.VolumeID(d.id), Disk: d.id, Name: d.name, Bytes: d.bytes, Created: d.created, Holders: holders, HoldersInDoubt: d.unregistered}
	if name, ours := b.ownName(d); ours {
		volume.Name, volume.Cluster = name, b.cluster
	} else if !isUnfinished(d.name) {
		volume.Cluster = cloud.ClusterID(d.tags[tagCluster])
	}
	return volume
}

func (b *backend) GetVolume(ctx context.Context, id cloud.VolumeID) (cloud.Volume, error) {
	d, err := b.read(ctx, id)
	if err != nil {
		return cloud.Volume{}, err
	}
	holders, err := b.holders(ctx, d)
	if err != nil {
		return cloud.Volume{}, err
	}
	if last, ok := b.index.get(d.id); ok && d.tags == nil {
		d.tags = last.tags
	}
	// The tags come from a side service, which must not keep a detach from being confirmed.
	if d, err = b.withTags(ctx, d); err != nil {
		b.log.Debug("The volume's cluster is not known", "volume", id, "error", err)
	}
	volume := b.volumeOf(d, holders)
	volume.ID = id
	return volume, nil
}

func (b *backend) ListVolumes(ctx context.Context, known []cloud.VolumeID) ([]cloud.Volume, error) {
	disks, spelled, err := b.listWanted(ctx, known)
	if err != nil {
		return nil, err
	}
	byStore := map[*datastore][]disk{}
	for _, d := range disks {
		byStore[d.store] = append(byStore[d.store], d)
	}
	volumes, err := gather(slices.Collect(maps.Keys(byStore)), func(store *datastore) ([]cloud.Volume, error) {
		holders, err := b.holdersOn(ctx, store, byStore[store])
		var volumes []cloud.Volume
		for _, d := range byStore[store] {
			if _, inPlace := holders[d.id]; !inPlace {
				continue
			}
			volume := b.volumeOf(d, holders[d.id])
			if id, ok := spelled[d.id]; ok {
				volume.ID = id
			}
			if !store.accessible {
				volume.Trouble = fmt.Sprintf("datastore %s is not accessible; check its hosts and its storage", store.name)
			}
			volumes = append(volumes, volume)
		}
		return volumes, err
	})
	if err != nil {
		return nil, err
	}
	// A disk that is moving can be on two datastores.
	once := map[cloud.DiskID]cloud.Volume{}
	for _, volume := range volumes {
		once[volume.Disk] = volume
	}
	return convert(slices.Sorted(maps.Keys(once)), func(id cloud.DiskID) cloud.Volume { return once[id] }), nil
}

// listWanted returns this cluster's disks and the known ones, with the spelling of the latter.
func (b *backend) listWanted(ctx context.Context, known []cloud.VolumeID) ([]disk, map[cloud.DiskID]cloud.VolumeID, error) {
	spelled := map[cloud.DiskID]cloud.VolumeID{}
	paths := map[vmdkPath]cloud.VolumeID{}
	for _, id := range known {
		if h, err := parseVolumeID(id); err == nil && h.isPath() {
			paths[h.path] = id
		} else if err == nil {
			spelled[h.fcd] = id
		}
	}
	all, err := b.listAll(ctx, slices.Collect(maps.Keys(spelled)))
	if err != nil {
		return nil, nil, err
	}
	unregistered, err := b.resolveAll(ctx, paths, all, spelled)
	if err != nil {
		return nil, nil, err
	}
	return append(unregistered, filter(all, func(d disk) bool {
		_, ours := b.ownName(d)
		return ours || spelled[d.id] != ""
	})...), spelled, nil
}

// resolveAll adds the paths to spelled, and returns the disks of those that are not registered.
func (b *backend) resolveAll(ctx context.Context, paths map[vmdkPath]cloud.VolumeID, all []disk, spelled map[cloud.DiskID]cloud.VolumeID) ([]disk, error) {
	if len(paths) == 0 {
		return nil, nil
	}
	if err := b.paths.reload(ctx); err != nil {
		return nil, err
	}
	stores, err := b.datastores(ctx, recent)
	if err != nil {
		return nil, err
	}
	registered := map[vmdkPath]cloud.DiskID{}
	for _, d := range all {
		registered[d.base] = d.id
	}
	var rest []vmdkPath
	for written, id := range paths {
		h := handle{fcd: b.paths.known(written), path: written}
		if at := slices.IndexFunc(stores, func(store *datastore) bool { return store.name == written.datastore }); h.isPath() && at >= 0 {
			if h.path, err = stores[at].truePath(ctx, written); err != nil {
				return nil, err
			}
			if h.fcd = registered[h.path]; h.isPath() {
				rest = append(rest, h.path)
			} else {
				b.paths.note(h.path, h.fcd)
			}
		}
		spelled[h.diskID()] = id
	}
	return b.browseAll(ctx, rest)
}

func (b *backend) DeleteVolume(ctx context.Context, id cloud.VolumeID) error {
	err := b.withDisk(ctx, id, func(d disk) error {
		err := b.checkUnused(ctx, d)
		if err == nil && d.unregistered {
			// Only a First Class Disk can be deleted, and it tells more of its holders.
			if d, err = b.adopt(ctx, id, d); err == nil {
				err = b.checkUnused(ctx, d)
			}
		}
		if err != nil {
			return err
		}
		// The intent goes first: once the disk has gone, nothing tells its name.
		if err := b.intents.drop(ctx, CreateRecord, finalName(d.name)); err != nil {
			return err
		}
		if err := b.destroy(ctx, d); err != nil {
			return err
		}
		b.delistLater(d)
		return b.paths.forget(ctx, d.id)
	})
	if cloud.KindOf(err) != cloud.NotFound {
		return err
	}
	// An earlier try may have ended between the disk and its records.
	h, err := parseVolumeID(id)
	if err != nil {
		return nil // An ID that can name no disk has no records.
	}
	if h.isPath() {
		h.fcd = b.paths.known(h.path)
	}
	return b.paths.forget(ctx, h.fcd)
}

// withDisk runs work on a fresh reading, while no other work of this process changes the disk.
func (b *backend) withDisk(ctx context.Context, id cloud.VolumeID, work func(disk) error) error {
	h, err := b.resolve(ctx, id)
	if err != nil {
		return err
	}
	unlock, err := b.disks.Lock(ctx, h.diskID())
	if err != nil {
		return cloud.Errorf(cloud.Busy, "other work on volume %s is still under way (%w); %s", id, err, adviceRetry)
	}
	defer unlock()
	d, err := b.read(ctx, cloud.VolumeID(h.diskID()))
	if err != nil {
		return err
	}
	return work(d)
}

// checkUnused fails if deleting the disk would take it from a VM, or take snapshots with it.
func (b *backend) checkUnused(ctx context.Context, d disk) error {
	holders, err := b.holders(ctx, d)
	if err != nil {
		return err
	}
	if len(holders) > 0 {
		return cloud.Errorf(cloud.Precondition, "it is attached to VM %s; detach it first", some(convert(holders, func(vm cloud.VMID) string { return string(vm) })))
	}
	return b.checkNoSnapshots(ctx, d)
}
