package attacher

import (
	"errors"
	"fmt"
	"slices"
	"time"
	"unique"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-helpers/storage/volume"

	"github.com/berth-csi/berth/internal/binder"
	"github.com/berth-csi/berth/internal/leader"
	"github.com/berth-csi/berth/internal/volumesource"
)

// informerResync replays the caches, without a request, as a safety net.
const informerResync = 10 * time.Minute

// The indexes of the driver's VolumeAttachments.
const (
	byNode = "node"
	byPV   = "pv"
)

// caches are the watched objects. A standby keeps them too.
type caches struct {
	driver string
	// finalizer is the stock attacher's, for PVs and VolumeAttachments alike.
	finalizer string
	// volumeIDAnnotation lets a detach finish after its PV was removed by force.
	volumeIDAnnotation string

	factory     informers.SharedInformerFactory
	index       cache.TypedIndexer[*storagev1.VolumeAttachment]
	attachments storagelisters.VolumeAttachmentLister
	csiNodes    storagelisters.CSINodeLister
	pvs         corelisters.PersistentVolumeLister
}

func newCaches(config *rest.Config, driver string) (*caches, error) {
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("cannot make a Kubernetes client: %w; check --kubeconfig", err)
	}
	c := &caches{
		driver:             driver,
		finalizer:          "external-attacher/" + leader.Sanitize(driver),
		volumeIDAnnotation: driver + "/berth-volume-id",
	}
	c.factory = informers.NewSharedInformerFactoryWithOptions(client, informerResync, informers.WithTransform(c.trim))
	attachments := c.factory.Storage().V1().VolumeAttachments()
	c.attachments, c.index = attachments.Lister(), attachments.TypedInformer().GetTypedIndexer()
	c.csiNodes = c.factory.Storage().V1().CSINodes().Lister()
	c.pvs = c.factory.Core().V1().PersistentVolumes().Lister()
	return c, attachments.TypedInformer().AddTypedIndexers(cache.TypedIndexers[*storagev1.VolumeAttachment]{
		byNode: func(va *storagev1.VolumeAttachment) ([]string, error) { return c.keyIfOurs(va, va.Spec.NodeName), nil },
		byPV:   func(va *storagev1.VolumeAttachment) ([]string, error) { return c.keyIfOurs(va, pvName(va)), nil },
	})
}

func (c *caches) keyIfOurs(va *storagev1.VolumeAttachment, key string) []string {
	if va.Spec.Attacher != c.driver || key == "" {
		return nil
	}
	return []string{key}
}

func pvName(va *storagev1.VolumeAttachment) string {
	if name := va.Spec.Source.PersistentVolumeName; name != nil {
		return *name
	}
	return ""
}

func (c *caches) attachmentsBy(index, key string) []*storagev1.VolumeAttachment {
	found, _ := c.index.ByTypedIndex(index, key) // It fails only for an unknown index.
	return found
}

func (c *caches) allAttachments() []*storagev1.VolumeAttachment {
	all, _ := c.attachments.List(labels.Everything()) // Reading a cache cannot fail.
	return slices.DeleteFunc(all, func(va *storagev1.VolumeAttachment) bool { return va.Spec.Attacher != c.driver })
}

// nodeID is "" if the driver is not registered on the node.
func (c *caches) nodeID(node string) string {
	csiNode, _ := c.csiNodes.Get(node) // Nil if absent.
	return volumesource.NodeID(csiNode, c.driver)
}

func (c *caches) source(va *storagev1.VolumeAttachment) (*corev1.PersistentVolumeSpec, error) {
	return volumesource.OfAttachment(va, c.driver, c.pvs.Get)
}

func (c *caches) protected(object metav1.Object) bool {
	return slices.Contains(object.GetFinalizers(), c.finalizer)
}

// recorded is where a Publish may have put the volume. The stock attacher records
// only the node, and a cached copy keeps only the node.
func (c *caches) recorded(va *storagev1.VolumeAttachment) target {
	return target{va.Annotations[c.volumeIDAnnotation], va.Annotations[volumesource.NodeIDAnnotation]}
}

// due returns the operation that a VolumeAttachment waits for, if any.
func (c *caches) due(va *storagev1.VolumeAttachment) (operation, bool) {
	ours := va.Spec.Attacher == c.driver
	if va.DeletionTimestamp != nil {
		return opDetach, ours && c.protected(va)
	}
	return opAttach, ours && !va.Status.Attached
}

// trim drops what is never read, which is most of each object.
func (c *caches) trim(object any) (any, error) {
	meta, ok := object.(metav1.Object)
	if !ok {
		return nil, errors.New("a watch gave something that is not an object")
	}
	meta.SetManagedFields(nil)
	for i, finalizer := range meta.GetFinalizers() {
		meta.GetFinalizers()[i] = shared(finalizer)
	}
	switch object := object.(type) {
	case *storagev1.VolumeAttachment:
		object.Labels, object.Status.AttachmentMetadata = nil, nil
		object.Annotations = only(object.Annotations, volumesource.NodeIDAnnotation)
		object.Spec.Attacher, object.Spec.NodeName = shared(object.Spec.Attacher), shared(object.Spec.NodeName)
	case *storagev1.CSINode:
		object.Annotations, object.OwnerReferences = nil, nil
	case *corev1.PersistentVolume:
		c.trimPV(object)
	}
	return binder.Trim(object), nil
}

func (c *caches) trimPV(pv *corev1.PersistentVolume) {
	if pv.Spec.ClaimRef == nil {
		return // The binder matches claims against these.
	}
	pv.Annotations = only(pv.Annotations, volume.AnnMigratedTo)
	pv.Labels, pv.Spec.Capacity, pv.Spec.NodeAffinity = nil, nil, nil
	if !volumesource.OwnsPV(pv, c.driver) {
		pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{}
	} else if source := pv.Spec.CSI; source != nil {
		attributes := make(map[string]string, len(source.VolumeAttributes))
		for key, value := range source.VolumeAttributes {
			attributes[shared(key)] = shared(value)
		}
		source.Driver, source.VolumeAttributes = c.driver, attributes
	}
}

func only(annotations map[string]string, key string) map[string]string {
	if value, ok := annotations[key]; ok {
		return map[string]string{key: shared(value)}
	}
	return nil
}

// shared lets objects that are decoded at about the same time use one copy of a
// text that they all repeat.
func shared(text string) string { return unique.Make(text).Value() }
