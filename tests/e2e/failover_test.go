//go:build e2e

package e2e

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/internal/failover"
	"github.com/berth-csi/berth/internal/testcluster"
	"github.com/berth-csi/berth/pkg/cloud"
)

// The dead node is the leader's, which is the slowest case.
func TestPodLeavesANodeWhoseVMIsOff(t *testing.T) {
	s := newScenario(t)
	dead := cluster.Node(s.leader().Spec.NodeName)
	survivor := otherNode(dead.Name).Name
	s.startDatabase(dead.Name, false)
	written := s.write("db-0", "/mnt/files/table")

	s.killNode(dead)
	s.must(cluster.Cloud.SetPower(dead.VM().ID, cloud.PoweredOff))
	notReady := s.awaitNotReady(dead.Name)
	s.awaitPod("db-0", survivor)
	t.Logf("the pod ran on the other node %s after its own went not ready", time.Since(notReady).Round(time.Second))
	s.expectData("db-0", "/mnt/files/table", written)
	s.expectHolder("files-db-0", survivor)
}

func TestNothingLeavesANodeWhoseVMStillRuns(t *testing.T) {
	s := newScenario(t)
	silent := otherNode(s.leader().Spec.NodeName)
	pod := s.startDatabase(silent.Name, false)

	s.killNode(silent)
	s.awaitNotReady(silent.Name)
	s.awaitEventIn("default", silent.Name, failover.ReasonWithheld, "is running")
	if hasTaint(s.node(silent.Name), corev1.TaintNodeOutOfService) {
		t.Error("the node is tainted out of service")
	}
	if now := s.pod("db-0"); now.UID != pod.UID || now.DeletionTimestamp != nil {
		t.Error("the pod was deleted")
	}
	s.expectHolder("files-db-0", silent.Name)
}

// killNode brings the node back when the test ends, and waits until it has no taint.
func (s *scenario) killNode(node *testcluster.Node) {
	s.Helper()
	s.must(node.Kill())
	s.Cleanup(func() {
		s.must(node.Boot())
		s.awaitHealthy()
	})
}

func (s *scenario) awaitNotReady(name string) (since time.Time) {
	s.Helper()
	s.eventually(func() error {
		for _, condition := range s.node(name).Status.Conditions {
			if condition.Type == corev1.NodeReady && condition.Status != corev1.ConditionTrue {
				since = condition.LastTransitionTime.Time
				return nil
			}
		}
		return fmt.Errorf("%s is still ready", name)
	})
	return since
}
