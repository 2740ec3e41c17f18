package failover

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
)

// TaintValue tells Berth's out-of-service taint from one that another has set.
const TaintValue = "berth"

var errNodeChanged = errors.New("the Node changed meanwhile")

func isOwn(taint corev1.Taint) bool {
	return taint.Key == corev1.TaintNodeOutOfService && taint.Value == TaintValue
}

func ownTaint(node *corev1.Node) (corev1.Taint, bool) {
	if i := slices.IndexFunc(node.Spec.Taints, isOwn); i >= 0 {
		return node.Spec.Taints[i], true
	}
	return corev1.Taint{}, false
}

func isOutOfService(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == corev1.TaintNodeOutOfService })
}

func (c *controller) taint(ctx context.Context, node *corev1.Node, found finding) error {
	c.tainting.Lock()
	defer c.tainting.Unlock()
	if err := c.checkCap(ctx); err != nil {
		return err
	}
	err := c.edit(ctx, node, func(live *corev1.Node) bool {
		if isOutOfService(live) {
			return false
		}
		live.Spec.Taints = append(live.Spec.Taints, corev1.Taint{
			Key: corev1.TaintNodeOutOfService, Value: TaintValue, Effect: corev1.TaintEffectNoExecute, TimeAdded: new(metav1.Now()),
		})
		return true
	})
	if errors.Is(err, errNodeChanged) {
		return nil
	} else if err != nil {
		return fmt.Errorf("the taint cannot be set: %w; check the controller's right to update Nodes", err)
	}
	c.tell(node, corev1.EventTypeWarning, ReasonTainted, fmt.Sprintf(
		"Node %s is not ready and %s. Berth set the taint %s, so that its pods and the volumes of every driver move",
		node.Name, found.detail, corev1.TaintNodeOutOfService))
	return nil
}

// checkCap asks the API server before it says yes, since the cache may not have
// the latest taint yet.
func (c *controller) checkCap(ctx context.Context) error {
	tainted := c.cachedTainted()
	if tainted < c.MaxNodes {
		nodes, err := c.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
		if err != nil {
			return fmt.Errorf("the tainted nodes cannot be counted: %w", err)
		}
		tainted = len(slices.DeleteFunc(nodes.Items, func(node corev1.Node) bool { return !slices.ContainsFunc(node.Spec.Taints, isOwn) }))
	}
	if tainted >= c.MaxNodes {
		c.capped.Inc()
		return fmt.Errorf("the cap is reached, with %d of %d nodes failed over; repair or delete one of those, or raise --failover-max-nodes", tainted, c.MaxNodes)
	}
	return nil
}

// lift removes Berth's taint from a ready node that is clean. It reports false if
// it has to be called again.
func (c *controller) lift(ctx context.Context, node *corev1.Node, taint corev1.Taint) bool {
	if left := c.leftover(node, taint); left != "" {
		c.events.Eventf(node, corev1.EventTypeNormal, ReasonNotClean, "Node %s is ready again, and keeps its taint until this is gone: %s", node.Name, left)
		return false
	}
	err := c.edit(ctx, node, func(live *corev1.Node) bool {
		if _, ours := ownTaint(live); !ours {
			return false
		}
		live.Spec.Taints = slices.DeleteFunc(live.Spec.Taints, isOwn)
		return true
	})
	switch {
	case err == nil:
		c.tell(node, corev1.EventTypeNormal, ReasonLifted, fmt.Sprintf("Node %s is ready and its old volumes are detached. Berth removed its taint %s", node.Name, taint.Key))
	case !errors.Is(err, errNodeChanged):
		c.Logger.Warn("cannot remove the out-of-service taint", "node", node.Name, "error", err)
	}
	return err == nil
}

// leftover names something of any driver that remains from before the taint, or is "".
// A newer attachment is that of a pod which tolerates the taint.
func (c *controller) leftover(node *corev1.Node, taint corev1.Taint) string {
	for _, va := range c.attachmentsOn(node.Name) {
		if va.DeletionTimestamp != nil || taint.TimeAdded == nil || !va.CreationTimestamp.After(taint.TimeAdded.Time) {
			return "VolumeAttachment " + va.Name
		}
	}
	for _, inUse := range node.Status.VolumesInUse {
		if !slices.ContainsFunc(node.Status.VolumesAttached, func(attached corev1.AttachedVolume) bool { return attached.Name == inUse }) {
			return "kubelet's mount of " + string(inUse)
		}
	}
	return ""
}

// edit changes the live Node, provided that its Ready condition is still as seen.
func (c *controller) edit(ctx context.Context, seen *corev1.Node, change func(*corev1.Node) (needed bool)) error {
	nodes := c.Client.CoreV1().Nodes()
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		live, err := nodes.Get(ctx, seen.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if episodeOf(live) != episodeOf(seen) || isReady(live) != isReady(seen) || !change(live) {
			return errNodeChanged
		}
		_, err = nodes.Update(ctx, live, metav1.UpdateOptions{})
		return err
	})
}
