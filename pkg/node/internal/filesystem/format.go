package filesystem

import (
	"cmp"
	"crypto/sha256"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"

	"github.com/google/uuid"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/node/internal/device"
)

// format brackets mkfs with a marker. It reuses the UUID of an unfinished format,
// so that what is left of that one is still known as Berth's if this one is cut short too.
func format(disk *device.Handle, old []marker, unfinished *marker, request Request) (mkfs.Type, error) {
	places := markerPlaces(disk.Bytes)
	if len(places) == 0 {
		return "", cloud.Errorf(cloud.OutOfRange, "%s has only %d bytes; use a volume of at least 1 MiB", disk, disk.Bytes)
	}
	begun := marker{places[0].offset, sha256.Sum256([]byte(request.Volume)), uuid.New()}
	if unfinished != nil {
		begun.fileSystem = unfinished.fileSystem
	}
	if err := disk.Write(begun.offset, begun.encode()); err != nil {
		return "", err
	}
	if err := eraseMarkers(disk, slices.DeleteFunc(old, func(m marker) bool { return m.offset == begun.offset })); err != nil {
		return "", err
	}

	kind := cmp.Or(request.Type, mkfs.Ext4)
	request.Logger.Info("formatting", "device", disk.Path, "type", kind, "redo", unfinished != nil)
	var args []string
	if kind == mkfs.XFS {
		args = xfsArgs(xfsUsage(), begun.fileSystem, request.Options)
	} else {
		args = extArgs(kind, begun.fileSystem, request.Options)
	}
	if result := run(disk, killWithPlugin, "mkfs."+string(kind), append(args, devicePath)...); result.code != 0 {
		return "", result.failure("check mkfsOptions and the volume's size (XFS needs 300 MiB)")
	}
	if err := disk.Sync(); err != nil {
		return "", cloud.Errorf(cloud.Unavailable, "cannot flush %s after mkfs: %w; check the kernel log", disk, err)
	}
	// With unusual options, mkfs may have put a block of its own in the marker's place.
	left, err := findMarkers(disk)
	if err != nil {
		return "", err
	}
	return kind, eraseMarkers(disk, left)
}

// extFeatures replace the image's defaults with what Linux 4.18 mounts.
var extFeatures = map[mkfs.Type]string{
	mkfs.Ext2: "",
	mkfs.Ext3: "has_journal",
	mkfs.Ext4: "has_journal extent huge_file flex_bg metadata_csum 64bit dir_nlink extra_isize",
}

func extArgs(kind mkfs.Type, id uuid.UUID, user mkfs.Options) []string {
	options := mkfs.Options{"-m": {"0"}, "-U": {id.String()}}
	maps.Copy(options, user)
	pinned := strings.Fields("none sparse_super large_file filetype resize_inode dir_index ext_attr " + extFeatures[kind])
	options["-O"] = slices.Concat(pinned, user["-O"])
	options["-E"] = slices.Concat(user["-E"], []string{"nodiscard"})
	return append([]string{"-q", "-F"}, options.Args()...)
}

// xfsNewFeatures are those that Linux 4.18 refuses, or calls experimental.
var xfsNewFeatures = mkfs.Options{
	"-m": {"bigtime", "inobtcount", "rmapbt", "metadir"},
	"-i": {"nrext64", "exchange"},
	"-n": {"parent"},
}

// xfsUsage tells which features this mkfs.xfs knows. It refuses the names of others.
var xfsUsage = sync.OnceValue(func() string {
	usage, _ := exec.Command(program("mkfs.xfs")).CombinedOutput() // It always fails without a device.
	return string(usage)
})

func xfsArgs(usage string, id uuid.UUID, user mkfs.Options) []string {
	options := mkfs.Options{}
	for flag, items := range user {
		options[flag] = slices.Clone(items)
	}
	options["-m"] = append(options["-m"], "uuid="+id.String())
	for flag, features := range xfsNewFeatures {
		for _, feature := range features {
			if strings.Contains(usage, feature+"=") && !user.Has(flag, feature) {
				options[flag] = append(options[flag], feature+"=0")
			}
		}
	}
	return append([]string{"-q", "-f", "-K"}, options.Args()...)
}
