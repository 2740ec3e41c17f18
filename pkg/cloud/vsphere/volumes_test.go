package vsphere_test

import (
	"bytes"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

func (d driver) copyOf(name string, volume cloud.VolumeID, snapshot cloud.SnapshotID, size int64) outcome[cloud.Volume] {
	return of(d.CreateVolume(d.ctx, cloud.CreateRequest{Name: name, FromVolume: volume, FromSnapshot: snapshot, Size: cloud.SizeRange{Required: size}}))
}

func (d driver) snapshot(name string, source cloud.VolumeID) outcome[cloud.Snapshot] {
	return of(d.CreateSnapshot(d.ctx, cloud.SnapshotRequest{Name: name, Source: source}))
}

func (l *lab) write(id cloud.DiskID, data string) {
	file := of(os.OpenFile(l.info(id).File, os.O_WRONLY, 0)).must(l.t)
	of(file.WriteString(data)).must(l.t)
	check(l.t, file.Close())
}

func (l *lab) wantCopy(volume cloud.Volume, name, data string, size int64) {
	l.t.Helper()
	info := l.info(volume.Disk)
	equal(l.t, "name, sizes and protection", fmt.Sprint(info.Name, info.Bytes, volume.Bytes, info.KeepAfterDeleteVM), fmt.Sprint(name, size, size, true))
	if !bytes.HasPrefix(of(os.ReadFile(info.File)).must(l.t), []byte(data)) {
		l.t.Errorf("%s does not start with %q", name, data)
	}
}

func TestNotFoundNeedsAnAnswerFromEveryDatastore(t *testing.T) {
	l := newLab(t)
	l.vc.SetCatalogueLag(time.Hour)
	l.addDatastore(vcsim.DatastoreSpec{Name: "other"})
	volume := l.create("pvc-1", "datastore", "other")
	equal(t, "a disk that the catalog lacks", of(l.another().GetVolume(l.ctx, volume.ID)).must(t).Name, "pvc-1")

	for fault, kind := range map[sim.FaultKind]cloud.Kind{sim.ServerError: cloud.Unavailable, sim.Refuse: cloud.Denied} {
		remove := l.vc.Faults().Inject(sim.Fault{Kind: fault, Operation: sim.ReadDisk})
		wantError(t, l.another().DeleteVolume(l.ctx, volume.ID), kind)
		remove()
	}
	check(t, l.vc.SetDatastoreState("other", vcsim.DatastoreState{Inaccessible: true}))
	wantError(t, l.another().DeleteVolume(l.ctx, volume.ID), cloud.Unavailable, "other")
	if listed := of(l.ListVolumes(l.ctx, nil)).must(t); len(listed) != 1 || listed[0].Trouble == "" {
		t.Errorf("a disk on a datastore that is down is listed as %+v", listed)
	}
	check(t, l.vc.SetDatastoreState("other", vcsim.DatastoreState{}))

	l.vc.SetCatalogueLag(0)
	check(t, l.vc.SetPrivilegeOn("other", vcsim.FileManagement, false))
	wantError(t, l.DeleteVolume(l.ctx, volume.ID), cloud.Denied, vcsim.FileManagement)
	wantError(t, l.another().DeleteVolume(l.ctx, volume.ID), cloud.Denied, vcsim.FileManagement)
	of(l.GetVolume(l.ctx, "0b0e4b1c-0000-4000-8000-000000000000")).fails(t, cloud.NotFound)
}

func TestSilentCatalogDoesNotProveADiskGone(t *testing.T) {
	l := newLab(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "other"})
	outOfReach, inReach := l.create("pvc-1", "datastore", "other"), l.create("pvc-2", "datastore", vcsim.SharedDatastore)
	check(t, l.vc.SetPrivilegeOn("other", vcsim.FileManagement, false))
	l.vc.SetCatalogueDown(true)
	d := l.another()
	wantError(t, d.DeleteVolume(l.ctx, outOfReach.ID), cloud.Unavailable, "catalog")
	check(t, d.DeleteVolume(l.ctx, inReach.ID))
	equal(t, "disks", len(l.vc.Disks()), 1)
}

