package cases

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv"
)

func (l *lab) attachAll(volumes []rig.Volume, vm sim.VM) []error {
	return atOnce(len(volumes), func(n int) error {
		_, err := l.Attach(l.ctx, volumes[n], vm.NodeID)
		return err
	})
}

// abandon starts a call, and leaves it as soon as the cloud has got its write.
func (l *lab) abandon(operation sim.Operation, call func(context.Context) error) {
	ctx, cancel := context.WithCancel(l.ctx)
	before, ended := l.cloud.Calls().Counts().Of(operation), make(chan error)
	go func() { ended <- call(ctx) }()
	testenv.Eventually(l.t, func() error {
		if l.cloud.Calls().Counts().Of(operation) == before || l.cloud.Idle() {
			return fmt.Errorf("no %s is running", operation)
		}
		return nil
	})
	cancel()
	wantError(l.t, <-ended, codes.Canceled)
}

// The first write is slow, so that however late a call is, it makes the second.
func TestSixteenPublishesAtOnceMakeAtMostTwoWrites(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{OperationTime: time.Second})
		volumes := l.createMany(16)
		l.cloud.Calls().Reset()
		must(t, errors.Join(l.attachAll(volumes, l.vms[0])...))
		if calls := l.cloud.Calls().Counts(); calls.Of(sim.ChangeDisks) > 2 {
			t.Fatalf("calls: %v", calls)
		}
		slots := map[string]bool{}
		for _, volume := range volumes {
			l.wantHolders(volume, l.vms[0])
			slots[fmt.Sprint(l.disk(volume).Holders)] = true
		}
		if len(slots) != len(volumes) {
			t.Fatalf("slots are not distinct: %v", slots)
		}
	})
}

func TestDisksPublishedAcrossARestartGetDistinctConfirmedSlots(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volumes, vm := l.createMany(2), l.vms[0]
		l.cloud.Faults().Inject(sim.Fault{Kind: sim.SlowOperation, Operation: sim.ChangeDisks, Delay: 2 * time.Second, Times: 1})
		l.abandon(sim.ChangeDisks, func(ctx context.Context) error {
			_, err := l.Attach(ctx, volumes[0], vm.NodeID)
			return err
		})
		l.restart()
		second, first := l.attach(volumes[1], vm), l.attach(volumes[0], vm)
		if fmt.Sprint(first) == fmt.Sprint(second) {
			t.Fatalf("both got %v", first)
		}
	})
}

func TestRetryJoinsAnAttachThatOutlivedItsDeadline(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{OperationTime: 2 * time.Second})
		volume := l.create("slow")
		l.abandon(sim.ChangeDisks, func(ctx context.Context) error {
			_, err := l.Attach(ctx, volume, l.vms[0].NodeID)
			return err
		})
		l.attach(volume, l.vms[0])
		if writes := l.cloud.Calls().Counts().Of(sim.ChangeDisks); writes != 1 {
			t.Fatalf("%d writes", writes)
		}
	})
}

func TestUnpublishAfterAnAbandonedAttachLeavesTheDiskDetached(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volume := l.create("slow")
		l.cloud.Faults().Inject(sim.Fault{Kind: sim.SlowOperation, Operation: sim.ChangeDisks, Delay: 2 * time.Second, Times: 1})
		l.abandon(sim.ChangeDisks, func(ctx context.Context) error {
			_, err := l.Attach(ctx, volume, l.vms[0].NodeID)
			return err
		})
		l.restart()
		must(t, l.Detach(l.ctx, volume, l.vms[0].NodeID))
		if !l.cloud.Idle() {
			t.Fatal("the detach was reported while the attach could still land")
		}
		l.wantHolders(volume)
	})
}

func TestBatchLargerThanTheFreeSlotsFillsThemAndKeepsForeignDisks(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		vm := l.vms[0]
		foreign, volumes := l.addForeignDisks(vm, vm.FreeSlots-3), l.createMany(5)
		attached := 0
		for n, err := range l.attachAll(volumes, vm) {
			if err == nil {
				attached++
				l.wantHolders(volumes[n], vm)
			} else {
				wantError(t, err, codes.ResourceExhausted, vm.Name, "no free disk slot")
				l.wantHolders(volumes[n])
			}
		}
		if attached != 3 {
			t.Fatalf("%d attached, want 3", attached)
		}
		for _, disk := range foreign {
			l.wantHolders(disk, vm)
		}
	})
}

func TestMemberThatFailsDoesNotFailItsBatch(t *testing.T) {
	for _, fault := range []sim.FaultKind{sim.Refuse, sim.FailInOperation} {
		t.Run(string(fault), func(t *testing.T) {
			onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
				l := newLab(t, kind, sim.Options{})
				volumes, vm := l.createMany(4), l.vms[0]
				l.cloud.Faults().Inject(sim.Fault{Kind: fault, Operation: sim.ChangeDisks, Target: string(l.disk(volumes[1]).ID)})
				errs := l.attachAll(volumes, vm)
				if errs[1] == nil {
					t.Fatal("the bad disk was reported attached")
				}
				for _, n := range []int{0, 2, 3} {
					must(t, errs[n])
					l.wantHolders(volumes[n], vm)
				}
			})
		})
	}
}

