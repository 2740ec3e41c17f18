package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/vmware/govmomi/vim25/mo"

	"github.com/berth-csi/berth/pkg/cloud"
)

// host is an ESXi host.
type host struct {
	vc  *vCenter
	ref moRef
}

// hostSet is the hosts from which a disk must be reachable, with their names.
// An empty one means that nothing is known of where the nodes run.
type hostSet map[host]string

// mounting counts the hosts that mount a datastore.
func (hosts hostSet) mounting(store *datastore) int {
	count := 0
	for each := range hosts {
		if each.vc == store.vc && store.hosts[each.ref] {
			count++
		}
	}
	return count
}

// sharedAmong returns the datastores that all the hosts mount. One that a class
// names need only be on some: where the pods run is then the user's business.
func (hosts hostSet) sharedAmong(stores []*datastore, named bool) []*datastore {
	if len(hosts) == 0 && !named {
		widest := len(slices.MaxFunc(stores, func(a, b *datastore) int { return cmp.Compare(len(a.hosts), len(b.hosts)) }).hosts)
		return filter(stores, func(store *datastore) bool { return len(store.hosts) == widest })
	}
	shared := filter(stores, func(store *datastore) bool { return hosts.mounting(store) == len(hosts) })
	if len(shared) == 0 && named {
		return filter(stores, func(store *datastore) bool { return hosts.mounting(store) > 0 })
	}
	// A host's own disk would pin the VM to it, even if all nodes are there today.
	if notLocal := filter(shared, func(store *datastore) bool { return len(store.hosts) > 1 }); len(notLocal) > 0 {
		return notLocal
	}
	return shared
}

func (hosts hostSet) describe(placement cloud.Placement) string {
	names := "the hosts " + some(slices.Sorted(maps.Values(hosts)))
	if len(placement.Topology) == 0 {
		return names
	}
	return fmt.Sprintf("%s in %v", names, map[string]string(placement.Topology))
}

// hostsOf returns the hosts of a placement's nodes or, if none has a VM, those tagged with its place.
func (b *backend) hostsOf(ctx context.Context, placement cloud.Placement, maxAge time.Duration) (hostSet, error) {
	hosts, err := b.findHosts(ctx, func(vc *vCenter, _ *inventory) ([]moRef, error) { return vc.hostsOfNodes(ctx, placement.Nodes, maxAge) })
	if err != nil || len(hosts) > 0 || len(placement.Topology) == 0 || len(b.config.Topology) == 0 {
		return hosts, err
	}
	hosts, err = b.findHosts(ctx, func(vc *vCenter, inv *inventory) ([]moRef, error) {
		return b.hostsIn(ctx, vc, inv, placement.Topology, maxAge)
	})
	if err == nil && len(hosts) == 0 {
		err = cloud.Errorf(cloud.Exhausted, "no host is tagged as %v; check the class's allowedTopologies and the tags in vCenter", map[string]string(placement.Topology))
	}
	return hosts, err
}

// findHosts lets a vCenter fail if another has hosts: a place lies in one vCenter.
func (b *backend) findHosts(ctx context.Context, find func(*vCenter, *inventory) ([]moRef, error)) (hostSet, error) {
	hosts := hostSet{}
	var downErr error
	for _, vc := range b.vCenters {
		var refs []moRef
		inv, err := vc.inventory(ctx, recent)
		if err == nil {
			refs, err = find(vc, inv)
		}
		for _, ref := range refs {
			hosts[host{vc, ref}] = cmp.Or(inv.entities[ref].name, ref.Value)
		}
		downErr = cmp.Or(downErr, err)
	}
	if len(hosts) > 0 {
		return hosts, nil
	}
	return nil, downErr
}

// vmHosts is one reading of where every VM runs.
type vmHosts struct {
	began  time.Time
	byUUID map[cloud.VMUUID][]moRef
	// sought holds the nodes that have no VM here, and are no reason to read again.
	sought *sync.Map
}

