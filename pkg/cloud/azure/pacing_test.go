package azure_test

import (
	"sync"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/pkg/cloud"
)

func TestBurstBeyondARMsBucketsGetsNo429(t *testing.T) {
	// At the real rates, these calls overdraw the buckets for writes and for reads.
	r := newRig(t, rigOptions{Options: sim.Options{VMs: 205, Speedup: 1, OperationTime: 50 * time.Millisecond}})
	var changes []cloud.DiskChange
	for _, vm := range r.vms {
		disk, err := r.sim.CreateDisk(vm.Name, oneGiB, vm.ID)
		r.must(err)
		changes = append(changes, r.attaching(cloud.Volume{ID: cloud.VolumeID(disk.ID), Context: cloud.VolumeContext{"requestedsizegib": "1"}}))
	}
	var attaches sync.WaitGroup
	for i, vm := range r.vms {
		attaches.Go(func() {
			edit, err := r.EditVM(r.ctx, refOf(vm))
			if err == nil {
				var after cloud.VM
				after, err = edit.Apply(r.ctx, changes[i])
				r.wantEqual("confirmed disks", confirmedOn(after), []string{vm.Name + "@0"})
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
	attaches.Wait()
	counts := r.sim.Calls().Counts()
	r.wantEqual("429s, writes, lists", []int{counts.Throttled(), counts.Writes(), counts.Of(sim.List)}, []int{0, len(r.vms), 0})
}

func TestStreamOfWritesFollowsTheCloudsRateAndNeverEmptiesTheBucket(t *testing.T) {
	// At the documented rate this would take seven minutes, far beyond the rig's deadline.
	r := newRig(t, rigOptions{Options: sim.Options{Speedup: 200}})
	vm, a := r.vms[0], r.disk("a")
	for range 20 {
		r.apply(vm, r.attaching(a))
		r.apply(vm, detaching(a))
	}
	left, err := r.sim.FewestWritesLeft(vm.ID)
	r.must(err)
	if throttled := r.sim.Calls().Counts().Throttled(); left < 1 || throttled > 0 {
		t.Errorf("%d writes were left at the least, and %d calls were throttled", left, throttled)
	}
}

func TestThrottledVMObeysRetryAfterAndDelaysNoOther(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.inject(sim.Fault{Kind: sim.Throttle, Operation: sim.ChangeDisks, Delay: time.Hour, Times: 1})
	r.wantError(r.try(r.vms[0], r.attaching(r.disk("a"))), cloud.Unavailable, "rate limit")
	r.sim.Calls().Reset()
	_, err := r.EditVM(r.soon(), refOf(r.vms[0]))
	r.wantError(err, cloud.Unavailable, "rate limit")
	r.wantEqual("calls during the wait", r.sim.Calls().Counts().Total(), 0)
	r.apply(r.vms[1], r.attaching(r.disk("b")))
}

func TestBucketThatAnotherClientEmptiedCostsOne429(t *testing.T) {
	r := newRig(t, rigOptions{Options: sim.Options{Speedup: 5}})
	vm, change := r.vms[0], r.attaching(r.disk("a"))
	edit := r.edit(vm)
	r.must(r.sim.SpendWrites(vm.ID))
	_, err := edit.Apply(r.ctx, change)
	r.wantError(err, cloud.Unavailable)
	r.apply(vm, change)
	r.wantEqual("429s", r.sim.Calls().Counts().Throttled(), 1)
}

func TestLongPollHintIsNotObeyed(t *testing.T) {
	for _, hints := range []azuresim.Hints{azuresim.NoHints, azuresim.ShortHints, azuresim.LongHint} {
		// In so slow a cloud, any hint is far beyond the rig's deadline.
		r := newRig(t, rigOptions{Options: sim.Options{Speedup: 0.001, OperationTime: 500 * time.Millisecond}, switches: azuresim.Switches{Hints: hints}})
		r.apply(r.vms[0], r.attaching(r.disk("a")))
	}
}
