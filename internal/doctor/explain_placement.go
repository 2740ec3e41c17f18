package doctor

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	binding "k8s.io/component-helpers/storage/volume"

	"github.com/berth-csi/berth/internal/volumesource"
)

// unscheduled says why a pod has no node, looking first at the causes that lie in storage.
func (t *trail) unscheduled(allowed region) verdict {
	wanted := nodeaffinity.GetRequiredNodeAffinity(t.pod)
	open := filter(t.cluster.nodes, func(node *corev1.Node) bool {
		matches, _ := wanted.Match(node) // The API server has checked the selector.
		return matches
	})
	inZone := filter(open, allowed.admits)
	served := filter(inZone, func(node *corev1.Node) bool { return len(t.unreachable(node)) == 0 })
	volumes := t.podVolumes()
	switch {
	case len(open) == 0 || len(t.pod.Spec.SchedulingGates) > 0:
	case len(inZone) == 0:
		return breaks(allowed.mismatch(t.pod, open))
	case len(served) == 0:
		return breaks(t.unreachable(inZone[0])...)
	case !slices.ContainsFunc(served, func(node *corev1.Node) bool { return t.cluster.hasRoom(node, volumes) }):
		limit, _ := t.cluster.limitOf(served[0].Name)
		return breaks(problem(CheckNodeFull, describe("Pod", t.pod), "every node that it can run on is full (%s): %s takes %d volumes and has %d, and the pod needs %d",
			some(namesOf(served)), served[0].Name, limit, len(t.cluster.attachmentsOn[served[0].Name]), len(volumes)).
			fix("let the pod run on another node, move other pods with volumes away, or %s", t.platform.moreSlots))
	}
	return t.schedulersWord()
}

// hasRoom counts as the scheduler does: a volume that is on the node needs no second slot.
func (c *cluster) hasRoom(node *corev1.Node, volumes []string) bool {
	limit, limited := c.limitOf(node.Name)
	attachments := c.attachmentsOn[node.Name]
	needed := len(filter(volumes, func(pv string) bool {
		return !slices.ContainsFunc(attachments, func(a *storagev1.VolumeAttachment) bool { return keyOf(a) == sourceKey{pv: pv} })
	}))
	return !limited || needed == 0 || len(attachments)+needed <= limit
}

// podVolumes names the PersistentVolume of each of the pod's claims of this driver, or "" if it has none yet.
func (t *trail) podVolumes() (names []string) {
	for i := range t.pod.Spec.Volumes {
		claim := named(t.cluster.claims, volumesource.ClaimName(t.pod, &t.pod.Spec.Volumes[i]))
		if claim == nil {
			continue
		}
		pv, class := named(t.cluster.volumes, claim.Spec.VolumeName), named(t.cluster.classes, binding.GetPersistentVolumeClaimClass(claim))
		if (pv != nil && volumesource.OwnsPV(pv, t.driver)) || (pv == nil && class != nil && volumesource.OwnsClass(class, t.driver)) {
			names = append(names, claim.Spec.VolumeName)
		}
	}
	return names
}

func (t *trail) schedulersWord() verdict {
	finding := problem(CheckScheduling, describe("Pod", t.pod), "its volume waits for the pod to get a node, and it has none: ")
	switch scheduled := conditionOf(t.pod, corev1.PodScheduled); {
	case len(t.pod.Spec.SchedulingGates) > 0:
		finding.Cause += "it is held by the scheduling gate " + t.pod.Spec.SchedulingGates[0].Name
		return breaks(finding.fix("let the gate's owner remove it from the pod"))
	case scheduled.Status == corev1.ConditionFalse:
		finding.Cause += scheduled.Message
		return breaks(finding.fix("change the pod's nodeSelector, affinity, tolerations or requests, or add a node that fits; the volume follows the pod"))
	case t.pod.Spec.SchedulerName != corev1.DefaultSchedulerName || t.cluster.isOverdue(t.pod.CreationTimestamp):
		finding.Cause += "the scheduler " + t.pod.Spec.SchedulerName + " has not taken it up"
		return breaks(finding.fix("check that this scheduler runs, or correct the pod's schedulerName"))
	}
	return waits("pod %s is being scheduled", t.pod.Name).end()
}

// findNode checks the node that the pod is on.
func (t *trail) findNode(allowed region) (_ verdict, placed bool) {
	if t.node = named(t.cluster.nodes, t.pod.Spec.NodeName); t.node == nil {
		return breaks(problem(CheckNode, describe("Pod", t.pod), "its node %s does not exist", t.pod.Spec.NodeName).
			fix("delete the pod, so that it is made again on another node")), false
	}
	// A node gets its zone's labels from the plugin, so that comes first.
	if findings := t.unreachable(t.node); len(findings) > 0 {
		return breaks(findings...), false
	}
	if !allowed.admits(t.node) {
		return breaks(allowed.mismatch(t.pod, []*corev1.Node{t.node})), false
	}
	return verdict{}, true
}

// unreachable says why the driver cannot even name a node.
func (t *trail) unreachable(node *corev1.Node) []Finding {
	if isWindows(node) {
		return []Finding{windowsFinding(node)}
	}
	if _, registered := t.cluster.registrations[node.Name]; !registered {
		return t.pluginFindings(node)
	}
	return nil
}
