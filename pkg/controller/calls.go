package controller

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/protobuf/proto"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller/internal/flight"
	"github.com/berth-csi/berth/pkg/internal/keylock"
	"github.com/berth-csi/berth/pkg/internal/rpcstatus"
)

const (
	// maxPending bounds memory. It is twice the volumes that one vCenter can hold.
	maxPending = 20_000
	// writePatience bounds a write to a disk that nobody waits for any more.
	writePatience = time.Hour
)

// calls runs the calls that change something.
type calls struct {
	flights flight.Group[[sha256.Size]byte, proto.Message]
	pending atomic.Int64
}

func newCalls(metrics prometheus.Registerer) *calls {
	c := &calls{}
	promauto.With(metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "berth_pending_operations",
		Help: "CSI calls that change something and have not ended, whether or not their callers still wait.",
	}, func() float64 { return float64(c.pending.Load()) })
	return c
}

// run does the work for a request, which the same request joins if it comes
// again meanwhile. The action says in an error what was being done.
func run[Response proto.Message](ctx context.Context, c *calls, request proto.Message, action string, work func(wanted context.Context) (Response, error)) (Response, error) {
	var none Response
	key, err := proto.MarshalOptions{Deterministic: true}.MarshalAppend([]byte(proto.MessageName(request)), request)
	if err != nil {
		return none, failure(action, err)
	}
	response, err := c.flights.Do(ctx, sha256.Sum256(key), func(wanted context.Context) (proto.Message, error) {
		defer c.pending.Add(-1)
		if c.pending.Add(1) > maxPending {
			return nil, cloud.Errorf(cloud.Unavailable, "%d operations are already pending; it will be tried again once the cloud catches up", maxPending)
		}
		return work(wanted)
	})
	if err != nil {
		return none, failure(action, err)
	}
	return response.(Response), nil
}

func failure(action string, err error) error {
	return rpcstatus.From(fmt.Errorf("cannot %s: %w", action, err))
}

// write waits for a lock while the work is wanted, and then sees the work
// through, wanted or not.
func write[Key comparable](wanted context.Context, locks *keylock.Set[Key], key Key, work func(context.Context) error) error {
	unlock, err := locks.Lock(wanted, key)
	if err != nil {
		return err
	}
	defer unlock()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(wanted), writePatience)
	defer cancel()
	return work(ctx)
}

// alter is write, on the disk that a volume names.
func (s *service) alter(wanted context.Context, id cloud.VolumeID, work func(context.Context) error) error {
	disk, err := s.backend.ResolveDisk(wanted, id)
	if err != nil {
		return err
	}
	return write(wanted, &s.altering, disk, work)
}

func isNotFound(err error) bool { return cloud.KindOf(err) == cloud.NotFound }

func ignoreNotFound(err error) error {
	if isNotFound(err) {
		return nil
	}
	return err
}
