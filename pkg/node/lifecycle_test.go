package node_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/testenv"
)

func TestDataSurvivesAMoveAndEveryCallCanBeRepeated(t *testing.T) {
	for fsType, kind := range map[string]guest.Kind{"": guest.AzureSCSI, "ext2": guest.VSphere, "ext3": guest.VSphere, "xfs": guest.AzureNVMe, "raw": guest.AzureSCSI} {
		t.Run(fsType, func(t *testing.T) {
			t.Parallel()
			v := newRig(t, kind, 20*time.Millisecond).volume("a", fsType)
			data := v.target("pod")
			if fsType != "raw" {
				data += "/data"
			}
			for slot := range 2 {
				v.attach(slot)
				v.must(errors.Join(v.stage(), v.stage(), v.publish("pod"), v.publish("pod")))
				if slot == 0 {
					v.write(data, "kept")
				}
				v.holds(data, "kept")
				mounts := v.mountsAt(v.target("pod"))
				if want := map[string]string{"": "ext4", "ext2": "ext2", "ext3": "ext3", "xfs": "xfs"}[fsType]; len(mounts) != 1 || want != "" && mounts[0].FSType != want {
					t.Fatalf("mounted as %+v", mounts)
				}
				v.must(errors.Join(v.unpublish("pod"), v.unpublish("pod"), v.unstage(), v.unstage()))
				v.detach()
			}
			records, _ := os.ReadDir(v.path("state"))
			if _, err := os.Lstat(v.target("pod")); err == nil || len(records)+len(v.mountsAt(v.staging)) > 0 {
				t.Errorf("the target, a mount or the records %v are left", records)
			}
		})
	}
}

func TestMountFlagsAndReadOnlyApply(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "ext4").withData().attach(0)
		v.capability.GetMount().MountFlags = []string{"no-such-option"}
		r.refused(v.stage(), codes.FailedPrecondition, "mountOptions")
		v.capability.GetMount().MountFlags = []string{"noatime,nodev", "commit=17", "_netdev"}
		r.must(errors.Join(v.stage(), v.publishAt(v.target("reader"), true), v.publish("writer")))
		if got := r.mountsAt(v.target("reader"))[0]; got.Options != "ro,nodev,noatime" || !strings.Contains(got.VFSOptions, "commit=17") {
			r.Errorf("mounted with %s and %s", got.Options, got.VFSOptions)
		}
		if err := os.WriteFile(v.target("reader")+"/new", nil, 0o600); !errors.Is(err, unix.EROFS) {
			r.Errorf("a write to the read-only mount gave %v", err)
		}
		r.write(v.target("writer")+"/new", "text")
		r.refused(v.publish("reader"), codes.AlreadyExists, "read-only true")
		r.refused(v.publishAt(v.target("writer"), true), codes.AlreadyExists, "read-only false")
		v.attributes = map[string]string{"FSTYPE": "XFS"}
		r.refused(v.stage(), codes.AlreadyExists, "as ext4")
	}, guest.VSphere)
}

func TestOptionsCopiedFromFstabMount(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "ext4").withData().attach(0)
		v.capability.GetMount().MountFlags = []string{"defaults,nofail,comment=cloudconfig,x-systemd.requires=cloud-init.service", "users,exec", "user_xattr", "X-mount.mkdir"}
		r.must(v.stage())
		if got := r.mountsAt(v.staging)[0].Options; got != "rw,nosuid,nodev,relatime" {
			r.Errorf("mounted with %s", got)
		}
	}, guest.VSphere)
}

func TestReadWriteOncePodAdmitsOnePod(t *testing.T) {
	onGuests(t, func(r *rig) {
		for slot, fsType := range []string{"ext4", "raw"} {
			v := r.volume(fsType, fsType).attach(slot)
			v.capability.AccessMode.Mode = csi.VolumeCapability_AccessMode_SINGLE_NODE_SINGLE_WRITER
			r.must(errors.Join(v.stage(), v.publish("first"), v.publish("first")))
			r.restart()
			r.refused(v.publish("second"), codes.FailedPrecondition, v.target("first"))
			r.refused(v.unstage(), codes.FailedPrecondition, v.target("first"))
			r.must(errors.Join(v.unpublish("first"), v.publish("second")))
		}
	}, guest.VSphere)
}

