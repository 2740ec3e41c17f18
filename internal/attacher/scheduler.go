package attacher

import (
	"context"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"

	"github.com/berth-csi/berth/internal/reconcile"
)

type operation string

const (
	opAttach operation = "attach"
	opDetach operation = "detach"
)

// task is one thing to do for one VolumeAttachment.
type task struct {
	name      string
	uid       types.UID
	node      string
	operation operation
	// again asks for an attach although the status says attached.
	again bool
}

// job is a task and its history.
type job struct {
	task
	since time.Time
	// retrying is guarded by the scheduler's lock.
	retrying bool
	// Only the running attempt touches these.
	failures     int
	failingSince time.Time
}

// attempt is one try at a job.
type attempt struct {
	*job
	lane *lane
}

// scheduler runs each job in a goroutine of its own, one at a time for each
// VolumeAttachment, and retries it until it succeeds or is replaced.
//
// Attaches and detaches have a lane each. A lane's slots bound its use of the API
// server, so that the client's rate limiter never holds a long line of one kind
// ahead of the other. No slot is held during a call to the driver, so nothing
// bounds those.
type scheduler struct {
	// due holds the names of VolumeAttachments on their way to a lane.
	due   workqueue.TypedDelayingInterface[string]
	lanes map[operation]*lane

	mu   sync.Mutex
	jobs map[string]*job
}

type lane struct {
	waiting workqueue.TypedInterface[*job]
	slots   chan struct{}
	// returning lets one attempt at a time wait to have its slot back, so that
	// those and new ones take turns, and the cloud is never left idle.
	returning chan struct{}
}

func newLane(slots int) *lane {
	order := workqueue.TypedQueueConfig[*job]{Queue: &nodeOrder{open: map[string]*[]*job{}}}
	return &lane{workqueue.NewTypedWithConfig(order), make(chan struct{}, slots), make(chan struct{}, 1)}
}

func newScheduler(slots int) *scheduler {
	return &scheduler{
		due:   workqueue.NewTypedDelayingQueue[string](),
		lanes: map[operation]*lane{opAttach: newLane(slots), opDetach: newLane(slots)},
		jobs:  map[string]*job{},
	}
}

// add replaces the VolumeAttachment's task. The same task again changes nothing,
// so the attacher's own writes do not cut a back-off short.
func (s *scheduler) add(t task) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if old := s.jobs[t.name]; old == nil || old.task != t {
		s.start(t)
	}
}

// offer adds a task only if the VolumeAttachment has none, so that one made from
// an old copy cannot displace a detach.
func (s *scheduler) offer(t task) (taken bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.jobs[t.name] != nil {
		return false
	}
	s.start(t)
	return true
}

func (s *scheduler) start(t task) {
	s.jobs[t.name] = &job{task: t, since: time.Now()}
	s.due.Add(t.name)
}

// wake ends the VolumeAttachment's back-off, if it is in one.
func (s *scheduler) wake(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if j := s.jobs[name]; j != nil && j.retrying {
		s.due.Add(name)
	}
}

// run returns once ctx has ended and every attempt has returned. try returns how
// long to wait for the next attempt, or 0 if the job is done.
func (s *scheduler) run(ctx context.Context, try func(attempt) time.Duration) {
	var running sync.WaitGroup
	defer running.Wait()
	for _, lane := range s.lanes {
		running.Go(func() {
			reconcile.Drain(ctx, lane.waiting, 1, func(j *job) {
				lane.slots <- struct{}{}
				running.Go(func() {
					defer func() { <-lane.slots }()
					s.finish(j, try(attempt{j, lane}))
				})
			})
		})
	}
	context.AfterFunc(ctx, s.due.ShutDown)
	for {
		name, closed := s.due.Get()
		if closed {
			return
		}
		s.route(name)
	}
}

func (s *scheduler) route(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if j := s.jobs[name]; j != nil {
		s.lanes[j.operation].waiting.Add(j)
	} else {
		s.due.Done(name)
	}
}

func (s *scheduler) finish(j *job, retryAfter time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.due.Done(j.name)
	switch {
	case s.jobs[j.name] != j: // Its replacement is already due.
	case retryAfter == 0:
		delete(s.jobs, j.name)
	default:
		j.retrying = true
		s.due.AddAfter(j.name, retryAfter)
	}
}

// unslotted gives up the attempt's slot for the length of a call to the driver.
func (a attempt) unslotted(call func()) {
	<-a.lane.slots
	call()
	a.lane.returning <- struct{}{}
	a.lane.slots <- struct{}{}
	<-a.lane.returning
}

// nodeOrder is a queue that keeps each node's jobs together. In a backlog they
// then reach the driver at about the same time, and share one write to the VM.
type nodeOrder struct {
	groups []*[]*job
	// open are the groups that can still be joined: those not yet begun.
	open   map[string]*[]*job
	length int
}

func (o *nodeOrder) Touch(*job) {}
func (o *nodeOrder) Len() int   { return o.length }

func (o *nodeOrder) Push(j *job) {
	group := o.open[j.node]
	if group == nil {
		group = new([]*job)
		o.open[j.node], o.groups = group, append(o.groups, group)
	}
	*group = append(*group, j)
	o.length++
}

func (o *nodeOrder) Pop() *job {
	group := o.groups[0]
	j := (*group)[0]
	if o.open[j.node] == group {
		delete(o.open, j.node)
	}
	if *group = (*group)[1:]; len(*group) == 0 {
		o.groups[0], o.groups = nil, o.groups[1:]
	}
	o.length--
	return j
}
