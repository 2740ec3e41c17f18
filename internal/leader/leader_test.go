package leader

import (
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

// lease stands in for the API server, whose sockets cannot be used in a bubble.
// The attacher's tests hold a real Lease.
type lease struct {
	mu     sync.Mutex
	record resourcelock.LeaderElectionRecord
}

type lock struct {
	*lease
	name   string
	cutOff atomic.Bool
}

var errCutOff = errors.New("no route")

func (l *lock) Get(context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	if l.cutOff.Load() {
		return nil, nil, errCutOff
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	raw, err := json.Marshal(l.record)
	return new(l.record), raw, err
}

func (l *lock) Update(_ context.Context, record resourcelock.LeaderElectionRecord) error {
	if l.cutOff.Load() {
		return errCutOff
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.record = record
	return nil
}

func (l *lock) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.Update(ctx, record)
}
func (l *lock) RecordEvent(string) {}
func (l *lock) Identity() string   { return l.name }
func (l *lock) Describe() string   { return "test" }

// contend returns a channel that gets hold's result.
func contend(ctx context.Context, l *lock, lead func(context.Context) error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- hold(ctx, l, slog.Default(), lead) }()
	synctest.Wait()
	return result
}

func TestLeaseIsKeptUntilTheWorkHasEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared, errWork := &lease{}, errors.New("the work's own result")
		ctx, shutDown := context.WithCancel(t.Context())
		first := contend(ctx, &lock{lease: shared, name: "first"}, func(ctx context.Context) error {
			<-ctx.Done()
			time.Sleep(time.Minute)
			return errWork
		})
		second := contend(t.Context(), &lock{lease: shared, name: "second"}, func(context.Context) error { return nil })
		shutDown()
		began := time.Now()
		if err := <-second; err != nil {
			t.Error(err)
		}
		if took := time.Since(began); took < time.Minute || took > time.Minute+5*time.Second {
			t.Errorf("the standby led after %v, want just over a minute", took)
		}
		if err := <-first; !errors.Is(err, errWork) {
			t.Errorf("got %v", err)
		}
	})
}

func TestLossIsReportedBeforeAnotherLeads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared, cause := &lease{}, make(chan error, 1)
		cut := &lock{lease: shared, name: "first"}
		first := contend(t.Context(), cut, func(ctx context.Context) error {
			<-ctx.Done()
			cause <- context.Cause(ctx)
			<-t.Context().Done() // Work that does not stop must not keep the process alive.
			return nil
		})
		second := contend(t.Context(), &lock{lease: shared, name: "second"}, func(context.Context) error {
			if len(first) == 0 {
				return errors.New("two leaders at once")
			}
			return nil
		})
		time.Sleep(time.Minute)
		cut.cutOff.Store(true)
		if err := <-second; err != nil {
			t.Error(err)
		}
		if err, cause := <-first, <-cause; !errors.Is(err, ErrLost) || !errors.Is(cause, ErrLost) {
			t.Errorf("got %v, and the cause %v", err, cause)
		}
	})
}

func TestStandbyShutsDownWithoutTouchingTheLease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared := &lease{record: resourcelock.LeaderElectionRecord{HolderIdentity: "other", LeaseDurationSeconds: 120}}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		err := <-contend(ctx, &lock{lease: shared, name: "standby"}, func(context.Context) error { return errors.New("led") })
		if err != nil || shared.record.HolderIdentity != "other" {
			t.Errorf("got %v, and the holder %q", err, shared.record.HolderIdentity)
		}
	})
}

func TestNamesAreThoseOfTheStockSidecars(t *testing.T) {
	for name, want := range map[string]string{"leader-disk.csi.azure.com": "leader-disk-csi-azure-com", "a/b.": "a-b-X", "": ""} {
		if got := Sanitize(name); got != want {
			t.Errorf("%q became %q, want %q", name, got, want)
		}
	}
}
