// Package leader runs a function in one process at a time, under a Lease.
package leader

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/client-go/util/retry"
)

// A holder notices a loss within retryPeriod + renewDeadline of its last renewal.
// With stopGrace added, that is still before another may take the Lease.
const (
	leaseDuration  = 15 * time.Second
	renewDeadline  = 10 * time.Second
	retryPeriod    = 2 * time.Second
	stopGrace      = time.Second
	requestTimeout = renewDeadline / 2
)

// ErrLost means that the Lease could not be renewed. The process must exit.
var ErrLost = errors.New("lost the Lease")

// Options say which Lease to hold.
type Options struct {
	// Config is copied for a client of the Lease's own, so that other requests
	// cannot use up its rate limit.
	Config    *rest.Config
	Namespace string
	// Name is passed through Sanitize.
	Name string
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

var unsafeInName = regexp.MustCompile(`[^a-zA-Z0-9-]`)

// Sanitize spells a name as the stock sidecars do in Leases and finalizers.
func Sanitize(name string) string {
	name = unsafeInName.ReplaceAllString(name, "-")
	if strings.HasSuffix(name, "-") {
		name += "X"
	}
	return name
}

// Run waits for the Lease, calls lead, and returns its result. If ctx ends first,
// it returns nil.
//
// lead's context ends with ctx, but the Lease is renewed until lead has returned,
// and released only then. If the Lease is lost, lead's context ends with the cause
// ErrLost, and Run returns that error within a second, even if lead has not.
func Run(ctx context.Context, options Options, lead func(context.Context) error) error {
	config := rest.CopyConfig(options.Config)
	config.RateLimiter, config.Timeout = nil, requestTimeout
	client, err := coordination.NewForConfig(config)
	if err != nil {
		return fmt.Errorf("cannot make a client for the Lease: %w", err)
	}
	host, err := os.Hostname()
	if err != nil {
		return fmt.Errorf("cannot name the Lease's holder: %w", err)
	}
	logger := options.Logger
	if logger == nil {
		logger = slog.Default()
	}
	return hold(ctx, &resourcelock.LeaseLock{
		LeaseMeta: metav1.ObjectMeta{Namespace: options.Namespace, Name: Sanitize(options.Name)},
		Client:    client,
		// Pods on the host's network share its name, and would both lead.
		LockConfig: resourcelock.ResourceLockConfig{Identity: Sanitize(host) + "_" + rand.Text()[:8]},
	}, logger, lead)
}

func hold(ctx context.Context, lock resourcelock.Interface, logger *slog.Logger, lead func(context.Context) error) error {
	won, lost := make(chan struct{}), make(chan struct{})
	// ReleaseOnCancel is not used: it also releases after a failed renewal, before
	// the work has been told to stop.
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: lock, LeaseDuration: leaseDuration, RenewDeadline: renewDeadline, RetryPeriod: retryPeriod,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(context.Context) { close(won) },
			OnStoppedLeading: func() { close(lost) },
		},
	})
	if err != nil {
		return err
	}
	electing, stopElecting := context.WithCancel(context.WithoutCancel(ctx))
	defer stopElecting()
	go elector.Run(electing)

	select {
	case <-ctx.Done():
	case <-won:
		err = leadUntil(ctx, lost, lead)
	}
	if errors.Is(err, ErrLost) {
		return fmt.Errorf("%w %s, so another replica takes over; if this repeats, check the API server's health", err, lock.Describe())
	}
	stopElecting()
	<-lost
	if err := release(context.WithoutCancel(ctx), lock, elector.IsLeader()); err != nil {
		logger.Warn("cannot release the Lease; a standby takes over when it expires", "lease", lock.Describe(), "error", err)
	}
	return err
}

func leadUntil(ctx context.Context, lost <-chan struct{}, lead func(context.Context) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	result := make(chan error, 1)
	go func() { result <- lead(ctx) }()
	select {
	case err := <-result:
		return err
	case <-lost:
	}
	cancel(ErrLost)
	select {
	case <-result: //nolint:errcheck // Whatever lead says now, the loss is the cause.
	case <-time.After(stopGrace):
	}
	return ErrLost
}

func release(ctx context.Context, lock resourcelock.Interface, held bool) error {
	if !held {
		return nil
	}
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		record, _, err := lock.Get(ctx)
		if err != nil || record.HolderIdentity != lock.Identity() {
			return err
		}
		record.HolderIdentity, record.LeaseDurationSeconds, record.RenewTime = "", 1, metav1.Now()
		return lock.Update(ctx, *record)
	})
}
