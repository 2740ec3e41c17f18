package vsphere

import (
	"reflect"
	"time"

	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
)

// method is one SOAP method.
type method struct {
	name      string
	service   service
	receivers []string
	operation sim.Operation
	since     Version
	// anonymous methods need no session.
	anonymous  bool
	startsTask bool
	serve      func(*call) (any, error)
}

// on is the method whose request type the handler takes.
func on[Request any](operation sim.Operation, handler func(*call, *Request) (any, error)) method {
	return method{
		name:      reflect.TypeFor[Request]().Name(),
		operation: operation,
		serve:     func(c *call) (any, error) { return handler(c, c.soap.Body.(*Request)) },
	}
}

// onTask is a method that returns a task.
func onTask[Request any](operation sim.Operation, plan func(*call, *Request) (job, error)) method {
	m := on(operation, func(c *call, request *Request) (any, error) {
		job, err := plan(c, request)
		if err != nil {
			return nil, err
		}
		return c.startTask(job), nil
	})
	m.startsTask = true
	return m
}

func (m method) open() method {
	m.anonymous = true
	return m
}

func (m method) from(version Version) method {
	m.since = version
	return m
}

// privilege is the one that an injected refusal names.
func (m method) privilege() string {
	switch {
	case m.operation == sim.ChangeDisks:
		return AddExistingDisk
	case m.operation.IsWrite():
		return FileManagement
	default:
		return "System.View"
	}
}

func allMethods() map[string]method {
	all := map[string]method{}
	add := func(endpoint service, receiver string, methods ...method) {
		for _, m := range methods {
			m.service, m.receivers = endpoint, append(all[m.name].receivers, receiver)
			all[m.name] = m
		}
	}
	add(vimService, "ServiceInstance",
		on(sim.Other, func(c *call, _ *types.RetrieveServiceContent) (any, error) { return c.content, nil }).open(),
		on(sim.Other, func(*call, *types.CurrentTime) (any, error) { return time.Now(), nil }))
	add(vimService, "SessionManager",
		on(sim.Login, (*call).login).open(),
		on(sim.Other, (*call).logout),
		on(sim.Other, (*call).terminateSession),
		on(sim.Other, (*call).sessionIsActive))
	add(vimService, "AuthorizationManager",
		on(sim.Other, (*call).hasPrivilegeOnEntity),
		on(sim.Other, (*call).hasPrivilegeOnEntities),
		on(sim.Other, (*call).hasUserPrivilegeOnEntities))
	add(vimService, "PropertyCollector",
		on(sim.Other, (*call).retrieveProperties).open(),
		on(sim.Other, (*call).retrievePropertiesEx).open(),
		on(sim.Other, (*call).continueRetrieve),
		on(sim.Other, (*call).cancelRetrieve),
		on(sim.Other, (*call).createCollector),
		on(sim.Other, destroy[types.DestroyPropertyCollector]),
		on(sim.Other, (*call).createFilter),
		on(sim.Poll, (*call).waitForUpdates),
		on(sim.Other, (*call).cancelWait))
	add(vimService, "PropertyFilter", on(sim.Other, destroy[types.DestroyPropertyFilter]))
	add(vimService, "ViewManager", on(sim.Other, (*call).createContainerView), on(sim.Other, (*call).createListView))
	add(vimService, "ContainerView", on(sim.Other, destroy[types.DestroyView]))
	add(vimService, "ListView", on(sim.Other, destroy[types.DestroyView]), on(sim.Poll, (*call).modifyListView))
	add(vimService, "SearchIndex",
		on(sim.ReadVM, (*call).findAllByUUID),
		on(sim.ReadVM, (*call).findByUUID),
		on(sim.Other, (*call).findByInventoryPath))
	add(vimService, vmType,
		onTask(sim.ChangeDisks, (*call).reconfigure),
		onTask(sim.ChangeDisks, (*call).attachDisk),
		onTask(sim.ChangeDisks, (*call).detachDisk))
	add(vimService, "HostDatastoreBrowser", onTask(sim.ReadDisk, (*call).searchDatastore))
	add(vimService, "FileManager", on(sim.ReadDisk, (*call).queryFileLock).from(Version80U3))
	add(vimService, "DatastoreNamespaceManager", on(sim.ReadDisk, (*call).convertNamespacePath))
	add(vimService, "VcenterVStorageObjectManager", fcdMethods()...)
	add(cnsService, "CnsVolumeManager", cnsMethods()...)
	add(vslmService, "VslmServiceInstance", on(sim.Other, (*call).vslmContent).open())
	add(vslmService, "VslmVStorageObjectManager", vslmMethods()...)
	add(vslmService, "VslmTask", on(sim.Poll, (*call).vslmTaskInfo))
	add(pbmService, "PbmServiceInstance", on(sim.Other, (*call).pbmContent).open())
	add(pbmService, "PbmProfileProfileManager", on(sim.Other, (*call).queryPolicies), on(sim.Other, (*call).retrievePolicies))
	add(pbmService, "PbmPlacementSolver", on(sim.Other, (*call).checkRequirements))
	return all
}
