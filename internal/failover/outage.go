package failover

import (
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
)

// pace is how often the VM of a node that is down is read.
type pace struct {
	// confirm separates the two readings that must agree. A reset shows as off for less.
	confirm time.Duration
	// early applies for earlyFor, and late from then on.
	early, earlyFor, late time.Duration
}

// usualPace leaves at least half of Azure's 12 reads a minute to attaches and detaches.
var usualPace = pace{confirm: 5 * time.Second, early: 10 * time.Second, earlyFor: 5 * time.Minute, late: 30 * time.Second}

// episode is one spell of one Node's Ready condition.
type episode struct {
	node  types.UID
	since int64
}

// outage is what is known of a node that is down. One worker has it at a time.
type outage struct {
	episode  episode
	noticed  time.Time
	nextLook time.Time
	last     finding

	toldKind string
	toldAt   time.Time
}

// observe takes a reading and plans the next. It reports whether this one and the
// one before both found the same VM dead in the same way.
func (o *outage) observe(found finding, pace pace) (confirmed bool) {
	confirmed = found.dead() && found.state == o.last.state && found.nodeID == o.last.nodeID
	wait := pace.late
	if found.dead() && !confirmed {
		wait = pace.confirm
	} else if time.Since(o.noticed) < pace.earlyFor {
		wait = pace.early
	}
	o.last, o.nextLook = found, time.Now().Add(wait)
	return confirmed
}

func readiness(node *corev1.Node) corev1.NodeCondition {
	for _, condition := range node.Status.Conditions {
		if condition.Type == corev1.NodeReady {
			return condition
		}
	}
	return corev1.NodeCondition{}
}

func isReady(node *corev1.Node) bool { return readiness(node).Status == corev1.ConditionTrue }

// isDown is false for a node that has not reported yet.
func isDown(node *corev1.Node) bool { return readiness(node).Status != "" && !isReady(node) }

func episodeOf(node *corev1.Node) episode {
	return episode{node.UID, readiness(node).LastTransitionTime.Unix()}
}
