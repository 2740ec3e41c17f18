// Package demo takes one volume through its life on a simulated cloud, with the
// real berth controller and node processes.
package demo

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/pkg/cloud"
)

const dataBytes = 8 << 20

// Options configure Run.
type Options struct {
	// Berth is the path of the program.
	Berth string
	// OperationTime is how long the simulated cloud takes over a change.
	OperationTime time.Duration
	Out           io.Writer
}

type demo struct {
	rig        *rig.Rig
	controller rig.Controller
	nodes      [2]rig.Node
	nodeIDs    [2]cloud.NodeID
	volume     rig.Volume
	slot       cloud.PublishContext
	written    [sha256.Size]byte
}

// A step returns what there is to say of its result.
type step struct {
	name   string
	mounts bool
	run    func(context.Context) (string, error)
}

// Run prints each step, and returns an error if one fails or the data differs. It
// leaves nothing behind.
func Run(ctx context.Context, kind clouds.Kind, options Options) (err error) {
	dir, err := os.MkdirTemp("", "berth-demo-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	simulated, err := kind.Start(sim.Options{
		Dir: filepath.Join(dir, "cloud"), VMs: 2, Guests: true, OperationTime: options.OperationTime, DiskTime: options.OperationTime,
	})
	if err != nil {
		return err
	}
	d := &demo{rig: &rig.Rig{Berth: options.Berth, Kind: kind.Name, Cloud: simulated, Dir: dir}}
	defer func() { err = errors.Join(err, d.rig.Close(), simulated.Close()) }()

	fmt.Fprintf(options.Out, "%s (simulated; each change takes the cloud %s)\n", kind.Name, options.OperationTime)
	for _, s := range d.steps() {
		if s.mounts && os.Geteuid() != 0 {
			fmt.Fprintf(options.Out, "  %-18s skipped: mounting needs root\n", s.name)
			continue
		}
		began := time.Now()
		result, err := s.run(ctx)
		if err != nil {
			return fmt.Errorf("%s: %s: %w", kind.Name, s.name, err)
		}
		line := fmt.Sprintf("  %-18s %5.2f s  %s", s.name, time.Since(began).Seconds(), result)
		if calls := simulated.Calls().Reset(); calls.Total() > 0 {
			line += fmt.Sprintf("\n%30scloud calls: %s", "", describe(calls))
		}
		fmt.Fprintln(options.Out, line)
	}
	return nil
}

func (d *demo) steps() []step {
	steps := []step{{"start", false, d.start}, {"create", false, d.create}}
	for n, use := range []step{{"write", true, d.write}, {"read back", true, d.read}} {
		node, vm := &d.nodes[n], fmt.Sprintf("VM %d", n+1)
		steps = append(steps,
			step{"attach to " + vm, false, func(ctx context.Context) (_ string, err error) {
				d.slot, err = d.controller.Attach(ctx, d.volume, d.nodeIDs[n])
				return "slot " + strings.Trim(strings.TrimPrefix(fmt.Sprint(d.slot), "map"), "[]"), err
			}},
			step{"mount", true, func(ctx context.Context) (string, error) { return "ext4", node.Mount(ctx, d.volume, d.slot) }},
			use,
			step{"unmount", true, func(ctx context.Context) (string, error) { return "done", node.Unmount(ctx, d.volume) }},
			step{"detach from " + vm, false, func(ctx context.Context) (string, error) {
				return "done", d.controller.Detach(ctx, d.volume, d.nodeIDs[n])
			}})
	}
	return append(steps, step{"delete", false, d.delete})
}

func (d *demo) start(ctx context.Context) (_ string, err error) {
	if _, d.controller, err = d.rig.StartController(ctx, "controller"); err != nil {
		return "", err
	}
	for n, vm := range d.rig.Cloud.VMs() {
		if _, d.nodes[n], err = d.rig.StartNode(ctx, vm); err != nil {
			return "", err
		}
		if d.nodeIDs[n], err = d.nodes[n].ID(ctx); err != nil {
			return "", err
		}
	}
	return "one controller, two node plugins", nil
}

func (d *demo) create(ctx context.Context) (_ string, err error) {
	d.volume, err = d.controller.Create(ctx, rig.Claim("demo"))
	return string(d.volume.ID), err
}

func (d *demo) write(context.Context) (string, error) {
	data := make([]byte, dataBytes)
	_, _ = rand.Read(data) // It never fails.
	d.written = sha256.Sum256(data)
	return fmt.Sprintf("%d MiB, SHA-256 %.8x", dataBytes>>20, d.written), os.WriteFile(d.dataFile(0), data, 0o600)
}

func (d *demo) read(context.Context) (string, error) {
	data, err := os.ReadFile(d.dataFile(1))
	if sum := sha256.Sum256(data); err == nil && sum != d.written {
		return "", fmt.Errorf("SHA-256 is %x, but %x was written", sum, d.written)
	}
	return fmt.Sprintf("%d MiB, SHA-256 %.8x: the same", len(data)>>20, d.written), err
}

func (d *demo) dataFile(node int) string {
	return filepath.Join(d.nodes[node].TargetPath(d.volume), "data")
}

func (d *demo) delete(ctx context.Context) (string, error) {
	if err := d.controller.Delete(ctx, d.volume); err != nil {
		return "", err
	}
	if left := d.rig.Cloud.Disks(); len(left) > 0 {
		return "", fmt.Errorf("disk %s is still there", left[0].ID)
	}
	return "no disk is left", nil
}

func describe(calls sim.Counts) string {
	counts := map[sim.Operation]int{}
	for call, count := range calls {
		counts[call.Operation] += count
	}
	var parts []string
	for _, operation := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%d %s", counts[operation], operation))
	}
	return strings.Join(parts, ", ")
}
