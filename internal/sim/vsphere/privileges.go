package vsphere

import "github.com/vmware/govmomi/vim25/types"

// The privileges that calls are checked for. The account starts with every privilege.
const (
	FileManagement   = "Datastore.FileManagement"
	BrowseDatastore  = "Datastore.Browse"
	AddExistingDisk  = "VirtualMachine.Config.AddExistingDisk"
	RemoveDisk       = "VirtualMachine.Config.RemoveDisk"
	AddRemoveDevice  = "VirtualMachine.Config.AddRemoveDevice"
	CNSSearchable    = "Cns.Searchable"
	ViewPolicies     = "StorageProfile.View"
	TerminateSession = "Sessions.TerminateSession"
)

// SetPrivilege grants or revokes a privilege, by any name, on the root folder.
func (c *Cloud) SetPrivilege(privilege string, granted bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.root.privileges[privilege] = granted
}

// SetPrivilegeOn grants or revokes a privilege on the named VM, datastore or
// container. The setting nearest to an object holds for it.
func (c *Cloud) SetPrivilegeOn(name, privilege string, granted bool) error {
	return c.change(func() error {
		found, err := named[managed](c, name)
		if err == nil {
			found.base().privileges[privilege] = granted
		}
		return err
	})
}

func (c *Cloud) granted(on *entity, privilege string) bool {
	for ; on != nil; on = on.parent {
		if granted, set := on.privileges[privilege]; set || on.hidden {
			return granted && !on.hidden
		}
	}
	return true
}

func (c *Cloud) require(on *entity, privileges ...string) error {
	for _, privilege := range privileges {
		if !c.granted(on, privilege) {
			return noPermission(on.self, privilege)
		}
	}
	return nil
}

func (c *call) availability(entities []ref, privileges []string) ([]types.EntityPrivilege, error) {
	var all []types.EntityPrivilege
	for _, target := range entities {
		found, err := lookUp[managed](c, target)
		if err != nil {
			return nil, err
		}
		one := types.EntityPrivilege{Entity: target}
		for _, privilege := range privileges {
			one.PrivAvailability = append(one.PrivAvailability, types.PrivilegeAvailability{PrivId: privilege, IsGranted: c.granted(found.base(), privilege)})
		}
		all = append(all, one)
	}
	return all, nil
}

func (c *call) hasPrivilegeOnEntities(request *types.HasPrivilegeOnEntities) (any, error) {
	all, err := c.availability(request.Entity, request.PrivId)
	if c.sessionByKey(request.SessionId) == nil {
		// A session that has ended holds no privilege.
		for _, one := range all {
			for i := range one.PrivAvailability {
				one.PrivAvailability[i].IsGranted = false
			}
		}
	}
	return all, err
}

func (c *call) hasUserPrivilegeOnEntities(request *types.HasUserPrivilegeOnEntities) (any, error) {
	return c.availability(request.Entities, request.PrivId)
}

func (c *call) hasPrivilegeOnEntity(request *types.HasPrivilegeOnEntity) (any, error) {
	found, err := lookUp[managed](c, request.Entity)
	if err != nil {
		return nil, err
	}
	var granted []bool
	for _, privilege := range request.PrivId {
		granted = append(granted, c.sessionByKey(request.SessionId) != nil && c.granted(found.base(), privilege))
	}
	return granted, nil
}
