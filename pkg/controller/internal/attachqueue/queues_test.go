package attachqueue

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/berth-csi/berth/pkg/cloud"
)

func attachAll(t *testing.T, q *Queues, count int, gap time.Duration) []error {
	return stream(count, gap, func(n int) error { return attach(t.Context(), q, "vm", diskID(n)) })
}

func wantFailed(t *testing.T, errs []error, want ...int) {
	t.Helper()
	var failed []int
	for n, err := range errs {
		if err != nil {
			failed = append(failed, n)
		}
	}
	if !slices.Equal(failed, want) {
		t.Fatalf("calls %v failed, want %v: %v", failed, want, errors.Join(errs...))
	}
}

func wantWrites(t *testing.T, m *model, want int) {
	t.Helper()
	if len(m.writes) != want {
		t.Fatalf("%d writes, want %d: %+v", len(m.writes), want, m.writes)
	}
}

func TestRequestsAtKubernetesPaceShareOneWrite(t *testing.T) {
	for _, gap := range []time.Duration{0, 100 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			m, q := newModel(16)
			wantFailed(t, attachAll(t, q, 16, gap))
			wantWrites(t, m, 1)
		})
	}
}

func TestBurstOverManyVMsMakesOneWriteForEach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const vms, disks = 100, 4
		m, q := newModel(16)
		// Each VM hears of a disk every 300 ms, which alone would close its batch.
		wantFailed(t, stream(vms*disks, 3*time.Millisecond, func(n int) error {
			return attach(t.Context(), q, cloud.VMID(diskID(n%vms)), diskID(n))
		}))
		wantWrites(t, m, vms)
	})
}

func TestLoneRequestWaitsOnlyTheShortestQuiet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, q := newModel(16)
		began := time.Now()
		wantFailed(t, attachAll(t, q, 1, 0))
		if took := time.Since(began); took != shortestQuiet+writeTime {
			t.Fatalf("took %s", took)
		}
	})
}

func TestTrickleDoesNotStarveItsFirstRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, q := newModel(200)
		wantFailed(t, stream(200, 100*time.Millisecond, func(n int) error {
			ctx, cancel := context.WithTimeout(t.Context(), longestGather+writeTime+time.Millisecond)
			defer cancel()
			began := time.Now()
			if err := attach(ctx, q, "vm", diskID(n)); err != nil || time.Since(began) > 2*writeTime+longestQuiet {
				return errors.Join(err, errors.New("starved"))
			}
			return nil
		}))
	})
}

func TestAttachesAndDetachesShareOneWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(16)
		wantFailed(t, attachAll(t, q, 8, 0))
		wantFailed(t, stream(9, 0, func(n int) error {
			if n < 8 {
				return detach(t.Context(), q, "vm", diskID(n))
			}
			return attach(t.Context(), q, "vm", diskID(n))
		}))
		wantWrites(t, m, 2)
	})
}

func TestSlotsGoInOrderOfArrivalNotOfPreparation(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(3)
		errs := stream(5, time.Millisecond, func(n int) error {
			ticket := q.Join(cloud.VMRef{ID: "vm"}, time.Now())
			time.Sleep(time.Duration(5-n) * 100 * time.Millisecond)
			return attachWith(t.Context(), ticket, diskID(n))
		})
		wantFailed(t, errs, 3, 4)
		wantWrites(t, m, 1)
		if cloud.KindOf(errs[3]) != cloud.Exhausted {
			t.Fatalf("overflow got %v", errs[3])
		}
	})
}

func TestAttachToFullVMWaitsForTheDetachBesideIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(1)
		m.holders["old"] = "vm"
		wantFailed(t, stream(2, time.Millisecond, func(n int) error {
			if n == 0 {
				return attach(t.Context(), q, "vm", "new")
			}
			return detach(t.Context(), q, "vm", "old")
		}))
	})
}

func TestDiskThatIsSlowToPrepareHoldsUpNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, q := newModel(16)
		defer q.Join(cloud.VMRef{ID: "vm"}, time.Now()).Leave()
		began := time.Now()
		wantFailed(t, attachAll(t, q, 1, 0))
		if took := time.Since(began); took > preparingGrace+writeTime {
			t.Fatalf("took %s", took)
		}
	})
}

