package filesystem

import (
	"encoding/binary"

	"github.com/google/uuid"

	"github.com/berth-csi/berth/pkg/node/internal/device"
)

// extPrimaryOffset is where the first ext superblock starts. A backup starts its block.
const extPrimaryOffset = 1024

// superblock is the first block of a device.
type superblock []byte

func readSuperblock(disk *device.Handle) (superblock, error) {
	return readOne(disk, region{0, device.BlockBytes})
}

func (s superblock) isXFS() bool { return string(s[:4]) == "XFSB" }

// fileSystemBytes is zero if the block is neither ext nor XFS.
func (s superblock) fileSystemBytes() int64 {
	if s.isXFS() {
		return int64(binary.BigEndian.Uint64(s[8:])) * s.xfsBlockBytes()
	}
	if ext := extSuperblock(s[extPrimaryOffset:]); ext.valid() {
		return ext.bytes()
	}
	return 0
}

func (s superblock) xfsBlockBytes() int64 { return int64(binary.BigEndian.Uint32(s[4:])) }
func (s superblock) xfsUUID() uuid.UUID   { return uuid.UUID(s[32:48]) }

// xfsInProgress is set until mkfs is nearly done. No kernel mounts such a file system.
func (s superblock) xfsInProgress() bool { return s[126] != 0 }

// xfsLogOffset decodes a block number that holds a group and a place within it.
func (s superblock) xfsLogOffset() int64 {
	start, groupBlocks, groupBits := binary.BigEndian.Uint64(s[48:]), uint64(binary.BigEndian.Uint32(s[84:])), s[124]
	return int64(start>>groupBits*groupBlocks+start&(1<<groupBits-1)) * s.xfsBlockBytes()
}

type extSuperblock []byte

func (s extSuperblock) valid() bool     { return binary.LittleEndian.Uint16(s[56:]) == 0xef53 }
func (s extSuperblock) uuid() uuid.UUID { return uuid.UUID(s[104:120]) }

func (s extSuperblock) bytes() int64 {
	const has64BitCounts = 0x80
	blocks := int64(binary.LittleEndian.Uint32(s[4:]))
	if binary.LittleEndian.Uint32(s[96:])&has64BitCounts != 0 {
		blocks |= int64(binary.LittleEndian.Uint32(s[336:])) << 32
	}
	return blocks * 1024 << binary.LittleEndian.Uint32(s[24:])
}
