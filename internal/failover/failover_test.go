package failover

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
)

const berthsTaint = "node.kubernetes.io/out-of-service=berth:NoExecute"

func (c *cluster) awaitTaint(n node, evidence string) {
	c.Helper()
	c.api.AwaitEvent(c, n, ReasonTainted, evidence)
	if taints := c.taints(n); !slices.Contains(taints, berthsTaint) {
		c.Errorf("%s has taints %v", n.Name, taints)
	}
}

func TestNodeIsTaintedWhileOffAndUntilClean(t *testing.T) {
	onBothClouds(t, 1, func(c *cluster) {
		n := c.nodes[0]
		attachment := c.attachDisk(n)
		c.edit(n, func(live *corev1.Node) {
			live.Spec.Taints = []corev1.Taint{{Key: "dedicated", Effect: corev1.TaintEffectNoSchedule}}
		})
		c.start(1)
		c.powerOff(n)
		c.awaitTaint(n, "is powered off")
		if got := c.checks(); got != 2 {
			c.Errorf("decided on %v readings", got)
		}

		c.check(c.cloud.SetPower(n.vm.ID, cloud.PoweredOn))
		c.report(n, func(status *corev1.NodeStatus) { status.VolumesInUse = []corev1.UniqueVolumeName{"stale"} })
		c.setReady(n, corev1.ConditionTrue)
		c.api.AwaitEvent(c, n, ReasonNotClean, attachment)
		c.check(c.api.Client.StorageV1().VolumeAttachments().Delete(c.Context(), attachment, metav1.DeleteOptions{}))
		c.api.AwaitEvent(c, n, ReasonNotClean, "mount of stale")
		c.awaitTaint(n, "")
		c.report(n, func(status *corev1.NodeStatus) { status.VolumesInUse = nil })
		c.api.AwaitEvent(c, n, ReasonLifted, "")
		if got := c.taints(n); !slices.Equal(got, []string{"dedicated:NoSchedule"}) {
			c.Errorf("left with taints %v", got)
		}
	})
}

func TestRunningOrUnknownVMIsNeverFailedOver(t *testing.T) {
	onBothClouds(t, 3, func(c *cluster) {
		running, unknown, stillReady := c.nodes[0], c.nodes[1], c.nodes[2]
		c.check(c.cloud.SetPower(unknown.vm.ID, cloud.PowerUnknown))
		c.check(c.cloud.SetPower(stillReady.vm.ID, cloud.PoweredOff))
		c.setReady(running, corev1.ConditionFalse)
		c.setReady(unknown, corev1.ConditionUnknown)
		c.start(9)
		c.api.AwaitEvent(c, running, ReasonWithheld, "is running")
		c.api.AwaitEvent(c, unknown, ReasonWithheld, "does not know")
		c.spared(c.nodes...)
	})
}

func TestFailedLookUpTaintsNothing(t *testing.T) {
	onBothClouds(t, 1, func(c *cluster) {
		n := c.nodes[0]
		mend := c.cloud.Faults().Inject(sim.Fault{Kind: sim.Refuse, Operation: sim.ReadVM})
		c.powerOff(n)
		c.start(1)
		c.api.AwaitEvent(c, n, ReasonWithheld, "")
		c.spared(n)
		mend()
		c.awaitTaint(n, "is powered off")
	})
}

func TestMissingVMCountsAsDeletedOnlyIfItsDisksProveIt(t *testing.T) {
	onBothClouds(t, 4, func(c *cluster) {
		deleted, rebuilt, hidden, diskless := c.nodes[0], c.nodes[1], c.nodes[2], c.nodes[3]
		for _, n := range []node{deleted, rebuilt, hidden} {
			c.attachDisk(n)
		}
		c.check(c.cloud.DeleteVM(deleted.vm.ID))
		_, err := c.cloud.RebuildVM(rebuilt.vm.ID)
		c.check(err)
		c.check(c.cloud.HideVM(hidden.vm.ID, true))
		c.check(c.cloud.DeleteVM(diskless.vm.ID))
		for _, n := range c.nodes {
			c.setReady(n, corev1.ConditionUnknown)
		}
		c.start(9)
		c.awaitTaint(deleted, "is deleted")
		c.awaitTaint(rebuilt, "is deleted")
		c.api.AwaitEvent(c, hidden, ReasonWithheld, "")
		c.api.AwaitEvent(c, diskless, ReasonWithheld, "no disk")
		c.spared(hidden, diskless)
	})
}

