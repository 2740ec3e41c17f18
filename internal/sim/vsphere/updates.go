package vsphere

import (
	"context"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"
)

// collector is a property collector that can be waited on.
type collector struct {
	filters []*filter
	version int
	// waits goes up to end the wait that is under way.
	waits int
}

func (*collector) properties(*call) any { return &mo.PropertyCollector{} }

type filter struct {
	owner *collector
	self  ref
	spec  types.PropertyFilterSpec
	// reported is what the client has been told of each object.
	reported map[ref]report
}

type report struct {
	properties any
	values     []types.DynamicProperty
}

func (f *filter) properties(*call) any { return &mo.PropertyFilter{Spec: f.spec} }

// keep adds an object to the session.
func (c *call) keep(kind string, kept object) ref {
	self := c.newRef(kind, "session["+c.session.Key+"]")
	c.session.objects[self] = kept
	return self
}

// destroy ends a view, a filter, or a collector with its filters.
func destroy[Request any](c *call, _ *Request) (any, error) {
	self := c.soap.This
	found, ok := c.session.objects[self]
	if !ok || self == c.content.PropertyCollector {
		return nil, noSuchObject(self)
	}
	if owner, ok := found.(*collector); ok {
		owner.waits++
		for _, f := range owner.filters {
			delete(c.session.objects, f.self)
		}
	} else if f, ok := found.(*filter); ok {
		f.owner.filters = without(f.owner.filters, f)
	}
	delete(c.session.objects, self)
	c.notify()
	return nil, nil
}

func (c *call) createCollector(*types.CreatePropertyCollector) (any, error) {
	return c.keep("PropertyCollector", &collector{}), nil
}

func (c *call) createFilter(request *types.CreateFilter) (any, error) {
	owner, err := lookUp[*collector](c, request.This)
	if err != nil {
		return nil, err
	}
	if _, err := c.retrieve([]types.PropertyFilterSpec{request.Spec}); err != nil {
		return nil, err
	}
	f := &filter{owner: owner, spec: request.Spec}
	f.self = c.keep("PropertyFilter", f)
	owner.filters = append(owner.filters, f)
	c.notify()
	return f.self, nil
}

func (c *call) cancelWait(request *types.CancelWaitForUpdates) (any, error) {
	owner, err := lookUp[*collector](c, request.This)
	if err == nil {
		owner.waits++
		c.notify()
	}
	return nil, err
}

func (c *call) waitForUpdates(request *types.WaitForUpdatesEx) (any, error) {
	owner, err := lookUp[*collector](c, request.This)
	if err != nil {
		return nil, err
	}
	switch request.Version {
	case "":
		for _, f := range owner.filters {
			f.reported = nil
		}
	case strconv.Itoa(owner.version):
	default:
		// After a lost reply the client has to start again from the empty version.
		return nil, faultf(&types.InvalidCollectorVersion{}, "The version %q is out of date", request.Version)
	}
	ctx := c.request.Context()
	if request.Options != nil && request.Options.MaxWaitSeconds != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(*request.Options.MaxWaitSeconds)*time.Second)
		defer cancel()
	}
	owner.waits++
	c.notify()
	c.session.waiting++
	defer func() { c.session.waiting, c.session.LastActiveTime = c.session.waiting-1, time.Now() }()
	for wait := owner.waits; wait == owner.waits; {
		if c.sessions[c.cookie] == nil {
			return nil, notAuthenticated(request.This)
		}
		if updates, err := c.updates(owner); updates != nil || err != nil {
			return updates, err
		}
		if !c.awaitChange(ctx) {
			return nil, nil
		}
	}
	return nil, canceled()
}

func (c *call) awaitChange(ctx context.Context) bool {
	changed := c.changed
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-changed:
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// updates is nil if the client knows the current state.
func (c *call) updates(owner *collector) (*types.UpdateSet, error) {
	var set types.UpdateSet
	for _, f := range owner.filters {
		objects, err := c.filterUpdates(f)
		if err != nil {
			return nil, err
		}
		if len(objects) > 0 {
			set.FilterSet = append(set.FilterSet, types.PropertyFilterUpdate{Filter: f.self, ObjectSet: objects})
		}
	}
	if len(set.FilterSet) == 0 {
		return nil, nil
	}
	owner.version++
	set.Version = strconv.Itoa(owner.version)
	return &set, nil
}

func (c *call) filterUpdates(f *filter) ([]types.ObjectUpdate, error) {
	objects, _, err := c.selectObjects(f.spec)
	if err != nil {
		return nil, err
	}
	var updates []types.ObjectUpdate
	current := make(map[ref]report, len(objects))
	for _, object := range objects {
		before, known := f.reported[object.self]
		if known && before.properties == object.properties {
			current[object.self] = before
			continue
		}
		content, err := c.read(object, f.spec.PropSet)
		if err != nil {
			return nil, err
		} else if content == nil {
			continue
		}
		current[object.self] = report{object.properties, content.PropSet}
		update := types.ObjectUpdate{Kind: types.ObjectUpdateKindEnter, Obj: object.self, ChangeSet: changes(before.values, content.PropSet)}
		if known {
			update.Kind = types.ObjectUpdateKindModify
		}
		if !known || len(update.ChangeSet) > 0 {
			updates = append(updates, update)
		}
	}
	for self := range f.reported {
		if _, still := current[self]; !still {
			updates = append(updates, types.ObjectUpdate{Kind: types.ObjectUpdateKindLeave, Obj: self})
		}
	}
	f.reported = current
	return updates, nil
}

func changes(before, after []types.DynamicProperty) []types.PropertyChange {
	var all []types.PropertyChange
	for _, now := range after {
		if !slices.ContainsFunc(before, func(old types.DynamicProperty) bool {
			return old.Name == now.Name && reflect.DeepEqual(old.Val, now.Val)
		}) {
			all = append(all, types.PropertyChange{Name: now.Name, Op: types.PropertyChangeOpAssign, Val: now.Val})
		}
	}
	for _, old := range before {
		if !slices.ContainsFunc(after, func(now types.DynamicProperty) bool { return old.Name == now.Name }) {
			all = append(all, types.PropertyChange{Name: old.Name, Op: types.PropertyChangeOpAssign})
		}
	}
	return all
}
