package node_test

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/testenv"
)

func TestNoErrorIsFinalWhileTheVolumeStaysMounted(t *testing.T) {
	onGuests(t, func(r *rig) {
		v, twin := r.volume("a", "").withData().attach(0), r.volume("twin", "")
		r.must(errors.Join(v.stage(), v.publish("pod")))
		twin.serial = v.serial
		twin.attach(1)
		r.refused(v.stage(), codes.Unavailable, "all claim")
		r.refused(v.publish("pod"), codes.Unavailable, "all claim")
		r.refused(v.publish("other"), codes.FailedPrecondition, "all claim")
		r.must(errors.Join(v.unpublish("pod"), v.unstage()))
		r.refused(v.stage(), codes.FailedPrecondition, "all claim")
	}, guest.VSphere)
}

// rawPaths returns where kubelet has a raw volume published for a pod, and where it binds that again itself.
func (v *volume) rawPaths(pod string) (target, mapped string) {
	v.write(v.path("volumeDevices", v.name, "data/vol_data.json"), fmt.Sprintf(`{"volumeHandle":%q}`, v.id))
	return v.path("volumeDevices/publish", v.name, pod), v.path("volumeDevices", v.name, "dev", pod)
}

func TestRawVolumeGrowsByThePathOfAPodThatHasGone(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "raw").attach(0)
		first, mapped := v.rawPaths("first")
		last, _ := v.rawPaths("last")
		r.write(mapped, "")
		r.must(errors.Join(v.stage(), v.publishAt(first, false), unix.Mount(first, mapped, "", unix.MS_BIND, ""), v.publishAt(last, false), v.unpublishAt(last)))
		r.must(errors.Join(os.Truncate(v.file, 2*extBytes), r.vm.Resize(v.file)))
		request := &csi.NodeExpandVolumeRequest{VolumeId: v.id, VolumePath: last, CapacityRange: &csi.CapacityRange{RequiredBytes: 2 * extBytes}}
		_, err := r.client.NodeExpandVolume(r.Context(), request)
		if r.must(err); v.totalBytes(mapped) != 2*extBytes {
			r.Error("the device has not grown")
		}

		testenv.Eventually(r, func() error { return unix.Unmount(mapped, 0) })
		r.must(v.unpublishAt(first))
		_, err = r.client.NodeExpandVolume(r.Context(), request)
		r.refused(err, codes.NotFound, "not mounted")
	}, guest.VSphere)
}

func TestTargetThatAnotherDriverLeftBeforeARebootIsRemoved(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "raw")
		target, _ := v.rawPaths("pod")
		r.write(target, "")
		r.must(r.volume("other", "raw").unpublishAt(target))
		r.holds(target, "")
		r.must(v.unpublishAt(target))
		if _, err := os.Lstat(target); err == nil {
			r.Error("the target is still there")
		}
	}, guest.VSphere)
}

func TestLinkedKubeletDirectoryAndSubPath(t *testing.T) {
	onGuests(t, func(r *rig) {
		v := r.volume("a", "").withData().attach(0)
		r.must(errors.Join(os.Mkdir(r.path("disk2"), 0o750), os.Symlink("disk2", r.path("kubelet"))))
		v.staging = r.path("kubelet/plugins/hash/globalmount")
		target, subPath := r.path("kubelet/pods/uid/volumes/pv/mount"), r.path("kubelet/pods/uid/volume-subpaths/pv/app/0")
		r.must(errors.Join(v.stage(), v.publishAt(target, false)))
		// In the mount table, this subPath looks like the name of a device.
		r.must(errors.Join(os.Mkdir(target+"/sdk", 0o750), os.MkdirAll(subPath, 0o750)))
		r.must(unix.Mount(target+"/sdk", subPath, "", unix.MS_BIND, ""))
		r.restart()
		r.must(errors.Join(v.stage(), v.publishAt(target, false), v.unpublishAt(target)))
		r.refused(v.unstage(), codes.FailedPrecondition, "volume-subpaths")
		testenv.Eventually(r, func() error { return unix.Unmount(subPath, 0) })
		if r.must(v.unstage()); len(r.mountsAt(r.path("disk2/plugins/hash/globalmount"))) > 0 {
			r.Error("it is still staged")
		}
	}, guest.AzureSCSI)
}
