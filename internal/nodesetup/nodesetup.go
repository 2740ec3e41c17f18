// Package nodesetup tells each node its topology and attach limit, and removes
// the start-up taint once the scheduler can see that limit.
package nodesetup

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/berth-csi/berth/internal/reconcile"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller"
)

const (
	workers = 8
	// refreshAfter is how long a change in a VM's foreign disks can go unnoticed.
	refreshAfter = 10 * time.Minute
	syncTimeout  = 2 * time.Minute
)

// Options configure Run. All are required.
type Options struct {
	Client kubernetes.Interface
	// Informers has its Node and CSINode informers running.
	Informers informers.SharedInformerFactory
	Cluster   controller.Cluster
	Backend   cloud.Backend
	Driver    string
	Events    record.EventRecorder
	Logger    *slog.Logger
}

type setup struct {
	Options
	queue workqueue.TypedRateLimitingInterface[string]

	mu       sync.Mutex
	readings map[string]reading
}

// Run serves the nodes until ctx ends.
func Run(ctx context.Context, options Options) error {
	s := &setup{
		Options:  options,
		queue:    workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](time.Second, 5*time.Minute)),
		readings: map[string]reading{},
	}
	if err := s.watch(ctx); err != nil {
		return err
	}
	reconcile.Drain(ctx, s.queue, workers, func(name string) {
		if err := s.sync(ctx, name); err == nil {
			s.queue.Forget(name)
		} else if ctx.Err() == nil {
			s.Logger.Warn("cannot set up a node", "node", name, "error", err)
			s.queue.AddRateLimited(name)
		}
	})
	return nil
}

func (s *setup) watch(ctx context.Context) error {
	return errors.Join(
		reconcile.Watch(ctx, s.Informers.Storage().V1().CSINodes().TypedInformer(),
			reconcile.OnChange(func(node *storagev1.CSINode) { s.queue.Add(node.Name) })),
		reconcile.Watch(ctx, s.Informers.Core().V1().Nodes().TypedInformer(), cache.TypedResourceEventHandlerFuncs[*corev1.Node]{
			AddFunc: func(node *corev1.Node) { s.queue.Add(node.Name) },
			UpdateFunc: func(before, after *corev1.Node) {
				// Status updates come often, and would cut every back-off short.
				if s.stateOf(before) != s.stateOf(after) {
					s.queue.Add(after.Name)
				}
			},
		}),
	)
}

// scheduleRefresh also lets the reading of a deleted node be forgotten.
func (s *setup) scheduleRefresh(name string) {
	s.queue.AddAfter(name, wait.Jitter(refreshAfter, 0.5))
}
