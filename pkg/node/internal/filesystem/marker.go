package filesystem

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"math/bits"
	"slices"

	"github.com/google/uuid"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/node/internal/device"
)

const markerMagic = "berth-format-v1\n"

// marker is a block that says that Berth has begun a format and not seen it end.
type marker struct {
	offset int64
	volume [sha256.Size]byte
	// fileSystem is the UUID that mkfs is told to use.
	fileSystem uuid.UUID
}

func (m marker) isFor(volume cloud.VolumeID) bool { return m.volume == sha256.Sum256([]byte(volume)) }

// encode includes the offset, so that a copy inside a user's file is no marker.
func (m marker) encode() []byte {
	fields := slices.Concat([]byte(markerMagic), m.volume[:], m.fileSystem[:], binary.BigEndian.AppendUint64(nil, uint64(m.offset)))
	sum := sha256.Sum256(fields)
	block := make([]byte, device.BlockBytes)
	copy(block, append(fields, sum[:]...))
	return block
}

func decodeMarker(block []byte, offset int64) (marker, bool) {
	fields := block[len(markerMagic):]
	found := marker{offset, [sha256.Size]byte(fields), uuid.UUID(fields[sha256.Size:])}
	return found, bytes.Equal(found.encode(), block)
}

// markerPlaces returns where a marker goes on a device of that size, and then where
// it went while the device was up to 16 times smaller.
//
// A place lies 256 KiB below a size of the form {4,5,6,7} x 2^n. The first is thus
// in the last fifth of the device, past the journal and the log and short of the
// end that mkfs wipes.
func markerPlaces(deviceBytes int64) []region {
	const places, below = 17, 256 * kib
	var found []region
	for size := deviceBytes; size >= mib && len(found) < places; size-- {
		shift := bits.Len64(uint64(size)) - 3
		size = size >> shift << shift
		found = append(found, region{size - below, device.BlockBytes})
	}
	return found
}

func findMarkers(disk *device.Handle) ([]marker, error) {
	places := markerPlaces(disk.Bytes)
	blocks, err := readAll(disk, places)
	var found []marker
	for i, block := range blocks {
		if decoded, ok := decodeMarker(block, places[i].offset); ok {
			found = append(found, decoded)
		}
	}
	return found, err
}

func eraseMarkers(disk *device.Handle, markers []marker) error {
	for _, old := range markers {
		if err := disk.Write(old.offset, make([]byte, device.BlockBytes)); err != nil {
			return err
		}
	}
	return nil
}
