package vsphere

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	enableUUID = "disk.EnableUUID"
	// oldestHardware is the first version that takes First Class Disks.
	oldestHardware = 13
)

// match is a VM that has a UUID that was looked for.
type match struct {
	vc   *vCenter
	vm   moRef
	uuid cloud.VMUUID
}

func (m match) ref() cloud.VMRef { return cloud.VMRef{ID: m.vc.vmID(m.vm), UUID: m.uuid} }

func (b *backend) FindVM(ctx context.Context, node cloud.NodeID) (cloud.VMRef, error) {
	id, ok := parseVMUUID(string(node))
	if !ok {
		return cloud.VMRef{}, cloud.Errorf(cloud.NotFound,
			"node ID %.128q is not a VM's BIOS UUID, and a name never chooses a VM; restart the node plugin there so that it registers again", node)
	}
	matches, searchErr := gather(b.vCenters, func(vc *vCenter) ([]match, error) { return vc.search(ctx, id) })
	if searchErr == nil && len(matches) == 1 {
		return matches[0].ref(), nil
	}
	var names []string
	var genuine []match
	for _, each := range matches {
		_, read, err := b.readVM(ctx, each.ref(), "name", "config.uuid", "config.template", "runtime.powerState")
		if err != nil && cloud.KindOf(err) != cloud.NotFound {
			return cloud.VMRef{}, err
		}
		// With a vCenter silent, a VM that is off may be the replica of one there.
		if err == nil && !read.Config.Template && (searchErr == nil || read.Runtime.PowerState == types.VirtualMachinePowerStatePoweredOn) {
			genuine, names = append(genuine, each), append(names, fmt.Sprintf("%s (%s)", read.Name, each.ref().ID))
		}
	}
	switch {
	case len(genuine) == 1:
		return genuine[0].ref(), nil
	case len(genuine) > 1:
		slices.Sort(names)
		return cloud.VMRef{}, cloud.Errorf(cloud.Precondition, "BIOS UUID %s belongs to several VMs: %s; give each a uuid.bios of its own", id, some(names))
	case searchErr != nil:
		return cloud.VMRef{}, fmt.Errorf("cannot look for the VM with BIOS UUID %s: %w", id, searchErr)
	}
	return cloud.VMRef{}, cloud.Errorf(cloud.NotFound,
		"no VM has BIOS UUID %s in vCenter %s; check that the node is a VM in a datacenter of the cloud config, and that the account can see it", id, b.vCenterNames())
}

// search looks for both spellings of a UUID in each configured datacenter.
func (vc *vCenter) search(ctx context.Context, id cloud.VMUUID) ([]match, error) {
	scopes := []*moRef{nil}
	if len(vc.server.Datacenters) > 0 {
		inv, err := vc.inventory(ctx, anyAge)
		if err != nil {
			return nil, err
		}
		scopes = convert(inv.datacenters, func(ref moRef) *moRef { return &ref })
	}
	var requests []types.FindAllByUuid
	for _, scope := range scopes {
		for _, spelling := range spellings(id) {
			requests = append(requests, types.FindAllByUuid{Datacenter: scope, Uuid: string(spelling), VmSearch: true, InstanceUuid: new(false)})
		}
	}
	matches, err := gather(requests, func(request types.FindAllByUuid) ([]match, error) {
		return ask(ctx, vc, func(s *session) ([]match, error) {
			request.This = *s.ServiceContent.SearchIndex
			response, err := methods.FindAllByUuid(ctx, s, &request)
			if err != nil {
				return nil, err
			}
			return convert(response.Returnval, func(vm moRef) match { return match{vc, vm, cloud.VMUUID(request.Uuid)} }), nil
		})
	})
	if err != nil {
		vc.refreshAfter(ctx, err)
		return nil, err
	}
	slices.SortFunc(matches, func(a, b match) int { return strings.Compare(a.vm.Value, b.vm.Value) })
	return slices.Compact(matches), nil
}

