package guest_test

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/testenv"
)

// The disk's file is on tmpfs, which like XFS takes a write at any offset.
func TestWritesUnderWayAtAnUnplugStayInsideTheDisk(t *testing.T) {
	const diskBytes = 1 << 20
	g := boot(t, guest.VSphere, 0)
	disk, err := os.CreateTemp("/dev/shm", "disk")
	if err != nil {
		testenv.Lacks(t, "a writable /dev/shm")
	}
	defer os.Remove(disk.Name())
	defer disk.Close()
	must(t, disk.Truncate(diskBytes))
	page, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	must(t, err)

	for range 10 {
		must(t, g.Plug(guest.Disk{File: disk.Name(), Unit: 1}))
		device, err := os.OpenFile(g.DevicePath(disk.Name()), os.O_WRONLY|unix.O_DIRECT, 0)
		must(t, err)
		var writers sync.WaitGroup
		var unplugged atomic.Bool
		for range 4 {
			writers.Go(func() {
				for err := error(nil); err == nil && !unplugged.Load(); {
					_, err = device.WriteAt(page, 0)
				}
			})
		}
		err = g.Unplug(disk.Name())
		unplugged.Store(true)
		writers.Wait()
		must(t, errors.Join(err, device.Close()))
	}
	info, err := disk.Stat()
	if must(t, err); info.Size() != diskBytes {
		t.Errorf("the disk has grown to %d bytes", info.Size())
	}
}
