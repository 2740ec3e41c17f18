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

// vSphere lets any number of disks share a name, so one rule picks among them:
// the volume of a name is the oldest of this cluster's disks with that name.
//
// A disk is handed out only after a survey, which first waits for the tasks that
// could still yield an older one. So a younger twin was never handed out, and
// can be deleted.

// creation is one CreateVolume request, parsed.
type creation struct {
	*backend
	request cloud.CreateRequest
	name    string
	class   class
	bytes   int64
	// tags are the new disk's metadata.
	tags map[string]string
	// origin holds the datastore of a clone's source, where vCenter may list its task.
	origin []*datastore
	// mayExist is true from when a disk may have been asked for until it is known not to exist.
	mayExist bool
}

func (b *backend) CreateVolume(ctx context.Context, request cloud.CreateRequest) (cloud.Volume, error) {
	c, err := b.newCreation(request)
	if err != nil {
		return cloud.Volume{}, err
	}
	b.sweepIntents()
	return exclusively(ctx, b, "volume "+c.name, c.run)
}

func (b *backend) newCreation(request cloud.CreateRequest) (*creation, error) {
	if request.Shared {
		return nil, cloud.Errorf(cloud.Invalid, "a vSphere disk serves one node at a time, and Berth makes no vSAN file shares; ask for ReadWriteOnce")
	}
	parsed, err := parseClass(request.Parameters)
	if err != nil {
		return nil, err
	}
	c := &creation{backend: b, request: request, name: diskName(request.Name), class: parsed, tags: map[string]string{
		tagRequest: digest(parsed.datastore, parsed.datastoreURL, parsed.policy, string(cmp.Or(parsed.format, thin)), string(request.FromSnapshot), string(request.FromVolume)),
	}}
	if b.cluster != "" {
		c.tags[tagCluster] = string(b.cluster)
	}
	if err := parse(mutableKeys, request.Mutable, &c.class); err != nil {
		return nil, err
	}
	c.bytes, err = sizeIn(request.Size, defaultBytes)
	return c, err
}

func (c *creation) run(ctx context.Context) (cloud.Volume, error) {
	volume, err := c.findOrMake(ctx)
	if err != nil && c.mayExist && cloud.KindOf(err) != cloud.AlreadyExists {
		err = cloud.Errorf(cloud.Uncertain, "%w", err)
	}
	return volume, err
}

func (c *creation) findOrMake(ctx context.Context) (cloud.Volume, error) {
	earlier, err := c.intents.get(ctx, CreateRecord, c.name)
	if err != nil {
		return cloud.Volume{}, err
	}
	c.mayExist = earlier != nil
	// A disk that was made is handed out even if there would be no place for a new one.
	sites, siteErr := c.sites(ctx, c.class, c.request.Placements)
	if siteErr != nil && earlier == nil {
		return cloud.Volume{}, siteErr
	}
	suspects, err := c.suspects(ctx, earlier, sites)
	if err == nil {
		err = c.findOrigin(ctx)
	}
	if err != nil {
		return cloud.Volume{}, err
	}
	d, found, err := c.survey(ctx, suspects)
	if err != nil {
		return cloud.Volume{}, err
	}
	if !found {
		c.mayExist = false
		if earlier != nil {
			err = c.intents.drop(ctx, CreateRecord, c.name)
		}
		if err = cmp.Or(err, siteErr); err == nil {
			d, err = c.makeNew(ctx, sites)
		}
		if err != nil {
			return cloud.Volume{}, err
		}
	}
	return c.handOut(ctx, d)
}

// suspects returns the datastores where the name may exist already: that of the
// record, those where it has been seen, and those not yet looked at.
func (c *creation) suspects(ctx context.Context, earlier *intent, sites []site) ([]*datastore, error) {
	suspects := filter(storesOf(sites), func(store *datastore) bool {
		_, listed := store.vc.listings.last(store.ref)
		return !listed
	})
	for _, d := range c.index.where(func(d disk) bool { return finalName(d.name) == c.name }) {
		suspects = append(suspects, d.store)
	}
	if earlier == nil {
		return distinct(suspects), nil
	}
	isRecorded := func(store *datastore) bool { return store.vc.name == earlier.VCenter && store.url == earlier.Datastore }
	all, _ := c.datastores(ctx, recent)
	if !slices.ContainsFunc(all, isRecorded) {
		var err error
		if all, err = c.datastores(ctx, fresh); err != nil {
			return nil, err
		}
	}
	if !c.intents.durable {
		suspects = append(suspects, storesOf(sites)...)
	}
	return distinct(append(suspects, filter(all, isRecorded)...)), nil
}

