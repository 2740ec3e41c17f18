// Package attachqueue keeps one queue for each VM, and turns all the attaches and
// detaches that wait in it into one cloud write.
package attachqueue

import (
	"context"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/berth-csi/berth/pkg/cloud"
)

// suspectsKept bounds the memory of disks that made a write fail.
const suspectsKept = 4096

// Cloud is the part of a back end that the queues use.
type Cloud interface {
	EditVM(ctx context.Context, ref cloud.VMRef) (cloud.VMEdit, error)
	PrepareAttach(ctx context.Context, request cloud.AttachRequest) (cloud.Attachment, error)
}

// Options configure New. Metrics may be nil.
type Options struct {
	Cloud Cloud
	// Recorded returns the slots that were handed out for a VM.
	Recorded func(ctx context.Context, vm cloud.VM) map[cloud.DiskID]cloud.PublishContext
	Metrics  prometheus.Registerer
}

// Queues holds a queue for each VM that has work, and nothing for the others.
type Queues struct {
	Options
	metrics  metrics
	suspects *lru.Cache[cloud.DiskID, struct{}]
	turns    chan struct{}

	mu    sync.Mutex
	lanes map[cloud.VMRef]*lane
	// gathering counts the lanes whose next batch is still open.
	gathering int
}

// New returns empty queues.
func New(options Options) *Queues {
	suspects, _ := lru.New[cloud.DiskID, struct{}](suspectsKept) // Fails only for a size below 1.
	q := &Queues{Options: options, suspects: suspects, turns: make(chan struct{}, vmsPreparing), lanes: map[cloud.VMRef]*lane{}}
	q.metrics = newMetrics(options.Metrics, q.oldestAge)
	return q
}

// IsSuspect is true of a disk whose last attach or detach the cloud refused.
func (q *Queues) IsSuspect(disk cloud.DiskID) bool { return q.suspects.Contains(disk) }

// Attach is a disk to attach.
type Attach struct {
	cloud.Attachment
	// Request is what the attachment was prepared from.
	Request cloud.AttachRequest
}

// Outcome is a request that succeeded.
type Outcome struct {
	// Context is the attached disk's slot.
	Context cloud.PublishContext
	// Written is false if the VM was already as asked. That rests on one reading,
	// which may be stale, so the caller checks it against the disk.
	Written bool
}

// Ticket is a place in a VM's queue. Taking it before a disk is prepared keeps
// the order of arrival, and makes the batch wait a moment for that disk.
type Ticket struct {
	lane *lane
	// ready is when the ticket was submitted.
	arrived, ready time.Time

	disk   cloud.DiskID
	attach *Attach // Nil for a detach.
	wanted context.Context
	answer chan answer
}

type answer struct {
	Outcome
	err error
}

// Join takes a ticket for a request that arrived at the given time. The ticket is
// good for one Attach or Detach; without either, the caller must Leave.
func (q *Queues) Join(vm cloud.VMRef, arrived time.Time) *Ticket {
	q.mu.Lock()
	defer q.mu.Unlock()
	l, running := q.lanes[vm]
	if !running {
		l = &lane{queues: q, vm: vm, changed: make(chan struct{}, 1)}
		q.lanes[vm] = l
		go l.run()
	}
	ticket := &Ticket{lane: l, arrived: arrived, answer: make(chan answer, 1)}
	l.insert(ticket)
	return ticket
}

// Leave gives up a ticket that is not in a batch, and reports whether it did.
func (t *Ticket) Leave() bool {
	t.lane.queues.mu.Lock()
	defer t.lane.queues.mu.Unlock()
	return t.lane.remove(t)
}

// Attach waits until the disk is attached. When wanted ends, unsent work is
// dropped, but sent work is still waited for.
func (t *Ticket) Attach(wanted context.Context, attach Attach) (Outcome, error) {
	return t.submit(wanted, attach.Disk, &attach)
}

// Detach is the reverse of Attach.
func (t *Ticket) Detach(wanted context.Context, disk cloud.DiskID) (Outcome, error) {
	return t.submit(wanted, disk, nil)
}

func (t *Ticket) submit(wanted context.Context, disk cloud.DiskID, attach *Attach) (Outcome, error) {
	t.lane.queues.mu.Lock()
	t.wanted, t.disk, t.attach, t.ready = wanted, disk, attach, time.Now()
	t.lane.signal()
	t.lane.queues.mu.Unlock()

	select {
	case a := <-t.answer:
		return a.Outcome, a.err
	case <-wanted.Done():
	}
	if t.Leave() {
		return Outcome{}, wanted.Err()
	}
	a := <-t.answer
	return a.Outcome, a.err
}

func (t *Ticket) submitted() bool { return t.wanted != nil }

func (t *Ticket) succeed(outcome Outcome) {
	t.lane.queues.suspects.Remove(t.disk)
	t.answer <- answer{Outcome: outcome}
}

func fail(err error, tickets ...*Ticket) {
	for _, t := range tickets {
		t.answer <- answer{err: err}
	}
}

// convict fails a ticket for a fault of its own disk.
func (t *Ticket) convict(err error) {
	t.lane.queues.suspects.Add(t.disk, struct{}{})
	fail(err, t)
}
