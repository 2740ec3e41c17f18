package azure

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

// reading is a VM of any kind, as one GET showed it.
type reading struct {
	place                                     vmPlace
	uuid                                      cloud.VMUUID
	armID, name, computerName                 string
	location, zone, size, etag, provisionedAs string
	power                                     cloud.PowerState
	disks                                     []listedDisk
}

// diskProgress is what a VM's instance view says of the last change to a disk.
type diskProgress int

// In order of precedence, since the view knows disks by name only.
const (
	progressUnknown diskProgress = iota
	progressDone
	progressFailed
	progressRunning
)

// listedDisk is an entry in a VM's list of data disks. Azure lists a disk as
// soon as it accepts the attach, and until the detach has succeeded.
type listedDisk struct {
	entry *armcompute.DataDisk
	// id is empty for an unmanaged disk.
	id       cloud.DiskID
	progress diskProgress
}

func (d listedDisk) lun() lun        { return lun(value(d.entry.Lun)) }
func (d listedDisk) detaching() bool { return value(d.entry.ToBeDetached) }
func (d listedDisk) confirmed() bool { return d.progress == progressDone && !d.detaching() }

func (r reading) find(id cloud.DiskID) (listedDisk, bool) {
	if i := slices.IndexFunc(r.disks, func(d listedDisk) bool { return d.id == id }); i >= 0 {
		return r.disks[i], true
	}
	return listedDisk{}, false
}

func (b *backend) FindVM(ctx context.Context, node cloud.NodeID) (cloud.VMRef, error) {
	if uuid, place, ok := parseNodeID(node); ok {
		return cloud.VMRef{ID: place.vmID(), UUID: uuid}, nil
	}
	if !namePattern.MatchString(string(node)) {
		return cloud.VMRef{}, cloud.Errorf(cloud.NotFound, "node ID %.300q names no Azure VM; it must be VMID@SUBSCRIPTION/GROUP/NAME as Berth's node plugin reports it, or a node's name", node)
	}
	return b.findByName(ctx, strings.ToLower(string(node)))
}

func (b *backend) GetVM(ctx context.Context, ref cloud.VMRef) (cloud.VM, error) {
	vm, err := b.readVM(ctx, ref)
	if err != nil {
		return cloud.VM{}, err
	}
	size, err := b.sizeOf(ctx, vm)
	if err != nil {
		// A node's limit rests on this, so a passing failure must not set it.
		return cloud.VM{}, err
	}
	return vm.describe(cmp.Or(size.slots, max(assumedSlots, len(vm.disks)))), nil
}

func (b *backend) Topology(ctx context.Context, ref cloud.VMRef) (cloud.Topology, error) {
	vm, err := b.readVM(ctx, ref)
	if err != nil {
		return nil, err
	}
	return nodeTopology(vm.location, vm.zone), nil
}

func placeOf(ref cloud.VMRef) (vmPlace, error) {
	place, ok := parseVMPlace(ref.ID)
	if !ok {
		return vmPlace{}, cloud.Errorf(cloud.NotFound, "%.300q is not the ID of an Azure VM; check what holds the disk in the portal", ref.ID)
	}
	return place, nil
}

func (b *backend) readVM(ctx context.Context, ref cloud.VMRef) (reading, error) {
	place, err := placeOf(ref)
	if err != nil {
		return reading{}, err
	}
	vm, err := b.fetchVM(ctx, place)
	if err == nil && ref.UUID != "" && !strings.EqualFold(string(ref.UUID), string(vm.uuid)) {
		err = cloud.Errorf(cloud.NotFound, "VM %s with UUID %s is gone: the VM of that name has UUID %s; restart Berth's node plugin there, so that it registers anew",
			place, ref.UUID, vm.uuid)
	}
	if isNotFound(err) {
		b.names.forget(ref)
	}
	return vm, err
}

func (b *backend) fetchVM(ctx context.Context, place vmPlace) (vm reading, err error) {
	of := call{getVMCall, b.client.in(place.subscription), b.machines.get(place).reads, "read VM " + place.String()}
	if place.uniform() {
		of.callKind = getInstanceCall
	}
	expand := new(armcompute.InstanceViewTypesInstanceView)
	reply, err := b.client.do(ctx, of, func(ctx context.Context) error {
		if place.uniform() {
			got, err := of.in.instances.Get(ctx, place.group, place.name, place.instance, &armcompute.VirtualMachineScaleSetVMsClientGetOptions{Expand: expand})
			vm = instanceReading(&got.VirtualMachineScaleSetVM)
			return err
		}
		got, err := of.in.vms.Get(ctx, place.group, place.name, &armcompute.VirtualMachinesClientGetOptions{Expand: expand})
		vm = vmReading(&got.VirtualMachine)
		return err
	})
	if err != nil {
		return reading{}, err
	}
	if vm.uuid == "" {
		return reading{}, cloud.Errorf(cloud.Unavailable, "Azure shows VM %s without a vmId, so it cannot be told from another of that name; %s", place, willRetry)
	}
	vm.place, vm.etag = place, cmp.Or(vm.etag, reply.header.Get("ETag"))
	return vm, nil
}

