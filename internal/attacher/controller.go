package attacher

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/berth-csi/berth/internal/reconcile"
	"github.com/berth-csi/berth/internal/volumesource"
)

const (
	// A lane's slots are a tenth of a second of the API rate, so one lane delays
	// a request of the other by no more than that.
	slotsPerQPS        = 0.1
	minSlots, maxSlots = 2, 100

	releaseWorkers = 4
)

// controller is one term as leader.
type controller struct {
	*attacher
	abilities abilities
	events    record.EventRecorder
	scheduler *scheduler
	// releases holds the names of PVs whose finalizer may have to go.
	releases workqueue.TypedRateLimitingInterface[string]
}

func newController(a *attacher, abilities abilities, events record.EventRecorder) *controller {
	slots := maxSlots
	if a.Config.QPS >= 0 {
		slots = int(min(max(a.Config.QPS*slotsPerQPS, minSlots), maxSlots))
	}
	return &controller{
		attacher: a, abilities: abilities, events: events, scheduler: newScheduler(slots),
		releases: workqueue.NewTypedRateLimitingQueue(workqueue.NewTypedItemExponentialFailureRateLimiter[string](time.Second, lastingRetryMax)),
	}
}

func (c *controller) run(ctx context.Context) error {
	storage, core := c.caches.factory.Storage().V1(), c.caches.factory.Core().V1()
	if err := errors.Join(
		reconcile.Watch(ctx, storage.VolumeAttachments().TypedInformer(), cache.TypedResourceEventHandlerFuncs[*storagev1.VolumeAttachment]{
			AddFunc:    c.attachmentChanged,
			UpdateFunc: func(_, va *storagev1.VolumeAttachment) { c.attachmentChanged(va) },
			DeleteFunc: c.attachmentGone,
		}),
		reconcile.Watch(ctx, storage.CSINodes().TypedInformer(), cache.TypedResourceEventHandlerFuncs[*storagev1.CSINode]{
			AddFunc:    func(node *storagev1.CSINode) { c.csiNodeChanged(nil, node) },
			UpdateFunc: c.csiNodeChanged,
		}),
		reconcile.Watch(ctx, core.PersistentVolumes().TypedInformer(), reconcile.OnChange(c.pvChanged)),
	); err != nil {
		return err
	}

	var running sync.WaitGroup
	running.Go(func() { c.scheduler.run(ctx, func(a attempt) time.Duration { return c.try(ctx, a) }) })
	running.Go(func() { reconcile.Drain(ctx, c.releases, releaseWorkers, func(pv string) { c.release(ctx, pv) }) })
	if c.abilities.listsPublishedNodes {
		running.Go(func() { c.resyncForever(ctx) })
	}
	running.Wait()
	return nil
}

func taskFor(va *storagev1.VolumeAttachment, op operation) task {
	return task{name: va.Name, uid: va.UID, node: va.Spec.NodeName, operation: op}
}

func (c *controller) attachmentChanged(va *storagev1.VolumeAttachment) {
	if op, due := c.caches.due(va); due {
		c.scheduler.add(taskFor(va, op))
	}
}

// attachmentGone retries whatever may have waited for the slot or the disk.
func (c *controller) attachmentGone(deleted cache.DeletedObject[*storagev1.VolumeAttachment]) {
	va := deleted.OptionalObj
	if va == nil || va.Spec.Attacher != c.Driver {
		return
	}
	c.wake(byNode, va.Spec.NodeName)
	if pv, err := c.caches.pvs.Get(pvName(va)); err == nil {
		c.pvChanged(pv)
	}
}

func (c *controller) csiNodeChanged(old, node *storagev1.CSINode) {
	if volumesource.NodeID(old, c.Driver) != volumesource.NodeID(node, c.Driver) {
		c.wake(byNode, node.Name)
	}
}

func (c *controller) pvChanged(pv *corev1.PersistentVolume) {
	c.wake(byPV, pv.Name)
	if c.releasable(pv) {
		c.releases.Add(pv.Name)
	}
}

func (c *controller) wake(index, key string) {
	for _, va := range c.caches.attachmentsBy(index, key) {
		c.scheduler.wake(va.Name)
	}
}

// try makes one attempt, and returns when to make the next, or 0 for never.
func (c *controller) try(ctx context.Context, a attempt) time.Duration {
	va, err := c.caches.attachments.Get(a.name)
	if err != nil || !c.stillWanted(a.task, va) {
		return 0
	}
	if a.operation == opAttach {
		err = c.attach(ctx, a, va)
	} else {
		err = c.detach(ctx, a)
	}
	switch {
	case errors.Is(err, errObsolete) || ctx.Err() != nil:
		return 0
	case err != nil:
		return c.failed(ctx, a, va, err)
	}
	took := time.Since(a.since)
	c.metrics.duration.WithLabelValues(string(a.operation)).Observe(took.Seconds())
	c.Logger.Info(string(a.operation)+"ed", "attachment", a.name, "volume", pvName(va), "node", a.node, "took", took)
	return 0
}

func (c *controller) stillWanted(t task, va *storagev1.VolumeAttachment) bool {
	op, due := c.caches.due(va)
	return va.UID == t.uid && op == t.operation && (due || t.again)
}
