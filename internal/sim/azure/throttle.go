package azure

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
)

// limit is the size of a token bucket, and the name it has in the reply's header.
type limit struct {
	name                string
	capacity, perMinute float64
}

// policy is the buckets of Compute from which one kind of call takes a token.
type policy struct {
	// resource is kept for each VM or operation, if it has a name.
	resource     limit
	subscription []limit
}

func vmPolicy(name string, capacity, perMinute, sharedCapacity, sharedPerMinute float64) *policy {
	return &policy{limit{name + "Resource", capacity, perMinute}, []limit{{name + "SubscriptionMaximum", sharedCapacity, sharedPerMinute}}}
}

func diskPolicy(name string, in3Minutes, in30Minutes float64) *policy {
	return &policy{subscription: []limit{{name + "3Min", in3Minutes, in3Minutes / 3}, {name + "30Min", in30Minutes, in30Minutes / 30}}}
}

var (
	attachDetach   = vmPolicy("AttachDetachVMDisks", 12, 4, 1500, 500)
	putVM          = vmPolicy("PutVM", 12, 4, 1500, 500)
	updateVM       = vmPolicy("UpdateVM", 12, 4, 1500, 500)
	updateInstance = vmPolicy("UpdateVMScaleSetVM", 12, 4, 1500, 500)
	getVM          = vmPolicy("LowCostGet", 36, 12, 24000, 8000)
	getInstance    = vmPolicy("GetVMScaleSetVM", 36, 12, 6000, 2000)
	getOperation   = vmPolicy("GetOperation", 45, 15, 15000, 5000)
	listVMs        = &policy{subscription: []limit{{"HighCostGetSubscriptionMaximum", 900, 300}}}
	listSets       = &policy{subscription: []limit{{"HighCostGetVMScaleSetSubscriptionMaximum", 1080, 360}}}

	putDisks         = diskPolicy("CreateUpdateDisks", 3000, 25000)
	deleteDisks      = diskPolicy("DeleteDisks", 3000, 24000)
	getDisks         = diskPolicy("LowCostGet", 15000, 120000)
	listDisks        = diskPolicy("HighCostGet", 240, 1920)
	getDiskOperation = diskPolicy("GetOperation", 50000, 400000)

	armReads   = limit{"reads", 250, 25 * 60}
	armWrites  = limit{"writes", 200, 10 * 60}
	armDeletes = limit{"deletes", 200, 10 * 60}
)

type bucketKey struct{ subscription, name string }

type bucket struct {
	limit
	tokens float64
	at     time.Time
	// lowest is the fewest tokens that a call has left.
	lowest float64
}

// buckets are those of one VM or operation, and go when it does.
type buckets map[bucketKey]*bucket

func (b buckets) refilled(subscription string, of limit, speedup float64) *bucket {
	key, now := bucketKey{lower(subscription), of.name}, time.Now()
	found := b[key]
	if found == nil {
		found = &bucket{of, of.capacity, now, of.capacity}
		b[key] = found
	}
	found.tokens = min(of.capacity, found.tokens+now.Sub(found.at).Minutes()*of.perMinute*speedup)
	found.at = now
	return found
}

// wait is how long the real cloud would take to have one token.
func (b *bucket) wait() time.Duration {
	return time.Duration(max(0, 1-b.tokens) / b.perMinute * float64(time.Minute))
}

func (b *bucket) take() {
	b.tokens--
	b.lowest = min(b.lowest, b.tokens)
}

func (c *Cloud) throttleARM(r *request) *armError {
	of := armWrites
	switch r.Method {
	case http.MethodGet:
		of = armReads
	case http.MethodDelete:
		of = armDeletes
	}
	b := c.buckets.refilled(r.subscription, of, c.options.Speedup)
	if wait := b.wait(); wait > 0 {
		c.hint(r, c.scaled(wait))
		return refusal(http.StatusTooManyRequests, "SubscriptionRequestsThrottled",
			"Number of '%s' requests for subscription '%s' exceeded the limit. Please try again later.", of.name, r.subscription)
	}
	b.take()
	r.replyHeader.Set("X-Ms-Ratelimit-Remaining-Subscription-"+of.name, strconv.Itoa(int(b.tokens)))
	return nil
}

func (c *Cloud) throttleCompute(r *request) *armError {
	drawn := c.computeBuckets(r)
	var wait time.Duration
	for _, b := range drawn {
		wait = max(wait, c.scaled(b.wait()))
	}
	throttled := wait > 0 || r.fault.Kind == sim.Throttle
	var remaining []string
	for _, b := range drawn {
		if !throttled {
			b.take()
		}
		remaining = append(remaining, fmt.Sprintf("Microsoft.Compute/%s;%d", b.name, int(b.tokens)))
	}
	if remaining != nil {
		r.replyHeader.Set("X-Ms-Ratelimit-Remaining-Resource", strings.Join(remaining, ","))
	}
	if !throttled {
		return nil
	}
	if r.fault.Kind == sim.Throttle {
		wait = max(wait, r.fault.Delay)
	}
	if wait > 0 {
		c.hint(r, wait)
	}
	err := refusal(http.StatusTooManyRequests, "OperationNotAllowed",
		"The server rejected the request because too many requests have been received for this subscription.")
	err.Details = []object{{"code": "TooManyRequests", "message": "The call exceeds the rate allowed for it."}}
	return err
}

func (c *Cloud) computeBuckets(r *request) (drawn []*bucket) {
	if r.route.policy == nil {
		return nil
	}
	for _, of := range r.route.policy.subscription {
		drawn = append(drawn, c.buckets.refilled(r.subscription, of, c.options.Speedup))
	}
	var own buckets
	if vm := c.vms[r.id]; vm != nil {
		own = vm.buckets
	} else if op := c.operation(r.name); op != nil {
		own = op.buckets
	}
	if own != nil && r.route.policy.resource.name != "" {
		drawn = append(drawn, own.refilled(r.subscription, r.route.policy.resource, c.options.Speedup))
	}
	return drawn
}

// WriteFloor is the least time in which full buckets let one write each to that
// many VMs start. The last operation's own time comes on top.
func (c *Cloud) WriteFloor(vms int) time.Duration {
	var minutes float64
	for _, of := range []limit{armWrites, attachDetach.subscription[0]} {
		minutes = max(minutes, (float64(vms)-of.capacity)/of.perMinute)
	}
	return c.scaled(time.Duration(minutes * float64(time.Minute)))
}

// RefillBuckets fills every throttle bucket, as a long rest would. A client
// learns of it from the headers of its next replies.
func (c *Cloud) RefillBuckets() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.buckets)
	for _, vm := range c.vms {
		clear(vm.buckets)
	}
}
