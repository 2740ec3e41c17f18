// Package records keeps the vSphere back end's few records in the Kubernetes API.
package records

import (
	"context"
	"crypto/sha256"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcore "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

// The stored format. A record's name does not depend on its version, so that an
// older Berth finds a newer record, and refuses it.
const (
	kindLabel = "berth-csi.github.io/record"

	versionField = "version"
	keyField     = "key"
	valueField   = "value"

	version = "1"
)

// pageSize bounds the objects in one answer to a list.
const pageSize = 500

// ConfigMaps is a vsphere.Records with one ConfigMap for each record. So no object
// grows, writers never conflict, and the API server settles which Add came first.
// It needs get, list, create and delete.
type ConfigMaps struct {
	client    typedcore.ConfigMapInterface
	namespace string
}

var _ vsphere.Records = (*ConfigMaps)(nil)

// NewConfigMaps makes no call.
func NewConfigMaps(client kubernetes.Interface, namespace string) *ConfigMaps {
	return &ConfigMaps{client: client.CoreV1().ConfigMaps(namespace), namespace: namespace}
}

// objectName is a valid name for any key.
func objectName(kind vsphere.RecordKind, key string) string {
	sum := sha256.Sum256([]byte(key))
	return fmt.Sprintf("berth-%s-%x", kind, sum[:16])
}

func (c *ConfigMaps) failure(name string, err error) error {
	return fmt.Errorf("ConfigMap %s/%s: %w", c.namespace, name, err)
}

func (c *ConfigMaps) valueOf(kind vsphere.RecordKind, stored *corev1.ConfigMap) (string, error) {
	if found := stored.Data[versionField]; found != version {
		return "", c.failure(stored.Name, fmt.Errorf("it has format version %.16q, and this Berth reads %q; run the Berth that wrote it", found, version))
	}
	if stored.Data[valueField] == "" || stored.Name != objectName(kind, stored.Data[keyField]) {
		return "", c.failure(stored.Name, fmt.Errorf("its %s or %s was changed; restore it from a backup, or delete it", keyField, valueField))
	}
	return stored.Data[valueField], nil
}

// Get returns the value of a key, or "" if it has none.
func (c *ConfigMaps) Get(ctx context.Context, kind vsphere.RecordKind, key string) (string, error) {
	name := objectName(kind, key)
	stored, err := c.client.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return "", nil
	} else if err != nil {
		return "", c.failure(name, err)
	}
	return c.valueOf(kind, stored)
}

// Add stores a value unless the key has one, and returns the value in force.
func (c *ConfigMaps) Add(ctx context.Context, kind vsphere.RecordKind, key, value string) (string, error) {
	name := objectName(kind, key)
	for {
		_, err := c.client.Create(ctx, &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{kindLabel: string(kind)}},
			// So that nobody changes it by mistake.
			Immutable: new(true),
			Data:      map[string]string{versionField: version, keyField: key, valueField: value},
		}, metav1.CreateOptions{})
		if err == nil {
			return value, nil
		} else if !apierrors.IsAlreadyExists(err) {
			return "", c.failure(name, err)
		}
		// The earlier one may be deleted before it is read.
		if inForce, err := c.Get(ctx, kind, key); inForce != "" || err != nil {
			return inForce, err
		}
	}
}

// Delete succeeds if the key has no value.
func (c *ConfigMaps) Delete(ctx context.Context, kind vsphere.RecordKind, key string) error {
	name := objectName(kind, key)
	if err := c.client.Delete(ctx, name, metav1.DeleteOptions{}); err != nil && !apierrors.IsNotFound(err) {
		return c.failure(name, err)
	}
	return nil
}

// List returns the value of every key. It passes over a record that it cannot
// read, which then fails only the Get of its own key.
func (c *ConfigMaps) List(ctx context.Context, kind vsphere.RecordKind) (map[string]string, error) {
	values := map[string]string{}
	options := metav1.ListOptions{LabelSelector: kindLabel + "=" + string(kind), Limit: pageSize}
	for {
		page, err := c.client.List(ctx, options)
		if err != nil {
			return nil, fmt.Errorf("ConfigMaps in %s: %w", c.namespace, err)
		}
		for _, stored := range page.Items {
			if value, err := c.valueOf(kind, &stored); err == nil {
				values[stored.Data[keyField]] = value
			}
		}
		if options.Continue = page.Continue; options.Continue == "" {
			return values, nil
		}
	}
}
