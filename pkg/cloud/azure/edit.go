package azure

import (
	"cmp"
	"context"
	"maps"
	"sync"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// updatePatience bounds the wait for an update of a VM that may have nothing to
// do with its disks. A broken extension can keep a VM Updating for hours.
const updatePatience = 30 * time.Second

// sizePatience keeps a slow list of SKUs from holding up every write.
const sizePatience = 5 * time.Second

// machine is what the back end remembers of one place for a VM. All of it may be
// lost at any time.
type machine struct {
	// Azure counts the two ways to write apart.
	reads, actions, updates *bucket

	mu   sync.Mutex
	uuid cloud.VMUUID
	luns lunLedger
	// detachingSince says when each disk was first seen in its present detach.
	detachingSince map[cloud.DiskID]time.Time
	// conflicted is true if Azure refused the last write because of other work.
	conflicted bool
}

func newMachine(vmPlace) *machine {
	full := func(of *limit) *bucket { return newBucket(*of, of.capacity) }
	return &machine{reads: full(vmReadLimit), actions: full(vmWriteLimit), updates: full(vmWriteLimit)}
}

func (m *machine) observe(vm reading) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.uuid != vm.uuid {
		m.uuid, m.luns, m.detachingSince = vm.uuid, lunLedger{}, map[cloud.DiskID]time.Time{}
	}
	m.luns.observe(vm.disks)
	maps.DeleteFunc(m.detachingSince, func(id cloud.DiskID, _ time.Time) bool {
		d, listed := vm.find(id)
		return !listed || !d.detaching()
	})
	for _, d := range vm.disks {
		if _, known := m.detachingSince[d.id]; d.detaching() && !known {
			m.detachingSince[d.id] = time.Now()
		}
	}
}

// untilForce is how long a disk's detach has before it is forced. The time runs
// only while the VM shows the detach, so a mere error never leads to force.
func (m *machine) untilForce(disk cloud.DiskID, after time.Duration) (wait time.Duration, ever bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if since, known := m.detachingSince[disk]; known {
		return after - time.Since(since), after > 0
	}
	return after, after > 0
}

func (m *machine) overdue(disk cloud.DiskID, after time.Duration) bool {
	wait, ever := m.untilForce(disk, after)
	return ever && wait <= 0
}

func (m *machine) setConflicted(conflicted bool) (was bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	was, m.conflicted = m.conflicted, conflicted
	return was
}

// vmEdit is a reading of a VM on which one change can be made.
type vmEdit struct {
	*backend
	machine *machine
	vm      reading
	slots   int
}

func (e *vmEdit) VM() cloud.VM { return e.vm.describe(e.slots) }

func (b *backend) EditVM(ctx context.Context, ref cloud.VMRef) (cloud.VMEdit, error) {
	place, err := placeOf(ref)
	if err != nil {
		return nil, err
	}
	e := &vmEdit{backend: b, machine: b.machines.get(place)}
	conflicted := e.machine.setConflicted(false)
	var busySince time.Time
	for {
		if err := e.readWhenWritable(ctx, ref, place); err != nil {
			return nil, err
		}
		busySince = cmp.Or(busySince, time.Now())
		waited := time.Since(busySince)
		if !e.mustWait(conflicted, waited) {
			return e, nil
		}
		if sleep(ctx, rereadGap(waited)) != nil {
			return nil, cloud.Errorf(cloud.Busy, "Azure is still changing VM %s (%s); %s when that has ended", place, e.vm.provisionedAs, willRetry)
		}
	}
}

// readWhenWritable reads the VM only once a write could follow at once, so that
// the reading is fresh and the batch has grown meanwhile.
func (e *vmEdit) readWhenWritable(ctx context.Context, ref cloud.VMRef, place vmPlace) (err error) {
	of := e.writeCall(place, e.usesUpdates(place))
	for _, b := range []*bucket{of.own, of.in.buckets.get(of.compute), of.in.buckets.get(of.arm)} {
		leave, err := b.admit(ctx)
		if err != nil {
			return cloud.Errorf(cloud.Unavailable, "cannot change VM %s: %w while waiting for Azure's rate limit; %s", place, err, willRetry)
		}
		defer leave()
	}
	if e.vm, err = e.readVM(ctx, ref); err != nil {
		return err
	}
	e.machine.observe(e.vm)
	// Where the size is unknown Azure judges, so that no VM is called full on a guess.
	ctx, cancel := context.WithTimeout(ctx, sizePatience)
	defer cancel()
	size, _ := e.sizeOf(ctx, e.vm)
	e.slots = cmp.Or(size.slots, maxLUN+1)
	return nil
}

// mustWait is true while a change to the VM's disks is running, however long that
// takes. Other work is waited for only if it is in the way, and not for long.
func (e *vmEdit) mustWait(conflicted bool, waited time.Duration) bool {
	if !inTransition(e.vm.provisionedAs) {
		return false
	}
	running, doubtful := false, conflicted
	for _, d := range e.vm.disks {
		switch {
		case d.detaching() && e.machine.overdue(d.id, e.forceDetachAfter):
			return false
		case d.progress == progressFailed:
		case d.detaching() || d.progress == progressRunning:
			running = true
		case d.progress == progressUnknown:
			doubtful = true
		}
	}
	return running || doubtful && waited < updatePatience
}
