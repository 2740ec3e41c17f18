package doctor

import (
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/berth-csi/berth/pkg/cloud"
)

const followMessage = "do as the message says; Berth goes on trying. docs/troubleshooting.md lists the messages"

func (t *trail) attachmentLink(context.Context) verdict {
	attachments := filter(t.cluster.attachments, func(a *storagev1.VolumeAttachment) bool { return keyOf(a) == t.volume.key() })
	if t.pod == nil || hasEnded(t.pod) {
		for _, attachment := range attachments {
			if attachment.Status.DetachError != nil {
				return breaks(detachFinding(attachment))
			}
		}
		return skips("no running pod uses the volume").end()
	}
	allowed := regionOfVolume(t.volume.object, t.volume.spec)
	if t.pod.Spec.NodeName == "" {
		return t.unscheduled(allowed)
	}
	if v, placed := t.findNode(allowed); !placed {
		return v
	}
	for _, attachment := range attachments {
		if attachment.Spec.NodeName == t.node.Name {
			t.attachment = attachment
		}
	}
	switch {
	case t.attachment != nil:
		return t.attachmentState()
	case len(attachments) > 0 && !t.isShared():
		return t.attachedElsewhere(attachments[0])
	}
	v := waits("Kubernetes has not asked for it to be attached to %s", t.node.Name)
	if t.cluster.isOverdue(t.pod.CreationTimestamp) {
		return v.because(problem(CheckAttachment, t.volume.object, "%s", v.detail).
			fix("see the log of kube-controller-manager, and check that kubelet's enableControllerAttachDetach is on"))
	}
	return v
}

func (t *trail) isShared() bool {
	return slices.Contains(t.volume.spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(t.volume.spec.AccessModes, corev1.ReadOnlyMany)
}

func (t *trail) attachmentState() verdict {
	status, object := t.attachment.Status, describe("VolumeAttachment", t.attachment)
	switch {
	case status.DetachError != nil:
		return breaks(detachFinding(t.attachment))
	case t.attachment.DeletionTimestamp != nil:
		return waits("an earlier attachment to %s is being removed", t.node.Name).end()
	case status.Attached:
		return holds("attached to %s", t.node.Name)
	}
	v := waits("not yet attached to %s", t.node.Name)
	if status.AttachError != nil {
		v.detail += ": " + status.AttachError.Message
		return v.because(problem(CheckAttachment, object, "%s", status.AttachError.Message).fix(followMessage))
	} else if t.cluster.isOverdue(t.attachment.CreationTimestamp) {
		return v.because(problem(CheckAttachment, object, "it has waited for %s, with no error", age(&t.attachment.CreationTimestamp.Time)).
			fix("look for a running operation on the VM, and see %s", t.controllerLogs("attacher")))
	}
	return v
}

func detachFinding(attachment *storagev1.VolumeAttachment) Finding {
	return problem(CheckAttachment, describe("VolumeAttachment", attachment), "the disk cannot be detached from node %s: %s", attachment.Spec.NodeName, attachment.Status.DetachError.Message).
		fix(followMessage)
}

// attachedElsewhere explains Kubernetes' Multi-Attach error.
func (t *trail) attachedElsewhere(other *storagev1.VolumeAttachment) verdict {
	name := other.Spec.NodeName
	finding := problem(CheckDiskHeld, t.volume.object, "it is still attached to node %s, and a disk is on one node at a time", name)
	node := named(t.cluster.nodes, name)
	switch {
	case other.Status.DetachError != nil:
		return breaks(detachFinding(other))
	case other.DeletionTimestamp != nil && !t.cluster.isOverdue(*other.DeletionTimestamp):
		return waits("it is being detached from %s", name).end()
	case other.DeletionTimestamp != nil:
		return breaks(append(t.controllerFindings(), finding.fix("the detach has not ended: look for a running operation on that VM, and see %s", t.controllerLogs("controller")))...)
	case node != nil && !isReady(node):
		finding.Cause += "; that node is not ready, so it cannot let go"
		return breaks(finding.fix("%s", notReadyFinding(node).Fix))
	}
	users := filter(t.cluster.pods, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == name && uses(pod, t.claimName) })
	if len(users) > 0 {
		return breaks(finding.fix("stop pod %s, which uses it there, or run both pods on one node", some(namesOf(users))))
	}
	return breaks(finding.fix("it moves once %s has unmounted it; if that takes more than a minute, see the log of the node plugin there", name))
}

func (t *trail) isAttached() bool { return t.attachment != nil && t.attachment.Status.Attached }

