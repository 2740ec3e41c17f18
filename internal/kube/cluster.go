package kube

import (
	"context"
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/berth-csi/berth/pkg/cloud"
)

// ClusterID returns the UID of the kube-system Namespace, which lasts as long as
// the cluster does and is shared with no other.
func ClusterID(ctx context.Context, client kubernetes.Interface) (cloud.ClusterID, error) {
	namespace, err := client.CoreV1().Namespaces().Get(ctx, metav1.NamespaceSystem, metav1.GetOptions{})
	if err != nil {
		return "", fmt.Errorf("cannot read the cluster's ID: %w; check the connection to the API server, or pass --cluster-id", err)
	}
	return cloud.ClusterID(namespace.UID), nil
}

// ConfigInSecret is the cloud config under one key of a Secret.
func ConfigInSecret(secrets cloud.SecretReader, namespace, name, key string) cloud.ConfigSource {
	return cloud.ConfigSource{
		Name: fmt.Sprintf("Secret %s/%s", namespace, name),
		Read: func(ctx context.Context) ([]byte, error) {
			data, err := secrets(ctx, namespace, name)
			if _, ok := data[key]; err == nil && !ok {
				return nil, fmt.Errorf("it has no key %q", key)
			}
			return data[key], err
		},
	}
}
