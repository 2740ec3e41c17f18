package vsphere

import (
	"slices"
	"strings"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"
)

// baseTypes gives what a type of entity derives from, besides ManagedEntity.
var baseTypes = map[string]string{podType: folderType, clusterType: "ComputeResource"}

type containerView struct {
	root    *entity
	request *types.CreateContainerView
}

func (v *containerView) properties(*call) any {
	view := &mo.ContainerView{Container: v.root.self, Type: v.request.Type, Recursive: v.request.Recursive}
	var add func(*entity)
	add = func(parent *entity) {
		for _, child := range parent.children {
			matches := func(kind string) bool {
				return kind == child.self.Type || kind == baseTypes[child.self.Type] || kind == "ManagedEntity"
			}
			if !child.hidden && (len(view.Type) == 0 || slices.ContainsFunc(view.Type, matches)) {
				view.View = append(view.View, child.self)
			}
			if view.Recursive {
				add(child)
			}
		}
	}
	add(v.root)
	return view
}

func (c *call) createContainerView(request *types.CreateContainerView) (any, error) {
	root, err := lookUp[managed](c, request.Container)
	if err != nil {
		return nil, err
	}
	return c.keep("ContainerView", &containerView{root.base(), request}), nil
}

type listView struct {
	members []ref
}

func (v *listView) properties(c *call) any {
	v.members = slices.DeleteFunc(v.members, func(member ref) bool { return c.objects[member] == nil })
	view := &mo.ListView{}
	view.View = slices.Clone(v.members)
	return view
}

// add returns the objects that do not exist.
func (v *listView) add(c *call, objects []ref) (unresolved []ref) {
	for _, member := range objects {
		if c.objects[member] == nil {
			unresolved = append(unresolved, member)
		} else if !slices.Contains(v.members, member) {
			v.members = append(v.members, member)
		}
	}
	return unresolved
}

func (c *call) createListView(request *types.CreateListView) (any, error) {
	view := &listView{}
	view.add(c, request.Obj)
	return c.keep("ListView", view), nil
}

func (c *call) modifyListView(request *types.ModifyListView) (any, error) {
	view, err := lookUp[*listView](c, request.This)
	if err != nil {
		return nil, err
	}
	unresolved := view.add(c, request.Add)
	for _, member := range request.Remove {
		view.members = without(view.members, member)
	}
	c.notify()
	return unresolved, nil
}

func (c *Cloud) vmsByUUID(id string, instance bool) []*vm {
	var found []*vm
	id = strings.ToLower(id)
	for _, vm := range c.vms {
		if !vm.hidden && (instance && vm.instanceUUID == id || !instance && string(vm.spec.UUID) == id) {
			found = append(found, vm)
		}
	}
	return found
}

func (c *call) search(request *types.FindAllByUuid) ([]ref, error) {
	if request.Datacenter != nil {
		if _, err := lookUp[*datacenter](c, *request.Datacenter); err != nil {
			return nil, err
		}
	}
	var found []ref
	for _, vm := range c.vmsByUUID(request.Uuid, isTrue(request.InstanceUuid)) {
		if request.VmSearch && (request.Datacenter == nil || *request.Datacenter == vm.host.datacenter.self) {
			found = append(found, vm.self)
		}
	}
	return found, nil
}

func (c *call) findAllByUUID(request *types.FindAllByUuid) (any, error) { return c.search(request) }

// findByUUID says nothing of a second VM with the same UUID.
func (c *call) findByUUID(request *types.FindByUuid) (any, error) {
	found, err := c.search((*types.FindAllByUuid)(request))
	if len(found) == 0 {
		return nil, err
	}
	return found[0], nil
}

func (c *call) findByInventoryPath(request *types.FindByInventoryPath) (any, error) {
	at := c.root
	for name := range strings.FieldsFuncSeq(request.InventoryPath, func(r rune) bool { return r == '/' }) {
		if at = at.child(name); at == nil || at.hidden {
			return nil, nil
		}
	}
	return at.self, nil
}
