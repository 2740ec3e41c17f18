package flight

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func within(t *testing.T, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}

func TestRetryJoinsWorkThatOutlivedItsCaller(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var group Group[string, int]
		runs := 0
		work := func(context.Context) (int, error) {
			runs++
			time.Sleep(10 * time.Second)
			return 7, nil
		}
		if _, err := group.Do(within(t, time.Second), "key", work); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("first call: %v", err)
		}
		if result, err := group.Do(t.Context(), "key", work); result != 7 || err != nil || runs != 1 {
			t.Fatalf("retry got %d, %v after %d runs", result, err, runs)
		}
	})
}

func TestWorkIsWantedUntilItsLastCallerLeaves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var group Group[string, int]
		began, ended := time.Now(), make(chan time.Duration, 1)
		work := func(wanted context.Context) (int, error) {
			<-wanted.Done()
			ended <- time.Since(began)
			return 0, wanted.Err()
		}
		for _, limit := range []time.Duration{time.Second, 5 * time.Second} {
			go func() { _, _ = group.Do(within(t, limit), "key", work) }()
		}
		if after := <-ended; after != 5*time.Second {
			t.Fatalf("abandoned after %s", after)
		}
	})
}

func TestCallerThatJoinsAbandonedWorkStartsItAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var group Group[string, int]
		work := func(wanted context.Context) (int, error) {
			time.Sleep(10 * time.Second)
			return 7, wanted.Err()
		}
		_, _ = group.Do(within(t, time.Second), "key", work)
		if result, err := group.Do(t.Context(), "key", work); result != 7 || err != nil {
			t.Fatalf("got %d, %v", result, err)
		}
	})
}

func TestPanicFailsOnlyItsOwnCall(t *testing.T) {
	var group Group[string, int]
	_, err := group.Do(t.Context(), "key", func(context.Context) (int, error) { panic("boom") })
	if err == nil || !strings.Contains(err.Error(), "boom") {
		t.Fatalf("got %v", err)
	}
}
