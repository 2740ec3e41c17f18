// Package azure is the back end for Azure managed disks, on standalone VMs and
// on uniform and flexible scale sets. New returns the controller's side of it.
package azure

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Keys of the publish context.
const (
	lunKey = "LUN"
	// diskSizeKey is optional: the official driver does not set it.
	diskSizeKey = "diskSizeGiB"
)

// Topology keys. Their value is "<region>-<n>".
const (
	// zoneKey is on every node, and is empty on one that has no zone.
	zoneKey = "topology.disk.csi.azure.com/zone"
	// wellKnownZoneKey is on zonal nodes only.
	wellKnownZoneKey = "topology.kubernetes.io/zone"
)

const (
	maxLUN         = 63
	maxNodeIDBytes = 256
)

// Each part of an ID becomes a segment of a URL's path. None of these admits a
// slash, a percent sign, a query or a name made only of dots.
var (
	subscriptionPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9-]{0,63}$`)
	groupPattern        = regexp.MustCompile(`^[-_.()\pL\p{Nd}]{0,89}[-_()\pL\p{Nd}]$`)
	namePattern         = regexp.MustCompile(`^[_\pL\p{Nd}]([-_.\pL\p{Nd}]{0,78}[-_\pL\p{Nd}])?$`)
	instancePattern     = regexp.MustCompile(`^[0-9]{1,10}$`)
	uuidPattern         = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)
)

// resourceType is a type of Microsoft.Compute, as Azure spells it.
type resourceType string

const (
	diskType     resourceType = "disks"
	snapshotType resourceType = "snapshots"
	vmType       resourceType = "virtualMachines"
	scaleSetType resourceType = "virtualMachineScaleSets"
)

// resourceGroup is a resource group and its subscription.
type resourceGroup struct {
	subscription, group string
}

func (g resourceGroup) String() string {
	return "/subscriptions/" + g.subscription + "/resourceGroups/" + g.group
}

func (g resourceGroup) valid() bool {
	return subscriptionPattern.MatchString(g.subscription) && groupPattern.MatchString(g.group)
}

func (g resourceGroup) lower() resourceGroup {
	return resourceGroup{strings.ToLower(g.subscription), strings.ToLower(g.group)}
}

// resourceID is the ARM ID of a Compute resource. Its parts keep the letter case
// in which they were written, so compare its canonical form.
type resourceID struct {
	resourceGroup
	kind resourceType
	name string
}

// String spells the fixed words exactly as the in-tree translation needs them.
func (r resourceID) String() string {
	return r.resourceGroup.String() + "/providers/Microsoft.Compute/" + string(r.kind) + "/" + r.name
}

// canonical is the same for every spelling of an ID.
func (r resourceID) canonical() string { return strings.ToLower(r.String()) }

func (r resourceID) diskID() cloud.DiskID { return cloud.DiskID(r.canonical()) }

func parseResourceID(text string, kind resourceType) (resourceID, bool) {
	parts := strings.SplitN(text, "/", 10)
	if len(parts) != 9 {
		return resourceID{}, false
	}
	id := resourceID{resourceGroup{parts[2], parts[4]}, kind, parts[8]}
	return id, id.valid() && namePattern.MatchString(id.name) && strings.ToLower(text) == id.canonical()
}

// parseDiskID reads a volume handle in any letter case. Its error is NotFound.
func parseDiskID[Text ~string](text Text) (resourceID, error) {
	id, ok := parseResourceID(string(text), diskType)
	switch {
	case ok:
		return id, nil
	case strings.Contains(string(text), "://"):
		// The URL is left out because it may hold a SAS token.
		return resourceID{}, cloud.Errorf(cloud.NotFound, "the volume ID is the URL of an unmanaged disk, which Berth does not serve; "+
			"convert it to a managed disk (az disk create --source) and use that disk's ID")
	default:
		return resourceID{}, malformedID("volume", string(text), diskType)
	}
}

// parseSnapshotID reads a snapshot handle in any letter case. Its error is NotFound.
func parseSnapshotID(text cloud.SnapshotID) (resourceID, error) {
	id, ok := parseResourceID(string(text), snapshotType)
	if !ok {
		return resourceID{}, malformedID("snapshot", string(text), snapshotType)
	}
	return id, nil
}

func malformedID(what, text string, kind resourceType) error {
	example := resourceID{resourceGroup{"SUBSCRIPTION", "GROUP"}, kind, "NAME"}
	text, _, _ = strings.Cut(text, "?")
	return cloud.Errorf(cloud.NotFound, "%s ID %.300q names nothing in Azure; write it as %s", what, text, example)
}

// vmPlace is where a VM is in ARM, in lower case. A VM in a flexible scale set
// has a place of its own, like a standalone one.
type vmPlace struct {
	resourceGroup
	// name is the VM's, or in a uniform scale set that of the set.
	name string
	// instance is empty outside a uniform scale set.
	instance string
}

func newVMPlace(group resourceGroup, name, instance string) (vmPlace, bool) {
	ok := group.valid() && namePattern.MatchString(name) && (instance == "" || instancePattern.MatchString(instance))
	return vmPlace{group.lower(), strings.ToLower(name), instance}, ok
}

// parseVMPlace reads a VM's ARM ID. A uniform instance may end in "/<n>", or in
// "/<set>_<n>" as a disk's managedBy has it.
func parseVMPlace[Text ~string](text Text) (vmPlace, bool) {
	if id, ok := parseResourceID(string(text), vmType); ok {
		return newVMPlace(id.resourceGroup, id.name, "")
	}
	setID, instance, _ := strings.Cut(strings.ToLower(string(text)), "/virtualmachines/")
	set, ok := parseResourceID(setID, scaleSetType)
	instance = strings.TrimPrefix(instance, set.name+"_")
	if !ok || instance == "" {
		return vmPlace{}, false
	}
	return newVMPlace(set.resourceGroup, set.name, instance)
}

func (p vmPlace) uniform() bool { return p.instance != "" }

func (p vmPlace) armID() string {
	if p.uniform() {
		return resourceID{p.resourceGroup, scaleSetType, p.name}.String() + "/virtualMachines/" + p.instance
	}
	return resourceID{p.resourceGroup, vmType, p.name}.String()
}

func (p vmPlace) vmID() cloud.VMID { return cloud.VMID(strings.ToLower(p.armID())) }

// String is the VM's name as the portal shows it, with its resource group.
func (p vmPlace) String() string {
	if p.uniform() {
		return p.group + "/" + p.name + "_" + p.instance
	}
	return p.group + "/" + p.name
}

// parseVMUUID reads a vmId in any letter case.
func parseVMUUID(text string) (cloud.VMUUID, bool) {
	text = strings.ToLower(text)
	return cloud.VMUUID(text), uuidPattern.MatchString(text) && strings.Trim(text, "0-") != ""
}

// formatNodeID returns "<vmId>@<subscription>/<group>/<name>", with "/<instance>"
// added in a uniform scale set. Only a name outside ASCII can make it too long.
func formatNodeID(uuid cloud.VMUUID, place vmPlace) (cloud.NodeID, error) {
	id := fmt.Sprintf("%s@%s/%s/%s", uuid, place.subscription, place.group, place.name)
	if place.uniform() {
		id += "/" + place.instance
	}
	if len(id) > maxNodeIDBytes {
		return "", cloud.Errorf(cloud.Precondition, "the node ID of VM %s takes %d bytes and Kubernetes allows %d; use a resource group with a shorter name",
			place, len(id), maxNodeIDBytes)
	}
	return cloud.NodeID(id), nil
}

// parseNodeID is the reverse of formatNodeID. It is false for a plain node name.
func parseNodeID(node cloud.NodeID) (cloud.VMUUID, vmPlace, bool) {
	uuidText, path, _ := strings.Cut(string(node), "@")
	uuid, ok := parseVMUUID(uuidText)
	parts := strings.SplitN(path, "/", 4)
	if !ok || len(parts) < 3 || len(node) > maxNodeIDBytes || strings.HasSuffix(path, "/") {
		return "", vmPlace{}, false
	}
	parts = append(parts, "")
	place, ok := newVMPlace(resourceGroup{parts[0], parts[1]}, parts[2], parts[3])
	return uuid, place, ok
}

// nodeTopology is what a node reports. The zone is Azure's number, or empty.
func nodeTopology(location, zone string) cloud.Topology {
	if zone == "" {
		return cloud.Topology{zoneKey: ""}
	}
	name := regionName(location) + "-" + zone
	return cloud.Topology{zoneKey: name, wellKnownZoneKey: name}
}

// regionName turns "West Europe" into "westeurope".
func regionName(location string) string {
	return strings.ToLower(strings.Join(strings.Fields(location), ""))
}
