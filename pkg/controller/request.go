package controller

import (
	"cmp"
	"errors"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/rpcstatus"
)

// maxIDBytes is far above any real name or ID. It keeps messages readable.
const maxIDBytes = 1024

var errUnable = status.Error(codes.Unimplemented, "this cloud does not offer that; see ControllerGetCapabilities")

// check returns the first problem with a request as a gRPC error.
func check(problems ...error) error {
	return rpcstatus.From(cmp.Or(problems...))
}

func required(field, value string) error {
	if value == "" {
		return cloud.Errorf(cloud.Invalid, "%s is required", field)
	}
	return optional(field, value)
}

func optional(field, value string) error {
	if len(value) > maxIDBytes {
		return cloud.Errorf(cloud.Invalid, "%s is longer than %d bytes", field, maxIDBytes)
	}
	return nil
}

func checkSize(size *csi.CapacityRange) error {
	least, most := size.GetRequiredBytes(), size.GetLimitBytes()
	if least < 0 || most < 0 {
		return cloud.Errorf(cloud.Invalid, "capacity_range holds a negative size")
	}
	if most > 0 && least > most {
		return cloud.Errorf(cloud.Invalid, "capacity_range requires %d bytes, which is above its limit of %d", least, most)
	}
	return nil
}

func sizeOf(size *csi.CapacityRange) cloud.SizeRange {
	return cloud.SizeRange{Required: size.GetRequiredBytes(), Limit: size.GetLimitBytes()}
}

// checkComplete refuses capabilities that lack a required field.
func checkComplete(capabilities ...*csi.VolumeCapability) error {
	if len(capabilities) == 0 {
		return cloud.Errorf(cloud.Invalid, "a volume capability is required")
	}
	for _, capability := range capabilities {
		if capability.GetAccessType() == nil || capability.GetAccessMode().GetMode() == csi.VolumeCapability_AccessMode_UNKNOWN {
			return cloud.Errorf(cloud.Invalid, "a volume capability with an access mode and an access type (block or mount) is required")
		}
	}
	return nil
}

// checkServed refuses capabilities that are incomplete or that this cloud cannot serve.
func (s *service) checkServed(capabilities ...*csi.VolumeCapability) error {
	if err := checkComplete(capabilities...); err != nil {
		return err
	}
	for _, capability := range capabilities {
		if err := s.checkMode(capability); err != nil {
			return cloud.Errorf(cloud.Invalid, "access mode %s is not served: %w", capability.GetAccessMode().GetMode(), err)
		}
	}
	return nil
}

func (s *service) checkMode(capability *csi.VolumeCapability) error {
	_, known := csi.VolumeCapability_AccessMode_Mode_name[int32(capability.GetAccessMode().GetMode())]
	switch {
	case !known:
		return errors.New("use ReadWriteOnce or ReadWriteOncePod")
	case !isMultiNode(capability):
		return nil
	case !s.backend.Info().SharedDisks:
		return errors.New("a disk attaches to one node here, and Berth serves no file shares; use ReadWriteOnce or ReadWriteOncePod")
	case capability.GetBlock() == nil:
		return errors.New("a file system cannot be mounted on several nodes; use ReadWriteOnce, or volumeMode Block on a shared disk")
	}
	return nil
}

func isMultiNode(capability *csi.VolumeCapability) bool {
	switch capability.GetAccessMode().GetMode() {
	case csi.VolumeCapability_AccessMode_MULTI_NODE_READER_ONLY,
		csi.VolumeCapability_AccessMode_MULTI_NODE_SINGLE_WRITER,
		csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER:
		return true
	default:
		return false
	}
}
