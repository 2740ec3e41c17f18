package node_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/testenv"
)

func TestEachVolumeIsStagedFromItsOwnDiskWhateverUdevSays(t *testing.T) {
	onGuests(t, func(r *rig) {
		// LUNs 0 and 1, and namespace 2, also exist on the system and scratch controllers.
		a, b, c := r.volume("a", "").withData().attach(0), r.volume("b", "").withData().attach(1), r.volume("c", "").withData().attach(11)
		r.must(errors.Join(r.vm.Mislink(a.file, b.file), r.vm.Mislink(b.file, a.file)))
		a.stagesOwnData()
		b.stagesOwnData()
		r.must(os.RemoveAll(r.path("host/dev/disk")))
		c.stagesOwnData()
	})
}

func TestSystemAndScratchDisksNeverMatch(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.giveUpSoon()
		v := r.volume("a", "")
		for slot := range 2 {
			r.refused(v.record(slot).stage(), codes.Unavailable, "check that the disk is attached")
		}
	})
}

func TestSerialIsComparedWholeAndReadFromTheVPDPageIfNeedBe(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.giveUpSoon()
		a, twin := r.volume("a", "").withData(), r.volume("twin", "").withData()
		twin.serial = a.serial[:30] + "00"
		twin.attach(0)
		r.refused(a.record(1).stage(), codes.Unavailable, "disk.EnableUUID")
		r.must(os.Remove(r.path("host/sys/block", filepath.Base(r.vm.DevicePath(a.attach(1).file)), "device/wwid")))
		a.stagesOwnData()

		r.must(a.unstage())
		twin.detach()
		twin.serial = a.serial
		twin.attach(2)
		_ = a.refusedUntouched(codes.FailedPrecondition, "all claim")
	}, guest.VSphere)
}

func TestMissingLUNIsNeverTakenForZero(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.volume("zero", "").withData().attach(0)
		v := r.volume("a", "").withData().attach(3)
		r.list(3, "")
		for _, v.publishCtx = range []map[string]string{nil, {"LUN": ""}} {
			_ = v.refusedUntouched(codes.FailedPrecondition, "has no LUN")
		}
		r.list(3, v.id)
		v.stagesOwnData()

		// Once it is staged, the mount is enough.
		r.list(3, "")
		r.restart()
		v.stagesOwnData()
		r.must(v.publish("pod"))
		r.holds(v.target("pod")+"/data", "a")
	}, guest.AzureSCSI)
}

func TestRawVolumeWithoutALUNIsKnownOnlyWhileItsDeviceNodeLasts(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "raw").attach(0)
		r.must(errors.Join(v.stage(), v.publish("first")))
		r.list(0, "")
		v.publishCtx = nil
		r.must(errors.Join(v.stage(), v.publish("second")))

		// This is what a kernel shows once it has given the number to another disk.
		var old unix.Stat_t
		path := r.vm.DevicePath(v.file)
		r.must(errors.Join(unix.Stat(path, &old), os.Remove(path)))
		r.must(unix.Mknod(path, old.Mode, int(old.Rdev)))
		r.refused(v.publish("third"), codes.FailedPrecondition, "has no LUN")
		v.healthIs("DeviceLost")
	}, guest.AzureSCSI)
}

func TestStageFindsTheSameDiskAfterRemountRestartAndReboot(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "").withData().attach(1)
		r.volume("b", "").withData().attach(2)
		if r.kind != guest.VSphere {
			v.publishCtx = map[string]string{"LUN": "/dev/disk/azure/scsi1/lun1"}
		}
		v.stagesOwnData()
		r.must(v.publish("pod"))
		testenv.Eventually(r, func() error { return unix.Unmount(v.staging, 0) })
		v.stagesOwnData()
		r.restart()
		if r.kind != guest.VSphere {
			v.id = strings.ToLower(v.id)
		}
		v.stagesOwnData()
		name := r.vm.DevicePath(v.file)
		r.must(r.vm.Reboot())
		if r.restart(); r.vm.DevicePath(v.file) == name {
			r.Fatal("the reboot renamed nothing")
		}
		v.stagesOwnData()
	})
}

func TestLeftoverDeviceInAReusedSlotIsNeverMounted(t *testing.T) {
	for name, linger := range map[string]guest.Linger{"stale": guest.LingerStale, "dead": guest.LingerDead} {
		t.Run(name, func(t *testing.T) {
			onGuests(t, func(r *rig) {
				r.vm.SetLinger(linger)
				old := r.volume("old", "").withData().attach(0)
				old.detach()
				before := old.digest()
				r.volume("new", "").withData().attach(0).stagesOwnData()
				if r.vm.DevicePath(old.file) != "" || old.digest() != before {
					r.Error("the old device is still there, or was written to")
				}
			})
		})
	}
}

func TestDetachedDiskIsNotStagedFromItsLeftoverDevice(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.giveUpSoon()
		r.vm.SetLinger(guest.LingerStale)
		v := r.volume("a", "").attach(0)
		v.detach()
		_ = v.refusedUntouched(codes.Unavailable, "check that the disk is attached")
	})
}

