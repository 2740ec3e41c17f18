package chaos

import (
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/pkg/cloud"
)

// stay is a volume on one node, from a publish that succeeded.
type stay struct {
	*caller
	volume *volume
	node   *node
	slot   cloud.PublishContext
	// upsets is the checker's count at the time of the publish.
	upsets int
	// capability is what the pod asks for.
	capability              *csi.VolumeCapability
	stagingPath, targetPath string
}

// visit runs a pod on some node, and reports whether it got to read its data.
func (c *caller) visit(v *volume) (read bool) {
	n := pick(c.dice, c.liveNodes()...)
	var s *stay
	c.alongside(func(side *caller) { side.tend(v) }, func() { s = c.arrive(v, n) })
	for s != nil {
		if read = s.mount() && s.use(); read || !s.upset() {
			s.unmount()
			break
		}
		s.restartPod()
		last := s
		if s = c.arrive(v, n); s == nil {
			last.unmount()
		}
	}
	c.alongside(func(side *caller) { side.tend(v) }, func() { c.detach(v, n.vm) })
	return read
}

// arrive returns nil if the pod went away before its disk came. A detach is due either way.
func (c *caller) arrive(v *volume, n *node) *stay {
	s := &stay{caller: c, volume: v, node: n, capability: v.Capability, stagingPath: n.paths.StagingPath(v.Volume), targetPath: n.paths.TargetPath(v.Volume)}
	for there := false; !there; {
		s.slot = c.attach(v, n.vm, func(failure error) bool {
			return n.gone.Load() || status.Code(failure) == codes.ResourceExhausted || c.whim()
		})
		if s.slot == nil {
			return nil
		}
		s.upsets, there = c.checker.attached(v.name, n.vm.UUID, s.slot)
	}
	return s
}

// whim is true when a user deletes a pod that is still starting.
func (c *caller) whim() bool { return c.stormy() && c.chance(0.25) }

func (c *caller) attach(v *volume, vm sim.VM, giveUp func(error) bool) cloud.PublishContext {
	c.checker.attaching(v.name, vm.UUID)
	for _, answer := range ask[csi.ControllerPublishVolumeResponse](c, step{
		method: csi.Controller_ControllerPublishVolume_FullMethodName, object: v.name, about: vm.Name, giveUp: giveUp,
		request: &csi.ControllerPublishVolumeRequest{VolumeId: string(v.ID), NodeId: string(vm.NodeID), VolumeCapability: v.Capability, VolumeContext: v.Context},
	}) {
		return answer.GetPublishContext()
	}
	return nil
}

func (c *caller) detach(v *volume, vm sim.VM) {
	c.checker.detaching(v.name, vm.UUID)
	if ask[csi.ControllerUnpublishVolumeResponse](c, step{
		method: csi.Controller_ControllerUnpublishVolume_FullMethodName, object: v.name, about: vm.Name,
		request: &csi.ControllerUnpublishVolumeRequest{VolumeId: string(v.ID), NodeId: string(vm.NodeID)},
	}) != nil {
		c.checker.detached(v.name, vm.UUID)
	}
}

// upset is true once something other than Berth has taken the device away.
func (s *stay) upset() bool { return s.node.gone.Load() || s.checker.upsets(s.volume.name) != s.upsets }

func (s *stay) step(method string) step {
	return step{method: method, object: s.volume.name, node: s.node, giveUp: func(error) bool { return s.upset() }}
}

func (s *stay) stageStep() step {
	stage := s.step(csi.Node_NodeStageVolume_FullMethodName)
	stage.about, stage.request = fmt.Sprint(s.slot), &csi.NodeStageVolumeRequest{
		VolumeId: string(s.volume.ID), PublishContext: s.slot, VolumeContext: s.volume.Context, VolumeCapability: s.capability, StagingTargetPath: s.stagingPath,
	}
	return stage
}

func (s *stay) stage(stage step) bool {
	s.must(os.MkdirAll(s.stagingPath, 0o750))
	select {
	case s.node.staging <- struct{}{}:
	default:
	}
	return ask[csi.NodeStageVolumeResponse](s.caller, stage) != nil
}

func (s *stay) publish() bool {
	publish := s.step(csi.Node_NodePublishVolume_FullMethodName)
	publish.request = &csi.NodePublishVolumeRequest{
		VolumeId: string(s.volume.ID), PublishContext: s.slot, VolumeContext: s.volume.Context, VolumeCapability: s.capability,
		StagingTargetPath: s.stagingPath, TargetPath: s.targetPath,
	}
	if ask[csi.NodePublishVolumeResponse](s.caller, publish) == nil {
		return false
	}
	behind := backingFile(s.targetPath)
	s.checker.published(s.volume.name, behind, s.volume.disk.File, s.upset())
	return true
}

func (s *stay) mount() bool {
	stage := s.stageStep()
	stage.giveUp = func(error) bool { return s.upset() || s.whim() }
	return s.stage(stage) && s.publish()
}

func (s *stay) unpublish() {
	ask[csi.NodeUnpublishVolumeResponse](s.caller, step{
		method: csi.Node_NodeUnpublishVolume_FullMethodName, object: s.volume.name, node: s.node,
		request: &csi.NodeUnpublishVolumeRequest{VolumeId: string(s.volume.ID), TargetPath: s.targetPath},
	})
}

