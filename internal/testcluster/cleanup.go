package testcluster

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/sim/guest"
)

// cleanUp removes what outlives the namespaces, and leaves Dir empty.
func cleanUp() error {
	err := errors.Join(freeKubeletLoops(), removeCgroups())
	guest.SweepLoops()
	entries, _ := os.ReadDir(Dir) // The launcher may have removed it.
	for _, entry := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(Dir, entry.Name())))
	}
	return err
}

// freeKubeletLoops detaches the loop devices that kubelet stacks on raw block
// volumes. The simulated disks under them then go by themselves.
func freeKubeletLoops() error {
	bound, err := filepath.Glob("/sys/block/loop*/loop")
	for _, dir := range bound {
		err = errors.Join(err, freeIfOnOurDisk("/dev/"+filepath.Base(filepath.Dir(dir))))
	}
	return err
}

func freeIfOnOurDisk(path string) error {
	device, err := os.Open(path)
	if err != nil {
		return nil // Another program's, and gone since it was listed.
	}
	defer device.Close()
	info, err := unix.IoctlLoopGetStatus64(int(device.Fd()))
	if err != nil {
		return nil // Likewise.
	}
	below := fmt.Sprintf("/sys/dev/block/%d:%d/loop/backing_file", unix.Major(info.Rdevice), unix.Minor(info.Rdevice))
	// Once its mount namespace is gone, a path starts at the root of its file system.
	if file, _ := os.ReadFile(below); !strings.Contains(string(file), "/"+filepath.Base(Dir)+"/") {
		return nil
	}
	if err := unix.IoctlSetInt(int(device.Fd()), unix.LOOP_CLR_FD, 0); err != nil {
		return fmt.Errorf("cannot detach %s: %w", path, err)
	}
	return nil
}
