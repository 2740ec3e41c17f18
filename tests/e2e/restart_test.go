//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/testcluster"
)

func TestVolumeIsFoundAgainAfterRestartsAndAReboot(t *testing.T) {
	s := newScenario(t)
	node := otherNode(s.leader().Spec.NodeName)
	s.Cleanup(s.awaitHealthy)
	s.createClaim(newClaim("data", movableClass()))
	s.startPod(newPod("first", node.Name, "data"))
	written := s.write("first", "/mnt/data/file")
	attachments := s.attachments(s.volume("data").Name)
	device := func() string { return s.exec("first", "grep ' /mnt/data ' /proc/mounts | cut -d ' ' -f 1") }
	firstDevice := device()

	// A new kubelet stages again what it finds mounted.
	s.must(node.StopPlugin(s.ctx))
	s.must(node.RestartKubelet())
	s.must(node.StartPlugin(s.ctx))
	s.startPod(newPod("second", node.Name, "data"))
	s.expectData("second", "/mnt/data/file", written)
	s.expectData("first", "/mnt/data/file", written)

	s.must(node.Kill())
	s.must(node.Boot())
	s.eventually(func() error {
		if main := container(*s.pod("first"), "main"); main.RestartCount == 0 || !main.Ready {
			return errors.New("the pod has not come back after the reboot")
		}
		return nil
	})
	s.expectData("first", "/mnt/data/file", written)
	if now := device(); now == firstDevice {
		t.Errorf("the disk is still %s after the reboot, so this test shows too little", now)
	}
	if now := s.attachments(s.volume("data").Name); !reflect.DeepEqual(now, attachments) {
		t.Errorf("the VolumeAttachment changed from %+v to %+v", attachments, now)
	}
}

func TestStartupTaintGoesOnlyOnceTheLimitIsKnown(t *testing.T) {
	s := newScenario(t)
	node, taint := cluster.Nodes[0], nodefacts.StartupTaint(cluster.Kind.Driver())
	slots := node.VM().FreeSlots
	s.Cleanup(func() { s.must(node.StartPlugin(s.ctx)) })
	s.must(node.StopPlugin(s.ctx))
	s.kubectl("annotate", "node", node.Name, nodefacts.Annotation(cluster.Kind.Driver())+"-")
	s.kubectl("taint", "node", node.Name, taint+":NoSchedule")

	s.createClaim(newClaim("data", movableClass()))
	s.createPod(newPod("early", node.Name, "data"))
	s.awaitEvent("early", "FailedScheduling", "taint")

	s.must(node.StartPlugin(s.ctx))
	s.eventually(func() error {
		if hasTaint(s.node(node.Name), taint) {
			return errors.New("the start-up taint is still there")
		}
		return nil
	})
	entry, err := node.Registration(s.ctx)
	s.must(err)
	if entry == nil || entry.Allocatable == nil || int(*entry.Allocatable.Count) != slots {
		t.Fatalf("the taint went when CSINode had %v, want the limit %d", entry, slots)
	}
	s.awaitPod("early", node.Name)
}

func TestEveryPodStartsThoughTheLeaderIsKilledInABurst(t *testing.T) {
	s := newScenario(t)
	s.Cleanup(s.awaitHealthy)
	leader, holder := s.leader(), s.leaseHolder("berth-controller-")
	changes := cluster.Cloud.Calls().Counts().Of(sim.ChangeDisks)
	// The kill must find attaches under way.
	s.Cleanup(cluster.Cloud.Faults().Inject(sim.Fault{Kind: sim.SlowOperation, Operation: sim.ChangeDisks, Times: 2, Delay: 5 * time.Second}))
	claimsOf := func(pod string) []string { return []string{pod + "-a", pod + "-b", pod + "-c"} }
	pods := []string{"one", "two", "three", "four"}
	for i, pod := range pods {
		for _, claim := range claimsOf(pod) {
			s.createClaim(newClaim(claim, movableClass()))
		}
		s.createPod(newPod(pod, cluster.Nodes[i%2].Name, claimsOf(pod)...))
	}
	s.eventually(func() error {
		if cluster.Cloud.Calls().Counts().Of(sim.ChangeDisks) == changes {
			return errors.New("no attach has reached the cloud")
		}
		return nil
	})
	s.must(cluster.Node(leader.Spec.NodeName).KillContainer(container(leader, "controller").ContainerID))

	// This one needs the provisioner to follow the new leader too.
	s.createClaim(newClaim("late", movableClass()))
	s.startPod(newPod("late", "", "late"))
	for _, pod := range pods {
		node := s.awaitPod(pod, "").Spec.NodeName
		for _, claim := range claimsOf(pod) {
			s.expectHolder(claim, node)
		}
	}
	if s.leaseHolder("berth-controller-") == holder {
		t.Errorf("%s still leads, so it was not killed", holder)
	}
	s.expectSidecarsWithLeader("external-attacher-leader-", "")
}

