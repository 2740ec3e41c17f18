package cases

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/active"
	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller"
)

var serial atomic.Int64

// cluster is a lab's share of the API server. Its own driver name keeps it apart.
type cluster struct {
	*apiserver.Server
	lab    *lab
	driver string
}

// withKubernetes makes the lab's next controller one with an API server.
func (l *lab) withKubernetes() *cluster {
	l.cluster = &cluster{apiserver.Shared(l.t), l, fmt.Sprintf("lab-%d.berth.test", serial.Add(1))}
	return l.cluster
}

func (c *cluster) candidate(ctx context.Context, running *sync.WaitGroup, backend cloud.Backend, logger *slog.Logger) *active.Candidate {
	candidate, err := active.New(active.Options{
		Config: c.Config, Client: c.Client, Namespace: metav1.NamespaceDefault, Driver: c.driver, Backend: backend, Logger: logger,
	})
	must(c.lab.t, err)
	running.Go(func() {
		if err := candidate.Run(ctx, ctx.Done()); err != nil {
			c.lab.t.Error(err)
		}
	})
	return candidate
}

func (c *cluster) lead(ctx context.Context, running *sync.WaitGroup, backend cloud.Backend, logger *slog.Logger) controller.Cluster {
	candidate := c.candidate(ctx, running, backend, logger)
	testenv.Eventually(c.lab.t, func() error {
		if !candidate.IsActive() {
			return errors.New("the controller is not active")
		}
		return nil
	})
	return candidate.Cluster()
}

func (c *cluster) nodeName(vm sim.VM) string { return vm.Name + "." + c.driver }

// join adds a tainted Node without a providerID, whose plugin has registered.
func (c *cluster) join(vm sim.VM, ready corev1.ConditionStatus, inUse ...rig.Volume) {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: c.nodeName(vm), Labels: vm.Topology}}
	node.Spec.Taints = []corev1.Taint{
		{Key: nodefacts.StartupTaint(c.driver), Effect: corev1.TaintEffectNoSchedule},
		{Key: "example.com/other", Effect: corev1.TaintEffectNoSchedule},
	}
	node.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: ready}}
	for _, volume := range inUse {
		node.Status.VolumesInUse = append(node.Status.VolumesInUse, corev1.UniqueVolumeName("kubernetes.io/csi/"+c.driver+"^"+string(volume.ID)))
	}
	_, err := c.Client.CoreV1().Nodes().Create(c.lab.ctx, node, metav1.CreateOptions{})
	must(c.lab.t, err)
	c.register(vm, storagev1.CSINodeDriver{})
}

// register writes the VM's CSINode anew, as kubelet would.
func (c *cluster) register(vm sim.VM, entry storagev1.CSINodeDriver) {
	entry.Name, entry.NodeID = c.driver, string(vm.NodeID)
	csiNodes := c.Client.StorageV1().CSINodes()
	_ = csiNodes.Delete(c.lab.ctx, c.nodeName(vm), metav1.DeleteOptions{}) // There is none the first time.
	_, err := csiNodes.Create(c.lab.ctx, &storagev1.CSINode{
		ObjectMeta: metav1.ObjectMeta{Name: c.nodeName(vm)},
		Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{entry}},
	}, metav1.CreateOptions{})
	must(c.lab.t, err)
}

func (c *cluster) node(vm sim.VM) *corev1.Node {
	node, err := c.Client.CoreV1().Nodes().Get(c.lab.ctx, c.nodeName(vm), metav1.GetOptions{})
	must(c.lab.t, err)
	return node
}

// record adds a PV for the volume, and a VolumeAttachment that says it is in that slot.
func (c *cluster) record(volume rig.Volume, vm sim.VM, slot cloud.PublishContext) {
	meta := metav1.ObjectMeta{Name: fmt.Sprint("volume-", serial.Add(1))}
	_, err := c.Client.CoreV1().PersistentVolumes().Create(c.lab.ctx, &corev1.PersistentVolume{ObjectMeta: meta, Spec: corev1.PersistentVolumeSpec{
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Capacity:    corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
		PersistentVolumeSource: corev1.PersistentVolumeSource{
			CSI: &corev1.CSIPersistentVolumeSource{Driver: c.driver, VolumeHandle: string(volume.ID)},
		},
	}}, metav1.CreateOptions{})
	must(c.lab.t, err)
	attachments := c.Client.StorageV1().VolumeAttachments()
	attachment, err := attachments.Create(c.lab.ctx, &storagev1.VolumeAttachment{ObjectMeta: meta, Spec: storagev1.VolumeAttachmentSpec{
		Attacher: c.driver, NodeName: c.nodeName(vm), Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &meta.Name},
	}}, metav1.CreateOptions{})
	must(c.lab.t, err)
	attachment.Status = storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: slot}
	_, err = attachments.UpdateStatus(c.lab.ctx, attachment, metav1.UpdateOptions{})
	must(c.lab.t, err)
}
