package azure

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore/arm"
	azcloud "github.com/Azure/azure-sdk-for-go/sdk/azcore/cloud"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	roundTripTimeout = time.Minute
	callTries        = 4
	firstRetryPause  = 25 * time.Millisecond
	// longestRetryPause is the longest Retry-After that a call sits out itself.
	// After a longer one it fails, and the bucket holds back the next.
	longestRetryPause = 10 * time.Second
	// probeTokens is how many calls go at once before a reply has told how full a
	// subscription's bucket is. The last controller may have left it empty.
	probeTokens = 8
)

// client makes calls to ARM. The SDK builds requests and parses replies. Its
// retries and polling are off, since they would repeat writes and overrun buckets.
type client struct {
	// life ends when the back end is closed.
	life     context.Context
	wire     *wire
	login    *login
	endpoint string
	versions map[apiFamily]string

	subscriptions *memo[string, *subscription]
	timings       *memo[string, *timings]
}

// subscription holds one subscription's SDK clients and buckets.
type subscription struct {
	disks     *armcompute.DisksClient
	snapshots *armcompute.SnapshotsClient
	vms       *armcompute.VirtualMachinesClient
	instances *armcompute.VirtualMachineScaleSetVMsClient
	scaleSets *armcompute.VirtualMachineScaleSetsClient
	skus      *armcompute.ResourceSKUsClient
	buckets   *memo[*limit, *bucket]
}

func (c *client) in(id string) *subscription { return c.subscriptions.get(strings.ToLower(id)) }

func (c *client) newSubscription(id string) *subscription {
	options := &arm.ClientOptions{DisableRPRegistration: true}
	options.Transport, options.Retry.MaxRetries, options.Telemetry.ApplicationID = c, -1, "berth"
	options.Cloud.Services = map[azcloud.ServiceName]azcloud.ServiceConfiguration{
		azcloud.ResourceManager: {Endpoint: c.endpoint, Audience: c.endpoint},
	}
	s := &subscription{buckets: newMemo(64, func(of *limit) *bucket { return newBucket(*of, of.reserve+probeTokens) })}
	// Only an empty ID or endpoint makes these fail, and both have been checked.
	// They get no credential, because Do adds the token.
	s.disks, _ = armcompute.NewDisksClient(id, nil, options)
	s.snapshots, _ = armcompute.NewSnapshotsClient(id, nil, options)
	s.vms, _ = armcompute.NewVirtualMachinesClient(id, nil, options)
	s.instances, _ = armcompute.NewVirtualMachineScaleSetVMsClient(id, nil, options)
	s.scaleSets, _ = armcompute.NewVirtualMachineScaleSetsClient(id, nil, options)
	s.skus, _ = armcompute.NewResourceSKUsClient(id, nil, options)
	return s
}

// call is one call to ARM.
type call struct {
	callKind
	in *subscription
	// own is the bucket of the VM or operation, if it has one.
	own *bucket
	// doing completes "cannot ...".
	doing string
}

// trip is one try of a call. It passes through the SDK in the context.
type trip struct {
	callKind
	token string
	exchange
}

type tripKey struct{}

// do makes a call through send, which makes one request. It repeats a read after
// a passing failure, but a write only after a reply that says it was not made.
func (c *client) do(ctx context.Context, of call, send func(context.Context) error) (exchange, error) {
	pause := firstRetryPause
	for try := 1; ; try++ {
		reply, err := c.try(ctx, of, send)
		said := armErrorIn(err)
		// A throttled write to a VM goes back to its queue, to gather more disks and a fresh reading.
		again := said.status == http.StatusUnauthorized || cloud.KindOf(err) == cloud.Unavailable && (!of.writes() || of.own == nil)
		if !again || try == callTries || said.retryAfter > longestRetryPause {
			return reply, err
		}
		if sleep(ctx, max(pause, said.retryAfter)) != nil {
			return reply, err
		}
		pause *= 4
	}
}

func (c *client) try(ctx context.Context, of call, send func(context.Context) error) (exchange, error) {
	token, err := c.login.token(ctx, c.life)
	if err != nil {
		return exchange{}, err
	}
	settle, err := of.pay(ctx)
	if err != nil {
		return exchange{}, cloud.Errorf(cloud.Unavailable, "cannot %s: %w while waiting for Azure's rate limit; %s", of.doing, err, willRetry)
	}
	lost := cloud.Unavailable
	if of.writes() {
		// A write that was dropped halfway could land after its caller's next step.
		ctx, lost = c.life, cloud.Uncertain
	}
	t := &trip{callKind: of.callKind, token: token}
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, tripKey{}, t), roundTripTimeout)
	defer cancel()
	err = send(ctx)
	settle(t.exchange)
	switch {
	case t.err != nil:
		return t.exchange, unreachable(of.doing, t.err, lost)
	case t.status >= http.StatusMultipleChoices:
		if t.status == http.StatusUnauthorized {
			c.login.discard(token)
		}
		return t.exchange, refusalIn(t.exchange).explain(of.doing, of.writes())
	case of.writes() && t.status != 0:
		// The write was accepted, even if with a status that the SDK does not expect of it.
	case err != nil && ctx.Err() != nil:
		return t.exchange, unreachable(of.doing, ctx.Err(), lost)
	case err != nil:
		return t.exchange, cloud.Errorf(lost, "cannot %s: Azure's reply cannot be read; check resourceManagerEndpoint and any proxy", of.doing)
	}
	return t.exchange, nil
}

