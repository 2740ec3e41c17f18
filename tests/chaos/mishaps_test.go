package chaos

import (
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/pkg/cloud"
)

// mishap is something that befalls Berth. An error is the test's own failure.
type mishap struct {
	name string
	// short and long are how often it happens in one run of that length.
	short, long int
	kills       bool
	happen      func(*world, dice) error
}

func (m mishap) times(in plan) int {
	if in.long {
		return m.long
	}
	return m.short
}

var errNoChance = errors.New("the mishap cannot happen just now")

// mishaps holds three lists that run side by side, each in a random order.
var mishaps = [][]mishap{
	{
		{"controller killed", 0, 3, true, (*world).killController},
		{"controller killed while a VM is hidden", 1, 1, true, (*world).killControllerBlind},
		{"leader changed", 1, 3, true, (*world).changeLeader},
	},
	{
		{"node plugin killed", 2, 7, true, (*world).killPlugin},
		{"VM rebooted", 1, 2, true, (*world).rebootVM},
		{"VM rebuilt", 1, 1, true, (*world).rebuildVM},
		{"VM deleted", 1, 1, true, (*world).deleteVM},
		{"disk detached by hand", 6, 16, false, (*world).detachByHand},
		{"foreign disk moved", 3, 12, false, (*world).moveForeignDisk},
		{"guest's hot-plug changed", 2, 8, false, (*world).changeHotplug},
	},
	{
		{"VM hidden", 1, 5, false, (*world).hideVM},
		{"changes to VMs fail", 1, 2, false, (*world).failChanges},
		{"burst of faults", 2, 10, false, (*world).burst},
		{"cloud's own work", 3, 10, false, (*world).stir},
	},
}

// befall spreads mishaps evenly over the given number of calls.
func (w *world) befall(list []mishap, calls int64, d dice) {
	var deck []mishap
	for _, m := range list {
		if w.plan.kills || !m.kills {
			deck = append(deck, slices.Repeat([]mishap{m}, m.times(w.plan))...)
		}
	}
	d.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
	first := w.sent.Load()
	for i, m := range deck {
		if w.awaitCalls(first + int64(float64(calls)*(float64(i)+d.Float64())/float64(len(deck)))); w.ctx.Err() != nil {
			return
		}
		if err := m.happen(w, d); !errors.Is(err, errNoChance) {
			w.must(err)
			w.figures.mishaps.add(m.name, 1)
		}
	}
}

func (w *world) killOldestController() *process {
	oldest := w.controllers.retireOldest()
	oldest.kill()
	w.history.note(everything, "! %s killed", oldest.name)
	w.figures.kills.add("controller", 1)
	return oldest
}

func (w *world) killController(dice) error {
	<-w.killOldestController().silent
	return w.startController()
}

// killControllerBlind leaves the next controller unable to tell a hidden VM from none.
func (w *world) killControllerBlind(d dice) error {
	defer w.hide(w.busiestVM())()
	err := w.killController(d)
	w.last(d, time.Second, 100)
	return err
}

func (w *world) busiestVM() sim.VM {
	held := map[cloud.VMID]int{}
	for _, disk := range w.volumeDisks() {
		for holder := range disk.Holders {
			held[holder]++
		}
	}
	return slices.MaxFunc(w.liveNodes(), func(a, b *node) int { return held[a.vm.ID] - held[b.vm.ID] }).vm
}

// last waits for up to that long, and for that many calls, so that a mishap
// meets as much work on a slow machine as on a fast one.
func (w *world) last(d dice, most time.Duration, calls int64) {
	calls += w.sent.Load()
	w.pause(d.between(most/4, most))
	w.awaitCalls(calls)
}

func (w *world) changeLeader(d dice) error {
	if err := w.startController(); err != nil {
		return err
	}
	w.history.note(everything, "! a second controller serves")
	w.last(d, 1500*time.Millisecond, 60)
	<-w.killOldestController().silent
	return nil
}

func (w *world) killPluginOf(n *node) {
	n.plugin.kill()
	w.history.note(everything, "! plugin on %s killed", n.vm.Name)
	w.figures.kills.add("node plugin", 1)
}

// awaitStage aims a mishap at a stage, where it can do most harm.
func (w *world) awaitStage(n *node, d dice) {
	select {
	case <-n.staging:
		w.pause(d.between(time.Millisecond, 100*time.Millisecond))
	case <-time.After(300 * time.Millisecond):
	}
}

func (w *world) killPlugin(d dice) error {
	n := pick(d, w.liveNodes()...)
	w.awaitStage(n, d)
	w.killPluginOf(n)
	return w.startPlugin(n)
}