func TestPassingFaultsOfAWriteDoNotReachTheCaller(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volume := l.create("data")
		for _, fault := range []sim.FaultKind{sim.LoseReply, sim.ServerError, sim.Preempt, sim.ExpireLogin} {
			l.cloud.Faults().Inject(sim.Fault{Kind: fault, Operation: sim.ChangeDisks, Times: 1})
			l.attach(volume, l.vms[0])
			l.cloud.Faults().Inject(sim.Fault{Kind: fault, Operation: sim.ChangeDisks, Times: 1})
			must(t, l.Detach(l.ctx, volume, l.vms[0].NodeID))
			l.wantHolders(volume)
			if struck := l.cloud.Faults().Struck(fault); struck != 2 {
				t.Fatalf("%s struck %d times", fault, struck)
			}
		}
	})
}

func TestThrottledVMDelaysNoOtherAndIsNotCalledFull(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volumes := l.createMany(2)
		lift := l.cloud.Faults().Inject(sim.Fault{Kind: sim.Throttle, Operation: sim.ChangeDisks, Target: string(l.vms[0].ID)})
		defer lift()
		ctx, giveUp := context.WithCancel(l.ctx)
		throttled := make(chan error)
		go func() {
			_, err := l.Attach(ctx, volumes[0], l.vms[0].NodeID)
			throttled <- err
		}()
		testenv.Eventually(t, func() error {
			if l.cloud.Faults().Struck(sim.Throttle) == 0 {
				return errors.New("not throttled yet")
			}
			return nil
		})
		l.attach(volumes[1], l.vms[1])
		giveUp()
		if err := <-throttled; status.Code(err) != codes.Canceled {
			wantError(t, err, codes.Unavailable)
		}
	})
}

func TestShrinkingPoolMovesItsDisksWithoutListsOrThrottling(t *testing.T) {
	t.Parallel()
	const staying, leaving, disksEach = 20, 5, 8
	l := newLab(t, clouds.Azure(), sim.Options{VMs: staying + leaving, Speedup: 1, OperationTime: 200 * time.Millisecond})
	volumes := l.createMany(leaving * disksEach)
	from := func(n int) sim.VM { return l.vms[staying+n%leaving] }
	must(t, errors.Join(atOnce(len(volumes), func(n int) error {
		_, err := l.Attach(l.ctx, volumes[n], from(n).NodeID)
		return err
	})...))
	l.cloud.Calls().Reset()
	must(t, errors.Join(atOnce(len(volumes), func(n int) error {
		if err := l.Detach(l.ctx, volumes[n], from(n).NodeID); err != nil {
			return err
		}
		_, err := l.Attach(l.ctx, volumes[n], l.vms[n%staying].NodeID)
		return err
	})...))
	if calls := l.cloud.Calls().Counts(); calls.Of(sim.List) > 0 || calls.Throttled() > 0 {
		t.Fatalf("calls: %v", calls)
	}
	for n, volume := range volumes {
		l.wantHolders(volume, l.vms[n%staying])
	}
}

func TestDiskPublishedToTwoNodesAtOnceGetsOneWriter(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volume := l.create("contested")
		errs := atOnce(2, func(n int) error {
			_, err := l.Attach(l.ctx, volume, l.vms[n].NodeID)
			return err
		})
		winner := 0
		if errs[0] != nil {
			winner = 1
		}
		must(t, errs[winner])
		wantError(t, errs[1-winner], codes.FailedPrecondition, l.vms[winner].Name)
		l.wantHolders(volume, l.vms[winner])
		wantError(t, l.Delete(l.ctx, volume), codes.FailedPrecondition)
	})
}

func TestHeldDiskIsRefusedWithoutAReconfigure(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.VSphere(), sim.Options{})
	volume := l.create("held")
	must(t, l.cloud.Attach(l.disk(volume).ID, l.vms[0].ID))
	_, err := l.Attach(l.ctx, volume, l.vms[1].NodeID)
	wantError(t, err, codes.FailedPrecondition, l.vms[0].Name)
	if writes := l.cloud.Calls().Counts().Of(sim.ChangeDisks); writes != 0 {
		t.Fatalf("%d reconfigures", writes)
	}
}

func TestSharedDiskGoesToSeveralNodesOnlyAsRawBlock(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.Azure(), sim.Options{})
	claim := rig.Claim("shared")
	claim.Parameters = map[string]string{"skuName": "Premium_LRS", "maxShares": "2", "cachingMode": "None"}
	claim.VolumeCapabilities[0].AccessMode.Mode = csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER
	_, err := l.Create(l.ctx, claim)
	wantError(t, err, codes.InvalidArgument, "volumeMode Block")

	claim.VolumeCapabilities[0].AccessType = rig.Block().GetAccessType()
	volume, err := l.Create(l.ctx, claim)
	must(t, err)
	l.attach(volume, l.vms[0])
	exclusive := volume
	exclusive.Capability = rig.Block()
	_, err = l.Attach(l.ctx, exclusive, l.vms[1].NodeID)
	wantError(t, err, codes.FailedPrecondition, l.vms[0].Name)
	_, err = l.Attach(l.ctx, volume, l.vms[1].NodeID)
	must(t, err)
	l.wantHolders(volume, l.vms[0], l.vms[1])

	must(t, l.Detach(l.ctx, volume, ""))
	l.wantHolders(volume)
}
