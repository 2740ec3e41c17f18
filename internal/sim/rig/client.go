package rig

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"

	"github.com/berth-csi/berth/pkg/cloud"
)

// GiB is the size of a volume unless another is asked for.
const GiB = 1 << 30

// Volume is what a PersistentVolume holds.
type Volume struct {
	ID         cloud.VolumeID
	Context    cloud.VolumeContext
	Capability *csi.VolumeCapability
}

// Mounted is the capability of a ReadWriteOnce volume with a file system.
func Mounted(fsType string) *csi.VolumeCapability {
	return &csi.VolumeCapability{
		AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: fsType}},
		AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	}
}

// Block is the capability of a ReadWriteOnce raw block volume.
func Block() *csi.VolumeCapability {
	capability := Mounted("")
	capability.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	return capability
}

// Controller makes the calls that the sidecars make.
type Controller struct{ csi.ControllerClient }

// NewController drives any CSI controller.
func NewController(conn grpc.ClientConnInterface) Controller {
	return Controller{csi.NewControllerClient(conn)}
}

// Claim is a request for a 1 GiB ext4 volume, to be changed as needed.
func Claim(name string) *csi.CreateVolumeRequest {
	return &csi.CreateVolumeRequest{
		Name:               name,
		CapacityRange:      &csi.CapacityRange{RequiredBytes: GiB},
		VolumeCapabilities: []*csi.VolumeCapability{Mounted("ext4")},
	}
}

// Create provisions a claim.
func (c Controller) Create(ctx context.Context, claim *csi.CreateVolumeRequest) (Volume, error) {
	response, err := c.CreateVolume(ctx, claim)
	if err != nil {
		return Volume{}, err
	}
	return Volume{cloud.VolumeID(response.GetVolume().GetVolumeId()), response.GetVolume().GetVolumeContext(), claim.GetVolumeCapabilities()[0]}, nil
}

// Delete deletes a volume.
func (c Controller) Delete(ctx context.Context, volume Volume) error {
	_, err := c.DeleteVolume(ctx, &csi.DeleteVolumeRequest{VolumeId: string(volume.ID)})
	return err
}

// Attach publishes a volume to a node.
func (c Controller) Attach(ctx context.Context, volume Volume, node cloud.NodeID) (cloud.PublishContext, error) {
	response, err := c.ControllerPublishVolume(ctx, &csi.ControllerPublishVolumeRequest{
		VolumeId: string(volume.ID), NodeId: string(node), VolumeCapability: volume.Capability, VolumeContext: volume.Context,
	})
	return response.GetPublishContext(), err
}

// Detach unpublishes a volume from a node.
func (c Controller) Detach(ctx context.Context, volume Volume, node cloud.NodeID) error {
	_, err := c.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{VolumeId: string(volume.ID), NodeId: string(node)})
	return err
}

// Node makes the calls that kubelet makes.
type Node struct {
	csi.NodeClient
	KubeletDir string
}

// ID returns the node ID that the plugin reports.
func (n Node) ID(ctx context.Context) (cloud.NodeID, error) {
	response, err := n.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
	return cloud.NodeID(response.GetNodeId()), err
}

// StagingPath is where a volume is staged on this node.
func (n Node) StagingPath(volume Volume) string { return filepath.Join(n.dirOf(volume), "globalmount") }

// TargetPath is where a pod sees the volume.
func (n Node) TargetPath(volume Volume) string { return filepath.Join(n.dirOf(volume), "mount") }

func (n Node) dirOf(volume Volume) string {
	return filepath.Join(n.KubeletDir, "volumes", fmt.Sprintf("%.8x", sha256.Sum256([]byte(volume.ID))))
}

// Mount stages a volume and publishes it at TargetPath.
func (n Node) Mount(ctx context.Context, volume Volume, slot cloud.PublishContext) error {
	if err := n.Stage(ctx, volume, slot); err != nil {
		return err
	}
	_, err := n.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
		VolumeId: string(volume.ID), PublishContext: slot, VolumeContext: volume.Context, VolumeCapability: volume.Capability,
		StagingTargetPath: n.StagingPath(volume), TargetPath: n.TargetPath(volume),
	})
	return err
}

// Stage stages a volume at StagingPath.
func (n Node) Stage(ctx context.Context, volume Volume, slot cloud.PublishContext) error {
	if err := os.MkdirAll(n.StagingPath(volume), 0o750); err != nil {
		return err
	}
	_, err := n.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
		VolumeId: string(volume.ID), PublishContext: slot, VolumeContext: volume.Context, VolumeCapability: volume.Capability,
		StagingTargetPath: n.StagingPath(volume),
	})
	return err
}

// Unmount is the reverse of Mount.
func (n Node) Unmount(ctx context.Context, volume Volume) error {
	if _, err := n.NodeUnpublishVolume(ctx, &csi.NodeUnpublishVolumeRequest{VolumeId: string(volume.ID), TargetPath: n.TargetPath(volume)}); err != nil {
		return err
	}
	_, err := n.NodeUnstageVolume(ctx, &csi.NodeUnstageVolumeRequest{VolumeId: string(volume.ID), StagingTargetPath: n.StagingPath(volume)})
	return err
}
