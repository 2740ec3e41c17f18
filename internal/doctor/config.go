package doctor

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/berth-csi/berth/internal/kube"
	"github.com/berth-csi/berth/pkg/cloud"
)

const logoutTimeout = 10 * time.Second

// errElsewhere means that the controller may well have what this process lacks.
var errElsewhere = errors.New("the cloud config is out of reach")

// connect opens the back end, or says why the cloud is skipped.
func (e *exam) connect(ctx context.Context, client kubernetes.Interface) (disconnect func()) {
	e.cloud = &cloudReader{onLoss: e.cloudLost}
	if e.options.SkipCloud {
		e.skipCloud(errors.New("--skip-cloud is set"))
		return func() {}
	}
	var copies fileCopies
	backend, err := e.open(ctx, client, &copies)
	if err != nil {
		excused := errors.Is(err, errElsewhere) || apierrors.IsForbidden(err) || (errors.Is(err, os.ErrNotExist) && e.isRemote())
		if !excused {
			e.add(fromError(CheckCloudConfig, "cloud config", err, "correct the cloud config"))
		}
		e.skipCloud(err)
		return copies.remove
	}
	e.cloud.backend = backend
	return func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), logoutTimeout)
		defer cancel()
		_ = backend.Close(ctx) // A session that is left behind expires.
		copies.remove()
	}
}

func (e *exam) open(ctx context.Context, client kubernetes.Interface, copies *fileCopies) (_ cloud.Backend, err error) {
	connection := Connection{Cloud: e.platform.name, API: e.options.API, Namespace: cmp.Or(e.options.PodNamespace, metav1.NamespaceDefault)}
	connection.Secrets, connection.Cluster, connection.Logger = kube.Secrets(client), e.options.ClusterID, slog.New(slog.DiscardHandler)
	connection.Observe = e.cloud.observe
	if e.install != nil {
		connection.Namespace, connection.Cluster = e.install.Namespace, cmp.Or(connection.Cluster, e.install.clusterID)
	}
	if connection.Config, err = e.findConfig(ctx, connection.Secrets, copies); err != nil {
		return nil, err
	}
	if e.isRemote() && e.install.logsInAsItsPod(ctx, connection.Config) {
		return nil, fmt.Errorf("%w: the controller logs in with an identity or a variable of its pod; %s", errElsewhere, e.install.runInPod())
	}
	if connection.Cluster == "" {
		if connection.Cluster, err = kube.ClusterID(ctx, client); err != nil {
			return nil, err
		}
	}
	return e.options.Open(ctx, connection)
}

var podIdentity = regexp.MustCompile(`(?i)(useManagedIdentityExtension|useFederatedWorkloadIdentityExtension)"?\s*:\s*"?true`)

// logsInAsItsPod is true if the config, used elsewhere, would log in as someone else or not at all.
func (i *install) logsInAsItsPod(ctx context.Context, config cloud.ConfigSource) bool {
	text, _ := config.Read(ctx) // The back end reports a config that cannot be read.
	return podIdentity.Match(text) || slices.ContainsFunc(i.container.Env, func(variable corev1.EnvVar) bool {
		return strings.HasPrefix(variable.Name, "AZURE_") || strings.HasPrefix(variable.Name, "VSPHERE_")
	})
}

func (i *install) runInPod() string {
	return fmt.Sprintf("pass --cloud-config FILE, or run the command after: kubectl -n %s exec deploy/%s --", i.Namespace, i.Name)
}

// isRemote is true if the controller's config is tried from outside its pod,
// where the cloud, a file or a managed identity may be out of reach.
func (e *exam) isRemote() bool {
	return e.options.ConfigFile == "" && e.install != nil && e.install.Namespace != e.options.PodNamespace
}

func (e *exam) findConfig(ctx context.Context, secrets cloud.SecretReader, copies *fileCopies) (cloud.ConfigSource, error) {
	switch {
	case e.options.ConfigFile != "":
		return cloud.ConfigFile(e.options.ConfigFile), nil
	case e.install == nil:
		return cloud.ConfigSource{}, fmt.Errorf("%w: found no install of Berth; pass --cloud-config FILE", errElsewhere)
	case e.install.configFile == "" && e.platform.name == "azure":
		namespace, name, _ := strings.Cut(e.install.configSecret, "/")
		return kube.ConfigInSecret(secrets, namespace, name, "cloud-config"), nil
	}
	if _, err := os.Stat(e.install.configFile); err == nil && !e.isRemote() {
		return cloud.ConfigFile(e.install.configFile), nil
	}
	directory, key := path.Split(e.install.configFile)
	name := e.install.secretAt(directory)
	if name == "" {
		return cloud.ConfigSource{}, fmt.Errorf("%w: the controller does not mount it from a Secret; %s", errElsewhere, e.install.runInPod())
	}
	source := cloud.ConfigSource{Name: "Secret " + e.install.Namespace + "/" + name}
	files, err := secrets(ctx, e.install.Namespace, name)
	if apierrors.IsForbidden(err) {
		return source, fmt.Errorf("%w; %s", err, e.install.runInPod())
	} else if _, found := files[key]; !found {
		return source, fmt.Errorf("cannot read the key %s of %s: %w; put the cloud config there", key, source.Name, cmp.Or(err, errors.New("no such key")))
	}
	text, err := copies.localise(files[key], directory, files)
	source.Read = func(context.Context) ([]byte, error) { return text, nil }
	return source, err
}

// secretAt names the Secret that the controller has mounted, whole, at a directory.
func (i *install) secretAt(directory string) string {
	for _, mount := range i.container.VolumeMounts {
		for _, volume := range i.Spec.Template.Spec.Volumes {
			if volume.Name == mount.Name && volume.Secret != nil && path.Clean(mount.MountPath) == path.Clean(directory) {
				return volume.Secret.SecretName
			}
		}
	}
	return ""
}

// fileCopies are the files, such as a CA's, that a config names by their path in
// the controller's pod. They are in a directory that only this user can read.
type fileCopies struct{ directory string }

// localise copies those of a Secret's files that the config names, and points it at the copies.
func (c *fileCopies) localise(config []byte, mountedAt string, files map[string][]byte) (_ []byte, err error) {
	var paths []string
	for key, content := range files {
		if !bytes.Contains(config, []byte(mountedAt+key)) {
			continue
		}
		if c.directory == "" {
			if c.directory, err = os.MkdirTemp("", "berth-config-"); err != nil {
				return nil, fmt.Errorf("%w: %w; set TMPDIR to a directory that can be written", errElsewhere, err)
			}
		}
		local := filepath.Join(c.directory, filepath.Base(key))
		if err := os.WriteFile(local, content, 0o600); err != nil {
			return nil, err
		}
		paths = append(paths, mountedAt+key, filepath.ToSlash(local))
	}
	return []byte(strings.NewReplacer(paths...).Replace(string(config))), nil
}

func (c *fileCopies) remove() { _ = os.RemoveAll(c.directory) } // It does nothing for "".
