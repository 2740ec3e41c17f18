package records

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

const migrationKind = "CnsVSphereVolumeMigration"

var migrationResource = schema.GroupVersionResource{Group: "cns.vmware.com", Version: "v1alpha1", Resource: "cnsvspherevolumemigrations"}

// Migrations is a vsphere.Migrations on the official driver's cluster-wide
// objects. It never installs their CRD. It needs list, create and delete.
type Migrations struct {
	client dynamic.ResourceInterface
}

var _ vsphere.Migrations = (*Migrations)(nil)

// NewMigrations makes no call.
func NewMigrations(config *rest.Config) (*Migrations, error) {
	client, err := dynamic.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return &Migrations{client.Resource(migrationResource)}, nil
}

// List returns the disk of each path, and nothing where the CRD is absent.
func (m *Migrations) List(ctx context.Context) (map[cloud.VolumeID]cloud.DiskID, error) {
	disks := map[cloud.VolumeID]cloud.DiskID{}
	options := metav1.ListOptions{Limit: pageSize}
	for {
		page, err := m.client.List(ctx, options)
		if apierrors.IsNotFound(err) {
			return disks, nil
		} else if err != nil {
			return nil, err
		}
		for _, item := range page.Items {
			path, _, _ := unstructured.NestedString(item.Object, "spec", "volumepath")
			id, _, _ := unstructured.NestedString(item.Object, "spec", "volumeid")
			if path != "" && id != "" {
				disks[cloud.VolumeID(path)] = cloud.DiskID(id)
			}
		}
		if options.Continue = page.GetContinue(); options.Continue == "" {
			return disks, nil
		}
	}
}

// Add does nothing where the CRD is absent. It does not claim that the disk is
// protected, so the official driver would make sure of that itself.
func (m *Migrations) Add(ctx context.Context, path cloud.VolumeID, disk cloud.DiskID) error {
	_, err := m.client.Create(ctx, &unstructured.Unstructured{Object: map[string]any{
		"apiVersion": migrationResource.GroupVersion().String(),
		"kind":       migrationKind,
		"metadata":   map[string]any{"name": string(disk)},
		"spec":       map[string]any{"volumepath": string(path), "volumeid": string(disk), "protectvolumefromvmdelete": false},
	}}, metav1.CreateOptions{})
	if err != nil && !apierrors.IsAlreadyExists(err) && !apierrors.IsNotFound(err) {
		return fmt.Errorf("%s %s: %w", migrationKind, disk, err)
	}
	return nil
}

// Delete succeeds if the disk has no entry.
func (m *Migrations) Delete(ctx context.Context, disk cloud.DiskID) error {
	if err := m.client.Delete(ctx, string(disk), metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
		return fmt.Errorf("%s %s: %w", migrationKind, disk, err)
	}
	return nil
}
