package attacher

import (
	"cmp"
	"context"
	"slices"
	"time"

	storagev1 "k8s.io/api/storage/v1"
)

func (c *controller) resyncForever(ctx context.Context) {
	for {
		if err := c.resync(ctx); err != nil && ctx.Err() == nil {
			c.Logger.Warn("cannot compare attachments with the driver's list", "error", err)
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(c.ResyncPeriod):
		}
	}
}

// resync publishes again each volume that is marked attached but that the driver
// does not list on its node. The opposite case is being retried anyway.
func (c *controller) resync(ctx context.Context) error {
	// Taken before the list, so that an attach that ends meanwhile does not look lost.
	attached := slices.DeleteFunc(c.caches.allAttachments(), func(va *storagev1.VolumeAttachment) bool {
		return !va.Status.Attached || va.DeletionTimestamp != nil
	})
	if len(attached) == 0 {
		return nil
	}
	published, err := c.driver.published(ctx)
	if err != nil {
		return err
	}
	for _, va := range attached {
		spec, err := c.caches.source(va)
		nodeID := cmp.Or(c.caches.nodeID(va.Spec.NodeName), c.caches.recorded(va).nodeID)
		if err != nil || nodeID == "" || published.Has(target{spec.CSI.VolumeHandle, nodeID}.folded()) {
			continue
		}
		again := taskFor(va, opAttach)
		again.again = true
		if c.scheduler.offer(again) {
			c.metrics.lost.Inc()
			c.Logger.Warn("the driver does not list an attached volume; attaching it again", "attachment", va.Name, "volume", spec.CSI.VolumeHandle, "node", va.Spec.NodeName)
		}
	}
	return nil
}
