package vsphere

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// hiddenVM stands for a holder that vCenter will not name to this account.
var hiddenVM = moRef{Type: typeVM, Value: "hidden-vm"}

// holderMap has an entry for each disk that was still in its place.
type holderMap map[cloud.DiskID][]cloud.VMID

func (m holderMap) add(id cloud.DiskID, vms ...cloud.VMID) {
	all := slices.Concat(m[id], vms)
	slices.Sort(all)
	m[id] = slices.Compact(all)
}

// holders returns the VMs that have a disk which has just been read. The disk's
// own record of its use counts too, so a VM that is out of sight still shows.
func (b *backend) holders(ctx context.Context, d disk) ([]cloud.VMID, error) {
	all, err := b.holdersOn(ctx, d.store, []disk{d})
	if err != nil {
		return nil, err
	}
	holders, inPlace := all[d.id]
	if !inPlace {
		return nil, cloud.Errorf(cloud.Unavailable, "disk %s left datastore %s while it was being read; it will be looked for again", d.id, d.store.name)
	}
	if len(holders) > 0 {
		return holders, nil
	}
	if d.unregistered {
		d.consumed, err = d.isLocked(ctx)
	} else if d.consumed {
		// It may just as well have been detached between the two reads.
		d, err = b.readDisk(ctx, d.store, d.id)
	}
	if err != nil || !d.consumed {
		return nil, err
	}
	return []cloud.VMID{d.store.vc.vmID(hiddenVM)}, nil
}

// isLocked asks a host whether the disk's data file is open. That is the only sign
// of use that a plain vmdk has. It is false where vSphere will not or cannot tell.
func (d disk) isLocked(ctx context.Context) (bool, error) {
	hosts := slices.Collect(maps.Keys(d.store.hosts))
	if len(hosts) == 0 {
		return false, nil
	}
	locked, err := ask(ctx, d.store.vc, func(s *session) (bool, error) {
		response, err := methods.QueryFileLockInfo(ctx, s, &types.QueryFileLockInfo{
			This: *s.ServiceContent.FileManager,
			Path: path.Join(strings.TrimPrefix(d.store.url, "ds://"), strings.TrimSuffix(d.base.file, ".vmdk")+"-flat.vmdk"),
			// Any host will do, and a retry may well pick another.
			Host: &hosts[rand.N(len(hosts))],
		})
		return err == nil && slices.ContainsFunc(response.Returnval.LockInfo, hasOwner), err
	})
	if cloud.KindOf(err) == cloud.Unavailable && !isFault[types.BaseFileFault](err) {
		return false, fmt.Errorf("cannot tell whether %s is in use: %w", d.id, err)
	}
	return locked, nil
}

// hasOwner tells a lock from the entry of a free file, whose owner is blank or all zeros.
func hasOwner(lock types.FileLockInfo) bool {
	return strings.Trim(lock.WorldName+lock.Mac+lock.OwnerId, "0:-") != ""
}

// holdersOn makes no call per disk.
func (b *backend) holdersOn(ctx context.Context, store *datastore, disks []disk) (holderMap, error) {
	if err := b.paths.load(ctx); err != nil {
		return nil, err
	}
	holders := holderMap{}
	// vCenter may not count an attachment that is older than the disk's registration.
	unsure := filter(disks, func(d disk) bool { return d.unregistered || b.paths.mayHaveOldHolder(d.id) })
	if !store.accessible {
		unsure = disks
	} else if err := store.addAssociations(ctx, holders, filter(disks, func(d disk) bool { return !d.unregistered })); isUnsupported(err) {
		unsure = disks
	} else if err != nil {
		return nil, fmt.Errorf("cannot tell which VMs hold the disks on datastore %s: %w", store.name, err)
	}
	if len(unsure) == 0 {
		return holders, nil
	}
	users, err := store.readUsers(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot read the VMs on datastore %s: %w", store.name, err)
	}
	for _, d := range unsure {
		holders.add(d.id, slices.Concat(users.byID[d.id], users.byPath[d.base])...)
		if d.unregistered {
			// Such a disk has no record of its own, so any of these could have it.
			holders.add(d.id, users.unreadable...)
		} else if len(users.byPath[d.base]) == 0 && len(users.unreadable) == 0 {
			b.paths.noteNoOldHolder(d.id)
		}
	}
	return holders, nil
}

func (d *datastore) addAssociations(ctx context.Context, holders holderMap, disks []disk) error {
	for chunk := range slices.Chunk(disks, bulkSize) {
		response, err := ask(ctx, d.vc, func(s *session) (*types.RetrieveVStorageObjectAssociationsResponse, error) {
			return methods.RetrieveVStorageObjectAssociations(ctx, s, &types.RetrieveVStorageObjectAssociations{
				This: s.diskManager(),
				Ids: convert(chunk, func(each disk) types.RetrieveVStorageObjSpec {
					return types.RetrieveVStorageObjSpec{Id: each.vimID(), Datastore: d.ref}
				}),
			})
		})
		if err != nil {
			return err
		}
		for _, result := range response.Returnval {
			id, _ := parseFCD(result.Id.Id)
			if result.Fault == nil {
				holders.add(id, convert(result.VmDiskAssociations, func(use types.VStorageObjectAssociationsVmDiskAssociations) cloud.VMID {
					return d.vc.vmID(moRef{Value: use.VmId})
				})...)
			} else if err := (faultError{*result.Fault}); !isAbsent(err) {
				return fmt.Errorf("disk %s: %w", id, d.vc.classify(err, reads))
			}
		}
	}
	return nil
}

// datastoreUsers is what the VMs on a datastore list as their disks.
type datastoreUsers struct {
	byID map[cloud.DiskID][]cloud.VMID
	// byPath has the disks that are listed without an ID.
	byPath     map[vmdkPath][]cloud.VMID
	unreadable []cloud.VMID
}

func (d *datastore) readUsers(ctx context.Context) (datastoreUsers, error) {
	contents, err := ask(ctx, d.vc, func(s *session) ([]types.ObjectContent, error) {
		return retrieveRelated(ctx, s, "vm", []moRef{d.ref}, properties(typeVM, "config.hardware.device"))
	})
	users := datastoreUsers{byID: map[cloud.DiskID][]cloud.VMID{}, byPath: map[vmdkPath][]cloud.VMID{}}
	for _, content := range contents {
		id := d.vc.vmID(content.Obj)
		vm, err := decode[mo.VirtualMachine](content)
		if err != nil {
			users.unreadable = append(users.unreadable, id)
		}
		if vm.Config == nil {
			continue
		}
		for _, device := range diskDevices(vm.Config.Hardware.Device) {
			if device.fcd != "" {
				users.byID[device.fcd] = append(users.byID[device.fcd], id)
			} else {
				users.byPath[device.base] = append(users.byPath[device.base], id)
			}
		}
	}
	return users, err
}
