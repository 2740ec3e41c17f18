// Package binder rescues claims that wait for a first consumer which never comes:
// their pod has a node, but got it from spec.nodeName or from a scheduler that
// does no volume binding. It names that node on the claim, as the scheduler would.
package binder

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/component-helpers/storage/volume"

	"github.com/berth-csi/berth/internal/reconcile"
)

// A claim that cannot be rescued is looked at again, since labels and PVs change.
const recheckFirst, recheckMax = time.Second, time.Minute

// Options are the binder's settings. Metrics and Logger may be nil.
type Options struct {
	Client kubernetes.Interface
	// Informers is started by the caller, after New. Its informers of pods and claims
	// are the binder's alone, and its transform calls Trim.
	Informers informers.SharedInformerFactory
	Driver    string
	Metrics   prometheus.Registerer
	Logger    *slog.Logger
}

// Binder holds the caches, which a standby keeps warm.
type Binder struct {
	options Options
	pods    cache.TypedSharedIndexInformer[*placedPod]
	claims  corelisters.PersistentVolumeClaimLister
	pvs     corelisters.PersistentVolumeLister
	classes storagelisters.StorageClassLister
	rescued prometheus.Counter
}

// New adds the binder's informers to the factory.
func New(options Options) *Binder {
	options.Logger = cmp.Or(options.Logger, slog.Default())
	options.Informers.InformerFor(&corev1.PersistentVolumeClaim{}, newUnboundClaimInformer)
	core := options.Informers.Core().V1()
	return &Binder{
		options: options,
		pods:    cache.NewTypedSharedIndexInformer[*placedPod](options.Informers.InformerFor(&corev1.Pod{}, newPlacedPodInformer)),
		claims:  core.PersistentVolumeClaims().Lister(),
		pvs:     core.PersistentVolumes().Lister(),
		classes: options.Informers.Storage().V1().StorageClasses().Lister(),
		rescued: promauto.With(options.Metrics).NewCounter(prometheus.CounterOpts{
			Name: "berth_claims_rescued_total", Help: "Times that a waiting claim was given its pod's node.",
		}),
	}
}

// Run rescues claims until ctx ends. The informers must have synced.
func (b *Binder) Run(ctx context.Context, events record.EventRecorder) error {
	r := &rescuer{
		Binder: b, events: events, choices: map[string]choice{},
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](recheckFirst, recheckMax)),
	}
	defer r.queue.ShutDown()
	claimHandler := reconcile.OnChange(r.claimChanged)
	claimHandler.DeleteFunc = func(claim cache.DeletedObject[*corev1.PersistentVolumeClaim]) { r.queue.Add(claim.GetKey()) }
	if err := errors.Join(
		reconcile.Watch(ctx, b.options.Informers.Core().V1().PersistentVolumeClaims().TypedInformer(), claimHandler),
		reconcile.Watch(ctx, b.pods, reconcile.OnChange(r.podChanged)),
		reconcile.Watch(ctx, b.options.Informers.Storage().V1().StorageClasses().TypedInformer(), reconcile.OnChange(r.classChanged)),
	); err != nil {
		return err
	}
	reconcile.Drain(ctx, r.queue, 1, func(key string) { r.handle(ctx, key) })
	return nil
}

func (r *rescuer) claimChanged(claim *corev1.PersistentVolumeClaim) {
	r.queue.Add(cache.MetaObjectToName(claim).String())
}

func (r *rescuer) podChanged(pod *placedPod) {
	for _, claim := range pod.claims {
		r.queue.Add(cache.NewObjectName(pod.Namespace, claim.name).String())
	}
}

func (r *rescuer) classChanged(class *storagev1.StorageClass) {
	claims, _ := r.claims.List(labels.Everything()) // Reading a cache cannot fail.
	for _, claim := range claims {
		if volume.GetPersistentVolumeClaimClass(claim) == class.Name {
			r.claimChanged(claim)
		}
	}
}
