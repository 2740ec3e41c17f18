// Package vsphere is the vSphere back end. Volumes are First Class Disks (FCDs),
// and a VM is known by its BIOS UUID.
//
// The identifiers are those of the official driver:
//
//	DiskID      the FCD's UUID; for an in-tree disk that is not yet an FCD, "[datastore] dir/name.vmdk"
//	SnapshotID  <FCD UUID>+<snapshot UUID>
//	NodeID      the BIOS UUID
//	VMID        <vCenter host>/<managed object ID>
package vsphere

import (
	"encoding/hex"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/berth-csi/berth/pkg/cloud"
)

// The keys and values of the publish context and the volume context.
const (
	contextDiskUUID    = "diskUUID"
	contextType        = "type"
	contextInitialPath = "initialvolumefilepath"
	contextMkfsOptions = "mkfsOptions"

	blockVolumeType = "vSphere CNS Block Volume"
)

// maxPathBytes is far above what any datastore takes.
const maxPathBytes = 1024

// hexDigits returns the 32 lower-case digits of a UUID, however vSphere or a
// guest spells it: with dashes, with spaces or with neither.
func hexDigits(text string) (string, bool) {
	digits := strings.NewReplacer("-", "", " ", "").Replace(strings.TrimSpace(text))
	raw, err := hex.DecodeString(digits)
	if err != nil || len(raw) != len(uuid.UUID{}) {
		return "", false
	}
	return hex.EncodeToString(raw), true
}

// normalUUID returns a UUID in lower-case 8-4-4-4-12 form.
func normalUUID(text string) (string, bool) {
	digits, ok := hexDigits(text)
	if !ok {
		return "", false
	}
	return uuid.MustParse(digits).String(), true
}

// parseVMUUID refuses the two values that firmware reports for "not set".
func parseVMUUID(text string) (cloud.VMUUID, bool) {
	id, ok := normalUUID(text)
	if !ok || id == uuid.Nil.String() || id == uuid.Max.String() {
		return "", false
	}
	return cloud.VMUUID(id), true
}

// swapUUID reverses the bytes of the first three groups, as some SMBIOS versions
// do. It is its own inverse, and leaves alone what is not a UUID.
func swapUUID(id cloud.VMUUID) cloud.VMUUID {
	raw, err := uuid.Parse(string(id))
	if err != nil {
		return id
	}
	slices.Reverse(raw[0:4])
	slices.Reverse(raw[4:6])
	slices.Reverse(raw[6:8])
	return cloud.VMUUID(raw.String())
}

// spellings returns the forms in which a guest may read a BIOS UUID.
func spellings(id cloud.VMUUID) []cloud.VMUUID {
	return slices.Compact([]cloud.VMUUID{id, swapUUID(id)})
}

// publishContext tells a node which disk to look for.
func publishContext(backingUUID string) cloud.PublishContext {
	digits, _ := hexDigits(backingUUID)
	return cloud.PublishContext{contextType: blockVolumeType, contextDiskUUID: digits}
}

// vmdkPath is the place of a disk's descriptor file.
type vmdkPath struct {
	datastore, file string
}

func (p vmdkPath) String() string { return "[" + p.datastore + "] " + p.file }

// parsePath reads "[datastore] dir/name.vmdk". The in-tree plugin also allows a
// folder or datastore cluster before the datastore's name, which vSphere does not.
func parsePath(text string) (vmdkPath, bool) {
	rest, opened := strings.CutPrefix(strings.TrimSpace(text), "[")
	datastore, file, closed := strings.Cut(rest, "]")
	datastore = strings.TrimSpace(datastore[strings.LastIndex(datastore, "/")+1:])
	escapes := slices.Contains(strings.Split(strings.TrimSpace(file), "/"), "..")
	file = strings.TrimLeft(path.Clean(strings.TrimSpace(file)), "/")
	if !opened || !closed || datastore == "" || !strings.HasSuffix(file, ".vmdk") || file != strings.TrimSpace(file) ||
		len(datastore)+len(file) > maxPathBytes || !utf8.ValidString(text) || strings.ContainsFunc(rest, unicode.IsControl) ||
		escapes {
		return vmdkPath{}, false
	}
	return vmdkPath{datastore, file}, true
}

// handle is a parsed VolumeID. Exactly one of its fields is set.
type handle struct {
	fcd  cloud.DiskID
	path vmdkPath
}

func (h handle) isPath() bool { return h.fcd == "" }

// parseVolumeID gives Invalid for a file share, which exists but is not served,
// and NotFound for what can name nothing.
func parseVolumeID(id cloud.VolumeID) (handle, error) {
	text := strings.TrimSpace(string(id))
	if fcd, ok := parseFCD(text); ok {
		return handle{fcd: fcd}, nil
	}
	if file, ok := parsePath(text); ok {
		return handle{path: file}, nil
	}
	if strings.HasPrefix(strings.ToLower(text), "file:") {
		return handle{}, cloud.Errorf(cloud.Invalid,
			"volume %.80q is a vSAN file share, and Berth serves block volumes only; mount the share as an NFS volume", id)
	}
	return handle{}, cloud.Errorf(cloud.NotFound,
		"volume ID %.200q is neither a First Class Disk's UUID nor a path such as \"[datastore] kubevols/name.vmdk\"; check the PersistentVolume", id)
}

func parseFCD(text string) (cloud.DiskID, bool) {
	id, ok := normalUUID(text)
	return cloud.DiskID(id), ok
}

// snapshotHandle is a parsed SnapshotID.
type snapshotHandle struct {
	disk     cloud.DiskID
	snapshot string
}

func (h snapshotHandle) id() cloud.SnapshotID {
	return cloud.SnapshotID(string(h.disk) + "+" + h.snapshot)
}

func parseSnapshotID(id cloud.SnapshotID) (snapshotHandle, error) {
	left, right, _ := strings.Cut(string(id), "+")
	disk, diskOK := parseFCD(left)
	snapshot, snapshotOK := normalUUID(right)
	if !diskOK || !snapshotOK {
		return snapshotHandle{}, cloud.Errorf(cloud.NotFound,
			"snapshot ID %.200q is not of the form <disk UUID>+<snapshot UUID>; check the VolumeSnapshotContent", id)
	}
	return snapshotHandle{disk, snapshot}, nil
}