func TestReadOnlyRawVolumeRefusesWrites(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "raw").attach(0)
		v.capability.AccessMode.Mode = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
		r.must(errors.Join(v.stage(), v.publishAt(v.target("reader"), true)))
		if err := r.writeAt(v.target("reader"), 0, []byte("x")); err == nil {
			r.Fatal("the write succeeded")
		}
		r.refused(v.publish("writer"), codes.FailedPrecondition, "all pods on a node or for none")
		r.must(errors.Join(v.unpublish("reader"), v.publish("writer"), r.writeAt(v.target("writer"), 0, []byte("x"))))
		r.refused(v.publishAt(v.target("reader"), true), codes.FailedPrecondition, "all pods on a node or for none")
	}, guest.AzureSCSI)
}

func TestReadOnlyRawVolumeOfAnotherDriverIsProtectedOnceTakenOver(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "raw").attach(0)
		r.write(v.target("pod"), "")
		r.must(errors.Join(unix.Mount(r.vm.DevicePath(v.file), v.target("pod"), "", unix.MS_BIND, ""), v.publishAt(v.target("pod"), true)))
		if err := r.writeAt(v.target("pod"), 0, []byte("x")); err == nil {
			r.Fatal("the write succeeded")
		}
	}, guest.VSphere)
}

func TestRepeatedStageDisturbsNoRawWriter(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "raw").attach(0)
		r.must(errors.Join(v.stage(), v.publish("pod")))
		device, err := os.OpenFile(v.target("pod"), os.O_WRONLY|os.O_SYNC|os.O_EXCL, 0)
		r.must(err)
		defer device.Close()
		r.restart()
		var stages sync.WaitGroup
		staged := make(chan error, 1)
		stages.Go(func() { staged <- errors.Join(v.stage(), v.stage(), v.stage()) })
		defer stages.Wait()
		for count, last := 0, false; !last; count++ {
			last = len(staged) > 0
			_, err := device.WriteAt(fmt.Appendf(nil, "%08d", count), 0)
			r.must(err)
			r.holds(v.file, fmt.Sprintf("%08d", count))
			time.Sleep(time.Millisecond)
		}
		r.must(<-staged)
	})
}

func TestXFSCloneMountsBesideItsSource(t *testing.T) {
	onGuests(t, func(r *rig) {
		source := r.volume("source", "xfs").attach(0)
		r.must(source.stage())
		r.write(source.staging+"/data", "clone")
		r.must(source.unstage())
		clone := r.volume("clone", "xfs").copyOf(source, xfsBytes).attach(1)
		r.must(source.stage())
		clone.stagesOwnData()
	}, guest.VSphere)
}

func (v *volume) totalBytes(path string) int64 {
	v.Helper()
	stats, err := v.client.NodeGetVolumeStats(v.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: v.id, VolumePath: path})
	v.must(err)
	return stats.GetUsage()[0].GetTotal()
}

func TestRestoreIntoALargerDiskGrowsAtStage(t *testing.T) {
	onGuests(t, func(r *rig) {
		ext := r.volume("ext", "ext4").withData()
		r.must(os.Truncate(ext.file, 2*extBytes))
		ext.attach(0).stagesOwnData()

		// An earlier try got as far as the mount.
		xfs := r.volume("xfs", "xfs")
		r.run("mkfs.xfs", "-q", xfs.file)
		r.must(errors.Join(os.Truncate(xfs.file, 2*xfsBytes), os.MkdirAll(xfs.staging, 0o750)))
		r.must(unix.Mount(r.vm.DevicePath(xfs.attach(1).file), xfs.staging, "xfs", 0, ""))
		r.must(xfs.stage())
		if e, x := ext.totalBytes(ext.staging), xfs.totalBytes(xfs.staging); e <= extBytes || x <= xfsBytes {
			r.Errorf("the file systems have %d and %d bytes", e, x)
		}
	}, guest.VSphere)
}

