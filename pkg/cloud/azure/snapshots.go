package azure

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

// diskSnapshot is a snapshot as Azure showed it.
type diskSnapshot struct {
	id resourceID
	armcompute.Snapshot
}

func (s diskSnapshot) properties() armcompute.SnapshotProperties { return value(s.Properties) }
func (s diskSnapshot) provisioning() string                      { return value(s.properties().ProvisioningState) }
func (s diskSnapshot) succeeded() bool                           { return strings.EqualFold(s.provisioning(), "Succeeded") }
func (s diskSnapshot) staging() bool                             { return tagsOf(s.Tags).get(stagingTag) != "" }

func (s diskSnapshot) bytes() int64 {
	return cmp.Or(value(s.properties().DiskSizeBytes), int64(value(s.properties().DiskSizeGB))*gib)
}

// copied is true once any background copy has ended.
func (s diskSnapshot) copied() bool {
	p := s.properties()
	if state := value(p.SnapshotAccessState); state == armcompute.SnapshotAccessStatePending || state == armcompute.SnapshotAccessStateInstantAccess {
		return false
	}
	return s.succeeded() && p.CopyCompletionError == nil && (p.CompletionPercent == nil || *p.CompletionPercent >= 100)
}

func (s diskSnapshot) fromAnotherRegion() bool {
	return value(value(s.properties().CreationData).CreateOption) == armcompute.DiskCreateOptionCopyStart
}

// ready goes by the access state, since instant access can run out before the copy ends.
func (s diskSnapshot) ready() bool {
	return s.copied() || s.succeeded() && value(s.properties().SnapshotAccessState) == armcompute.SnapshotAccessStateInstantAccess
}

// source is the disk. For a copy from another region, only the tag tells.
func (s diskSnapshot) source() resourceID {
	tagged, _ := parseDiskID(tagsOf(s.Tags).get(sourceTag))
	if recorded, err := parseDiskID(value(value(s.properties().CreationData).SourceResourceID)); err == nil && recorded.canonical() != tagged.canonical() {
		return recorded
	}
	return tagged
}

func (s diskSnapshot) describe() cloud.Snapshot {
	described := cloud.Snapshot{
		ID: cloud.SnapshotID(s.id.String()), Bytes: s.bytes(), Created: value(s.properties().TimeCreated), Ready: s.ready(),
		Cluster: cloud.ClusterID(tagsOf(s.Tags).get(clusterTag)),
	}
	if source := s.source(); source.name != "" {
		described.Source = cloud.VolumeID(source.String())
	}
	return described
}

// standIn describes the copy that is yet to be made from a staging snapshot.
func (s diskSnapshot) standIn(final resourceID) cloud.Snapshot {
	described := s.describe()
	described.ID, described.Ready = cloud.SnapshotID(final.String()), false
	return described
}

// stagingID names the snapshot in the disk's own region, as the official driver does.
func stagingID(final resourceID) resourceID {
	final.name = resourceName(stagingPrefix+strings.ToLower(final.name), maxResourceName)
	return final
}

func (b *backend) readSnapshot(ctx context.Context, id resourceID) (diskSnapshot, error) {
	snapshot, of := diskSnapshot{id: id}, b.callOn(getSnapshotCall, "read", id)
	_, err := b.client.do(ctx, of, func(ctx context.Context) error {
		got, err := of.in.snapshots.Get(ctx, id.group, id.name, nil)
		snapshot.Snapshot = got.Snapshot
		return err
	})
	return snapshot, err
}

func (b *backend) GetSnapshot(ctx context.Context, handle cloud.SnapshotID) (cloud.Snapshot, error) {
	id, err := parseSnapshotID(handle)
	if err != nil {
		return cloud.Snapshot{}, err
	}
	snapshot, err := b.readSnapshot(ctx, id)
	if isNotFound(err) {
		if staged, stagedErr := b.readSnapshot(ctx, stagingID(id)); stagedErr == nil && staged.staging() {
			return staged.standIn(id), nil
		} else if ignoreNotFound(stagedErr) != nil {
			err = stagedErr
		}
	}
	if err != nil {
		return cloud.Snapshot{}, err
	}
	return snapshot.describe(), nil
}

func (b *backend) DeleteSnapshot(ctx context.Context, handle cloud.SnapshotID) error {
	id, err := parseSnapshotID(handle)
	if err != nil {
		return err
	}
	unlock, err := b.lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if err := b.deleteSnapshotIf(ctx, id, func(diskSnapshot) bool { return true }); err != nil {
		return err
	}
	return b.deleteStaging(ctx, id)
}

func (b *backend) deleteStaging(ctx context.Context, final resourceID) error {
	return b.deleteSnapshotIf(ctx, stagingID(final), func(s diskSnapshot) bool { return s.staging() && b.owns(tagsOf(s.Tags)) })
}

func (b *backend) deleteSnapshotIf(ctx context.Context, id resourceID, wanted func(diskSnapshot) bool) error {
	snapshot, err := readSettled(ctx, id, b.readSnapshot)
	if err != nil || !wanted(snapshot) {
		return ignoreNotFound(err)
	}
	of := b.callOn(deleteSnapshotCall, "delete", id)
	_, err = b.client.write(ctx, of, func(ctx context.Context) error {
		_, err := of.in.snapshots.BeginDelete(ctx, id.group, id.name, nil)
		return err
	})
	return ignoreNotFound(err)
}

func (b *backend) ListSnapshots(ctx context.Context, volume cloud.VolumeID) ([]cloud.Snapshot, error) {
	wanted := func(s diskSnapshot) bool { return b.owns(tagsOf(s.Tags)) }
	var groups []resourceGroup
	if volume != "" {
		source, err := parseDiskID(volume)
		if err != nil {
			return nil, err
		}
		groups = append(groups, source.lower())
		wanted = func(s diskSnapshot) bool { return s.source().canonical() == source.canonical() }
	}
	found := map[string]cloud.Snapshot{}
	keep := func(page []*armcompute.Snapshot) {
		for _, entry := range page {
			id, err := parseSnapshotID(cloud.SnapshotID(value(value(entry).ID)))
			if s := (diskSnapshot{b.respell(id), value(entry)}); err == nil && wanted(s) && !s.staging() {
				found[id.canonical()] = s.describe()
			}
		}
	}
	err := b.listEverywhere(groups, func(scope resourceGroup) error {
		of := call{listSnapshotsCall, b.client.in(scope.subscription), nil, "list the snapshots of " + scope.label()}
		if scope.group == "" {
			return eachPage(ctx, b.client, of, of.in.snapshots.NewListPager(nil), func(page armcompute.SnapshotsClientListResponse) { keep(page.Value) })
		}
		return eachPage(ctx, b.client, of, of.in.snapshots.NewListByResourceGroupPager(scope.group, nil),
			func(page armcompute.SnapshotsClientListByResourceGroupResponse) { keep(page.Value) })
	})
	if err != nil {
		return nil, err
	}
	return slices.SortedFunc(maps.Values(found), func(a, b cloud.Snapshot) int { return cmp.Compare(a.ID, b.ID) }), nil
}
