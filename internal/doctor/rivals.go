package doctor

import (
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// manager is a platform that puts back what it installed.
type manager struct {
	// mark is the key of a label or annotation that it sets.
	mark, name, turnOff string
}

var managers = []manager{
	{"kubernetes.azure.com/managedby", "AKS", "az aks update --disable-disk-driver"},
	{"addonmanager.kubernetes.io/mode", "the add-on manager", "on AKS, az aks update --disable-disk-driver"},
	{"csi.openshift.io/managed", "OpenShift", "in its ClusterCSIDriver"},
	{"kapp.k14s.io/app", "kapp", "in the package that installs it"},
}

// checkRivals looks for another driver of the same name.
func (e *exam) checkRivals() {
	if driver := named(e.cluster.drivers, e.driver); driver != nil {
		e.checkManaged("CSIDriver", driver)
	}
	for _, deployment := range e.cluster.deployments {
		official := deployment.Name == e.platform.controller && e.driver == e.platform.driver && !isBerth(deployment, "controller")
		if official && !e.checkManaged("Deployment", deployment) && deployment.Status.Replicas > 0 {
			e.add(problem(CheckOtherDriver, describe("Deployment", deployment), "another controller serves %s, and two must not run together", e.driver).
				fix("scale it to zero before Berth's controller starts; docs/take-over.md has the steps").
				noteIf(e.install == nil || e.install.Status.Replicas == 0))
		}
	}
	berthOnNodes := slices.ContainsFunc(e.cluster.berthPods, func(pod *corev1.Pod) bool { return e.install.owns(pod, "node") })
	for _, set := range e.cluster.daemonSets {
		if e.isRivalPlugin(set) && !e.checkManaged("DaemonSet", set) && set.Status.CurrentNumberScheduled > 0 {
			e.add(problem(CheckOtherDriver, describe("DaemonSet", set), "another node plugin serves %s, and when two share a node, the exit of one unregisters the other", e.driver).
				fix("remove it from each node before Berth's node plugin starts there; docs/take-over.md has the steps").
				noteIf(!berthOnNodes))
		}
	}
}

// checkManaged reports an object that its platform would put back.
func (e *exam) checkManaged(kind string, object metav1.Object) (managed bool) {
	if object.GetLabels()[labelName] == berthName {
		return false
	}
	for _, manager := range managers {
		if object.GetLabels()[manager.mark]+object.GetAnnotations()[manager.mark] != "" {
			e.add(problem(CheckOtherDriver, describe(kind, object), "%s manages a driver named %s, and puts it back if it is removed", manager.name, e.driver).
				fix("turn the platform's driver off (%s), or install Berth under another driverName, which serves new volumes only", manager.turnOff))
			return true
		}
	}
	return false
}

// isRivalPlugin knows a node plugin by the directory of its socket.
func (e *exam) isRivalPlugin(set *appsv1.DaemonSet) bool {
	return !isBerth(set, "node") && slices.ContainsFunc(set.Spec.Template.Spec.Volumes, func(volume corev1.Volume) bool {
		return volume.HostPath != nil && slices.Contains(strings.Split(strings.ReplaceAll(volume.HostPath.Path, `\`, "/"), "/"), e.driver)
	})
}
