// Package reconcile has what Berth's Kubernetes control loops share.
package reconcile

import (
	"context"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
)

// Drain hands a queue's keys to handle until ctx ends, then shuts the queue down
// and waits for the workers.
func Drain[K comparable](ctx context.Context, queue workqueue.TypedInterface[K], workers int, handle func(K)) {
	var running sync.WaitGroup
	for range workers {
		running.Go(func() {
			for {
				key, closed := queue.Get()
				if closed || ctx.Err() != nil {
					return
				}
				handle(key)
				queue.Done(key)
			}
		})
	}
	<-ctx.Done()
	queue.ShutDown()
	running.Wait()
}

// Watch tells handler of every object in the informer, and of changes until ctx ends.
func Watch[T cache.Object](ctx context.Context, informer cache.TypedSharedIndexInformer[T], handler cache.TypedResourceEventHandlerFuncs[T]) error {
	registration, err := informer.AddTypedEventHandler(handler)
	if err != nil {
		return err
	}
	// Removal fails only for another informer's registration.
	context.AfterFunc(ctx, func() { _ = informer.RemoveEventHandler(registration) })
	return nil
}

// OnChange is a handler that treats new and changed objects alike.
func OnChange[T cache.Object](changed func(T)) cache.TypedResourceEventHandlerFuncs[T] {
	return cache.TypedResourceEventHandlerFuncs[T]{AddFunc: changed, UpdateFunc: func(_, object T) { changed(object) }}
}

// Backoff is the wait after so many earlier failures: first, doubled for each, up to longest.
func Backoff(first, longest time.Duration, failures int) time.Duration {
	const enough = 20 // More doublings could overflow.
	return min(first<<min(failures, enough), longest)
}

// Recorder writes events in the background until ctx ends.
func Recorder(ctx context.Context, client kubernetes.Interface, component string) record.EventRecorder {
	broadcaster := record.NewBroadcaster(record.WithContext(ctx))
	broadcaster.StartRecordingToSink(&typedcorev1.EventSinkImpl{Interface: client.CoreV1().Events("")})
	return broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: component})
}

// MaxMessageBytes is the API server's limit on a VolumeAttachment's error.
const MaxMessageBytes = 1024

// Shorten makes a message fit a status or an event. It cuts from the middle, since
// a message starts with the object and ends with the next step.
func Shorten(message string) string {
	const gap = " [...] "
	message = strings.ToValidUTF8(message, "?")
	if len(message) <= MaxMessageBytes {
		return message
	}
	const half = (MaxMessageBytes - len(gap)) / 2
	return strings.ToValidUTF8(message[:half]+gap+message[len(message)-half:], "")
}