func TestExpandRescansAndGrowsInUse(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.giveUpSoon()
		for slot, fsType := range []string{"xfs", "raw"} {
			v := r.volume(fsType, fsType).attach(slot)
			r.must(errors.Join(v.stage(), v.publishAt(v.target("pod"), true)))
			request := &csi.NodeExpandVolumeRequest{VolumeId: v.id, VolumePath: v.target("pod"), CapacityRange: &csi.CapacityRange{RequiredBytes: 2 * xfsBytes}}
			_, err := r.client.NodeExpandVolume(r.Context(), request)
			r.refused(err, codes.Unavailable, "still has")
			r.must(errors.Join(os.Truncate(v.file, 2*xfsBytes), r.vm.Resize(v.file)))
			grown, err := r.client.NodeExpandVolume(r.Context(), request)
			r.must(err)
			if total := v.totalBytes(v.target("pod")); grown.GetCapacityBytes() != 2*xfsBytes || total <= xfsBytes {
				r.Errorf("%s: reported %d bytes, and has %d", fsType, grown.GetCapacityBytes(), total)
			}
		}
	}, guest.AzureSCSI, guest.AzureNVMe)
}

func (v *volume) healthIs(want string) {
	v.Helper()
	health, err := v.client.NodeGetVolumeHealth(v.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: v.id})
	v.must(err)
	got := ""
	for _, entry := range health.GetVolumeHealth().GetHealthStatuses() {
		got += entry.GetReason()
	}
	if got != want {
		v.Fatalf("health is %q, want %q", got, want)
	}
}

func (v *volume) shutDown() {
	const shutdownIoctl, flushLog = 0x8004587d, 1
	dir, err := os.Open(v.staging)
	v.must(err)
	defer dir.Close()
	v.must(unix.IoctlSetPointerInt(int(dir.Fd()), shutdownIoctl, flushLog))
}

func TestShutDownFileSystemIsReportedUnmountedAndReplaced(t *testing.T) {
	onGuests(t, func(r *rig) {
		for slot, fsType := range []string{"ext4", "xfs"} {
			v := r.volume(fsType, fsType).attach(slot)
			r.must(errors.Join(v.stage(), v.publish("pod")))
			v.healthIs("")
			v.shutDown()
			v.healthIs("FileSystemShutDown")
			r.refused(v.publish("other"), codes.FailedPrecondition, "no working mount")
			r.must(errors.Join(v.unpublish("pod"), v.unstage(), v.stage()))
			v.shutDown()
			r.must(v.stage())
			r.write(v.staging+"/data", "works")
			r.must(unix.Mount("", v.staging, "", unix.MS_REMOUNT|unix.MS_RDONLY, ""))
			r.must(unix.Mount("", v.staging, "", unix.MS_REMOUNT|unix.MS_BIND, ""))
			v.healthIs("FileSystemReadOnly")
		}
	}, guest.VSphere)
}

func TestExtThatStopsWritingAfterAnErrorIsReported(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "ext4").withData()
		r.run("debugfs", "-w", "-R", "set_inode_field data links_count 0", v.file)
		v.attach(0).capability.GetMount().MountFlags = []string{"errors=remount-ro"}
		r.must(v.stage())
		if _, err := os.Stat(v.staging + "/data"); err == nil {
			r.Fatal("the kernel met no error")
		}
		// Kernels differ in which of the two they do.
		health, err := r.client.NodeGetVolumeHealth(r.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: v.id})
		if r.must(err); !strings.Contains(health.String(), "FileSystemReadOnly") && !strings.Contains(health.String(), "FileSystemShutDown") {
			r.Errorf("health is {%v} with %s", health, r.mountsAt(v.staging)[0].VFSOptions)
		}
		r.must(v.unstage())
	}, guest.VSphere)
}

// copyMounts starts a process in a copy of the mount namespace, and returns the way to end it.
func (r *rig) copyMounts(workingDir string) (end func()) {
	holder := exec.Command(testenv.RequireTool(r, "sleep"), "600")
	holder.Dir, holder.SysProcAttr = workingDir, &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	r.must(holder.Start())
	end = sync.OnceFunc(func() { _, _ = holder.Process.Kill(), holder.Wait() })
	r.Cleanup(end)
	return end
}

