package azure

import (
	"context"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

// trueBucket is the cloud's side of a bucket.
type trueBucket struct {
	limit
	speedup float64

	mu             sync.Mutex
	tokens, lowest float64
	at             time.Time
}

func newTrueBucket(of limit, speedup float64) *trueBucket {
	return &trueBucket{limit: of, speedup: speedup, tokens: of.capacity, lowest: of.capacity, at: time.Now()}
}

// call makes one call, which spends travel on its way there and again on its way back.
func (c *trueBucket) call(b *bucket, travel time.Duration) {
	taken, _ := b.take(context.Background())
	time.Sleep(travel)
	c.mu.Lock()
	c.tokens = min(c.capacity, c.tokens+c.speedup*float64(time.Since(c.at))/float64(c.period)) - 1
	c.at, c.lowest = time.Now(), min(c.lowest, c.tokens)
	left := int(c.tokens)
	c.mu.Unlock()
	time.Sleep(travel)
	taken.settle(left)
}

func TestPacedCallsNeverOverdrawTheCloudsBucket(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		of := *rapid.SampledFrom([]*limit{vmWriteLimit, vmReadLimit, pollLimit, armWrites}).Draw(t, "limit")
		travels := rapid.SliceOfN(rapid.IntRange(0, 2000), 1, 30).Draw(t, "each caller's travel in ms")
		var lowest float64
		rapid.SyncTest(t, func(*rapid.T) {
			theirs, ours := newTrueBucket(of, 1), newBucket(of, of.capacity)
			var callers sync.WaitGroup
			for _, travel := range travels {
				callers.Go(func() {
					for range 12 {
						theirs.call(ours, time.Duration(travel)*time.Millisecond)
					}
				})
			}
			callers.Wait()
			lowest = theirs.lowest
		})
		if lowest < 0 {
			t.Fatalf("the bucket fell to %.2f", lowest)
		}
	})
}

func TestPaceSettlesAtTheCloudsTrueRate(t *testing.T) {
	for _, speedup := range []float64{1, 10, 100, 1000} {
		synctest.Test(t, func(t *testing.T) {
			const calls = 200
			theirs, ours, began := newTrueBucket(*vmWriteLimit, speedup), newBucket(*vmWriteLimit, vmWriteLimit.capacity), time.Now()
			for range calls {
				theirs.call(ours, time.Millisecond)
			}
			floor := (calls - theirs.capacity) * theirs.period.Seconds() / speedup
			if ratio := time.Since(began).Seconds() / floor; ratio > 1.1 || theirs.lowest < 1 {
				t.Errorf("at %g times the rate: %.2f times the floor, with %.1f tokens at the least", speedup, ratio, theirs.lowest)
			}
		})
	}
}

func TestAdmissionSpendsNothingAndPromisesEachTokenOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, began := newBucket(*vmWriteLimit, 4), time.Now()
		for range 100 {
			leave, _ := b.admit(t.Context())
			leave()
		}
		for range 3 {
			_, _ = b.admit(t.Context())
		}
		if waited := time.Since(began); waited > 0 {
			t.Errorf("waited %s with tokens to spare", waited)
		}
		if _, _ = b.admit(t.Context()); time.Since(began) < b.period {
			t.Error("a caller was admitted on the reserve")
		}
	})
}

// followed returns when an operation of that length is seen to end, and after how many polls.
func followed(t *testing.T, takes, expected time.Duration) (seen time.Duration, polls int) {
	synctest.Test(t, func(t *testing.T) {
		theirs, ours, began := newTrueBucket(*pollLimit, 1), newBucket(*pollLimit, pollLimit.capacity), time.Now()
		for ; seen < takes; seen = time.Since(began) {
			time.Sleep(pollGap(seen, expected, false))
			theirs.call(ours, 0)
			polls++
		}
		if theirs.lowest < 0 {
			t.Errorf("polls of a %s operation overdrew their bucket", takes)
		}
	})
	return seen, polls
}

func TestPollsAddUnderATenthWhateverWasExpected(t *testing.T) {
	for takes := 100 * time.Millisecond; takes < 20*time.Minute; takes += takes / 7 {
		for _, expected := range []time.Duration{0, 3 * time.Millisecond, 600 * time.Millisecond, 3 * time.Second, time.Minute} {
			if seen, _ := followed(t, takes, expected); seen > takes+takes/10+500*time.Millisecond {
				t.Errorf("a %s operation was seen to end after %s, when %s was expected", takes, seen, expected)
			}
		}
	}
}

func TestOperationOfTheExpectedLengthIsSeenAtOnceInFewPolls(t *testing.T) {
	for takes, most := range map[time.Duration]int{3 * time.Millisecond: 1, 3 * time.Second: 7, 8600 * time.Millisecond: 14} {
		if seen, polls := followed(t, takes, takes); polls > most || seen > takes+takes/50+2*time.Millisecond {
			t.Errorf("a %s operation was seen to end after %s and %d polls", takes, seen, polls)
		}
	}
}

func TestCountsAreReadFromRealHeaders(t *testing.T) {
	header := http.Header{}
	header.Set("x-ms-ratelimit-remaining-resource", "Microsoft.Compute/AttachDetachVMDisksSubscriptionMaximum;1498,Microsoft.Compute/AttachDetachVMDisksResource;10")
	header.Set("x-ms-ratelimit-remaining-subscription-writes", "199")
	header.Set("x-ms-ratelimit-remaining-subscription-global-writes", "150")
	if got, want := countsIn(header, armWrites), (counts{own: 10, compute: 1498, arm: 150}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	if got, want := countsIn(nil, armReads), (counts{-1, -1, -1}); got != want {
		t.Errorf("without headers got %+v, want %+v", got, want)
	}
}
