package vsphere

import (
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
)

// pageSize is how many objects vCenter returns at once, whatever the caller allows.
const pageSize = 100

// object is anything that has a managed object reference.
type object interface {
	// properties returns a pointer to the object's struct from package mo.
	properties(*call) any
}

// constant is an object whose properties never change.
type constant struct{ value any }

func (o constant) properties(*call) any { return o.value }

func lookUp[T any](c *call, target ref) (T, error) {
	found := c.objects[target]
	if found == nil && c.session != nil {
		found = c.session.objects[target]
	}
	typed, ok := found.(T)
	if !ok {
		return typed, noSuchObject(target)
	}
	return typed, nil
}

func (c *call) visible(target ref) bool {
	found, ok := c.objects[target].(managed)
	return !ok || !found.base().hidden
}

type fieldKey struct {
	kind reflect.Type
	name string
}

// fieldIndexes caches what reflect finds slowly in embedded structs.
var fieldIndexes sync.Map

// fieldIndex is nil if the struct has no field for that property or base type.
func fieldIndex(kind reflect.Type, name string) []int {
	if kind.Kind() != reflect.Struct || name == "" {
		return nil
	}
	key := fieldKey{kind, name}
	index, cached := fieldIndexes.Load(key)
	if !cached {
		field, _ := kind.FieldByName(strings.ToUpper(name[:1]) + name[1:])
		index = field.Index
		fieldIndexes.Store(key, index)
	}
	return index.([]int)
}

// isA is true of an object of that type or of one derived from it.
func isA(properties any, kind string) bool {
	actual := reflect.TypeOf(properties).Elem()
	index := fieldIndex(actual, kind)
	return actual.Name() == kind || index != nil && actual.FieldByIndex(index).Anonymous
}

// property returns the value at a path, or nil if it is not set.
func property(properties any, path string) (any, error) {
	value := reflect.ValueOf(properties).Elem()
	for name := range strings.SplitSeq(path, ".") {
		index := fieldIndex(value.Type(), name)
		if index == nil {
			return nil, faultf(&types.InvalidProperty{Name: path}, "The property %s does not exist", path)
		}
		value = value.FieldByIndex(index)
		for value.Kind() == reflect.Pointer || value.Kind() == reflect.Interface {
			value = value.Elem()
		}
		if !value.IsValid() || value.Kind() == reflect.String && value.Len() == 0 {
			return nil, nil
		}
	}
	if value.Kind() != reflect.Slice {
		return value.Interface(), nil
	}
	item := strings.TrimPrefix(value.Type().Elem().Name(), "Base")
	if item == "int32" {
		item = "int"
	}
	kind, ok := types.TypeFunc()("ArrayOf" + strings.ToUpper(item[:1]) + item[1:])
	if !ok {
		return nil, nil
	}
	array := reflect.New(kind).Elem()
	array.Field(0).Set(value)
	return array.Interface(), nil
}

// selected is an object that a filter reaches.
type selected struct {
	self       ref
	properties any
}

// selection follows a filter's traversal specs.
type selection struct {
	call    *call
	named   map[string]*types.TraversalSpec
	visited map[step]bool
	taken   map[ref]bool
	objects []selected
}

type step struct {
	from ref
	via  *types.TraversalSpec
}

// selectObjects also returns the starting objects that do not exist.
func (c *call) selectObjects(spec types.PropertyFilterSpec) (objects []selected, missing []ref, err error) {
	s := selection{call: c, named: map[string]*types.TraversalSpec{}, visited: map[step]bool{}, taken: map[ref]bool{}}
	for _, start := range spec.ObjectSet {
		s.learn(start.SelectSet)
	}
	for _, start := range spec.ObjectSet {
		if _, err := lookUp[object](c, start.Obj); err != nil {
			missing = append(missing, start.Obj)
		} else if err := s.visit(start.Obj, start.Skip, start.SelectSet); err != nil {
			return nil, nil, err
		}
	}
	return s.objects, missing, nil
}

func (s *selection) learn(specs []types.BaseSelectionSpec) {
	for _, spec := range specs {
		if traversal, ok := spec.(*types.TraversalSpec); ok {
			s.named[traversal.Name] = traversal
			s.learn(traversal.SelectSet)
		}
	}
}

func (s *selection) visit(self ref, skip *bool, specs []types.BaseSelectionSpec) error {
	found, _ := lookUp[object](s.call, self)
	if found == nil {
		return nil
	}
	properties := found.properties(s.call)
	if !isTrue(skip) && !s.taken[self] {
		s.taken[self] = true
		s.objects = append(s.objects, selected{self, properties})
	}
	for _, spec := range specs {
		traversal, ok := spec.(*types.TraversalSpec)
		if !ok {
			if traversal = s.named[spec.GetSelectionSpec().Name]; traversal == nil {
				return invalidArgument("selectSet.name")
			}
		}
		if err := s.follow(selected{self, properties}, traversal); err != nil {
			return err
		}
	}
	return nil
}

