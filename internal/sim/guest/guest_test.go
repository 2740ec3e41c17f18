package guest_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/testenv"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func boot(t *testing.T, kind guest.Kind, lag time.Duration) *guest.Guest {
	testenv.RequireRoot(t)
	g, err := guest.New(guest.Options{Root: t.TempDir(), Kind: kind, UUID: "421c7e09-5a33-b1d4-8e60-2f91c70a445b", Lag: lag})
	must(t, err)
	t.Cleanup(func() { must(t, g.Close()) })
	return g
}

func diskWith(t *testing.T, text string) string {
	file := filepath.Join(t.TempDir(), "disk")
	must(t, os.WriteFile(file, []byte(text), 0o600))
	must(t, os.Truncate(file, 1<<20))
	return file
}

func read(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return strings.TrimRight(string(content), "\x00\n")
}

func poke(t *testing.T, g *guest.Guest, pattern string) {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(g.Root(), pattern))
	if len(paths) == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	for _, path := range paths {
		file, err := os.OpenFile(path, os.O_WRONLY, 0)
		must(t, err)
		must(t, file.Close())
	}
}

func TestDiskShowsLateAndUnderANewNameEachTime(t *testing.T) {
	for _, kind := range []guest.Kind{guest.AzureSCSI, guest.AzureNVMe, guest.VSphere} {
		g, file, last := boot(t, kind, time.Millisecond), diskWith(t, "data"), ""
		for range 2 {
			must(t, g.Plug(guest.Disk{File: file, LUN: 1, Unit: 1, UUID: "6000C29b-f1e8-46b0-a92f-708982c59e03"}))
			testenv.Eventually(t, func() error {
				if g.DevicePath(file) == "" {
					return errors.New("no device")
				}
				return nil
			})
			path := g.DevicePath(file)
			if path == last || read(t, path) != "data" {
				t.Errorf("%s follows %s and holds %q", path, last, read(t, path))
			}
			last = path
			must(t, g.Unplug(file))
		}
	}
}

func TestUnpluggedDeviceCannotWriteToItsDisk(t *testing.T) {
	g, file := boot(t, guest.AzureSCSI, 0), diskWith(t, "data")
	must(t, g.Plug(guest.Disk{File: file}))
	device, err := os.OpenFile(g.DevicePath(file), os.O_RDWR|os.O_SYNC, 0)
	must(t, err)
	defer device.Close()
	must(t, g.Unplug(file))
	if _, err := device.WriteString("late"); err == nil || read(t, file) != "data" {
		t.Errorf("the write gave %v, and the disk holds %q", err, read(t, file))
	}
}

func TestSizeChangesOnlyOnRescan(t *testing.T) {
	g, file := boot(t, guest.VSphere, 0), diskWith(t, "")
	must(t, g.Plug(guest.Disk{File: file}))
	must(t, os.Truncate(file, 2<<20))
	must(t, g.Resize(file))
	block := "sys/block/" + filepath.Base(g.DevicePath(file))
	before := read(t, filepath.Join(g.Root(), block, "size"))
	poke(t, g, block+"/device/rescan")
	if after := read(t, filepath.Join(g.Root(), block, "size")); before != "2048" || after != "4096" {
		t.Errorf("size went from %s to %s", before, after)
	}
}

func TestDeadDeviceKeepsItsSlotUntilDeletedAndScanned(t *testing.T) {
	g, old, next := boot(t, guest.AzureSCSI, 0), diskWith(t, "old"), diskWith(t, "next")
	g.SetLinger(guest.LingerDead)
	must(t, errors.Join(g.Plug(guest.Disk{File: old}), g.Unplug(old), g.Plug(guest.Disk{File: next})))
	poke(t, g, "sys/class/scsi_host/*/scan")
	if g.DevicePath(next) != "" {
		t.Fatal("the new disk shows beside the dead one")
	}
	poke(t, g, "sys/block/"+filepath.Base(g.DevicePath(old))+"/device/delete")
	poke(t, g, "sys/class/scsi_host/*/scan")
	if got := read(t, g.DevicePath(next)); got != "next" {
		t.Errorf("the slot holds %q", got)
	}
}
