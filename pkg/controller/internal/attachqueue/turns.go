package attachqueue

import (
	"context"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	// vmsPreparing is how many VMs have their disks prepared at a time. In a large
	// burst the first VMs then get their writes early, each with all of its disks, and
	// the rest take little memory while they wait.
	vmsPreparing = 32
	// longestTurn is how long a VM whose disks are stuck counts as one of those.
	longestTurn = time.Second
)

// turn is shared by the disks of one VM that are to be prepared.
type turn struct {
	disks      int
	come, over chan struct{}
}

// Prepare has the cloud prepare the ticket's disk, once it is its VM's turn.
func (t *Ticket) Prepare(wanted context.Context, request cloud.AttachRequest) (cloud.Attachment, error) {
	come := t.lane.joinTurn()
	defer t.lane.leaveTurn()
	select {
	case <-come:
		return t.lane.queues.Cloud.PrepareAttach(wanted, request)
	case <-wanted.Done():
		return cloud.Attachment{}, wanted.Err()
	}
}

func (l *lane) joinTurn() <-chan struct{} {
	l.queues.mu.Lock()
	defer l.queues.mu.Unlock()
	if l.turn == nil {
		l.turn = &turn{come: make(chan struct{}), over: make(chan struct{})}
		go l.turn.take(l.queues.turns)
	}
	l.turn.disks++
	return l.turn.come
}

func (l *lane) leaveTurn() {
	l.queues.mu.Lock()
	defer l.queues.mu.Unlock()
	if l.turn.disks--; l.turn.disks == 0 {
		close(l.turn.over)
		l.turn = nil
	}
}

func (t *turn) take(turns chan struct{}) {
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
	case <-t.over:
		return
	}
	close(t.come)
	select {
	case <-t.over:
	case <-time.After(longestTurn):
	}
}
