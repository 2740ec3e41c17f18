package controller

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/sync/errgroup"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller/internal/flight"
)

const (
	// vmsKept is twice the nodes that Kubernetes supports.
	vmsKept = 10_000
	// trustedForWrites is short, so that a clone with the same UUID is soon noticed.
	trustedForWrites = time.Minute
	// trustedForLists keeps the attacher's re-sync from costing a call per node.
	trustedForLists = 30 * time.Minute
	parallelReads   = 8
)

// directory remembers which VM each node ID names, and the reverse.
type directory struct {
	machines cloud.Machines
	searches flight.Group[cloud.NodeID, cloud.VMRef]
	refs     *lru.Cache[cloud.NodeID, dated[cloud.VMRef]]
	nodeIDs  *lru.Cache[cloud.VMID, dated[[]cloud.NodeID]]
}

type dated[Value any] struct {
	value Value
	read  time.Time
}

func newDirectory(machines cloud.Machines) *directory {
	// These fail only for a size below 1.
	refs, _ := lru.New[cloud.NodeID, dated[cloud.VMRef]](vmsKept)
	nodeIDs, _ := lru.New[cloud.VMID, dated[[]cloud.NodeID]](vmsKept)
	return &directory{machines: machines, refs: refs, nodeIDs: nodeIDs}
}

func (d *directory) find(ctx context.Context, node cloud.NodeID) (cloud.VMRef, error) {
	if known, ok := d.refs.Get(node); ok && time.Since(known.read) < trustedForWrites {
		return known.value, nil
	}
	return d.searches.Do(ctx, node, func(wanted context.Context) (cloud.VMRef, error) {
		ref, err := d.machines.FindVM(wanted, node)
		if err == nil {
			d.refs.Add(node, dated[cloud.VMRef]{ref, time.Now()})
			if known, ok := d.nodeIDs.Peek(ref.ID); ok && !includes(known.value, node) {
				d.nodeIDs.Remove(ref.ID) // The VM was rebuilt.
			}
		}
		return ref, err
	})
}

func (d *directory) forget(node cloud.NodeID) { d.refs.Remove(node) }

// read returns the VM that holds a disk.
func (d *directory) read(ctx context.Context, holder cloud.VMID) (cloud.VM, error) {
	vm, err := d.machines.GetVM(ctx, cloud.VMRef{ID: holder})
	if err == nil {
		d.nodeIDs.Add(holder, dated[[]cloud.NodeID]{vm.NodeIDs, time.Now()})
	}
	return vm, err
}

// spellAll returns each holder's node ID as CSINode has it, or else as Berth would
// report it. A holder that cannot be read goes by its own ID: it must neither
// vanish from a listing nor fail it.
func (d *directory) spellAll(ctx context.Context, holders []cloud.VMID, nodes []Node) map[cloud.VMID]cloud.NodeID {
	registered := map[cloud.NodeID]cloud.NodeID{}
	for _, node := range nodes {
		registered[folded(node.ID)] = node.ID
	}
	holders = slices.Compact(slices.Sorted(slices.Values(holders)))
	candidates := make([][]cloud.NodeID, len(holders))
	var reads errgroup.Group
	reads.SetLimit(parallelReads)
	for i, holder := range holders {
		reads.Go(func() error {
			candidates[i] = append(slices.Clone(d.nodeIDsOf(ctx, holder)), cloud.NodeID(holder))
			return nil
		})
	}
	_ = reads.Wait() // No read returns an error.

	spellings := map[cloud.VMID]cloud.NodeID{}
	for i, holder := range holders {
		spellings[holder] = candidates[i][0]
		for _, id := range slices.Backward(candidates[i]) {
			spellings[holder] = cmp.Or(registered[folded(id)], spellings[holder])
		}
	}
	return spellings
}

func (d *directory) nodeIDsOf(ctx context.Context, holder cloud.VMID) []cloud.NodeID {
	known, ok := d.nodeIDs.Get(holder)
	if !ok || time.Since(known.read) > trustedForLists {
		if vm, err := d.read(ctx, holder); err == nil {
			return vm.NodeIDs
		}
	}
	return known.value
}

func folded(id cloud.NodeID) cloud.NodeID { return cloud.NodeID(strings.ToLower(string(id))) }

func includes(ids []cloud.NodeID, node cloud.NodeID) bool {
	return slices.ContainsFunc(ids, func(id cloud.NodeID) bool { return folded(id) == folded(node) })
}