// hostsOfNodes passes over a node that has no VM, or several. A node that is
// new since the last reading brings on another.
func (vc *vCenter) hostsOfNodes(ctx context.Context, nodes []cloud.NodeID, maxAge time.Duration) ([]moRef, error) {
	if len(nodes) == 0 {
		return nil, nil
	}
	asked := time.Now()
	for sought := new(sync.Map); ; maxAge = fresh {
		reading, err := vc.vmHostCache.get(ctx, maxAge, func() (*vmHosts, error) { return vc.readVMHosts(ctx, sought) })
		if err != nil {
			return nil, fmt.Errorf("cannot tell where the nodes run: %w", err)
		}
		hosts, unseen := reading.find(nodes)
		if len(unseen) == 0 || !reading.began.Before(asked) {
			for _, node := range unseen {
				reading.sought.Store(node, nil)
			}
			return hosts, nil
		}
		sought = reading.sought
	}
}

func (r *vmHosts) find(nodes []cloud.NodeID) (hosts []moRef, unseen []cloud.NodeID) {
	for _, node := range nodes {
		id, ok := parseVMUUID(string(node))
		found := r.byUUID[id]
		if len(found) == 0 {
			found = r.byUUID[swapUUID(id)]
		}
		if len(found) == 1 {
			hosts = append(hosts, found[0])
		} else if _, sought := r.sought.Load(node); ok && len(found) == 0 && !sought {
			unseen = append(unseen, node)
		}
	}
	return hosts, unseen
}

func (vc *vCenter) readVMHosts(ctx context.Context, sought *sync.Map) (*vmHosts, error) {
	began := time.Now()
	return ask(ctx, vc, func(s *session) (*vmHosts, error) {
		contents, err := retrieveAll(ctx, s, properties(typeVM, "config.uuid", "runtime.host"))
		reading := &vmHosts{began: began, sought: sought, byUUID: map[cloud.VMUUID][]moRef{}}
		for _, vm := range decodeReadable[mo.VirtualMachine](contents) {
			if vm.Config != nil && vm.Runtime.Host != nil {
				if id, ok := parseVMUUID(vm.Config.Uuid); ok {
					reading.byUUID[id] = append(reading.byUUID[id], *vm.Runtime.Host)
				}
			}
		}
		return reading, err
	})
}

// reach returns the places whose hosts all mount the datastore: of those asked
// for, or of all if the request named none.
func (b *backend) reach(ctx context.Context, store *datastore, placements []cloud.Placement) ([]cloud.Topology, error) {
	if len(b.config.Topology) == 0 {
		return nil, nil
	}
	placements = filter(placements, func(placement cloud.Placement) bool { return len(placement.Topology) > 0 })
	if len(placements) == 0 {
		return b.placesMounting(ctx, store)
	}
	var reach, partly []cloud.Topology
	var downErr error
	for _, placement := range placements {
		hosts, err := b.hostsOf(ctx, placement, recent)
		if cloud.KindOf(err) != cloud.Exhausted {
			downErr = cmp.Or(downErr, err)
		}
		if mounting := hosts.mounting(store); err == nil && mounting == len(hosts) {
			reach = appendPlace(reach, placement.Topology)
		} else if mounting > 0 {
			partly = appendPlace(partly, placement.Topology)
		}
	}
	// A node that has come since the disk was made must not cost the claim its disk.
	if len(reach) == 0 {
		reach = partly
	}
	if len(reach) == 0 {
		return nil, cmp.Or(downErr, cloud.Errorf(cloud.AlreadyExists,
			"it exists on datastore %s, which none of the places asked for can reach; choose another name", store.name))
	}
	return reach, nil
}

func appendPlace(places []cloud.Topology, place cloud.Topology) []cloud.Topology {
	if slices.ContainsFunc(places, func(other cloud.Topology) bool { return maps.Equal(other, place) }) {
		return places
	}
	return append(places, place)
}
