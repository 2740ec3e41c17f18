package chaos

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc64"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// stamp is what a pod has written last. It names the writer and the write, so that
// it tells old data from another volume's. The empty stamp is a blank block.
type stamp string

const blockBytes = 4096

// spot is where a stamp is kept: in a device, in a disk's file, or in a file on a volume.
type spot struct {
	path   string
	offset int64
}

func (s spot) write(text stamp) error {
	block := make([]byte, blockBytes)
	copy(block, text)
	return s.writeBytes(block)
}

func (s spot) writeBytes(data []byte) error {
	file, err := os.OpenFile(s.path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.WriteAt(data, s.offset)
	return errors.Join(err, file.Sync(), file.Close())
}

func (s spot) readBytes(count int) ([]byte, error) {
	file, err := os.Open(s.path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data := make([]byte, count)
	_, err = file.ReadAt(data, s.offset)
	return data, err
}

// digest stands for the whole content of a sparse file.
type digest string

var crcTable = crc64.MakeTable(crc64.ISO)

// digestOf leaves out blocks of zeros, which a mere read can make of a hole.
func digestOf(path string) digest {
	file, err := os.Open(path)
	if err != nil {
		return digest(err.Error())
	}
	defer file.Close()
	sum, block, blank := crc64.New(crcTable), make([]byte, blockBytes), make([]byte, blockBytes)
	for offset := int64(0); ; offset += blockBytes {
		if offset, err = file.Seek(offset, unix.SEEK_DATA); errors.Is(err, unix.ENXIO) {
			return digest(fmt.Sprint(sum.Sum64()))
		} else if err != nil {
			return digest(err.Error())
		}
		count, err := file.ReadAt(block, offset)
		if err != nil && !errors.Is(err, io.EOF) {
			return digest(err.Error())
		}
		if !bytes.Equal(block[:count], blank[:count]) {
			_, _ = sum.Write(append(fmt.Append(nil, offset), block[:count]...)) // A hash cannot fail.
		}
	}
}

func (c *checker) holds(name string, at spot, written stamp) {
	block, err := at.readBytes(blockBytes)
	if written == "" && errors.Is(err, fs.ErrNotExist) {
		return
	}
	if found := stamp(bytes.TrimRight(block, "\x00")); err != nil || found != written {
		c.violate(dataLost, name, "%q was written, and %s has %.60q (error: %v)", written, at.path, found, err)
	}
}

// unchanged returns a check that not one byte of a disk's file has changed.
func (c *checker) unchanged(name, file string) (check func()) {
	before := digestOf(file)
	return func() {
		if digestOf(file) != before {
			c.violate(dataLost, name, "the disk held data that was no sound file system, and was written to")
		}
	}
}

// backingFile asks the kernel which file is behind a device, or behind the file
// system that a path is on. It is empty if none is.
func backingFile(path string) string {
	var info unix.Stat_t
	if unix.Stat(path, &info) != nil {
		return ""
	}
	if info.Mode&unix.S_IFMT == unix.S_IFBLK {
		info.Dev = info.Rdev
	}
	file, _ := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/loop/backing_file", unix.Major(info.Dev), unix.Minor(info.Dev)))
	return strings.TrimSpace(string(file))
}

// published checks the file behind a pod's path. After an upset there may be none.
func (c *checker) published(name, behind, file string, upset bool) {
	if behind == "" && !upset {
		c.violate(falseSuccess, name, "published, but no disk is behind the path")
	} else if behind != "" && behind != file {
		c.violate(wrongDevice, name, "its disk is %s, and the path leads to %s", file, behind)
	}
}

// grownOnNode allows a file system a fifth for its own use.
func (c *checker) grownOnNode(name, path string, bytes int64) {
	file, err := os.Open(path)
	if err != nil {
		c.violate(falseSuccess, name, "grown on the node, but: %v", err)
		return
	}
	defer file.Close()
	var info unix.Statfs_t
	size, _ := file.Seek(0, io.SeekEnd) // A failure gives 0, which is too small.
	if stat, err := file.Stat(); err == nil && stat.IsDir() && unix.Statfs(path, &info) == nil {
		size = int64(info.Blocks) * info.Bsize * 5 / 4
	}
	if size < bytes {
		c.violate(falseSuccess, name, "grown to %d bytes on the node, but the pod sees about %d", bytes, size)
	}
}

// unstaged removes the staging directory as kubelet does, which fails if anything is in or on it.
func (c *checker) unstaged(name, stagingPath, targetPath string) {
	if _, err := os.Lstat(targetPath); !errors.Is(err, fs.ErrNotExist) {
		c.violate(leak, name, "unpublished, but %s remains", targetPath)
	}
	if err := os.Remove(stagingPath); err != nil && !errors.Is(err, fs.ErrNotExist) {
		c.violate(leak, name, "unstaged, but: %v", err)
	}
}

func (c *checker) noMountsIn(dir string) {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
	if err != nil {
		c.violate(leak, dir, "cannot read the mounts: %v", err)
	}
	for _, mount := range mounts {
		c.violate(leak, dir, "%s is still mounted", mount.Mountpoint)
	}
}