func (t *trail) vmLink(ctx context.Context) verdict {
	t.machine = t.machineOf(ctx, t.node)
	if findings := t.vmFindings(t.machine); len(findings) > 0 {
		return breaks(findings...)
	}
	if !isReady(t.node) {
		return breaks(notReadyFinding(t.node))
	}
	if errors.Is(t.machine.err, errNoCloud) {
		return skips("the cloud was not asked")
	}
	// A static PersistentVolume may not say where its disk is.
	if t.disk != nil && !t.isAttached() && t.cloud.backend.Info().Topology {
		place, err := ask(ctx, t.cloud, readTimeout, func(ctx context.Context) (cloud.Topology, error) {
			return t.cloud.backend.Topology(ctx, t.machine.vm.Ref)
		})
		placed := t.node.DeepCopy()
		placed.Labels = place
		if reach := regionOfDisk(*t.disk); err == nil && !reach.admits(placed) {
			return breaks(reach.mismatch(t.pod, []*corev1.Node{placed}))
		}
	}
	return holds("%s, UUID %s, power %s", t.machine.vm.Name, t.machine.vm.Ref.UUID, t.machine.vm.Power)
}

func (t *trail) slotLink(ctx context.Context) verdict {
	if t.disk == nil || t.machine.err != nil {
		if t.isAttached() {
			return skips("the cloud was not asked")
		}
		return t.awaitSlot(ctx)
	}
	vm := t.machine.vm
	at := slices.IndexFunc(vm.Disks, func(disk cloud.AttachedDisk) bool { return disk.Disk == t.disk.Disk })
	switch {
	case at >= 0 && t.isAttached():
		return t.compareSlot(vm.Disks[at])
	case at >= 0:
		return t.awaitSlot(ctx)
	case len(t.disk.Holders) > 0 && t.disk.Holders[0] != vm.Ref.ID && (!t.isShared() || !t.disk.Shareable):
		return breaks(strayFinding(*t.disk, t.holderOf(ctx, t.disk.Holders[0])))
	case vm.FreeSlots == 0:
		return breaks(t.fullVMFinding(t.machine))
	case t.isAttached():
		return breaks(lostAttachmentFinding(t.volume, t.node.Name))
	}
	return t.awaitSlot(ctx)
}

func (t *trail) awaitSlot(ctx context.Context) verdict {
	if findings := t.controllerTrouble(ctx, t.machine); len(findings) > 0 {
		return breaks(findings...)
	}
	return waits("it is being attached").end()
}

// compareSlot checks that the node is told to look where the disk is.
func (t *trail) compareSlot(disk cloud.AttachedDisk) verdict {
	key := t.platform.slotKey
	recorded, actual := t.attachment.Status.AttachmentMetadata[key], disk.Context[key]
	// An old record may hold a device's path, and a node copes with an empty one.
	if isSlot := recorded != "" && !strings.HasPrefix(recorded, "/"); isSlot && !strings.EqualFold(strings.ReplaceAll(recorded, "-", ""), actual) {
		return breaks(problem(CheckAttachment, describe("VolumeAttachment", t.attachment), "it records %s %s, but on the VM the disk has %s %s", key, recorded, key, actual).
			fix("stop the pod until the VolumeAttachment is gone, then start it again"))
	}
	return holds("%s", disk.Slot)
}

// hasMounted is true once kubelet is past a pod's volumes, which it mounts before all else.
func hasMounted(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodRunning || conditionOf(pod, corev1.PodReadyToStartContainers).Status == corev1.ConditionTrue
}

func (t *trail) deviceLink(context.Context) verdict {
	if findings := t.pluginFindings(t.node); len(findings) > 0 {
		return breaks(findings...)
	}
	if hasMounted(t.pod) {
		return holds("found and staged")
	}
	switch failure := t.mountFailure(); {
	case failure == nil:
		return waits("kubelet has not reported on it")
	case strings.Contains(failure.Message, ".SetUp failed") || strings.Contains(failure.Message, ".MapPodDevice failed"):
		return holds("found and staged")
	default:
		return breaks(problem(CheckMount, describe("Pod", t.pod), "%s", failure.Message).fix(followMessage))
	}
}

func (t *trail) mountLink(context.Context) verdict {
	if hasMounted(t.pod) {
		return holds("in pod %s", t.pod.Name)
	}
	if failure := t.mountFailure(); failure != nil {
		return breaks(problem(CheckMount, describe("Pod", t.pod), "%s", failure.Message).fix(followMessage))
	}
	return waits("kubelet reports only once all the pod's volumes are mounted")
}

// mountFailure is kubelet's latest complaint about this volume, which it names in quotes.
func (t *trail) mountFailure() *corev1.Event {
	name := t.name
	if t.volume.pv != nil {
		name = t.volume.pv.Name
	}
	return t.cluster.lastWarning(t.pod, func(event *corev1.Event) bool {
		names := strings.Contains(event.Message, `"`+name+`"`) || (t.volume.pv == nil && strings.Contains(event.Message, string(t.volume.handle())))
		return names && hasReason("FailedMount", "FailedMapVolume")(event)
	})
}