func (b *backend) parseVMID(id cloud.VMID) (*vCenter, moRef, error) {
	name, value, _ := strings.Cut(string(id), "/")
	at := slices.IndexFunc(b.vCenters, func(vc *vCenter) bool { return vc.name == name })
	if at < 0 || value == "" {
		return nil, moRef{}, cloud.Errorf(cloud.NotFound, "VM %.128q is in no configured vCenter (%s); check the cloud config", id, b.vCenterNames())
	}
	if value == hiddenVM.Value {
		return nil, moRef{}, cloud.Errorf(cloud.Denied, "the disk's holder is a VM that the account cannot see in vCenter %s; give it access to the VM", name)
	}
	return b.vCenters[at], moRef{Type: typeVM, Value: value}, nil
}

// vmError gives NotFound if vCenter says that it has no such VM.
func vmError(ref cloud.VMRef, vm moRef, err error) error {
	if gone, ok := faultOf[*types.ManagedObjectNotFound](err); ok && gone.Obj == vm {
		return cloud.Errorf(cloud.NotFound, "VM %s is gone, or the account can no longer see it; check it in vCenter", ref.ID)
	}
	return fmt.Errorf("cannot read VM %s: %w", ref.ID, err)
}

// readVM reads properties, among them config.uuid. The result's Config is not nil.
func (b *backend) readVM(ctx context.Context, ref cloud.VMRef, paths ...string) (*vCenter, mo.VirtualMachine, error) {
	vc, vm, err := b.parseVMID(ref.ID)
	if err != nil {
		return nil, mo.VirtualMachine{}, err
	}
	read, err := ask(ctx, vc, func(s *session) (mo.VirtualMachine, error) {
		return retrieveOne[mo.VirtualMachine](ctx, s, vm, paths...)
	})
	if err != nil {
		return nil, read, vmError(ref, vm, err)
	}
	if read.Config == nil || read.Config.Uuid == "" {
		return nil, read, cloud.Errorf(cloud.Unavailable, "vCenter cannot read the settings of VM %s (%s); check its host and its datastore", read.Name, ref.ID)
	}
	if actual, _ := parseVMUUID(read.Config.Uuid); ref.UUID != "" && !slices.Contains(spellings(actual), ref.UUID) {
		return nil, read, cloud.Errorf(cloud.NotFound, "VM %s now has BIOS UUID %s, not %s; restart the node plugin there so that it registers again", ref.ID, actual, ref.UUID)
	}
	return vc, read, nil
}

// machine is a full reading of a VM.
type machine struct {
	*backend
	vc      *vCenter
	read    mo.VirtualMachine
	summary cloud.VM
	devices map[cloud.DiskID]diskDevice
}

func (m *machine) VM() cloud.VM { return m.summary }

func (m *machine) String() string { return fmt.Sprintf("VM %s (%s)", m.read.Name, m.summary.Ref.ID) }

func (b *backend) GetVM(ctx context.Context, ref cloud.VMRef) (cloud.VM, error) {
	m, err := b.readMachine(ctx, ref)
	if err != nil {
		return cloud.VM{}, err
	}
	return m.summary, nil
}

func (b *backend) readMachine(ctx context.Context, ref cloud.VMRef) (*machine, error) {
	vc, read, err := b.readVM(ctx, ref, "name", "snapshot",
		"config.uuid", "config.version", "config.changeVersion", "config.changeTrackingEnabled", "config.extraConfig",
		"config.flags.diskUuidEnabled", "config.files.vmPathName", "config.hardware.device",
		"runtime.powerState", "runtime.connectionState", "runtime.host", "guest.hostName", "guest.ipAddress", "guest.net")
	if err != nil {
		return nil, err
	}
	id, _ := parseVMUUID(read.Config.Uuid)
	m := &machine{backend: b, vc: vc, read: read, devices: map[cloud.DiskID]diskDevice{}, summary: cloud.VM{
		Ref:        cloud.VMRef{ID: ref.ID, UUID: id},
		NodeIDs:    convert(spellings(id), func(id cloud.VMUUID) cloud.NodeID { return cloud.NodeID(id) }),
		Name:       read.Name,
		ProviderID: "vsphere://" + string(id),
		Power:      vc.powerOf(ctx, read.Runtime),
		FreeSlots:  len(freeSlots(read.Config.Hardware.Device)),
	}}
	if read.Guest != nil {
		m.summary.HostName, m.summary.Addresses = read.Guest.HostName, addressesOf(read.Guest)
	}
	m.summary.Unfit = m.unfit()
	m.listDisks(ctx)
	return m, nil
}

