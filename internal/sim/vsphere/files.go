package vsphere

import (
	"path"
	"strings"

	"github.com/google/uuid"
	"github.com/vmware/govmomi/vim25/types"
)

// truePath is where a file really lies. On vSAN, the name of a top-level folder
// is only a link to one that is named by a UUID.
func (s *datastore) truePath(file string) string {
	folder, rest, _ := strings.Cut(file, "/")
	if s.spec.Type != "vsan" || uuid.Validate(folder) == nil {
		return file
	}
	return path.Join(uuid.NewSHA1(uuid.NameSpaceURL, []byte(s.url+folder)).String(), rest)
}

// byHostPath splits a path of the form [ds://]/vmfs/volumes/ID/FILE.
func (c *call) byHostPath(hostPath string) (*datastore, string, error) {
	for _, store := range c.datastores {
		if file, ok := strings.CutPrefix("ds://"+strings.TrimPrefix(hostPath, "ds://"), store.url); ok {
			return store, file, store.checkAccessible()
		}
	}
	return nil, "", fileNotFound(hostPath)
}

func (c *call) convertNamespacePath(request *types.ConvertNamespacePathToUuidPath) (any, error) {
	store, file, err := c.byHostPath(request.NamespaceUrl)
	if err != nil {
		return nil, err
	}
	return strings.TrimPrefix(store.url, "ds://") + store.truePath(file), nil
}

// queryFileLock shows the lock that a running VM holds on a disk's data file,
// whether or not the account can see that VM.
func (c *call) queryFileLock(request *types.QueryFileLockInfo) (any, error) {
	if request.Host == nil {
		return nil, invalidArgument("host")
	}
	store, file, err := c.byHostPath(request.Path)
	if err != nil {
		return nil, err
	}
	stem, isData := strings.CutSuffix(file, "-flat.vmdk")
	d := store.files[stem+".vmdk"]
	if !isData || d == nil || store.spec.Type == "vsan" {
		return types.FileLockInfoResult{Fault: localized(fileNotFound(request.Path))}, nil
	}
	// The API reference promises one entry for one path, and makes no exception for a free file.
	lock := types.FileLockInfo{FilePath: request.Path, Mac: "00:00:00:00:00:00"}
	for _, holder := range d.holders {
		if holder.on {
			lock = types.FileLockInfo{FilePath: request.Path, Host: holder.host.name, WorldName: "vmx", LockMode: "Exclusive"}
		}
	}
	return types.FileLockInfoResult{LockInfo: []types.FileLockInfo{lock}}, nil
}
