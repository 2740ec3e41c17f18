package chaos

import (
	"fmt"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	raw  = ""
	ext4 = "ext4"
	xfs  = "xfs"
)

// content is what a volume or snapshot should hold.
type content struct {
	fsType string
	bytes  int64
	// offset is where in the device, or in the file, the stamp is.
	offset int64
	stamp  stamp
}

func (c content) capability() *csi.VolumeCapability {
	if c.fsType == raw {
		return rig.Block()
	}
	return rig.Mounted(c.fsType)
}

// canGrow leaves out ext4, whose growth while mounted needs CAP_SYS_RESOURCE,
// which many sandboxes lack.
func (c content) canGrow() bool { return c.fsType != ext4 && c.bytes < 4*rig.GiB }

type volume struct {
	rig.Volume
	content
	name string
	disk sim.Disk
	// grown is true until a node has been told of the new size.
	grown     bool
	writes    int
	snapshots []snapshot
}

type snapshot struct {
	content
	name, id string
}

// live sees one volume after another through its life, until the storm is over.
// A volume's data is read once more before it is deleted.
func (c *caller) live() {
	var v *volume
	for c.ctx.Err() == nil && (v != nil || c.stormy()) {
		if v == nil {
			v = c.create(c.blank(), nil)
			continue
		}
		for visits := c.IntN(8); visits > 0 && c.stormy(); visits-- {
			if v.stamp != "" && c.chance(c.plan.temptations) {
				c.temptToFormat(v)
			} else {
				c.visit(v)
			}
		}
		for c.ctx.Err() == nil && !c.visit(v) {
			c.history.note(v.name, "its data has yet to be read back")
		}
		successor := c.copyOf(v)
		c.remove(v)
		v = successor
	}
}

func (c *caller) blank() content {
	fresh := content{bytes: rig.GiB, offset: pick[int64](c.dice, 0, 17*blockBytes, 255*blockBytes)}
	if c.chance(c.plan.fileSystems) {
		fresh.fsType = pick(c.dice, ext4, ext4, ext4, xfs)
	}
	return fresh
}

// copyOf restores or clones a volume, or now and then does neither.
func (c *caller) copyOf(v *volume) *volume {
	from, source := v.content, &csi.VolumeContentSource{}
	switch {
	case !c.stormy():
		return nil
	case len(v.snapshots) > 0 && c.chance(0.7):
		chosen := pick(c.dice, v.snapshots...)
		from, source.Type = chosen.content, &csi.VolumeContentSource_Snapshot{Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: chosen.id}}
	case c.chance(0.25):
		source.Type = &csi.VolumeContentSource_Volume{Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: string(v.ID)}}
	default:
		return nil
	}
	if from.canGrow() && c.chance(0.3) {
		from.bytes += rig.GiB
	}
	return c.create(from, source)
}

func (c *caller) create(holding content, source *csi.VolumeContentSource) *volume {
	v := &volume{content: holding, name: fmt.Sprintf("pvc-%06d", c.serial.Add(1))}
	answers := ask[csi.CreateVolumeResponse](c, step{
		method: csi.Controller_CreateVolume_FullMethodName, object: v.name, about: fmt.Sprintf("%+v from %v", holding, source),
		forgettable: true,
		request: &csi.CreateVolumeRequest{
			Name: v.name, CapacityRange: &csi.CapacityRange{RequiredBytes: v.bytes}, VolumeContentSource: source,
			VolumeCapabilities: []*csi.VolumeCapability{v.capability()},
		},
	})
	if len(answers) == 0 {
		return nil
	}
	for _, answer := range answers {
		v.Volume = rig.Volume{ID: cloud.VolumeID(answer.GetVolume().GetVolumeId()), Context: answer.GetVolume().GetVolumeContext(), Capability: v.capability()}
		v.disk = c.checker.created(v.name, v.ID, v.bytes)
	}
	return v
}

func (c *caller) remove(v *volume) {
	for len(v.snapshots) > 0 {
		c.deleteSnapshot(v)
	}
	deleted := c.checker.deleting(v.name)
	if ask[csi.DeleteVolumeResponse](c, step{
		method: csi.Controller_DeleteVolume_FullMethodName, object: v.name, request: &csi.DeleteVolumeRequest{VolumeId: string(v.ID)},
	}) != nil {
		deleted()
	}
}

