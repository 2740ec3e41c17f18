package vsphere

import (
	"context"
	"fmt"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"
)

// The types of managed object that are read.
const (
	typeVM         = "VirtualMachine"
	typeHost       = "HostSystem"
	typeDatastore  = "Datastore"
	typeDatacenter = "Datacenter"
	typePod        = "StoragePod"
	typeTask       = "Task"
)

// properties names what to read of one type of object.
func properties(objectType string, paths ...string) types.PropertySpec {
	return types.PropertySpec{Type: objectType, PathSet: paths}
}

// objects selects the objects themselves.
func objects(refs ...moRef) []types.ObjectSpec {
	return convert(refs, func(ref moRef) types.ObjectSpec { return types.ObjectSpec{Obj: ref} })
}

// through selects what a property of the objects refers to.
func through(property string, refs ...moRef) []types.ObjectSpec {
	return convert(refs, func(ref moRef) types.ObjectSpec {
		return types.ObjectSpec{Obj: ref, Skip: new(true), SelectSet: []types.BaseSelectionSpec{
			&types.TraversalSpec{Type: ref.Type, Path: property, Skip: new(false)},
		}}
	})
}

// retrieve reads any number of objects in one call for each page.
func retrieve(ctx context.Context, s *session, from []types.ObjectSpec, what ...types.PropertySpec) ([]types.ObjectContent, error) {
	if len(from) == 0 {
		return nil, nil
	}
	collector := s.ServiceContent.PropertyCollector
	first, err := methods.RetrievePropertiesEx(ctx, s, &types.RetrievePropertiesEx{
		This: collector, SpecSet: []types.PropertyFilterSpec{{ObjectSet: from, PropSet: what}},
	})
	if err != nil || first.Returnval == nil {
		return nil, err
	}
	contents := first.Returnval.Objects
	for token := first.Returnval.Token; token != ""; {
		next, err := methods.ContinueRetrievePropertiesEx(ctx, s, &types.ContinueRetrievePropertiesEx{This: collector, Token: token})
		if err != nil {
			return nil, err
		}
		contents, token = append(contents, next.Returnval.Objects...), next.Returnval.Token
	}
	// A session that has ended shows as a fault on each property, not on the call.
	for _, content := range contents {
		for _, missing := range content.MissingSet {
			if err := (faultError{missing.Fault}); isFault[*types.NotAuthenticated](err) {
				return nil, err
			}
		}
	}
	return contents, nil
}

// retrieveRelated reads what a property of some entities, all of one type, refers to.
// vCenter may pass in silence over a property that it will not show, to an ended
// session too, so the entities' names are read as proof that "none" means none.
func retrieveRelated(ctx context.Context, s *session, property string, entities []moRef, what types.PropertySpec) ([]types.ObjectContent, error) {
	from, entityType := through(property, entities...), entities[0].Type
	for i := range from {
		from[i].Skip = new(false)
	}
	contents, err := retrieve(ctx, s, from, what, properties(entityType, "name"))
	var related []types.ObjectContent
	for _, content := range contents {
		if content.Obj.Type != entityType {
			related = append(related, content)
		} else if len(content.MissingSet) > 0 {
			return nil, faultError{content.MissingSet[0].Fault}
		}
	}
	return related, err
}

// retrieveAll reads every object of the given types that the account can see.
func retrieveAll(ctx context.Context, s *session, what ...types.PropertySpec) ([]types.ObjectContent, error) {
	view, err := methods.CreateContainerView(ctx, s, &types.CreateContainerView{
		This: *s.ServiceContent.ViewManager, Container: s.ServiceContent.RootFolder, Recursive: true,
		Type: convert(what, func(spec types.PropertySpec) string { return spec.Type }),
	})
	if err != nil {
		return nil, err
	}
	defer s.destroyView(ctx, view.Returnval)
	return retrieve(ctx, s, through("view", view.Returnval), what...)
}

func (s *session) destroyView(ctx context.Context, view moRef) {
	if _, err := methods.DestroyView(context.WithoutCancel(ctx), s, &types.DestroyView{This: view}); err != nil {
		s.vc.log.Debug("A view is left to end with the session", "error", err)
	}
}

// decode fails if a property was withheld, so that "not allowed to see" is never
// read as "empty".
func decode[Object any](content types.ObjectContent) (Object, error) {
	var none Object
	if len(content.MissingSet) > 0 {
		return none, faultError{content.MissingSet[0].Fault}
	}
	decoded, err := mo.ObjectContentToType(content)
	if err != nil {
		return none, err
	}
	object, ok := decoded.(Object)
	if !ok {
		return none, fmt.Errorf("%s is not a %T", content.Obj, none)
	}
	return object, nil
}

// decodeReadable passes over the objects that cannot be read.
func decodeReadable[Object any](contents []types.ObjectContent) []Object {
	var readable []Object
	for _, content := range contents {
		if object, err := decode[Object](content); err == nil {
			readable = append(readable, object)
		}
	}
	return readable
}

func retrieveOne[Object any](ctx context.Context, s *session, ref moRef, paths ...string) (Object, error) {
	contents, err := retrieve(ctx, s, objects(ref), properties(ref.Type, paths...))
	if err == nil && len(contents) == 0 {
		err = fmt.Errorf("the answer about %s is empty", ref)
	}
	if err != nil {
		var none Object
		return none, err
	}
	return decode[Object](contents[0])
}
