package azure_test

import (
	"os"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
)

func (r *rig) snapshot(name string, source cloud.Volume, parameters cloud.Parameters) cloud.Snapshot {
	r.t.Helper()
	snapshot, err := r.CreateSnapshot(r.ctx, cloud.SnapshotRequest{Name: name, Source: source.ID, Parameters: parameters})
	r.must(err)
	return snapshot
}

// swapData returns the first bytes of the newest disk, and writes others in their place.
func (r *rig) swapData(data string) string {
	r.t.Helper()
	disks := r.sim.Disks()
	file, err := os.OpenFile(disks[len(disks)-1].File, os.O_RDWR, 0)
	r.must(err)
	defer file.Close()
	old := make([]byte, len(data))
	_, err = file.Read(old)
	r.must(err)
	_, err = file.WriteAt([]byte(data), 0)
	r.must(err)
	return string(old)
}

func TestRestoreAndCloneCarryTheDataIntoLargerDisks(t *testing.T) {
	r := newRig(t, rigOptions{})
	request := order("source", 2, nil)
	request.Placements = []cloud.Placement{{Topology: cloud.Topology{zoneLabel: "westeurope-3"}}}
	source := r.create(request)
	r.swapData("before")
	snapshot := r.snapshot("snap", source, cloud.Parameters{"csi.storage.k8s.io/volumesnapshot/name": "nightly", "tags": "of=${volumesnapshot.name}"})
	r.swapData("after!")
	r.wantEqual("snapshot", []any{snapshot.Source, snapshot.Bytes, snapshot.Ready, snapshot.Cluster}, []any{source.ID, 2 * oneGiB, true, "ours"})
	r.wantEqual("stored", []any{r.field(snapshot.ID, "properties.incremental"), r.field(snapshot.ID, "tags.of"), r.field(snapshot.ID, "tags.source_volume_id")},
		[]any{true, "nightly", source.ID})

	restore := order("restored", 3, nil)
	restore.FromSnapshot = snapshot.ID
	r.wantEqual("restored", []any{r.create(restore).Bytes, r.swapData("......")}, []any{3 * oneGiB, "before"})
	clone := order("clone", 1, nil)
	clone.FromVolume, clone.Placements = source.ID, []cloud.Placement{{Topology: cloud.Topology{zoneLabel: "westeurope-1"}}}
	cloned := r.create(clone)
	r.wantEqual("clone", []any{cloned.Bytes, cloned.Reach, r.swapData("......")}, []any{2 * oneGiB, source.Reach, "after!"})

	// A retry needs no source.
	r.must(r.DeleteVolume(r.ctx, source.ID))
	r.wantEqual("retried snapshot", r.snapshot("snap", source, nil).ID, snapshot.ID)
	r.must(r.DeleteSnapshot(r.ctx, snapshot.ID))
	r.must(r.DeleteSnapshot(r.ctx, snapshot.ID))
	r.create(restore)
	restore.Name, clone.Name = "late", "late"
	for _, request := range []cloud.CreateRequest{restore, clone} {
		_, err := r.CreateVolume(r.ctx, request)
		r.wantError(err, cloud.NotFound)
	}
}

func TestSnapshotNameBelongsToOneSourceAndCluster(t *testing.T) {
	r := newRig(t, rigOptions{switches: azuresim.Switches{PageSize: 1}})
	theirs := r.restarted(azure.Options{Options: cloud.Options{Cluster: "theirs"}})
	a, b := r.disk("a"), r.disk("b")
	ofA, ofB, other := r.snapshot("1", a, nil), r.snapshot("2", b, nil), theirs.snapshot("3", a, nil)
	_, err := r.CreateSnapshot(r.ctx, cloud.SnapshotRequest{Name: "1", Source: b.ID})
	r.wantError(err, cloud.AlreadyExists, "another disk")
	_, err = r.CreateSnapshot(r.ctx, cloud.SnapshotRequest{Name: "3", Source: a.ID})
	r.wantError(err, cloud.AlreadyExists, "cluster theirs")
	for source, want := range map[cloud.VolumeID][]cloud.Snapshot{"": {ofA, ofB}, cloud.VolumeID(a.Disk): {ofA, other}} {
		listed, err := r.ListSnapshots(r.ctx, source)
		r.must(err)
		r.wantEqual("snapshots of "+string(source), listed, want)
	}
}

func TestSnapshotParametersReachAzure(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.sim.AddResourceGroup("backups", "vault")
	snapshot := r.snapshot("s", r.disk("a"), cloud.Parameters{
		"incremental": "False", "subscriptionID": "backups", "resourceGroup": "vault", "location": "West Europe",
		"dataAccessAuthMode": "azureactivedirectory", "networkAccessPolicy": "DenyAll", "publicNetworkAccess": "Disabled",
	})
	r.wantEqual("ID", snapshot.ID, "/subscriptions/backups/resourceGroups/vault/providers/Microsoft.Compute/snapshots/s")
	for name, want := range map[string]any{"incremental": nil, "dataAccessAuthMode": "AzureActiveDirectory", "networkAccessPolicy": "DenyAll", "publicNetworkAccess": "Disabled"} {
		r.wantEqual(name, r.field(snapshot.ID, "properties."+name), want)
	}
}

