package azure

import (
	"cmp"
	"context"
	"maps"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

// snapshotOrder is a request for a snapshot, checked and with its defaults filled in.
type snapshotOrder struct {
	*backend
	request  string
	class    snapshotClass
	id, disk resourceID
	tags     tagSet
}

func (b *backend) CreateSnapshot(ctx context.Context, request cloud.SnapshotRequest) (cloud.Snapshot, error) {
	o, err := b.newSnapshotOrder(request)
	if err != nil {
		return cloud.Snapshot{}, err
	}
	unlock, err := b.lock(ctx, o.id)
	if err != nil {
		return cloud.Snapshot{}, err
	}
	defer unlock()
	snapshot, err := o.advance(ctx)
	return snapshot, b.concludeCreate(o.id, err)
}

func (b *backend) newSnapshotOrder(request cloud.SnapshotRequest) (o snapshotOrder, err error) {
	o = snapshotOrder{backend: b, request: request.Name}
	if o.class, err = parseSnapshotClass(request.Parameters, b.config.stack); err != nil {
		return o, err
	}
	if o.disk, err = parseDiskID(request.Source); err != nil {
		return o, err
	}
	class := o.class
	o.id = resourceID{class.or(o.disk.resourceGroup), snapshotType, resourceName(request.Name, maxResourceName)}
	templates := strings.NewReplacer("${volumesnapshot.name}", class.objectName, "${volumesnapshot.namespace}", class.objectNamespace,
		"${volumesnapshotcontent.name}", class.contentName)
	if o.tags, err = b.newTags(class.placing, templates, request.Name); err != nil {
		return o, err
	}
	o.tags.set(createdForTag+"snapshot-name", class.objectName)
	o.tags.set(createdForTag+"snapshot-namespace", class.objectNamespace)
	if len(o.disk.String()) <= maxTagValue {
		o.tags.set(sourceTag, o.disk.String())
	}
	return o, nil
}

// advance takes the snapshot as far as it can go without waiting for a background
// copy. One for another region is first taken at home, then copied, and then the
// one at home is deleted. Each step is read from Azure, so any retry carries on.
func (o snapshotOrder) advance(ctx context.Context) (cloud.Snapshot, error) {
	final, exists, err := o.existing(ctx, o.id)
	if err != nil {
		return cloud.Snapshot{}, err
	}
	switch {
	case exists && final.succeeded():
		return o.finish(ctx, final)
	case exists && final.fromAnotherRegion():
		return o.take(ctx, regionName(value(final.Location)), stagingID(o.id))
	case exists:
		return o.take(ctx, regionName(value(final.Location)), o.disk)
	}
	home, err := o.homeRegion(ctx)
	if err != nil {
		return cloud.Snapshot{}, err
	}
	if cmp.Or(o.class.location, home) == home {
		return o.take(ctx, home, o.disk)
	}
	staged, err := o.stage(ctx, home)
	if err != nil {
		return cloud.Snapshot{}, err
	}
	if !staged.copied() {
		return staged.standIn(o.id), nil
	}
	return o.take(ctx, o.class.location, staged.id)
}

// take sends the final snapshot's PUT, which also repeats one that failed.
func (o snapshotOrder) take(ctx context.Context, location string, source resourceID) (cloud.Snapshot, error) {
	final, err := o.put(ctx, o.id, o.body(location, source))
	if err != nil {
		return cloud.Snapshot{}, err
	}
	return o.finish(ctx, final)
}

// existing reads a snapshot, and refuses one that is not this request's.
func (o snapshotOrder) existing(ctx context.Context, id resourceID) (found diskSnapshot, exists bool, err error) {
	found, err = readSettled(ctx, id, o.readSnapshot)
	switch {
	case armErrorIn(err).Code == "ResourceGroupNotFound" && o.class.group != "":
		return found, false, missingGroupError(id)
	case isNotFound(err):
		if id == o.id {
			o.unsure.Remove(o.id.canonical())
		}
		return found, false, nil
	case err != nil:
		return found, false, err
	case !o.madeFor(o.request, id, tagsOf(found.Tags)):
		return found, false, takenError(id, tagsOf(found.Tags))
	case found.source().canonical() != o.disk.canonical():
		return found, false, cloud.Errorf(cloud.AlreadyExists, "snapshot %s exists, and is of another disk, %s; use another name", id, found.source().name)
	}
	o.unsure.Add(o.id.canonical(), struct{}{})
	return found, true, nil
}

// homeRegion is the disk's region. A staged snapshot tells it too, and outlives the disk.
func (o snapshotOrder) homeRegion(ctx context.Context) (string, error) {
	if o.class.location != "" {
		if staged, exists, err := o.existing(ctx, stagingID(o.id)); exists || err != nil {
			return regionName(value(staged.Location)), err
		}
	}
	disk, err := o.readDisk(ctx, o.disk)
	return regionName(value(disk.Location)), err
}

func (o snapshotOrder) stage(ctx context.Context, home string) (diskSnapshot, error) {
	switch {
	case !o.class.incremental:
		return diskSnapshot{}, cloud.Errorf(cloud.Invalid, "only an incremental snapshot can go from %s to %s; remove incremental or location from the class", home, o.class.location)
	case o.tags.get(sourceTag) == "":
		return diskSnapshot{}, cloud.Errorf(cloud.Invalid, "the ID of disk %s is too long for the tag by which a copy in another region names it; remove location from the class", o.disk.name)
	}
	id := stagingID(o.id)
	staged, exists, err := o.existing(ctx, id)
	if err != nil || exists && staged.succeeded() {
		return staged, err
	}
	o.tags = maps.Clone(o.tags)
	o.tags.set(stagingTag, "true")
	return o.put(ctx, id, o.body(home, o.disk))
}

func (o snapshotOrder) finish(ctx context.Context, final diskSnapshot) (cloud.Snapshot, error) {
	if failure := final.properties().CopyCompletionError; failure != nil {
		return cloud.Snapshot{}, cloud.Errorf(cloud.Uncertain, "Azure could not copy snapshot %s: %.300s; delete the VolumeSnapshot, and take another",
			o.id.name, scrub(value(failure.ErrorMessage)))
	}
	// The caller stops asking once it is told Ready, so the staged one goes first.
	if final.ready() && final.fromAnotherRegion() {
		if err := o.deleteStaging(ctx, o.id); err != nil {
			return cloud.Snapshot{}, err
		}
	}
	return final.describe(), nil
}

func (o snapshotOrder) body(location string, source resourceID) armcompute.Snapshot {
	class := o.class
	creation := &armcompute.CreationData{
		CreateOption: new(armcompute.DiskCreateOptionCopy), SourceResourceID: new(source.String()), InstantAccessDurationMinutes: optional(class.instantMinutes),
	}
	edgeZone := o.extendedLocation()
	if source.kind == snapshotType {
		creation.CreateOption, creation.InstantAccessDurationMinutes, edgeZone = new(armcompute.DiskCreateOptionCopyStart), nil, nil
	}
	return armcompute.Snapshot{Location: &location, ExtendedLocation: edgeZone, Tags: o.tags.forSDK(), Properties: &armcompute.SnapshotProperties{
		CreationData: creation, Incremental: optional(class.incremental), DataAccessAuthMode: optional(class.authMode),
		NetworkAccessPolicy: optional(class.access()), PublicNetworkAccess: optional(class.publicAccess), DiskAccessID: optional(class.diskAccess),
	}}
}

func (o snapshotOrder) put(ctx context.Context, id resourceID, body armcompute.Snapshot) (diskSnapshot, error) {
	of := o.callOn(createSnapshotCall, "create", id)
	_, err := o.sendCreate(ctx, of, o.id, func(ctx context.Context) error {
		_, err := of.in.snapshots.BeginCreateOrUpdate(ctx, id.group, id.name, body, nil)
		return err
	})
	if err != nil {
		return diskSnapshot{}, err
	}
	return readSettled(ctx, id, o.readSnapshot)
}
