package failover

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyTwoAgreeingReadingsConfirm(t *testing.T) {
	off, otherOff := finding{state: vmOff, nodeID: "a"}, finding{state: vmOff, nodeID: "b"}
	deleted, running, unknown := finding{state: vmDeleted, nodeID: "a"}, finding{state: vmRunning, nodeID: "a"}, finding{state: vmUnknown, nodeID: "a"}
	o := &outage{}
	for i, found := range []finding{off, running, running, off, unknown, unknown, off, otherOff, off, deleted} {
		if o.observe(found, usualPace) {
			t.Errorf("reading %d confirmed %+v", i, found)
		}
	}
	if !o.observe(deleted, usualPace) {
		t.Error("a second reading did not confirm")
	}
}

func TestPaceIsQuickAndSparesTheReadBucket(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := &outage{noticed: time.Now()}
		for !o.observe(finding{state: vmOff}, usualPace) {
			time.Sleep(time.Until(o.nextLook))
		}
		if took := time.Since(o.noticed); took < 3*time.Second || took > 10*time.Second {
			t.Errorf("a VM that is off was confirmed after %v", took)
		}

		// A dead VM is read again while the cap holds its taint back.
		for _, state := range []vmState{vmRunning, vmUnknown, vmOff} {
			o, reads := &outage{noticed: time.Now()}, map[time.Duration]int{}
			for time.Since(o.noticed) < time.Hour {
				o.observe(finding{state: state}, usualPace)
				reads[time.Since(o.noticed).Truncate(time.Minute)]++
				time.Sleep(time.Until(o.nextLook))
			}
			if first, later := reads[0], reads[30*time.Minute]; first > 7 || later != 2 {
				t.Errorf("%s: %d reads in the first minute, and %d in a later one", state, first, later)
			}
		}
	})
}