func TestSnapshotIsReadyOnlyOnceCopiedOrWithInstantAccess(t *testing.T) {
	r := newRig(t, rigOptions{switches: azuresim.Switches{CopyTime: time.Hour}})
	class := cloud.Parameters{"skuName": "PremiumV2_LRS"}
	source, restore := r.create(order("a", 1, class)), order("b", 1, class)
	slow := r.snapshot("slow", source, nil)
	restore.FromSnapshot = slow.ID
	_, err := r.CreateVolume(r.ctx, restore)
	r.wantError(err, cloud.Unavailable, "not ready")
	instant := r.snapshot("instant", source, cloud.Parameters{"instantAccessDurationMinutes": "60"})
	r.wantEqual("ready", []bool{slow.Ready, instant.Ready}, []bool{false, true})
	restore.FromSnapshot = "instant"
	r.create(restore)
}

func TestSnapshotForAnotherRegionSurvivesFaultsAndLeavesOneCopy(t *testing.T) {
	r := newRig(t, rigOptions{switches: azuresim.Switches{CopyTime: 100 * time.Millisecond}})
	source := r.create(order("a", 1, cloud.Parameters{"skuName": "PremiumV2_LRS"}))
	r.swapData("data")
	request := cloud.SnapshotRequest{Name: "far", Source: source.ID, Parameters: cloud.Parameters{"location": "northeurope"}}
	r.inject(sim.Fault{Kind: sim.LoseReply, Operation: sim.CreateSnapshot})
	r.inject(sim.Fault{Kind: sim.FailInOperation, Operation: sim.DeleteSnapshot, Times: 1})
	var snapshot cloud.Snapshot
	r.await("the copy", func() bool {
		var err error
		if snapshot, err = r.restarted(azure.Options{}).CreateSnapshot(r.ctx, request); err != nil {
			r.wantError(err, cloud.Uncertain)
		}
		return snapshot.Ready
	})
	r.wantEqual("result", []any{len(r.sim.Snapshots()), r.field(snapshot.ID, "location"), snapshot.Source}, []any{1, "northeurope", source.ID})

	restore := order("b", 1, cloud.Parameters{"skuName": "PremiumV2_LRS"})
	restore.FromSnapshot = snapshot.ID
	_, err := r.CreateVolume(r.ctx, restore)
	r.wantError(err, cloud.Invalid, "northeurope")
	restore.Parameters["location"] = "northeurope"
	r.create(restore)
	r.wantEqual("data", r.swapData("...."), "data")
}

func TestDeletingAnUnfinishedCopyTakesItsStagingSnapshotToo(t *testing.T) {
	for _, sku := range []string{"PremiumV2_LRS", "Premium_LRS"} {
		r := newRig(t, rigOptions{switches: azuresim.Switches{CopyTime: time.Hour}})
		snapshot := r.snapshot("far", r.create(order("a", 1, cloud.Parameters{"skuName": sku})), cloud.Parameters{"location": "northeurope"})
		read, err := r.GetSnapshot(r.ctx, snapshot.ID)
		r.must(err)
		r.wantEqual("snapshot", []any{read.ID, read.Ready}, []any{snapshot.ID, false})
		r.must(r.DeleteSnapshot(r.ctx, snapshot.ID))
		r.wantEqual("snapshots", len(r.sim.Snapshots()), 0)
		_, err = r.GetSnapshot(r.ctx, snapshot.ID)
		r.wantError(err, cloud.NotFound)
	}
}

func TestFailedCopyIsSentAgainEvenIfItsSourceIsGone(t *testing.T) {
	r := newRig(t, rigOptions{})
	source, clone := r.disk("a"), order("b", 1, nil)
	clone.FromVolume = source.ID
	r.inject(sim.Fault{Kind: sim.FailInOperation, Times: 2})
	_, err := r.CreateVolume(r.ctx, clone)
	r.wantError(err, cloud.Uncertain)
	_, err = r.CreateSnapshot(r.ctx, cloud.SnapshotRequest{Name: "s", Source: source.ID})
	r.wantError(err, cloud.Uncertain)
	r.must(r.DeleteVolume(r.ctx, source.ID))
	r.wantEqual("trouble and readiness", []any{r.create(clone).Trouble, r.snapshot("s", source, nil).Ready}, []any{"", true})
}

func TestSnapshotStaysInTheEdgeZoneUnlessItGoesToAnotherRegion(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.configure(map[string]any{"extendedLocationName": "losangeles"})
	r = r.restarted(azure.Options{})
	a := r.disk("a")
	near, far := r.snapshot("near", a, nil), r.snapshot("far", a, cloud.Parameters{"location": "northeurope"})
	const name = "extendedLocation.name"
	r.wantEqual("edge zones", []any{r.field(a.ID, name), r.field(near.ID, name), r.field(far.ID, name), r.field(far.ID, "location")},
		[]any{"losangeles", "losangeles", nil, "northeurope"})
}
