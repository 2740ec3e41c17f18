package azure

import (
	"net/http"
	"slices"
	"strings"

	"github.com/berth-csi/berth/internal/sim"
)

// route is one kind of call.
type route struct {
	// name is the method and the path. In the path, {s} is the subscription, {g}
	// the resource group, {n} the resource's name, and * any other segment.
	name      string
	method    string
	segments  []string
	operation sim.Operation
	// action is the right that the call needs, after "Microsoft.Compute/".
	action string
	policy *policy
	serve  func(*Cloud, *request) reply
}

const (
	inSubscription = "/subscriptions/{s}/providers/Microsoft.Compute/"
	inGroup        = "/subscriptions/{s}/resourceGroups/{g}/providers/Microsoft.Compute/"
	vmPath         = inGroup + "virtualMachines/{n}"
	instancePath   = inGroup + "virtualMachineScaleSets/*/virtualMachines/{n}"
	permissions    = "/providers/Microsoft.Authorization/permissions"
	instanceAction = "virtualMachineScaleSets/virtualMachines/"
)

func on(method, path string, operation sim.Operation, action string, policy *policy, serve func(*Cloud, *request) reply) *route {
	short := strings.NewReplacer(inGroup, "", inSubscription, "all ", "/{n}", "", "/*", "").Replace(path)
	return &route{method + " " + short, method, strings.Split(path, "/"), operation, action, policy, serve}
}

var routes = []*route{
	on("GET", inGroup+"disks/{n}", sim.ReadDisk, "disks/read", getDisks, (*Cloud).getDisk),
	on("PUT", inGroup+"disks/{n}", sim.CreateDisk, "disks/write", putDisks, (*Cloud).putDisk),
	on("PATCH", inGroup+"disks/{n}", sim.UpdateDisk, "disks/write", putDisks, (*Cloud).patchDisk),
	on("DELETE", inGroup+"disks/{n}", sim.DeleteDisk, "disks/delete", deleteDisks, (*Cloud).deleteDisk),
	on("GET", inGroup+"disks", sim.List, "disks/read", listDisks, (*Cloud).listDisks),
	on("GET", inSubscription+"disks", sim.List, "disks/read", listDisks, (*Cloud).listDisks),

	on("GET", inGroup+"snapshots/{n}", sim.ReadDisk, "snapshots/read", getDisks, (*Cloud).getDisk),
	on("PUT", inGroup+"snapshots/{n}", sim.CreateSnapshot, "snapshots/write", putDisks, (*Cloud).putDisk),
	on("PATCH", inGroup+"snapshots/{n}", sim.UpdateDisk, "snapshots/write", putDisks, (*Cloud).patchDisk),
	on("DELETE", inGroup+"snapshots/{n}", sim.DeleteSnapshot, "snapshots/delete", deleteDisks, (*Cloud).deleteDisk),
	on("GET", inGroup+"snapshots", sim.List, "snapshots/read", listDisks, (*Cloud).listDisks),
	on("GET", inSubscription+"snapshots", sim.List, "snapshots/read", listDisks, (*Cloud).listDisks),

	on("GET", inGroup+"diskEncryptionSets/{n}", sim.Other, "diskEncryptionSets/read", getDisks, (*Cloud).getLinked),
	on("GET", inGroup+"diskAccesses/{n}", sim.Other, "diskAccesses/read", getDisks, (*Cloud).getLinked),

	on("GET", vmPath, sim.ReadVM, "virtualMachines/read", getVM, (*Cloud).getVM),
	on("GET", vmPath+"/instanceView", sim.ReadVM, "virtualMachines/instanceView/read", getVM, (*Cloud).getInstanceView),
	on("PUT", vmPath, sim.ChangeDisks, "virtualMachines/write", putVM, (*Cloud).updateVM),
	on("PATCH", vmPath, sim.ChangeDisks, "virtualMachines/write", updateVM, (*Cloud).updateVM),
	on("POST", vmPath+"/attachDetachDataDisks", sim.ChangeDisks, "virtualMachines/attachDetachDataDisks/action", attachDetach, (*Cloud).attachDetach),
	on("GET", inGroup+"virtualMachines", sim.List, "virtualMachines/read", listVMs, (*Cloud).listVMs),
	on("GET", inSubscription+"virtualMachines", sim.List, "virtualMachines/read", listVMs, (*Cloud).listVMs),

	on("GET", instancePath, sim.ReadVM, instanceAction+"read", getInstance, (*Cloud).getVM),
	on("GET", instancePath+"/instanceView", sim.ReadVM, instanceAction+"instanceView/read", getInstance, (*Cloud).getInstanceView),
	on("PUT", instancePath, sim.ChangeDisks, instanceAction+"write", updateInstance, (*Cloud).updateVM),
	on("POST", instancePath+"/attachDetachDataDisks", sim.ChangeDisks, instanceAction+"attachDetachDataDisks/action", attachDetach, (*Cloud).attachDetach),
	on("GET", inGroup+"virtualMachineScaleSets/{n}/virtualMachines", sim.List, instanceAction+"read", listSets, (*Cloud).listInstances),
	on("GET", inGroup+"virtualMachineScaleSets", sim.List, "virtualMachineScaleSets/read", listSets, (*Cloud).listScaleSets),

	on("GET", inSubscription+"locations/*/operations/{n}", sim.Poll, "locations/operations/read", getOperation, (*Cloud).poll),
	on("GET", inSubscription+"locations/*/DiskOperations/{n}", sim.Poll, "locations/DiskOperations/read", getDiskOperation, (*Cloud).poll),
	on("GET", inSubscription+"skus", sim.Other, "skus/read", nil, (*Cloud).listSKUs),
	on("GET", "/subscriptions/{s}/resourceGroups/{g}"+permissions, sim.Other, "", nil, (*Cloud).listPermissions),
	on("GET", vmPath+permissions, sim.Other, "", nil, (*Cloud).listPermissions),
	on("GET", instancePath+permissions, sim.Other, "", nil, (*Cloud).listPermissions),

	on("GET", "/metadata/endpoints", sim.Login, "", nil, (*Cloud).endpoints),
	on("GET", "/{n}/.well-known/openid-configuration", sim.Login, "", nil, (*Cloud).openIDConfiguration),
	on("GET", "/{n}/v2.0/.well-known/openid-configuration", sim.Login, "", nil, (*Cloud).openIDConfiguration),
	on("POST", "/{n}/oauth2/v2.0/token", sim.Login, "", nil, (*Cloud).clientToken),
	on("GET", identityPath, sim.Login, "", nil, (*Cloud).identityToken),
}

