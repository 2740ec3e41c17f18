// Package cases holds faults that users of other drivers have reported, as tests
// of the controller over its socket, with the real SDKs and the simulators.
package cases

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/server"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller"
)

func TestMain(m *testing.M) { apiserver.Main(m) }

// lab is a simulated cloud and a controller, which runs in this process so that
// the race detector sees it.
type lab struct {
	rig.Controller
	t     *testing.T
	ctx   context.Context
	kind  clouds.Kind
	cloud sim.Cloud
	vms   []sim.VM
	dir   string
	// cluster is nil unless withKubernetes was called.
	cluster *cluster
	stop    func()
}

func onEachCloud(t *testing.T, test func(*testing.T, clouds.Kind)) {
	t.Parallel()
	for _, kind := range clouds.All() {
		t.Run(kind.Name, func(t *testing.T) {
			t.Parallel()
			test(t, kind)
		})
	}
}

func newLab(t *testing.T, kind clouds.Kind, options sim.Options) *lab {
	dir, err := os.MkdirTemp("", "berth-case-") // Short enough for a socket's path.
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	options.Dir, options.VMs = filepath.Join(dir, "cloud"), max(options.VMs, 2)
	if options.Speedup == 0 {
		options.Speedup = 1000
	}
	simulated, err := kind.Start(options)
	must(t, err)
	t.Cleanup(func() { must(t, simulated.Close()) })
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	l := &lab{t: t, ctx: ctx, kind: kind, cloud: simulated, vms: simulated.VMs(), dir: dir, stop: func() {}}
	t.Cleanup(func() { l.stop() })
	l.restart()
	return l
}

// restart replaces the controller by one that remembers nothing.
func (l *lab) restart() {
	l.stop()
	logger := slog.New(slog.NewTextHandler(l.t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	backend, err := l.kind.Open(l.ctx, cloud.Options{Config: cloud.ConfigFile(l.cloud.ConfigFile()), Cluster: "lab", Logger: logger})
	must(l.t, err)
	endpoint := "unix://" + filepath.Join(l.dir, "controller.sock")
	listener, err := server.Listen(endpoint)
	must(l.t, err)
	conn, err := rig.Dial(endpoint)
	must(l.t, err)

	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	l.Controller, l.stop = rig.NewController(conn), func() {
		cancel()
		running.Wait()
		l.stop = func() {}
		must(l.t, errors.Join(conn.Close(), backend.Close(context.Background())))
	}
	options := controller.Options{Backend: backend, Logger: logger}
	if l.cluster != nil {
		options.Cluster = l.cluster.lead(ctx, &running, backend, logger)
	}
	running.Go(func() {
		if err := (server.CSI{Controller: controller.New(options), Logger: logger}).Serve(ctx, listener); err != nil {
			l.t.Error(err)
		}
	})
}

func (l *lab) create(name string) rig.Volume {
	l.t.Helper()
	volume, err := l.Create(l.ctx, rig.Claim(name))
	must(l.t, err)
	return volume
}

func (l *lab) createMany(count int) []rig.Volume {
	l.t.Helper()
	volumes := make([]rig.Volume, count)
	must(l.t, errors.Join(atOnce(count, func(n int) (err error) {
		volumes[n], err = l.Create(l.ctx, rig.Claim(fmt.Sprint("volume-", n)))
		return err
	})...))
	return volumes
}

// attach publishes a volume, and checks the answer against the cloud's true state.
func (l *lab) attach(volume rig.Volume, vm sim.VM) cloud.PublishContext {
	l.t.Helper()
	slot, err := l.Attach(l.ctx, volume, vm.NodeID)
	must(l.t, err)
	l.wantHolders(volume, vm)
	for key, value := range l.disk(volume).Holders[vm.ID] {
		if slot[key] != value {
			l.t.Fatalf("published %v, but %s is %s", slot, key, value)
		}
	}
	return slot
}

func (l *lab) disk(volume rig.Volume) sim.Disk {
	l.t.Helper()
	for _, disk := range l.cloud.Disks() {
		if strings.EqualFold(string(disk.ID), string(volume.ID)) {
			return disk
		}
	}
	l.t.Fatalf("there is no disk %s", volume.ID)
	return sim.Disk{}
}

func (l *lab) wantHolders(volume rig.Volume, vms ...sim.VM) {
	l.t.Helper()
	holders := l.disk(volume).Holders
	for _, vm := range vms {
		if _, ok := holders[vm.ID]; !ok {
			l.t.Fatalf("%s does not hold %s: %v", vm.Name, volume.ID, holders)
		}
	}
	if len(holders) != len(vms) {
		l.t.Fatalf("%s has the holders %v, want %d", volume.ID, holders, len(vms))
	}
}

// addForeignDisks attaches disks that Berth knows nothing of.
func (l *lab) addForeignDisks(vm sim.VM, count int) (foreign []rig.Volume) {
	l.t.Helper()
	for n := range count {
		disk, err := l.cloud.CreateDisk(fmt.Sprintf("foreign-%s-%d", vm.Name, n), rig.GiB, vm.ID)
		must(l.t, err)
		must(l.t, l.cloud.Attach(disk.ID, vm.ID))
		foreign = append(foreign, rig.Volume{ID: cloud.VolumeID(disk.ID)})
	}
	return foreign
}

func atOnce(count int, call func(n int) error) []error {
	errs := make([]error, count)
	var calls sync.WaitGroup
	for n := range count {
		calls.Go(func() { errs[n] = call(n) })
	}
	calls.Wait()
	return errs
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, code codes.Code, words ...string) {
	t.Helper()
	if status.Code(err) != code {
		t.Fatalf("got %v, want %s", err, code)
	}
	for _, word := range words {
		if !strings.Contains(strings.ToLower(err.Error()), strings.ToLower(word)) {
			t.Fatalf("%v does not say %q", err, word)
		}
	}
}