func vmReading(vm *armcompute.VirtualMachine) reading {
	p := value(vm.Properties)
	view := value(p.InstanceView)
	r := reading{
		armID: value(vm.ID), name: value(vm.Name), computerName: cmp.Or(value(value(p.OSProfile).ComputerName), value(view.ComputerName)),
		location: regionName(value(vm.Location)), zone: firstZone(vm.Zones), size: string(value(value(p.HardwareProfile).VMSize)),
		etag: value(vm.Etag), provisionedAs: value(p.ProvisioningState),
	}
	return r.complete(value(p.VMID), value(p.StorageProfile).DataDisks, view.Statuses, view.Disks)
}

func instanceReading(vm *armcompute.VirtualMachineScaleSetVM) reading {
	p := value(vm.Properties)
	view := value(p.InstanceView)
	r := reading{
		armID: value(vm.ID), name: value(vm.Name), computerName: cmp.Or(value(value(p.OSProfile).ComputerName), value(view.ComputerName)),
		location: regionName(value(vm.Location)), zone: firstZone(vm.Zones),
		size: cmp.Or(string(value(value(p.HardwareProfile).VMSize)), value(value(vm.SKU).Name)),
		etag: value(vm.Etag), provisionedAs: value(p.ProvisioningState),
	}
	return r.complete(value(p.VMID), value(p.StorageProfile).DataDisks, view.Statuses, view.Disks)
}

func (r reading) complete(vmID string, entries []*armcompute.DataDisk, statuses []*armcompute.InstanceViewStatus, views []*armcompute.DiskInstanceView) reading {
	if uuid, ok := parseVMUUID(vmID); ok {
		r.uuid = uuid
	}
	r.place, _ = parseVMPlace(r.armID)
	// A VM that is stopping or starting may be running its workloads.
	r.power = cmp.Or(map[string]cloud.PowerState{
		"running": cloud.PoweredOn, "stopped": cloud.PoweredOff, "deallocated": cloud.PoweredOff,
	}[statusOf(statuses, "powerstate")], cloud.PowerUnknown)

	progress := map[string]diskProgress{}
	for _, view := range views {
		name := strings.ToLower(value(value(view).Name))
		progress[name] = max(progress[name], progressOf(statusOf(value(view).Statuses, "provisioningstate")))
	}
	r.disks = listDisks(entries)
	for i, d := range r.disks {
		r.disks[i].progress = progress[strings.ToLower(value(d.entry.Name))]
		if r.disks[i].progress == progressUnknown && strings.EqualFold(r.provisionedAs, "Succeeded") {
			r.disks[i].progress = progressDone
		}
	}
	return r
}

func listDisks(entries []*armcompute.DataDisk) (disks []listedDisk) {
	for _, entry := range entries {
		if entry != nil {
			disks = append(disks, listedDisk{entry: entry, id: cloud.DiskID(strings.ToLower(value(value(entry.ManagedDisk).ID)))})
		}
	}
	return disks
}

// statusOf returns "failed" for the family "provisioningstate" from the code
// "ProvisioningState/failed/Reason".
func statusOf(statuses []*armcompute.InstanceViewStatus, family string) string {
	for _, status := range statuses {
		if parts := strings.Split(strings.ToLower(value(value(status).Code)), "/"); len(parts) > 1 && parts[0] == family {
			return parts[1]
		}
	}
	return ""
}

func progressOf(status string) diskProgress {
	switch {
	case status == "":
		return progressUnknown
	case status == "succeeded":
		return progressDone
	case inTransition(status):
		return progressRunning
	default:
		return progressFailed
	}
}

func firstZone(zones []*string) string {
	if len(zones) == 0 {
		return ""
	}
	return value(zones[0])
}

// plainNames are the names that the official node plugin may report on this VM.
func (r reading) plainNames() []string {
	names := []string{strings.ToLower(r.name), strings.ToLower(r.computerName)}
	if r.place.uniform() {
		names = names[1:]
	}
	return slices.DeleteFunc(slices.Compact(names), func(name string) bool { return name == "" })
}

func (r reading) ref() cloud.VMRef { return cloud.VMRef{ID: r.place.vmID(), UUID: r.uuid} }

func (r reading) describe(slots int) cloud.VM {
	vm := cloud.VM{
		Ref: r.ref(), Name: r.name, HostName: r.computerName, Power: r.power, FreeSlots: max(0, slots-len(r.disks)),
		// The cloud controller manager writes the resource group in lower case.
		ProviderID: "azure://" + r.providerPath(),
	}
	if id, err := formatNodeID(r.uuid, r.place); err == nil {
		vm.NodeIDs = append(vm.NodeIDs, id)
	}
	for _, name := range r.plainNames() {
		vm.NodeIDs = append(vm.NodeIDs, cloud.NodeID(name))
	}
	if strings.EqualFold(r.provisionedAs, "Deleting") {
		vm.Unfit = cloud.Errorf(cloud.Precondition, "VM %s is being deleted; run the pod on another node", r.place)
	}
	for _, d := range r.disks {
		if d.id == "" {
			continue
		}
		context := cloud.PublishContext{lunKey: strconv.Itoa(int(d.lun()))}
		if size := value(d.entry.DiskSizeGB); size > 0 {
			context[diskSizeKey] = strconv.Itoa(int(size))
		}
		vm.Disks = append(vm.Disks, cloud.AttachedDisk{Disk: d.id, Slot: fmt.Sprint("LUN ", d.lun()), Context: context, Unconfirmed: !d.confirmed()})
	}
	return vm
}

func (r reading) providerPath() string {
	if _, rest, ok := strings.Cut(r.armID, "/providers/"); ok {
		return r.place.resourceGroup.String() + "/providers/" + rest
	}
	return r.place.armID()
}
