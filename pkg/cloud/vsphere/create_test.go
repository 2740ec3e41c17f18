package vsphere_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

func TestNewDiskIsProtectedTaggedAndRegistered(t *testing.T) {
	l := newLab(t)
	wanted := request("pvc-1", "mkfsOptions", "-m 1", "csi.storage.k8s.io/pv/name", "pvc-1", "csi.storage.k8s.io/pvc/name", "data")
	wanted.Size.Required = 5*mib + 1
	volume := of(l.CreateVolume(l.ctx, wanted)).must(t)

	equal(t, "size", volume.Bytes, 6*mib)
	equal(t, "type", volume.Context["type"], "vSphere CNS Block Volume")
	equal(t, "mkfsOptions", volume.Context["mkfsOptions"], "-m 1")
	info := l.info(volume.Disk)
	equal(t, "name", info.Name, "pvc-1")
	equal(t, "keepAfterDeleteVm", info.KeepAfterDeleteVM, true)
	equal(t, "format", info.Provisioning, "thin")
	equal(t, "cluster after a restart", of(l.another().GetVolume(l.ctx, volume.ID)).must(t).Cluster, "blue")
	l.waitUntil("the disk is in CNS", func() bool { return l.info(volume.Disk).InCNS })

	check(t, l.DeleteVolume(l.ctx, volume.ID))
	equal(t, "disks", len(l.vc.Disks()), 0)
	equal(t, "records", l.records.count(), 0)
}

func TestVolumesWorkWhileCNSIsDown(t *testing.T) {
	l := newLab(t)
	l.vc.SetCNSDown(true)
	volume := l.create("pvc-1")
	l.attach(l.vms[0], volume.ID).must(t)
	l.detach(l.vms[0], volume.ID).must(t)
	check(t, l.DeleteVolume(l.ctx, volume.ID))
	equal(t, "disks", len(l.vc.Disks()), 0)
}

func TestDiskFormats(t *testing.T) {
	l := newLab(t)
	for format, want := range map[string]string{"Thin": "thin", "zeroedthick": "lazyZeroedThick", "EagerZeroedThick": "eagerZeroedThick"} {
		equal(t, format, l.info(l.create(format, "DiskFormat", format).Disk).Provisioning, want)
	}
}

func TestBadRequestsMakeNoCall(t *testing.T) {
	l := newLab(t)
	try := func(r cloud.CreateRequest) outcome[cloud.Volume] { return of(l.CreateVolume(l.ctx, r)) }
	try(request("a", "datastore", "/Lab/Pod1/ds-08", "diskformat", "zeroedthink")).fails(t, cloud.Invalid, `did you mean "zeroedthick"`, "thin, zeroedthick, eagerzeroedthick")
	try(request("a", "storagepolicynam", "gold")).fails(t, cloud.Invalid, `"storagepolicyname"`)
	try(request("a", "iopslimit-migrationparam", "5")).fails(t, cloud.Invalid, "storage policy")
	try(request("a", "datastore", "x", "datastoreurl", "y")).fails(t, cloud.Invalid, "remove one")
	try(request("a", "mkfsOptions", "/dev/sda")).fails(t, cloud.Invalid, "mkfsOptions")
	try(cloud.CreateRequest{Name: "a", Shared: true}).fails(t, cloud.Invalid, "file shares")
	try(cloud.CreateRequest{Name: "a", Mutable: cloud.Parameters{"diskformat": "thin"}}).fails(t, cloud.Invalid, "storagepolicyname")
	try(cloud.CreateRequest{Name: "a", Size: cloud.SizeRange{Required: 63 << 40}}).fails(t, cloud.OutOfRange, "62 TiB")
	try(cloud.CreateRequest{Name: "a", Size: cloud.SizeRange{Required: mib + 1, Limit: mib + 2}}).fails(t, cloud.OutOfRange)
	of(l.GetVolume(l.ctx, "file:6a1c")).fails(t, cloud.Invalid, "vSAN file share")
	of(l.GetVolume(l.ctx, "nonsense")).fails(t, cloud.NotFound)
	check(t, l.DeleteVolume(l.ctx, "nonsense"))
	equal(t, "calls", l.vc.Calls().Counts().Total(), 0)
}

func TestRepeatedCreateGivesTheSameDiskOrRefuses(t *testing.T) {
	l := newLab(t)
	l.addDatastore(vcsim.DatastoreSpec{Name: "other", Bytes: gib})
	name := "a name/with ümlauts " + strings.Repeat("x", 100)
	first := l.create(name)
	for _, d := range []driver{l.driver, l.another(), l.another(withoutRecords)} {
		equal(t, "volume", d.create(name).ID, first.ID)
		larger := request(name)
		larger.Size.Required *= 2
		of(d.CreateVolume(l.ctx, larger)).fails(t, cloud.AlreadyExists, string(first.ID))
		of(d.CreateVolume(l.ctx, request(name, "datastore", "other"))).fails(t, cloud.AlreadyExists)
	}
	equal(t, "disks", len(l.vc.Disks()), 1)
	if l.create(name+"y").ID == first.ID {
		t.Error("two long names were shortened to one")
	}
}