// follow passes in silence over a property that the caller may not read.
func (s *selection) follow(from selected, via *types.TraversalSpec) error {
	if !isA(from.properties, via.Type) || s.visited[step{from.self, via}] || s.call.session == nil || !s.call.visible(from.self) {
		return nil
	}
	s.visited[step{from.self, via}] = true
	value, err := property(from.properties, via.Path)
	var next []ref
	switch value := value.(type) {
	case ref:
		next = []ref{value}
	case types.ArrayOfManagedObjectReference:
		next = value.ManagedObjectReference
	}
	for _, target := range next {
		if err == nil {
			err = s.visit(target, via.Skip, via.SelectSet)
		}
	}
	return err
}

func isTrue(flag *bool) bool { return flag != nil && *flag }

// paths returns the properties that the specs ask of an object, if any spec is for it.
func paths(properties any, specs []types.PropertySpec) (all []string, wanted bool) {
	for _, spec := range specs {
		if !isA(properties, spec.Type) {
			continue
		}
		wanted = true
		all = append(all, spec.PathSet...)
		if !isTrue(spec.All) {
			continue
		}
		for _, field := range reflect.VisibleFields(reflect.TypeOf(properties).Elem()) {
			if name := field.Tag.Get("json"); !field.Anonymous && field.Name != "Self" {
				name, _, _ = strings.Cut(name, ",")
				all = append(all, name)
			}
		}
	}
	slices.Sort(all)
	return slices.Compact(all), wanted
}

// read returns nil for an object that no spec is for.
func (c *call) read(object selected, specs []types.PropertySpec) (*types.ObjectContent, error) {
	names, wanted := paths(object.properties, specs)
	if !wanted {
		return nil, nil
	}
	var denied error
	if c.session == nil && object.self.Type != "SessionManager" && object.self.Type != "ServiceInstance" {
		denied = notAuthenticated(object.self)
	} else if !c.visible(object.self) {
		denied = noPermission(object.self, "System.Read")
	}
	content := &types.ObjectContent{Obj: object.self}
	for _, name := range names {
		switch value, err := property(object.properties, name); {
		case err != nil:
			return nil, err
		case denied != nil:
			content.MissingSet = append(content.MissingSet, types.MissingProperty{Path: name, Fault: *localized(denied)})
		case value != nil:
			content.PropSet = append(content.PropSet, types.DynamicProperty{Name: name, Val: value})
		}
	}
	return content, nil
}

func (c *call) retrieve(specs []types.PropertyFilterSpec) ([]types.ObjectContent, error) {
	var contents []types.ObjectContent
	for _, spec := range specs {
		objects, missing, err := c.selectObjects(spec)
		switch {
		case err != nil:
			return nil, err
		case len(missing) > 0 && c.session == nil:
			return nil, notAuthenticated(missing[0])
		case len(missing) > 0 && !isTrue(spec.ReportMissingObjectsInResults):
			return nil, noSuchObject(missing[0])
		}
		for _, object := range objects {
			if content, err := c.read(object, spec.PropSet); err != nil {
				return nil, err
			} else if content != nil {
				contents = append(contents, *content)
			}
		}
	}
	return contents, nil
}

func (c *call) retrieveProperties(request *types.RetrieveProperties) (any, error) {
	return c.retrieve(request.SpecSet)
}

// page is what a retrieval has yet to return.
type page struct {
	objects []types.ObjectContent
	size    int
}

func (c *call) retrievePropertiesEx(request *types.RetrievePropertiesEx) (any, error) {
	objects, err := c.retrieve(request.SpecSet)
	if err != nil || len(objects) == 0 {
		return nil, err
	}
	rest := page{objects, pageSize}
	if limit := int(request.Options.MaxObjects); limit > 0 {
		rest.size = min(limit, pageSize)
	}
	return c.turn(rest), nil
}

func (c *call) turn(rest page) types.RetrieveResult {
	count := min(rest.size, len(rest.objects))
	if c.fault.Kind == sim.EmptyPage {
		count = 0
	}
	result := types.RetrieveResult{Objects: rest.objects[:count]}
	if count < len(rest.objects) && c.session != nil {
		result.Token = c.newRef("", "page-").Value
		c.session.pages[result.Token] = page{rest.objects[count:], rest.size}
	}
	return result
}

func (c *call) continueRetrieve(request *types.ContinueRetrievePropertiesEx) (any, error) {
	rest, ok := c.session.pages[request.Token]
	if !ok {
		return nil, invalidArgument("token")
	}
	delete(c.session.pages, request.Token)
	return c.turn(rest), nil
}

func (c *call) cancelRetrieve(request *types.CancelRetrievePropertiesEx) (any, error) {
	delete(c.session.pages, request.Token)
	return nil, nil
}
