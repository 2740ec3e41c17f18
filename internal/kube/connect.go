// Package kube connects to the Kubernetes API.
package kube

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/berth-csi/berth/internal/version"
	"github.com/berth-csi/berth/pkg/cloud"
)

// ErrNoAPI means that no kubeconfig was given and the process is not in a pod.
var ErrNoAPI = errors.New("no Kubernetes API: pass --kubeconfig, or run in a pod")

// Config returns the connection in a kubeconfig file, or else the pod's own.
func Config(kubeconfig string) (*rest.Config, error) {
	config, err := rest.InClusterConfig()
	if kubeconfig != "" {
		config, err = clientcmd.BuildConfigFromFlags("", kubeconfig)
	}
	if errors.Is(err, rest.ErrNotInCluster) {
		return nil, ErrNoAPI
	} else if err != nil {
		return nil, fmt.Errorf("cannot load the Kubernetes connection: %w; check --kubeconfig", err)
	}
	config.UserAgent = "berth/" + version.String()
	config.QPS, config.Burst = 200, 400
	return config, nil
}

// Namespace is where this process keeps its Leases and records. It is found as
// the stock sidecars find theirs, so that both take the same Lease.
func Namespace() string {
	if namespace := os.Getenv("POD_NAMESPACE"); namespace != "" {
		return namespace
	}
	text, _ := os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace") // Absent outside a pod.
	if namespace := strings.TrimSpace(string(text)); namespace != "" {
		return namespace
	}
	return metav1.NamespaceDefault
}

// Secrets reads Secrets live, so that a rotation is seen at once.
func Secrets(client kubernetes.Interface) cloud.SecretReader {
	return func(ctx context.Context, namespace, name string) (map[string][]byte, error) {
		secret, err := client.CoreV1().Secrets(namespace).Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return nil, err
		}
		return secret.Data, nil
	}
}
