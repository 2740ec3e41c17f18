package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

func (b *backend) ResolveDisk(ctx context.Context, id cloud.VolumeID) (cloud.DiskID, error) {
	h, err := b.resolve(ctx, id)
	if err != nil {
		return "", err
	}
	return h.diskID(), nil
}

func (h handle) diskID() cloud.DiskID { return cmp.Or(h.fcd, cloud.DiskID(h.path.String())) }

// resolve returns a path only if it is that of no First Class Disk.
func (b *backend) resolve(ctx context.Context, id cloud.VolumeID) (handle, error) {
	h, err := parseVolumeID(id)
	if err != nil || !h.isPath() {
		return h, err
	}
	resolved, err := b.resolvePath(ctx, h.path)
	if err != nil {
		return handle{}, fmt.Errorf("cannot tell which disk %s is: %w", h.path, err)
	}
	return resolved, nil
}

func (b *backend) resolvePath(ctx context.Context, written vmdkPath) (handle, error) {
	if id, err := b.paths.lookUp(ctx, written); err != nil || id != "" {
		return handle{fcd: id}, err
	}
	stores, err := b.datastoresNamed(ctx, written.datastore)
	if err != nil {
		return handle{}, err
	}
	actual := written
	var matches []disk
	for _, store := range stores {
		if actual, err = store.truePath(ctx, written); err != nil {
			return handle{}, err
		}
		found, err := b.registeredAt(ctx, store, actual)
		if err != nil {
			return handle{}, err
		}
		matches = append(matches, found...)
	}
	switch len(matches) {
	case 0:
		return handle{path: actual}, nil
	case 1:
		b.paths.note(written, matches[0].id)
		b.paths.note(actual, matches[0].id)
		return handle{fcd: matches[0].id}, nil
	default:
		return handle{}, ambiguousPath(matches)
	}
}

func ambiguousPath(matches []disk) error {
	return cloud.Errorf(cloud.Precondition, "the path is on several datastores of one name (%s); rename a datastore, or list fewer datacenters in the cloud config",
		some(convert(matches, func(d disk) string { return d.store.vc.name + d.store.path })))
}

func (b *backend) registeredAt(ctx context.Context, store *datastore, at vmdkPath) ([]disk, error) {
	disks, err := b.list(ctx, store)
	if err != nil {
		return nil, err
	}
	return gather(filter(disks, func(d disk) bool { return d.base == at }), func(last disk) ([]disk, error) {
		d, err := b.readDisk(ctx, store, last.id)
		if isAbsent(err) || (err == nil && d.base != at) {
			return nil, nil
		}
		return []disk{d}, err
	})
}

// datastoresNamed may return several: a name is unique only in its datacenter.
func (b *backend) datastoresNamed(ctx context.Context, name string) ([]*datastore, error) {
	for _, maxAge := range []time.Duration{recent, fresh} {
		all, err := b.datastores(ctx, maxAge)
		named := distinct(filter(all, func(store *datastore) bool { return store.name == name }))
		if len(named) > 0 || err != nil {
			return named, err
		}
	}
	return nil, nil
}

// truePath spells a path as a VM lists it: on vSAN and vVols, with the UUID of
// its top-level folder in place of the name.
func (d *datastore) truePath(ctx context.Context, written vmdkPath) (vmdkPath, error) {
	folder, rest, nested := strings.Cut(written.file, "/")
	if _, isUUID := hexDigits(folder); !d.isObjectStore() || !nested || isUUID || strings.HasPrefix(folder, "rfc4122.") {
		return written, nil
	}
	converted, err := ask(ctx, d.vc, func(s *session) (*types.ConvertNamespacePathToUuidPathResponse, error) {
		return methods.ConvertNamespacePathToUuidPath(ctx, s, &types.ConvertNamespacePathToUuidPath{
			This: *s.ServiceContent.DatastoreNamespaceManager, Datacenter: &d.datacenter, NamespaceUrl: strings.TrimSuffix(d.url, "/") + "/" + folder,
		})
	})
	if isFault[*types.FileNotFound](err) || isFault[*types.InvalidDatastorePath](err) || isUnsupported(err) {
		return written, nil
	} else if err != nil {
		return written, err
	}
	return vmdkPath{written.datastore, path.Base(converted.Returnval) + "/" + rest}, nil
}

// deviceID names a disk that a VM lists without an ID, as ResolveDisk would.
// Most such disks are no volumes, so a miss is not looked into on every read.
// Whatever ResolveDisk has found is known here, even if that look fails.
func (b *backend) deviceID(ctx context.Context, at vmdkPath) cloud.DiskID {
	if b.paths.isDueForLookUp(at) {
		if _, err := b.resolvePath(ctx, at); err != nil {
			b.log.Debug("A VM's disk is listed by its path", "volume", at.String(), "error", err)
		}
	}
	return handle{fcd: b.paths.known(at), path: at}.diskID()
}

// read returns a volume's disk as it is now. It never writes.
func (b *backend) read(ctx context.Context, id cloud.VolumeID) (disk, error) {
	h, err := b.resolve(ctx, id)
	if err != nil {
		return disk{}, err
	}
	if !h.isPath() {
		return b.locate(ctx, h.fcd)
	}
	stores, err := b.datastoresNamed(ctx, h.path.datastore)
	if err != nil {
		return disk{}, err
	}
	if len(stores) == 0 {
		return disk{}, cloud.Errorf(cloud.Precondition, "cannot look for %s: vCenter %s shows no datastore %q; check its name, and the account's access to it",
			h.path, b.vCenterNames(), h.path.datastore)
	}
	found, err := gather(stores, func(store *datastore) ([]disk, error) {
		files, err := store.browse(ctx, path.Dir(h.path.file), path.Base(h.path.file))
		return filter(files, func(d disk) bool { return d.base == h.path }), err
	})
	switch {
	case err != nil:
		return disk{}, err
	case len(found) == 0:
		return disk{}, cloud.Errorf(cloud.NotFound, "there is no file %s; if the disk was moved, put its new path into a new PersistentVolume", h.path)
	case len(found) > 1:
		return disk{}, fmt.Errorf("cannot tell which disk %s is: %w", h.path, ambiguousPath(found))
	}
	return found[0], nil
}

