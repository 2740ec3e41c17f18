package node_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/server"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
	"github.com/berth-csi/berth/pkg/node"
)

const (
	mib      = 1 << 20
	extBytes = 16 * mib
	xfsBytes = 320 * mib
	vmUUID   = "421c7e09-5a33-b1d4-8e60-2f91c70a445b"
)

var quiet = slog.New(slog.DiscardHandler)

var kindNames = map[guest.Kind]string{guest.AzureSCSI: "AzureSCSI", guest.AzureNVMe: "AzureNVMe", guest.VSphere: "VSphere"}

// rig is a VM with a node plugin on it.
type rig struct {
	testing.TB
	kind   guest.Kind
	dir    string
	vm     *guest.Guest
	client csi.NodeClient
	// These take effect at the next restart.
	deviceWait time.Duration
	azure      azure.GuestOptions
	stop       func()

	mu sync.Mutex
	// listed is what instance metadata says is at each LUN.
	listed map[int]string
}

func onGuests(t *testing.T, test func(*rig), kinds ...guest.Kind) {
	if len(kinds) == 0 {
		kinds = []guest.Kind{guest.AzureSCSI, guest.AzureNVMe, guest.VSphere}
	}
	t.Parallel()
	for _, kind := range kinds {
		t.Run(kindNames[kind], func(t *testing.T) {
			t.Parallel()
			test(newRig(t, kind, 0))
		})
	}
}

func newRig(tb testing.TB, kind guest.Kind, lag time.Duration) *rig {
	testenv.RequireRoot(tb)
	// A socket's path must be short. The space shows that paths survive the mount table's escapes.
	dir, err := os.MkdirTemp("", "berth node")
	r := &rig{TB: tb, kind: kind, dir: dir, listed: map[int]string{}, stop: func() {}}
	r.must(err)
	r.vm, err = guest.New(guest.Options{Root: r.path("host"), Kind: kind, UUID: vmUUID, Lag: lag})
	r.must(err)
	metadata := httptest.NewServer(http.HandlerFunc(r.serveMetadata))
	r.azure = azure.GuestOptions{MetadataURL: metadata.URL, Logger: quiet}
	tb.Cleanup(func() {
		r.stop()
		metadata.Close()
		left, err := mountinfo.GetMounts(mountinfo.PrefixFilter(dir))
		r.must(err)
		for _, mount := range slices.Backward(left) {
			r.must(unix.Unmount(mount.Mountpoint, unix.MNT_DETACH))
		}
		r.must(r.vm.Close())
		r.must(os.RemoveAll(dir))
	})
	r.restart()
	return r
}

func (r *rig) path(parts ...string) string { return filepath.Join(r.dir, filepath.Join(parts...)) }

func (r *rig) serveMetadata(w http.ResponseWriter, _ *http.Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	var disks []any
	for lun, id := range r.listed {
		disks = append(disks, map[string]any{"lun": strconv.Itoa(lun), "managedDisk": map[string]string{"id": strings.ToUpper(id)}})
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"storageProfile": map[string]any{"dataDisks": disks}})
}

// list changes instance metadata. An empty ID leaves the LUN out.
func (r *rig) list(lun int, id string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listed[lun] = id; id == "" {
		delete(r.listed, lun)
	}
}

// restart replaces the plugin by one that has only the state directory to go by.
func (r *rig) restart() {
	r.stop()
	var cloudGuest cloud.Guest
	var err error
	if r.kind == guest.VSphere {
		cloudGuest, err = vsphere.NewGuest(vsphere.GuestOptions{HostRoot: r.vm.Root()})
	} else {
		cloudGuest, err = azure.NewGuest(r.azure)
	}
	r.must(err)
	service, err := node.New(node.Options{Guest: cloudGuest, HostRoot: r.vm.Root(), StateDir: r.path("state"), DeviceWait: r.deviceWait, Logger: quiet})
	r.must(err)
	listener, err := server.Listen("unix://" + r.path("csi.sock"))
	r.must(err)
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error, 1)
	go func() { ended <- server.CSI{Node: service, Logger: quiet}.Serve(ctx, listener) }()
	r.stop = sync.OnceFunc(func() { cancel(); r.must(<-ended) })
	r.dial()
}

