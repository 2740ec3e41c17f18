package azure

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// operationStatus is the reply to a poll.
type operationStatus struct {
	Status             string
	StartTime, EndTime string
	Error              armError
	Properties         struct{ Output json.RawMessage }
}

// write makes a call that starts an operation, and waits for that to succeed. It
// returns the resource as the operation left it, if Azure tells.
func (c *client) write(ctx context.Context, of call, send func(context.Context) error) (output []byte, err error) {
	accepted, err := c.do(ctx, of, send)
	if err != nil {
		return nil, err
	}
	return c.follow(ctx, of, accepted)
}

func (e exchange) startsOperation() bool {
	return e.header.Get("Azure-AsyncOperation") != "" || e.header.Get("Location") != ""
}

// follow polls the operation that a write has started. An error that is not the
// operation's own is Uncertain, since the operation goes on.
func (c *client) follow(ctx context.Context, of call, accepted exchange) (output []byte, err error) {
	statusURL, monitorURL := accepted.header.Get("Azure-AsyncOperation"), accepted.header.Get("Location")
	if !accepted.startsOperation() {
		if accepted.status == http.StatusAccepted {
			return nil, cloud.Errorf(cloud.Uncertain, "Azure accepted the request to %s, but gave no way to follow it; %s", of.doing, willRetry)
		}
		return nil, nil
	}
	poll := call{pollDiskCall, of.in, newBucket(*pollLimit, pollLimit.capacity), "learn its outcome"}
	if of.api == vmAPI {
		poll.callKind = pollVMCall
	}
	began, recent, last := time.Now(), c.timings.get(of.name), accepted
	for {
		strained := of.in.buckets.get(armReads).strained()
		gap := pollGap(time.Since(began), recent.expected(strained), strained)
		// On a poll, Retry-After has been seen to be far too long, so it can only bring one forward.
		if hint := retryAfter(last.header); hint > 0 && !strained {
			gap = min(gap, hint)
		}
		var status operationStatus
		if err = sleep(ctx, gap); err == nil {
			last, status, err = c.poll(ctx, poll, statusURL, monitorURL)
		}
		if err != nil {
			return nil, cloud.Errorf(cloud.Uncertain, "Azure accepted the request to %s, and may still be at work: %w", of.doing, err)
		}
		switch strings.ToLower(status.Status) {
		case "succeeded":
			recent.add(status.took(time.Since(began)))
			return status.Properties.Output, nil
		case "failed", "canceled", "cancelled":
			status.Error.Code = cmp.Or(status.Error.Code, status.Status)
			return nil, status.Error.explain(of.doing, true)
		}
	}
}

// poll prefers the status URL. The other speaks only through its HTTP status.
func (c *client) poll(ctx context.Context, of call, statusURL, monitorURL string) (reply exchange, status operationStatus, err error) {
	if statusURL != "" {
		reply, err = c.get(ctx, of, statusURL, &status)
	} else if reply, err = c.get(ctx, of, monitorURL, nil); reply.status != http.StatusAccepted {
		status.Status = "Succeeded"
	}
	return reply, status, err
}

// took prefers Azure's own times, which hold no polling delay. Without them it
// errs on the short side, so that the next operation is not polled late.
func (s operationStatus) took(observed time.Duration) time.Duration {
	start, startErr := time.Parse(time.RFC3339Nano, s.StartTime)
	end, endErr := time.Parse(time.RFC3339Nano, s.EndTime)
	if startErr != nil || endErr != nil || end.Before(start) {
		return observed / 2
	}
	return end.Sub(start)
}

// pollGap is the time until the next look at an operation of that age. Gaps grow
// with age, so the delay stays under a tenth of the operation's time and the 45
// polls last until their refill is enough. One look falls just after the expected
// time, which is zero if unknown. While reads are scarce, none comes before that.
func pollGap(age, expected time.Duration, strained bool) time.Duration {
	aim := expected + expected/100 + time.Millisecond
	if expected == 0 {
		aim = 20 * time.Millisecond
	}
	switch {
	case age < aim && strained:
		return aim - age
	case age < aim:
		return min(aim-age, 400*time.Millisecond+age*8/100)
	case strained:
		return min(max(age/2, 200*time.Millisecond), 15*time.Second)
	}
	steady := min(max(age/10-60*time.Millisecond, 200*time.Millisecond), 15*time.Second)
	return min(max(2*(age-expected), 2*time.Millisecond), steady)
}

// timings holds how long the latest operations of one kind took.
type timings struct {
	mu     sync.Mutex
	latest []time.Duration
}

func (t *timings) add(took time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.latest = append(t.latest[max(0, len(t.latest)-15):], max(took, time.Microsecond))
}

// expected is the shortest recent time, or the median while reads are scarce.
func (t *timings) expected(strained bool) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	sorted := slices.Sorted(slices.Values(t.latest))
	switch {
	case len(sorted) == 0:
		return 0
	case strained:
		return sorted[(len(sorted)-1)/2]
	default:
		return sorted[0]
	}
}

// rereadGap is the time until the next reading of a resource whose operation
// somebody else started, or whose reply was lost.
func rereadGap(waited time.Duration) time.Duration {
	return min(max(waited/2, 20*time.Millisecond), 5*time.Second)
}

// inTransition is true of a provisioningState that is not final.
func inTransition(state string) bool {
	return !slices.Contains([]string{"", "succeeded", "failed", "canceled"}, strings.ToLower(state))
}

// readSettled reads a disk or snapshot once no operation runs on it.
func readSettled[Resource interface{ provisioning() string }](
	ctx context.Context, id resourceID, read func(context.Context, resourceID) (Resource, error),
) (Resource, error) {
	for began := time.Now(); ; {
		found, err := read(ctx, id)
		if err != nil || !inTransition(found.provisioning()) {
			return found, err
		}
		if sleep(ctx, rereadGap(time.Since(began))) != nil {
			return found, cloud.Errorf(cloud.Uncertain, "Azure is still at work on %s (%s); %s", id.name, found.provisioning(), willRetry)
		}
	}
}
