package vsphere

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/berth-csi/berth/pkg/internal/keylock"
)

// The ages that a reading may have.
const (
	// fresh is a reading that began after it was asked for. Callers that ask
	// while one is under way share the next.
	fresh time.Duration = 0
	// recent is for what seldom changes: hosts, datastores, tags and policies.
	recent = 5 * time.Minute
	// anyAge is for what is read once.
	anyAge time.Duration = math.MaxInt64
)

// cache holds the last reading for each of a bounded set of keys. Its zero
// value is ready. A failed reading is not kept.
type cache[Key comparable, Value any] struct {
	loading  keylock.Set[Key]
	mu       sync.Mutex
	readings map[Key]reading[Value]
}

type reading[Value any] struct {
	value Value
	began time.Time
}

func (c *cache[Key, Value]) get(ctx context.Context, key Key, maxAge time.Duration, load func() (Value, error)) (Value, error) {
	var none Value
	asked := time.Now()
	if last, ok := c.last(key); ok && asked.Sub(last.began) < maxAge {
		return last.value, nil
	}
	unlock, err := c.loading.Lock(ctx, key)
	if err != nil {
		return none, err
	}
	defer unlock()
	if last, ok := c.last(key); ok && asked.Sub(last.began) < maxAge {
		return last.value, nil
	}
	began := time.Now()
	value, err := load()
	if err != nil {
		return none, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.readings == nil {
		c.readings = map[Key]reading[Value]{}
	}
	c.readings[key] = reading[Value]{value, began}
	return value, nil
}

func (c *cache[Key, Value]) last(key Key) (reading[Value], bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	last, ok := c.readings[key]
	return last, ok
}

// cached is a cache of one value.
type cached[Value any] struct {
	cache cache[struct{}, Value]
}

func (c *cached[Value]) get(ctx context.Context, maxAge time.Duration, load func() (Value, error)) (Value, error) {
	return c.cache.get(ctx, struct{}{}, maxAge, load)
}

// sleep returns early, with the cause, if ctx ends.
func sleep(ctx context.Context, pause time.Duration) error {
	select {
	case <-time.After(pause):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
