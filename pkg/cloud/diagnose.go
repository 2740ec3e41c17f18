package cloud

import "context"

// Diagnoser is a back end that can check a set-up before it is used. Its
// methods only read, and return no finding when all is well.
type Diagnoser interface {
	// DiagnoseAccess checks TLS, the login and the account's rights, those on the
	// given VMs included.
	DiagnoseAccess(ctx context.Context, vms []VMRef) []Finding
	// DiagnoseClass checks that a StorageClass's parameters name things that exist
	// and that the given VMs can reach.
	DiagnoseClass(ctx context.Context, parameters Parameters, vms []VMRef) []Finding
}

// Finding is one thing that is wrong, and how to put it right.
type Finding struct {
	Object, Problem, Fix string
}

// Surveyor is a back end that can read many VMs in a few calls.
type Surveyor interface {
	// SurveyVMs returns those of the VMs that it could read in bulk, and leaves the
	// rest to GetVM. Lists lag, so the result is fit for a report and proves nothing.
	SurveyVMs(ctx context.Context, vms []VMRef) map[VMRef]VM
}
