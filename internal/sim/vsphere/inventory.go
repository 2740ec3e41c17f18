package vsphere

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"
)

const (
	folderType  = "Folder"
	podType     = "StoragePod"
	clusterType = "ClusterComputeResource"
	vmType      = "VirtualMachine"

	hostsPerCluster = 3
	zoneLabel       = "topology.csi.vmware.com/" + ZoneCategory
)

type inventory struct {
	objects    map[ref]object
	root       *entity
	hosts      []*host
	datastores []*datastore
	vms        []*vm
	// staleGuests are the VMs whose guests do not show their disks yet.
	staleGuests []*vm
	diskDir     string
}

// entity is what everything in the inventory has.
type entity struct {
	self     ref
	name     string
	parent   *entity
	children []*entity
	// hidden means the account has no right to see it.
	hidden     bool
	privileges map[string]bool
	// tasks are queued or running.
	tasks, finished []*task
}

// managed is an object in the inventory.
type managed interface {
	object
	base() *entity
}

func (e *entity) base() *entity { return e }

func (e *entity) child(name string) *entity {
	for _, child := range e.children {
		if child.name == name {
			return child
		}
	}
	return nil
}

func (e *entity) managedEntity() mo.ManagedEntity {
	properties := mo.ManagedEntity{Name: e.name, OverallStatus: types.ManagedEntityStatusGreen}
	if e.parent != nil {
		properties.Parent = &e.parent.self
	}
	for _, t := range slices.Concat(e.finished, e.tasks) {
		properties.RecentTask = append(properties.RecentTask, t.state.Info.Task)
	}
	return properties
}

func refsOf[T interface{ base() *entity }](entities []T, keep func(T) bool) []ref {
	var refs []ref
	for _, e := range entities {
		if !e.base().hidden && (keep == nil || keep(e)) {
			refs = append(refs, e.base().self)
		}
	}
	return refs
}

// place puts a new entity into the inventory.
func place[T managed](c *Cloud, added T, self ref, name string, parent *entity) T {
	*added.base() = entity{self: self, name: name, parent: parent, privileges: map[string]bool{}}
	if parent != nil {
		parent.children = append(parent.children, added.base())
	}
	c.objects[self] = added
	return added
}

// named finds an entity for a test. A name that occurs twice can be given as DATACENTER/NAME.
func named[T managed](c *Cloud, name string) (found T, err error) {
	count := 0
	var search func(at *entity, datacenter string)
	search = func(at *entity, datacenter string) {
		if match, ok := c.objects[at.self].(T); ok && (at.name == name || datacenter+"/"+at.name == name) {
			found = match
			count++
		}
		for _, child := range at.children {
			search(child, datacenter)
		}
	}
	for _, top := range c.root.children {
		search(top, top.name)
	}
	if count != 1 {
		err = fmt.Errorf("%d objects of the right kind are named %q, not one", count, name)
	}
	return found, err
}

// folder is also a datastore cluster.
type folder struct{ entity }

func (f *folder) properties(*call) any {
	properties := mo.Folder{ManagedEntity: f.managedEntity(), ChildEntity: refsOf(f.children, nil), ChildType: []string{folderType}}
	if f.self.Type == podType {
		return &mo.StoragePod{Folder: properties, Summary: &types.StoragePodSummary{Name: f.name}}
	}
	if f.parent == nil {
		properties.ChildType = append(properties.ChildType, "Datacenter")
	}
	return &properties
}

type datacenter struct{ entity }

func (d *datacenter) properties(c *call) any {
	return &mo.Datacenter{
		ManagedEntity: d.managedEntity(),
		VmFolder:      d.child("vm").self, HostFolder: d.child("host").self,
		DatastoreFolder: d.child("datastore").self, NetworkFolder: d.child("network").self,
		Datastore: refsOf(c.datastores, func(store *datastore) bool { return store.datacenter == d }),
	}
}

type cluster struct{ entity }

func (r *cluster) properties(c *call) any {
	inCluster := func(h *host) bool { return h.parent == &r.entity }
	return &mo.ClusterComputeResource{ComputeResource: mo.ComputeResource{
		ManagedEntity: r.managedEntity(),
		Host:          refsOf(r.children, nil),
		Datastore:     refsOf(c.datastores, func(store *datastore) bool { return slices.ContainsFunc(store.hosts, inCluster) }),
	}}
}

