package doctor_test

import (
	"encoding/json"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

// The objects here are written as kubelet, the scheduler and the sidecars write them.

func asJSON(value any) string { return string(must(json.Marshal(value))) }

// addBareNode adds a Node on which no plugin has ever run.
func (w *world) addBareNode(name string, vm sim.VM) {
	w.Helper()
	labels := map[string]string{"kubernetes.io/hostname": name}
	maps.Copy(labels, vm.Topology)
	w.create(`
apiVersion: v1
kind: Node
metadata: {name: %s, labels: %s}
spec: {providerID: %q}
status: {nodeInfo: {systemUUID: %q}, conditions: [{type: Ready, status: "True"}]}`, name, asJSON(labels), w.providerID(vm), vm.UUID)
}

func (w *world) providerID(vm sim.VM) string {
	return byCloud(w, "azure://"+string(vm.ID), "vsphere://"+string(vm.UUID))
}

func (w *world) addNode(name string, vm sim.VM) {
	w.Helper()
	w.addBareNode(name, vm)
	w.register(name, vm, vm.FreeSlots)
	w.create(`
apiVersion: v1
kind: Pod
metadata:
  name: plugin-%s
  namespace: %s
  labels: {app.kubernetes.io/name: berth, app.kubernetes.io/instance: berth, app.kubernetes.io/component: node}
spec: {nodeName: %[1]s, containers: [{name: node, image: berth}]}
status: {phase: Running, conditions: [{type: Ready, status: "True"}]}`, name, installNamespace)
}

func (w *world) register(name string, vm sim.VM, limit int) {
	w.Helper()
	w.create(`
apiVersion: storage.k8s.io/v1
kind: CSINode
metadata: {name: %s}
spec: {drivers: [{name: %s, nodeID: %q, topologyKeys: %s, allocatable: {count: %d}}]}`,
		name, w.kind.Driver, vm.NodeID, asJSON(slices.Collect(maps.Keys(vm.Topology))), limit)
}

func (w *world) addClass(name, more string) {
	w.Helper()
	w.create("apiVersion: storage.k8s.io/v1\nkind: StorageClass\nmetadata: {name: %s}\nprovisioner: %s\nvolumeBindingMode: WaitForFirstConsumer\n%s", name, w.kind.Driver, more)
}

// addClaim adds a claim that has no volume.
func (w *world) addClaim(name, class string) *unstructured.Unstructured {
	w.Helper()
	return w.create(`
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: %s, namespace: %s}
spec: {storageClassName: %q, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}`, name, appNamespace, class)
}

func (w *world) selectNode(claim, node string) {
	w.Helper()
	w.patch(claimKind, appNamespace, claim, "metadata: {annotations: {volume.kubernetes.io/selected-node: "+node+"}}")
}

// addPod adds a pending pod. more holds further lines of its spec.
func (w *world) addPod(name, claim, more string) *unstructured.Unstructured {
	w.Helper()
	return w.create(`
apiVersion: v1
kind: Pod
metadata: {name: %s, namespace: %s}
spec:
  containers: [{name: main, image: app}]
  volumes: [{name: data, persistentVolumeClaim: {claimName: %s}}]
  %s`, name, appNamespace, claim, more)
}

func (w *world) unschedulable(pod, message string) {
	w.Helper()
	w.patch(podKind, appNamespace, pod, `status: {conditions: [{type: PodScheduled, status: "False", message: `+asJSON(message)+`}]}`, "status")
}

func (w *world) warn(about *unstructured.Unstructured, reason, message string) {
	w.Helper()
	w.create(`
apiVersion: v1
kind: Event
metadata: {generateName: warning-, namespace: %s}
involvedObject: {kind: %s, namespace: %[1]s, name: %[3]s, uid: %q}
type: Warning
reason: %s
message: %s`, appNamespace, about.GetKind(), about.GetName(), about.GetUID(), reason, asJSON(message))
}

// makeDisk makes a disk for this cluster, as the controller would.
func (w *world) makeDisk(name string, near sim.VM) cloud.Volume {
	w.Helper()
	return must(w.backend.CreateVolume(w.ctx, cloud.CreateRequest{
		Name: name, Size: cloud.SizeRange{Required: gib},
		Placements: []cloud.Placement{{Topology: near.Topology, Nodes: []cloud.NodeID{near.NodeID}}},
	}))
}

// addVolume adds the PersistentVolume pv-NAME. more holds further lines of its spec.
func (w *world) addVolume(name string, handle cloud.VolumeID, more string) {
	w.Helper()
	w.create(`
apiVersion: v1
kind: PersistentVolume
metadata: {name: pv-%s}
spec:
  capacity: {storage: 1Gi}
  accessModes: [ReadWriteOnce]
  claimRef: {namespace: %s, name: %[1]s}
  csi: {driver: %[3]s, volumeHandle: %q}
  %s`, name, appNamespace, w.kind.Driver, handle, more)
}

func (w *world) bind(claim string) {
	w.Helper()
	w.addClaim(claim, "fast")
	w.patch(claimKind, appNamespace, claim, "spec: {volumeName: pv-"+claim+"}")
	w.patch(claimKind, appNamespace, claim, "status: {phase: Bound}", "status")
}

// addBoundClaim adds a claim, its PersistentVolume and its disk, in the zone of a VM.
func (w *world) addBoundClaim(name string, near sim.VM) cloud.Volume {
	w.Helper()
	disk := w.makeDisk(name, near)
	key, zone := zoneOf(near)
	w.addVolume(name, disk.ID, "nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: "+key+", operator: In, values: ["+zone+"]}]}]}}")
	w.bind(name)
	return disk
}

func zoneOf(vm sim.VM) (key, zone string) {
	key = slices.Min(slices.Collect(maps.Keys(vm.Topology)))
	return key, vm.Topology[key]
}

func (w *world) addAttachment(claim, node, status string) {
	w.Helper()
	w.create(`
apiVersion: storage.k8s.io/v1
kind: VolumeAttachment
metadata: {name: csi-%s-%s}
spec: {attacher: %s, nodeName: %[2]s, source: {persistentVolumeName: pv-%[1]s}}
status: %[4]s`, claim, node, w.kind.Driver, status)
}

// attach attaches a claim's disk, in the cloud and on record.
func (w *world) attach(claim string, disk cloud.Volume, vm sim.VM) {
	w.Helper()
	w.must(w.sim.Attach(disk.Disk, vm.ID))
	disks := w.sim.Disks()
	slot := disks[slices.IndexFunc(disks, func(d sim.Disk) bool { return d.ID == disk.Disk })].Holders[vm.ID]
	w.addAttachment(claim, vm.Name, "{attached: true, attachmentMetadata: "+asJSON(slot)+"}")
}

// addRunningPod adds a pod and a claim, both of that name, with every link in order.
func (w *world) addRunningPod(name string, vm sim.VM) cloud.Volume {
	w.Helper()
	disk := w.addBoundClaim(name, vm)
	w.attach(name, disk, vm)
	w.addPod(name, name, "nodeName: "+vm.Name)
	w.patch(podKind, appNamespace, name, "status: {phase: Running}", "status")
	return disk
}

// addWaitingPod adds a pod and a claim, both of that name, whose attach has been asked for.
func (w *world) addWaitingPod(name string, vm sim.VM) cloud.Volume {
	w.Helper()
	disk := w.addBoundClaim(name, vm)
	w.addAttachment(name, vm.Name, "{attached: false}")
	w.addPod(name, name, "nodeName: "+vm.Name)
	return disk
}
