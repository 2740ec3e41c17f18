package node_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/testenv"
)

func (v *volume) fill(offset int64, data []byte) { v.must(v.writeAt(v.file, offset, data)) }

func (v *volume) fillWithNoise() {
	noise := make([]byte, extBytes)
	rand.Read(noise)
	v.fill(0, noise)
}

func (v *volume) partition(label string) {
	sfdisk := exec.Command(testenv.RequireTool(v, "sfdisk"), "-q", v.file)
	sfdisk.Stdin = strings.NewReader("label: " + label + "\n2048,2048\n4096,16384\n")
	v.must(sfdisk.Run())
}

func TestDoubtfulDiskIsRefusedAndNotWrittenTo(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fsType  string
		prepare func(*volume)
		words   string
	}{
		"every read fails":   {"", func(v *volume) { v.vm.FailReads(v.file, 0, extBytes) }, "input/output error"},
		"the end is bad":     {"", func(v *volume) { v.vm.FailReads(v.file, extBytes-mib, extBytes-mib+512) }, "input/output error"},
		"superblock zeroed":  {"", func(v *volume) { v.withData().fill(1024, make([]byte, 1024)) }, "damaged file system"},
		"noise":              {"", (*volume).fillWithNoise, "Nothing was written"},
		"a byte at the end":  {"", func(v *volume) { v.fill(extBytes-1, []byte{1}) }, "damaged file system"},
		"MBR":                {"", func(v *volume) { v.partition("dos") }, "dos partition table"},
		"GPT":                {"", func(v *volume) { v.partition("gpt") }, "gpt partition table"},
		"swap":               {"", func(v *volume) { v.run("mkswap", v.file) }, "swap"},
		"ext4 asked for XFS": {"xfs", func(v *volume) { v.withData() }, "type ext4, but fsType is xfs"},
		"only ext backups": {"", func(v *volume) {
			v.withData().fill(0, make([]byte, 4*mib))
			v.fill(extBytes-mib, make([]byte, mib))
		}, "damaged file system"},
		"only XFS backups": {"xfs", func(v *volume) {
			v.run("mkfs.xfs", "-q", v.file)
			v.fill(0, make([]byte, mib))
		}, "damaged file system"},
		"read-only": {"", func(v *volume) {
			v.capability.AccessMode.Mode = csi.VolumeCapability_AccessMode_SINGLE_NODE_READER_ONLY
		}, "never formats"},
		"ro flag":     {"", func(v *volume) { v.capability.GetMount().MountFlags = []string{"ro"} }, "never formats"},
		"directmount": {"", func(v *volume) { v.capability.GetMount().MountFlags = []string{"directmount"} }, "never formats"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			v := newRig(t, guest.VSphere, 0).volume("a", c.fsType)
			c.prepare(v)
			_ = v.attach(0).refusedUntouched(codes.FailedPrecondition, c.words)
		})
	}
}

func TestPartitionAttributeSelectsAPartition(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "")
		v.partition(map[guest.Kind]string{guest.AzureSCSI: "dos", guest.AzureNVMe: "gpt"}[r.kind])
		r.write(r.path("seed/data"), "a")
		r.run("mkfs.ext4", "-q", "-F", "-d", r.path("seed"), "-E", fmt.Sprint("nodiscard,offset=", 2*mib), v.file, "8M")
		v.attach(0).attributes = map[string]string{"Partition": "3"}
		_ = v.refusedUntouched(codes.FailedPrecondition, "no partition 3")
		v.attributes = map[string]string{"Partition": "2"}
		v.stagesOwnData()
		r.must(errors.Join(v.publish("pod"), v.unpublish("pod"), v.unstage()))
	}, guest.AzureSCSI, guest.AzureNVMe)
}

func TestConsentErasesThatContentOnce(t *testing.T) {
	onGuests(t, func(r *rig) {
		instructions := regexp.MustCompile(`create the file (.*) on the node, or set the volume attribute formatConsent=(\w+)`)
		v := r.volume("a", "")
		v.fillWithNoise()
		v.attach(0).attributes = map[string]string{"formatConsent": "true"}
		v.attributes["formatConsent"] = instructions.FindStringSubmatch(v.refusedUntouched(codes.FailedPrecondition, "ERASE").Error())[2]
		r.must(errors.Join(v.stage(), v.unstage()))

		v.fill(1024, make([]byte, 1024))
		r.write(instructions.FindStringSubmatch(v.refusedUntouched(codes.FailedPrecondition, "ERASE").Error())[1], "")
		r.must(v.stage())
	}, guest.VSphere)
}