// expectSidecarsWithLeader waits until the Leases of these prefixes are held in the leader's pod.
func (s *scenario) expectSidecarsWithLeader(prefixes ...string) {
	s.Helper()
	s.eventually(func() error {
		node := s.leader().Spec.NodeName
		for _, prefix := range prefixes {
			if holder := s.leaseHolder(prefix); !strings.HasPrefix(holder, node) {
				return fmt.Errorf("the controller leads on %s, but %q holds the Lease %s*", node, holder, prefix)
			}
		}
		return nil
	})
}

func TestUpgradeAndRollbackDisturbNoWriter(t *testing.T) {
	s := newScenario(t)
	s.createClaim(newClaim("data", movableClass()))
	expectUndisturbed := s.startWriter("writer", "", "data")
	for _, change := range []func(){
		func() { s.must(cluster.Install(s.ctx, "--set=logLevel=debug")) },
		func() {
			s.run("helm", "rollback", testcluster.Release, "--namespace="+cluster.Kind.Namespace(), "--wait")
		},
	} {
		old := append(s.driverPods("controller"), s.driverPods("node")...)
		change()
		s.awaitHealthy()
		s.expectReplaced(old)
		expectUndisturbed()
	}
	s.expectSidecarsWithLeader("external-attacher-leader-", "", "external-resizer-", "external-snapshotter-leader-")
}

func (s *scenario) expectReplaced(pods []corev1.Pod) {
	s.Helper()
	for _, pod := range pods {
		s.must(gone(cluster.Client.CoreV1().Pods(pod.Namespace).Get(s.ctx, pod.Name, metav1.GetOptions{})))
	}
}

func TestEitherAttacherServesTheOthersAttachments(t *testing.T) {
	if os.Getenv(testcluster.StockAttacherVariable) == "" {
		t.Skipf("set %s to the path of an external-attacher program", testcluster.StockAttacherVariable)
	}
	s := newScenario(t)
	s.createClaim(newClaim("by-berth", movableClass()))
	s.createClaim(newClaim("by-stock", movableClass()))
	for _, swap := range []struct{ claim, node, attacher, image string }{
		{"by-berth", "node-1", "stock", "csi-attacher"},
		{"by-stock", "node-2", "berth", testcluster.BerthImage},
	} {
		expectUndisturbed := s.startWriter("writer", swap.node, swap.claim)
		written := s.write("writer", "/mnt/"+swap.claim+"/file")
		s.must(cluster.Install(s.ctx, "--set=attacher.kind="+swap.attacher))
		s.awaitHealthy()
		s.expectSidecarsWithLeader("external-attacher-leader-")
		if image := container(s.leader(), "attacher").Image; !strings.Contains(image, swap.image) {
			t.Fatalf("the attacher runs %s, want %s", image, swap.image)
		}
		expectUndisturbed()

		s.deletePod("writer")
		s.startPod(newPod("reader", otherNode(swap.node).Name, swap.claim))
		s.expectData("reader", "/mnt/"+swap.claim+"/file", written)
		s.deletePod("reader")
		s.awaitDetached(swap.claim)
	}
}
