package binder

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	coreinformers "k8s.io/client-go/informers/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/berth-csi/berth/internal/volumesource"
)

// placedPod is what is kept of a pending pod. There can be thousands, and even an
// empty Pod is three times the size.
type placedPod struct {
	metav1.ObjectMeta
	node   string
	claims []podClaim
}

type podClaim struct {
	name      string
	ephemeral bool
}

// Trim turns a pod into the form that the binder reads, and returns anything else
// as it is. The factory's transform must call it.
func Trim(object any) any {
	pod, ok := object.(*corev1.Pod)
	if !ok {
		return object
	}
	placed := &placedPod{node: pod.Spec.NodeName, ObjectMeta: metav1.ObjectMeta{
		Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
		CreationTimestamp: pod.CreationTimestamp, DeletionTimestamp: pod.DeletionTimestamp,
	}}
	for _, volume := range pod.Spec.Volumes {
		if name := volumesource.ClaimName(pod, &volume); name != "" {
			placed.claims = append(placed.claims, podClaim{name, volume.Ephemeral != nil})
		}
	}
	return placed
}

// consumes is false for a claim that only has the name of the pod's ephemeral
// volume, since kubelet would refuse that one.
func (p *placedPod) consumes(claim *corev1.PersistentVolumeClaim) bool {
	return p.Namespace == claim.Namespace && p.DeletionTimestamp == nil && slices.ContainsFunc(p.claims, func(c podClaim) bool {
		return c.name == claim.Name && (!c.ephemeral || metav1.IsControlledBy(claim, p))
	})
}

func (p *placedPod) reference() *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: p.Namespace, Name: p.Name, UID: p.UID}
}

func newPlacedPodInformer(client kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
	return coreinformers.NewFilteredPodInformer(client, metav1.NamespaceAll, resync, cache.Indexers{},
		func(list *metav1.ListOptions) { list.FieldSelector = "status.phase=Pending,spec.nodeName!=" })
}

// newUnboundClaimInformer filters in the client, since the API server has no field
// selector for this. A claim that binds looks as if it were deleted.
func newUnboundClaimInformer(client kubernetes.Interface, resync time.Duration) cache.SharedIndexInformer {
	claims := client.CoreV1().PersistentVolumeClaims(metav1.NamespaceAll)
	isBound := func(claim corev1.PersistentVolumeClaim) bool { return claim.Spec.VolumeName != "" }
	return cache.NewSharedIndexInformer(&cache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			list, err := claims.List(ctx, options)
			if err != nil {
				return nil, err
			}
			list.Items = slices.DeleteFunc(list.Items, isBound)
			return list, nil
		},
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			all, err := claims.Watch(ctx, options)
			if err != nil {
				return nil, err
			}
			return watch.Filter(all, func(event watch.Event) (watch.Event, bool) {
				if claim, ok := event.Object.(*corev1.PersistentVolumeClaim); ok && isBound(*claim) {
					event.Type = watch.Deleted
				}
				return event, true
			}), nil
		},
	}, &corev1.PersistentVolumeClaim{}, resync, cache.Indexers{})
}