func TestFileSystemThatNeedsAPersonIsNotForced(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "").withData()
		r.run("debugfs", "-w", "-R", "unlink data", v.file)
		r.run("debugfs", "-w", "-R", "ssv state 2", v.file)
		err := v.attach(0).stage()
		r.refused(err, codes.FailedPrecondition, "UNEXPECTED INCONSISTENCY")
		r.refused(err, codes.FailedPrecondition, "Take a snapshot")
		if orphan := r.run("debugfs", "-R", "cat <12>", v.file); !strings.HasSuffix(orphan, "\na") || len(r.mountsAt(v.staging)) > 0 {
			r.Errorf("it is mounted, or the lost file holds %q", orphan)
		}
		v.capability.GetMount().MountFlags = []string{"directmount"}
		r.must(v.stage())
	}, guest.VSphere)
}

func TestFeaturesArePinnedAndMkfsOptionsApply(t *testing.T) {
	r := newRig(t, guest.VSphere, 0)
	r.write(r.path("mke2fs.conf"), "[defaults]\nbase_features = sparse_super,orphan_file\n[fs_types]\next4 = {\nfeatures = has_journal,extent,fast_commit,metadata_csum_seed\n}\nsmall = {\n}\n")
	t.Setenv("MKE2FS_CONFIG", r.path("mke2fs.conf"))
	ext, xfs := r.volume("ext", "ext4").attach(0), r.volume("xfs", "xfs").attach(1)
	ext.attributes = map[string]string{"mkfsoptions": "-L mine -O large_dir -E stride=4"}
	xfs.attributes = map[string]string{"MKFSOPTIONS": "-m inobtcount=1 -isize=1024"}
	r.must(errors.Join(ext.stage(), xfs.stage()))
	described := r.run("dumpe2fs", "-h", ext.file) + r.run("xfs_growfs", "-n", xfs.staging)
	for word, want := range map[string]bool{
		"orphan_file": false, "fast_commit": false, "metadata_csum_seed": false, "bigtime=1": false,
		"metadata_csum": true, "large_dir": true, "mine": true, "RAID stride": true, "inobtcount=1": true, "isize=1024": true,
	} {
		if strings.Contains(described, word) != want {
			t.Errorf("%q: want %t in\n%s", word, want, described)
		}
	}
}

// replaceProgram puts a script in front of a program, until the returned function is
// called. The script finds the real one in $REAL.
func (r *rig) replaceProgram(name, script string) (restore func()) {
	if !strings.HasPrefix(os.Getenv("PATH"), r.path("bin")) {
		r.Setenv("PATH", r.path("bin")+":"+os.Getenv("PATH"))
	}
	// Without arguments, the program is only being asked for its usage.
	r.write(r.path("bin", name), fmt.Sprintf("#!/bin/sh\nREAL=%q\n[ $# = 0 ] && exec $REAL\n%s\n", testenv.RequireTool(r, name), script))
	return func() { r.must(os.Remove(r.path("bin", name))) }
}

func TestCauseAtTheEndOfALongCheckIsReported(t *testing.T) {
	v := newRig(t, guest.VSphere, 0).volume("a", "").withData().attach(0)
	v.replaceProgram("e2fsck", "seq -f 'Clearing orphaned inode %g' 500; echo RUN fsck MANUALLY; exit 4")
	v.refused(v.stage(), codes.FailedPrecondition, "inode 500 RUN fsck MANUALLY")
}

func TestFailedGrowthIsNotFinalSinceTheMountStays(t *testing.T) {
	v := newRig(t, guest.VSphere, 0).volume("a", "xfs")
	v.run("mkfs.xfs", "-q", v.file)
	v.must(os.Truncate(v.file, 2*xfsBytes))
	restore := v.replaceProgram("xfs_growfs", "exit 1")
	v.refused(v.attach(0).stage(), codes.Unavailable, "has not grown")
	restore()
	if v.must(v.stage()); v.totalBytes(v.staging) <= xfsBytes {
		t.Error("the retry did not grow it")
	}
}

// cutFormat stages with a mkfs that is killed after that many writes. It is true if mkfs ended first.
func (v *volume) cutFormat(writes int) bool {
	v.Helper()
	self, err := os.Executable()
	v.must(err)
	defer v.replaceProgram("mkfs."+v.capability.GetMount().GetFsType(), fmt.Sprintf(`%s=cut exec %q %d $REAL "$@"`, roleVariable, self, writes))()
	err = v.stage()
	if err == nil || !strings.Contains(err.Error(), "cut short") {
		v.refused(err, codes.FailedPrecondition, "ran to the end with code 0")
		return true
	}
	return false
}

