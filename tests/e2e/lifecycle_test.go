//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/testcluster"
)

const (
	gib = 1 << 30
	// overOneGiB is the least size of a file system that has grown to fill 2 GiB.
	overOneGiB = 1800
)

var xfs = map[string]string{"csi.storage.k8s.io/fstype": "xfs"}

func TestSnapshotIsRestoredIntoALargerClaim(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	s.createClaim(newClaim("source", "berth"))
	node := s.startPod(newPod("source", "", "source")).Spec.NodeName
	before := s.write("source", "/mnt/source/file")
	s.takeSnapshot("backup", "source")
	s.write("source", "/mnt/source/file")

	restored := newClaim("restored", "berth")
	restored.Spec.DataSource, restored.Spec.Resources.Requests = fromSnapshot("backup"), storage("2Gi")
	s.createClaim(restored)
	s.startPod(newPod("restored", node, "restored"))
	s.expectData("restored", "/mnt/restored/file", before)
	if size := s.fileSystemMiB("restored", "/mnt/restored"); size < overOneGiB {
		t.Errorf("the restored file system has %d MiB of a 2 GiB disk", size)
	}

	source := s.disk("source").ID
	s.kubectl("delete", "volumesnapshot", "backup", "--timeout=2m")
	s.eventually(func() error {
		if slices.ContainsFunc(cluster.Cloud.Snapshots(), func(snapshot sim.Snapshot) bool { return snapshot.Source == source }) {
			return fmt.Errorf("the cloud still has a snapshot of %s", source)
		}
		return nil
	})
}

// XFS refuses a second mount of one UUID unless it is told not to check.
func TestCloneMountsBesideItsSource(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	class := s.createClass(xfs)
	s.createClaim(newClaim("source", class))
	node := s.startPod(newPod("source", "", "source")).Spec.NodeName
	original := s.write("source", "/mnt/source/file")

	clone := newClaim("clone", class)
	clone.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "source"}
	s.createClaim(clone)
	s.startPod(newPod("clone", node, "clone"))
	s.expectData("clone", "/mnt/clone/file", original)
	s.write("clone", "/mnt/clone/file")
	s.expectData("source", "/mnt/source/file", original)
}

func TestXFSGrowsInUse(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	s.createClaim(newClaim("data", s.createClass(xfs)))
	s.startPod(newPod("app", "", "data"))
	written := s.write("app", "/mnt/data/file")

	s.kubectl("patch", "pvc", "data", `--patch={"spec": {"resources": {"requests": {"storage": "2Gi"}}}}`)
	s.eventually(func() error {
		if status := s.claim("data").Status; status.Capacity.Storage().Value() != 2*gib {
			return fmt.Errorf("the claim has not grown: %+v", status)
		}
		return nil
	})
	if disk, size := s.disk("data"), s.fileSystemMiB("app", "/mnt/data"); disk.Bytes != 2*gib || size < overOneGiB {
		t.Errorf("the disk has %d bytes and its file system %d MiB, want 2 GiB", disk.Bytes, size)
	}
	s.expectData("app", "/mnt/data/file", written)
}

func TestAttributesClassChangesTheDisk(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	s.createClaim(newClaim("data", "berth"))
	s.startPod(newPod("app", "", "data"))
	written := s.write("app", "/mnt/data/file")
	if s.isPremium(s.disk("data")) {
		t.Fatal("the disk is premium from the start")
	}

	s.kubectl("patch", "pvc", "data", `--patch={"spec": {"volumeAttributesClassName": "berth-premium"}}`)
	if cluster.Kind == testcluster.Azure {
		// Azure changes the SKU only of a disk that is not in use, and the claim says so.
		s.awaitEvent("data", "VolumeModifyFailed", "FailedPrecondition")
		s.deletePod("app")
	}
	s.eventually(func() error {
		if status := s.claim("data").Status; status.CurrentVolumeAttributesClassName == nil {
			return fmt.Errorf("the claim has not changed: %+v", status)
		}
		return nil
	})
	if !s.isPremium(s.disk("data")) {
		t.Error("the claim has changed, but the disk has not")
	}
	if cluster.Kind == testcluster.Azure {
		s.startPod(newPod("app", "", "data"))
	}
	s.expectData("app", "/mnt/data/file", written)
}

func TestExampleAppRuns(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	s.kubectl("apply", "--filename=deploy/examples/app.yaml")
	s.expectHolder("app", s.awaitPod("app", "").Spec.NodeName)
}
