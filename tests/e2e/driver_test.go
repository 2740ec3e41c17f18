//go:build e2e

package e2e

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/leader"
	"github.com/berth-csi/berth/internal/testcluster"
)

// driverPods lists the release's pods of one component: controller or node.
func (s *scenario) driverPods(component string) []corev1.Pod {
	s.Helper()
	pods, err := cluster.Client.CoreV1().Pods(cluster.Kind.Namespace()).List(s.ctx, metav1.ListOptions{
		LabelSelector: "app.kubernetes.io/instance=" + testcluster.Release + ",app.kubernetes.io/component=" + component,
	})
	s.must(err)
	return pods.Items
}

// leaseHolder names who holds the Lease of that prefix. A pod has its node's name.
func (s *scenario) leaseHolder(prefix string) string {
	name := leader.Sanitize(prefix + cluster.Kind.Driver())
	lease, err := cluster.Client.CoordinationV1().Leases(cluster.Kind.Namespace()).Get(s.ctx, name, metav1.GetOptions{})
	if err != nil || lease.Spec.HolderIdentity == nil {
		return ""
	}
	return *lease.Spec.HolderIdentity
}

// leader returns the pod of the active controller.
func (s *scenario) leader() (found corev1.Pod) {
	s.Helper()
	s.eventually(func() error {
		holder := s.leaseHolder("berth-controller-")
		for _, found = range s.driverPods("controller") {
			if isReady(&found) && strings.HasPrefix(holder, found.Spec.NodeName+"_") {
				return nil
			}
		}
		return fmt.Errorf("the controller's Lease is held by %q, which is no ready pod", holder)
	})
	return found
}

func otherNode(name string) *testcluster.Node {
	return cluster.Nodes[slices.IndexFunc(cluster.Nodes, func(node *testcluster.Node) bool { return node.Name != name })]
}

// awaitHealthy waits until every node is untainted and runs a ready controller and node plugin.
func (s *scenario) awaitHealthy() {
	s.Helper()
	s.eventually(func() error {
		pods := append(s.driverPods("controller"), s.driverPods("node")...)
		for _, pod := range pods {
			if !isReady(&pod) {
				return fmt.Errorf("pod %s is not ready", pod.Name)
			}
		}
		if len(pods) != 2*len(cluster.Nodes) {
			return fmt.Errorf("the driver has %d pods", len(pods))
		}
		for _, node := range cluster.Nodes {
			if taints := s.node(node.Name).Spec.Taints; len(taints) > 0 {
				return fmt.Errorf("%s has the taints %v", node.Name, taints)
			}
		}
		return nil
	})
	s.must(cluster.AwaitDriver(s.ctx))
}

func (s *scenario) node(name string) *corev1.Node {
	s.Helper()
	node, err := cluster.Client.CoreV1().Nodes().Get(s.ctx, name, metav1.GetOptions{})
	s.must(err)
	return node
}

func hasTaint(node *corev1.Node, key string) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool { return taint.Key == key })
}

func container(pod corev1.Pod, name string) corev1.ContainerStatus {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == name {
			return status
		}
	}
	return corev1.ContainerStatus{}
}