const allWrites = 1 << 30

func (v *volume) hasMarker() bool {
	size, err := os.Stat(v.file)
	v.must(err)
	file, err := os.Open(v.file)
	v.must(err)
	defer file.Close()
	block := make([]byte, 16)
	for offset := int64(mib - 256<<10); offset < size.Size(); offset += mib {
		if _, err := file.ReadAt(block, offset); err == nil && bytes.HasPrefix(block, []byte("berth-format")) {
			return true
		}
	}
	return false
}

func TestFormatCutShortAnywhereIsRedone(t *testing.T) {
	r := newRig(t, guest.VSphere, 0)
	for fsType, checker := range map[string]string{"ext4": "e2fsck", "xfs": "xfs_repair"} {
		for writes, ended := 1, false; !ended; writes *= 4 {
			v := r.volume(fmt.Sprint(fsType, writes), fsType).attach(0)
			if ended = v.cutFormat(writes); !v.hasMarker() {
				t.Fatalf("%s has no marker", v.name)
			}
			r.must(errors.Join(v.stage(), v.unstage()))
			v.detach()
			if r.run(checker, "-f", "-n", v.file); v.hasMarker() {
				t.Errorf("the marker of %s outlived the stage", v.name)
			}
		}
	}
}

func TestDiskWithLargeSectorsIsFormattedAndAFormatRedone(t *testing.T) {
	r := newRig(t, guest.AzureSCSI, 0)
	for slot, fsType := range []string{"ext4", "xfs"} {
		v := r.volume(fsType, fsType).attach(slot)
		device, err := os.Open(r.vm.DevicePath(v.file))
		r.must(err)
		r.must(errors.Join(unix.IoctlSetInt(int(device.Fd()), unix.LOOP_SET_BLOCK_SIZE, 4096), device.Close()))
		v.cutFormat([]int{8, allWrites}[slot])
		r.must(v.stage())
		r.write(v.staging+"/data", v.name)
		r.must(v.unstage())
		v.stagesOwnData()
	}
}

func TestUnfinishedFormatIsRedoneAfterGrowthButNotOnAClone(t *testing.T) {
	r := newRig(t, guest.VSphere, 0)
	for slot, fsType := range []string{"ext4", "xfs"} {
		v := r.volume(fsType, fsType).attach(slot)
		v.cutFormat(8)
		clone := r.volume(fsType+"-clone", fsType).copyOf(v, []int64{extBytes, xfsBytes}[slot])
		_ = clone.attach(2+slot).refusedUntouched(codes.FailedPrecondition, "begun for another volume")
	}
	v := r.volume("grown", "ext4").attach(4)
	v.cutFormat(8)
	r.must(errors.Join(os.Truncate(v.file, 5*extBytes), r.vm.Resize(v.file), v.stage()))
	if v.hasMarker() {
		t.Error("the first marker is still there")
	}
}

// useThroughAnotherDriver writes a user's file, and leaves the marker where it is.
func (v *volume) useThroughAnotherDriver() {
	v.Helper()
	v.must(errors.Join(os.MkdirAll(v.staging, 0o750), unix.Mount(v.vm.DevicePath(v.file), v.staging, v.capability.GetMount().GetFsType(), 0, "")))
	v.write(v.staging+"/data", v.name)
	v.must(unix.Unmount(v.staging, 0))
	if !v.hasMarker() {
		v.Fatal("the marker did not outlive the format")
	}
}

func TestMarkerErasesNoUsedFileSystemThatHasLostItsSuperblock(t *testing.T) {
	r := newRig(t, guest.VSphere, 0)
	for slot, c := range []struct {
		fsType, options string
		bytes           int64
	}{
		{"ext4", "", extBytes}, {"ext3", "", extBytes}, {"ext2", "", extBytes}, {"xfs", "", xfsBytes},
		// This journal has more extents than its inode holds.
		{"ext4", "-b 4096 -J size=640 -E lazy_journal_init=1", 2048 * mib},
	} {
		v := r.volume(fmt.Sprint(c.fsType, "-", slot), c.fsType)
		r.must(os.Truncate(v.file, c.bytes))
		v.attach(slot).attributes = map[string]string{"mkfsOptions": c.options}
		v.cutFormat(allWrites)
		if c.fsType == "ext4" || c.fsType == "ext3" {
			// Before any use, this is a format that lacks only its last write, and mkfs runs again.
			v.fill(0, make([]byte, 2048))
			v.cutFormat(allWrites)
		}
		v.useThroughAnotherDriver()
		v.fill(0, make([]byte, mib))
		_ = v.refusedUntouched(codes.FailedPrecondition, "damaged file system")
	}
}

