package doctor

import (
	"cmp"
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/component-helpers/storage/ephemeral"
	binding "k8s.io/component-helpers/storage/volume"

	"github.com/berth-csi/berth/internal/binder"
	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
)

func (t *trail) claimLink(context.Context) verdict {
	if t.claimName == "" {
		return skips("the disk is written into the pod")
	}
	if t.claim = named(t.cluster.claims, t.claimName); t.claim == nil {
		return breaks(problem(CheckClaim, describe("Pod", t.pod), "its claim %s does not exist", t.claimName).
			fix("create the claim in namespace %s, or correct the pod's claimName", t.pod.Namespace))
	}
	object := describe("PersistentVolumeClaim", t.claim)
	switch {
	case t.ephemeral && ephemeral.VolumeIsForPod(t.pod, t.claim) != nil:
		return breaks(problem(CheckClaim, object, "it has the name of the pod's ephemeral volume, but was not made for that pod").
			fix("delete that claim if it is not needed, or rename the pod or its volume"))
	case t.claim.DeletionTimestamp != nil && t.pod != nil && !hasMounted(t.pod):
		return breaks(problem(CheckClaim, object, "it is being deleted, so no new pod can use it").
			fix("delete the pods that use it, and create it again; to keep the data, first set its PersistentVolume's reclaim policy to Retain"))
	}
	return holds("%s, %s", t.claim.Name, t.claim.Status.Phase)
}

func (t *trail) classLink(ctx context.Context) verdict {
	if t.claim == nil {
		return skips("none")
	}
	name := binding.GetPersistentVolumeClaimClass(t.claim)
	// Once there is a volume, its class no longer matters.
	if t.claim.Spec.VolumeName != "" {
		return holds("%s", cmp.Or(name, "none"))
	}
	object := describe("PersistentVolumeClaim", t.claim)
	if name == "" {
		return breaks(problem(CheckClass, object, "it has no StorageClass, and no PersistentVolume without one matches it").
			fix("create the claim again with a storageClassName, mark a class as the default, or create a matching PersistentVolume"))
	}
	written := named(t.cluster.classes, name)
	if written == nil {
		finding := problem(CheckClass, object, "its StorageClass %q does not exist", name).fix("create that class")
		if len(t.cluster.classes) > 0 {
			finding = finding.fix("did you mean %q? Create the claim again with that name, or create the class", nearest(name, namesOf(t.cluster.classes)))
		}
		return breaks(finding)
	}
	if !volumesource.OwnsClass(written, t.driver) {
		return skips("%s belongs to %s, not to %s", name, written.Provisioner, t.driver).end()
	}
	findings := slices.Concat(t.accessFindings(object, t.claim.Spec.AccessModes, t.claim.Spec.VolumeMode), t.classFindings(ctx, written, t.targets(ctx)))
	if findings = problemsOf(findings); len(findings) > 0 {
		return breaks(findings...)
	}
	t.class, _ = volumesource.OfClass(written, t.driver) // classFindings has reported any error.
	return holds("%s", name)
}

// targets is the machine for which the claim's volume is to be made, once that is known.
func (t *trail) targets(ctx context.Context) []*machine {
	name := t.claim.Annotations[binding.AnnSelectedNode]
	if t.pod != nil {
		name = cmp.Or(name, t.pod.Spec.NodeName)
	}
	if node := named(t.cluster.nodes, name); node != nil {
		return []*machine{t.machineOf(ctx, node)}
	}
	return nil
}

func (t *trail) volumeLink(ctx context.Context) verdict {
	if t.claim != nil {
		if t.claim.Spec.VolumeName == "" {
			return t.unprovisioned(ctx).end()
		}
		if v, found := t.findVolume(); !found {
			return v
		}
	}
	if len(t.volume.unserved) > 0 {
		return breaks(t.volume.unserved...)
	}
	disk, err := ask(ctx, t.cloud, readTimeout, func(ctx context.Context) (cloud.Volume, error) {
		return t.cloud.backend.GetVolume(ctx, t.volume.handle())
	})
	switch {
	case errors.Is(err, errNoCloud):
		return holds("%s (its disk was not read)", t.volume.object)
	case cloud.KindOf(err) == cloud.NotFound:
		return breaks(missingDiskFinding(t.volume))
	case err != nil:
		return breaks(fromError(CheckDisk, t.volume.object, err, "try again, and check the account's rights with berth doctor"))
	case disk.Trouble != "":
		return breaks(troubleFinding(disk))
	}
	t.disk = &disk
	return holds("%s, %s, %s", t.volume.object, describeDisk(disk), size(disk.Bytes))
}

