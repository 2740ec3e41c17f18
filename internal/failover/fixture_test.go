package failover

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
)

func TestMain(m *testing.M) { apiserver.Main(m) }

const driver = "berth.example.com"

var quickPace = pace{confirm: 50 * time.Millisecond, early: 100 * time.Millisecond, late: 100 * time.Millisecond}

// cluster has a ready Node for each VM of a simulated cloud. Failover looks at
// every Node, so these tests run one at a time, and each removes its own.
type cluster struct {
	*testing.T
	api     *apiserver.Server
	cloud   sim.Cloud
	backend cloud.Backend
	nodes   []node
	metrics *prometheus.Registry
}

type node struct {
	*corev1.Node
	vm sim.VM
}

func onBothClouds(t *testing.T, vms int, test func(*cluster)) {
	for _, kind := range clouds.All() {
		t.Run(kind.Name, func(t *testing.T) {
			c := &cluster{T: t, api: apiserver.Shared(t), metrics: prometheus.NewRegistry()}
			c.open(kind, vms)
			t.Cleanup(func() {
				c.check(c.api.Client.CoreV1().Nodes().DeleteCollection(context.Background(), metav1.DeleteOptions{}, metav1.ListOptions{}))
			})
			for _, vm := range c.cloud.VMs() {
				c.nodes = append(c.nodes, c.join(vm))
			}
			test(c)
		})
	}
}

func (c *cluster) open(kind clouds.Kind, vms int) {
	var err error
	c.cloud, err = kind.Start(sim.Options{Dir: c.TempDir(), VMs: vms, Speedup: 1000})
	c.check(err)
	c.Cleanup(func() { c.check(c.cloud.Close()) })
	c.backend, err = kind.Open(c.Context(), cloud.Options{Config: cloud.ConfigFile(c.cloud.ConfigFile())})
	c.check(err)
	c.Cleanup(func() { c.check(c.backend.Close(context.Background())) })
}

func (c *cluster) check(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *cluster) join(vm sim.VM) node {
	meta := metav1.ObjectMeta{Name: apiserver.UniqueName("node")}
	apiserver.Create(c, c.api.Client.StorageV1().CSINodes(), &storagev1.CSINode{
		ObjectMeta: meta, Spec: storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: driver, NodeID: string(vm.NodeID)}}},
	})
	n := node{apiserver.Create(c, c.api.Client.CoreV1().Nodes(), &corev1.Node{ObjectMeta: meta}), vm}
	c.setReady(n, corev1.ConditionTrue)
	return n
}

func (c *cluster) start(maxNodes int) {
	client := kubernetes.NewForConfigOrDie(c.api.ConfigWith(c,
		apiserver.Rule("", "nodes", "get list watch update"),
		apiserver.Rule("", "persistentvolumes", "list watch"),
		apiserver.Rule("storage.k8s.io", "csinodes volumeattachments", "list watch"),
		apiserver.Rule("", "events", "create patch"),
	))
	factory := informers.NewSharedInformerFactory(client, 0)
	factory.Core().V1().Nodes().Informer()
	factory.Core().V1().PersistentVolumes().Informer()
	factory.Storage().V1().CSINodes().Informer()
	factory.Storage().V1().VolumeAttachments().Informer()
	factory.Start(c.Context().Done())
	result := make(chan error)
	go func() {
		result <- run(c.Context(), Options{
			Client: client, Informers: factory, Backend: c.backend, Driver: driver, MaxNodes: maxNodes,
			Metrics: c.metrics, Logger: slog.New(slog.NewTextHandler(c.Output(), nil)),
		}, quickPace)
	}()
	c.Cleanup(func() { c.check(<-result) })
}

func (c *cluster) live(n node) *corev1.Node {
	live, err := c.api.Client.CoreV1().Nodes().Get(c.Context(), n.Name, metav1.GetOptions{})
	c.check(err)
	return live
}

func (c *cluster) update(n node, change func(*corev1.Node), write func(context.Context, *corev1.Node, metav1.UpdateOptions) (*corev1.Node, error)) {
	c.check(retry.RetryOnConflict(retry.DefaultRetry, func() error {
		live := c.live(n)
		change(live)
		_, err := write(c.Context(), live, metav1.UpdateOptions{})
		return err
	}))
}

func (c *cluster) edit(n node, change func(*corev1.Node)) {
	c.update(n, change, c.api.Client.CoreV1().Nodes().Update)
}

func (c *cluster) report(n node, change func(*corev1.NodeStatus)) {
	c.update(n, func(live *corev1.Node) { change(&live.Status) }, c.api.Client.CoreV1().Nodes().UpdateStatus)
}

func (c *cluster) setReady(n node, ready corev1.ConditionStatus) {
	c.report(n, func(status *corev1.NodeStatus) {
		status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready, LastTransitionTime: metav1.Now()}}
	})
}

func (c *cluster) powerOff(n node) {
	c.check(c.cloud.SetPower(n.vm.ID, cloud.PoweredOff))
	c.setReady(n, corev1.ConditionUnknown)
}

// attachDisk gives the node a disk in the cloud and in Kubernetes, and returns the
// name of its VolumeAttachment.
func (c *cluster) attachDisk(n node) string {
	name := apiserver.UniqueName("disk")
	disk, err := c.cloud.CreateDisk(name, 1<<30, n.vm.ID)
	c.check(err)
	c.check(c.cloud.Attach(disk.ID, n.vm.ID))
	apiserver.Create(c, c.api.Client.CoreV1().PersistentVolumes(), &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PersistentVolumeSpec{
			Capacity:               corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
			AccessModes:            []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
			PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: string(disk.ID)}},
		},
	})
	attachments := c.api.Client.StorageV1().VolumeAttachments()
	va := apiserver.Create(c, attachments, &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{volumesource.NodeIDAnnotation: string(n.vm.NodeID)}},
		Spec:       storagev1.VolumeAttachmentSpec{Attacher: driver, NodeName: n.Name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &name}},
	})
	va.Status.Attached = true
	_, err = attachments.UpdateStatus(c.Context(), va, metav1.UpdateOptions{})
	c.check(err)
	return name
}

func (c *cluster) taints(n node) (taints []string) {
	for _, taint := range c.live(n).Spec.Taints {
		taints = append(taints, taint.ToString())
	}
	return taints
}

func (c *cluster) checks() (total float64) {
	families, err := c.metrics.Gather()
	c.check(err)
	for _, family := range families {
		for _, series := range family.GetMetric() {
			if family.GetName() == "berth_failover_checks_total" {
				total += series.GetCounter().GetValue()
			}
		}
	}
	return total
}

// spared checks that the nodes have no taint after enough readings to have got one.
func (c *cluster) spared(nodes ...node) {
	c.Helper()
	enough := c.checks() + float64(3*len(nodes))
	testenv.Eventually(c, func() error {
		for _, n := range nodes {
			if taints := c.taints(n); len(taints) > 0 {
				c.Fatalf("%s has taints %v", n.Name, taints)
			}
		}
		if got := c.checks(); got < enough {
			return fmt.Errorf("%v readings of %v", got, enough)
		}
		return nil
	})
}