func (r *rig) dial() {
	connection, err := grpc.NewClient("unix://"+r.path("csi.sock"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	r.must(err)
	r.Cleanup(func() { _ = connection.Close() })
	r.client = csi.NewNodeClient(connection)
}

// giveUpSoon is for tests in which the device never comes.
func (r *rig) giveUpSoon() {
	r.deviceWait = 10 * time.Millisecond
	r.restart()
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) refused(err error, code codes.Code, words string) {
	r.Helper()
	if status.Code(err) != code || !strings.Contains(err.Error(), words) {
		r.Fatalf("got %v, want %s with %q", err, code, words)
	}
}

func (r *rig) run(program string, args ...string) string {
	r.Helper()
	output, err := exec.Command(testenv.RequireTool(r, program), args...).CombinedOutput()
	if err != nil {
		r.Fatalf("%s: %v: %s", program, err, output)
	}
	return string(output)
}

func (r *rig) write(path, text string) {
	r.Helper()
	r.must(os.MkdirAll(filepath.Dir(path), 0o750))
	r.must(os.WriteFile(path, []byte(text), 0o700))
}

func (r *rig) writeAt(path string, offset int64, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_SYNC, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = file.WriteAt(data, offset)
	return err
}

// holds checks how a file starts.
func (r *rig) holds(path, want string) {
	r.Helper()
	file, err := os.Open(path)
	r.must(err)
	defer file.Close()
	if got, err := io.ReadAll(io.LimitReader(file, int64(len(want)))); err != nil || string(got) != want {
		r.Fatalf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func (r *rig) mountsAt(path string) []*mountinfo.Info {
	found, err := mountinfo.GetMounts(func(mount *mountinfo.Info) (skip, stop bool) { return mount.Mountpoint != path, false })
	r.must(err)
	return found
}

// volume is a disk, and what Kubernetes would say of it.
type volume struct {
	*rig
	name, id, file, serial string
	slot                   int
	capability             *csi.VolumeCapability
	attributes, publishCtx map[string]string
	staging                string
}

// volume makes a blank disk. The type "raw" makes it a raw block volume.
func (r *rig) volume(name, fsType string) *volume {
	sum := sha256.Sum256([]byte(name))
	v := &volume{rig: r, name: name, file: r.path(name + ".disk"), serial: fmt.Sprintf("6000c29a%.12x", sum), staging: r.path("staged", name)}
	v.id = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/" + name
	if r.kind == guest.VSphere {
		v.id = "[ds] kubevols/" + name + ".vmdk"
	}
	v.capability = &csi.VolumeCapability{
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER},
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: fsType}},
	}
	bytes := int64(extBytes)
	switch fsType {
	case "xfs":
		bytes = xfsBytes
	case "raw":
		v.capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	}
	r.must(sim.CreateDiskFile(v.file, bytes, ""))
	return v
}

// withData gives the disk an ext4 file system whose file "data" holds the volume's name.
func (v *volume) withData() *volume {
	v.write(v.path("seed", v.name, "data"), v.name)
	v.run("mkfs.ext4", "-q", "-d", v.path("seed", v.name), v.file)
	return v
}

func (v *volume) copyOf(source *volume, bytes int64) *volume {
	v.must(os.Remove(v.file))
	v.must(sim.CreateDiskFile(v.file, bytes, source.file))
	return v
}

// record makes the publish context name a slot, whatever is there.
func (v *volume) record(slot int) *volume {
	v.slot, v.publishCtx = slot, map[string]string{"LUN": strconv.Itoa(slot)}
	if v.kind == guest.VSphere {
		v.publishCtx = map[string]string{"diskUUID": v.serial}
	}
	return v
}

func (v *volume) attach(slot int) *volume {
	v.Helper()
	v.must(v.vm.Plug(guest.Disk{File: v.file, LUN: slot, Unit: slot, UUID: v.serial}))
	v.list(slot, v.id)
	return v.record(slot)
}

func (v *volume) detach() {
	v.must(v.vm.Unplug(v.file))
	v.list(v.slot, "")
}

func (v *volume) stageWithin(ctx context.Context) error {
	_, err := v.client.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: v.id, StagingTargetPath: v.staging, VolumeCapability: v.capability, VolumeContext: v.attributes, PublishContext: v.publishCtx,
	})
	return err
}

func (v *volume) stage() error { return v.stageWithin(v.Context()) }

func (v *volume) unstage() error {
	_, err := v.client.NodeUnstageVolume(v.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: v.id, StagingTargetPath: v.staging})
	return err
}

func (v *volume) target(pod string) string { return v.path("pods", pod, v.name) }

func (v *volume) publishAt(path string, readOnly bool) error {
	_, err := v.client.NodePublishVolume(v.Context(), &csi.NodePublishVolumeRequest{
		VolumeId: v.id, StagingTargetPath: v.staging, TargetPath: path, Readonly: readOnly,
		VolumeCapability: v.capability, VolumeContext: v.attributes, PublishContext: v.publishCtx,
	})
	return err
}

func (v *volume) publish(pod string) error { return v.publishAt(v.target(pod), false) }

func (v *volume) unpublishAt(path string) error {
	_, err := v.client.NodeUnpublishVolume(v.Context(), &csi.NodeUnpublishVolumeRequest{VolumeId: v.id, TargetPath: path})
	return err
}

func (v *volume) unpublish(pod string) error { return v.unpublishAt(v.target(pod)) }

// stagesOwnData stages a volume that was made withData.
func (v *volume) stagesOwnData() {
	v.Helper()
	v.must(v.stage())
	v.holds(v.staging+"/data", v.name)
}

// digest covers every byte of the disk, without reading its holes.
func (v *volume) digest() string {
	file, err := os.Open(v.file)
	v.must(err)
	defer file.Close()
	hash := sha256.New()
	for end := int64(0); ; {
		start, err := file.Seek(end, unix.SEEK_DATA)
		if err != nil {
			return fmt.Sprintf("%x", hash.Sum(nil))
		}
		end, err = file.Seek(start, unix.SEEK_HOLE)
		v.must(err)
		for ; start < end; start += 4096 {
			block := make([]byte, 4096)
			_, err := file.ReadAt(block, start)
			if v.must(err); string(block) != zeroBlock {
				fmt.Fprintf(hash, "%d%s", start, block)
			}
		}
	}
}

var zeroBlock = string(make([]byte, 4096))

// refusedUntouched shows that a stage fails, mounts nothing and changes no byte.
func (v *volume) refusedUntouched(code codes.Code, words string) error {
	v.Helper()
	before := v.digest()
	err := v.stage()
	v.refused(err, code, words)
	if v.digest() != before || len(v.mountsAt(v.staging)) > 0 {
		v.Fatal("the refused disk was changed or mounted")
	}
	return err
}
