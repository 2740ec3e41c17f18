// Package clusterview answers the controller's questions about Kubernetes.
package clusterview

import (
	"errors"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller"
)

const (
	byNodeID   = "clusterview/nodeID"
	byNodeName = "clusterview/nodeName"
)

// View is a controller.Cluster. Its caches fill once its informers are started.
type View struct {
	client kubernetes.Interface
	driver string

	nodes           corelisters.NodeLister
	volumes         corelisters.PersistentVolumeLister
	csiNodes        storagelisters.CSINodeLister
	attachments     storagelisters.VolumeAttachmentLister
	csiNodeIndex    cache.Indexer
	attachmentIndex cache.Indexer
}

// NewInformers returns informers that drop the bulky fields which nothing here reads.
func NewInformers(client kubernetes.Interface) informers.SharedInformerFactory {
	return informers.NewSharedInformerFactoryWithOptions(client, 0, informers.WithTransform(func(object any) (any, error) {
		if meta, ok := object.(metav1.Object); ok {
			meta.SetManagedFields(nil)
		}
		if node, ok := object.(*corev1.Node); ok {
			node.Status.Images = nil
		}
		return object, nil
	}))
}

// New asks the factory for the informers that a View needs.
func New(client kubernetes.Interface, factory informers.SharedInformerFactory, driver string) (*View, error) {
	csiNodes, attachments := factory.Storage().V1().CSINodes(), factory.Storage().V1().VolumeAttachments()
	view := &View{
		client:          client,
		driver:          driver,
		nodes:           factory.Core().V1().Nodes().Lister(),
		volumes:         factory.Core().V1().PersistentVolumes().Lister(),
		csiNodes:        csiNodes.Lister(),
		attachments:     attachments.Lister(),
		csiNodeIndex:    csiNodes.Informer().GetIndexer(),
		attachmentIndex: attachments.Informer().GetIndexer(),
	}
	return view, errors.Join(
		csiNodes.Informer().AddIndexers(cache.Indexers{byNodeID: func(object any) ([]string, error) {
			if entry, ok := DriverOn(object.(*storagev1.CSINode), driver); ok {
				return []string{strings.ToLower(entry.NodeID)}, nil
			}
			return nil, nil
		}}),
		attachments.Informer().AddIndexers(cache.Indexers{byNodeName: func(object any) ([]string, error) {
			return []string{object.(*storagev1.VolumeAttachment).Spec.NodeName}, nil
		}}),
	)
}

// DriverOn returns a driver's entry in a CSINode.
func DriverOn(node *storagev1.CSINode, driver string) (storagev1.CSINodeDriver, bool) {
	for _, entry := range node.Spec.Drivers {
		if entry.Name == driver {
			return entry, true
		}
	}
	return storagev1.CSINodeDriver{}, false
}

// Nodes implements controller.Cluster.
func (v *View) Nodes() []controller.Node {
	var nodes []controller.Node
	for _, csiNode := range all(v.csiNodes.List) {
		entry, registered := DriverOn(csiNode, v.driver)
		if node, err := v.nodes.Get(csiNode.Name); registered && err == nil {
			nodes = append(nodes, controller.Node{ID: cloud.NodeID(entry.NodeID), Labels: node.Labels})
		}
	}
	return nodes
}

// Volumes implements controller.Cluster.
func (v *View) Volumes() []cloud.VolumeID {
	var ids []cloud.VolumeID
	seen := map[string]bool{}
	add := func(spec *corev1.PersistentVolumeSpec, err error) {
		if err == nil && !seen[spec.CSI.VolumeHandle] {
			seen[spec.CSI.VolumeHandle] = true
			ids = append(ids, cloud.VolumeID(spec.CSI.VolumeHandle))
		}
	}
	for _, volume := range all(v.volumes.List) {
		add(volumesource.OfPV(volume, v.driver))
	}
	for _, attachment := range all(v.attachments.List) {
		if attachment.Spec.Source.InlineVolumeSpec != nil {
			add(volumesource.OfAttachment(attachment, v.driver, v.volumes.Get))
		}
	}
	return ids
}

func all[Object any](list func(labels.Selector) ([]Object, error)) []Object {
	objects, _ := list(labels.Everything()) // A lister fails only on objects without metadata.
	return objects
}
