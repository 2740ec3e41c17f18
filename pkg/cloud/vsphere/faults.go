package vsphere

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/url"
	"reflect"
	"slices"
	"strings"

	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
	vslmtypes "github.com/vmware/govmomi/vslm/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// faultError is vCenter's own word on a call, a task or a property.
type faultError struct {
	types.LocalizedMethodFault
}

// chain returns the fault and its causes, outermost first.
func (e faultError) chain() []types.LocalizedMethodFault {
	var chain []types.LocalizedMethodFault
	for link := &e.LocalizedMethodFault; link != nil && link.Fault != nil; link = link.Fault.GetMethodFault().FaultCause {
		chain = append(chain, *link)
	}
	return chain
}

func (e faultError) Error() string {
	var texts []string
	add := func(text string) {
		if text = strings.TrimRight(text, ". \n"); text != "" && !slices.Contains(texts, text) {
			texts = append(texts, text)
		}
	}
	for _, link := range e.chain() {
		add(typeName(link.Fault))
		add(link.LocalizedMessage)
		for _, message := range link.Fault.GetMethodFault().FaultMessage {
			add(message.Message)
		}
	}
	add(e.LocalizedMessage)
	return strings.Join(texts, ": ")
}

func typeName(pointer any) string { return reflect.TypeOf(pointer).Elem().Name() }

// asFault turns a SOAP fault into a faultError, and leaves other errors alone.
func asFault(err error) error {
	if !soap.IsSoapFault(err) {
		return err
	}
	converted := faultError{types.LocalizedMethodFault{LocalizedMessage: soap.ToSoapFault(err).String}}
	if typed, ok := err.(interface{ Fault() types.BaseMethodFault }); ok {
		converted.Fault = typed.Fault()
	}
	return converted
}

// faultOf returns the outermost fault of a type in err.
func faultOf[Fault any](err error) (Fault, bool) {
	found, _ := errors.AsType[faultError](err)
	for _, link := range found.chain() {
		if fault, ok := link.Fault.(Fault); ok {
			return fault, true
		}
	}
	var none Fault
	return none, false
}

func isFault[Fault any](err error) bool {
	_, ok := faultOf[Fault](err)
	return ok
}

// isUnsupported is true if this vCenter lacks the call.
func isUnsupported(err error) bool {
	return isFault[*types.MethodNotFound](err) || isFault[types.BaseNotSupported](err) || isFault[*types.NotImplemented](err)
}

// effect says whether a call changes anything.
type effect bool

const (
	reads  effect = false
	writes effect = true
)

// classify gives an error from vCenter its kind and its next step. It never
// gives NotFound: only the caller knows what a missing object proves.
func (vc *vCenter) classify(err error, effect effect) error {
	if err == nil || cloud.KindOf(err) != cloud.Internal {
		return err
	}
	kind, advice := judge(err)
	if kind == cloud.Uncertain && effect == reads {
		kind = cloud.Unavailable
	}
	return cloud.Errorf(kind, "vCenter %s: %w; %s", vc.name, err, advice)
}

const (
	adviceRetry = "it will be retried"
	adviceTasks = "see the task and its events in vCenter"
)

// judge gives Uncertain for whatever leaves the outcome of a write open.
func judge(err error) (cloud.Kind, string) {
	if found, ok := errors.AsType[faultError](err); ok {
		// The innermost fault is the most precise.
		for _, link := range slices.Backward(found.chain()) {
			if kind, advice := judgeFault(link.Fault); kind != cloud.Internal {
				return kind, advice
			}
		}
		if found.Fault == nil {
			return cloud.Uncertain, adviceRetry
		}
		return cloud.Internal, adviceTasks
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return cloud.Precondition, "set ca-file or thumbprint in the cloud config to match vCenter's certificate"
	}
	if isDialError(err) || isConnectTimeout(err) {
		return cloud.Unavailable, "check its address in the cloud config, and that the controller can reach it"
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return cloud.Uncertain, adviceRetry
	}
	return cloud.Uncertain, "check vCenter's health if this lasts"
}

func isDialError(err error) bool {
	failed, ok := errors.AsType[*net.OpError](err)
	return ok && failed.Op == "dial"
}

// isConnectTimeout knows net/http's timeout of a TLS handshake as the only one
// that is neither a socket's nor a context's.
func isConnectTimeout(err error) bool {
	failed, ok := errors.AsType[*url.Error](err)
	_, onSocket := errors.AsType[*net.OpError](err)
	return ok && failed.Timeout() && (isDialError(err) || (!onSocket && !errors.Is(err, context.DeadlineExceeded)))
}

// judgeFault lists a subtype before the type that it extends.
func judgeFault(fault types.BaseMethodFault) (cloud.Kind, string) {
	switch fault := fault.(type) {
	case types.BaseInvalidLogin:
		return cloud.Unauthenticated, "correct the user or password in the cloud config, which is read again without a restart"
	case *types.NotAuthenticated:
		return cloud.Unavailable, "the session ended, and will be renewed"
	case types.BaseNoPermission:
		return cloud.Denied, grantAdvice(fault.GetNoPermission())
	case *types.ConcurrentAccess, types.BaseTaskInProgress:
		return cloud.Busy, "another change came first, and this one will be retried"
	case *types.FileLocked, types.BaseResourceInUse:
		return cloud.Precondition, "find the VM or backup job that has the disk open, and release it there"
	case *types.NoDiskSpace, *types.InsufficientStorageSpace:
		return cloud.Exhausted, "free space on the datastore, or name another in the StorageClass"
	case *types.TooManyDevices:
		return cloud.Exhausted, "move a pod with volumes to another node"
	case types.BaseInaccessibleDatastore, *types.HostNotConnected, *types.HostNotReachable:
		return cloud.Unavailable, "bring the host or datastore back"
	case *types.NotFound, *types.ManagedObjectNotFound, *types.FileNotFound:
		return cloud.Unavailable, "it may just have moved, and will be looked for again"
	case types.BaseHostCommunication, types.BaseTimedout, *types.SystemError, *types.RequestCanceled, *vslmtypes.VslmSyncFault:
		return cloud.Uncertain, adviceRetry
	case types.BaseInvalidState, types.BaseVmConfigFault, types.BaseFileFault, types.BaseInvalidDatastore:
		return cloud.Precondition, adviceTasks
	case types.BaseNotSupported, *types.MethodNotFound, *types.NotImplemented:
		return cloud.Precondition, "check that vCenter and its hosts are at version 7.0 Update 3 or later"
	default:
		return cloud.Internal, adviceTasks
	}
}

func grantAdvice(fault *types.NoPermission) string {
	var missing []string
	if fault.PrivilegeId != "" && fault.Object != nil {
		missing = append(missing, fmt.Sprintf("%s on %s", fault.PrivilegeId, fault.Object.Value))
	} else if fault.PrivilegeId != "" {
		missing = append(missing, fault.PrivilegeId)
	}
	for _, entity := range fault.MissingPrivileges {
		missing = append(missing, fmt.Sprintf("%s on %s", some(entity.PrivilegeIds), entity.Entity.Value))
	}
	if len(missing) == 0 {
		return "run `berth doctor` to see which privilege the account lacks"
	}
	return "grant the account " + some(slices.Compact(missing))
}