func TestMissedHotplugIsFoundByAScan(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.vm.MissHotplug(true)
		r.volume("a", "").withData().attach(5).stagesOwnData()
	})
}

func TestDeadDeviceThatAPodUsesIsNotRemoved(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.giveUpSoon()
		r.vm.SetLinger(guest.LingerDead)
		old := r.volume("old", "raw").attach(0)
		r.must(errors.Join(old.stage(), old.publish("pod")))
		old.detach()
		v := r.volume("new", "").withData().attach(0)
		if v.stage() == nil || r.vm.DevicePath(old.file) == "" {
			r.Fatal("the pod's device was removed")
		}
		r.must(old.unpublish("pod"))
		r.deviceWait = 0
		r.restart()
		v.stagesOwnData()
	}, guest.AzureSCSI, guest.VSphere)
}

func TestDeadMountIsReplacedWhenTheDiskComesBack(t *testing.T) {
	onGuests(t, func(r *rig) {
		for slot, linger := range []guest.Linger{guest.LingerNever, guest.LingerDead, guest.LingerStale} {
			r.vm.SetLinger(linger)
			v := r.volume("abc"[slot:slot+1], "").withData().attach(slot)
			v.stagesOwnData()
			if v.detach(); linger == guest.LingerNever {
				v.healthIs("DeviceLost")
			}
			v.attach(slot).stagesOwnData()
			r.must(v.publish("pod"))
			r.write(v.target("pod")+"/new", "works")
			if mounts := r.mountsAt(v.staging); len(mounts) != 1 {
				r.Fatalf("%d mounts are stacked", len(mounts))
			}
		}
	})
}

func TestVolumeIsNotStagedFromADiskThatMetadataCallsAnother(t *testing.T) {
	onGuests(t, func(r *rig) {
		b := r.volume("b", "").withData().attach(0)
		a := r.volume("a", "").record(0)
		r.refused(a.stage(), codes.Unavailable, "LUN 0 holds "+strings.ToLower(b.id))
		raw := r.volume("raw", "raw").record(0)
		r.refused(raw.publish("pod"), codes.Unavailable, "LUN 0 holds")
		r.list(0, "")
		r.list(4, a.id)
		r.restart()
		r.refused(a.stage(), codes.Unavailable, "at LUN 4")
	}, guest.AzureSCSI, guest.AzureNVMe)
}

func TestVolumeIsNotStagedFromADeviceThatAnotherVolumeUses(t *testing.T) {
	onGuests(t, func(r *rig) {
		for slot, fsType := range []string{"ext4", "raw"} {
			b := r.volume("b"+fsType, fsType).attach(slot)
			r.must(errors.Join(b.stage(), b.publish("pod")))
			// Even metadata that lags in A's favour does not help it.
			a := r.volume("a"+fsType, fsType).record(slot)
			r.list(slot, a.id)
			r.restart()
			r.refused(a.stage(), codes.FailedPrecondition, "in use as volume "+strings.ToLower(b.id))
			a.staging = b.staging
			if a.publish("pod") == nil {
				r.Fatal("A was published from B's device")
			}
		}
	}, guest.AzureSCSI)
}

func TestVolumeIsPublishedOnlyFromItsOwnStagingMount(t *testing.T) {
	onGuests(t, func(r *rig) {
		a, b := r.volume("a", "").withData().attach(0), r.volume("b", "").withData().attach(1)
		r.must(os.MkdirAll(a.staging, 0o750))
		r.refused(a.publish("pod"), codes.FailedPrecondition, "no working mount")
		r.must(unix.Mount(r.vm.DevicePath(b.file), a.staging, "ext4", 0, ""))
		r.refused(a.publish("pod"), codes.FailedPrecondition, "which is not")
		r.refused(a.stage(), codes.AlreadyExists, "which is not")
	}, guest.AzureSCSI, guest.VSphere)
}

func TestDeviceSmallerThanTheDiskIsRefused(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.giveUpSoon()
		v := r.volume("a", "").attach(0)
		v.publishCtx["diskSizeGiB"] = "1"
		_ = v.refusedUntouched(codes.Unavailable, "may be another disk")
	}, guest.AzureSCSI)
}

func TestSilentMetadataDelaysAFormatButNoMount(t *testing.T) {
	onGuests(t, func(r *rig) {
		r.azure.ProofWait = time.Hour
		r.restart()
		used, blank := r.volume("used", "").withData().attach(0), r.volume("blank", "").attach(1)
		r.list(0, "")
		r.list(1, "")
		used.stagesOwnData()

		before := blank.digest()
		ctx, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		r.refused(blank.stageWithin(ctx), codes.DeadlineExceeded, "")
		r.azure.ProofWait = time.Millisecond
		if r.restart(); blank.digest() != before {
			r.Fatal("the disk was formatted without the wait")
		}
		r.must(blank.stage())

		r.azure.SkipDiskCheck, r.azure.ProofWait = true, time.Hour
		r.restart()
		unchecked := r.volume("unchecked", "").attach(2)
		r.list(2, used.id)
		r.must(unchecked.stage())
	}, guest.AzureSCSI)
}