func (s *stay) unmount() {
	s.unpublish()
	if ask[csi.NodeUnstageVolumeResponse](s.caller, step{
		method: csi.Node_NodeUnstageVolume_FullMethodName, object: s.volume.name, node: s.node,
		request: &csi.NodeUnstageVolumeRequest{VolumeId: string(s.volume.ID), StagingTargetPath: s.stagingPath},
	}) != nil {
		s.checker.unstaged(s.volume.name, s.stagingPath, s.targetPath)
	}
}

// restartPod is what follows an upset, before the attacher has noticed it: kubelet
// stages from the slot on record, which may hold another disk by now.
func (s *stay) restartPod() {
	if s.chance(0.3) {
		s.unpublish() // The next pod comes so soon that the volume is not unstaged.
	} else {
		s.unmount()
	}
	s.pause(shortestSwap)
	stage := s.stageStep()
	stage.deadline = 300 * time.Millisecond
	s.figures.checked.add("stages after an upset", 1)
	if s.stage(stage) {
		s.publish()
	}
	s.unpublish()
}

// use is the life of a pod. It is false if an upset ended it.
func (s *stay) use() bool {
	for range 1 + s.IntN(s.plan.podLife) {
		if s.volume.grown {
			s.growOnNode()
		}
		if !s.readAndWrite() {
			return false
		}
		s.carryOn()
	}
	return s.readAndWrite()
}

// carryOn makes one of the calls that may come while a pod runs.
func (s *stay) carryOn() {
	switch roll := s.IntN(100); {
	case roll < 12:
		s.stage(s.stageStep())
	case roll < 24:
		s.publish()
	case roll < 26:
		s.unpublish()
		s.publish()
	case roll < 28:
		if slot := s.attach(s.volume, s.node.vm, func(error) bool { return s.upset() }); slot != nil {
			s.checker.attached(s.volume.name, s.node.vm.UUID, slot)
		}
	case roll < 29:
		s.attachElsewhere()
	case roll < 34:
		s.tend(s.volume)
	case roll < 38:
		s.lookUp(s.volume)
	default:
		stats := s.step(csi.Node_NodeGetVolumeStats_FullMethodName)
		stats.request = &csi.NodeGetVolumeStatsRequest{VolumeId: string(s.volume.ID), VolumePath: s.targetPath, StagingTargetPath: s.stagingPath}
		ask[csi.NodeGetVolumeStatsResponse](s.caller, stats)
	}
}

// attachElsewhere is what a second PersistentVolume for the same disk leads to.
// The VM that is off has no lock to stop it.
func (s *stay) attachElsewhere() {
	rival := pick(s.dice, s.spare, pick(s.dice, s.liveNodes()...).vm)
	if rival.UUID == s.node.vm.UUID {
		return
	}
	if slot := s.attach(s.volume, rival, once); slot != nil {
		s.checker.attached(s.volume.name, rival.UUID, slot)
	}
	s.detach(s.volume, rival)
}

func (s *stay) growOnNode() {
	v := s.volume
	expand := s.step(csi.Node_NodeExpandVolume_FullMethodName)
	expand.request = &csi.NodeExpandVolumeRequest{
		VolumeId: string(v.ID), VolumePath: s.targetPath, StagingTargetPath: s.stagingPath, VolumeCapability: s.capability,
		CapacityRange: &csi.CapacityRange{RequiredBytes: v.bytes},
	}
	if ask[csi.NodeExpandVolumeResponse](s.caller, expand) != nil {
		v.grown = !s.unlessUpset(func() { s.checker.grownOnNode(v.name, s.targetPath, v.bytes) })
	}
}

// unlessUpset keeps upsets away during I/O, so that every write is either made or not.
func (s *stay) unlessUpset(work func()) bool {
	s.devices.RLock()
	defer s.devices.RUnlock()
	if s.ctx.Err() != nil || s.upset() {
		return false
	}
	work()
	return true
}

func (s *stay) readAndWrite() bool {
	v := s.volume
	at := spot{s.targetPath, v.offset}
	if v.fsType != raw {
		at.path = filepath.Join(s.targetPath, "data")
	}
	return s.unlessUpset(func() {
		s.checker.holds(v.name, at, v.stamp)
		s.figures.checked.add("reads", 1)
		if v.stamp != "" && !s.chance(0.3) {
			return
		}
		v.writes++
		v.stamp = stamp(fmt.Sprintf("write %d to %s", v.writes, v.name))
		s.history.note(v.name, "%s on %s", v.stamp, s.node.vm.Name)
		if err := at.write(v.stamp); err != nil {
			s.checker.violate(dataLost, v.name, "the pod cannot write: %v", err)
		} else if v.fsType == raw {
			s.checker.holds(v.name, spot{v.disk.File, v.offset}, v.stamp)
		}
	})
}

// temptToFormat asks for a file system on a disk that has data but no signature:
// raw data, or a file system whose first superblock is wiped for the occasion.
func (c *caller) temptToFormat(v *volume) {
	capability := rig.Mounted(ext4)
	if v.fsType != raw {
		head := spot{path: v.disk.File}
		sound, err := head.readBytes(blockBytes)
		c.must(err)
		c.must(head.write(""))
		defer func() { c.must(head.writeBytes(sound)) }()
		capability = v.Capability
	}
	c.history.note(v.name, "to be staged without a superblock")
	defer c.checker.unchanged(v.name, v.disk.File)()
	n := pick(c.dice, c.liveNodes()...)
	defer c.detach(v, n.vm)
	if s := c.arrive(v, n); s != nil {
		s.capability = capability
		stage := s.stageStep()
		stage.giveUp = func(failure error) bool { return isFinal(failure) || s.upset() }
		s.stage(stage)
		s.unmount()
		c.figures.checked.add("refused formats", 1)
	}
}
