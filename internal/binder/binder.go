// Package binder rescues claims that wait for a first consumer which never comes:
// their pod has a node, but got it from spec.nodeName or from a scheduler that
// does no volume binding. It names that node on the claim, as the scheduler would.
package binder

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/berth-csi/berth/internal/reconcile"
	"github.com/berth-csi/berth/internal/volumesource"
)

const (
	placedAndPending = "status.phase=Pending,spec.nodeName!="
	byClaim          = "claim"

	// A claim that cannot be rescued is looked at again, since labels and PVs change.
	recheckFirst, recheckMax = time.Second, time.Minute
)

// Options are the binder's settings. Metrics and Logger may be nil.
type Options struct {
	Client kubernetes.Interface
	// Informers is started by the caller, after New. Its Pod informer then holds
	// only pending pods that have a node.
	Informers informers.SharedInformerFactory
	Driver    string
	Metrics   prometheus.Registerer
	Logger    *slog.Logger
}

// Binder holds the caches, which a standby keeps warm.
type Binder struct {
	options Options
	pods    cache.TypedSharedIndexInformer[*corev1.Pod]
	claims  corelisters.PersistentVolumeClaimLister
	pvs     corelisters.PersistentVolumeLister
	classes storagelisters.StorageClassLister
	rescued prometheus.Counter
}

// New adds the binder's informers to the factory.
func New(options Options) (*Binder, error) {
	options.Logger = cmp.Or(options.Logger, slog.Default())
	options.Informers.InformerFor(&corev1.Pod{}, func(client kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
		return coreinformers.NewFilteredPodInformer(client, metav1.NamespaceAll, resync, cache.Indexers{},
			func(list *metav1.ListOptions) { list.FieldSelector = placedAndPending })
	})
	core := options.Informers.Core().V1()
	b := &Binder{
		options: options,
		pods:    core.Pods().TypedInformer(),
		claims:  core.PersistentVolumeClaims().Lister(),
		pvs:     core.PersistentVolumes().Lister(),
		classes: options.Informers.Storage().V1().StorageClasses().Lister(),
		rescued: promauto.With(options.Metrics).NewCounter(prometheus.CounterOpts{
			Name: "berth_claims_rescued_total", Help: "Times that a waiting claim was given its pod's node.",
		}),
	}
	return b, b.pods.AddTypedIndexers(cache.TypedIndexers[*corev1.Pod]{
		byClaim: func(pod *corev1.Pod) ([]string, error) { return claimKeys(pod), nil },
	})
}

// Run rescues claims until ctx ends. The informers must have synced.
func (b *Binder) Run(ctx context.Context, events record.EventRecorder) error {
	r := &rescuer{
		Binder: b, events: events, choices: map[string]choice{},
		queue: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](recheckFirst, recheckMax)),
	}
	defer r.queue.ShutDown()
	addAll := func(keys []string) {
		for _, key := range keys {
			r.queue.Add(key)
		}
	}
	claimHandler := reconcile.OnChange(func(claim *corev1.PersistentVolumeClaim) { r.queue.Add(cache.MetaObjectToName(claim).String()) })
	claimHandler.DeleteFunc = func(claim cache.DeletedObject[*corev1.PersistentVolumeClaim]) { r.queue.Add(claim.GetKey()) }
	if err := errors.Join(
		reconcile.Watch(ctx, b.options.Informers.Core().V1().PersistentVolumeClaims().TypedInformer(), claimHandler),
		reconcile.Watch(ctx, b.pods, reconcile.OnChange(func(pod *corev1.Pod) { addAll(claimKeys(pod)) })),
		reconcile.Watch(ctx, b.options.Informers.Storage().V1().StorageClasses().TypedInformer(),
			reconcile.OnChange(func(*storagev1.StorageClass) { addAll(b.pods.GetIndexer().ListIndexFuncValues(byClaim)) })),
	); err != nil {
		return err
	}
	reconcile.Drain(ctx, r.queue, 1, func(key string) { r.handle(ctx, key) })
	return nil
}

func claimKeys(pod *corev1.Pod) []string {
	var keys []string
	for _, volume := range pod.Spec.Volumes {
		if name := volumesource.ClaimName(pod, &volume); name != "" {
			keys = append(keys, cache.NewObjectName(pod.Namespace, name).String())
		}
	}
	return keys
}

// Trim drops from a pod or a claim what the binder never reads. It is for the
// factory's transform.
func Trim(object any) {
	switch object := object.(type) {
	case *corev1.Pod:
		object.Labels, object.Annotations, object.OwnerReferences, object.Status = nil, nil, nil, corev1.PodStatus{}
		object.Spec = corev1.PodSpec{
			NodeName: object.Spec.NodeName,
			Volumes: slices.Clone(slices.DeleteFunc(object.Spec.Volumes, func(volume corev1.Volume) bool {
				return volumesource.ClaimName(object, &volume) == ""
			})),
		}
	case *corev1.PersistentVolumeClaim:
		object.Labels, object.Finalizers, object.Status = nil, nil, corev1.PersistentVolumeClaimStatus{}
		if bound := object.Spec.VolumeName; bound != "" {
			object.Annotations, object.OwnerReferences, object.Spec = nil, nil, corev1.PersistentVolumeClaimSpec{VolumeName: bound}
		}
	}
}
