package vsphere

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	govmomi "github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"
)

const (
	defaultDatastoreBytes = 100 << 40
	suspendedField        = "cns.vmware.com/datastoreSuspended"
)

// DatastoreSpec describes a datastore. Only Name is required.
type DatastoreSpec struct {
	Name string
	// Bytes is 100 TiB unless set. A disk takes its full size, even if it is thin.
	Bytes int64
	// Type is VMFS unless set: NFS, vsan or VVOL.
	Type string
	// Pod is the datastore cluster that it is in.
	Pod string
	// Hosts mount it. None means all those of Datacenter, which is Lab unless set.
	Hosts      []string
	Datacenter string
	State      DatastoreState
}

// DatastoreState says why a datastore should take no new disk. The zero value is healthy.
type DatastoreState struct {
	// Inaccessible fails every call that needs the datastore.
	Inaccessible bool
	// Maintenance refuses new disks.
	Maintenance bool
	// Suspended sets the custom attribute by which an administrator asks for no new disks.
	Suspended bool
}

type datastore struct {
	entity
	spec       DatastoreSpec
	url        string
	datacenter *datacenter
	hosts      []*host
	used       int64
	// files are the disks, by path within the datastore.
	files map[string]*disk
	// users counts each VM's disks here.
	users map[*vm]int
}

// AddDatastore adds a datastore, and returns its URL.
func (c *Cloud) AddDatastore(spec DatastoreSpec) (url string, err error) {
	err = c.change(func() error {
		hosts, err := c.hostsNamed(spec.Hosts, spec.Datacenter)
		if err != nil {
			return err
		}
		if spec.Name == "" || c.datastoreIn(hosts[0].datacenter, spec.Name) != nil {
			return fmt.Errorf("the datastore name %q is empty or taken", spec.Name)
		}
		url = c.addDatastore(spec, hosts[0].datacenter, hosts).url
		return nil
	})
	return url, err
}

// SetDatastoreState takes a datastore out of service, or puts it back.
func (c *Cloud) SetDatastoreState(name string, state DatastoreState) error {
	return c.change(func() error {
		store, err := named[*datastore](c, name)
		if err == nil {
			store.spec.State = state
		}
		return err
	})
}

// DatastoreURL is empty if no one datastore has that name.
func (c *Cloud) DatastoreURL(name string) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	store, err := named[*datastore](c, name)
	if err != nil {
		return ""
	}
	return store.url
}

func (c *Cloud) addDatastore(spec DatastoreSpec, in *datacenter, hosts []*host) *datastore {
	spec.Bytes, spec.Type = cmp.Or(spec.Bytes, defaultDatastoreBytes), cmp.Or(spec.Type, "VMFS")
	parent := in.child("datastore")
	if spec.Pod != "" {
		if parent.child(spec.Pod) == nil {
			place(c, &folder{}, c.newRef(podType, "group-p"), spec.Pod, parent)
		}
		parent = parent.child(spec.Pod)
	}
	store := place(c, &datastore{
		spec: spec, url: "ds:///vmfs/volumes/" + c.newUUID() + "/", datacenter: in, hosts: hosts,
		files: map[string]*disk{}, users: map[*vm]int{},
	}, c.newRef("Datastore", "datastore-"), spec.Name, parent)
	c.objects[store.browser()] = browser{store}
	c.datastores = append(c.datastores, store)
	return store
}

func (c *Cloud) datastoreIn(in *datacenter, name string) *datastore {
	for _, store := range c.datastores {
		if store.datacenter == in && store.name == name {
			return store
		}
	}
	return nil
}

var deltaSuffix = regexp.MustCompile(`-\d{6}\.vmdk$`)

// fileIn returns the disk at a path such as "[datastore] dir/name.vmdk" or one of its deltas, or nil.
func (c *Cloud) fileIn(in *datacenter, name string) *disk {
	var parsed govmomi.DatastorePath
	if !parsed.FromString(name) {
		return nil
	}
	if store := c.datastoreIn(in, parsed.Datastore); store != nil {
		return cmp.Or(store.files[parsed.Path], store.files[deltaSuffix.ReplaceAllString(parsed.Path, ".vmdk")])
	}
	return nil
}

