// Package sim is what the simulated clouds have in common, so that a test, the
// demo or the benchmark is written once for both. None of it is linked into berth.
package sim

import (
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Options are the settings that both simulators take.
type Options struct {
	// Dir receives the cloud config, the disks' files and the VMs' host roots.
	Dir string
	// VMs is how many VMs there are at the start, named node-1, node-2 and so on.
	VMs int
	// Zones spreads the VMs over that many zones in turn. Zero means no topology.
	Zones int
	// Guests gives each VM a host root. Disks appear in it only when run as root.
	Guests bool
	// OperationTime is how long a change to a VM's disks takes. On vSphere each
	// disk in the change adds a tenth.
	OperationTime time.Duration
	// DiskTime is how long it takes to create, copy, grow or delete a disk.
	DiskTime time.Duration
	// Speedup makes throttle buckets refill, and hints and lags pass, that many
	// times faster than in the real cloud. Zero means 1.
	Speedup float64
	// Seed fixes the UUIDs and every random choice.
	Seed uint64
}

// Cloud is a running simulator. It listens on loopback only.
type Cloud interface {
	// ConfigFile is the path of a cloud config that reaches this simulator.
	ConfigFile() string
	// Credentials are the secrets that the simulator takes or has handed out.
	Credentials() []string
	Calls() *Calls
	Faults() *Faults

	// VMs, Disks and Snapshots are the true state, with no lag.
	VMs() []VM
	Disks() []Disk
	Snapshots() []Snapshot
	// Idle is true if no operation is running.
	Idle() bool

	Meddler

	// Close stops the simulator and frees its loop devices.
	Close() error
}

// Meddler changes the cloud behind Berth's back, as an administrator would.
// Its changes are not counted as calls.
type Meddler interface {
	// CreateDisk makes a disk that has no cluster's tag, in reach of the VM.
	CreateDisk(name string, bytes int64, near cloud.VMID) (Disk, error)
	Attach(disk cloud.DiskID, vm cloud.VMID) error
	Detach(disk cloud.DiskID, vm cloud.VMID) error
	SetPower(vm cloud.VMID, state cloud.PowerState) error
	DeleteVM(vm cloud.VMID) error
	// RebuildVM replaces a VM by one with the same name, a new UUID and no disks.
	RebuildVM(vm cloud.VMID) (VM, error)
	// HideVM takes away, or gives back, the account's right to see a VM.
	HideVM(vm cloud.VMID, hidden bool) error
}

// VM is a simulated virtual machine.
type VM struct {
	ID     cloud.VMID
	UUID   cloud.VMUUID
	Name   string
	NodeID cloud.NodeID
	// Topology is what a node on this VM should report.
	Topology cloud.Topology
	Power    cloud.PowerState
	// FreeSlots is how many more disks the VM can take.
	FreeSlots int
	// HostRoot and MetadataURL are the values for the node plugin's flags. The
	// URL is empty on vSphere.
	HostRoot, MetadataURL string
}

// Disk is a simulated disk.
type Disk struct {
	ID    cloud.DiskID
	Name  string
	Bytes int64
	// File is the sparse file that holds the disk's data.
	File string
	// Holders gives, for each VM that has the disk, the slot it is in.
	Holders map[cloud.VMID]cloud.PublishContext
}

// Snapshot is a simulated snapshot.
type Snapshot struct {
	ID     cloud.SnapshotID
	Name   string
	Source cloud.DiskID
	File   string
}
