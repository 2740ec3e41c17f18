package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	privilegeFiles = "Datastore.FileManagement"
	// suspendedAttribute is the official driver's way to keep new volumes off a datastore.
	suspendedAttribute = "cns.vmware.com/datastoreSuspended"
)

// inventory is one reading of a vCenter's tree, without its VMs. It never changes.
type inventory struct {
	entities map[moRef]entity
	// datacenters, hosts and datastores are those in the configured datacenters.
	datacenters, hosts []moRef
	datastores         []*datastore
}

type entity struct {
	name   string
	parent moRef
}

// datastore is a datastore as one datacenter has it.
type datastore struct {
	vc              *vCenter
	ref, browser    moRef
	name, url, kind string
	// path leaves out the datacenter's hidden "datastore" folder: /Lab/Pod1/ds-08.
	path string
	// cluster is the path of its datastore cluster, if it is in one.
	cluster        string
	datacenter     moRef
	datacenterPath string
	// hosts are those that mount it for writing.
	hosts      map[moRef]bool
	accessible bool
	// permitted is true if the account may manage its disks.
	permitted bool
	suspended bool
}

func (vc *vCenter) inventory(ctx context.Context, maxAge time.Duration) (*inventory, error) {
	return vc.inventoryCache.get(ctx, maxAge, func() (*inventory, error) {
		return ask(ctx, vc, func(s *session) (*inventory, error) { return readInventory(ctx, s) })
	})
}

// refreshAfter reads the tree again if a failure shows the last reading to be out
// of date, so that the retry goes by a better one.
func (vc *vCenter) refreshAfter(ctx context.Context, failure error) {
	if !isFault[*types.ManagedObjectNotFound](failure) && !isFault[types.BaseInaccessibleDatastore](failure) {
		return
	}
	if _, err := vc.inventory(ctx, fresh); err != nil {
		vc.log.Debug("The inventory stays as it was", "error", err)
	}
}

// readInventory makes the same few calls whatever the size of the tree.
func readInventory(ctx context.Context, s *session) (*inventory, error) {
	contents, err := retrieveAll(ctx, s,
		properties("Folder", "name", "parent"),
		properties(typePod, "name", "parent"),
		properties(typeDatacenter, "name", "parent"),
		properties("ComputeResource", "name", "parent"),
		properties(typeHost, "name", "parent"),
		properties(typeDatastore, "name", "parent", "summary", "host", "browser", "customValue", "availableField"))
	if err != nil {
		return nil, err
	}
	inv := &inventory{entities: map[moRef]entity{}}
	for _, content := range contents {
		inv.entities[content.Obj] = entityOf(content)
	}
	if inv.datacenters, err = inv.findDatacenters(s.vc); err != nil {
		return nil, err
	}
	for ref := range inv.entities {
		if ref.Type == typeHost && inv.inScope(ref) {
			inv.hosts = append(inv.hosts, ref)
		}
	}
	stores := filter(contents, func(content types.ObjectContent) bool { return content.Obj.Type == typeDatastore })
	for _, read := range decodeReadable[mo.Datastore](stores) {
		if inv.inScope(read.Self) {
			inv.datastores = append(inv.datastores, inv.newDatastore(s.vc, read))
		}
	}
	slices.SortFunc(inv.datastores, func(a, b *datastore) int { return cmp.Compare(a.path, b.path) })

	lacking, err := s.lackingPrivileges(ctx, convert(inv.datastores, func(store *datastore) moRef { return store.ref }), privilegeFiles)
	for _, store := range inv.datastores {
		store.permitted = len(lacking[store.ref]) == 0
	}
	return inv, err
}

func entityOf(content types.ObjectContent) entity {
	var e entity
	for _, property := range content.PropSet {
		switch property.Name {
		case "name":
			e.name, _ = property.Val.(string)
		case "parent":
			e.parent, _ = property.Val.(moRef)
		}
	}
	return e
}

// lineage returns ref and its visible ancestors, nearest first, without the root.
func (inv *inventory) lineage(ref moRef) []moRef {
	var line []moRef
	// A tree that changes while it is read could show a loop.
	for e, ok := inv.entities[ref]; ok && e.parent.Value != "" && !slices.Contains(line, ref); e, ok = inv.entities[ref] {
		line = append(line, ref)
		ref = e.parent
	}
	return line
}

func (inv *inventory) path(ref moRef) string {
	var path string
	for _, step := range inv.lineage(ref) {
		if e := inv.entities[step]; e.parent.Type != typeDatacenter {
			path = "/" + e.name + path
		}
	}
	return path
}

func (inv *inventory) datacenterOf(ref moRef) (moRef, bool) {
	for _, step := range inv.lineage(ref) {
		if step.Type == typeDatacenter {
			return step, true
		}
	}
	return moRef{}, false
}

// inScope gives the benefit of the doubt to what lies in a folder that the account cannot see.
func (inv *inventory) inScope(ref moRef) bool {
	datacenter, known := inv.datacenterOf(ref)
	return !known || slices.Contains(inv.datacenters, datacenter)
}

