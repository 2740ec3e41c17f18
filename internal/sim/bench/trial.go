package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	vspheresim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

type simulator interface {
	sim.Cloud
	CAFile() string
}

// trial is one run of one program. It owns all that the run starts.
type trial struct {
	*session
	program Program
	seed    uint64
	stages  []*stage
}

// stage is a simulated cloud, and the controller that serves it.
type stage struct {
	*trial
	kind  clouds.Kind
	cloud simulator
	// azure is the same simulator, or nil on vSphere.
	azure *azuresim.Cloud
	vms   []sim.VM
	rig   *rig.Rig

	server     *rig.Server
	controller rig.Controller

	mu sync.Mutex
	// expected holds what the controller has said of each disk's holder.
	expected map[cloud.VolumeID]cloud.VMID
}

// newStage starts a simulator. An Azure VM has 64 slots.
func (t *trial) newStage(kind clouds.Kind, options sim.Options) (s *stage, err error) {
	if options.Dir, err = os.MkdirTemp("", "berth-bench-"); err != nil {
		return nil, err
	}
	options.Seed, options.Speedup = t.seed, t.speedup
	s = &stage{trial: t, kind: kind, expected: map[cloud.VolumeID]cloud.VMID{}}
	if kind.Name == clouds.Azure().Name {
		s.azure, err = azuresim.StartWith(options, azuresim.VMSpec{Size: azuresim.Size64Slots})
		s.cloud = s.azure
	} else {
		s.cloud, err = vspheresim.Start(options)
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(options.Dir))
	}
	s.vms, s.rig = s.cloud.VMs(), &rig.Rig{Berth: t.Berth, Kind: kind.Name, Cloud: s.cloud, Dir: options.Dir}
	t.stages = append(t.stages, s)
	return s, nil
}

func (t *trial) close() (err error) {
	for _, s := range t.stages {
		err = errors.Join(err, s.rig.Close(), s.cloud.Close(), os.RemoveAll(s.rig.Dir))
	}
	t.stages = nil
	return err
}

// startController replaces the controller by a new one, which has not logged in
// and knows nothing of the cloud.
func (s *stage) startController(ctx context.Context, flags ...string) (err error) {
	if s.server != nil {
		s.server.Kill()
	}
	if s.program.isBerth() {
		s.server, s.controller, err = s.rig.StartController(ctx, "controller", flags...)
		return err
	}
	s.server, err = s.rig.StartServer(ctx, "controller", func(endpoint string) []string { return s.program.command(endpoint, s.cloud) })
	if err == nil {
		s.controller = rig.NewController(s.server.Conn)
	}
	return err
}

// provision has the controller create volumes, so that they have its own context.
func (s *stage) provision(ctx context.Context, n int) ([]rig.Volume, error) {
	if err := s.startController(ctx); err != nil {
		return nil, err
	}
	volumes := make([]rig.Volume, n)
	return volumes, together(ctx, n, func(ctx context.Context, i int) (err error) {
		volumes[i], err = s.controller.Create(ctx, rig.Claim(volumeName(i)))
		return err
	})
}

// stock makes many volumes at no cost in quota, each a copy of one that the
// controller created. Volume i is in reach of VM i mod the number of VMs.
func (s *stage) stock(ctx context.Context, n int) ([]rig.Volume, error) {
	model, err := s.provision(ctx, 1)
	if err != nil {
		return nil, err
	}
	volumes := slices.Repeat(model, n)
	for i := range volumes {
		disk, err := s.cloud.CreateDisk(volumeName(i+1), rig.GiB, s.vmOf(i).ID)
		if err != nil {
			return nil, err
		}
		volumes[i].ID = cloud.VolumeID(disk.ID)
	}
	return volumes, nil
}

func (s *stage) vmOf(volume int) sim.VM { return s.vms[volume%len(s.vms)] }

