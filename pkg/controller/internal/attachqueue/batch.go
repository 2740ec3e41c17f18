package attachqueue

import (
	"context"
	"slices"

	"github.com/berth-csi/berth/pkg/cloud"
)

// batch answers every ticket that a lane took, in one write when all goes well.
// After a failure it goes on in smaller groups, each on a new reading of the VM.
type batch struct {
	lane *lane
	// edit is a reading on which no change has been made yet, or nil.
	edit cloud.VMEdit
	// groups are the tickets still to be answered. The first goes next.
	groups []group
	// anyWritten is true once a write has succeeded, which clears the VM of blame.
	anyWritten bool
	// lastRefusal is why the last disk that was sent on its own failed.
	lastRefusal error
}

// group is the tickets for one write.
type group struct {
	tickets []*Ticket
	// failures counts the writes of this same group that failed.
	failures  int
	inspected bool
}

func (b *batch) settle(tickets []*Ticket) {
	// A disk that failed before goes apart, so that it cannot fail the rest again.
	suspects, clean := partition(tickets, func(t *Ticket) bool { return b.lane.queues.IsSuspect(t.disk) })
	b.groups = []group{{tickets: clean}, {tickets: suspects}}
	for len(b.groups) > 0 {
		next := b.groups[0]
		b.groups = b.groups[1:]
		b.send(next)
	}
}

func (b *batch) send(g group) {
	if g.tickets = dropUnwanted(g.tickets); len(g.tickets) == 0 {
		return
	}
	if b.edit == nil {
		edit, err := b.lane.editVM(context.Background())
		if err != nil {
			b.failAll(err, g)
			return
		}
		b.edit = edit
	}
	vm := b.edit.VM()
	var overflow []*Ticket
	g.tickets, overflow = plan(vm, dropUnwanted(g.tickets))
	if len(overflow) > 0 {
		b.overflow(vm, g, overflow)
	}
	if len(g.tickets) == 0 {
		return
	}
	after, err := b.apply(vm, g.tickets)
	if err != nil {
		b.recover(g, err)
		return
	}
	b.anyWritten = true
	for _, t := range g.tickets {
		confirm(after, t)
	}
}

// overflow tries the attaches that did not fit again if a detach may yet make
// room, and refuses them otherwise.
func (b *batch) overflow(vm cloud.VM, current group, tickets []*Ticket) {
	detaches := func(g group) bool {
		return slices.ContainsFunc(g.tickets, func(t *Ticket) bool { return t.attach == nil })
	}
	if detaches(current) || slices.ContainsFunc(b.groups, detaches) {
		b.groups = append(b.groups, group{tickets: tickets})
		return
	}
	fail(cloud.Errorf(cloud.Exhausted,
		"VM %s has no free disk slot; run the pod on another node, detach a disk, or use a VM that takes more", vm.Name), tickets...)
}

func (b *batch) apply(vm cloud.VM, tickets []*Ticket) (cloud.VM, error) {
	ctx, cancel := context.WithTimeout(context.Background(), cloudPatience)
	defer cancel()
	var change cloud.DiskChange
	for _, t := range tickets {
		if t.attach != nil {
			change.Attach = append(change.Attach, t.attach.Attachment)
		} else {
			change.Detach = append(change.Detach, t.disk)
		}
	}
	if len(change.Attach) > 0 {
		change.Recorded = b.lane.queues.Recorded(ctx, vm)
	}
	b.lane.queues.metrics.size.Observe(float64(len(tickets)))
	edit := b.edit
	b.edit = nil
	return edit.Apply(ctx, change)
}

func (b *batch) failAll(err error, current group) {
	for _, g := range append(b.groups, current) {
		fail(err, g.tickets...)
	}
	b.groups = nil
}

// plan answers the tickets that need no write. Of the rest it returns those to
// send, and the attaches for which no slot is free.
func plan(vm cloud.VM, tickets []*Ticket) (send, overflow []*Ticket) {
	free := vm.FreeSlots
	for _, t := range tickets {
		disk, listed := find(vm, t.disk)
		switch {
		case t.attach == nil && !listed:
			t.succeed(Outcome{})
		case t.attach == nil:
			send = append(send, t)
		case vm.Unfit != nil:
			fail(vm.Unfit, t)
		case listed && !disk.Unconfirmed:
			t.succeed(Outcome{Context: disk.Context})
		case listed:
			send = append(send, t)
		case free > 0:
			free--
			send = append(send, t)
		default:
			overflow = append(overflow, t)
		}
	}
	return send, overflow
}

// confirm answers a ticket from the VM as it is after a write.
func confirm(vm cloud.VM, t *Ticket) {
	disk, listed := find(vm, t.disk)
	if listed != (t.attach != nil) || disk.Unconfirmed {
		fail(cloud.Errorf(cloud.Uncertain, "the cloud accepted the change, but VM %s does not show it yet; it will be checked again", vm.Name), t)
		return
	}
	t.succeed(Outcome{Context: disk.Context, Written: true})
}

func find(vm cloud.VM, id cloud.DiskID) (cloud.AttachedDisk, bool) {
	for _, disk := range vm.Disks {
		if disk.Disk == id {
			return disk, true
		}
	}
	return cloud.AttachedDisk{}, false
}

func dropUnwanted(tickets []*Ticket) []*Ticket {
	unwanted, wanted := partition(tickets, func(t *Ticket) bool { return t.wanted.Err() != nil })
	fail(context.Canceled, unwanted...)
	return wanted
}

func partition(tickets []*Ticket, test func(*Ticket) bool) (yes, no []*Ticket) {
	for _, t := range tickets {
		if test(t) {
			yes = append(yes, t)
		} else {
			no = append(no, t)
		}
	}
	return yes, no
}
