package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

const apiWorkers = 16

// cluster is a stage whose VMs are nodes. A driver name of its own keeps it apart
// from the others on the API server.
type cluster struct {
	*stage
	api    *apiserver.Server
	driver string
}

func (t *trial) newCluster(ctx context.Context, kind clouds.Kind, options sim.Options) (*cluster, error) {
	api, err := t.apiServer(ctx)
	if err != nil {
		return nil, err
	}
	s, err := t.newStage(kind, options)
	if err != nil {
		return nil, err
	}
	c := &cluster{s, api, apiserver.UniqueName("bench") + ".example.com"}
	return c, inTurn(ctx, len(c.vms), apiWorkers, func(ctx context.Context, i int) error {
		name := metav1.ObjectMeta{Name: c.nodeName(i), Labels: map[string]string{c.driver: ""}}
		_, nodeErr := api.Client.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: name}, metav1.CreateOptions{})
		_, csiNodeErr := api.Client.StorageV1().CSINodes().Create(ctx, &storagev1.CSINode{
			ObjectMeta: name,
			Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: c.driver, NodeID: string(c.vms[i].NodeID)}}},
		}, metav1.CreateOptions{})
		return errors.Join(nodeErr, csiNodeErr)
	})
}

func (c *cluster) nodeName(i int) string { return c.vms[i].Name + "." + c.driver }

func (c *cluster) flags() []string {
	return []string{"--kubeconfig", c.api.Kubeconfig, "--driver-name", c.driver}
}

// start returns once a new controller has set up every node, so that it knows
// them all and has nothing left to do.
func (c *cluster) start(ctx context.Context) error {
	if err := c.startController(ctx, c.flags()...); err != nil {
		return err
	}
	return wait.PollUntilContextCancel(ctx, 500*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		nodes, err := c.api.Client.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: c.driver})
		if err != nil {
			return false, err
		}
		for _, node := range nodes.Items {
			if _, ok := nodefacts.Read(node.Annotations, c.driver); !ok {
				_, err := c.server.Usage() // Fails if the controller has ended.
				return false, err
			}
		}
		return true, nil
	})
}

// settle waits for the controller's background calls to end, and returns all since the last reset.
func (c *cluster) settle(ctx context.Context) (int, error) {
	for {
		before := c.cloud.Calls().Counts().Total()
		if err := sleep(ctx, c.sec(2.5)); err != nil || c.cloud.Calls().Counts().Total() == before {
			return before, err
		}
	}
}

func warmCreates(ctx context.Context, t *trial) (sample, error) {
	const fewNodes, limit = 3, 10
	few, fewInAll, err := createTrips(ctx, t, fewNodes)
	if err != nil {
		return nil, err
	}
	many, manyInAll, err := createTrips(ctx, t, t.manyNodes)
	return sample{
		count(fmt.Sprintf("with %d nodes", fewNodes), few).atMost(limit),
		count(fmt.Sprintf("with %d nodes", t.manyNodes), many).atMost(min(limit, float64(few))),
		count(fmt.Sprintf("and CNS, with %d nodes", fewNodes), fewInAll),
		count(fmt.Sprintf("and CNS, with %d nodes", t.manyNodes), manyInAll),
	}, err
}

// createTrips returns the median round trips of a create after the first: until
// its reply, and with the background work that follows.
func createTrips(ctx context.Context, t *trial, nodes int) (untilReply, inAll int, err error) {
	c, err := t.newCluster(ctx, clouds.VSphere(), sim.Options{VMs: nodes, DiskTime: t.sec(1)})
	if err != nil {
		return 0, 0, err
	}
	if err := c.start(ctx); err != nil {
		return 0, 0, err
	}
	var replies, totals []int
	for i := range 1 + usualRuns {
		spent, err := c.time(func() error {
			_, err := c.controller.Create(ctx, rig.Claim(apiserver.UniqueName(volumeName(i))))
			return err
		})
		total, settleErr := c.settle(ctx)
		if err := errors.Join(err, settleErr); err != nil {
			return 0, 0, err
		}
		replies, totals = append(replies, spent.calls.Total()), append(totals, total)
	}
	return median(replies[1:]), median(totals[1:]), nil
}

// idle counts the calls of a controller that is left alone, and of the listing
// that the attacher asks for once a minute. A page of a list is not a call per volume.
func idle(kind clouds.Kind) runFunc {
	return func(ctx context.Context, t *trial) (sample, error) {
		c, err := t.newCluster(ctx, kind, sim.Options{VMs: t.idleVMs})
		if err != nil {
			return nil, err
		}
		volumes, err := c.stock(ctx, t.idleVMs*disksPerVM)
		if err != nil {
			return nil, err
		}
		if err := errors.Join(c.attachByHand(volumes), c.addPVs(ctx, volumes)); err != nil {
			return nil, err
		}
		if err := c.start(ctx); err != nil {
			return nil, err
		}
		list := func() error { return c.listAttached(ctx, len(volumes)) }
		first, firstErr := c.time(list)
		alone, aloneErr := c.time(func() error { return sleep(ctx, t.sec(15)) })
		later, laterErr := c.time(list)
		return sample{
			count("calls in 15 s", alone.calls.Total()).atMost(0),
			count("calls for the first listing", first.calls.Total()),
			count("calls for a later listing", later.calls.Total()).atMost(float64(len(volumes)) / 50),
		}, errors.Join(firstErr, aloneErr, laterErr)
	}
}

func (c *cluster) addPVs(ctx context.Context, volumes []rig.Volume) error {
	return inTurn(ctx, len(volumes), apiWorkers, func(ctx context.Context, i int) error {
		_, err := c.api.Client.CoreV1().PersistentVolumes().Create(ctx, &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: apiserver.UniqueName("pv")},
			Spec: corev1.PersistentVolumeSpec{
				AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
				Capacity:    corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
				PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
					Driver: c.driver, VolumeHandle: string(volumes[i].ID), VolumeAttributes: volumes[i].Context,
				}},
			},
		}, metav1.CreateOptions{})
		return err
	})
}

func (c *cluster) listAttached(ctx context.Context, want int) error {
	attached := 0
	for request := new(csi.ListVolumesRequest); ; {
		page, err := c.controller.ListVolumes(ctx, request)
		if err != nil {
			return err
		}
		for _, entry := range page.GetEntries() {
			attached += len(entry.GetStatus().GetPublishedNodeIds())
		}
		if request.StartingToken = page.GetNextToken(); request.StartingToken == "" {
			break
		}
	}
	if attached != want {
		return fmt.Errorf("the listing has %d attachments, not %d", attached, want)
	}
	return nil
}