func TestCapHoldsFurtherNodesBack(t *testing.T) {
	onBothClouds(t, 4, func(c *cluster) {
		for _, n := range c.nodes {
			c.powerOff(n)
		}
		c.start(2)
		var tainted, waiting []node
		sort := func() error {
			tainted, waiting = nil, nil
			for _, n := range c.nodes {
				if len(c.taints(n)) > 0 {
					tainted = append(tainted, n)
				} else {
					waiting = append(waiting, n)
				}
			}
			if len(tainted) != 2 {
				return fmt.Errorf("%d nodes are tainted, want 2", len(tainted))
			}
			return nil
		}
		testenv.Eventually(c, sort)
		c.api.AwaitEvent(c, waiting[0], ReasonWithheld, "--failover-max-nodes")
		c.spared(waiting...)

		c.check(c.api.Client.CoreV1().Nodes().Delete(c.Context(), tainted[0].Name, metav1.DeleteOptions{}))
		c.nodes = append(waiting, tainted[1])
		testenv.Eventually(c, sort)
		c.spared(waiting...)
	})
}

func TestAnothersTaintIsLeftAlone(t *testing.T) {
	onBothClouds(t, 3, func(c *cluster) {
		back, off, witness := c.nodes[0], c.nodes[1], c.nodes[2]
		theirs := corev1.Taint{Key: corev1.TaintNodeOutOfService, Value: "nodeshutdown", Effect: corev1.TaintEffectNoSchedule}
		for _, n := range []node{back, off} {
			c.edit(n, func(live *corev1.Node) { live.Spec.Taints = []corev1.Taint{theirs} })
		}
		c.powerOff(off)
		c.start(1)
		c.powerOff(witness)
		c.awaitTaint(witness, "")
		for _, n := range []node{back, off} {
			if got := c.taints(n); !slices.Equal(got, []string{theirs.ToString()}) {
				c.Errorf("%s has taints %v", n.Name, got)
			}
		}
	})
}

func TestVMIsFoundAfterTheDriverHasLeftTheCSINode(t *testing.T) {
	onBothClouds(t, 3, func(c *cluster) {
		withFacts, withDisk, withNothing := c.nodes[0], c.nodes[1], c.nodes[2]
		c.edit(withFacts, func(live *corev1.Node) {
			facts := nodefacts.Facts{VMUUID: withFacts.vm.UUID, NodeID: withFacts.vm.NodeID, Limit: 1}
			live.Annotations = map[string]string{nodefacts.Annotation(driver): facts.Encode()}
		})
		c.attachDisk(withDisk)
		for _, n := range c.nodes {
			c.check(c.api.Client.StorageV1().CSINodes().Delete(c.Context(), n.Name, metav1.DeleteOptions{}))
			c.powerOff(n)
		}
		c.start(9)
		c.awaitTaint(withFacts, withFacts.vm.Name)
		c.awaitTaint(withDisk, withDisk.vm.Name)
		c.api.AwaitEvent(c, withNothing, ReasonWithheld, "which VM")
		c.spared(withNothing)
	})
}

func TestNodeThatCameBackDuringTheReadingIsNotTainted(t *testing.T) {
	onBothClouds(t, 1, func(c *cluster) {
		n := c.nodes[0]
		c.powerOff(n)
		seen := c.live(n)
		c.setReady(n, corev1.ConditionTrue)
		failover := &controller{Options: Options{Client: c.api.Client}}
		err := failover.edit(c.Context(), seen, func(*corev1.Node) bool { c.Error("went on to change the Node"); return false })
		if err == nil {
			c.Error("reported success")
		}
	})
}

func TestCapBelowOneIsRefused(t *testing.T) {
	if err := Run(t.Context(), Options{}); err == nil || !strings.Contains(err.Error(), "--failover-max-nodes") {
		t.Errorf("got %v", err)
	}
}