// tend does, now and then, what the resizer and the snapshotter do. Nothing writes
// to the volume meanwhile, so a snapshot's content is known.
func (c *caller) tend(v *volume) {
	switch {
	case !c.stormy() || !c.chance(0.2):
	case len(v.snapshots) == 0 && v.canGrow() && c.chance(0.4):
		// vSphere cannot grow a disk that has snapshots.
		c.expand(v)
	case len(v.snapshots) > c.IntN(2):
		c.deleteSnapshot(v)
	default:
		c.takeSnapshot(v)
	}
}

// exists wraps giveUp for a step on a volume that is known to be there.
func (c *caller) exists(v *volume, giveUp func(error) bool) func(error) bool {
	return func(failure error) bool {
		c.checker.refused(v.name, failure)
		return giveUp != nil && giveUp(failure)
	}
}

// refused checks the failure of a call that names nothing but a volume that exists.
func (c *checker) refused(name string, failure error) {
	if status.Code(failure) == codes.NotFound {
		c.violate(falseNotFound, name, "%v", failure)
	}
}

func (c *caller) expand(v *volume) {
	bytes := v.bytes + rig.GiB
	if ask[csi.ControllerExpandVolumeResponse](c, step{
		method: csi.Controller_ControllerExpandVolume_FullMethodName, object: v.name, about: fmt.Sprint(bytes), giveUp: c.exists(v, nil),
		request: &csi.ControllerExpandVolumeRequest{VolumeId: string(v.ID), CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}},
	}) != nil {
		v.bytes, v.grown = bytes, true
		c.checker.grown(v.name, bytes)
	}
}

func (c *caller) takeSnapshot(v *volume) {
	taken := snapshot{content: v.content, name: fmt.Sprintf("%s-snapshot-%d", v.name, c.serial.Add(1))}
	for ready := false; !ready; {
		answers := ask[csi.CreateSnapshotResponse](c, step{
			method: csi.Controller_CreateSnapshot_FullMethodName, object: v.name, about: taken.name, giveUp: c.exists(v, nil), forgettable: taken.id == "",
			request: &csi.CreateSnapshotRequest{Name: taken.name, SourceVolumeId: string(v.ID)},
		})
		if len(answers) == 0 {
			return
		}
		for _, answer := range answers {
			taken.id, ready = answer.GetSnapshot().GetSnapshotId(), answer.GetSnapshot().GetReadyToUse()
			c.checker.snapshotted(taken.name, v.name, cloud.SnapshotID(taken.id))
		}
	}
	v.snapshots = append(v.snapshots, taken)
}

func (c *caller) deleteSnapshot(v *volume) {
	oldest := v.snapshots[0]
	v.snapshots = v.snapshots[1:]
	deleted := c.checker.deletingSnapshot(oldest.name)
	if ask[csi.DeleteSnapshotResponse](c, step{
		method: csi.Controller_DeleteSnapshot_FullMethodName, object: v.name, about: oldest.name, request: &csi.DeleteSnapshotRequest{SnapshotId: oldest.id},
	}) != nil {
		deleted()
	}
}

// lookUp makes one of the controller's read-only calls.
func (c *caller) lookUp(v *volume) {
	s := step{object: v.name, giveUp: c.exists(v, once)}
	switch {
	case c.chance(0.04):
		s.method, s.request = csi.Controller_ListVolumes_FullMethodName, &csi.ListVolumesRequest{}
		ask[csi.ListVolumesResponse](c, s)
	case c.chance(0.04):
		s.method, s.request = csi.Controller_ListSnapshots_FullMethodName, &csi.ListSnapshotsRequest{SourceVolumeId: string(v.ID)}
		ask[csi.ListSnapshotsResponse](c, s)
	default:
		s.method, s.request = csi.Controller_ControllerGetVolume_FullMethodName, &csi.ControllerGetVolumeRequest{VolumeId: string(v.ID)}
		ask[csi.ControllerGetVolumeResponse](c, s)
	}
}