func TestMarkerErasesNoUsedXFSWhoseLogWasZeroed(t *testing.T) {
	v := newRig(t, guest.VSphere, 0).volume("a", "xfs").attach(0)
	v.cutFormat(allWrites)
	v.useThroughAnotherDriver()
	var sector int64
	_, err := fmt.Sscanf(v.run("xfs_db", "-r", "-c", "sb 0", "-c", "addr logstart", "-c", "daddr", v.file), "current daddr is %d", &sector)
	v.must(err)
	v.fill(sector*512, make([]byte, 2*mib))
	// Whether such a file system mounts is up to the kernel.
	if v.stage() == nil {
		v.must(v.unstage())
	}
	if files := v.run("xfs_db", "-r", "-c", "ls /", v.file); !strings.Contains(files, " data") {
		t.Errorf("the file is gone:\n%s", files)
	}
}

func TestMarkerThatOutlivedItsFormatErasesNoData(t *testing.T) {
	r := newRig(t, guest.VSphere, 0)
	for slot, fsType := range []string{"ext4", "xfs"} {
		v := r.volume(fsType, fsType).attach(slot)
		v.cutFormat(allWrites)
		v.useThroughAnotherDriver()
		if v.stagesOwnData(); v.hasMarker() {
			t.Error("the marker is still there")
		}
	}

	// Another driver formats the volume itself, and then the first superblock is lost.
	v := r.volume("other", "ext4").attach(2)
	v.cutFormat(8)
	r.run("mkfs.ext4", "-q", "-F", "-E", "nodiscard", r.vm.DevicePath(v.file))
	if v.fill(0, make([]byte, 4096)); !v.hasMarker() {
		t.Fatal("the marker did not outlive the other format")
	}
	_ = v.refusedUntouched(codes.FailedPrecondition, "damaged file system")
}

// stageUntilKilled stages through a plugin process, which is killed while it runs a
// program. It returns that program's process ID.
func (v *volume) stageUntilKilled(program, before string) (pid int) {
	defer v.replaceProgram(program, fmt.Sprintf("%s\necho $$ > %q\nexec sleep 600", before, v.path("pid")))()
	v.stop()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	plugin := inRole("plugin", v.path("csi.sock"), v.vm.Root(), v.path("state"))
	v.must(plugin.Start())
	testenv.Eventually(v, func() error {
		v.dial()
		_, err := v.client.NodeGetCapabilities(v.Context(), &csi.NodeGetCapabilitiesRequest{})
		return err
	})
	staged := make(chan error, 1)
	go func() { staged <- v.stage() }()
	testenv.Eventually(v, func() error {
		text, _ := os.ReadFile(v.path("pid"))
		_, err := fmt.Sscanf(string(text), "%d\n", &pid)
		return err
	})
	v.must(plugin.Process.Kill())
	if plugin.Wait() == nil || <-staged == nil {
		v.Fatal("the stage ended before the kill")
	}
	v.restart()
	return pid
}

func TestMkfsDiesWithThePlugin(t *testing.T) {
	v := newRig(t, guest.VSphere, 0).volume("a", "xfs").attach(0)
	pid := v.stageUntilKilled("mkfs.xfs", `$REAL "$@"`)
	testenv.Eventually(t, func() error {
		if _, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid)); err == nil {
			return errors.New("mkfs still runs")
		}
		return nil
	})
	v.must(v.stage())
}

func TestCheckThatOutlivesThePluginHoldsUpOnlyItsOwnVolume(t *testing.T) {
	r := newRig(t, guest.VSphere, 0)
	slow, other := r.volume("slow", "").withData().attach(0), r.volume("other", "").withData().attach(1)
	check, err := os.FindProcess(slow.stageUntilKilled("e2fsck", ""))
	r.must(err)
	t.Cleanup(func() { _ = check.Kill() })

	waiting := make(chan error, 1)
	go func() { waiting <- slow.stage() }()
	other.stagesOwnData()
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	if slow.stageWithin(ctx) == nil || len(waiting) > 0 {
		t.Fatal("the stage overtook the check")
	}
	r.must(errors.Join(check.Kill(), <-waiting))
}