func TestImpatientRetriesMakeOneDisk(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, DiskTime: 400 * time.Millisecond}, vcsim.Settings{})
	l.waitUntil("a try succeeds", func() bool {
		ctx, cancel := context.WithTimeout(l.ctx, 100*time.Millisecond)
		defer cancel()
		_, err := l.CreateVolume(ctx, request("pvc-1"))
		if err != nil {
			wantError(t, err, cloud.Uncertain)
		}
		return err == nil
	})
	equal(t, "creates sent", l.callsOf("CreateDisk_Task"), 1)
	equal(t, "disks", len(l.vc.Disks()), 1)
}

func TestCreateAfterAKillWaitsForTheRunningTask(t *testing.T) {
	for name, options := range map[string][]option{"with records": nil, "without records": {withoutRecords}} {
		t.Run(name, func(t *testing.T) {
			l := newLabWith(t, sim.Options{VMs: 1, DiskTime: 500 * time.Millisecond}, vcsim.Settings{})
			l.vc.SetCatalogueLag(time.Hour)
			victim := l.another(options...)
			l.kill(victim, func() { _, _ = victim.CreateVolume(l.ctx, request("pvc-1")) })
			// The retry would now choose another datastore.
			l.addDatastore(vcsim.DatastoreSpec{Name: "roomier", Bytes: 200 << 40})

			volume := l.another(options...).create("pvc-1")
			equal(t, "datastore", l.info(volume.Disk).Datastore, vcsim.SharedDatastore)
			equal(t, "creates sent", l.callsOf("CreateDisk_Task"), 1)
		})
	}
}

func TestCloneAfterAKillWaitsForTheTaskOnEitherDatastore(t *testing.T) {
	for _, onSource := range []bool{false, true} {
		t.Run(fmt.Sprint("on the source's: ", onSource), func(t *testing.T) {
			l := newLabWith(t, sim.Options{VMs: 1, DiskTime: time.Second}, vcsim.Settings{CloneTaskOnSource: onSource})
			l.addDatastore(vcsim.DatastoreSpec{Name: "other"})
			clone := request("clone", "datastore", "other")
			clone.FromVolume = cloud.VolumeID(of(l.vc.CreateDisk("source", 8*mib, l.vms[0].ID)).must(t).ID)
			victim := l.another()
			l.kill(victim, func() { _, _ = victim.CreateVolume(l.ctx, clone) })
			of(l.CreateVolume(l.ctx, clone)).must(t)
			equal(t, "clones sent", l.callsOf("CloneVStorageObject_Task"), 1)
		})
	}
}

func TestOverlappingControllersHandOutOneDisk(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, DiskTime: 20 * time.Millisecond}, vcsim.Settings{})
	controllers := []driver{l.another(withoutRecords), l.another(withoutRecords), l.another(withoutRecords)}
	const names = 8
	var got [names][3]cloud.VolumeID
	var running sync.WaitGroup
	for name := range names {
		for i, d := range controllers {
			running.Go(func() {
				for range 20 {
					if volume, err := d.CreateVolume(l.ctx, request(fmt.Sprint("pvc-", name))); err == nil {
						got[name][i] = volume.ID
						return
					}
				}
			})
		}
	}
	running.Wait()
	for _, ids := range got {
		sameItems(t, "volumes handed out", ids[:], ids[0], ids[0], ids[0])
		l.info(cloud.DiskID(ids[0]))
	}
	equal(t, "disks", len(l.vc.Disks()), names)
}

func TestRequestThatLandsLateLeavesNoSecondDisk(t *testing.T) {
	l := newLab(t)
	slow := l.another(withoutRecords)
	l.vc.Faults().Inject(sim.Fault{Kind: sim.Delay, Operation: sim.CreateDisk, Times: 1, Delay: time.Second})
	late := make(chan outcome[cloud.Volume])
	go func() { late <- of(slow.CreateVolume(l.ctx, request("pvc-1"))) }()
	l.waitUntil("the request is on its way", func() bool { return l.vc.Faults().Struck(sim.Delay) == 1 })

	volume := l.create("pvc-1")
	equal(t, "the late controller's volume", (<-late).must(t).ID, volume.ID)
	equal(t, "disks", len(l.vc.Disks()), 1)
}

func TestCreateUnderFaultsEndsWithOneDisk(t *testing.T) {
	l := newLab(t)
	kinds := []sim.FaultKind{sim.LoseReply, sim.ServerError, sim.Throttle, sim.FailInOperation, sim.Preempt, sim.Preempt, sim.Preempt, sim.ExpireLogin, sim.Refuse}
	for i, kind := range kinds {
		name := fmt.Sprint("pvc-", i)
		l.vc.Faults().Inject(sim.Fault{Kind: kind, Operation: sim.CreateDisk, Times: 1})
		_, err := l.CreateVolume(l.ctx, request(name))
		if made := len(l.vc.Disks()) > i; made && err != nil && cloud.KindOf(err) != cloud.Uncertain {
			t.Errorf("%s: a final error, though the disk exists: %v", kind, err)
		}
		l.create(name)
		equal(t, string(kind)+": disks", len(l.vc.Disks()), i+1)
	}
}

