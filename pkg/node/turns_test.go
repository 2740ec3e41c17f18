package node

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

func TestStuckVolumeRefusesExcessCallsAndBlocksNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var all turns
		ran := 0
		ctx, giveUp := context.WithCancel(t.Context())
		stuck := func() error {
			return all.take(ctx, place{"stuck", "/stuck"}, func(mounts.Table) error {
				ran++
				<-ctx.Done()
				return nil
			})
		}
		for range maxCallsPerVolume {
			go func() { _ = stuck() }()
		}
		synctest.Wait()
		if err := stuck(); cloud.KindOf(err) != cloud.Busy {
			t.Errorf("one call too many gave %v", err)
		}
		if err := all.take(ctx, place{"other", "/other"}, func(mounts.Table) error { return nil }); err != nil {
			t.Errorf("another volume got %v", err)
		}
		giveUp()
		if synctest.Wait(); ran != 1 || all.total != 0 || len(all.byVolume) != 0 {
			t.Errorf("%d calls ran, and %d are still counted", ran, all.total)
		}
	})
}
