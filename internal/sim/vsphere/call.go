package vsphere

import (
	"errors"
	"net/http"
	"reflect"
	"slices"

	cns "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
)

// call is one round trip.
type call struct {
	*Cloud
	request *http.Request
	// header is that of the reply.
	header http.Header
	// soap is nil in a REST call.
	soap   *simulator.Method
	cookie string
	// session is nil before a login.
	session *session
	// fault is the injected fault that struck this call, if any.
	fault sim.Fault
}

func (c *call) serve(endpoint service) (any, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	name, this := c.soap.Name, c.soap.This
	method, known := c.methods[name]
	if !known || method.service != endpoint || c.settings.Version < method.since || !slices.Contains(method.receivers, this.Type) {
		c.calls.Record(sim.Call{Operation: sim.Other, Method: name})
		return nil, faultf(&types.MethodNotFound{Receiver: this, Method: name}, "The object %s has no method %s", this, name)
	}
	if err := c.admit(c.operation(method.operation), name, c.targets()); err != nil {
		return nil, err
	}
	switch {
	case endpoint == cnsService && c.cnsDown, endpoint == vslmService && c.catalogueDown:
		return nil, httpStatus(http.StatusServiceUnavailable)
	case c.session == nil && !method.anonymous:
		return nil, notAuthenticated(this)
	case c.fault.Kind == sim.Refuse:
		return nil, noPermission(this, method.privilege())
	case method.startsTask:
		return method.serve(c)
	case c.fault.Kind == sim.SlowOperation:
		c.hold()
	}
	return c.strikeWork(func() (any, error) { return method.serve(c) })
}

// admit counts the call, finds its session, and applies the faults that come before any work.
func (c *call) admit(operation sim.Operation, method string, targets []string) error {
	c.fault, _ = c.faults.Strike(operation, targets...)
	c.calls.Record(sim.Call{Operation: operation, Method: method, Throttled: c.fault.Kind == sim.Throttle})
	if c.fault.Kind == sim.Delay {
		c.hold()
	}
	if c.closed() || c.fault.Kind == sim.Throttle || c.fault.Kind == sim.ServerError {
		return httpStatus(http.StatusServiceUnavailable)
	}
	c.session = c.useSession(c.cookie, c.soap == nil)
	if c.fault.Kind == sim.ExpireLogin && c.session != nil {
		c.endSession(c.session)
		c.session = nil
	}
	return nil
}

// hold waits out the fault's delay. The call is then served even if its caller has gone.
func (c *call) hold() {
	c.heldCalls++
	c.mu.Unlock()
	c.pause(c.fault.Delay)
	c.mu.Lock()
	c.heldCalls--
}

// strikeWork applies the faults that strike inside an operation.
func (c *call) strikeWork(work func() (any, error)) (any, error) {
	switch c.fault.Kind {
	case sim.FailInOperation:
		return nil, errors.New("the host failed to complete the operation")
	case sim.Preempt:
		if c.random.Uint64()%2 == 0 {
			_, _ = work()
		}
		return nil, canceled()
	default:
		return work()
	}
}

// operation sorts the calls whose purpose depends on their arguments.
func (c *call) operation(usual sim.Operation) sim.Operation {
	switch request := c.soap.Body.(type) {
	case *types.RetrievePropertiesEx:
		return readOperation(request.SpecSet)
	case *types.RetrieveProperties:
		return readOperation(request.SpecSet)
	case *cns.CnsCreateVolume:
		// To register or forget a disk changes only CNS's own database.
		if !slices.ContainsFunc(request.CreateSpecs, makesDisk) {
			return sim.Other
		}
	case *cns.CnsDeleteVolume:
		if !request.DeleteDisk {
			return sim.Other
		}
	}
	return usual
}

func readOperation(specs []types.PropertyFilterSpec) sim.Operation {
	for _, spec := range specs {
		for _, properties := range spec.PropSet {
			switch {
			case properties.Type == "Task":
				return sim.Poll
			case properties.Type != vmType:
			case slices.ContainsFunc(spec.ObjectSet, func(start types.ObjectSpec) bool { return start.Obj.Type != vmType }):
				return sim.List
			default:
				return sim.ReadVM
			}
		}
	}
	return sim.Other
}

// targets returns the IDs of the VMs and disks that the call names.
func (c *call) targets() []string {
	var ids []string
	if search, ok := c.soap.Body.(*types.FindAllByUuid); ok {
		for _, vm := range c.vmsByUUID(search.Uuid, false) {
			ids = append(ids, string(vm.id))
		}
	}
	walk(reflect.ValueOf(c.soap.Body), func(value any) {
		switch value := value.(type) {
		case *ref:
			if value.Type == vmType {
				ids = append(ids, c.Host()+"/"+value.Value)
			}
		case *types.ID:
			ids = append(ids, value.Id)
		case *cns.CnsVolumeId:
			ids = append(ids, value.Id)
		case *cns.CnsBlockBackingDetails:
			ids = append(ids, value.BackingDiskId)
		case *types.VirtualDisk:
			if disk := c.diskOfDevice(c.soap.This, value); disk != nil {
				ids = append(ids, string(disk.diskID()))
			}
		}
	})
	return ids
}

// walk visits a pointer to each struct in a request.
func walk(value reflect.Value, visit func(any)) {
	switch value.Kind() {
	case reflect.Pointer, reflect.Interface:
		walk(value.Elem(), visit)
	case reflect.Slice:
		for i := range value.Len() {
			walk(value.Index(i), visit)
		}
	case reflect.Struct:
		if value.CanAddr() && value.CanInterface() {
			visit(value.Addr().Interface())
			for i := range value.NumField() {
				walk(value.Field(i), visit)
			}
		}
	default:
	}
}