// survey returns the volume of the name, if it is on one of the datastores, and
// deletes its twins. A disk in justMade is taken as read.
func (c *creation) survey(ctx context.Context, stores []*datastore, justMade ...disk) (disk, bool, error) {
	for _, vc := range c.vCenters {
		if own := filter(distinct(slices.Concat(stores, c.origin)), func(store *datastore) bool { return store.vc == vc }); len(own) > 0 {
			if err := vc.awaitStrayTasks(ctx, own, newDiskTasks, c.subject()); err != nil {
				return disk{}, false, err
			}
		}
	}
	twins, err := gather(stores, func(store *datastore) ([]disk, error) { return c.namesakes(ctx, store, justMade) })
	if err != nil || len(twins) == 0 {
		return disk{}, false, err
	}
	c.mayExist = true
	slices.SortFunc(twins, bySeniority)
	// A disk that is moving can be seen twice, and is no twin of itself.
	for _, twin := range filter(twins, func(d disk) bool { return d.id != twins[0].id }) {
		if err := c.removeTwin(ctx, twin); err != nil {
			return disk{}, false, err
		}
	}
	return twins[0], true, nil
}

// bySeniority puts a finished disk before any unfinished copy, whatever their times
// say: only the former can have been handed out, and a copy may bear its source's time.
func bySeniority(a, b disk) int {
	// Namesakes differ in name only by the mark of an unfinished copy, which sorts last.
	return cmp.Or(cmp.Compare(a.name, b.name), a.created.Compare(b.created), cmp.Compare(a.id, b.id))
}

func (c *creation) subject() string { return c.intents.key(c.name) }

// namesakes returns this cluster's disks of the name on one datastore, read afresh.
func (c *creation) namesakes(ctx context.Context, store *datastore, justMade []disk) ([]disk, error) {
	listed, err := c.list(ctx, store)
	if err != nil {
		return nil, err
	}
	return gather(filter(listed, func(d disk) bool { return finalName(d.name) == c.name }), func(d disk) ([]disk, error) {
		if len(justMade) > 0 && justMade[0].id == d.id {
			return justMade, nil
		}
		d, err := c.readDisk(ctx, store, d.id)
		if isAbsent(err) {
			return nil, nil
		}
		if err == nil && !isUnfinished(d.name) {
			d, err = c.withTags(ctx, d)
		}
		if name, ours := c.ownName(d); err != nil || !ours || name != c.name {
			return nil, err
		}
		return []disk{d}, nil
	})
}

// removeTwin does not rest on the rule alone: a twin that shows any sign of use is kept.
func (c *creation) removeTwin(ctx context.Context, twin disk) error {
	if err := c.checkUnused(ctx, twin); err != nil {
		return fmt.Errorf("disk %s has the same name, and cannot be removed: %w", twin.id, err)
	}
	c.log.Info("Removing a second disk of one name, which was never handed out", "volume", c.name, "disk", twin.id)
	return c.destroy(ctx, twin)
}

func (c *creation) makeNew(ctx context.Context, sites []site) (disk, error) {
	source, err := c.findSource(ctx)
	if err != nil {
		return disk{}, err
	}
	target, err := c.choose(ctx, sites, source)
	if err != nil {
		return disk{}, err
	}
	profile, err := target.vc.profile(ctx, c.class.policy)
	if err != nil {
		return disk{}, err
	}
	if err := c.intents.claim(ctx, CreateRecord, c.name, intent{VCenter: target.vc.name, Datastore: target.url}); err != nil {
		return disk{}, err
	}
	c.mayExist = true
	justMade, makeErr := c.send(ctx, target, source, profile)

	// Without a shared record, another controller may have chosen another datastore.
	stores := []*datastore{target}
	if !c.intents.durable {
		stores = distinct(append(stores, storesOf(sites)...))
	}
	// A task can fail and yet leave its disk, so the survey decides.
	d, found, err := c.survey(ctx, stores, justMade...)
	switch {
	case found:
		return d, nil
	case err != nil:
		return disk{}, cmp.Or(makeErr, err)
	case makeErr == nil:
		return disk{}, cloud.Errorf(cloud.Uncertain, "datastore %s does not list the new disk yet; %s", target.name, adviceRetry)
	case cloud.KindOf(makeErr) == cloud.Uncertain:
		return disk{}, makeErr
	}
	c.mayExist = false
	return disk{}, cmp.Or(c.intents.drop(ctx, CreateRecord, c.name), makeErr)
}