func TestListMakesNoCallPerDisk(t *testing.T) {
	l := newLab(t)
	l.vc.SetCatalogueLag(0)
	own := l.create("pvc-1")
	l.attach(l.vms[1], own.ID).must(t)
	check(t, l.Close(l.ctx))
	known := l.disks(60)
	for i := range 30 {
		known = append(known, cloud.VolumeID(of(l.vc.CreateVMDK(vcsim.SharedDatastore, fmt.Sprintf("kubevols/%d.vmdk", i), mib)).must(t).ID))
	}
	l.vc.Calls().Reset()
	volumes := of(l.another().ListVolumes(l.ctx, append(known[10:], known[10], "nonsense"))).must(t)
	equal(t, "volumes", len(volumes), 81)
	for _, volume := range volumes {
		if (volume.ID == own.ID) != (len(volume.Holders) == 1 && volume.Cluster == "blue") {
			t.Errorf("listed %+v", volume)
		}
	}
	if calls := l.vc.Calls().Counts(); calls.Total() > 30 {
		t.Errorf("%d calls: %v", calls.Total(), calls)
	}
}

func TestDeleteUnderFaultsSucceedsOnlyIfTheDiskIsGone(t *testing.T) {
	l := newLab(t)
	for _, kind := range []sim.FaultKind{sim.LoseReply, sim.ServerError, sim.FailInOperation, sim.Preempt, sim.Preempt, sim.Refuse} {
		volume := l.disks(1)[0]
		l.vc.Faults().Inject(sim.Fault{Kind: kind, Operation: sim.DeleteDisk, Times: 1})
		if err := l.DeleteVolume(l.ctx, volume); err == nil && len(l.vc.Disks()) > 0 {
			t.Errorf("%s: success, but the disk is there", kind)
		}
		check(t, l.DeleteVolume(l.ctx, volume))
		equal(t, "disks", len(l.vc.Disks()), 0)
	}
}

func TestExpandOfflineAndOnline(t *testing.T) {
	l := newLab(t)
	volume := l.disks(1)[0]
	expand := func(size cloud.SizeRange) outcome[int64] { return of(l.ExpandVolume(l.ctx, volume, size)) }
	equal(t, "offline", expand(cloud.SizeRange{Required: 2*mib - 1}).must(t), 2*mib)
	l.attach(l.vms[0], volume).must(t)
	equal(t, "online", expand(cloud.SizeRange{Required: 4 * mib}).must(t), 4*mib)
	equal(t, "asked for less", expand(cloud.SizeRange{Required: mib}).must(t), 4*mib)
	expand(cloud.SizeRange{Required: mib, Limit: 2 * mib}).fails(t, cloud.OutOfRange)
	l.vc.Faults().Inject(sim.Fault{Kind: sim.FailInOperation, Operation: sim.UpdateDisk})
	if expand(cloud.SizeRange{Required: 8 * mib}).err == nil {
		t.Error("a failed task was taken for success")
	}
	equal(t, "true size", l.info(cloud.DiskID(volume)).Bytes, 4*mib)
}

func TestSnapshotLifeCycle(t *testing.T) {
	l := newLab(t)
	l.vc.SetCatalogueLag(time.Hour)
	volume, other := l.create("pvc-1"), l.disks(1)[0]
	taken := l.snapshot("snap-1", volume.ID).must(t)
	equal(t, "ID", taken.ID, l.vc.Snapshots()[0].ID)
	equal(t, "snapshot", fmt.Sprint(taken.Source, taken.Bytes, taken.Ready, taken.Cluster), fmt.Sprint(volume.ID, volume.Bytes, true, cloud.ClusterID("blue")))
	equal(t, "a retry without records", l.another(withoutRecords).snapshot("snap-1", volume.ID).must(t).ID, taken.ID)
	l.another().snapshot("snap-1", other).fails(t, cloud.AlreadyExists, string(volume.ID))
	equal(t, "get", of(l.GetSnapshot(l.ctx, taken.ID)).must(t).ID, taken.ID)

	for _, name := range []string{"a", "b", "c"} {
		l.snapshot(name, other).must(t)
	}
	l.snapshot("d", other).fails(t, cloud.Exhausted, "global-max-snapshots-per-block-volume")
	equal(t, "snapshots of the cluster", len(of(l.another().ListSnapshots(l.ctx, "")).must(t)), 4)
	equal(t, "snapshots of the volume", len(of(l.ListSnapshots(l.ctx, volume.ID)).must(t)), 1)
	of(l.CreateSnapshot(l.ctx, cloud.SnapshotRequest{Name: "x", Source: volume.ID, Parameters: cloud.Parameters{"speed": "1"}})).fails(t, cloud.Invalid, "speed")

	for _, id := range []cloud.SnapshotID{taken.ID, taken.ID, "nonsense"} {
		check(t, l.DeleteSnapshot(l.ctx, id))
		of(l.GetSnapshot(l.ctx, id)).fails(t, cloud.NotFound)
	}
	equal(t, "snapshots", len(l.vc.Snapshots()), 3)
	l.copyOf("restored", "", taken.ID, 0).fails(t, cloud.NotFound)
}

