package azure

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/pkg/cloud"
)

// Kind says what a VM belongs to.
type Kind int

// The kinds of VM.
const (
	Standalone Kind = iota
	Uniform
	Flexible
)

// Size is a VM size.
type Size string

// The sizes. Only SizeNVMe has NVMe, and only SizeNoPremium refuses premium disks.
const (
	Size4Slots    Size = "Standard_D2s_v5"
	Size16Slots   Size = "Standard_D8s_v5"
	Size32Slots   Size = "Standard_D16s_v5"
	Size64Slots   Size = "Standard_E64s_v5"
	SizeNVMe      Size = "Standard_D4s_v6"
	SizeNoPremium Size = "Standard_D2_v5"
)

var slotsOf = map[Size]int{Size4Slots: 4, Size16Slots: 16, Size32Slots: 32, Size64Slots: 64, SizeNVMe: 12, SizeNoPremium: 4}

// VMSpec describes a VM. Only the name is required, and not of a uniform instance.
type VMSpec struct {
	// Name is the VM's, or for a uniform instance its computer name. That defaults
	// to what Azure would give it, which the official driver depends on.
	Name string
	// ComputerName defaults to Name.
	ComputerName string
	Kind         Kind
	// ScaleSet defaults to "pool" or "flex".
	ScaleSet string
	// Size defaults to Size16Slots.
	Size Size
	// Zone is "1", "2", "3" or empty.
	Zone string
	// ResourceGroup defaults to the one in the config.
	ResourceGroup string
}

type machine struct {
	VMSpec
	id, uuid, instance string
	serial, etag       int
	state              state
	power              cloud.PowerState
	hidden             bool
	disks              []*attachment
	op                 *operation
	buckets            buckets
	guest              *guest.Guest
	metadata           []metadataView
	// former is the VM as it was before its last change.
	former *machine
}

// attachment is an entry in a VM's list of data disks.
type attachment struct {
	// encryptionSet is the set that the attach named, to which the disk is moved.
	encryptionSet string
	disk          *disk
	lun           int
	caching       string
	accelerated   bool
	// plugged is true while the guest has the disk. An entry that is not plugged is
	// being attached, unless that has failed.
	plugged, detaching, failed bool
}

// AddVM adds a running VM.
func (c *Cloud) AddVM(spec VMSpec) (sim.VM, error) {
	spec.Size, spec.ResourceGroup = cmp.Or(spec.Size, Size16Slots), cmp.Or(spec.ResourceGroup, ResourceGroup)
	c.AddResourceGroup(Subscription, spec.ResourceGroup)
	c.mu.Lock()
	defer c.mu.Unlock()
	vm := &machine{VMSpec: spec, serial: c.nextSerial(), id: computeID(Subscription, spec.ResourceGroup, "virtualMachines/"+spec.Name)}
	switch spec.Kind {
	case Uniform:
		vm.ScaleSet, vm.instance = cmp.Or(spec.ScaleSet, "pool"), strconv.Itoa(vm.serial)
		vm.id = vm.scaleSetID() + "/virtualMachines/" + vm.instance
		vm.Name = cmp.Or(spec.Name, fmt.Sprintf("%s%06s", vm.ScaleSet, strconv.FormatInt(int64(vm.serial), 36)))
	case Flexible:
		vm.ScaleSet = cmp.Or(spec.ScaleSet, "flex")
	}
	vm.ComputerName = cmp.Or(spec.ComputerName, vm.Name)
	if !diskNamePattern.MatchString(vm.Name) || slotsOf[spec.Size] == 0 || c.vms[lower(vm.id)] != nil {
		return sim.VM{}, fmt.Errorf("VM %q needs a valid name that is not in use, and a known size", spec.Name)
	}
	return c.boot(vm)
}

// boot gives a VM a new identity and an empty guest.
func (c *Cloud) boot(vm *machine) (sim.VM, error) {
	vm.uuid, vm.etag, vm.state, vm.buckets = c.newUUID(), 1, succeeded, buckets{}
	vm.power = cloud.PoweredOn
	vm.remember()
	if c.options.Guests {
		options := guest.Options{Root: filepath.Join(c.options.Dir, "vms", vm.directory()), UUID: cloud.VMUUID(vm.uuid), Lag: c.scaled(50 * time.Millisecond)}
		if vm.Size == SizeNVMe {
			options.Kind = guest.AzureNVMe
		}
		var err error
		if vm.guest, err = guest.New(options); err != nil {
			return sim.VM{}, err
		}
	}
	vm.metadata = []metadataView{{disks: []object{}}}
	c.vms[lower(vm.id)] = vm
	return c.describe(vm), nil
}

func (c *Cloud) describe(vm *machine) sim.VM {
	place := vm.Name
	if vm.Kind == Uniform {
		place = vm.ScaleSet + "/" + vm.instance
	}
	described := sim.VM{
		ID: vm.vmID(), UUID: cloud.VMUUID(vm.uuid), Name: vm.Name, Topology: topologyOf(vm.Zone), Power: vm.power,
		NodeID:      cloud.NodeID(lower(vm.uuid + "@" + Subscription + "/" + vm.ResourceGroup + "/" + place)),
		FreeSlots:   slotsOf[vm.Size] - len(vm.disks),
		MetadataURL: c.metadataURL + "/" + vm.directory(),
	}
	if vm.guest != nil {
		described.HostRoot = vm.guest.Root()
	}
	return described
}

// directory names the VM's host root and its metadata's path.
func (vm *machine) directory() string {
	if vm.ResourceGroup == ResourceGroup {
		return vm.armName()
	}
	return vm.ResourceGroup + "." + vm.armName()
}

func (vm *machine) vmID() cloud.VMID { return cloud.VMID(lower(vm.id)) }

func (vm *machine) running() bool { return vm.power != cloud.PoweredOff }

func (vm *machine) armName() string {
	if vm.Kind == Uniform {
		return vm.ScaleSet + "_" + vm.instance
	}
	return vm.Name
}

func (vm *machine) scaleSetID() string {
	return computeID(Subscription, vm.ResourceGroup, "virtualMachineScaleSets/"+vm.ScaleSet)
}

// managerID is the VM as a disk's managedBy spells it.
func (vm *machine) managerID() string { return filepath.Dir(vm.id) + "/" + vm.armName() }

func (vm *machine) quotedETag() string { return strconv.Quote(strconv.Itoa(vm.etag)) }

func (vm *machine) find(d *disk) *attachment {
	if i := slices.IndexFunc(vm.disks, func(a *attachment) bool { return a.disk == d }); i >= 0 {
		return vm.disks[i]
	}
	return nil
}
