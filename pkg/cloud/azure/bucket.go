package azure

import (
	"context"
	"math"
	"sync"
	"time"
)

// limit describes one of Azure's token buckets.
type limit struct {
	capacity float64
	// period is the time in which one token comes back.
	period time.Duration
	// reserve is how many tokens are left for other clients and for error.
	reserve float64
}

const (
	// widening is the factor by which calls move apart with each token spent near
	// the reserve. They thus slow down early and smoothly, and settle at the rate at
	// which the cloud really refills, even if that is faster than documented.
	widening = 3
	// caution stretches the period, to allow for clocks and travel times.
	caution = 1.05
)

// bucket paces the calls that draw on one of Azure's buckets. It estimates the
// tokens from the documented rate, and every reply's count overrules that.
type bucket struct {
	limit
	// The two lines are served in order of arrival.
	takeLine, admitLine chan struct{}

	mu sync.Mutex
	// tokens is the estimate at the time counted.
	tokens             float64
	counted            time.Time
	lastTake, embargo  time.Time
	takes, outstanding int
	// wanted counts the callers that wait for a token or have been admitted.
	wanted  int
	changed chan struct{}
}

func newBucket(of limit, tokens float64) *bucket {
	return &bucket{limit: of, tokens: tokens, counted: time.Now(), takeLine: make(chan struct{}, 1), admitLine: make(chan struct{}, 1)}
}

// draw is one call's token. The call must settle it.
type draw struct {
	bucket *bucket
	at     time.Time
	// ahead is the count of takes, less those that were then still unanswered.
	ahead int
}

// take waits for a token.
func (b *bucket) take(ctx context.Context) (taken draw, err error) {
	b.update(func() { b.wanted++ })
	err = b.await(ctx, b.takeLine, b.readyAt, func(now time.Time) {
		b.tokens, b.counted, b.lastTake = b.level(now)-1, now, now
		b.takes++
		taken = draw{b, now, b.takes - b.outstanding}
		b.outstanding++
	})
	b.update(func() { b.wanted-- })
	return taken, err
}

// admit waits until there is a token that nobody else counts on, and keeps others
// from being admitted on it until leave. It spends nothing.
func (b *bucket) admit(ctx context.Context) (leave func(), err error) {
	readyAt := func() time.Time {
		if b.wanted == 0 {
			return b.readyAt()
		}
		now := time.Now()
		short := b.reserve + 1 + float64(b.wanted) - b.level(now)
		return latest(now.Add(b.periods(short)), b.embargo)
	}
	if err := b.await(ctx, b.admitLine, readyAt, func(time.Time) { b.wanted++ }); err != nil {
		return nil, err
	}
	return func() { b.update(func() { b.wanted-- }) }, nil
}

// await runs then, under the lock, once the caller is first in line and it is time.
func (b *bucket) await(ctx context.Context, line chan struct{}, readyAt func() time.Time, then func(now time.Time)) error {
	select {
	case line <- struct{}{}:
		defer func() { <-line }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for ctx.Err() == nil {
		b.mu.Lock()
		wait := time.Until(readyAt())
		if wait < time.Millisecond {
			then(time.Now())
			b.mu.Unlock()
			return nil
		}
		if b.changed == nil {
			b.changed = make(chan struct{})
		}
		changed := b.changed
		b.mu.Unlock()
		select {
		case <-time.After(wait):
		case <-changed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

func (b *bucket) update(change func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}

// level is the estimate at a later time. A call that has not arrived yet leaves
// the cloud's bucket full, and a full bucket gains nothing.
func (b *bucket) level(now time.Time) float64 {
	refilled := b.tokens + float64(now.Sub(b.counted))/float64(b.period)
	return max(b.tokens, min(refilled, b.capacity-float64(b.outstanding)))
}

func (b *bucket) readyAt() time.Time {
	spacing := b.periods(math.Pow(widening, -max(0, b.tokens-b.reserve)))
	return latest(latest(b.lastTake.Add(spacing), b.counted.Add(b.periods(1-b.tokens))), b.embargo)
}

func (b *bucket) periods(count float64) time.Duration {
	return time.Duration(count * caution * float64(b.period))
}

// settle ends a call. left is the count in its reply, and negative without one.
func (d draw) settle(left int) {
	b := d.bucket
	b.update(func() {
		now := time.Now()
		b.tokens, b.counted = b.level(now), now
		b.outstanding--
		if left < 0 {
			return
		}
		// Calls that overlapped this one may or may not be in its count, and the
		// count is rounded down, so it gives a range.
		least := float64(left - (b.takes - d.ahead))
		most := float64(left) + 1 + float64(now.Sub(d.at))/float64(b.period)
		if b.tokens >= most {
			b.tokens = float64(max(0, left-b.outstanding))
		}
		b.tokens = max(b.tokens, least)
	})
}

// block obeys a Retry-After. That also tells when the next token comes, so one
// call goes at that very time.
func (b *bucket) block(wait time.Duration) {
	b.update(func() {
		b.embargo = latest(b.embargo, time.Now().Add(wait))
		b.tokens, b.lastTake = max(b.tokens, 1), time.Time{}
	})
}

// strained is true once half the tokens are spent or spoken for.
func (b *bucket) strained() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	return b.level(now)-float64(b.wanted) < b.capacity/2 || now.Before(b.embargo)
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// sleep returns early, with ctx's error, if ctx ends.
func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
