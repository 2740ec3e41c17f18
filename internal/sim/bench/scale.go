package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/bench/attacherbench"
	"github.com/berth-csi/berth/internal/sim/clouds"
)

const (
	// growth is how many times larger the large fleet is than the small one.
	growth         = 10
	memoryLimitMiB = 150
)

// fleet fills every VM at once, in a small fleet and in a large one.
func fleet(kind clouds.Kind, operation time.Duration) runFunc {
	return func(ctx context.Context, t *trial) (sample, error) {
		_, small, err := fill(ctx, t, kind, operation, t.fleetVMs/growth, 0)
		if err = errors.Join(err, t.close()); err != nil {
			return nil, err
		}
		s, large, err := fill(ctx, t, kind, operation, t.fleetVMs, 0)
		if err != nil {
			return nil, err
		}
		floor, took, memory := s.writeTime(operation, disksPerVM), seconds("time", large.took), mebibytes("peak memory", large.PeakRSS)
		if s.azure != nil {
			floor += s.azure.WriteFloor(t.fleetVMs)
			took, memory = took.atMost(1.5*floor.Seconds()), memory.atMost(memoryLimitMiB)
		}
		tenth := fmt.Sprintf(" with %d VMs", t.fleetVMs/growth)
		return sample{
			took, ratio(ratioToFloor, large.took, floor),
			count("cloud calls", large.calls.Total()), large.writes(), large.throttled(),
			memory, mebibytes("peak memory"+tenth, small.PeakRSS), ratio("growth of memory", large.PeakRSS, small.PeakRSS).atMost(growth),
			seconds("CPU time", large.CPU), seconds("CPU time"+tenth, small.CPU), ratio("growth of CPU time", large.CPU, small.CPU).atMost(growth),
		}, nil
	}
}

// fewWorkers is the large fleet on Azure as the stock attacher would drive it.
func fewWorkers(ctx context.Context, t *trial) (sample, error) {
	const workers = 1000
	s, spent, err := fill(ctx, t, clouds.Azure(), t.sec(3), t.fleetVMs, workers)
	if err != nil {
		return nil, err
	}
	return sample{
		seconds("time", spent.took), ratio(ratioToFloor, spent.took, t.sec(3)+s.azure.WriteFloor(t.fleetVMs)),
		spent.writes(), spent.throttled(), mebibytes("peak memory", spent.PeakRSS).atMost(memoryLimitMiB),
	}, nil
}

// fill attaches every VM's disks. A number of workers go VM by VM. Without one,
// every call is open at once, and in the worst order: a disk for each VM, then the next.
func fill(ctx context.Context, t *trial, kind clouds.Kind, operation time.Duration, vms, workers int) (*stage, cost, error) {
	s, err := t.newStage(kind, sim.Options{VMs: vms, OperationTime: operation})
	if err != nil {
		return nil, cost{}, err
	}
	volumes, err := s.stock(ctx, vms*disksPerVM)
	if err != nil {
		return nil, cost{}, err
	}
	attach := func(ctx context.Context, i int) error { return s.attach(ctx, volumes[i], s.vmOf(i)) }
	spent, err := s.timeCold(ctx, func() error {
		if workers == 0 {
			return together(ctx, len(volumes), attach)
		}
		return inTurn(ctx, len(volumes), workers, func(ctx context.Context, call int) error {
			return attach(ctx, call%disksPerVM*vms+call/disksPerVM)
		})
	})
	return s, spent, err
}

func attacher(ctx context.Context, t *trial) (sample, error) {
	command := t.program.Command
	if t.program.isBerth() {
		command = []string{t.Berth, "attacher"}
	}
	figures, err := attacherbench.Run(ctx, attacherbench.Options{
		Program: command[0], Args: command[1:], Attachments: t.attachments, OperationTime: t.sec(3),
	})
	took := seconds("time", figures.AttachTime)
	took.rivalled = true
	return sample{
		took,
		seconds("time until half are attached", figures.MedianAttachTime),
		reading{name: "API writes per attach", value: figures.WritesPerAttach}.atMost(3),
		seconds("wait behind the detaches", figures.BehindDetaches).atMost(1),
		mebibytes("peak memory", figures.PeakRSS).atMost(memoryLimitMiB),
		seconds("CPU time", figures.CPU),
	}, err
}
