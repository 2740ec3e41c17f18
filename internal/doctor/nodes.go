package doctor

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/pkg/cloud"
)

// Nodes sets each Node beside its VM.
func Nodes(ctx context.Context, options Options) (*Report, error) {
	return examine(ctx, options, scope{}, func(e *exam) error {
		machines := e.readMachines(ctx, e.cluster.nodes)
		identities := newIdentities(machines)
		e.report.Nodes = []NodeRow{}
		for _, m := range machines {
			e.add(e.nodeFindings(m)...)
			e.add(identities.check(m)...)
			e.report.Nodes = append(e.report.Nodes, e.rowOf(m, identities.mismatches(m)))
		}
		return nil
	})
}

func (e *exam) rowOf(m *machine, mismatches []mismatch) NodeRow {
	row := NodeRow{
		Name: m.node.Name, NodeID: m.id, Registered: m.registered, ProviderID: m.node.Spec.ProviderID,
		Addresses: texts(addressesOf(m.node)), Zone: e.zoneOf(m.node), Mismatches: []string{},
	}
	for _, mismatch := range mismatches {
		row.Mismatches = append(row.Mismatches, mismatch.field)
	}
	if vm := m.vm; m.err == nil {
		row.VM = &VMRow{vm.Ref.ID, vm.Ref.UUID, vm.Name, vm.HostName, texts(vm.Addresses), vm.ProviderID, vm.Power, len(vm.Disks), vm.FreeSlots}
	}
	return row
}

// zoneOf joins the values of the labels by which the driver's volumes are placed.
func (e *exam) zoneOf(node *corev1.Node) string {
	var values []string
	for _, key := range slices.Sorted(slices.Values(e.cluster.registrations[node.Name].TopologyKeys)) {
		if value := node.Labels[key]; value != "" && !slices.Contains(values, value) {
			values = append(values, value)
		}
	}
	return cmp.Or(strings.Join(values, "/"), node.Labels[corev1.LabelTopologyZone])
}

// nodeFindings is all that keeps volumes from a node.
func (e *exam) nodeFindings(m *machine) []Finding {
	if isWindows(m.node) {
		// A node that no driver of this name serves has nothing to lose.
		return []Finding{windowsFinding(m.node).noteIf(!m.registered && len(e.cluster.attachmentsOn[m.node.Name]) == 0)}
	}
	findings := e.vmFindings(m)
	if e.install != nil {
		findings = append(findings, e.pluginFindings(m.node)...)
	}
	if len(findings) == 0 && m.registered && hasTaint(m.node, nodefacts.StartupTaint(e.driver)) {
		findings = append(findings, problem(CheckNodePlugin, describe("Node", m.node), "it still has the taint %s, which keeps pods off it", nodefacts.StartupTaint(e.driver)).
			fix("the controller lifts it once CSINode shows the node's limit; if it stays, see kubectl describe node %s", m.node.Name).
			noteIf(!e.cluster.isOverdue(m.node.CreationTimestamp)))
	}
	if m.err == nil && m.vm.Unfit == nil && m.vm.FreeSlots == 0 {
		findings = append(findings, e.fullVMFinding(m).noteIf(true))
	}
	return findings
}

func windowsFinding(node *corev1.Node) Finding {
	return problem(CheckNotServed, describe("Node", node), "it runs Windows, and Berth has a node plugin for Linux only").
		fix("run pods that need disks on Linux nodes, or keep the official driver and install Berth under another driverName")
}

// vmFindings is what the cloud says against a node's VM.
func (e *exam) vmFindings(m *machine) []Finding {
	object := describe("Node", m.node)
	switch {
	case errors.Is(m.err, errNoCloud):
		return nil
	case cloud.KindOf(m.err) == cloud.NotFound:
		cause, _ := split(m.err)
		return []Finding{problem(CheckNoVM, object, "it has no VM (node ID %q): %s", m.id, cause).
			fix("if the VM exists, let the account see it and check that the cloud config covers where it is; if it was rebuilt, restart the node plugin; " +
				"if it is gone, delete the Node; if the machine is no VM of this cloud, keep pods that need disks off it")}
	case m.err != nil:
		return []Finding{fromError(CheckVM, object, m.err, "try again, and check the account's rights on its VM")}
	case m.vm.Unfit != nil:
		return []Finding{fromError(CheckVM, object, m.vm.Unfit, "change that setting of VM "+m.vm.Name)}
	case m.vm.Power == cloud.PoweredOff:
		return []Finding{problem(CheckVM, object, "its VM %s is powered off", m.vm.Name).
			fix("start the VM; to move its pods and disks instead, turn on failover or taint the Node %s", corev1.TaintNodeOutOfService).
			noteIf(len(e.cluster.attachmentsOn[m.node.Name]) == 0 && !isReady(m.node))}
	}
	return nil
}

// pluginFindings says why a node has no working node plugin.
func (e *exam) pluginFindings(node *corev1.Node) []Finding {
	_, registered := e.cluster.registrations[node.Name]
	object := describe("Node", node)
	at := slices.IndexFunc(e.cluster.berthPods, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == node.Name && e.install.owns(pod, "node") })
	if at < 0 {
		if registered {
			return nil
		}
		return []Finding{problem(CheckNodePlugin, object, "no node plugin runs on it: its CSINode does not list %s", e.driver).
			fix("let the node DaemonSet run there: compare the chart's node.enabled, node.tolerations, node.nodeSelector and node.affinity with the node's taints and labels")}
	}
	pod := e.cluster.berthPods[at]
	logs := "kubectl -n " + pod.Namespace + " logs " + pod.Name
	switch {
	case !isReady(node):
		return []Finding{notReadyFinding(node).noteIf(len(e.cluster.attachmentsOn[node.Name]) == 0)}
	case conditionOf(pod, corev1.PodReady).Status != corev1.ConditionTrue:
		return []Finding{problem(CheckNodePlugin, object, "its node plugin is not ready: in pod %s, %s", pod.Name, whyNotReady(pod)).fix("see %s", logs)}
	case !registered:
		return []Finding{problem(CheckNodePlugin, object, "the node plugin in pod %s has not registered with kubelet: CSINode does not list %s", pod.Name, e.driver).
			fix("see %s, and check that the chart's node.kubeletDir is kubelet's root directory", logs)}
	}
	return nil
}

func notReadyFinding(node *corev1.Node) Finding {
	return problem(CheckNode, describe("Node", node), "it is not ready, so nothing is mounted or unmounted there").
		fix("bring its kubelet back; if the VM is lost, power it off, then let failover act or taint the Node %s", corev1.TaintNodeOutOfService)
}

func (e *exam) fullVMFinding(m *machine) Finding {
	return problem(CheckNodeFull, describe("Node", m.node), "its VM %s has no free slot: it holds %d disks, and Kubernetes has %d attachments for the node",
		m.vm.Name, len(m.vm.Disks), len(e.cluster.attachmentsOn[m.node.Name])).
		fix("run the pod on another node, detach disks that are not needed (berth volumes --orphans lists stray ones), or %s", e.platform.moreSlots)
}
