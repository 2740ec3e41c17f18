package chaos

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
)

const patience = 3 * time.Minute

// plan is the shape of one run.
type plan struct {
	long, kills, metrics bool
	nodes, volumes       int
	// calls is the least number of CSI calls in a storm.
	calls int64
	// podLife is the most calls that come while one pod runs.
	podLife int
	// fileSystems is the share of volumes that are not raw. temptations is the share
	// of visits that ask for a file system on a disk that has other data.
	fileSystems, temptations float64
	// patience is how long it may take for the next volume to finish, once faults have stopped.
	patience time.Duration
	// complain gets the account of the first violation. Nil fails the test.
	complain func(string)
}

// world is one simulated cloud, the berth processes on it, and their checker.
type world struct {
	t       *testing.T
	ctx     context.Context
	end     context.CancelFunc
	plan    plan
	seed    uint64
	dice    dice
	cloud   simulator
	rig     *rig.Rig
	checker *checker
	history history
	figures *figures

	controllers controllers
	// spare is a VM that is off.
	spare   sim.VM
	foreign []cloud.DiskID
	// devices is held to take a device away, and shared for I/O.
	devices      sync.RWMutex
	calm         atomic.Bool
	sent, serial atomic.Int64
	failed       sync.Once

	mu    sync.Mutex
	nodes []*node
}

func newWorld(t *testing.T, kind string, seed uint64, shape plan, counts *figures) *world {
	testenv.RequireRoot(t)
	testenv.RequireTool(t, "mkfs.ext4")
	testenv.RequireTool(t, "mkfs.xfs")
	dir := memoryDir(t)
	if shape.complain == nil {
		shape.complain = func(text string) { t.Error(text) }
	}
	w := &world{t: t, plan: shape, seed: seed, dice: newDice(seed, 0), figures: counts}
	started, drawn, err := starters[kind](sim.Options{
		Dir: filepath.Join(dir, "cloud"), VMs: shape.nodes + 1, Guests: true, Seed: seed,
		OperationTime: 30 * time.Millisecond, DiskTime: 20 * time.Millisecond, Speedup: 1000,
	}, w.dice)
	check(t, err)
	t.Logf("seed %d: %s", seed, drawn)
	w.cloud, w.checker = started, newChecker(started, w.report)
	w.rig = &rig.Rig{Berth: berth(t), Kind: kind, Cloud: started, Dir: filepath.Join(dir, "rig")}
	w.ctx, w.end = context.WithCancel(context.Background())
	t.Cleanup(func() {
		w.end()
		w.failed.Do(func() {})
		if err := w.rig.Close(); err != nil {
			t.Error(err)
		}
		check(t, w.cloud.Close())
	})

	check(t, os.Mkdir(w.rig.Dir, 0o750))
	check(t, w.startController())
	vms := started.VMs()
	w.spare = vms[shape.nodes]
	check(t, started.SetPower(w.spare.ID, cloud.PoweredOff))
	for i, vm := range vms[:shape.nodes] {
		check(t, w.addNode(vm))
		w.setHotplug(w.nodes[i], lingerings[i%len(lingerings)], false)
	}
	w.addForeignDisks()
	return w
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// memoryDir has a short path, allows device nodes, and makes fsync cheap.
func memoryDir(t *testing.T) string {
	dir, err := os.MkdirTemp("", "chaos")
	check(t, err)
	t.Cleanup(func() { check(t, os.Remove(dir)) })
	check(t, unix.Mount("chaos", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

// addForeignDisks makes them larger than any volume, so that size gives none away.
// Half are blank, and would be formatted if taken for a volume.
func (w *world) addForeignDisks() {
	for i := range 6 {
		disk, err := w.cloud.CreateDisk(fmt.Sprint("foreign-", i), 8*rig.GiB, w.spare.ID)
		check(w.t, err)
		if i%2 == 0 {
			check(w.t, spot{path: disk.File}.write(stamp(disk.Name)))
		}
		w.foreign = append(w.foreign, disk.ID)
		w.checker.addForeign(disk)
		w.placeForeignDisk(disk.ID, w.nodes[i%len(w.nodes)].vm.ID, nil)
	}
}

// run is one storm and the calm after it, in which every volume must be read and deleted.
func (w *world) run(mishaps [][]mishap) {
	w.calm.Store(false)
	w.drizzle(w.dice)
	var storms sync.WaitGroup
	finished := make(chan struct{}, w.plan.volumes)
	for range w.plan.volumes {
		c := &caller{w, w.dice.fork(), map[*process]bool{}}
		go func() {
			c.live()
			finished <- struct{}{}
		}()
	}
	last := w.sent.Load() + w.plan.calls
	for _, list := range mishaps {
		own := w.dice.fork()
		storms.Go(func() { w.befall(list, w.plan.calls, own) })
	}
	w.sweepDuring(func() {
		storms.Wait()
		w.awaitCalls(last)
	})

	w.calm.Store(true)
	w.cloud.Faults().Clear()
	w.history.note(everything, "! the storm is over")
	w.sweepDuring(func() {
		for range w.plan.volumes {
			timer := time.AfterFunc(w.plan.patience, w.reportStuck)
			<-finished
			timer.Stop()
		}
	})
	for w.ctx.Err() == nil && !w.cloud.Idle() {
		w.pause(10 * time.Millisecond)
	}
	w.checker.finish()
	w.checker.noMountsIn(w.rig.Dir)
}

func (w *world) sweepDuring(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		work()
	}()
	for {
		select {
		case <-done:
			return
		case <-time.After(100 * time.Millisecond):
			w.checker.sweep()
		}
	}
}

func (w *world) stormy() bool { return !w.calm.Load() && w.ctx.Err() == nil }

func (w *world) pause(duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-w.ctx.Done():
	}
}

func (w *world) awaitCalls(total int64) {
	for w.ctx.Err() == nil && w.sent.Load() < total {
		w.pause(10 * time.Millisecond)
	}
}

// reportStuck blames the volume that was last tried.
func (w *world) reportStuck() {
	w.checker.violate(noProgress, w.history.lastObject(), "no volume has finished for %s", w.plan.patience)
}

// must ends the run on a failure of the test itself.
func (w *world) must(err error) {
	if err != nil {
		w.report(violation{"the test cannot go on", everything, err.Error()})
	}
}

// report ends the run. Whatever follows the first violation is likely its echo.
func (w *world) report(v violation) {
	w.failed.Do(func() {
		w.end()
		w.plan.complain(fmt.Sprintf("seed %d: %s: %s: %s\n\nHistory:\n%s\n\nWarnings in the logs:\n%s\n\nTo make the same choices again: go test ./tests/chaos -run '%s' -long=%t -seeds %d",
			w.seed, v.rule, v.object, v.detail, w.history.of(v.object), w.warningsAbout(v.object), w.t.Name(), w.plan.long, w.seed))
	})
}

func (w *world) warningsAbout(object string) string {
	id := object
	for _, disk := range w.cloud.Disks() {
		if disk.Name == object {
			id = tail(disk.ID)
		}
	}
	logs, _ := filepath.Glob(filepath.Join(w.rig.Dir, "*.log")) // The pattern is sound.
	var lines []string
	for _, log := range logs {
		text, _ := os.ReadFile(log) // No log has no warnings.
		for line := range strings.Lines(string(text)) {
			// The history has the calls that failed.
			if strings.Contains(line, id) && strings.Contains(line, "WARN") && !strings.Contains(line, "took") {
				lines = append(lines, filepath.Base(log)+": "+line)
			}
		}
	}
	return strings.Join(lines[max(0, len(lines)-20):], "")
}
