package keylock

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyTheSameKeyWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var locks Set[string]
		lock := func(key string) (func(), error) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			return locks.Lock(ctx, key)
		}
		unlockA, _ := lock("a")
		unlockB, err := lock("b")
		if err != nil {
			t.Fatalf("another key: %v", err)
		}
		unlockB()
		if _, err := lock("a"); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("a held key: %v", err)
		}
		time.AfterFunc(time.Second, unlockA)
		unlock, err := lock("a")
		if err != nil {
			t.Fatalf("a released key: %v", err)
		}
		unlock()
		if len(locks.held) != 0 {
			t.Fatalf("keys remain: %v", locks.held)
		}
	})
}

func TestACallerThatHasGoneGetsNoKey(t *testing.T) {
	var locks Set[string]
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := locks.Lock(ctx, "free"); !errors.Is(err, context.Canceled) || len(locks.held) != 0 {
		t.Fatalf("got %v, and the keys %v are held", err, locks.held)
	}
}