// crashVM ends a node's kernel.
func (w *world) crashVM(n *node, how string, end func() error) error {
	w.killPluginOf(n)
	w.devices.Lock()
	defer w.devices.Unlock()
	w.history.note(everything, "! %s %s", n.vm.Name, how)
	return w.checker.upset(n.vm.UUID, "", func() error { return errors.Join(end(), n.dropMounts()) })
}

func (w *world) rebootVM(d dice) error {
	n := pick(d, w.liveNodes()...)
	if err := w.crashVM(n, "rebooted", w.cloud.Guest(n.vm.ID).Reboot); err != nil {
		return err
	}
	return w.startPlugin(n)
}

// wearDown stands for the minutes in which a real VM goes before another has its name,
// so that no write planned for one can reach the other. The VM stops answering, and two
// requests through its queue show that the writes before them have been sent.
func (w *world) wearDown(n *node, d dice) error {
	err := w.cloud.HideVM(n.vm.ID, true)
	for range 2 {
		ask[csi.ControllerUnpublishVolumeResponse](&caller{w, d, map[*process]bool{}}, step{
			method: csi.Controller_ControllerUnpublishVolume_FullMethodName, object: n.vm.Name, deadline: patience, giveUp: once,
			request: &csi.ControllerUnpublishVolumeRequest{VolumeId: string(w.foreign[0]), NodeId: string(n.vm.NodeID)},
		})
	}
	return err
}

func (w *world) takeForeignDisksFrom(n *node) {
	for _, disk := range w.foreign {
		w.checker.moveForeign(disk, func(from cloud.VMID) cloud.VMID {
			if from != n.vm.ID {
				return from
			}
			for w.cloud.Detach(disk, from) != nil && w.ctx.Err() == nil {
				w.pause(5 * time.Millisecond) // The VM is busy.
			}
			return ""
		})
	}
}

func (w *world) destroyVM(n *node, how string, destroy func() error) error {
	return w.crashVM(n, how, func() error {
		n.gone.Store(true)
		return errors.Join(n.conn.Close(), destroy())
	})
}

func (w *world) deleteVM(d dice) error {
	n := pick(d, w.liveNodes()...)
	w.takeForeignDisksFrom(n)
	return w.destroyVM(n, "deleted", func() error { return w.cloud.DeleteVM(n.vm.ID) })
}

func (w *world) rebuildVM(d dice) error {
	n := pick(d, w.liveNodes()...)
	w.takeForeignDisksFrom(n)
	if err := w.wearDown(n, d); err != nil {
		return err
	}
	var rebuilt sim.VM
	if err := w.destroyVM(n, "rebuilt", func() (err error) {
		rebuilt, err = w.cloud.RebuildVM(n.vm.ID)
		return err
	}); err != nil {
		return err
	}
	// A pod's directory may be made meanwhile; that is empty, and does no harm.
	_ = os.RemoveAll(n.paths.KubeletDir)
	return w.addNode(rebuilt)
}

func (w *world) hideVM(d dice) error {
	defer w.hide(pick(d, w.liveNodes()...).vm)()
	w.last(d, time.Second, 40)
	return nil
}

func (w *world) hide(vm sim.VM) (show func()) {
	w.history.note(everything, "! %s hidden", vm.Name)
	// Either fails only if the VM has been deleted.
	_ = w.cloud.HideVM(vm.ID, true)
	return func() {
		_ = w.cloud.HideVM(vm.ID, false)
		w.history.note(everything, "! %s visible", vm.Name)
	}
}

// volumeDisks returns Berth's disks.
func (w *world) volumeDisks() []sim.Disk {
	return slices.DeleteFunc(w.cloud.Disks(), func(disk sim.Disk) bool { return !strings.HasPrefix(disk.Name, "pvc-") })
}

// shortestSwap is the least time in which one disk takes the place of another. It
// outlasts the 250 ms for which a node trusts a reading of Azure's metadata; a real
// detach and attach take seconds.
const shortestSwap = 300 * time.Millisecond

// detachByHand then puts a foreign disk in its place.
func (w *world) detachByHand(d dice) error {
	n := pick(d, w.liveNodes()...)
	w.awaitStage(n, d)
	held := slices.DeleteFunc(w.volumeDisks(), func(disk sim.Disk) bool { return disk.Holders[n.vm.ID] == nil })
	if len(held) == 0 || !w.cloud.showsSwaps() {
		return errNoChance
	}
	disk := pick(d, held...)
	// A device that is in use notices its loss, so it never lingers as a running one.
	w.cloud.Guest(n.vm.ID).SetLinger(pick(d, guest.LingerNever, guest.LingerDead))
	w.devices.Lock()
	err := w.checker.upset(n.vm.UUID, disk.ID, func() error { return w.cloud.Detach(disk.ID, n.vm.ID) })
	w.devices.Unlock()
	w.cloud.Guest(n.vm.ID).SetLinger(n.linger)
	if err != nil {
		return errNoChance
	}
	w.history.note(disk.Name, "! detached by hand from %s at %v", n.vm.Name, disk.Holders[n.vm.ID])
	w.pause(shortestSwap)
	w.placeForeignDisk(pick(d, w.foreign...), n.vm.ID, disk.Holders[n.vm.ID])
	return nil
}