func (t *trail) findVolume() (_ verdict, found bool) {
	object := describe("PersistentVolumeClaim", t.claim)
	pv := named(t.cluster.volumes, t.claim.Spec.VolumeName)
	if pv == nil {
		return breaks(problem(CheckClaim, object, "its PersistentVolume %s does not exist", t.claim.Spec.VolumeName).
			fix("create a PersistentVolume of that name for the disk; berth volumes --orphans lists the disks that have none")), false
	}
	if t.volume = t.volumeOfPV(pv); t.volume == nil {
		return skips("%s does not belong to %s", pv.Name, t.driver).end(), false
	}
	if t.claim.Status.Phase == corev1.ClaimBound {
		return verdict{}, true
	}
	if pv.Spec.ClaimRef != nil && !binding.IsVolumeBoundToClaim(pv, t.claim) {
		return breaks(problem(CheckClaim, object, "PersistentVolume %s is reserved for another claim, %s/%s with the UID %q", pv.Name, pv.Spec.ClaimRef.Namespace, pv.Spec.ClaimRef.Name, pv.Spec.ClaimRef.UID).
			fix("if that claim is gone and its data is meant for this one, remove the PersistentVolume's spec.claimRef")), false
	}
	if event := t.cluster.lastWarning(t.claim, hasReason("VolumeMismatch", "FailedBinding")); event != nil {
		return breaks(problem(CheckClaim, object, "%s", event.Message).fix("make the size, class, access modes and volume mode of the two agree")), false
	}
	return waits("%s is being bound", pv.Name).end(), false
}

func hasReason(reasons ...string) func(*corev1.Event) bool {
	return func(event *corev1.Event) bool { return slices.Contains(reasons, event.Reason) }
}

// unprovisioned says why a claim with a sound class has no volume.
func (t *trail) unprovisioned(ctx context.Context) verdict {
	object := describe("PersistentVolumeClaim", t.claim)
	failure := t.cluster.lastWarning(t.claim, hasReason("ProvisioningFailed"))
	delayed := t.class.VolumeBindingMode != nil && *t.class.VolumeBindingMode == storagev1.VolumeBindingWaitForFirstConsumer
	// After a failure the provisioner takes the node back, and the scheduler chooses again.
	if delayed && !binding.IsDelayBindingProvisioning(t.claim) {
		if v := t.unselected(); failure == nil || t.pod == nil || (v.state == LinkBroken && v.findings[0].Check != CheckScheduling) {
			return v
		}
	}
	targets := t.targets(ctx)
	for _, m := range targets {
		if findings := slices.Concat(t.unreachable(m.node), problemsOf(t.vmFindings(m))); len(findings) > 0 {
			return breaks(findings...)
		}
	}
	if findings := t.controllerTrouble(ctx, targets...); len(findings) > 0 {
		return breaks(findings...)
	}
	switch {
	case failure != nil:
		return breaks(problem(CheckProvision, object, "%s", failure.Message).fix("do as the message says; the provisioner goes on trying. docs/troubleshooting.md lists the messages"))
	case t.cluster.isOverdue(t.claim.CreationTimestamp) && (t.pod == nil || t.cluster.isOverdue(t.pod.CreationTimestamp)):
		return breaks(problem(CheckProvision, object, "it has had no volume for %s, and no error is on record", age(&t.claim.CreationTimestamp.Time)).
			fix("a copy of a large disk takes long; otherwise see %s", t.controllerLogs("provisioner")))
	}
	return waits("it is being provisioned")
}

// unselected says why no node has been chosen for a claim that waits for its first pod.
func (t *trail) unselected() verdict {
	if t.pod == nil {
		return waits("the class makes the volume when a pod first uses the claim, and none does")
	}
	allowed := regionOfClass(describe("StorageClass", t.class), t.class)
	if t.pod.Spec.NodeName == "" {
		return t.unscheduled(allowed)
	}
	if v, placed := t.findNode(allowed); !placed {
		return v
	}
	object := describe("PersistentVolumeClaim", t.claim)
	if event := t.cluster.lastWarning(t.claim, hasReason(binder.ReasonNotRescued)); event != nil {
		return breaks(fromError(CheckClaim, object, errors.New(event.Message), "let the scheduler place the pod"))
	}
	finding := problem(CheckScheduling, object, "pod %s was placed on %s without the scheduler's volume binding, so the claim has no node", t.pod.Name, t.pod.Spec.NodeName).
		fix("turn on the chart's claimRescue, or run: kubectl -n %s annotate pvc %s %s=%s", t.claim.Namespace, t.claim.Name, binding.AnnSelectedNode, t.pod.Spec.NodeName)
	return breaks(append(t.controllerFindings(), finding)...)
}
