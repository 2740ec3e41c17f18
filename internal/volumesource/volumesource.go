// Package volumesource says which Kubernetes objects belong to a CSI driver, and
// gives in-tree ones in their CSI form. Results may share memory with the
// arguments, so they are only to be read.
package volumesource

import (
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	translation "k8s.io/csi-translation-lib"
	"k8s.io/klog/v2"
)

// NodeIDAnnotation records on a VolumeAttachment the node ID that it was published to.
const NodeIDAnnotation = "csi.alpha.kubernetes.io/node-id"

// ErrOtherDriver means that the object is not the driver's.
var ErrOtherDriver = errors.New("belongs to another driver")

var translator = translation.New()

// OwnsPV reports whether the driver serves the PV, as a CSI or an in-tree volume.
func OwnsPV(pv *corev1.PersistentVolume, driver string) bool {
	if pv.Spec.CSI != nil {
		return pv.Spec.CSI.Driver == driver
	}
	plugin, err := translator.GetInTreePluginNameFromSpec(pv, nil)
	return err == nil && replaces(driver, plugin)
}

// OfPV returns the PV's spec, with CSI set. It gives ErrOtherDriver for a PV that
// the driver does not serve.
func OfPV(pv *corev1.PersistentVolume, driver string) (*corev1.PersistentVolumeSpec, error) {
	if !OwnsPV(pv, driver) {
		return nil, fmt.Errorf("PersistentVolume %s %w than %s", pv.Name, ErrOtherDriver, driver)
	}
	if pv.Spec.CSI != nil {
		return &pv.Spec, nil
	}
	translated, err := guarded(func() (*corev1.PersistentVolume, error) {
		return translator.TranslateInTreePVToCSI(klog.Background(), pv)
	})
	if err != nil {
		return nil, fmt.Errorf("in-tree PersistentVolume %s has no CSI form: %w; recreate it as a CSI volume", pv.Name, err)
	}
	return &translated.Spec, nil
}

// OfAttachment returns the spec of the volume that a VolumeAttachment names, with
// CSI set. getPV is typically a lister's Get; its error is wrapped.
func OfAttachment(attachment *storagev1.VolumeAttachment, driver string, getPV func(name string) (*corev1.PersistentVolume, error)) (*corev1.PersistentVolumeSpec, error) {
	name, inline := attachment.Spec.Source.PersistentVolumeName, attachment.Spec.Source.InlineVolumeSpec
	switch {
	case attachment.Spec.Attacher != driver:
		return nil, fmt.Errorf("VolumeAttachment %s %w than %s", attachment.Name, ErrOtherDriver, driver)
	case (name == nil) == (inline == nil):
		return nil, fmt.Errorf("VolumeAttachment %s must have either a PersistentVolume or an inline volume; delete it", attachment.Name)
	case inline != nil && inline.CSI == nil:
		return nil, fmt.Errorf("the inline volume of VolumeAttachment %s has no CSI source; delete the VolumeAttachment", attachment.Name)
	case inline != nil:
		return inline, nil
	}
	pv, err := getPV(*name)
	if err != nil {
		return nil, fmt.Errorf("cannot read PersistentVolume %s: %w", *name, err)
	}
	return OfPV(pv, driver)
}

// OfInline returns the CSI form of an in-tree disk written straight into a pod.
// It gives ErrOtherDriver for any other volume.
func OfInline(volume *corev1.Volume, namespace, driver string) (*corev1.PersistentVolumeSpec, error) {
	plugin, err := translator.GetInTreePluginNameFromSpec(nil, volume)
	if err != nil || !replaces(driver, plugin) {
		return nil, fmt.Errorf("volume %s %w than %s", volume.Name, ErrOtherDriver, driver)
	}
	translated, err := guarded(func() (*corev1.PersistentVolume, error) {
		return translator.TranslateInTreeInlineVolumeToCSI(klog.Background(), volume, namespace)
	})
	if err != nil {
		return nil, fmt.Errorf("inline volume %s has no CSI form: %w; use a PersistentVolume for this disk", volume.Name, err)
	}
	return &translated.Spec, nil
}

// OwnsClass reports whether the driver provisions for the class, under its own
// name or that of the in-tree plugin that it replaces.
func OwnsClass(class *storagev1.StorageClass, driver string) bool {
	return class.Provisioner == driver || replaces(driver, class.Provisioner)
}

// OfClass returns the class with the Parameters and AllowedTopologies that the
// driver is given. It gives ErrOtherDriver for a class that is not the driver's.
func OfClass(class *storagev1.StorageClass, driver string) (*storagev1.StorageClass, error) {
	if !OwnsClass(class, driver) {
		return nil, fmt.Errorf("StorageClass %s %w than %s", class.Name, ErrOtherDriver, driver)
	}
	if class.Provisioner == driver {
		return class, nil
	}
	translated, err := guarded(func() (*storagev1.StorageClass, error) {
		return translator.TranslateInTreeStorageClassToCSI(klog.Background(), class.Provisioner, class)
	})
	if err != nil {
		return nil, fmt.Errorf("in-tree StorageClass %s has no CSI form: %w; recreate it with provisioner %s", class.Name, err, driver)
	}
	return translated, nil
}

// NodeID returns the ID that the driver has registered in a CSINode, or "" if it
// has none or the CSINode is nil.
func NodeID(node *storagev1.CSINode, driver string) string {
	if node == nil {
		return ""
	}
	for _, entry := range node.Spec.Drivers {
		if entry.Name == driver {
			return entry.NodeID
		}
	}
	return ""
}

func replaces(driver, inTreePlugin string) bool {
	successor, err := translator.GetCSINameFromInTreeName(inTreePlugin)
	return err == nil && successor == driver
}

// guarded turns a panic into an error. The library has one for an inline vSphere
// volume with a storage policy, and any user can write such a pod.
func guarded[T any](translate func() (*T, error)) (result *T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			result, err = nil, fmt.Errorf("Kubernetes' translation failed (%v)", cause)
		}
	}()
	return translate()
}
