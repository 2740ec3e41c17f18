package azure

import (
	"cmp"
	"context"
	"log/slog"
	"regexp"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/params"
	"github.com/berth-csi/berth/pkg/internal/poll"
)

const (
	// guestDefaultLimit is the official driver's for a VM size that it does not know.
	guestDefaultLimit = 16
	defaultProofWait  = 30 * time.Second
)

// GuestOptions are the settings of the node's side of the back end.
type GuestOptions struct {
	// MetadataURL is the root of the instance metadata service. The default is Azure's.
	MetadataURL string
	// SkipDiskCheck stops metadata from being asked about disks. It still identifies the VM.
	SkipDiskCheck bool
	// ProofWait is how long a format waits for metadata to name the disk. The default is 30 s.
	ProofWait time.Duration
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

type guest struct {
	options  GuestOptions
	metadata *metadataClient
	// info is kept once it is known, since it cannot change while the VM runs.
	info atomic.Pointer[cloud.GuestInfo]
}

// NewGuest returns what a node on an Azure VM can learn without credentials.
func NewGuest(options GuestOptions) (cloud.Guest, error) {
	options.ProofWait = cmp.Or(options.ProofWait, defaultProofWait)
	options.Logger = cmp.Or(options.Logger, slog.Default())
	metadata, err := newMetadataClient(options.MetadataURL)
	if err != nil {
		return nil, err
	}
	return &guest{options: options, metadata: metadata}, nil
}

func (g *guest) Identify(ctx context.Context) (cloud.GuestInfo, error) {
	if known := g.info.Load(); known != nil {
		return *known, nil
	}
	vm, err := g.metadata.read(ctx, func(instanceMetadata) bool { return true })
	if err != nil {
		return cloud.GuestInfo{}, cloud.Errorf(cloud.Unavailable, "cannot identify this VM: %w; the node plugin needs the host's network, on an Azure VM", err)
	}
	uuid, uuidOK := parseVMUUID(vm.VMID)
	place, placeOK := parseVMPlace(vm.ResourceID)
	if !uuidOK || !placeOK {
		return cloud.GuestInfo{}, cloud.Errorf(cloud.Precondition,
			"instance metadata gives vmId %.64q and resourceId %.300q, which name no VM; check --metadata-url", vm.VMID, vm.ResourceID)
	}
	id, err := formatNodeID(uuid, place)
	if err != nil {
		return cloud.GuestInfo{}, err
	}
	info := cloud.GuestInfo{NodeID: id, UUID: uuid, Topology: nodeTopology(vm.Location, vm.Zone), TopologyPrefix: zoneKey, Limit: guestDefaultLimit}
	g.info.Store(&info)
	return info, nil
}

func (*guest) Canonical(volume cloud.VolumeID) cloud.VolumeID {
	if id, err := parseDiskID(volume); err == nil {
		return cloud.VolumeID(id.canonical())
	}
	return volume
}

func (g *guest) Locate(ctx context.Context, volume cloud.VolumeID, publish cloud.PublishContext) (cloud.Slot, error) {
	disk, err := parseDiskID(volume)
	if err != nil {
		return cloud.Slot{}, err
	}
	bytes, err := publishedBytes(publish)
	if err != nil {
		return cloud.Slot{}, err
	}
	text, err := params.Lookup(publish, lunKey)
	if err != nil {
		return cloud.Slot{}, err
	}
	lun, ok := readLUN(text)
	if text == "" {
		lun, err = g.discoverLUN(ctx, disk.diskID())
	} else if !ok {
		err = cloud.Errorf(cloud.Invalid, "%s %.64q in the publish context is not a number from 0 to %d; delete the pod so that the volume is attached again", lunKey, text, maxLUN)
	}
	if err != nil {
		return cloud.Slot{}, err
	}
	return cloud.Slot{Bytes: bytes, Address: &cloud.SlotAddress{
		LUN: lun,
		// f8b3781a is left out: it holds the OS disk and the temporary disk, at LUNs 0 and 1.
		SCSIControllers: []string{
			"f8b3781b-1e82-4818-a1c3-63d806ec15bb", "f8b3781c-1e82-4818-a1c3-63d806ec15bb", "f8b3781d-1e82-4818-a1c3-63d806ec15bb",
		},
		// Namespace 1 is the OS disk. Local scratch disks have another model.
		NVMeModel: "MSFT NVMe Accelerator v1.0", NVMeNamespace: lun + 2,
	}}, nil
}

// guestLUNPattern also admits the device link that the in-tree plugin recorded in place of the LUN.
var guestLUNPattern = regexp.MustCompile(`^(?:/dev/disk/azure/scsi1/lun)?([0-9]{1,2})$`)

func readLUN(text string) (int, bool) {
	match := guestLUNPattern.FindStringSubmatch(text)
	if match == nil {
		return 0, false
	}
	lun, err := strconv.Atoi(match[1])
	return lun, err == nil && lun <= maxLUN
}

func publishedBytes(publish cloud.PublishContext) (int64, error) {
	text, err := params.Lookup(publish, diskSizeKey)
	if err != nil || text == "" {
		return 0, err
	}
	size, err := params.Int(text, 0, 1<<30)
	if err != nil {
		return 0, cloud.Errorf(cloud.Invalid, "%s in the publish context: %w", diskSizeKey, err)
	}
	return size << 30, nil
}

func (g *guest) discoverLUN(ctx context.Context, disk cloud.DiskID) (int, error) {
	cause := "the metadata check is off"
	if !g.options.SkipDiskCheck {
		// Only a new reading will do, since nothing else vouches for the LUN.
		vm, err := g.metadata.read(ctx, func(instanceMetadata) bool { return false })
		if lun, listed := vm.lunOf(disk); listed {
			return lun, nil
		}
		if cause = "instance metadata does not list the disk yet"; err != nil {
			cause = err.Error()
		}
	}
	return 0, cloud.Errorf(cloud.Precondition, "the publish context has no %s, and %s; if this lasts, delete the pod so that the volume is attached again", lunKey, cause)
}

func (g *guest) Verify(ctx context.Context, volume cloud.VolumeID, slot cloud.Slot) (bool, error) {
	if g.options.SkipDiskCheck || slot.Address == nil {
		return false, nil
	}
	disk, lun := cloud.DiskID(g.Canonical(volume)), slot.Address.LUN
	vm, err := g.metadata.read(ctx, func(recent instanceMetadata) bool { return recent.diskAt(lun) == disk })
	if err != nil {
		if ctx.Err() != nil {
			return false, ctx.Err()
		}
		g.options.Logger.Warn("cannot check the disk against instance metadata", "volume", volume, "error", err)
		return false, nil
	}
	const next = "metadata can lag, so this is retried; if it lasts, compare the VM's disks with the VolumeAttachment"
	there := vm.diskAt(lun)
	if there != "" && there != disk {
		return false, cloud.Errorf(cloud.Unavailable, "instance metadata says that LUN %d holds %s; %s", lun, there, next)
	}
	if elsewhere, listed := vm.lunOf(disk); listed && there == "" {
		return false, cloud.Errorf(cloud.Unavailable, "instance metadata says that the disk is at LUN %d, not %d; %s", elsewhere, lun, next)
	}
	return there == disk, nil
}

func (g *guest) AwaitProof(ctx context.Context, volume cloud.VolumeID, slot cloud.Slot) error {
	if g.options.SkipDiskCheck {
		return nil
	}
	var err error
	if poll.Until(ctx, g.options.ProofWait, func() (proven bool) {
		proven, err = g.Verify(ctx, volume, slot)
		return proven || err != nil
	}) {
		return err
	}
	// A caller that gives up early has not waited the whole time.
	if ctx.Err() == nil {
		g.options.Logger.Warn("instance metadata has not named the disk; going by its LUN", "volume", volume)
	}
	return ctx.Err()
}