func TestFailedCheckOfANewDisksTagsDoesNotLoseTheDisk(t *testing.T) {
	l := newLab(t)
	l.vc.Faults().Inject(sim.Fault{Kind: sim.ServerError, Operation: sim.ReadDisk, Times: 1})
	l.vc.Faults().Inject(sim.Fault{Kind: sim.Refuse, Operation: sim.UpdateDisk})
	l.create("pvc-1")
	equal(t, "refused writes of the tags", l.vc.Faults().Struck(sim.Refuse), 1)
	equal(t, "disks", len(l.vc.Disks()), 1)
}

func TestErrorIsNotFinalWhileADiskMayExist(t *testing.T) {
	l := newLab(t)
	l.create("pvc-1")
	l.vc.Faults().Inject(sim.Fault{Kind: sim.Refuse})
	of(l.another().CreateVolume(l.ctx, request("pvc-1"))).fails(t, cloud.Uncertain)
	of(l.another().CreateVolume(l.ctx, request("pvc-2"))).fails(t, cloud.Denied)
}

func TestNothingIsMadeWithoutItsRecord(t *testing.T) {
	l := newLab(t)
	l.records.setDown(errors.New("no route"))
	of(l.CreateVolume(l.ctx, request("pvc-1"))).fails(t, cloud.Unavailable, "no route", "Kubernetes API")
	equal(t, "writes", l.vc.Calls().Counts().Writes(), 0)
}

func TestOldIntentsAreSwept(t *testing.T) {
	l := newLab(t)
	old := fmt.Sprintf(`{"vCenter":"gone","datastore":"ds:///gone/","written":%q}`, time.Now().Add(-25*time.Hour).Format(time.RFC3339))
	of(l.records.Add(l.ctx, vsphere.CreateRecord, "blue/abandoned", old)).must(t)
	l.create("pvc-1")
	l.waitUntil("only the new intent is left", func() bool { return l.records.count() == 1 })
	equal(t, "the old intent", of(l.records.Get(l.ctx, vsphere.CreateRecord, "blue/abandoned")).must(t), "")
}

func TestClustersThatShareAConfigKeepApart(t *testing.T) {
	l := newLab(t)
	config := l.withConfig("[Global]\ncluster-id = \"same\"\n" + l.vc.ConfigSection())
	blue, green := l.another(config), l.another(config, inCluster("green"), withoutRecords)
	foreign := of(l.vc.CreateDisk("pvc-1", 8*mib, l.vms[0].ID)).must(t)

	blues, greens := blue.create("pvc-1"), green.create("pvc-1")
	equal(t, "blue's retry", blue.create("pvc-1").ID, blues.ID)
	equal(t, "disks", len(l.vc.Disks()), 3)
	sameItems(t, "blue's volumes", blue.listed(), blues.ID)
	sameItems(t, "green's volumes", green.listed(), greens.ID)

	snapshot := of(blue.CreateSnapshot(l.ctx, cloud.SnapshotRequest{Name: "snap", Source: blues.ID})).must(t)
	equal(t, "green's snapshots", len(of(green.ListSnapshots(l.ctx, "")).must(t)), 0)
	restore := request("restored")
	restore.FromSnapshot = snapshot.ID
	restored := of(green.CreateVolume(l.ctx, restore)).must(t)
	sameItems(t, "blue's volumes after green restored its snapshot", l.another().listed(), blues.ID)
	sameItems(t, "green's volumes", green.listed(), greens.ID, restored.ID)

	check(t, green.DeleteVolume(l.ctx, greens.ID))
	l.info(blues.Disk)
	l.info(foreign.ID)
}

func TestWarmCreateCostsTheSameWithManyNodes(t *testing.T) {
	for _, nodes := range []int{3, 1000} {
		t.Run(fmt.Sprint(nodes), func(t *testing.T) {
			l := newLabWith(t, sim.Options{VMs: nodes}, vcsim.Settings{})
			l.addDatastore(vcsim.DatastoreSpec{Name: "second"})
			of(l.vc.AddPolicy("gold", vcsim.SharedDatastore, "second")).must(t)
			placement := cloud.Placement{Nodes: []cloud.NodeID{"42000000-0000-4000-8000-00000000dead"}}
			for _, vm := range l.vms {
				placement.Nodes = append(placement.Nodes, vm.NodeID)
			}
			create := func(name string) int {
				wanted := request(name, "storagepolicyname", "gold")
				wanted.Placements = []cloud.Placement{placement}
				l.vc.Calls().Reset()
				volume := of(l.CreateVolume(l.ctx, wanted)).must(t)
				l.waitUntil("the disk is in CNS", func() bool { return l.info(volume.Disk).InCNS })
				return l.vc.Calls().Counts().Total()
			}
			cold, warm := create("cold"), create("warm")
			t.Logf("round trips: %d cold, %d warm", cold, warm)
			if cold > 50 || warm > 10 {
				t.Errorf("%d round trips when cold, and %d when warm: %v", cold, warm, l.vc.Calls().Counts())
			}
		})
	}
}
