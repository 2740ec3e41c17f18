package main

import (
	"errors"
	"os"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// releaseStartupPages hands the program's own read-only pages back to the kernel.
// Starting has touched most of them, to set up cloud SDKs and API types that a node
// plugin never uses, on every node. Those that it does use are read in again.
func releaseStartupPages() error {
	program, programErr := os.Executable()
	self, selfErr := procfs.Self()
	if err := errors.Join(programErr, selfErr); err != nil {
		return err
	}
	mappings, err := self.ProcMaps()
	for _, mapping := range mappings {
		if mapping.Pathname != program || mapping.Perms.Write {
			continue
		}
		// Unlike MADV_DONTNEED, this can lose nothing. It needs Linux 5.4.
		if _, _, errno := unix.Syscall(unix.SYS_MADVISE, mapping.StartAddr, mapping.EndAddr-mapping.StartAddr, unix.MADV_PAGEOUT); errno != 0 {
			return errno
		}
	}
	return err
}