// It is not parallel, since the copy would hold the mounts of other tests.
func TestUnstageWaitsForOtherMountNamespaces(t *testing.T) {
	v := newRig(t, guest.VSphere, 0).volume("a", "ext4").withData().attach(0)
	claimed := func() bool {
		device, err := os.OpenFile(v.vm.DevicePath(v.file), os.O_RDONLY|os.O_EXCL, 0)
		_ = device.Close()
		return err != nil
	}
	v.must(v.stage())
	end := v.copyMounts(v.staging)
	v.refused(v.unstage(), codes.FailedPrecondition, "still held by")
	v.restart()
	v.refused(v.unstage(), codes.FailedPrecondition, "mount namespace")
	v.stagesOwnData()
	end()
	v.must(v.unstage())

	// A copy that nothing uses is detached.
	v.must(v.stage())
	v.copyMounts("/")
	if v.must(v.unstage()); claimed() {
		t.Error("unstage succeeded while the kernel holds the device")
	}
}

func TestDiskThatMultipathTakesIsLetGoAndThenRefusedByName(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "ext4").withData().attach(0)
		r.must(v.stage())
		// The unstage has got as far as the unmount when the disk is taken.
		testenv.Eventually(r, func() error { return unix.Unmount(v.staging, 0) })
		var claim *os.File
		testenv.Eventually(r, func() (err error) {
			claim, err = os.OpenFile(r.vm.DevicePath(v.file), os.O_RDONLY|os.O_EXCL, 0)
			return err
		})
		defer claim.Close()
		r.write(r.path("host/sys/block", filepath.Base(claim.Name()), "holders/dm-3/dm/name"), "mpatha\n")
		r.must(v.unstage())
		_ = v.refusedUntouched(codes.FailedPrecondition, "part of the device mpatha")
	}, guest.VSphere)
}

func TestMountsOfAnotherDriverAreTakenOverAndCanBeHandedBack(t *testing.T) {
	onGuests(t, func(r *rig) {
		fs, raw := r.volume("fs", "ext4").withData().attach(0), r.volume("raw", "raw").attach(1)
		// Only kubelet's own files say whose the mounts are.
		r.list(0, "")
		r.list(1, "")
		fs.staging = r.path("plugins/kubernetes.io/csi/driver/hash/globalmount")
		fsTarget, rawTarget := r.path("pods/uid/volumes/kubernetes.io~csi/pv/mount"), r.path("plugins/volumeDevices/publish/pv/uid")
		r.write(r.path("plugins/volumeDevices/pv/data/vol_data.json"), fmt.Sprintf(`{"volumeHandle":%q}`, raw.id))
		r.write(rawTarget, "")
		r.must(errors.Join(os.MkdirAll(fs.staging, 0o750), os.MkdirAll(fsTarget, 0o750), os.MkdirAll(raw.staging, 0o750),
			unix.Mount(r.vm.DevicePath(fs.file), fs.staging, "ext4", 0, ""),
			unix.Mount(fs.staging, fsTarget, "", unix.MS_BIND, ""),
			unix.Mount(r.vm.DevicePath(raw.file), rawTarget, "", unix.MS_BIND, "")))
		before := r.mountsAt(fs.staging)[0].ID

		r.must(errors.Join(fs.stage(), fs.publishAt(fsTarget, false), raw.stage(), raw.publishAt(rawTarget, false)))
		if now := r.mountsAt(fs.staging); len(now) != 1 || now[0].ID != before || len(r.mountsAt(fsTarget)) != 1 || len(r.mountsAt(rawTarget)) != 1 {
			r.Fatal("a mount was replaced or doubled")
		}
		r.must(errors.Join(fs.unpublishAt(fsTarget), fs.unstage(), raw.unpublishAt(rawTarget), raw.unstage()))

		// The other driver takes Berth's mounts down by unmounting and removing each path.
		r.must(errors.Join(fs.stage(), fs.publishAt(fsTarget, false), raw.stage(), raw.publishAt(rawTarget, false)))
		for _, path := range []string{fsTarget, rawTarget, fs.staging} {
			testenv.Eventually(r, func() error { return unix.Unmount(path, 0) })
			r.must(os.Remove(path))
		}
		r.must(os.Remove(raw.staging))
	}, guest.AzureSCSI, guest.VSphere)
}