func (s *datastore) properties(c *call) any {
	accessible := !s.spec.State.Inaccessible
	properties := &mo.Datastore{
		ManagedEntity: s.managedEntity(),
		Summary: types.DatastoreSummary{
			Datastore: &s.self, Name: s.name, Url: s.url, Type: s.spec.Type, Capacity: s.spec.Bytes, FreeSpace: s.spec.Bytes - s.used,
			Accessible: accessible, MultipleHostAccess: new(len(s.hosts) > 1), MaintenanceMode: "normal",
		},
		Info:    &types.DatastoreInfo{Name: s.name, Url: s.url, FreeSpace: s.spec.Bytes - s.used, MaxVirtualDiskCapacity: maxDiskMiB << 20},
		Browser: s.browser(),
		Vm:      refsOf(c.vms, func(vm *vm) bool { return s.users[vm] > 0 }),
	}
	for _, h := range s.hosts {
		mount := types.HostMountInfo{AccessMode: "readWrite", Mounted: new(true), Accessible: &accessible}
		properties.Host = append(properties.Host, types.DatastoreHostMount{Key: h.self, MountInfo: mount})
	}
	if s.spec.State.Maintenance {
		properties.Summary.MaintenanceMode = "inMaintenance"
	}
	if s.spec.State.Suspended {
		const key = 101
		properties.AvailableField = []types.CustomFieldDef{{Key: key, Name: suspendedField, Type: "string"}}
		properties.CustomValue = []types.BaseCustomFieldValue{
			&types.CustomFieldStringValue{CustomFieldValue: types.CustomFieldValue{Key: key}, Value: "true"},
		}
	}
	return properties
}

func (s *datastore) checkAccessible() error {
	if s.spec.State.Inaccessible {
		detail := types.InvalidDatastore{Datastore: &s.self, Name: s.name}
		return faultf(&types.InaccessibleDatastore{InvalidDatastore: detail}, "Datastore '%s' is not accessible.", s.name)
	}
	return nil
}

func (s *datastore) checkRoom(bytes int64) error {
	switch {
	case s.spec.State.Maintenance:
		return invalidState("Datastore '" + s.name + "' is in maintenance mode.")
	case bytes > s.spec.Bytes-s.used:
		return faultf(&types.NoDiskSpace{Datastore: s.name}, "Insufficient disk space on datastore '%s'.", s.name)
	default:
		return s.checkAccessible()
	}
}

// usableDatastore finds a datastore whose files the account may manage.
func (c *call) usableDatastore(target ref) (*datastore, error) {
	store, err := lookUp[*datastore](c, target)
	if err != nil {
		return nil, err
	}
	return store, cmp.Or(c.require(&store.entity, FileManagement), store.checkAccessible())
}

type browser struct{ store *datastore }

func (b browser) properties(*call) any {
	return &mo.HostDatastoreBrowser{Datastore: []ref{b.store.self}}
}

func (s *datastore) browser() ref {
	return ref{Type: "HostDatastoreBrowser", Value: "datastoreBrowser-" + s.self.Value}
}

func (c *call) searchDatastore(request *types.SearchDatastore_Task) (job, error) {
	found, err := lookUp[browser](c, request.This)
	if err != nil {
		return job{}, err
	}
	store := found.store
	return job{descriptionID: "host.DatastoreBrowser.search", on: &store.entity, run: func() (any, error) {
		return store.search(request.DatastorePath, cmp.Or(request.SearchSpec, &types.HostDatastoreBrowserSearchSpec{}))
	}}, c.require(&store.entity, BrowseDatastore)
}

func (s *datastore) search(folderPath string, spec *types.HostDatastoreBrowserSearchSpec) (any, error) {
	var parsed govmomi.DatastorePath
	if !parsed.FromString(folderPath) || parsed.Datastore != s.name {
		return nil, faultf(&types.InvalidDatastorePath{DatastorePath: folderPath}, "Invalid datastore path '%s'.", folderPath)
	}
	if err := s.checkAccessible(); err != nil {
		return nil, err
	}
	directory := path.Clean(strings.Trim(parsed.Path, "/"))
	result, exists := types.HostDatastoreBrowserSearchResults{Datastore: &s.self, FolderPath: folderPath}, directory == "."
	for _, file := range slices.Sorted(maps.Keys(s.files)) {
		if path.Dir(file) != directory {
			continue
		}
		exists = true
		matches := func(pattern string) bool {
			matched, _ := path.Match(pattern, path.Base(file))
			return matched
		}
		if len(spec.MatchPattern) == 0 || slices.ContainsFunc(spec.MatchPattern, matches) {
			result.File = append(result.File, s.files[file].fileInfo(spec.Query))
		}
	}
	if !exists {
		return nil, fileNotFound(folderPath)
	}
	return result, nil
}

// fileInfo tells a disk's capacity only to a query that asks for it.
func (d *disk) fileInfo(queries []types.BaseFileQuery) types.BaseFileInfo {
	info := types.FileInfo{Path: path.Base(d.path)}
	for _, query := range queries {
		if query, ok := query.(*types.VmDiskFileQuery); ok {
			detailed := &types.VmDiskFileInfo{FileInfo: info}
			if query.Details != nil && query.Details.CapacityKb {
				detailed.CapacityKb = d.bytes >> 10
			}
			return detailed
		}
	}
	return &info
}
