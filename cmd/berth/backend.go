package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth-csi/berth/internal/kube"
	"github.com/berth-csi/berth/internal/records"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

const (
	defaultConfigSecret = "kube-system/azure-cloud-provider"
	configSecretKey     = "cloud-config"
	logoutTimeout       = 5 * time.Second
)

// backendSettings say which back end to open. Only kind is required.
type backendSettings struct {
	kind cloudKind
	// options gets its Config, Secrets and Cluster from open, where they are unset.
	options                  cloud.Options
	configFile, configSecret string
	forceDetachAfter         time.Duration
	// visitor is true for a command that runs beside the controller.
	visitor bool

	// api and client are nil without an API server.
	api    *rest.Config
	client kubernetes.Interface
	// namespace holds the vSphere records.
	namespace string
}

// open reads the cloud config, and makes no call to the cloud.
func (s backendSettings) open(ctx context.Context) (_ cloud.Backend, err error) {
	if s.client != nil {
		s.options.Secrets = kube.Secrets(s.client)
	}
	if s.client != nil && s.options.Cluster == "" {
		if s.options.Cluster, err = kube.ClusterID(ctx, s.client); err != nil {
			return nil, err
		}
	}
	if s.options.Config.Read == nil {
		if s.options.Config, err = s.findConfig(ctx); err != nil {
			return nil, err
		}
	}
	if s.kind == cloudAzure {
		return azure.New(ctx, azure.Options{Options: s.options, ForceDetachAfter: s.forceDetachAfter})
	}
	return s.openVSphere(ctx)
}

func (s backendSettings) openVSphere(ctx context.Context) (_ cloud.Backend, err error) {
	if s.forceDetachAfter != 0 {
		return nil, errors.New("vSphere has no forced detach; remove --force-detach-after")
	}
	options := vsphere.Options{Options: s.options, Visitor: s.visitor}
	if s.client != nil {
		options.Records = records.NewConfigMaps(s.client, s.namespace)
		if options.Migrations, err = records.NewMigrations(s.api); err != nil {
			return nil, err
		}
	}
	return vsphere.New(ctx, options)
}

// findConfig returns the file that was named, or else looks where the official driver does.
func (s backendSettings) findConfig(ctx context.Context) (cloud.ConfigSource, error) {
	switch {
	case s.configFile != "":
		return cloud.ConfigFile(s.configFile), nil
	case s.kind == cloudVSphere:
		return cloud.ConfigFile(cmp.Or(os.Getenv("VSPHERE_CSI_CONFIG"), "/etc/cloud/csi-vsphere.conf")), nil
	case s.options.Secrets != nil && s.configSecret != "":
		namespace, name, ok := strings.Cut(s.configSecret, "/")
		if !ok || namespace == "" || name == "" {
			return cloud.ConfigSource{}, fmt.Errorf("--cloud-config-secret %q is not of the form NAMESPACE/NAME", s.configSecret)
		}
		secret := kube.ConfigInSecret(s.options.Secrets, namespace, name, configSecretKey)
		if _, err := secret.Read(ctx); !apierrors.IsNotFound(err) || s.configSecret != defaultConfigSecret {
			return secret, nil
		}
	}
	return cloud.ConfigFile(cmp.Or(os.Getenv("AZURE_CREDENTIAL_FILE"), "/etc/kubernetes/azure.json")), nil
}

func closeBackend(backend cloud.Backend) {
	ctx, cancel := context.WithTimeout(context.Background(), logoutTimeout)
	defer cancel()
	if err := backend.Close(ctx); err != nil {
		slog.Warn("cannot log out of the cloud", "error", err)
	}
}