var unknownRoute = &route{name: "unknown", operation: sim.Other, serve: func(_ *Cloud, r *request) reply {
	return refusal(http.StatusNotFound, "InvalidResourceType", "No HTTP resource was found that matches '%s %s'.", r.Method, r.URL.Path).reply()
}}

// findRoute ignores letter case, as ARM does.
func (r *request) findRoute() {
	path := strings.Split("/"+strings.Trim(r.URL.Path, "/"), "/")
	matches := func(pattern, segment string) bool {
		return pattern == "*" || strings.HasPrefix(pattern, "{") || strings.EqualFold(pattern, segment)
	}
	found := slices.IndexFunc(routes, func(candidate *route) bool {
		return candidate.method == r.Method && slices.EqualFunc(candidate.segments, path, matches)
	})
	if found < 0 {
		r.route = unknownRoute
		return
	}
	r.route = routes[found]
	for i, pattern := range r.route.segments {
		switch pattern {
		case "{s}":
			r.subscription = path[i]
		case "{g}":
			r.group = path[i]
		case "{n}":
			r.name, r.id = path[i], lower(strings.Join(path[:i+1], "/"))
		}
	}
}

// covers is true if a resource lies in the subscription or group that r names.
func (r *request) covers(id string) bool {
	scope := "/subscriptions/" + r.subscription
	if r.group != "" {
		scope = groupID(r.subscription, r.group)
	}
	return strings.HasPrefix(lower(id), lower(scope)+"/")
}