func (w *world) moveForeignDisk(d dice) error {
	w.placeForeignDisk(pick(d, w.foreign...), pick(d, "", pick(d, w.liveNodes()...).vm.ID), nil)
	return nil
}

// placeForeignDisk gets as far as the cloud lets it, since a VM may be busy or full.
func (w *world) placeForeignDisk(disk cloud.DiskID, to cloud.VMID, slot cloud.PublishContext) {
	w.checker.moveForeign(disk, func(at cloud.VMID) cloud.VMID {
		if at != "" && w.cloud.Detach(disk, at) == nil {
			at = ""
		}
		if at == "" && to != "" && w.cloud.attachInPlace(disk, to, slot) == nil {
			at = to
		}
		w.history.note(everything, "! foreign disk %s is on %q", tail(disk), tail(at))
		return at
	})
}

func tail[ID ~string](id ID) string { return string(id[strings.LastIndex(string(id), "/")+1:]) }

func (w *world) changeHotplug(d dice) error {
	w.setHotplug(pick(d, w.liveNodes()...), pick(d, lingerings...), d.chance(0.15))
	return nil
}

var lingerings = []guest.Linger{guest.LingerStale, guest.LingerDead, guest.LingerStale, guest.LingerNever}

func (w *world) setHotplug(n *node, linger guest.Linger, missed bool) {
	n.linger = linger
	w.cloud.Guest(n.vm.ID).SetLinger(n.linger)
	w.cloud.Guest(n.vm.ID).MissHotplug(missed)
	w.history.note(everything, "! %s: devices linger in way %d; hot-plug is missed: %t", n.vm.Name, n.linger, missed)
}

var faultKinds = []sim.FaultKind{
	sim.Refuse, sim.Throttle, sim.ServerError, sim.FailInOperation, sim.LoseReply, sim.Preempt,
	sim.Delay, sim.SlowOperation, sim.StaleRead, sim.EmptyPage, sim.ExpireLogin,
}

func faultOf(kind sim.FaultKind, chance float64, d dice) sim.Fault {
	fault := sim.Fault{Kind: kind, Chance: chance, Delay: d.between(longestTransit/10, longestTransit)}
	if kind == sim.SlowOperation {
		fault.Delay *= 8 // It outlasts a restart.
	}
	return fault
}

// drizzle makes every kind of fault strike now and then.
func (w *world) drizzle(d dice) {
	// These can strike few calls, so they get a greater share of them.
	chances := map[sim.FaultKind]float64{sim.FailInOperation: 0.03, sim.Preempt: 0.03, sim.SlowOperation: 0.03, sim.StaleRead: 0.1, sim.EmptyPage: 0.2}
	for _, kind := range faultKinds {
		w.cloud.Faults().Inject(faultOf(kind, max(chances[kind], 0.005), d))
	}
}

func (w *world) burst(d dice) error {
	fault := faultOf(pick(d, faultKinds...), pick(d, 0.3, 1), d)
	fault.Operation = pick(d, "", "", sim.ReadVM, sim.ReadDisk, sim.Poll, sim.ChangeDisks, sim.CreateDisk, sim.DeleteDisk, sim.CreateSnapshot)
	if fault.Kind == sim.Throttle && d.chance(0.5) {
		fault.Delay = 0
	}
	if disks := w.volumeDisks(); len(disks) > 0 && d.chance(0.4) {
		fault.Target = pick(d, string(pick(d, disks...).ID), string(pick(d, w.liveNodes()...).vm.ID))
	}
	w.history.note(everything, "! faults begin: %+v", fault)
	remove := w.cloud.Faults().Inject(fault)
	w.last(d, 600*time.Millisecond, 30)
	remove()
	w.history.note(everything, "! faults end")
	return nil
}

func (w *world) failChanges(dice) error {
	w.history.note(everything, "! the next changes to VMs fail")
	w.cloud.Faults().Inject(sim.Fault{Kind: sim.FailInOperation, Operation: sim.ChangeDisks, Times: 6})
	return nil
}

func (w *world) stir(d dice) error {
	if disks := w.volumeDisks(); len(disks) > 0 {
		w.history.note(everything, "! %s", w.cloud.stir(d, pick(d, w.liveNodes()...).vm, pick(d, disks...)))
	}
	return nil
}
