package attachqueue

import (
	"context"
	"slices"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	// Kubernetes asks for a pod's disks about 100 ms apart, so a batch closes only
	// after a somewhat longer silence. Slower streams stretch it, up to a bound.
	shortestQuiet = 135 * time.Millisecond
	longestQuiet  = 400 * time.Millisecond
	// A burst that is spread over many VMs reaches each of them more thinly, and a
	// batch that closes early then costs a write that the others are waiting for. So
	// each other VM that is gathering adds to the silence.
	quietPerRival = 5 * time.Millisecond
	// preparingGrace is how long a batch waits for a disk that is being prepared,
	// from when the last other one became ready.
	preparingGrace = time.Second
	// longestGather keeps a steady trickle from holding a batch open for ever.
	longestGather = 2 * time.Second
	// cloudPatience bounds one wait on the cloud. Real detaches have taken 20 minutes.
	cloudPatience = 30 * time.Minute
)

// lane is one VM's queue, and the goroutine that serves it. Queues.mu guards it.
type lane struct {
	queues *Queues
	vm     cloud.VMRef
	// waiting holds the tickets that are in no batch yet, in order of arrival.
	waiting []*Ticket
	changed chan struct{}
	// turn is nil while no disk is to be prepared.
	turn *turn
	// stopReading ends a wait for the VM that nobody needs any more.
	stopReading context.CancelFunc
}

func (l *lane) run() {
	for l.gather() {
		edit, abandoned, err := l.read()
		switch {
		case abandoned:
		case err != nil:
			fail(err, l.take()...)
		default:
			(&batch{lane: l, edit: edit}).settle(l.take())
		}
	}
}

// gather waits until a batch is due. If no ticket is left, it closes the lane and
// returns false.
func (l *lane) gather() bool {
	q := l.queues
	q.mu.Lock()
	defer q.mu.Unlock()
	q.gathering++
	defer func() { q.gathering-- }()
	for len(l.waiting) > 0 {
		var timer <-chan time.Time
		if due, ok := l.due(); ok {
			if time.Until(due) <= 0 {
				return true
			}
			// The rivals may have gone by then.
			timer = time.After(min(time.Until(due), shortestQuiet))
		}
		q.mu.Unlock()
		select {
		case <-timer:
		case <-l.changed:
		}
		q.mu.Lock()
	}
	delete(q.lanes, l.vm)
	return false
}

// due says when the batch closes, if any ticket is ready for one.
func (l *lane) due() (time.Time, bool) {
	var ready []time.Time
	for _, t := range l.waiting {
		if t.submitted() {
			ready = append(ready, t.ready)
		}
	}
	if len(ready) == 0 {
		return time.Time{}, false
	}
	last, quiet := len(l.waiting)-1, shortestQuiet
	if last > 0 {
		gap := l.waiting[last].arrived.Sub(l.waiting[last-1].arrived)
		quiet = min(max(2*gap, shortestQuiet), longestQuiet)
	}
	due := l.waiting[last].arrived.Add(quiet + time.Duration(l.queues.gathering-1)*quietPerRival)
	if grace := slices.MaxFunc(ready, time.Time.Compare).Add(preparingGrace); len(ready) < len(l.waiting) && grace.After(due) {
		due = grace
	}
	if latest := slices.MinFunc(ready, time.Time.Compare).Add(longestGather); due.After(latest) {
		return latest, true
	}
	return due, true
}

// read waits for the VM. Tickets that arrive meanwhile join the same batch.
func (l *lane) read() (edit cloud.VMEdit, abandoned bool, err error) {
	needed, stop := context.WithCancel(context.Background())
	defer stop()
	l.queues.mu.Lock()
	l.stopReading = stop
	l.queues.mu.Unlock()
	edit, err = l.editVM(needed)
	return edit, needed.Err() != nil, err
}

func (l *lane) editVM(ctx context.Context) (cloud.VMEdit, error) {
	ctx, cancel := context.WithTimeout(ctx, cloudPatience)
	defer cancel()
	return l.queues.Cloud.EditVM(ctx, l.vm)
}

// take removes the tickets for one batch. A second ticket for a disk stays for
// the next, so that an attach and a detach happen in the order asked.
func (l *lane) take() []*Ticket {
	l.queues.mu.Lock()
	defer l.queues.mu.Unlock()
	var taken []*Ticket
	disks := map[cloud.DiskID]bool{}
	l.waiting = slices.DeleteFunc(l.waiting, func(t *Ticket) bool {
		if !t.submitted() || disks[t.disk] {
			return false
		}
		disks[t.disk], taken = true, append(taken, t)
		l.queues.metrics.wait.Observe(time.Since(t.arrived).Seconds())
		return true
	})
	return taken
}

func (l *lane) insert(ticket *Ticket) {
	at := len(l.waiting)
	for at > 0 && l.waiting[at-1].arrived.After(ticket.arrived) {
		at--
	}
	l.waiting = slices.Insert(l.waiting, at, ticket)
	l.signal()
}

func (l *lane) remove(ticket *Ticket) bool {
	at := slices.Index(l.waiting, ticket)
	if at < 0 {
		return false
	}
	l.waiting = slices.Delete(l.waiting, at, at+1)
	if len(l.waiting) == 0 && l.stopReading != nil {
		l.stopReading()
	}
	l.signal()
	return true
}

func (l *lane) signal() {
	select {
	case l.changed <- struct{}{}:
	default:
	}
}
