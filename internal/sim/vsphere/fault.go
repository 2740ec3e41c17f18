package vsphere

import (
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"runtime/debug"

	"github.com/vmware/govmomi/vim25/types"
)

// fault is an error as vCenter reports it.
type fault struct {
	detail  types.BaseMethodFault
	message string
}

func (f *fault) Error() string { return f.message }

func faultf(detail types.BaseMethodFault, format string, args ...any) error {
	return &fault{detail, fmt.Sprintf(format, args...)}
}

// localized turns any error into a fault.
func localized(err error) *types.LocalizedMethodFault {
	if err == nil {
		return nil
	}
	if known, ok := errors.AsType[*fault](err); ok {
		return &types.LocalizedMethodFault{Fault: known.detail, LocalizedMessage: known.message}
	}
	return &types.LocalizedMethodFault{
		Fault:            &types.SystemError{Reason: err.Error()},
		LocalizedMessage: "A general system error occurred: " + err.Error(),
	}
}

// httpStatus is an answer from the proxy in front of vCenter's services.
type httpStatus int

func (s httpStatus) Error() string { return http.StatusText(int(s)) }

// guarded keeps a call that the simulator did not foresee from ending the process.
func guarded(work func() (any, error)) (result any, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("the simulated vCenter failed on a call", "error", cause, "stack", string(debug.Stack()))
			result, err = nil, fmt.Errorf("simulator failure: %v", cause)
		}
	}()
	return work()
}

func invalidArgument(property string) error {
	return faultf(&types.InvalidArgument{InvalidProperty: property}, "A specified parameter was not correct: %s", property)
}

func invalidState(reason string) error {
	return faultf(&types.InvalidState{}, "The operation is not allowed in the current state. %s", reason)
}

func notFound() error {
	return faultf(&types.NotFound{}, "The object or item referred to could not be found.")
}

func noSuchObject(object ref) error {
	return faultf(&types.ManagedObjectNotFound{Obj: object},
		"The object 'vim.%s' has already been deleted or has not been completely created", object)
}

func fileNotFound(path string) error {
	return faultf(&types.FileNotFound{FileFault: types.FileFault{File: path}}, "File %s was not found", path)
}

func noPermission(object ref, privilege string) error {
	return faultf(&types.NoPermission{Object: &object, PrivilegeId: privilege}, "Permission to perform this operation was denied.")
}

func notAuthenticated(object ref) error {
	denied := types.NoPermission{Object: &object, PrivilegeId: "System.View"}
	return faultf(&types.NotAuthenticated{NoPermission: denied}, "The session is not authenticated.")
}

func canceled() error { return faultf(&types.RequestCanceled{}, "The task was canceled by a user.") }

func notSupported(what string) error {
	return faultf(&types.NotSupported{}, "The operation is not supported on the object. %s", what)
}

// vmConfigFault is how the VM's own process refuses: the cause is only in the text.
func vmConfigFault(key, reason string) error {
	detail := &types.GenericVmConfigFault{Reason: reason}
	detail.FaultMessage = []types.LocalizableMessage{{Key: key, Message: reason}}
	return faultf(detail, "%s", reason)
}
