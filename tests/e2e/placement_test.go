//go:build e2e

package e2e

import (
	"fmt"
	"path"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/component-helpers/storage/volume"

	"github.com/berth-csi/berth/internal/binder"
	"github.com/berth-csi/berth/internal/testcluster"
)

func TestOnlyTheNodeWithoutAVMGetsAnError(t *testing.T) {
	s := newScenario(t)
	const ghost, uuid = "ghost", "421c7e09-5a33-b1d4-8e60-2f91c70a0000"
	s.createNodeWithoutVM(ghost, uuid)

	for _, node := range cluster.Nodes {
		if id := s.node(node.Name).Spec.ProviderID; id != "" {
			t.Fatalf("%s has the providerID %s, so this test shows nothing", node.Name, id)
		}
		s.createClaim(newClaim(node.Name, movableClass()))
		s.createPod(newPod(node.Name, node.Name, node.Name))
	}
	for _, node := range cluster.Nodes {
		s.awaitPod(node.Name, node.Name)
		s.expectHolder(node.Name, node.Name)
	}

	claim := cluster.Nodes[0].Name
	s.deletePod(claim)
	s.awaitDetached(claim)
	s.apply(`
apiVersion: storage.k8s.io/v1
kind: VolumeAttachment
metadata: {name: %s}
spec: {attacher: %s, nodeName: %s, source: {persistentVolumeName: %s}}`, s.namespace, cluster.Kind.Driver(), ghost, s.volume(claim).Name)
	s.Cleanup(func() { s.kubectl("delete", "volumeattachment", s.namespace, "--timeout=2m") })
	s.awaitEvent(claim, ghost, uuid)
}

// createNodeWithoutVM makes a Node that has no kubelet, and whose ID names no VM.
func (s *scenario) createNodeWithoutVM(name, uuid string) {
	s.Helper()
	_, place, _ := strings.Cut(string(cluster.Nodes[0].VM().NodeID), "@")
	s.apply(`
apiVersion: v1
kind: Node
metadata: {name: %[1]s}
---
apiVersion: storage.k8s.io/v1
kind: CSINode
metadata: {name: %[1]s}
spec: {drivers: [{name: %s, nodeID: %q}]}`, name, cluster.Kind.Driver(), byCloud(uuid+"@"+path.Dir(place)+"/"+name, uuid))
	s.Cleanup(func() { s.kubectl("delete", "node/"+name, "csinode/"+name) })
}

func TestClaimOfAPodWithANodeNameIsProvisioned(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	pod := newPod("app", "", "data")
	pod.Spec.NodeName = "node-2"
	s.createClaim(newClaim("data", s.zonalClass("node-2")))
	s.createPod(pod)
	s.expectRescue("node-2")
}

func TestClaimOfAPodThatAnotherSchedulerBoundIsProvisioned(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	pod := newPod("app", "", "data")
	pod.Spec.SchedulerName = "no-volume-binding"
	s.createClaim(newClaim("data", s.zonalClass("node-1")))
	s.createPod(pod)
	s.must(cluster.Client.CoreV1().Pods(s.namespace).Bind(s.ctx, &corev1.Binding{
		ObjectMeta: pod.ObjectMeta, Target: corev1.ObjectReference{Kind: "Node", Name: "node-1"},
	}, metav1.CreateOptions{}))
	s.expectRescue("node-1")
}

func (s *scenario) expectRescue(node string) {
	s.Helper()
	s.awaitPod("app", node)
	s.expectHolder("data", node)
	s.expectOnlyReaches("data", node)
	s.awaitEvent("data", binder.ReasonRescued, node)
}

func TestZonalClassPutsTheDiskWhereThePodIs(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	for _, node := range cluster.Nodes {
		s.createClaim(newClaim(node.Name, s.zonalClass(node.Name)))
		s.createPod(newPod(node.Name, node.Name, node.Name))
	}
	for _, node := range cluster.Nodes {
		s.awaitPod(node.Name, node.Name)
		s.expectHolder(node.Name, node.Name)
		s.expectOnlyReaches(node.Name, node.Name)
		for key, want := range node.VM().Topology {
			if got := s.node(node.Name).Labels[key]; got != want {
				t.Errorf("%s has the label %s=%s, want %s", node.Name, key, got, want)
			}
		}
	}
}

// expectOnlyReaches fails unless the scheduler would let a claim be used on that node alone.
func (s *scenario) expectOnlyReaches(claim, want string) {
	s.Helper()
	bound := s.volume(claim)
	for _, node := range cluster.Nodes {
		if reaches := volume.CheckNodeAffinity(bound, s.node(node.Name).Labels) == nil; reaches != (node.Name == want) {
			s.Errorf("claim %s has the affinity %v, want one for %s alone", claim, bound.Spec.NodeAffinity, want)
		}
	}
}

func TestEachZoneReportsItsCapacity(t *testing.T) {
	t.Parallel()
	if cluster.Kind != testcluster.VSphere {
		t.Skip("only vSphere has a capacity")
	}
	s := newScenario(t)
	s.eventually(func() error {
		all, err := cluster.Client.StorageV1().CSIStorageCapacities(cluster.Kind.Namespace()).List(s.ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		zones := 0
		for _, entry := range all.Items {
			if entry.StorageClassName == movableClass() && entry.Capacity != nil && entry.Capacity.Value() > 0 {
				zones++
			}
		}
		if zones != len(cluster.Nodes) {
			return fmt.Errorf("%d zones have room, want %d", zones, len(cluster.Nodes))
		}
		return nil
	})
}
