package bench

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/pkg/cloud"
)

// burst is detaches and then attaches on one VM, which should share one write.
type burst struct {
	kind               clouds.Kind
	operation          time.Duration
	hints              azuresim.Hints
	attaches, detaches int
	// gap is the time between requests.
	gap, limit time.Duration
}

func (b burst) run(ctx context.Context, t *trial) (sample, error) {
	s, err := t.newStage(b.kind, sim.Options{VMs: 1, OperationTime: b.operation})
	if err != nil {
		return nil, err
	}
	volumes, err := s.provision(ctx, b.detaches+b.attaches)
	if err != nil {
		return nil, err
	}
	if err := s.attachByHand(volumes[:b.detaches]); err != nil {
		return nil, err
	}
	if s.azure != nil {
		s.azure.SetSwitches(azuresim.Switches{Hints: b.hints})
	}
	spent, err := s.timeCold(ctx, func() error {
		return spaced(ctx, len(volumes), b.gap, func(ctx context.Context, i int) error {
			if i < b.detaches {
				return s.detach(ctx, volumes[i], s.vms[0])
			}
			return s.attach(ctx, volumes[i], s.vms[0])
		})
	})
	floor := time.Duration(len(volumes)-1)*b.gap + s.writeTime(b.operation, len(volumes))
	figures := append(spent.against(floor, b.limit), spent.writes().atMost(1))
	if s.azure != nil {
		figures = append(figures, count("disk reads", spent.calls.Of(sim.ReadDisk)).atMost(0))
	}
	return figures, err
}

// writeTime is the cloud's own time for one write of that many disks.
func (s *stage) writeTime(operation time.Duration, disks int) time.Duration {
	if s.azure != nil {
		return operation
	}
	return operation + time.Duration(disks)*operation/10
}

func azureCreate(ctx context.Context, t *trial) (sample, error) {
	s, err := t.newStage(clouds.Azure(), sim.Options{VMs: 1, DiskTime: t.sec(2)})
	if err != nil {
		return nil, err
	}
	spent, err := s.timeCold(ctx, func() error {
		_, err := s.controller.Create(ctx, rig.Claim(volumeName(0)))
		return err
	})
	if err == nil && len(s.cloud.Disks()) != 1 {
		err = errors.New("the create succeeded, but the cloud does not have one disk")
	}
	return append(spent.against(t.sec(2), t.sec(2.4)), spent.writes()), err
}

// azureVarying keeps one controller, so that what it learns from each operation
// misleads it about the next. Each run has other times.
func azureVarying(ctx context.Context, t *trial) (sample, error) {
	const operations, shortest, longest = 12, 0.6, 20
	s, err := t.newStage(clouds.Azure(), sim.Options{VMs: operations})
	if err != nil {
		return nil, err
	}
	volumes, err := s.provision(ctx, operations)
	if err != nil {
		return nil, err
	}
	random := rand.New(rand.NewPCG(t.seed, 0))
	var excesses []time.Duration
	spent, err := s.timeCold(ctx, func() error {
		for i, volume := range volumes {
			operation := t.sec(shortest * math.Pow(longest/shortest, random.Float64()))
			s.azure.SetSwitches(azuresim.Switches{OperationTime: func(sim.Operation) time.Duration { return operation }})
			began := time.Now()
			if err := s.attach(ctx, volume, s.vms[i]); err != nil {
				return err
			}
			excesses = append(excesses, time.Since(began)-operation*11/10)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return sample{
		seconds("worst time beyond 1.1 T", slices.Max(excesses)).atMost(0.7),
		ratio("cloud calls per attach", spent.calls.Total(), operations),
		spent.throttled(),
	}, nil
}

// azureTrickle asks ten times as often as the VM's write bucket refills. No request
// should wait longer than for the running write, one refill and its own write.
func azureTrickle(ctx context.Context, t *trial) (sample, error) {
	const requests, gap, operation, refill = 60, 1.5, 3, 15
	s, err := t.newStage(clouds.Azure(), sim.Options{VMs: 1, OperationTime: t.sec(operation)})
	if err != nil {
		return nil, err
	}
	volumes, err := s.stock(ctx, requests)
	if err != nil {
		return nil, err
	}
	waits := make([]time.Duration, requests)
	spent, err := s.timeCold(ctx, func() error {
		return spaced(ctx, requests, t.sec(gap), func(ctx context.Context, i int) error {
			began := time.Now()
			defer func() { waits[i] = time.Since(began) }()
			return s.attach(ctx, volumes[i], s.vms[0])
		})
	})
	left, leftErr := s.azure.FewestWritesLeft(s.vms[0].ID)
	return sample{
		seconds("longest wait", slices.Max(waits)).atMost(t.sec(refill + 2*operation).Seconds()),
		seconds("median wait", median(waits)),
		count("fewest writes left", left).atLeast(1),
		spent.writes(),
		spent.throttled(),
	}, errors.Join(err, leftErr)
}

// baseline calls the back end itself, so that no queue adds to its time.
func baseline(kind clouds.Kind, operation time.Duration) runFunc {
	return func(ctx context.Context, t *trial) (sample, error) {
		s, err := t.newStage(kind, sim.Options{VMs: 1, OperationTime: operation})
		if err != nil {
			return nil, err
		}
		volumes, err := s.provision(ctx, disksPerVM)
		if err != nil {
			return nil, err
		}
		s.server.Kill()
		backend, err := kind.Open(ctx, cloud.Options{Config: cloud.ConfigFile(s.cloud.ConfigFile()), Logger: slog.New(slog.DiscardHandler)})
		if err != nil {
			return nil, err
		}
		spent, err := s.time(func() error {
			for _, volume := range volumes {
				s.expect(volume, s.vms[0].ID)
				if err := attachAlone(ctx, backend, volume, s.vms[0]); err != nil {
					return err
				}
			}
			return nil
		})
		return sample{
			seconds("time", spent.took),
			ratio(ratioToFloor, spent.took, s.writeTime(operation, disksPerVM)),
			count("cloud calls", spent.calls.Total()),
			count("429s", spent.calls.Throttled()),
			spent.writes(),
		}, errors.Join(err, backend.Close(ctx))
	}
}

func attachAlone(ctx context.Context, backend cloud.Backend, volume rig.Volume, vm sim.VM) error {
	attachment, err := backend.PrepareAttach(ctx, cloud.AttachRequest{Volume: volume.ID, Context: volume.Context})
	if err != nil {
		return err
	}
	edit, err := backend.EditVM(ctx, cloud.VMRef{ID: vm.ID, UUID: vm.UUID})
	if err != nil {
		return err
	}
	_, err = edit.Apply(ctx, cloud.DiskChange{Attach: []cloud.Attachment{attachment}})
	return err
}