func TestPathsInRequestsRemoveNoUserFile(t *testing.T) {
	onGuests(t, func(r *rig) {
		v, raw := r.volume("a", "ext4").withData().attach(0), r.volume("raw", "raw").attach(1)
		r.must(errors.Join(v.stage(), v.publish("pod"), raw.stage()))
		r.write(r.path("home/file"), "mine")
		r.write(r.path("home/empty"), "")
		r.must(os.Symlink(v.target("pod"), r.path("link")))
		for _, path := range []string{r.path("home"), r.path("home/file"), r.path("home/empty"), v.target("pod") + "/data"} {
			r.must(v.unpublishAt(path))
			_, err := r.client.NodeUnstageVolume(r.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: v.id, StagingTargetPath: path})
			r.must(err)
		}
		for _, path := range []string{"/", "relative", r.path("link"), v.target("pod") + "/../a"} {
			r.refused(v.unpublishAt(path), codes.InvalidArgument, "target_path")
		}
		r.refused(raw.publishAt(r.path("home/file"), false), codes.InvalidArgument, "not an empty file")
		r.refused(raw.publishAt(v.target("pod"), false), codes.AlreadyExists, "other than this volume")
		r.must(errors.Join(raw.unpublishAt(r.path("home/file")), raw.unpublishAt(v.target("pod"))))
		r.must(errors.Join(v.publishAt(r.path("home"), false), v.unpublishAt(r.path("home"))))
		r.holds(r.path("home/file"), "mine")
		r.holds(r.path("home/empty"), "")
		r.holds(v.target("pod")+"/data", "a")
	}, guest.VSphere)
}

func TestBadRequestsAreRefusedBeforeAnyWrite(t *testing.T) {
	onGuests(t, func(r *rig) {
		for slot, c := range []struct {
			spoil func(*volume)
			words string
		}{
			{func(v *volume) { v.attributes = map[string]string{"fstype": "ext5"} }, "did you mean"},
			{func(v *volume) { v.attributes = map[string]string{"fstype": "xfs", "fsType": "ext4"} }, "different values"},
			{func(v *volume) { v.attributes = map[string]string{"partition": "-1"} }, "partition"},
			{func(v *volume) { v.attributes = map[string]string{"mkfsOptions": "-J device=/dev/sda"} }, "mkfsOptions"},
			{func(v *volume) { v.capability.GetMount().MountFlags = []string{"noatime,logdev=/dev/sda"} }, "logdev"},
			{func(v *volume) {
				v.capability.AccessMode.Mode = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
			}, "several nodes"},
			{func(v *volume) { v.capability.AccessMode = nil }, "access mode"},
			{func(v *volume) { v.publishCtx = map[string]string{"LUN": "/dev/sda", "diskUUID": "6000c29"} }, "publish context"},
		} {
			v := r.volume(fmt.Sprint("v", slot), "").attach(slot)
			c.spoil(v)
			_ = v.refusedUntouched(codes.InvalidArgument, c.words)
		}
	}, guest.AzureSCSI, guest.VSphere)
}

// BenchmarkStage times a stage among 64 disks. Reads of instance
// metadata, e2fsck and the mount are included.
func BenchmarkStage(b *testing.B) {
	for kind, name := range kindNames {
		b.Run(name, func(b *testing.B) {
			r := newRig(b, kind, 0)
			var v *volume
			for slot := range 64 {
				v = r.volume(fmt.Sprint("v", slot), "ext4").attach(slot)
				r.must(v.stage())
			}
			for b.Loop() {
				b.StopTimer()
				r.must(v.unstage())
				b.StartTimer()
				r.must(v.stage())
			}
		})
	}
}
