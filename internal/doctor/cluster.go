package doctor

import (
	"cmp"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/berth-csi/berth/internal/clusterview"
)

// patience is how long a step may take, without an error, before it counts as stuck.
var patience = 2 * time.Minute

// cluster is Kubernetes at one moment. It is not changed once it is indexed.
type cluster struct {
	taken time.Time

	nodes       []*corev1.Node
	csiNodes    []*storagev1.CSINode
	volumes     []*corev1.PersistentVolume
	attachments []*storagev1.VolumeAttachment
	classes     []*storagev1.StorageClass
	drivers     []*storagev1.CSIDriver
	deployments []*appsv1.Deployment
	daemonSets  []*appsv1.DaemonSet
	berthPods   []*corev1.Pod
	pods        []*corev1.Pod
	claims      []*corev1.PersistentVolumeClaim
	events      []*corev1.Event

	contents, snapshots, snapshotClasses customList
	snapshotLeaseHeld                    bool

	// knows says which of the optional lists were read, so that an empty one proves something.
	knows struct{ drivers, deployments, daemonSets, contents, snapshots bool }

	// These are by node name, and only for the driver under examination.
	registrations map[string]storagev1.CSINodeDriver
	attachmentsOn map[string][]*storagev1.VolumeAttachment
}

type customList struct {
	items []*unstructured.Unstructured
	// missingCRD is the name of the CRD, if the cluster lacks it.
	missingCRD string
}

func (c *cluster) index(driver string) {
	c.registrations = map[string]storagev1.CSINodeDriver{}
	for _, node := range c.csiNodes {
		if entry, ok := clusterview.DriverOn(node, driver); ok {
			c.registrations[node.Name] = entry
		}
	}
	c.attachments = slices.DeleteFunc(c.attachments, func(a *storagev1.VolumeAttachment) bool { return a.Spec.Attacher != driver })
	c.attachmentsOn = map[string][]*storagev1.VolumeAttachment{}
	for _, attachment := range c.attachments {
		c.attachmentsOn[attachment.Spec.NodeName] = append(c.attachmentsOn[attachment.Spec.NodeName], attachment)
	}
}

// named returns the object of that name, or nil.
func named[Object metav1.Object](objects []Object, name string) (found Object) {
	if i := slices.IndexFunc(objects, func(object Object) bool { return object.GetName() == name }); i >= 0 {
		return objects[i]
	}
	return found
}

func namesOf[Object metav1.Object](objects []Object) []string {
	names := make([]string, len(objects))
	for i, object := range objects {
		names[i] = object.GetName()
	}
	return names
}

func filter[Item any](items []Item, keep func(Item) bool) []Item {
	return slices.DeleteFunc(slices.Clone(items), func(item Item) bool { return !keep(item) })
}

// describe names an object as a finding does: "Pod shop/db-0".
func describe(kind string, object metav1.Object) string {
	if object.GetNamespace() == "" {
		return kind + " " + object.GetName()
	}
	return kind + " " + object.GetNamespace() + "/" + object.GetName()
}

// isOverdue is true if what began then should have ended.
func (c *cluster) isOverdue(began metav1.Time) bool { return c.taken.Sub(began.Time) > patience }

// lastWarning returns the newest warning about an object that matches, or nil.
func (c *cluster) lastWarning(object metav1.Object, matches func(*corev1.Event) bool) *corev1.Event {
	events := filter(c.events, func(event *corev1.Event) bool {
		return event.InvolvedObject.UID == object.GetUID() && event.Type == corev1.EventTypeWarning && matches(event)
	})
	if len(events) == 0 {
		return nil
	}
	return slices.MaxFunc(events, func(a, b *corev1.Event) int {
		return cmp.Or(a.LastTimestamp.Compare(b.LastTimestamp.Time), a.EventTime.Compare(b.EventTime.Time), cmp.Compare(a.Name, b.Name))
	})
}

// limitOf returns how many of the driver's volumes the scheduler puts on a node.
func (c *cluster) limitOf(node string) (limit int, limited bool) {
	allocatable := c.registrations[node].Allocatable
	if allocatable == nil || allocatable.Count == nil {
		return 0, false
	}
	return int(*allocatable.Count), true
}

func isReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

func isWindows(node *corev1.Node) bool {
	return cmp.Or(node.Labels[corev1.LabelOSStable], node.Status.NodeInfo.OperatingSystem) == string(corev1.Windows)
}

func hasTaint(node *corev1.Node, key string) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == key })
}

func conditionOf(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == kind {
			return condition
		}
	}
	return corev1.PodCondition{}
}

func hasEnded(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// whyNotReady is what a pod's status says against it.
func whyNotReady(pod *corev1.Pod) string {
	for _, container := range pod.Status.ContainerStatuses {
		if waiting := container.State.Waiting; waiting != nil {
			if last := container.LastTerminationState.Terminated; last != nil && last.Message != "" {
				return "container " + container.Name + " ended with: " + lastLine(last.Message)
			}
			return "container " + container.Name + " is in " + waiting.Reason
		}
	}
	return cmp.Or(conditionOf(pod, corev1.PodScheduled).Message, conditionOf(pod, corev1.PodReady).Message, "it is "+string(pod.Status.Phase))
}
