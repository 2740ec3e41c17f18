package attachqueue

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

const writeTime = 3 * time.Second

// model is a cloud in memory, so that the queue's timing can be tested on a fake
// clock. The cases in tests/ run the same queue against the simulators.
type model struct {
	slots int
	// refuse may fail a write before it takes effect, and lose may fail it after.
	refuse, lose func(cloud.DiskChange) error
	// stuck VMs never become ready for a write.
	stuck map[cloud.VMID]bool
	// shareable is what a reading says of every disk.
	shareable bool

	mu      sync.Mutex
	holders map[cloud.DiskID]cloud.VMID
	writes  []cloud.DiskChange
	writing map[cloud.VMID]bool
}

func newModel(slots int) (*model, *Queues) {
	m := &model{slots: slots, holders: map[cloud.DiskID]cloud.VMID{}, writing: map[cloud.VMID]bool{}}
	m.refuse = func(cloud.DiskChange) error { return nil }
	m.lose = m.refuse
	return m, New(Options{Cloud: m, Recorded: func(context.Context, cloud.VM) map[cloud.DiskID]cloud.PublishContext { return nil }})
}

func (m *model) PrepareAttach(_ context.Context, request cloud.AttachRequest) (cloud.Attachment, error) {
	attachment := cloud.Attachment{Disk: cloud.DiskID(request.Volume), Shareable: m.shareable}
	if holder := m.holder(attachment.Disk); holder != "" {
		attachment.Holders = []cloud.VMID{holder}
	}
	return attachment, nil
}

func (m *model) EditVM(ctx context.Context, ref cloud.VMRef) (cloud.VMEdit, error) {
	if m.stuck[ref.ID] {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return modelEdit{m, m.read(ref)}, nil
}

func (m *model) holder(disk cloud.DiskID) cloud.VMID {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.holders[disk]
}

func (m *model) read(ref cloud.VMRef) cloud.VM {
	m.mu.Lock()
	defer m.mu.Unlock()
	vm := cloud.VM{Ref: ref, Name: string(ref.ID), FreeSlots: m.slots}
	for _, disk := range slices.Sorted(maps.Keys(m.holders)) {
		if m.holders[disk] == ref.ID {
			vm.Disks = append(vm.Disks, cloud.AttachedDisk{Disk: disk, Context: cloud.PublishContext{"disk": string(disk)}})
			vm.FreeSlots--
		}
	}
	return vm
}

type modelEdit struct {
	*model
	vm cloud.VM
}

func (e modelEdit) VM() cloud.VM { return e.vm }

func (e modelEdit) Apply(_ context.Context, change cloud.DiskChange) (cloud.VM, error) {
	e.begin(change)
	time.Sleep(writeTime)
	err := e.finish(change)
	return e.read(e.vm.Ref), err
}

func (e modelEdit) begin(change cloud.DiskChange) {
	free := e.read(e.vm.Ref).FreeSlots
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.writing[e.vm.Ref.ID] || len(change.Attach) > free || len(change.Attach)+len(change.Detach) == 0 {
		panic(fmt.Sprintf("overlapping, over-full or empty write: %+v", change))
	}
	e.writing[e.vm.Ref.ID] = true
	e.writes = append(e.writes, change)
}

func (e modelEdit) finish(change cloud.DiskChange) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.writing[e.vm.Ref.ID] = false
	if err := e.refuse(change); err != nil {
		return err
	}
	for _, attach := range change.Attach {
		if _, held := e.holders[attach.Disk]; held {
			return cloud.Errorf(cloud.Precondition, "a disk is attached elsewhere")
		}
	}
	for _, attach := range change.Attach {
		e.holders[attach.Disk] = e.vm.Ref.ID
	}
	for _, disk := range change.Detach {
		delete(e.holders, disk)
	}
	return e.lose(change)
}

func attaches(change cloud.DiskChange, disk cloud.DiskID) bool {
	return slices.ContainsFunc(change.Attach, func(a cloud.Attachment) bool { return a.Disk == disk })
}

func attach(ctx context.Context, q *Queues, vm cloud.VMID, disk cloud.DiskID) error {
	return attachWith(ctx, q.Join(cloud.VMRef{ID: vm}, time.Now()), disk)
}

func attachWith(ctx context.Context, ticket *Ticket, disk cloud.DiskID) error {
	outcome, err := ticket.Attach(ctx, Attach{cloud.Attachment{Disk: disk}, cloud.AttachRequest{Volume: cloud.VolumeID(disk)}})
	if err == nil && outcome.Context["disk"] != string(disk) {
		panic(fmt.Sprintf("%s was given the slot of %v", disk, outcome.Context))
	}
	return err
}

func detach(ctx context.Context, q *Queues, vm cloud.VMID, disk cloud.DiskID) error {
	_, err := q.Join(cloud.VMRef{ID: vm}, time.Now()).Detach(ctx, disk)
	return err
}

func diskID(n int) cloud.DiskID { return cloud.DiskID(fmt.Sprintf("disk-%02d", n)) }

// stream starts calls a gap apart, and returns their errors once all have ended.
func stream(count int, gap time.Duration, call func(n int) error) []error {
	errs := make([]error, count)
	var calls sync.WaitGroup
	for n := range count {
		if n > 0 {
			time.Sleep(gap)
		}
		calls.Go(func() { errs[n] = call(n) })
	}
	calls.Wait()
	return errs
}