// listDisks marks as unconfirmed a disk that its guest could not tell from another.
func (m *machine) listDisks(ctx context.Context) {
	all := m.read.Config.Hardware.Device
	sharing := map[string]int{}
	for _, device := range diskDevices(all) {
		sharing[publishContext(device.uuid)[contextDiskUUID]]++
	}
	for _, device := range volumeDevices(m.read.Config) {
		id, published := device.fcd, publishContext(device.uuid)
		if id == "" {
			id = m.deviceID(ctx, device.base)
		}
		m.devices[id] = device
		m.summary.Disks = append(m.summary.Disks, cloud.AttachedDisk{
			Disk: id, Slot: slotName(all, device), Context: published,
			Unconfirmed: published[contextDiskUUID] == "" || sharing[published[contextDiskUUID]] > 1,
		})
	}
}

// powerOf does not trust the last word of a host that vCenter has lost.
func (vc *vCenter) powerOf(ctx context.Context, runtime types.VirtualMachineRuntimeInfo) cloud.PowerState {
	if runtime.ConnectionState != types.VirtualMachineConnectionStateConnected || runtime.Host == nil {
		return cloud.PowerUnknown
	}
	switch runtime.PowerState {
	case types.VirtualMachinePowerStatePoweredOn:
		return cloud.PoweredOn
	case types.VirtualMachinePowerStatePoweredOff:
		read, err := ask(ctx, vc, func(s *session) (mo.HostSystem, error) {
			return retrieveOne[mo.HostSystem](ctx, s, *runtime.Host, "runtime.connectionState")
		})
		if err == nil && read.Runtime.ConnectionState == types.HostSystemConnectionStateConnected {
			return cloud.PoweredOff
		}
	}
	// A suspended VM still has its file systems mounted.
	return cloud.PowerUnknown
}

func addressesOf(guest *types.GuestInfo) []netip.Addr {
	written := []string{guest.IpAddress}
	for _, card := range guest.Net {
		written = append(written, card.IpAddress...)
	}
	var addresses []netip.Addr
	for _, each := range written {
		if address, err := netip.ParseAddr(each); err == nil && !slices.Contains(addresses, address) {
			addresses = append(addresses, address)
		}
	}
	return addresses
}

func (m *machine) unfit() error {
	config := m.read.Config
	if !isTrue(config.Flags.DiskUuidEnabled) && !slices.ContainsFunc(config.ExtraConfig, func(option types.BaseOptionValue) bool {
		value := strings.ToLower(fmt.Sprint(option.GetOptionValue().Value))
		return strings.EqualFold(option.GetOptionValue().Key, enableUUID) && (value == "true" || value == "1" || value == "yes")
	}) {
		return cloud.Errorf(cloud.Precondition, "%s has %s off, so its guest cannot tell one disk from another; power it off, set %[2]s to TRUE, and power it on", m, enableUUID)
	}
	if version, err := strconv.Atoi(strings.TrimPrefix(config.Version, "vmx-")); err == nil && version < oldestHardware {
		return cloud.Errorf(cloud.Precondition, "%s has hardware version %d, and First Class Disks need %d; upgrade the VM's compatibility", m, version, oldestHardware)
	}
	return nil
}
