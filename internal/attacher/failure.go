package attacher

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/reconcile"
)

const (
	// patience is how long a passing error stays off the object. Kubernetes stops
	// waiting when it sees an error, and backs off for up to two minutes.
	patience = 30 * time.Second
	// reminder is how often an unchanged error is written again. Events expire.
	reminder = 10 * time.Minute

	passingRetryFirst, passingRetryMax = 250 * time.Millisecond, 15 * time.Second
	lastingRetryFirst, lastingRetryMax = time.Second, 2 * time.Minute
)

// passingError is trouble outside the driver that tends to end by itself.
type passingError struct{ error }

func (e passingError) Unwrap() error { return e.error }

func passing(format string, args ...any) error { return passingError{fmt.Errorf(format, args...)} }

// apiFailure explains a failed request to the API server, and is nil for nil.
func apiFailure(action string, err error) error {
	switch {
	case err == nil:
		return nil
	case apierrors.IsForbidden(err):
		return fmt.Errorf("cannot %s: %w; grant this to the attacher's service account", action, err)
	default:
		return passing("cannot %s: %w; if this lasts, check the API server's health", action, err)
	}
}

// failure is an error as people and Kubernetes are to see it.
type failure struct {
	message string
	// code is the driver's answer, or OK if the error is not from the driver.
	code    codes.Code
	passing bool
}

func describe(err error) failure {
	answer, fromDriver := status.FromError(err)
	if !fromDriver {
		return failure{message: reconcile.Shorten(err.Error()), passing: errors.As(err, new(passingError))}
	}
	code, message := answer.Code(), answer.Message()
	switch {
	case code == codes.ResourceExhausted && fromTransport(message):
		// Kubelet takes this code for a full node, and may reject the pod for good.
		code = codes.Internal
	case code == codes.DeadlineExceeded:
		message += "; the driver may still finish, and its log says what it waits for"
	}
	return failure{
		message: reconcile.Shorten(code.String() + ": " + message),
		code:    code,
		passing: slices.Contains([]codes.Code{codes.Unavailable, codes.Aborted, codes.DeadlineExceeded, codes.Canceled}, code),
	}
}

// fromTransport spots gRPC's own limits, which have no mark but their text.
func fromTransport(message string) bool {
	return strings.HasPrefix(message, "grpc: ") || strings.HasPrefix(message, "stream terminated") || strings.Contains(message, "message larger than max")
}

// note adds a failure to the job's history. It says whether to show it to
// Kubernetes, and when to try again.
func (j *job) note(f failure) (show bool, retryAfter time.Duration) {
	if j.failures == 0 {
		j.failingSince = time.Now()
	}
	j.failures++
	if !f.passing {
		return true, reconcile.Backoff(lastingRetryFirst, lastingRetryMax, j.failures-1)
	}
	// A call that ran into the timeout has already kept the pod waiting that long.
	show = time.Since(j.failingSince) >= patience || f.code == codes.DeadlineExceeded && time.Since(j.since) >= patience
	return show, reconcile.Backoff(passingRetryFirst, passingRetryMax, j.failures-1)
}

func (c *controller) failed(ctx context.Context, a attempt, va *storagev1.VolumeAttachment, err error) time.Duration {
	f := describe(err)
	if f.code == codes.ResourceExhausted && a.operation == opAttach && c.makingRoom(a.node) {
		f.passing = true
	}
	show, retryAfter := a.note(f)
	c.metrics.failed(a.operation, f)
	c.Logger.Warn("cannot "+string(a.operation), "attachment", a.name, "volume", pvName(va), "node", a.node, "error", f.message, "retry", retryAfter)
	if show {
		if err := c.show(ctx, a.operation, va, f); err != nil && !errors.Is(err, errObsolete) {
			c.Logger.Warn("cannot report the error", "attachment", a.name, "error", err)
		}
	}
	return retryAfter
}

// makingRoom is true if a detach from the node is under way.
func (c *controller) makingRoom(node string) bool {
	return slices.ContainsFunc(c.caches.attachmentsBy(byNode, node), func(va *storagev1.VolumeAttachment) bool {
		op, due := c.caches.due(va)
		return due && op == opDetach
	})
}

// show puts the failure in events and on the object, unless it is there already.
func (c *controller) show(ctx context.Context, op operation, va *storagev1.VolumeAttachment, f failure) error {
	shown, path := va.Status.DetachError, "/status/detachError"
	value := storagev1.VolumeError{Time: metav1.Now(), Message: f.message}
	if op == opAttach {
		shown, path = va.Status.AttachError, "/status/attachError"
		if f.code != codes.OK {
			value.ErrorCode = new(int32(f.code))
		}
	}
	if shown != nil && shown.Message == f.message && time.Since(shown.Time.Time) < reminder {
		return nil
	}
	return errors.Join(
		c.patchStatus(ctx, va, patchStep{"test", "/status/attached", va.Status.Attached}, patchStep{"add", path, value}),
		c.announce(ctx, op, va, f),
	)
}