type host struct {
	entity
	datacenter   *datacenter
	zone         string
	disconnected bool
}

func (h *host) properties(c *call) any {
	state := types.HostSystemConnectionStateConnected
	if h.disconnected {
		state = types.HostSystemConnectionStateNotResponding
	}
	return &mo.HostSystem{
		ManagedEntity: h.managedEntity(),
		Runtime:       types.HostRuntimeInfo{ConnectionState: state, PowerState: types.HostSystemPowerStatePoweredOn},
		Datastore:     refsOf(c.datastores, h.mounts),
		Vm:            refsOf(c.vms, func(vm *vm) bool { return vm.host == h }),
	}
}

func (h *host) mounts(store *datastore) bool { return slices.Contains(store.hosts, h) }

// populate builds the inventory that the options ask for.
func (c *Cloud) populate() error {
	c.objects = map[ref]object{
		vim25.ServiceInstance:     constant{&mo.ServiceInstance{Content: c.content}},
		*c.content.SessionManager: sessionManager{},
	}
	c.root = &place(c, &folder{}, c.content.RootFolder, "Datacenters", nil).entity

	first, zones := c.addDatacenter(Datacenter), max(1, c.options.Zones)
	for number := 1; number <= zones; number++ {
		zone, store := "", SharedDatastore
		if c.options.Zones > 0 {
			zone = fmt.Sprint("zone-", number)
			store = zone + "-ds"
		}
		if err := c.addCluster(first, zone, store); err != nil {
			return err
		}
	}
	for _, name := range c.settings.MoreDatacenters {
		if err := c.addCluster(c.addDatacenter(name), "", name+"-shared"); err != nil {
			return err
		}
	}
	for i := range c.options.VMs {
		on := c.hosts[i%zones*hostsPerCluster+i/zones%hostsPerCluster]
		if _, err := c.addVM(VMSpec{Name: fmt.Sprint("node-", i+1)}, on); err != nil {
			return err
		}
	}
	// A new guest already shows its boot disk.
	c.staleGuests = nil
	return nil
}

func (c *Cloud) addDatacenter(name string) *datacenter {
	added := place(c, &datacenter{}, c.newRef("Datacenter", "datacenter-"), name, c.root)
	for _, kind := range []string{"vm", "host", "datastore", "network"} {
		place(c, &folder{}, c.newRef(folderType, "group-"+kind[:1]), kind, &added.entity)
	}
	return added
}

// addCluster adds ClusterN with the hosts esx-N-1 to esx-N-3, and a datastore that they share.
func (c *Cloud) addCluster(in *datacenter, zone, store string) error {
	number := len(c.hosts)/hostsPerCluster + 1
	added := place(c, &cluster{}, c.newRef(clusterType, "domain-c"), fmt.Sprint("Cluster", number), in.child("host"))
	var hosts []*host
	for i := range hostsPerCluster {
		name := fmt.Sprintf("esx-%d-%d", number, i+1)
		hosts = append(hosts, place(c, &host{datacenter: in, zone: zone}, c.newRef("HostSystem", "host-"), name, &added.entity))
	}
	c.hosts = append(c.hosts, hosts...)
	c.addDatastore(DatastoreSpec{Name: store}, in, hosts)
	if zone == "" {
		return nil
	}
	return c.tagging.attach(added.self, ZoneCategory, zone)
}

// SetHostConnected cuts a host off from vCenter, or brings it back. Its VMs keep
// running and keep their file locks, but vCenter reports them as off and disconnected.
func (c *Cloud) SetHostConnected(name string, connected bool) error {
	return c.change(func() error {
		found, err := named[*host](c, name)
		if err == nil {
			found.disconnected = !connected
		}
		return err
	})
}

// hostsNamed returns the hosts of a datacenter if there are no names.
func (c *Cloud) hostsNamed(names []string, datacenterName string) ([]*host, error) {
	var hosts []*host
	for _, h := range c.hosts {
		if slices.Contains(names, h.name) || len(names) == 0 && h.datacenter.name == cmp.Or(datacenterName, Datacenter) {
			hosts = append(hosts, h)
		}
	}
	if len(hosts) < max(1, len(names)) {
		return nil, fmt.Errorf("the hosts %q or the datacenter %q do not exist; hosts are named esx-1-1 and so on", names, datacenterName)
	}
	return hosts, nil
}
