package chaos

import (
	"fmt"
	"strconv"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

// simulator is a simulated cloud, with what the run needs beyond sim.Cloud.
type simulator interface {
	sim.Cloud
	Guest(cloud.VMID) *guest.Guest
	// stir starts work that only this cloud does of its own accord, and says what.
	stir(dice, sim.VM, sim.Disk) string
	// attachInPlace attaches a disk, in the slot that another has left if there is one.
	attachInPlace(disk cloud.DiskID, vm cloud.VMID, left cloud.PublishContext) error
	// showsSwaps is false if a guest cannot tell that a disk was swapped by hand for another.
	showsSwaps() bool
}

// starters draw each of the ways in which the real cloud may behave, and say what they drew.
var starters = map[string]func(sim.Options, dice) (simulator, string, error){
	"azure":   startAzure,
	"vsphere": startVSphere,
}

type azureSimulator struct {
	*azure.Cloud
	metadataLags bool
}

func startAzure(options sim.Options, d dice) (simulator, string, error) {
	template := azure.VMSpec{Kind: pick(d, azure.Standalone, azure.Uniform, azure.Flexible), Size: pick(d, azure.Size16Slots, azure.Size16Slots, azure.SizeNVMe)}
	switches := azure.Switches{
		MetadataLag: time.Nanosecond,
		PageSize:    10, Hints: pick(d, azure.NoHints, azure.ShortHints, azure.LongHint),
		NoAttachDetach: d.chance(0.2), BareReplies: d.chance(0.5), RefuseOverlap: d.chance(0.5), RefuseRepeats: d.chance(0.5),
		DetachesFreeSlots: d.chance(0.5), UndoFailures: d.chance(0.5), NoDiskStatuses: d.chance(0.3),
	}
	lags := options.Seed%4 == 0
	if lags {
		switches.MetadataLag = time.Duration(options.Speedup) * d.between(20*time.Millisecond, 300*time.Millisecond)
	}
	started, err := azure.StartWith(options, template)
	if err != nil {
		return nil, "", err
	}
	started.SetSwitches(switches)
	return azureSimulator{started, lags}, fmt.Sprintf("%+v %+v", template, switches), nil
}

func (a azureSimulator) showsSwaps() bool { return !a.metadataLags }

func (a azureSimulator) attachInPlace(disk cloud.DiskID, vm cloud.VMID, left cloud.PublishContext) error {
	if lun, err := strconv.Atoi(left["LUN"]); err == nil {
		return a.AttachAt(disk, vm, lun)
	}
	return a.Attach(disk, vm)
}

func (a azureSimulator) stir(d dice, vm sim.VM, _ sim.Disk) string {
	return fmt.Sprintf("%s is updated (error: %v)", vm.Name, a.UpdateVM(vm.ID, d.between(20*time.Millisecond, 400*time.Millisecond)))
}

type vsphereSimulator struct{ *vsphere.Cloud }

const secondDatastore = "second"

func startVSphere(options sim.Options, d dice) (simulator, string, error) {
	settings := vsphere.Settings{
		GuestLag:           d.between(time.Millisecond, 30*time.Millisecond),
		CopiesKeepDiskUUID: d.chance(0.5), OmitVDiskID: d.chance(0.5), SnapshotsBlockDelete: d.chance(0.5), StaleVMReads: d.chance(0.5),
	}
	started, err := vsphere.StartWith(options, settings)
	if err != nil {
		return nil, "", err
	}
	_, err = started.AddDatastore(vsphere.DatastoreSpec{Name: secondDatastore})
	return vsphereSimulator{started}, fmt.Sprintf("%+v", settings), err
}

func (vsphereSimulator) showsSwaps() bool { return true }

// attachInPlace takes the first free slot, as Berth does.
func (v vsphereSimulator) attachInPlace(disk cloud.DiskID, vm cloud.VMID, _ cloud.PublishContext) error {
	return v.Attach(disk, vm)
}

func (v vsphereSimulator) stir(d dice, _ sim.VM, disk sim.Disk) string {
	path, err := v.MoveDisk(disk.ID, pick(d, vsphere.SharedDatastore, secondDatastore))
	return fmt.Sprintf("%s is moved to %s (error: %v)", disk.Name, path, err)
}
