package controller

import (
	"context"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Cluster is what the controller asks of Kubernetes. Every method but ConfirmNode
// answers from a cache. A node is looked up by all the IDs that its VM answers to.
type Cluster interface {
	// Nodes returns the nodes on which the driver is registered.
	Nodes() []Node
	// Volumes returns the handle of every volume of the driver, as Kubernetes spells it.
	Volumes() []cloud.VolumeID
	// Node returns the zero NodeUse if the VM is no node of this cluster.
	Node(ids []cloud.NodeID) NodeUse
	// ConfirmNode is Node, read from the API server itself.
	ConfirmNode(ctx context.Context, ids []cloud.NodeID) (NodeUse, error)
}

// Node is a node on which the driver is registered.
type Node struct {
	// ID is spelled as CSINode has it.
	ID     cloud.NodeID
	Labels map[string]string
}

// NodeUse is what Kubernetes knows of the volumes on one node.
type NodeUse struct {
	Name  string
	Ready bool
	// Attachments has an entry for each VolumeAttachment, with its slot if it has one.
	Attachments map[cloud.VolumeID]cloud.PublishContext
	// InUse are the volumes that kubelet has mounted, or is about to.
	InUse []cloud.VolumeID
}

type noCluster struct{}

func (noCluster) Nodes() []Node               { return nil }
func (noCluster) Volumes() []cloud.VolumeID   { return nil }
func (noCluster) Node([]cloud.NodeID) NodeUse { return NodeUse{} }
func (noCluster) ConfirmNode(context.Context, []cloud.NodeID) (NodeUse, error) {
	return NodeUse{}, nil
}
