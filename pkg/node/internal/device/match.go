package device

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
)

// linked returns the directories that the links in one directory point at.
func (h *Host) linked(dir string) []string {
	entries, _ := os.ReadDir(h.path(dir)) // A kernel without the driver lacks the directory.
	var targets []string
	for _, entry := range entries {
		if target, ok := follow(h.path(dir, entry.Name())); ok {
			targets = append(targets, target)
		}
	}
	return targets
}

// disks returns the whole disks whose sysfs directory passes a test.
func (h *Host) disks(wanted func(dir string) bool) []Device {
	var found []Device
	for _, dir := range h.linked("sys/block") {
		if !wanted(dir) {
			continue
		}
		if disk, ok := h.at(dir); ok {
			found = append(found, disk)
		}
	}
	return found
}

// Matching returns the disks that claim to be in a slot, dead ones included.
func (h *Host) Matching(slot cloud.Slot) []Device {
	return h.disks(func(dir string) bool {
		switch {
		case slot.Serial != nil:
			return isSCSI(dir) && hasSerial(dir, slot.Serial.NAA)
		case slot.Address == nil:
			return false
		case isSCSI(dir):
			// The directory is .../H:C:T:L/block/sdX.
			address := filepath.Base(filepath.Dir(filepath.Dir(dir)))
			return strings.HasSuffix(address, fmt.Sprintf(":%d", slot.Address.LUN)) && h.onDataController(dir, slot.Address)
		default:
			return attribute(dir, "nsid") == strconv.Itoa(slot.Address.NVMeNamespace) && attribute(dir, "device/model") == slot.Address.NVMeModel
		}
	})
}

func isSCSI(dir string) bool { return strings.HasPrefix(filepath.Base(dir), "sd") }

// onDataController looks at the nearest ancestor that has a VMBus ID.
func (h *Host) onDataController(dir string, address *cloud.SlotAddress) bool {
	for top := h.path("sys/devices"); len(dir) > len(top); dir = filepath.Dir(dir) {
		if id := attribute(dir, "device_id"); id != "" {
			return slices.Contains(address.SCSIControllers, strings.ToLower(strings.Trim(id, "{}")))
		}
	}
	return false
}

func hasSerial(dir, naa string) bool {
	if own, ok := strings.CutPrefix(attribute(dir, "device/wwid"), "naa."); ok {
		return strings.EqualFold(own, naa)
	}
	page, _ := os.ReadFile(filepath.Join(dir, "device/vpd_pg83")) // A disk without the page has no serial.
	return slices.Contains(unitNAAs(page), naa)
}

// unitNAAs returns, in hex, the NAA identifiers that a Device Identification VPD
// page gives for the logical unit. Those of its port and target are shared with other disks.
func unitNAAs(page []byte) []string {
	const headerBytes, pageCode, binaryCodeSet, unitNAA = 4, 0x83, 1, 3
	if len(page) < headerBytes || page[1] != pageCode {
		return nil
	}
	rest := page[headerBytes:min(len(page), headerBytes+int(binary.BigEndian.Uint16(page[2:])))]
	var found []string
	for len(rest) >= headerBytes && len(rest) >= headerBytes+int(rest[3]) {
		end := headerBytes + int(rest[3])
		if rest[0]&0x0f == binaryCodeSet && rest[1]&0x3f == unitNAA && end > headerBytes {
			found = append(found, hex.EncodeToString(rest[headerBytes:end]))
		}
		rest = rest[end:]
	}
	return found
}
