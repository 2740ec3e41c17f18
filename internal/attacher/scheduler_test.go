package attacher

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

func schedule(t *testing.T, s *scheduler, try func(attempt) time.Duration) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { s.run(ctx, try) })
	t.Cleanup(func() { cancel(); running.Wait() })
}

func TestNeitherLaneWaitsBehindTheOthersBacklog(t *testing.T) {
	for _, ops := range [][2]operation{{opDetach, opAttach}, {opAttach, opDetach}} {
		synctest.Test(t, func(t *testing.T) {
			s, api, driverDone := newScheduler(20), rate.NewLimiter(200, 1), make(chan struct{})
			request := func() { time.Sleep(api.Reserve().Delay()) }
			reached := make(chan struct{})
			schedule(t, s, func(a attempt) time.Duration {
				request()
				if a.operation == ops[1] {
					request()
					close(reached)
				}
				a.unslotted(func() { <-driverDone })
				request()
				return 0
			})
			for i := range 1000 {
				s.add(task{name: fmt.Sprint(i), operation: ops[0]})
			}
			time.Sleep(time.Minute)
			close(driverDone)
			synctest.Wait()

			began := time.Now()
			s.add(task{name: "late", operation: ops[1]})
			<-reached
			if took := time.Since(began); took > 250*time.Millisecond {
				t.Errorf("one %s waited %v behind 1,000 of the other kind", ops[1], took)
			}
		})
	}
}

func TestBacklogIsServedNodeByNode(t *testing.T) {
	order := &nodeOrder{open: map[string]*[]*job{}}
	push := func(names ...string) {
		for _, name := range names {
			order.Push(&job{task: task{name: name, node: name[:1]}})
		}
	}
	push("a1", "b1", "a2", "c1", "b2")
	got := []string{order.Pop().name}
	push("a3", "b3") // a has had its turn, and b has not.
	for order.Len() > 0 {
		got = append(got, order.Pop().name)
	}
	if want := []string{"a1", "a2", "b1", "b2", "b3", "c1", "a3"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestDetachWaitsForTheRunningAttach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, started := newScheduler(2), make(chan operation, 9)
		schedule(t, s, func(a attempt) time.Duration {
			started <- a.operation
			a.unslotted(func() { time.Sleep(time.Minute) })
			return map[operation]time.Duration{opAttach: time.Hour}[a.operation]
		})
		began := time.Now()
		s.add(task{name: "va", operation: opAttach})
		<-started
		s.add(task{name: "va", operation: opDetach})
		if s.offer(task{name: "va", operation: opAttach, again: true}) {
			t.Error("a re-sync displaced the detach")
		}
		if op := <-started; op != opDetach || time.Since(began) != time.Minute {
			t.Errorf("%s began after %v", op, time.Since(began))
		}
		time.Sleep(2 * time.Hour)
		if len(started) > 0 {
			t.Error("the replaced attach was retried")
		}
	})
}

func TestOnlyNewsEndsABackOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		caches, err := newCaches(&rest.Config{Host: "https://127.0.0.1:1"}, "driver") // Never started.
		if err != nil {
			t.Fatal(err)
		}
		c := &controller{attacher: &attacher{Options: Options{Driver: "driver"}, caches: caches}, scheduler: newScheduler(2)}
		var attempts atomic.Int64
		schedule(t, c.scheduler, func(attempt) time.Duration { attempts.Add(1); return time.Hour })
		va := &storagev1.VolumeAttachment{
			ObjectMeta: metav1.ObjectMeta{Name: "va"},
			Spec:       storagev1.VolumeAttachmentSpec{Attacher: "driver", NodeName: "node", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: new("pv")}},
		}
		if err := caches.index.Add(va); err != nil {
			t.Fatal(err)
		}
		node := &storagev1.CSINode{
			ObjectMeta: metav1.ObjectMeta{Name: "node"},
			Spec:       storagev1.CSINodeSpec{Drivers: []storagev1.CSINodeDriver{{Name: "driver", NodeID: "vm"}}},
		}
		for _, step := range []struct {
			what   string
			happen func()
			want   int64
		}{
			{"it is created", func() { c.attachmentChanged(va) }, 1},
			{"its error is written", func() { c.attachmentChanged(va) }, 0},
			{"the driver registers", func() { c.csiNodeChanged(nil, node) }, 1},
			{"another driver registers", func() { c.csiNodeChanged(node, node) }, 0},
			{"its PV appears", func() { c.pvChanged(&corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv"}}) }, 1},
			{"the back-off passes", func() { time.Sleep(time.Hour) }, 1},
		} {
			step.happen()
			synctest.Wait()
			if got := attempts.Swap(0); got != step.want {
				t.Errorf("%d attempts when %s, want %d", got, step.what, step.want)
			}
		}
	})
}

func TestPassingErrorIsShownOnceItHasLasted(t *testing.T) {
	for _, test := range []struct {
		code             codes.Code
		call             time.Duration
		earliest, latest time.Duration
	}{
		{codes.Unavailable, 0, patience, patience + passingRetryMax},
		{codes.Unavailable, time.Minute, 2 * time.Minute, 2*time.Minute + time.Second},
		{codes.DeadlineExceeded, DefaultTimeout, DefaultTimeout, DefaultTimeout},
		{codes.PermissionDenied, 0, 0, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			j := &job{since: time.Now()}
			for {
				time.Sleep(test.call)
				show, wait := j.note(describe(status.Error(test.code, "trouble")))
				if show {
					break
				}
				time.Sleep(wait)
			}
			if took := time.Since(j.since); took < test.earliest || took > test.latest {
				t.Errorf("%+v: shown after %v", test, took)
			}
		})
	}
}