// send asks for the disk, and returns it if the task told of it.
func (c *creation) send(ctx context.Context, target *datastore, source *source, profile []types.BaseVirtualMachineProfileSpec) ([]disk, error) {
	backing := &types.VslmCreateSpecDiskFileBackingSpec{
		VslmCreateSpecBackingSpec: types.VslmCreateSpecBackingSpec{Datastore: target.ref},
		ProvisioningType:          string(provisioningTypes[cmp.Or(c.class.format, thin)]),
	}
	result, err := target.vc.runTask(ctx, c.subject(), func(ctx context.Context, s *session) (moRef, error) {
		if source != nil {
			return c.startCopy(ctx, s, source, backing, profile)
		}
		return started(methods.CreateDisk_Task(ctx, s, &types.CreateDisk_Task{This: s.diskManager(), Spec: types.VslmCreateSpec{
			Name: c.name, CapacityInMB: c.bytes / mebibyte, BackingSpec: backing, Profile: profile,
			KeepAfterDeleteVm: new(true), Metadata: metadataFrom(c.tags),
		}}))
	})
	if err != nil {
		return nil, fmt.Errorf("on datastore %s: %w", target.name, err)
	}
	object, ok := result.(types.VStorageObject)
	if !ok || source != nil {
		return nil, nil
	}
	d, err := c.ensureTags(ctx, diskFrom(target, object.Config))
	if err != nil {
		// The disk exists, whatever went wrong. The survey reads its tags anew.
		return nil, cloud.Errorf(cloud.Uncertain, "%w", err)
	}
	return []disk{d}, nil
}

// ensureTags tags a new disk on a vCenter that has dropped the metadata of the spec.
func (c *creation) ensureTags(ctx context.Context, d disk) (disk, error) {
	if !d.store.vc.keepsTags.Load() {
		if read, err := c.withTags(ctx, d); err != nil || read.tags[tagRequest] == "" {
			return c.writeTags(ctx, d)
		}
		d.store.vc.keepsTags.Store(true)
	}
	d.tags = c.tags
	return c.index.put(d), nil
}

// writeTags also removes the cluster that a copy has from its source.
func (c *creation) writeTags(ctx context.Context, d disk) (disk, error) {
	request := types.VCenterUpdateVStorageObjectMetadataEx_Task{Id: d.vimID(), Datastore: d.store.ref, Metadata: metadataFrom(c.tags)}
	if c.cluster == "" && d.tags[tagCluster] != "" {
		request.DeleteKeys = []string{tagCluster}
	}
	_, err := d.task(ctx, func(ctx context.Context, s *session) (moRef, error) {
		request.This = s.diskManager()
		return started(methods.VCenterUpdateVStorageObjectMetadataEx_Task(ctx, s, &request))
	})
	if err != nil {
		return d, fmt.Errorf("cannot tag disk %s: %w", d.id, err)
	}
	d.tags = c.tags
	return c.index.put(d), nil
}

// handOut finishes the volume's disk, and checks it against the request.
func (c *creation) handOut(ctx context.Context, d disk) (volume cloud.Volume, err error) {
	if isUnfinished(d.name) {
		if d, err = c.finishCopy(ctx, d); err != nil {
			return volume, err
		}
	}
	size := c.request.Size
	if d.bytes < size.Required || (size.Limit > 0 && d.bytes > size.Limit) || d.tags[tagRequest] != c.tags[tagRequest] {
		return volume, c.taken(d)
	}
	if d, err = c.protect(ctx, d); err != nil {
		return volume, err
	}
	volume = c.volumeOf(d, nil)
	volume.Name, volume.Cluster = c.name, c.cluster
	if volume.Reach, err = c.reach(ctx, d.store, c.request.Placements); err != nil {
		return volume, err
	}
	volume.Context = cloud.VolumeContext{contextType: blockVolumeType}
	if c.class.mkfsOptions != "" {
		volume.Context[contextMkfsOptions] = c.class.mkfsOptions
	}
	if c.class.inTree {
		// Kubernetes stores the path in place of the ID, and calls with it from now on.
		volume.Context[contextInitialPath] = d.base.String()
		if err := c.paths.store(ctx, cloud.VolumeID(d.base.String()), d.id); err != nil {
			return volume, err
		}
	}
	c.enlistLater(d, c.class.claim)
	return volume, nil
}

func (c *creation) taken(d disk) error {
	return cloud.Errorf(cloud.AlreadyExists, "disk %s on datastore %s (%s) has that name, but another size, class or source; choose another name",
		d.id, d.store.name, inUnits(d.bytes))
}
