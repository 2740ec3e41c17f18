package node

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
	"github.com/berth-csi/berth/pkg/internal/params"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

// place is a volume, in its canonical spelling, at a path as the mount table spells it.
type place struct {
	volume cloud.VolumeID
	path   string
}

func (s *service) parsePlace(volume, field, path string) (place, error) {
	if volume == "" {
		return place{}, missing("volume_id")
	}
	resolved, err := resolvePath(field, path)
	return place{s.guest.Canonical(cloud.VolumeID(volume)), resolved}, err
}

func missing(field string) error {
	return cloud.Errorf(cloud.Invalid, "the request has no %s, which is required", field)
}

// resolvePath follows links in all but the last element: kubelet's directory may
// be a link, but a mount point that is one could lead anywhere.
func resolvePath(field, path string) (string, error) {
	if path == "" {
		return "", missing(field)
	}
	if !filepath.IsAbs(path) || len(path) >= unix.PathMax || strings.ContainsRune(path, 0) ||
		strings.Contains(path+"/", "/../") || filepath.Clean(path) == "/" {
		return "", cloud.Errorf(cloud.Invalid, "%s %.300q is not allowed; give an absolute path below /, without \"..\"", field, path)
	}
	path = filepath.Clean(path)
	if _, err := os.Readlink(path); err == nil {
		return "", cloud.Errorf(cloud.Invalid, "%s %s is a symbolic link; give the path itself", field, path)
	}
	for parent, rest := filepath.Dir(path), filepath.Base(path); ; parent, rest = filepath.Dir(parent), filepath.Join(filepath.Base(parent), rest) {
		resolved, err := filepath.EvalSymlinks(parent)
		if err == nil {
			return filepath.Join(resolved, rest), nil
		} else if !errors.Is(err, os.ErrNotExist) {
			return "", cloud.Errorf(cloud.Invalid, "%s %s cannot be used: %w", field, path, err)
		}
	}
}

// usage is how a stage or a publish wants a volume.
type usage struct {
	place
	publish cloud.PublishContext
	raw     bool
	// onePod is ReadWriteOncePod.
	onePod    bool
	flags     mounts.Flags
	fsType    mkfs.Type
	mkfs      mkfs.Options
	partition int
	consent   string
}

// usageRequest is what stage and publish requests have in common.
type usageRequest interface {
	GetVolumeId() string
	GetVolumeCapability() *csi.VolumeCapability
	GetVolumeContext() map[string]string
	GetPublishContext() map[string]string
}

func (s *service) parseUsage(request usageRequest, field, path string, readOnly bool) (usage, error) {
	at, err := s.parsePlace(request.GetVolumeId(), field, path)
	if err != nil {
		return usage{}, err
	}
	capability := request.GetVolumeCapability()
	if capability.GetBlock() == nil && capability.GetMount() == nil {
		return usage{}, missing("volume_capability with an access type")
	}
	use := usage{place: at, publish: request.GetPublishContext(), raw: capability.GetBlock() != nil}
	switch mode := capability.GetAccessMode().GetMode(); mode {
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER, csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER:
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER:
		use.onePod = true
	case csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY:
		readOnly = true
	case csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY, csi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER,
		csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:
		if !use.raw {
			return usage{}, cloud.Errorf(cloud.Invalid, "access mode %s would let several nodes mount one file system; use volumeMode Block, or ReadWriteOnce", mode)
		}
		readOnly = readOnly || mode == csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY
	default:
		return usage{}, missing("volume_capability with a known access mode")
	}
	if use.flags, err = mounts.ParseFlags(capability.GetMount().GetMountFlags(), readOnly); err != nil || use.raw {
		return use, err
	}
	err = use.readContext(request.GetVolumeContext(), capability.GetMount().GetFsType())
	return use, err
}

// readContext lets the context's fsType override the capability's, as the official Azure driver does.
func (u *usage) readContext(volumeContext map[string]string, capabilityType string) (err error) {
	var fsType, mkfsOptions, partition string
	for key, into := range map[string]*string{"fsType": &fsType, "mkfsOptions": &mkfsOptions, "partition": &partition, "formatConsent": &u.consent} {
		if *into, err = params.Lookup(volumeContext, key); err != nil {
			return err
		}
	}
	index, err := params.Int(cmp.Or(partition, "0"), 0, 255)
	if err != nil {
		return cloud.Errorf(cloud.Invalid, "volume attribute partition: %w", err)
	}
	u.partition = int(index)
	if u.fsType, err = mkfs.ParseType(cmp.Or(fsType, capabilityType)); err != nil {
		return err
	}
	u.mkfs, err = mkfs.ParseOptions(u.fsType, mkfsOptions)
	return err
}