func TestSnapshotsKeepTheirVolumeFromDeleteAndExpand(t *testing.T) {
	l := newLab(t)
	volume, victim := l.create("pvc-1"), l.another()
	// The snapshot is still being taken when the delete comes.
	l.vc.Faults().Inject(sim.Fault{Kind: sim.SlowOperation, Operation: sim.CreateSnapshot, Delay: 500 * time.Millisecond})
	l.waitUntil("the disk is in CNS", func() bool { return l.info(volume.Disk).InCNS })
	l.kill(victim, func() { victim.snapshot("nightly", volume.ID) })

	wantError(t, l.DeleteVolume(l.ctx, volume.ID), cloud.Precondition, "nightly")
	taken := l.snapshot("nightly", volume.ID).must(t)
	of(l.ExpandVolume(l.ctx, volume.ID, cloud.SizeRange{Required: gib})).fails(t, cloud.Precondition, "nightly", string(taken.ID))
	equal(t, "snapshots", len(l.vc.Snapshots()), 1)
	check(t, l.DeleteSnapshot(l.ctx, taken.ID))
	check(t, l.DeleteVolume(l.ctx, volume.ID))
	equal(t, "records", l.records.count(), 0)
}

func TestRestoreAndCloneCarryTheData(t *testing.T) {
	l := newLab(t)
	source := l.create("source")
	l.write(source.Disk, "then")
	snapshot := l.snapshot("snap", source.ID).must(t)
	l.write(source.Disk, "now")
	l.addDatastore(vcsim.DatastoreSpec{Name: "roomier", Bytes: 200 << 40})
	d := l.another()

	restored := d.copyOf("restored", "", snapshot.ID, 16*mib).must(t)
	l.wantCopy(restored, "restored", "then", 16*mib)
	clone := d.copyOf("clone", source.ID, "", 0).must(t)
	l.wantCopy(clone, "clone", "now", 8*mib)
	equal(t, "the clone's datastore", l.info(clone.Disk).Datastore, "roomier")
	d.copyOf("small", source.ID, "", mib).fails(t, cloud.OutOfRange, "8 MiB")
	d.copyOf("clone", "", snapshot.ID, 0).fails(t, cloud.AlreadyExists)
	of(d.CreateVolume(l.ctx, cloud.CreateRequest{Name: "elsewhere", FromSnapshot: snapshot.ID, Parameters: cloud.Parameters{"datastore": "roomier"}})).
		fails(t, cloud.Exhausted, "a restore stays on its datastore")

	check(t, d.DeleteSnapshot(l.ctx, snapshot.ID))
	equal(t, "a retry after the snapshot has gone", l.another(withoutRecords).copyOf("restored", "", snapshot.ID, 16*mib).must(t).ID, restored.ID)
}

func TestInterruptedRestoreIsFinishedByTheRetry(t *testing.T) {
	l := newLab(t)
	source := l.create("source")
	l.write(source.Disk, "data")
	snapshot := l.snapshot("snap", source.ID).must(t)
	remove := l.vc.Faults().Inject(sim.Fault{Kind: sim.Refuse, Operation: sim.UpdateDisk})
	l.copyOf("restored", "", snapshot.ID, 16*mib).fails(t, cloud.Uncertain)
	equal(t, "volumes, with the unfinished one", len(l.another().listed()), 2)
	remove()

	l.wantCopy(l.another(withoutRecords).copyOf("restored", "", snapshot.ID, 16*mib).must(t), "restored", "data", 16*mib)
	equal(t, "disks", len(l.vc.Disks()), 2)
}
