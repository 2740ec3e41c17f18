// Package contract checks that a back end keeps the contract in pkg/cloud. It runs
// against both simulators, or with -cloud and -cloud-config against a real cloud.
// It touches only disks and snapshots that it makes itself, and deletes them.
package contract

import (
	"context"
	"crypto/rand"
	"flag"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/pkg/cloud"
)

const gib = 1 << 30

var (
	cloudName  = flag.String("cloud", "", "azure or vsphere (default: both)")
	configFile = flag.String("cloud-config", "", "config of a real cloud (default: a simulator's)")
	nodeID     = flag.String("node-id", "", "node ID of a real VM to attach disks to (default: none is attached)")
)

// subject is a back end, under a cluster tag that nothing else has.
type subject struct {
	cloud.Backend
	*testing.T
	cluster cloud.ClusterID
	node    cloud.NodeID
	places  []cloud.Placement
}

func TestContract(t *testing.T) {
	kinds := slices.DeleteFunc(clouds.All(), func(kind clouds.Kind) bool { return *cloudName != "" && kind.Name != *cloudName })
	if len(kinds) == 0 || (*configFile != "" && len(kinds) != 1) {
		t.Fatal("-cloud must be azure or vsphere, and is required with -cloud-config")
	}
	for _, kind := range kinds {
		t.Run(kind.Name, func(t *testing.T) {
			s := open(t, kind)
			run := func(name string, check func(subject)) {
				t.Run(name, func(t *testing.T) { check(subject{s.Backend, t, s.cluster, s.node, s.places}) })
			}
			run("one disk per name", subject.oneDiskPerName)
			run("deleted disk is not found", subject.deletedDiskIsNotFound)
			run("attach and detach in one change", subject.attachAndDetachInOneChange)
			run("snapshot, restore and clone", subject.snapshotRestoreAndClone)
			run("disks grow and never shrink", subject.disksGrowAndNeverShrink)
		})
	}
}

func open(t *testing.T, kind clouds.Kind) subject {
	s := subject{T: t, cluster: cloud.ClusterID("berth-test-" + strings.ToLower(rand.Text()[:8])), node: cloud.NodeID(*nodeID)}
	config := *configFile
	if config == "" {
		simulated, err := kind.Start(sim.Options{Dir: t.TempDir(), VMs: 2, Zones: 2, Speedup: 1000})
		s.must(err)
		t.Cleanup(func() { s.must(simulated.Close()) })
		config, s.node = simulated.ConfigFile(), simulated.VMs()[1].NodeID
	}
	backend, err := kind.Open(t.Context(), cloud.Options{Config: cloud.ConfigFile(config), Cluster: s.cluster})
	s.must(err)
	t.Cleanup(func() { s.must(backend.Close(context.Background())) })
	s.Backend = backend
	t.Logf("disks and snapshots are tagged %s", s.cluster)
	if s.node != "" {
		ref, err := s.FindVM(t.Context(), s.node)
		s.must(err)
		topology, err := s.Topology(t.Context(), ref)
		s.must(err)
		s.places = []cloud.Placement{{Topology: topology, Nodes: []cloud.NodeID{s.node}}}
	}
	return s
}

func (s subject) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s subject) wantKind(err error, want cloud.Kind) {
	s.Helper()
	if err == nil || cloud.KindOf(err) != want {
		s.Fatalf("got %v (kind %d), want kind %d", err, cloud.KindOf(err), want)
	}
}

func (s subject) request(name string, bytes int64) cloud.CreateRequest {
	return cloud.CreateRequest{Name: string(s.cluster) + "-" + name, Size: cloud.SizeRange{Required: bytes}, Placements: s.places}
}

func (s subject) create(request cloud.CreateRequest) cloud.Volume {
	s.Helper()
	volume, err := s.CreateVolume(s.Context(), request)
	s.must(err)
	s.Cleanup(func() {
		if err := s.DeleteVolume(context.Background(), volume.ID); cloud.KindOf(err) != cloud.NotFound {
			s.must(err)
		}
	})
	if volume.Bytes < request.Size.Required {
		s.Fatalf("made %d bytes of %d", volume.Bytes, request.Size.Required)
	}
	return volume
}

func (s subject) get(id cloud.VolumeID) cloud.Volume {
	s.Helper()
	volume, err := s.GetVolume(s.Context(), id)
	s.must(err)
	return volume
}

