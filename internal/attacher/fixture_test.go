package attacher

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/berth-csi/berth/internal/server"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

func TestMain(m *testing.M) { apiserver.Main(m) }

// cluster is one test's part of the shared API server: a driver name and a node.
type cluster struct {
	*testing.T
	api    *apiserver.Server
	client kubernetes.Interface
	driver string
	node   string
}

func newCluster(t *testing.T) *cluster {
	t.Parallel()
	api := apiserver.Shared(t)
	return &cluster{t, api, api.Client, apiserver.UniqueName("driver") + ".example.com", apiserver.UniqueName("node")}
}

// replica is a controller pod: a driver, and the attacher beside it.
type replica struct {
	*scriptedDriver
	options  Options
	registry *prometheus.Registry
	ready    atomic.Bool
	writes   atomic.Int64
	stop     func()
}

// start runs a replica with the rights that docs/attacher.md lists.
func (c *cluster) start(adjust ...func(*replica)) *replica {
	r := c.serve(adjust...)
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error)
	go func() { result <- Run(ctx, r.options) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-result; err != nil {
			c.Errorf("the attacher failed: %v", err)
		}
	})
	c.Cleanup(r.stop)
	return r
}

// serve runs only the replica's driver.
func (c *cluster) serve(adjust ...func(*replica)) *replica {
	dir, err := os.MkdirTemp("", "csi") // TempDir can be too long for a socket.
	c.check(err)
	c.Cleanup(func() { os.RemoveAll(dir) })
	r := &replica{scriptedDriver: newScriptedDriver(), registry: prometheus.NewRegistry()}
	r.ready.Store(true)
	config := c.api.ConfigWith(c,
		apiserver.Rule("", "persistentvolumes", "list watch patch"),
		apiserver.Rule("storage.k8s.io", "volumeattachments", "get list watch patch"),
		apiserver.Rule("storage.k8s.io", "volumeattachments/status", "patch"),
		apiserver.Rule("storage.k8s.io", "csinodes storageclasses", "list watch"),
		apiserver.Rule("", "pods", "list watch"),
		apiserver.Rule("", "events", "create patch"),
		apiserver.Rule("", "persistentvolumeclaims", "list watch patch"),
		apiserver.Rule("", "nodes secrets", "get"),
		apiserver.Rule("coordination.k8s.io", "leases", "get create update"),
	)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return writeCounter{next, &r.writes} })
	r.options = Options{
		Config: config, Address: "unix://" + filepath.Join(dir, "csi.sock"), Namespace: metav1.NamespaceDefault,
		Metrics: r.registry, Logger: slog.New(slog.NewTextHandler(c.Output(), nil)),
	}
	for _, change := range adjust {
		change(r)
	}
	listener, err := server.Listen(r.options.Address)
	c.check(err)
	plugin := server.CSI{Identity: server.Identity{Driver: c.driver, Ready: r.ready.Load}, Controller: r, Logger: slog.New(slog.DiscardHandler)}
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- plugin.Serve(ctx, listener) }()
	c.Cleanup(func() { cancel(); c.check(<-served) })
	return r
}

type writeCounter struct {
	next  http.RoundTripper
	count *atomic.Int64
}

func (w writeCounter) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method != http.MethodGet && !strings.Contains(request.URL.Path, "/leases") {
		w.count.Add(1)
	}
	return w.next.RoundTrip(request)
}

func (c *cluster) check(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

// register gives the node a CSINode with that ID, in place of any that it has.
func (c *cluster) register(nodeID string) {
	c.unregister()
	apiserver.Create(c, c.client.StorageV1().CSINodes(), &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: c.node},
		Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: c.driver, NodeID: nodeID}}},
	})
}

func (c *cluster) unregister() {
	if err := c.client.StorageV1().CSINodes().Delete(c.Context(), c.node, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		c.check(err)
	}
}

var oneGiB = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}

