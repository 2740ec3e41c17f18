package doctor

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/pkg/cloud"
)

// machine is a Node and its VM.
type machine struct {
	node *corev1.Node
	// id is the one in CSINode if the node is registered, or else a guess.
	id         cloud.NodeID
	registered bool
	// vm is valid if err is nil.
	vm  cloud.VM
	err error
}

// readMachines reads the VM of each node.
func (e *exam) readMachines(ctx context.Context, nodes []*corev1.Node) []*machine {
	surveyed := e.survey(ctx, nodes)
	return e.lookUp(ctx, nodes, func(ctx context.Context, ref cloud.VMRef) (cloud.VM, error) {
		if vm, ok := surveyed[ref]; ok {
			return vm, nil
		}
		return e.cloud.backend.GetVM(ctx, ref)
	})
}

// survey spares a large cluster the read quota that it shares with the controller.
func (e *exam) survey(ctx context.Context, nodes []*corev1.Node) map[cloud.VMRef]cloud.VM {
	surveyor, able := e.cloud.backend.(cloud.Surveyor)
	if !able || len(nodes) <= parallelCalls {
		return nil
	}
	e.tryLogin(ctx)
	refs := refsOf(e.locateMachines(ctx, nodes))
	// The only error is errNoCloud.
	surveyed, _ := ask(ctx, e.cloud, listTimeout, func(ctx context.Context) (map[cloud.VMRef]cloud.VM, error) { return surveyor.SurveyVMs(ctx, refs), nil })
	return surveyed
}

// locateMachines is cheaper than readMachines, and fills in only each VM's Ref.
func (e *exam) locateMachines(ctx context.Context, nodes []*corev1.Node) []*machine {
	return e.lookUp(ctx, nodes, func(_ context.Context, ref cloud.VMRef) (cloud.VM, error) { return cloud.VM{Ref: ref}, nil })
}

func (e *exam) lookUp(ctx context.Context, nodes []*corev1.Node, read func(context.Context, cloud.VMRef) (cloud.VM, error)) []*machine {
	byID := func(id cloud.NodeID) (cloud.VM, error) {
		return ask(ctx, e.cloud, readTimeout, func(ctx context.Context) (cloud.VM, error) {
			ref, err := e.cloud.backend.FindVM(ctx, id)
			if err != nil {
				return cloud.VM{}, err
			}
			return read(ctx, ref)
		})
	}
	return inParallel(nodes, func(node *corev1.Node) *machine {
		entry, registered := e.cluster.registrations[node.Name]
		m := &machine{node: node, id: cloud.NodeID(entry.NodeID), registered: registered}
		if !registered {
			m.id = e.platform.guessNodeID(node)
		}
		m.vm, m.err = byID(m.id)
		// A plugin that has gone has left its ID behind.
		if facts, ok := nodefacts.Read(node.Annotations, e.driver); ok && !registered && cloud.KindOf(m.err) == cloud.NotFound {
			m.id = facts.NodeID
			m.vm, m.err = byID(m.id)
		}
		return m
	})
}

// refsOf returns the VMs that were found and that Berth would attach disks to.
func refsOf(machines []*machine) (refs []cloud.VMRef) {
	for _, m := range machines {
		if m.err == nil && !isWindows(m.node) {
			refs = append(refs, m.vm.Ref)
		}
	}
	return refs
}