func TestDisksThatAreAllSlowToPrepareShareOneWrite(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(16)
		wantFailed(t, stream(4, 0, func(n int) error {
			ticket := q.Join(cloud.VMRef{ID: "vm"}, time.Now())
			time.Sleep(10*time.Second + time.Duration(n)*preparingGrace/2)
			return attachWith(t.Context(), ticket, diskID(n))
		}))
		wantWrites(t, m, 1)
	})
}

// slowToPrepare takes as long over a disk as the volume's ID says.
type slowToPrepare struct{ Cloud }

func (slowToPrepare) PrepareAttach(_ context.Context, request cloud.AttachRequest) (cloud.Attachment, error) {
	takes, err := time.ParseDuration(string(request.Volume))
	time.Sleep(takes)
	return cloud.Attachment{}, err
}

func TestVMsTakeTurnsToPrepareAndStuckOnesLoseTheirs(t *testing.T) {
	for takes, wantWait := range map[cloud.VolumeID]time.Duration{"100ms": 100 * time.Millisecond, "1h": longestTurn} {
		synctest.Test(t, func(t *testing.T) {
			q := New(Options{Cloud: slowToPrepare{}})
			prepare := func(vm int, takes cloud.VolumeID) {
				ticket := q.Join(cloud.VMRef{ID: cloud.VMID(diskID(vm))}, time.Now())
				defer ticket.Leave()
				if _, err := ticket.Prepare(t.Context(), cloud.AttachRequest{Volume: takes}); err != nil {
					t.Error(err)
				}
			}
			for n := range 4 * vmsPreparing {
				go prepare(n%vmsPreparing, takes)
			}
			synctest.Wait()
			began := time.Now()
			if prepare(vmsPreparing, "0s"); time.Since(began) != wantWait {
				t.Errorf("waited %s behind disks that take %s", time.Since(began), takes)
			}
			time.Sleep(time.Hour)
		})
	}
}

func TestStuckVMHoldsUpNoOtherAndIsLeftWithItsCallers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(16)
		m.stuck = map[cloud.VMID]bool{"stuck": true}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		vms := []cloud.VMID{"stuck", "vm"}
		wantFailed(t, stream(2, 0, func(n int) error { return attach(ctx, q, vms[n], diskID(n)) }), 0)
		synctest.Wait()
		if q.oldestAge() != 0 || len(q.lanes) != 0 {
			t.Fatalf("lanes remain: %v", q.lanes)
		}
	})
}

func TestUnsentWorkIsDroppedAndSentWorkIsSeenThrough(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(16)
		limits := []time.Duration{shortestQuiet / 2, writeTime / 2}
		wantFailed(t, stream(2, 0, func(n int) error {
			ctx, cancel := context.WithTimeout(t.Context(), limits[n])
			defer cancel()
			return attach(ctx, q, "vm", diskID(n))
		}), 0)
		if m.holder(diskID(0)) != "" || m.holder(diskID(1)) != "vm" {
			t.Fatalf("holders: %v", m.holders)
		}
	})
}

func TestOneBadDiskFailsAlone(t *testing.T) {
	bad := diskID(5)
	refuseWith := func(err error) func(*model) {
		return func(m *model) {
			m.refuse = func(change cloud.DiskChange) error {
				if attaches(change, bad) {
					return err
				}
				return nil
			}
		}
	}
	for name, c := range map[string]struct {
		spoil  func(*model)
		writes int
	}{
		"named by the cloud":     {refuseWith(cloud.Blame(bad, errors.New("bad"))), 2},
		"found by inspection":    {func(m *model) { m.holders[bad] = "other" }, 2},
		"shared behind our back": {func(m *model) { m.holders[bad], m.shareable = "other", true }, 2},
		"found by halving":       {refuseWith(errors.New("bad")), 9},
		"that looks passing":     {refuseWith(cloud.Errorf(cloud.Unavailable, "bad")), 11},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m, q := newModel(32)
				c.spoil(m)
				wantFailed(t, attachAll(t, q, 16, time.Millisecond), 5)
				wantWrites(t, m, c.writes)

				m.writes = nil
				wantFailed(t, stream(4, time.Millisecond, func(n int) error { return attach(t.Context(), q, "vm", diskID(5+n*20)) }), 0)
				if first := m.writes[0]; len(first.Attach) != 3 || attaches(first, bad) {
					t.Fatalf("the bad disk's retry was mixed with others: %+v", m.writes)
				}
			})
		})
	}
}