// volumeName is as long as the provisioner's.
func volumeName(i int) string { return fmt.Sprintf("pvc-%036d", i) }

// attachByHand attaches volume i to VM i mod the number of VMs, behind the controller's back.
func (s *stage) attachByHand(volumes []rig.Volume) error {
	for i, volume := range volumes {
		if err := s.cloud.Attach(cloud.DiskID(volume.ID), s.vmOf(i).ID); err != nil {
			return err
		}
	}
	return nil
}

func (s *stage) attach(ctx context.Context, volume rig.Volume, vm sim.VM) error {
	_, err := s.controller.Attach(ctx, volume, s.program.nodeID(vm))
	s.expect(volume, vm.ID)
	return err
}

func (s *stage) detach(ctx context.Context, volume rig.Volume, vm sim.VM) error {
	s.expect(volume, "")
	return s.controller.Detach(ctx, volume, s.program.nodeID(vm))
}

func (s *stage) expect(volume rig.Volume, holder cloud.VMID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.expected[cloud.VolumeID(strings.ToLower(string(volume.ID)))] = holder
}

// verify makes sure that no time is reported for work that was not done.
func (s *stage) verify() error {
	holders := map[cloud.VolumeID]map[cloud.VMID]cloud.PublishContext{}
	for _, disk := range s.cloud.Disks() {
		holders[cloud.VolumeID(disk.ID)] = disk.Holders
	}
	for volume, vm := range s.expected {
		if _, held := holders[volume][vm]; vm != "" && !held || vm == "" && len(holders[volume]) > 0 {
			return fmt.Errorf("%s reported success, but disk %s is held by %v, not %q", s.program.Name, volume, holders[volume], vm)
		}
	}
	return nil
}

// cost is what some work took.
type cost struct {
	took  time.Duration
	calls sim.Counts
	// Usage is the controller's since it started.
	rig.Usage
}

// timeCold times work on a new controller, which is the harder case.
func (s *stage) timeCold(ctx context.Context, work func() error) (cost, error) {
	if err := s.startController(ctx); err != nil {
		return cost{}, err
	}
	spent, err := s.time(work)
	if err == nil {
		spent.Usage, err = s.server.Usage()
	}
	return spent, err
}

func (s *stage) time(work func() error) (cost, error) {
	s.cloud.Calls().Reset()
	began := time.Now()
	if err := work(); err != nil {
		return cost{}, err
	}
	return cost{took: time.Since(began), calls: s.cloud.Calls().Counts()}, s.verify()
}

const ratioToFloor = "ratio to the floor"

// against gives the figures that every timed scenario has.
func (c cost) against(floor, limit time.Duration) sample {
	return sample{
		seconds("time", c.took).atMost(limit.Seconds()),
		ratio(ratioToFloor, c.took, floor),
		count("cloud calls", c.calls.Total()),
		c.throttled(),
		mebibytes("peak memory", c.PeakRSS),
	}
}

func (c cost) throttled() reading { return count("429s", c.calls.Throttled()).atMost(0) }
func (c cost) writes() reading    { return count("writes", c.calls.Writes()) }

// together does n things at once.
func together(ctx context.Context, n int, do func(context.Context, int) error) error {
	return spaced(ctx, n, 0, do)
}

// spaced starts n things a gap apart, whether or not the earlier ones have ended.
func spaced(ctx context.Context, n int, gap time.Duration, do func(context.Context, int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	began := time.Now()
	for i := range n {
		if gap > 0 {
			_ = sleep(ctx, time.Until(began.Add(time.Duration(i)*gap))) // do fails on an ended context.
		}
		group.Go(func() error { return do(ctx, i) })
	}
	return group.Wait()
}

// inTurn does n things in order, so many at a time.
func inTurn(ctx context.Context, n, workers int, do func(context.Context, int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	for i := range n {
		group.Go(func() error { return do(ctx, i) })
	}
	return group.Wait()
}
