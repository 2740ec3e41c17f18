package node

import (
	"context"
	"sync"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/keylock"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

// Limits on calls that are running or waiting. One stuck volume cannot use up the node's.
const maxCallsPerVolume, maxCalls = 256, 4096

// turns lets one call at a time change a volume or a path. Locks are taken in the
// order volume, path, device. The zero value is ready.
type turns struct {
	volumes keylock.Set[cloud.VolumeID]
	paths   keylock.Set[string]

	mu       sync.Mutex
	total    int
	byVolume map[cloud.VolumeID]int
}

// take waits for a turn, then runs work with the mount table as it is by then.
func (t *turns) take(ctx context.Context, at place, work func(mounts.Table) error) error {
	defer t.count(at.volume, -1)
	if own, all := t.count(at.volume, 1); own > maxCallsPerVolume || all > maxCalls {
		return cloud.Errorf(cloud.Busy, "too many calls are waiting (%d for this volume, %d in all); retry later", own-1, all-1)
	}
	unlockVolume, err := t.volumes.Lock(ctx, at.volume)
	if err != nil {
		return cloud.Errorf(cloud.Busy, "an earlier call, such as a format or a check, is still running; retry later")
	}
	defer unlockVolume()
	unlockPath, err := t.paths.Lock(ctx, at.path)
	if err != nil {
		return cloud.Errorf(cloud.Busy, "a call for another volume is still using %s; retry later", at.path)
	}
	defer unlockPath()
	// A caller that has given up may since have asked for the opposite.
	if err := ctx.Err(); err != nil {
		return err
	}
	table, err := mounts.ReadFor(at.path)
	if err != nil {
		return err
	}
	return work(table)
}

func (t *turns) count(volume cloud.VolumeID, change int) (own, all int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byVolume == nil {
		t.byVolume = map[cloud.VolumeID]int{}
	}
	t.total += change
	if t.byVolume[volume] += change; t.byVolume[volume] == 0 {
		delete(t.byVolume, volume)
	}
	return t.byVolume[volume], t.total
}