func TestFaultOfTheVMDoesNotEmptyItsWriteBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(16)
		m.refuse = func(cloud.DiskChange) error { return cloud.Errorf(cloud.Denied, "no right") }
		for _, err := range attachAll(t, q, 16, 0) {
			if cloud.KindOf(err) != cloud.Denied {
				t.Fatalf("got %v", err)
			}
		}
		wantWrites(t, m, 6)
	})
}

func TestLostReplyIsSettledByReadingNotByWritingAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(16)
		m.lose = func(cloud.DiskChange) error { return cloud.Errorf(cloud.Uncertain, "lost") }
		wantFailed(t, attachAll(t, q, 4, 0))
		wantWrites(t, m, 1)
	})
}

func TestDetachAfterAttachOfOneDiskEndsDetached(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, q := newModel(16)
		steps := []func(context.Context, *Queues, cloud.VMID, cloud.DiskID) error{attach, detach}
		wantFailed(t, stream(2, time.Millisecond, func(n int) error { return steps[n](t.Context(), q, "vm", "disk") }))
		if m.holder("disk") != "" {
			t.Fatal("the disk is still attached")
		}
	})
}

// The model panics on a write that overlaps another, is empty or overfills the VM.
func TestEveryRequestIsAnsweredTruthfully(t *testing.T) {
	type step struct {
		Attach        bool
		VM            cloud.VMID
		Disk          int
		After, Within time.Duration
	}
	millis := func(most int64) *rapid.Generator[time.Duration] {
		return rapid.Map(rapid.Int64Range(0, most), func(n int64) time.Duration { return time.Duration(n) * time.Millisecond })
	}
	steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
		return step{
			rapid.Bool().Draw(t, "attach"), rapid.SampledFrom([]cloud.VMID{"a", "b"}).Draw(t, "vm"), rapid.IntRange(0, 7).Draw(t, "disk"),
			millis(5000).Draw(t, "after"), millis(60000).Draw(t, "within"),
		}
	}), 1, 40)
	faults := rapid.SliceOf(rapid.SampledFrom([]cloud.Kind{-1, cloud.Internal, cloud.Busy, cloud.Uncertain, cloud.Unauthenticated}))

	rapid.Check(t, func(rt *rapid.T) {
		plan, refusals, losses := steps.Draw(rt, "steps"), faults.Draw(rt, "refusals"), faults.Draw(rt, "losses")
		var lies []error
		var lanes int
		synctest.Test(t, func(t *testing.T) {
			m, q := newModel(3)
			m.refuse, m.lose = inTurn(refusals), inTurn(losses)
			lies = stream(len(plan), time.Microsecond, func(n int) error {
				s, call := plan[n], detach
				if s.Attach {
					call = attach
				}
				time.Sleep(s.After)
				ctx, cancel := context.WithTimeout(t.Context(), s.Within)
				defer cancel()
				// A write takes time, so none can land between the answer and this look.
				if call(ctx, q, s.VM, diskID(s.Disk)) == nil && (m.holder(diskID(s.Disk)) == s.VM) != s.Attach {
					return errors.New("false success")
				}
				return nil
			})
			synctest.Wait()
			lanes = len(q.lanes)
		})
		if err := errors.Join(lies...); err != nil || lanes != 0 {
			rt.Fatalf("%v; %d lanes remain", err, lanes)
		}
	})
}

// inTurn fails writes with each kind in turn. A negative kind is a success.
func inTurn(kinds []cloud.Kind) func(cloud.DiskChange) error {
	return func(cloud.DiskChange) (err error) {
		if len(kinds) > 0 {
			if kinds[0] >= 0 {
				err = cloud.Errorf(kinds[0], "injected")
			}
			kinds = kinds[1:]
		}
		return err
	}
}
