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

func (s superblock) xfsInodesInUse() uint64 {
	return binary.BigEndian.Uint64(s[128:]) - binary.BigEndian.Uint64(s[136:])
}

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
	return blocks * s.blockBytes()
}

func (s extSuperblock) blockBytes() int64 { return kib << binary.LittleEndian.Uint32(s[24:]) }
func (s extSuperblock) hasJournal() bool  { return binary.LittleEndian.Uint32(s[92:])&0x4 != 0 }

// journalMap is a copy of the block map in the journal's inode.
func (s extSuperblock) journalMap() []byte { return s[268:328] }

// extMaxDepth is that of the deepest extent tree.
const extMaxDepth = 5

// extFirstBlock follows the first entry of a block map. It is true if that leads to a further map.
func extFirstBlock(blockMap []byte) (number int64, more bool) {
	const extentMagic = 0xf30a
	short := func(at int) int64 { return int64(binary.LittleEndian.Uint16(blockMap[at:])) }
	long := func(at int) int64 { return int64(binary.LittleEndian.Uint32(blockMap[at:])) }
	switch depth := short(6); {
	case short(0) != extentMagic:
		return long(0), false
	case depth == 0:
		return short(18)<<32 | long(20), false
	default:
		return short(20)<<32 | long(16), true
	}
}
