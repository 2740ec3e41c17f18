package vsphere

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/params"
)

// guestDefaultLimit is four PVSCSI controllers of 15 disks, less the boot disk.
const guestDefaultLimit = 59

// GuestOptions are the settings of the node's side of the back end.
type GuestOptions struct {
	// HostRoot holds sys/. The default is /.
	HostRoot string
}

type guest struct{ dmiDir string }

// NewGuest returns what a node on a vSphere VM can learn without vCenter.
func NewGuest(options GuestOptions) (cloud.Guest, error) {
	return guest{filepath.Join(cmp.Or(options.HostRoot, "/"), "sys/class/dmi/id")}, nil
}

// Identify prefers the serial, whose bytes are never swapped.
func (g guest) Identify(context.Context) (cloud.GuestInfo, error) {
	serial, serialErr := os.ReadFile(filepath.Join(g.dmiDir, "product_serial"))
	id, ok := uuidInSerial(string(serial))
	if !ok {
		product, productErr := os.ReadFile(filepath.Join(g.dmiDir, "product_uuid"))
		if id, ok = parseVMUUID(string(product)); !ok {
			cause := cmp.Or(productErr, serialErr, errors.New("neither product_serial nor product_uuid holds one"))
			return cloud.GuestInfo{}, cloud.Errorf(cloud.Precondition,
				"cannot read the VM's UUID in %s: %w; run the node plugin as root, on a vSphere VM", g.dmiDir, cause)
		}
	}
	return cloud.GuestInfo{NodeID: cloud.NodeID(id), UUID: id, TopologyPrefix: "topology.csi.vmware.com/", Limit: guestDefaultLimit}, nil
}

// uuidInSerial reads "VMware-42 1c 7e 09 5a 33 b1 d4-8e 60 2f 91 c7 0a 44 5b".
func uuidInSerial(serial string) (cloud.VMUUID, bool) {
	digits, ok := strings.CutPrefix(strings.TrimSpace(serial), "VMware-")
	if !ok {
		return "", false
	}
	return parseVMUUID(digits)
}

func (guest) Canonical(volume cloud.VolumeID) cloud.VolumeID {
	parsed, err := parseVolumeID(volume)
	switch {
	case err != nil:
		return volume
	case parsed.isPath():
		return cloud.VolumeID(parsed.path.String())
	default:
		return cloud.VolumeID(parsed.fcd)
	}
}

func (guest) Locate(_ context.Context, volume cloud.VolumeID, publish cloud.PublishContext) (cloud.Slot, error) {
	if _, err := parseVolumeID(volume); err != nil {
		return cloud.Slot{}, err
	}
	text, err := params.Lookup(publish, contextDiskUUID)
	if err != nil {
		return cloud.Slot{}, err
	}
	if text == "" {
		return cloud.Slot{}, cloud.Errorf(cloud.Precondition, "the publish context has no %s; delete the pod so that the volume is attached again", contextDiskUUID)
	}
	naa, ok := hexDigits(text)
	if !ok {
		return cloud.Slot{}, cloud.Errorf(cloud.Invalid, "%s %.64q in the publish context is not 32 hex digits; delete the pod so that the volume is attached again", contextDiskUUID, text)
	}
	return cloud.Slot{Serial: &cloud.SlotSerial{NAA: naa, Vendor: "VMware", HostDrivers: []string{"vmw_pvscsi", "mptspi", "mptsas"}}}, nil
}

// Verify has nothing to add: a device that is found by its serial is the disk.
func (guest) Verify(_ context.Context, _ cloud.VolumeID, slot cloud.Slot) (bool, error) {
	return slot.Serial != nil, nil
}

func (guest) AwaitProof(context.Context, cloud.VolumeID, cloud.Slot) error { return nil }