// browse returns the disks in a folder whose names match, as unregistered ones.
func (d *datastore) browse(ctx context.Context, folder, pattern string) ([]disk, error) {
	where := vmdkPath{d.name, strings.TrimPrefix(path.Clean("/"+folder), "/")}
	// A name that holds a wildcard or a bracket could miss its own file.
	if strings.ContainsAny(pattern, `*?[]\`) {
		pattern = "*.vmdk"
	}
	result, err := d.vc.runTask(ctx, where.String(), func(ctx context.Context, s *session) (moRef, error) {
		return started(methods.SearchDatastore_Task(ctx, s, &types.SearchDatastore_Task{
			This: d.browser, DatastorePath: strings.TrimSpace(where.String()),
			SearchSpec: &types.HostDatastoreBrowserSearchSpec{
				MatchPattern: []string{pattern},
				Query:        []types.BaseFileQuery{&types.VmDiskFileQuery{Details: &types.VmDiskFileQueryFlags{CapacityKb: true}}},
				Details:      &types.FileQueryFlags{FileType: true},
			},
		}))
	})
	if isFault[*types.FileNotFound](err) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("cannot browse %s: %w", where, err)
	}
	results, ok := result.(types.HostDatastoreBrowserSearchResults)
	if !ok {
		return nil, cloud.Errorf(cloud.Unavailable, "browsing %s gave no result; %s", where, adviceRetry)
	}
	return convert(results.File, func(file types.BaseFileInfo) disk {
		name := path.Base(file.GetFileInfo().Path)
		at := vmdkPath{d.name, path.Join(where.file, name)}
		found := disk{id: handle{path: at}.diskID(), store: d, name: strings.TrimSuffix(name, ".vmdk"), file: at.String(), base: at, unregistered: true}
		if info, ok := file.(*types.VmDiskFileInfo); ok {
			found.bytes = info.CapacityKb << 10
		}
		return found
	}), nil
}

// browseAll returns those of the paths that exist, in one call for each folder.
func (b *backend) browseAll(ctx context.Context, paths []vmdkPath) ([]disk, error) {
	wanted := map[vmdkPath]bool{}
	var folders []vmdkPath
	for _, at := range paths {
		wanted[at] = true
		if folder := (vmdkPath{at.datastore, path.Dir(at.file)}); !slices.Contains(folders, folder) {
			folders = append(folders, folder)
		}
	}
	return gather(folders, func(folder vmdkPath) ([]disk, error) {
		stores, err := b.datastoresNamed(ctx, folder.datastore)
		if err != nil {
			return nil, err
		}
		files, err := gather(filter(stores, func(store *datastore) bool { return store.accessible }), func(store *datastore) ([]disk, error) {
			return store.browse(ctx, folder.file, "*.vmdk")
		})
		return filter(files, func(d disk) bool { return wanted[d.base] }), err
	})
}

// adopt returns a volume's disk as a First Class Disk. An in-tree disk is
// registered if need be, and its path recorded before the disk can move.
func (b *backend) adopt(ctx context.Context, id cloud.VolumeID, d disk) (disk, error) {
	written, isPath := parsePath(string(id))
	if !isPath {
		return d, nil
	}
	if d.unregistered {
		registered, err := b.register(ctx, d)
		if err != nil {
			return d, fmt.Errorf("cannot register %s as a First Class Disk: %w", written, err)
		}
		b.log.Info("Registered an in-tree disk", "volume", id, "disk", registered.id)
		b.paths.note(d.base, registered.id)
		b.enlistLater(registered, claim{})
		d = registered
	}
	return d, b.paths.store(ctx, id, d.id)
}

func (b *backend) register(ctx context.Context, d disk) (disk, error) {
	query := url.Values{"dcPath": {strings.TrimPrefix(d.store.datacenterPath, "/")}, "dsName": {d.store.name}}
	address := url.URL{
		Scheme: "https", Host: strings.TrimSuffix(d.store.vc.server.Address(), ":443"), Path: "/folder/" + d.base.file,
		// The official driver writes a space as %20. Only HTML forms are sure to read + as one.
		RawQuery: strings.ReplaceAll(query.Encode(), "+", "%20"),
	}
	response, err := inSession(ctx, d.store.vc, writes, func(s *session) (*types.RegisterDiskResponse, error) {
		return methods.RegisterDisk(ctx, s, &types.RegisterDisk{This: s.diskManager(), Path: address.String(), Name: diskName(d.name)})
	})
	var written string
	if earlier, ok := faultOf[*types.AlreadyExists](err); ok {
		written = earlier.Name
	} else if err == nil {
		written = response.Returnval.Config.Id.Id
	}
	id, ok := parseFCD(written)
	if !ok {
		return disk{}, cmp.Or(err, cloud.Errorf(cloud.Uncertain, "vCenter gave it no ID; %s", adviceRetry))
	}
	return b.readDisk(ctx, d.store, id)
}