// pay takes a token from each of the call's buckets, narrowest first, so that a
// throttled VM stands in no shared line.
func (of call) pay(ctx context.Context) (settle func(exchange), err error) {
	buckets := [3]*bucket{0: of.own, 2: of.in.buckets.get(of.arm)}
	if of.compute != nil {
		buckets[1] = of.in.buckets.get(of.compute)
	}
	var draws [3]draw
	settle = func(reply exchange) {
		left := countsIn(reply.header, of.arm)
		for i, count := range [3]int{left.own, left.compute, left.arm} {
			if draws[i].bucket != nil {
				draws[i].settle(count)
			}
		}
		if wait := retryAfter(reply.header); reply.status == http.StatusTooManyRequests && wait > 0 {
			if empty := emptyBucket(buckets, left, refusalIn(reply)); empty != nil {
				empty.block(wait)
			}
		}
	}
	for i, b := range buckets {
		if b == nil {
			continue
		}
		if draws[i], err = b.take(ctx); err != nil {
			settle(exchange{})
			return nil, err
		}
	}
	return settle, nil
}

// emptyBucket returns the bucket that a 429 is about.
func emptyBucket(buckets [3]*bucket, left counts, said *armError) *bucket {
	own, compute, arm := buckets[0], buckets[1], buckets[2]
	switch {
	case strings.HasSuffix(said.Code, "RequestsThrottled"):
		return arm
	case own == nil || left.compute == 0:
		return compute
	default:
		return own
	}
}

var errForeignHost = errors.New("a reply pointed to a host other than ARM's, which must not get the token")

// Do is the SDK's transport.
func (c *client) Do(request *http.Request) (*http.Response, error) {
	t, _ := request.Context().Value(tripKey{}).(*trip)
	if host := strings.ToLower(request.URL.Scheme + "://" + request.URL.Host); strings.TrimSuffix(host, ":443") != strings.TrimSuffix(c.endpoint, ":443") {
		t.err = errForeignHost
		return nil, t.err
	}
	// A link to the next page carries the version on, and is left as it is.
	if query, version := request.URL.Query(), c.versions[t.api]; version != "" && query.Get("api-version") != version {
		query.Set("api-version", version)
		request.URL.RawQuery = query.Encode()
	}
	request.Header.Set("Authorization", "Bearer "+t.token)
	return c.wire.send(t.name, request, &t.exchange)
}

// get reads a URL for which the SDK has no client. into may be nil.
func (c *client) get(ctx context.Context, of call, url string, into any) (exchange, error) {
	return c.do(ctx, of, func(ctx context.Context) error {
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if err != nil {
			return err
		}
		response, err := c.Do(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if into == nil {
			return nil
		}
		return json.NewDecoder(response.Body).Decode(into)
	})
}

// eachPage reads a list to its end, past any empty page.
func eachPage[Page any](ctx context.Context, c *client, of call, pager *runtime.Pager[Page], visit func(Page)) error {
	for pager.More() {
		_, err := c.do(ctx, of, func(ctx context.Context) error {
			// A pager that has failed only repeats its error, so each try gets a copy.
			next := *pager
			page, err := next.NextPage(ctx)
			if err == nil {
				pager = &next
				visit(page)
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// memo makes a value for each key on first use, and keeps the latest ones.
type memo[Key comparable, Value any] struct {
	mu     sync.Mutex
	values *lru.Cache[Key, Value]
	create func(Key) Value
}

func newMemo[Key comparable, Value any](size int, create func(Key) Value) *memo[Key, Value] {
	return &memo[Key, Value]{values: newLRU[Key, Value](size), create: create}
}

func newLRU[Key comparable, Value any](size int) *lru.Cache[Key, Value] {
	cache, _ := lru.New[Key, Value](size) // Fails only for a size below 1.
	return cache
}

func (m *memo[Key, Value]) get(key Key) Value {
	m.mu.Lock()
	defer m.mu.Unlock()
	value, ok := m.values.Get(key)
	if !ok {
		value = m.create(key)
		m.values.Add(key, value)
	}
	return value
}

// value reads one of the SDK's optional fields.
func value[T any](field *T) (read T) {
	if field != nil {
		read = *field
	}
	return read
}

// optional leaves a zero value out of a request.
func optional[T comparable](given T) *T {
	var zero T
	if given == zero {
		return nil
	}
	return &given
}
