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
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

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
	if err := s.watch(); err != nil {
		return err
	}
	context.AfterFunc(ctx, s.queue.ShutDown)
	var running sync.WaitGroup
	for range workers {
		running.Go(func() { s.work(ctx) })
	}
	running.Wait()
	return nil
}

func (s *setup) watch() error {
	enqueue := func(object any) {
		if name, err := cache.DeletionHandlingMetaNamespaceKeyFunc(object); err == nil {
			s.queue.Add(name)
		}
	}
	_, csiNodesErr := s.Informers.Storage().V1().CSINodes().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: enqueue, UpdateFunc: func(_, object any) { enqueue(object) }, DeleteFunc: enqueue,
	})
	_, nodesErr := s.Informers.Core().V1().Nodes().Informer().AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: enqueue,
		UpdateFunc: func(before, after any) {
			// Status updates come often, and would cut every back-off short.
			if s.stateOf(before.(*corev1.Node)) != s.stateOf(after.(*corev1.Node)) {
				enqueue(after)
			}
		},
	})
	return errors.Join(csiNodesErr, nodesErr)
}

func (s *setup) work(ctx context.Context) {
	for {
		name, stopped := s.queue.Get()
		if stopped {
			return
		}
		if err := s.sync(ctx, name); err == nil {
			s.queue.Forget(name)
		} else if ctx.Err() == nil {
			s.Logger.Warn("cannot set up a node", "node", name, "error", err)
			s.queue.AddRateLimited(name)
		}
		s.queue.Done(name)
	}
}

func (s *setup) scheduleRefresh(name string) {
	s.queue.AddAfter(name, wait.Jitter(refreshAfter, 0.5))
}