func (c *cluster) volumeSpec(handle string) corev1.PersistentVolumeSpec {
	return corev1.PersistentVolumeSpec{
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		PersistentVolumeSource: corev1.PersistentVolumeSource{
			CSI: &corev1.CSIPersistentVolumeSource{Driver: c.driver, VolumeHandle: handle},
		},
	}
}

func (c *cluster) createPV(handle string, adjust ...func(*corev1.PersistentVolume)) string {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: apiserver.UniqueName("pv")}, Spec: c.volumeSpec(handle)}
	pv.Spec.Capacity = oneGiB
	for _, change := range adjust {
		change(pv)
	}
	return apiserver.Create(c, c.client.CoreV1().PersistentVolumes(), pv).Name
}

func (c *cluster) pv(name string) *corev1.PersistentVolume {
	pv, err := c.client.CoreV1().PersistentVolumes().Get(c.Context(), name, metav1.GetOptions{})
	c.check(err)
	return pv
}

func (c *cluster) deletePV(name string) {
	c.check(c.client.CoreV1().PersistentVolumes().Delete(c.Context(), name, metav1.DeleteOptions{}))
}

// ask creates a VolumeAttachment, as Kubernetes does, and returns its name.
func (c *cluster) ask(pv string, adjust ...func(*storagev1.VolumeAttachment)) string {
	va := &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: apiserver.UniqueName("csi")},
		Spec:       storagev1.VolumeAttachmentSpec{Attacher: c.driver, NodeName: c.node, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &pv}},
	}
	for _, change := range adjust {
		change(va)
	}
	return apiserver.Create(c, c.client.StorageV1().VolumeAttachments(), va).Name
}

func (c *cluster) withdraw(name string) {
	c.check(c.client.StorageV1().VolumeAttachments().Delete(c.Context(), name, metav1.DeleteOptions{}))
}

func (c *cluster) attachment(name string) *storagev1.VolumeAttachment {
	c.Helper()
	va, err := c.client.StorageV1().VolumeAttachments().Get(c.Context(), name, metav1.GetOptions{})
	c.check(err)
	return va
}

func (c *cluster) await(name string, holds func(storagev1.VolumeAttachmentStatus) bool) (va *storagev1.VolumeAttachment) {
	c.Helper()
	testenv.Eventually(c, func() error {
		if va = c.attachment(name); !holds(va.Status) {
			return fmt.Errorf("%s has status %v", name, &va.Status)
		}
		return nil
	})
	return va
}

func (c *cluster) awaitAttached(name string) *storagev1.VolumeAttachment {
	c.Helper()
	return c.await(name, func(s storagev1.VolumeAttachmentStatus) bool { return s.Attached })
}

func (c *cluster) awaitAttachError(name, text string) *storagev1.VolumeError {
	c.Helper()
	return c.await(name, func(s storagev1.VolumeAttachmentStatus) bool {
		return s.AttachError != nil && strings.Contains(s.AttachError.Message, text)
	}).Status.AttachError
}

func (c *cluster) awaitGone(name string) {
	c.Helper()
	c.until("the end of "+name, func() bool {
		_, err := c.client.StorageV1().VolumeAttachments().Get(c.Context(), name, metav1.GetOptions{})
		return apierrors.IsNotFound(err)
	})
}

func (c *cluster) until(what string, holds func() bool) {
	c.Helper()
	testenv.Eventually(c, func() error {
		if !holds() {
			return fmt.Errorf("no sign of %s", what)
		}
		return nil
	})
}

// metric adds up the gauges or counters of that name that have all the label values.
func (r *replica) metric(name string, values ...string) (sum float64) {
	families, _ := r.registry.Gather()
	for _, family := range families {
		for _, series := range family.GetMetric() {
			matches := family.GetName() == name
			for _, value := range values {
				matches = matches && strings.Contains(fmt.Sprint(series.GetLabel()), `"`+value+`"`)
			}
			if matches {
				sum += series.GetGauge().GetValue() + series.GetCounter().GetValue()
			}
		}
	}
	return sum
}
