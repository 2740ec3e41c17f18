// Package filesystem decides what a device holds, and formats, checks and grows
// it. It formats only what it can show to hold no data.
package filesystem

import (
	"errors"
	"log/slog"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/node/internal/device"
)

// ErrUnproven means that the device could be formatted, were it proven to be the volume.
var ErrUnproven = errors.New("the device is not proven to be the volume")

// Request says what a device is wanted for.
type Request struct {
	Volume cloud.VolumeID
	// Type is empty for any that Berth serves, and ext4 on a blank device.
	Type    mkfs.Type
	Options mkfs.Options
	// ReadOnly forbids every write. Direct forbids a format, a check and growth.
	ReadOnly, Direct bool
	// Proven allows a format.
	Proven  bool
	Consent Consent
	Logger  *slog.Logger
}

// Prepare makes a locked, unused device ready to mount, and returns its type. It
// takes no context: a format or a check that has begun is best left to finish.
func Prepare(disk *device.Handle, request Request) (mkfs.Type, error) {
	found, err := inspect(disk)
	if err != nil {
		return "", err
	}
	unfinished, err := found.unfinishedFormat(disk)
	if err != nil {
		return "", err
	}
	if kind, ok := found.mountableAs(request.Type); ok && unfinished == nil {
		return kind, keep(disk, kind, found, request)
	}
	return formatIfAllowed(disk, found, unfinished, request)
}

func keep(disk *device.Handle, kind mkfs.Type, found contents, request Request) error {
	if request.ReadOnly {
		return nil
	}
	// A marker that outlived its format must be gone before there is data to lose.
	if err := eraseMarkers(disk, found.markers); err != nil || request.Direct || kind == mkfs.XFS {
		return err
	}
	if err := check(disk); err != nil {
		return err
	}
	return growUnmounted(disk)
}

// formatIfAllowed is the format guard.
func formatIfAllowed(disk *device.Handle, found contents, unfinished *marker, request Request) (mkfs.Type, error) {
	sampled, err := sample(disk, request.Volume)
	if err != nil {
		return "", err
	}
	doubt := found.describe(request.Type)
	switch {
	case unfinished != nil && unfinished.isFor(request.Volume):
		doubt = ""
	case unfinished != nil:
		doubt = "a format that was begun for another volume and never finished"
	case doubt == "":
		doubt = sampled.describe()
	}
	switch {
	case request.ReadOnly || request.Direct:
		if doubt == "" {
			doubt = "no file system"
		}
		return "", cloud.Errorf(cloud.Precondition, "%s holds %s, and a read-only or directmount stage never formats; mount it once for writing, or check the disk", disk, doubt)
	case doubt != "" && !request.Consent.covers(sampled.fingerprint):
		return "", cloud.Errorf(cloud.Precondition, "%s holds %s. Nothing was written. If that is data, correct the PersistentVolume or repair the disk. To ERASE it, %s",
			disk, doubt, request.Consent.instructions(sampled.fingerprint))
	case !request.Proven:
		return "", ErrUnproven
	case doubt != "":
		request.Logger.Warn("erasing a disk with the operator's consent", "device", disk.Path, "held", doubt)
		if err := wipe(disk); err != nil {
			return "", err
		}
		unfinished = nil
	}
	return format(disk, found.markers, unfinished, request)
}

// mountableAs lets a request for ext4 have an older member of its family, as other drivers do.
func (c contents) mountableAs(asked mkfs.Type) (mkfs.Type, bool) {
	kind, err := mkfs.ParseType(c.signature)
	if err != nil || kind == "" || c.table != "" {
		return "", false
	}
	return kind, Satisfies(string(kind), asked)
}

// Satisfies says whether a file system of one type will do when another is asked for.
func Satisfies(actual string, asked mkfs.Type) bool {
	return asked == "" || actual == string(asked) || asked == mkfs.Ext4 && strings.HasPrefix(actual, "ext")
}
