// Package chaos runs a random workload against real berth processes while the
// simulated clouds misbehave, and checks every answer against the truth.
package chaos

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/moby/sys/mountinfo"

	"github.com/berth-csi/berth/internal/sim/rig"
)

var (
	long  = flag.Bool("long", false, "make each run a long one")
	seeds = flag.String("seeds", "1", "the seed to run, or a range such as 1-20")
)

var (
	shortPlan = plan{kills: true, nodes: 3, volumes: 12, calls: 900, podLife: 8, fileSystems: 0.3, temptations: 0.2, patience: patience}
	longPlan  = plan{long: true, kills: true, nodes: 5, volumes: 32, calls: 5000, podLife: 40, fileSystems: 0.2, temptations: 0.1, patience: patience}
)

func TestPromisesHoldInAStorm(t *testing.T) {
	shape := shortPlan
	if *long {
		shape = longPlan
	}
	var first, last uint64
	if count, err := fmt.Sscanf(*seeds, "%d-%d", &first, &last); count == 0 {
		t.Fatalf("-seeds takes a number or a range: %v", err)
	}
	onEachCloud(t, func(t *testing.T, kind string) {
		counts := &figures{}
		t.Cleanup(func() {
			t.Log(counts)
			for _, fault := range faultKinds {
				if last >= first+9 && counts.calls.total() > 0 && counts.faults.of(string(fault)) == 0 {
					t.Errorf("the fault %q never struck", fault)
				}
			}
		})
		for seed := first; seed <= max(first, last); seed++ {
			t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
				t.Parallel()
				w := newWorld(t, kind, seed, shape, counts)
				w.run(mishaps)
				for _, fault := range faultKinds {
					counts.faults.add(string(fault), w.cloud.Faults().Struck(fault))
				}
			})
		}
	})
}

func onEachCloud(t *testing.T, test func(t *testing.T, kind string)) {
	for _, kind := range slices.Sorted(maps.Keys(starters)) {
		t.Run(kind, func(t *testing.T) { test(t, kind) })
	}
}

var program struct {
	dir   string
	build sync.Once
	path  string
	err   error
}

func berth(t *testing.T) string {
	program.build.Do(func() {
		if program.dir, program.err = os.MkdirTemp("", "berth"); program.err == nil {
			program.path, program.err = rig.Build(program.dir)
		}
	})
	check(t, program.err)
	return program.path
}

// dropInheritedMounts lets go of this namespace's copies of other tests' volumes,
// which could otherwise not be unstaged.
func dropInheritedMounts() {
	mounts, _ := mountinfo.GetMounts(nil) // They are then only held for a while.
	for _, mount := range slices.Backward(mounts) {
		if isSimulatedDisk := mount.Major == 7 && mount.Minor >= 1<<16; isSimulatedDisk {
			_ = syscall.Unmount(mount.Mountpoint, syscall.MNT_DETACH) // It may have gone with its parent.
		}
	}
}

// TestMain moves the tests into a mount namespace of their own. No mount then
// outlives them, and no container that starts meanwhile keeps a copy of one.
func TestMain(m *testing.M) {
	const inside = "BERTH_CHAOS_NAMESPACE"
	if os.Geteuid() != 0 || os.Getenv(inside) != "" {
		if os.Getenv(inside) != "" {
			dropInheritedMounts()
		}
		m.Run()
		_ = os.RemoveAll(program.dir) // It is only a temporary directory.
		return
	}
	runtime.LockOSThread() // The death signal is sent when this thread ends.
	child := exec.Command("/proc/self/exe", os.Args[1:]...)
	child.Env, child.Stdout, child.Stderr = append(os.Environ(), inside+"=1"), os.Stdout, os.Stderr
	child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL}
	err := child.Run()
	if err == nil {
		os.Exit(0)
	}
	if _, ran := errors.AsType[*exec.ExitError](err); !ran {
		fmt.Fprintln(os.Stderr, "cannot make a mount namespace:", err)
	}
	os.Exit(1)
}
