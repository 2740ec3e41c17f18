package cases

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/pkg/cloud"
)

func (l *lab) wantDisks(count int) {
	l.t.Helper()
	if disks := l.cloud.Disks(); len(disks) != count {
		l.t.Fatalf("want %d disks: %v", count, disks)
	}
}

func TestImpatientProvisionerGetsOneDisk(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{DiskTime: time.Second})
		for tries := 1; ; tries++ {
			ctx, cancel := context.WithTimeout(l.ctx, 100*time.Millisecond)
			_, err := l.Create(ctx, rig.Claim("impatient"))
			cancel()
			if err == nil && tries > 1 {
				break
			}
			must(t, l.ctx.Err())
			wantError(t, err, codes.DeadlineExceeded)
		}
		l.wantDisks(1)
	})
}

// The provisioner stops retrying after a final code, and would leak the disk.
func TestCreateWhoseOutcomeIsUnknownGivesNoFinalCode(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{DiskTime: 300 * time.Millisecond})
		l.create("warm")
		lift := l.cloud.Faults().Inject(sim.Fault{Kind: sim.Throttle, Operation: sim.Poll})
		ctx, cancel := context.WithTimeout(l.ctx, 2*time.Second)
		defer cancel()
		if _, err := l.Create(ctx, rig.Claim("unsure")); status.Code(err) != codes.DeadlineExceeded {
			wantError(t, err, codes.Unavailable)
		}
		lift()
		must(t, l.Delete(l.ctx, l.create("unsure")))
		l.wantDisks(1)
	})
}

func TestAwkwardNamesGiveTheSameDiskOnEveryRetry(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		long := strings.Repeat("n", 127)
		names := []string{long + "a", long + "b", "../up?x=1#y", "-flag", "Ünïcode 名", "[ds] a.vmdk"}
		var first []rig.Volume
		for _, name := range names {
			first = append(first, l.create(name))
		}
		l.restart()
		for n, name := range names {
			if again := l.create(name); again.ID != first[n].ID {
				t.Errorf("%q gave %s, then %s", name, first[n].ID, again.ID)
			}
		}
		l.wantDisks(len(names))
	})
}

func TestBadClaimIsRefusedAndNothingIsWritten(t *testing.T) {
	type spoil = func(*csi.CreateVolumeRequest)
	claims := map[string]spoil{
		"did you mean":   func(c *csi.CreateVolumeRequest) { c.Parameters = map[string]string{"fstipe": "xfs"} },
		"negative":       func(c *csi.CreateVolumeRequest) { c.CapacityRange.RequiredBytes = -1 },
		"above its":      func(c *csi.CreateVolumeRequest) { c.CapacityRange.LimitBytes = 1 },
		"longer than":    func(c *csi.CreateVolumeRequest) { c.Name = strings.Repeat("n", 2000) },
		"content_source": func(c *csi.CreateVolumeRequest) { c.VolumeContentSource = &csi.VolumeContentSource{} },
		"access type":    func(c *csi.CreateVolumeRequest) { c.VolumeCapabilities[0].AccessType = nil },
		"ext4":           func(c *csi.CreateVolumeRequest) { c.VolumeCapabilities[0] = rig.Mounted("ntfs") },
		"ReadWriteOnce": func(c *csi.CreateVolumeRequest) {
			c.VolumeCapabilities[0].AccessMode.Mode = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
		},
	}
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		for words, spoil := range claims {
			claim := rig.Claim("bad")
			spoil(claim)
			_, err := l.Create(l.ctx, claim)
			wantError(t, err, codes.InvalidArgument, words)
		}
		huge := rig.Claim("huge")
		huge.CapacityRange.RequiredBytes = 1<<63 - 1
		_, err := l.Create(l.ctx, huge)
		wantError(t, err, codes.OutOfRange)
		huge.Parameters = map[string]string{"tags": strings.Repeat("x", 2<<20)}
		_, err = l.Create(l.ctx, huge)
		wantError(t, err, codes.ResourceExhausted, "larger than max")
		if writes := l.cloud.Calls().Counts().Writes(); writes > 0 {
			t.Fatalf("%d writes", writes)
		}
	})
}

func TestMalformedIDsNameNothing(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volume := l.create("data")
		l.cloud.Calls().Reset()
		for _, id := range []string{"nonsense", "/subscriptions/x", string(volume.ID) + "/..", string(volume.ID) + "?a=b", " ", "\x00"} {
			malformed := rig.Volume{ID: cloud.VolumeID(id), Capability: volume.Capability}
			_, err := l.Attach(l.ctx, malformed, l.vms[0].NodeID)
			wantError(t, err, codes.NotFound)
			_, err = l.Attach(l.ctx, volume, cloud.NodeID(id))
			wantError(t, err, codes.NotFound)
			must(t, l.Detach(l.ctx, malformed, l.vms[0].NodeID))
			must(t, l.Delete(l.ctx, malformed))
		}
		if writes := l.cloud.Calls().Counts().Of(sim.ChangeDisks) + l.cloud.Calls().Counts().Of(sim.DeleteDisk); writes > 0 {
			t.Fatalf("%d writes", writes)
		}
	})
}

func TestVolumeIsMadeInThePreferredZone(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{Zones: 2})
		for _, vm := range l.vms {
			claim := rig.Claim("for-" + vm.Name)
			claim.AccessibilityRequirements = &csi.TopologyRequirement{
				Requisite: []*csi.Topology{{Segments: l.vms[0].Topology}, {Segments: l.vms[1].Topology}},
				Preferred: []*csi.Topology{{Segments: vm.Topology}},
			}
			volume, err := l.Create(l.ctx, claim)
			must(t, err)
			l.attach(volume, vm)
		}
	})
}
