package attachqueue

import (
	"slices"
	"sync"

	"github.com/berth-csi/berth/pkg/cloud"
)

// passingTries is how often a group is sent as it is while its failures look passing.
const passingTries = 3

// recover decides what follows a failed write. Writes are scarce, so it tries the
// cheap ways to find the disk at fault first, and halves the group only last.
func (b *batch) recover(g group, err error) {
	g.failures++
	blamed, _ := cloud.Culprit(err)
	culprits, rest := partition(g.tickets, func(t *Ticket) bool { return t.disk == blamed })
	switch {
	case len(culprits) > 0:
		culprits[0].convict(err)
		b.next(group{tickets: rest, inspected: g.inspected})
	case cloud.KindOf(err) == cloud.Unauthenticated:
		b.failAll(err, g)
	case isPassing(err) && g.failures < passingTries:
		b.next(g)
	case len(g.tickets) == 1:
		b.refuse(g.tickets[0], err)
	default:
		b.split(g, err)
	}
}

func isPassing(err error) bool {
	kind := cloud.KindOf(err)
	return kind == cloud.Busy || kind == cloud.Unavailable || kind == cloud.Uncertain
}

// refuse fails a disk that was sent on its own. When two fail in the same words
// and nothing has worked, the fault is the VM's, and more writes would be wasted.
func (b *batch) refuse(t *Ticket, err error) {
	t.convict(err)
	if !b.anyWritten && b.lastRefusal != nil && b.lastRefusal.Error() == err.Error() {
		b.failAll(err, group{})
	}
	b.lastRefusal = err
}

func (b *batch) split(g group, err error) {
	if !g.inspected {
		if sound := b.inspect(g.tickets, err); len(sound) < len(g.tickets) {
			b.next(group{tickets: sound, inspected: true})
			return
		}
	}
	// A role can allow attaches and refuse detaches, so those part first.
	first, second := partition(g.tickets, func(t *Ticket) bool { return t.attach == nil })
	if len(first) == 0 || len(second) == 0 {
		half := len(g.tickets) / 2
		first, second = g.tickets[:half], g.tickets[half:]
	}
	b.next(group{first, g.failures, true}, group{second, g.failures, true})
}

// inspect reads each disk that was to be attached, fails those that cannot be,
// and returns the other tickets.
func (b *batch) inspect(tickets []*Ticket, writeErr error) []*Ticket {
	faults := make([]error, len(tickets))
	var reads sync.WaitGroup
	for i, t := range tickets {
		if t.attach != nil {
			reads.Go(func() { faults[i] = b.faultOf(t, writeErr) })
		}
	}
	reads.Wait()
	var sound []*Ticket
	for i, t := range tickets {
		if faults[i] != nil {
			t.convict(faults[i])
		} else {
			sound = append(sound, t)
		}
	}
	return sound
}

func (b *batch) faultOf(t *Ticket, writeErr error) error {
	request := t.attach.Request
	request.Inspect = true
	disk, err := b.lane.queues.Cloud.PrepareAttach(t.wanted, request)
	// The caller has not weighed the holders of a disk that only now turns out to be shared.
	shared := disk.Shareable && t.attach.Shareable
	switch {
	case isPassing(err):
		return nil
	case err != nil:
		return err
	case !shared && slices.ContainsFunc(disk.Holders, func(vm cloud.VMID) bool { return vm != b.lane.vm.ID }):
		return writeErr
	}
	t.attach.Attachment = disk
	return nil
}

func (b *batch) next(groups ...group) {
	b.groups = append(groups, b.groups...)
}
