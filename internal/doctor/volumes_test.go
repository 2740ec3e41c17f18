package doctor_test

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/berth-csi/berth/internal/doctor"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
	"github.com/berth-csi/berth/pkg/cloud"
)

func TestOrphansAreOnlyWhatNothingRefersTo(t *testing.T) {
	onBothClouds(t, func(w *world) {
		near := w.vms[0]
		used := w.addRunningPod("used", near)
		orphan := w.makeDisk("forgotten", near)
		w.must(w.sim.Attach(w.addBoundClaim("stray", near).Disk, near.ID))
		// None of these is an orphan.
		must(w.sim.CreateDisk("not-ours", gib, near.ID))
		underWay := "pvc-" + string(w.addClaim("new", "fast").GetUID())
		w.makeDisk(underWay, near)
		w.addVolume("shouted", cloud.VolumeID(strings.ToUpper(string(w.makeDisk("shouted", near).ID))), "")
		w.create(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: moved}, spec: {capacity: {storage: 1Gi},
  accessModes: [ReadWriteOnce], csi: {driver: other.example, volumeHandle: %q}}}`, w.makeDisk("moved", near).ID)
		elsewhere := must(w.kind.Open(w.ctx, cloud.Options{Config: cloud.ConfigFile(w.sim.ConfigFile()), Cluster: "another"}))
		must(elsewhere.CreateVolume(w.ctx, cloud.CreateRequest{Name: "theirs", Placements: []cloud.Placement{{Topology: near.Topology}}}))
		w.must(elsewhere.Close(w.ctx))

		all := w.volumes(false)
		want := map[string]doctor.VolumeState{"used": "ok", "shouted": "ok", "stray": "stray", "forgotten": "orphan", underWay: "provisioning"}
		if got := statesOf(all.Volumes); !maps.Equal(got, want) {
			w.Errorf("got %v, want %v", got, want)
		}
		row := all.Volumes[slices.IndexFunc(all.Volumes, func(row doctor.VolumeRow) bool { return row.Disk == used.Disk })]
		if row.Claim != "default/used" || row.Bytes != gib || row.Created == nil || len(row.Holders) != 1 || row.Holders[0].Node != "node-1" {
			w.Errorf("got %s", asJSON(row))
		}
		orphans := w.volumes(true).expectProblems(2).
			expect(doctor.Problem, doctor.CheckOrphan, "disk forgotten", string(orphan.ID)).
			expect(doctor.Problem, doctor.CheckDiskHeld, "disk stray", "node node-1")
		if got := statesOf(orphans.Volumes); len(got) != 2 {
			w.Errorf("--orphans lists %v", got)
		}
	})
}

func statesOf(rows []doctor.VolumeRow) map[string]doctor.VolumeState {
	states := map[string]doctor.VolumeState{}
	for _, row := range rows {
		states[row.Name] = row.State
	}
	return states
}

// addSnapshotAPI adds CRDs that take any content, and removes them when the test ends.
func (w *world) addSnapshotAPI() {
	for kind, scope := range map[string]string{"VolumeSnapshot": "Namespaced", "VolumeSnapshotContent": "Cluster", "VolumeSnapshotClass": "Cluster"} {
		plural := strings.Replace(strings.ToLower(kind)+"s", "sss", "sses", 1)
		served := w.dynamic.Resource(schema.GroupVersionResource{Group: "snapshot.storage.k8s.io", Version: "v1", Resource: plural})
		w.Cleanup(func() {
			testenv.Eventually(w, func() error {
				if _, err := served.List(w.ctx, metav1.ListOptions{}); !apierrors.IsNotFound(err) {
					return errors.New(plural + " is still served")
				}
				return nil
			})
		})
		w.create(`
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: %s.snapshot.storage.k8s.io, annotations: {api-approved.kubernetes.io: unapproved}}
spec:
  group: snapshot.storage.k8s.io
  scope: %s
  names: {plural: %[1]s, kind: %[3]s}
  versions: [{name: v1, served: true, storage: true, subresources: {status: {}}, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]`, plural, scope, kind)
		testenv.Eventually(w, func() error { _, err := served.List(w.ctx, metav1.ListOptions{}); return err })
	}
}

func TestOrphanSnapshotsAreListed(t *testing.T) {
	(&world{T: t, ctx: context.Background(), dynamic: dynamic.NewForConfigOrDie(apiserver.Shared(t).Config)}).addSnapshotAPI()
	onBothClouds(t, func(w *world) {
		take := func(name string, of cloud.Volume) cloud.SnapshotID {
			return must(w.backend.(cloud.Snapshotter).CreateSnapshot(w.ctx, cloud.SnapshotRequest{Name: name, Source: of.ID})).ID
		}
		const content = "{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshotContent, metadata: {name: %s}, spec: {source: {%s: %q}}, status: {%s}}"
		disk, busy := w.addBoundClaim("db", w.vms[0]), w.addBoundClaim("busy", w.vms[0])
		w.create(content, "kept", "volumeHandle", disk.ID, "snapshotHandle: "+asJSON(take("kept", disk)))
		w.create(content, "imported", "snapshotHandle", take("imported", disk), "")
		take("under-way", busy)
		w.create(content, "under-way", "volumeHandle", busy.ID, "")
		orphan := take("forgotten", disk)
		if rows := w.volumes(true).expectOnly(doctor.CheckOrphan, string(orphan)).Snapshots; len(rows) != 1 || rows[0].ID != orphan {
			w.Errorf("got %+v, want only %s", rows, orphan)
		}
	})
}

func TestTheSnapshotCRDsAndControllerAreLookedFor(t *testing.T) {
	w := newWorld(t, clouds.Azure(), sim.Options{})
	w.install("--set=snapshotter.enabled=true")
	w.doctor().expectOnly(doctor.CheckSnapshotAPI, "volumesnapshotcontents.snapshot.storage.k8s.io", "snapshotter.enabled")
	w.addSnapshotAPI()
	w.doctor().expectProblems(0).expect(doctor.Note, doctor.CheckSnapshotAPI, "snapshot controller")
	w.create("{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: snapshot-controller-leader, namespace: kube-system}, spec: {renewTime: %s}}", asJSON(metav1.NowMicro()))
	w.doctor().expectNothing()
	w.create("{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: ignored, namespace: default}}")
	w.doctor().expectNothing()
	doctor.LosePatience(t)
	w.doctor().expectOnly(doctor.CheckSnapshotAPI, "default/ignored", "never been given a status")
}

// Scripts depend on these names. docs/commands.md lists them.
func TestTheJSONKeepsItsShape(t *testing.T) {
	w := healthyWorld(t, clouds.Azure())
	w.addRunningPod("db", w.vms[0])
	w.makeDisk("forgotten", w.vms[0])
	must(w.backend.(cloud.Snapshotter).CreateSnapshot(w.ctx, cloud.SnapshotRequest{Name: "old", Source: w.addBoundClaim("source", w.vms[0]).ID}))
	const common = "cloud driver findings skipped version "
	const volume = "volumes volumes.bytes volumes.claim volumes.created volumes.disk volumes.holders volumes.name volumes.persistentVolume volumes.state "
	const finding = "findings.cause findings.check findings.fix findings.object findings.severity "
	reports := map[string]report{
		common: w.doctor(),
		common + "chains chains.links chains.links.detail chains.links.link chains.links.state chains.volume":              w.explain("pod/db"),
		common + finding + volume + "volumes.holders.node volumes.holders.stray volumes.holders.vm volumes.holders.vmName": w.volumes(false),
		common + finding + volume + "snapshots snapshots.bytes snapshots.created snapshots.id snapshots.source":            w.volumes(true),
		common + "nodes nodes.addresses nodes.mismatches nodes.name nodes.nodeID nodes.providerID nodes.registered nodes.zone nodes.vm " +
			"nodes.vm.addresses nodes.vm.hostName nodes.vm.id nodes.vm.name nodes.vm.power nodes.vm.providerID nodes.vm.slotsFree nodes.vm.slotsUsed nodes.vm.uuid": w.nodes(),
	}
	w.options.SkipCloud = true
	reports[common+"skipped.what skipped.why"] = w.doctor()
	for want, found := range reports {
		var tree any
		w.must(json.Unmarshal([]byte(found.json), &tree))
		got := slices.Compact(slices.Sorted(slices.Values(pathsIn("", tree))))
		if want := slices.Sorted(strings.FieldsSeq(want)); !slices.Equal(got, want) || strings.Contains(found.json, "null") {
			t.Errorf("got the fields %v\nwant %v, and no null, in:\n%s", got, want, found.json)
		}
	}
}

func pathsIn(prefix string, tree any) (paths []string) {
	switch tree := tree.(type) {
	case map[string]any:
		for key, value := range tree {
			paths = append(append(paths, prefix+key), pathsIn(prefix+key+".", value)...)
		}
	case []any:
		for _, item := range tree {
			paths = append(paths, pathsIn(prefix, item)...)
		}
	}
	return paths
}
