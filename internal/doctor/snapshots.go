package doctor

import (
	"context"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/berth-csi/berth/pkg/cloud"
)

const snapshotGroup = "snapshot.storage.k8s.io"

// checkSnapshotAPI looks for the CRDs and the controller, which no driver brings.
func (e *exam) checkSnapshotAPI() {
	c := e.cluster
	if e.install != nil && !slices.ContainsFunc(e.install.Spec.Template.Spec.Containers, func(c corev1.Container) bool { return c.Name == "snapshotter" }) {
		return
	}
	const install = "install the CRDs and the snapshot-controller of kubernetes-csi/external-snapshotter"
	missing := filter([]string{c.snapshotClasses.missingCRD, c.contents.missingCRD, c.snapshots.missingCRD}, func(name string) bool { return name != "" })
	if len(missing) > 0 {
		e.add(problem(CheckSnapshotAPI, "snapshot CRDs", "the cluster lacks %s, so no VolumeSnapshot can be taken", some(missing)).
			fix("%s, or set the chart's snapshotter.enabled to false", install).noteIf(e.install == nil))
		return
	}
	for _, snapshot := range c.snapshots.items {
		if snapshot.Object["status"] == nil && c.isOverdue(snapshot.GetCreationTimestamp()) {
			e.add(problem(CheckSnapshotAPI, "snapshot controller", "none is at work: %s has never been given a status", describe("VolumeSnapshot", snapshot)).
				fix("read its log if it is installed, or else %s", install))
			return
		}
	}
	if c.knows.deployments && !c.snapshotLeaseHeld && !slices.ContainsFunc(c.deployments, runsSnapshotController) {
		e.add(problem(CheckSnapshotAPI, "snapshot controller", "no ready Deployment runs one, and none holds the Lease kube-system/snapshot-controller-leader").
			fix("unless the platform runs it out of sight, %s", install).noteIf(true))
	}
}

func runsSnapshotController(deployment *appsv1.Deployment) bool {
	return deployment.Status.ReadyReplicas > 0 && slices.ContainsFunc(deployment.Spec.Template.Spec.Containers, func(c corev1.Container) bool {
		return strings.Contains(c.Name+" "+c.Image, "snapshot-controller")
	})
}

// orphanSnapshots reports the snapshots made for this cluster that no VolumeSnapshotContent names.
func (e *exam) orphanSnapshots(ctx context.Context) []SnapshotRow {
	rows := []SnapshotRow{}
	snapshotter, able := e.cloud.backend.(cloud.Snapshotter)
	if !able || !e.cluster.knows.contents {
		return rows
	}
	snapshots, err := ask(ctx, e.cloud, listTimeout, func(ctx context.Context) ([]cloud.Snapshot, error) { return snapshotter.ListSnapshots(ctx, "") })
	if err != nil {
		e.cannotList("snapshots", err)
		return rows
	}
	// A content that has no handle yet stands for any snapshot of its source.
	handles, underWay := map[string]bool{}, map[cloud.DiskID]bool{}
	for _, content := range e.cluster.contents.items {
		handle := field(content, "status", "snapshotHandle")
		handles[strings.ToLower(handle)], handles[strings.ToLower(field(content, "spec", "source", "snapshotHandle"))] = true, true
		if source := field(content, "spec", "source", "volumeHandle"); handle == "" && source != "" {
			disk, _ := e.resolve(ctx, cloud.VolumeID(source)) // That of another driver names no disk.
			underWay[disk] = disk != ""
		}
	}
	slices.SortFunc(snapshots, func(a, b cloud.Snapshot) int { return strings.Compare(string(a.ID), string(b.ID)) })
	for _, snapshot := range snapshots {
		if handles[strings.ToLower(string(snapshot.ID))] || snapshot.Created.After(e.cluster.taken) {
			continue
		}
		if source, _ := e.resolve(ctx, snapshot.Source); underWay[source] {
			continue
		}
		rows = append(rows, SnapshotRow{snapshot.ID, snapshot.Source, snapshot.Bytes, knownTime(snapshot.Created)})
		e.add(problem(CheckOrphan, "snapshot "+string(snapshot.ID), "it was taken for this cluster, and no VolumeSnapshotContent refers to it").
			fix("to keep it, make a VolumeSnapshotContent with this snapshotHandle; otherwise delete it in the cloud"))
	}
	return rows
}

func field(object *unstructured.Unstructured, path ...string) string {
	text, _, _ := unstructured.NestedString(object.Object, path...) // Absent is empty.
	return text
}