func (inv *inventory) findDatacenters(vc *vCenter) ([]moRef, error) {
	var all, found []moRef
	for ref := range inv.entities {
		if ref.Type == typeDatacenter {
			all = append(all, ref)
		}
	}
	slices.SortFunc(all, func(a, b moRef) int { return cmp.Compare(a.Value, b.Value) })
	if len(vc.server.Datacenters) == 0 {
		return all, nil
	}
	for _, written := range vc.server.Datacenters {
		matches := filter(all, func(ref moRef) bool { return ref.Value == written || pathMatches(inv.path(ref), written) })
		if len(matches) == 0 {
			return nil, cloud.Errorf(cloud.Precondition, "vCenter %s shows no datacenter %q, only: %s; correct the cloud config, or give the account read access to it",
				vc.name, written, some(convert(all, inv.path)))
		}
		found = append(found, matches...)
	}
	return found, nil
}

// pathMatches is true if written is the path, or its last few names.
func pathMatches(path, written string) bool {
	return strings.HasSuffix(strings.ToLower(path), "/"+strings.ToLower(strings.Trim(written, "/")))
}

func (inv *inventory) newDatastore(vc *vCenter, read mo.Datastore) *datastore {
	store := &datastore{
		vc: vc, ref: read.Self, browser: read.Browser,
		name: read.Name, url: read.Summary.Url, kind: strings.ToLower(read.Summary.Type),
		path:       inv.path(read.Self),
		hosts:      map[moRef]bool{},
		accessible: read.Summary.Accessible,
		suspended:  isSuspended(read),
	}
	if read.Parent != nil && read.Parent.Type == typePod {
		store.cluster = inv.path(*read.Parent)
	}
	var known bool
	if store.datacenter, known = inv.datacenterOf(read.Self); !known && len(inv.datacenters) == 1 {
		store.datacenter = inv.datacenters[0]
	}
	store.datacenterPath = inv.path(store.datacenter)
	// Whether a host can reach it just now is left out, so that one dead host stops no create.
	for _, mount := range read.Host {
		info := mount.MountInfo
		if (info.Mounted == nil || *info.Mounted) && info.AccessMode != string(types.HostMountModeReadOnly) {
			store.hosts[mount.Key] = true
		}
	}
	return store
}

func isSuspended(read mo.Datastore) bool {
	return slices.ContainsFunc(read.CustomValue, func(custom types.BaseCustomFieldValue) bool {
		value, ok := custom.(*types.CustomFieldStringValue)
		return ok && strings.EqualFold(value.Value, "true") && slices.ContainsFunc(read.AvailableField, func(field types.CustomFieldDef) bool {
			return field.Key == value.Key && field.Name == suspendedAttribute
		})
	})
}

// is compares across readings, and across datacenters that share the datastore.
func (d *datastore) is(other *datastore) bool { return d.vc == other.vc && d.url == other.url }

func (d *datastore) in(stores []*datastore) bool { return slices.ContainsFunc(stores, d.is) }

// isObjectStore is true if a top-level folder's name is only an alias for a UUID.
func (d *datastore) isObjectStore() bool { return d.kind == "vsan" || d.kind == "vvol" }

// distinct drops the second sight of a datastore that two datacenters share.
func distinct(stores []*datastore) []*datastore {
	seen := map[[2]string]bool{}
	return filter(stores, func(store *datastore) bool {
		key := [2]string{store.vc.name, store.url}
		first := !seen[key]
		seen[key] = true
		return first
	})
}

func storeNames(stores []*datastore) string {
	return some(convert(stores, func(store *datastore) string { return store.name }))
}

// datastores returns those of every vCenter that answers, and the first failure.
func (b *backend) datastores(ctx context.Context, maxAge time.Duration) ([]*datastore, error) {
	return gather(b.vCenters, func(vc *vCenter) ([]*datastore, error) {
		inv, err := vc.inventory(ctx, maxAge)
		if err != nil {
			return nil, fmt.Errorf("cannot list datastores: %w", err)
		}
		return inv.datastores, nil
	})
}

// lackingPrivileges returns which of the privileges the account lacks on each entity.
func (s *session) lackingPrivileges(ctx context.Context, entities []moRef, privileges ...string) (map[moRef][]string, error) {
	if len(entities) == 0 {
		return nil, nil
	}
	response, err := methods.HasPrivilegeOnEntities(ctx, s, &types.HasPrivilegeOnEntities{
		This: *s.ServiceContent.AuthorizationManager, Entity: entities, SessionId: s.key, PrivId: privileges,
	})
	if err != nil {
		return nil, err
	}
	lacking := map[moRef][]string{}
	for _, entity := range response.Returnval {
		for _, privilege := range entity.PrivAvailability {
			if !privilege.IsGranted {
				lacking[entity.Entity] = append(lacking[entity.Entity], privilege.PrivId)
			}
		}
	}
	return lacking, nil
}