func (s subject) oneDiskPerName() {
	volume := s.create(s.request("once", gib))
	if again := s.create(s.request("once", gib)); again.ID != volume.ID {
		s.Fatalf("made %s and %s", volume.ID, again.ID)
	}
	_, err := s.CreateVolume(s.Context(), s.request("once", 2*gib))
	s.wantKind(err, cloud.AlreadyExists)
	if read := s.get(volume.ID); read.Cluster != s.cluster || read.Disk != volume.Disk || len(read.Holders) > 0 {
		s.Fatalf("read %+v", read)
	}
	listed, err := s.ListVolumes(s.Context(), []cloud.VolumeID{volume.ID})
	s.must(err)
	if len(listed) != 1 || listed[0].Disk != volume.Disk {
		s.Fatalf("listed %+v", listed)
	}
}

func (s subject) deletedDiskIsNotFound() {
	volume := s.create(s.request("deleted", gib))
	s.must(s.DeleteVolume(s.Context(), volume.ID))
	_, err := s.GetVolume(s.Context(), volume.ID)
	s.wantKind(err, cloud.NotFound)
}

func (s subject) attachAndDetachInOneChange() {
	if s.node == "" {
		s.Skip("needs -node-id")
	}
	first, second := s.create(s.request("first", gib)), s.create(s.request("second", gib))
	ref, err := s.FindVM(s.Context(), s.node)
	s.must(err)
	before, err := s.GetVM(s.Context(), ref)
	s.must(err)
	s.must(before.Unfit)
	s.Cleanup(func() { s.change(ref, nil, first, second) })

	s.change(ref, []cloud.Volume{first})
	s.wantKind(s.DeleteVolume(s.Context(), first.ID), cloud.Precondition)
	after := s.change(ref, []cloud.Volume{second}, first)
	if len(s.get(first.ID).Holders) > 0 || !slices.Equal(s.get(second.ID).Holders, []cloud.VMID{ref.ID}) {
		s.Fatalf("holders: %v and %v", s.get(first.ID).Holders, s.get(second.ID).Holders)
	}
	if len(after.Disks) != len(before.Disks)+1 || after.FreeSlots != before.FreeSlots-1 {
		s.Fatalf("the VM went from %+v to %+v", before, after)
	}
}

// change attaches some volumes, and detaches those of the others that the VM has.
func (s subject) change(ref cloud.VMRef, attach []cloud.Volume, detach ...cloud.Volume) cloud.VM {
	ctx := context.Background() // It runs in a clean-up too.
	var change cloud.DiskChange
	for _, volume := range attach {
		attachment, err := s.PrepareAttach(ctx, cloud.AttachRequest{Volume: volume.ID, Context: volume.Context})
		s.must(err)
		change.Attach = append(change.Attach, attachment)
	}
	edit, err := s.EditVM(ctx, ref)
	s.must(err)
	for _, disk := range edit.VM().Disks {
		if slices.ContainsFunc(detach, func(volume cloud.Volume) bool { return volume.Disk == disk.Disk }) {
			change.Detach = append(change.Detach, disk.Disk)
		}
	}
	if len(change.Attach)+len(change.Detach) == 0 {
		return edit.VM()
	}
	after, err := edit.Apply(ctx, change)
	s.must(err)
	return after
}

func (s subject) snapshotRestoreAndClone() {
	snapshots, source := s.Backend.(cloud.Snapshotter), s.create(s.request("source", gib))
	request := cloud.SnapshotRequest{Name: string(s.cluster) + "-snapshot", Source: source.ID}
	snapshot, err := snapshots.CreateSnapshot(s.Context(), request)
	s.must(err)
	s.Cleanup(func() {
		s.must(snapshots.DeleteSnapshot(context.Background(), snapshot.ID))
		_, err := snapshots.GetSnapshot(context.Background(), snapshot.ID)
		s.wantKind(err, cloud.NotFound)
	})
	for pause := time.Millisecond; ; pause = min(2*pause, 10*time.Second) {
		again, err := snapshots.CreateSnapshot(s.Context(), request)
		s.must(err)
		if again.ID != snapshot.ID {
			s.Fatalf("took %s and %s", snapshot.ID, again.ID)
		}
		if again.Ready {
			break
		}
		time.Sleep(pause)
	}
	restore, clone := s.request("restored", 2*gib), s.request("clone", gib)
	restore.FromSnapshot, clone.FromVolume = snapshot.ID, source.ID
	if restored, cloned := s.create(restore), s.create(clone); restored.Disk == source.Disk || cloned.Disk == source.Disk {
		s.Fatal("a copy is the source itself")
	}
}

func (s subject) disksGrowAndNeverShrink() {
	volume := s.create(s.request("growing", gib))
	for _, required := range []int64{2 * gib, gib} {
		bytes, err := s.Backend.(cloud.Expander).ExpandVolume(s.Context(), volume.ID, cloud.SizeRange{Required: required})
		s.must(err)
		if read := s.get(volume.ID).Bytes; bytes != 2*gib || read != 2*gib {
			s.Fatalf("asked for %d: reported %d, read %d", required, bytes, read)
		}
	}
}
