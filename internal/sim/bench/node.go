package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
)

// nodeStages stages every disk of a VM, and leaves them staged. From each time it
// takes away what the same programs and mount take on that device without Berth.
func nodeStages(kind clouds.Kind) runFunc {
	return func(ctx context.Context, t *trial) (sample, error) {
		mkfs, mkfsErr := testenv.FindTool("mkfs.ext4")
		fsck, fsckErr := testenv.FindTool("e2fsck")
		if os.Geteuid() != 0 || mkfsErr != nil || fsckErr != nil {
			return nil, fmt.Errorf("%w: it needs root and e2fsprogs", errCannotRun)
		}
		c, err := t.newCluster(ctx, kind, sim.Options{VMs: 1, Guests: true})
		if err != nil {
			return nil, err
		}
		volumes, slots, err := c.fillGuest(ctx)
		if err != nil {
			return nil, err
		}
		// As on most nodes, no controller shares the program's pages.
		c.server.Kill()
		server, node, err := c.rig.StartNode(ctx, c.vms[0], append(c.flags(), "--node-name", c.nodeName(0))...)
		if err != nil {
			return nil, err
		}
		// Instance metadata shows a disk a little late.
		if err := sleep(ctx, t.sec(1)); err != nil {
			return nil, err
		}
		var first, again, firstOwn, againOwn []time.Duration
		for i, volume := range volumes {
			times, err := (&staging{node, volume, slots[i], mkfs, fsck}).measure(ctx)
			if err != nil {
				return nil, err
			}
			first, firstOwn = append(first, times.first), append(firstOwn, times.first-times.bareFirst)
			again, againOwn = append(again, times.again), append(againOwn, times.again-times.bareAgain)
		}
		waitErr := sleep(ctx, t.sec(5))
		usage, err := server.Usage()
		return sample{
			count("disks present", len(volumes)),
			milliseconds("first stage", median(first)),
			milliseconds("beyond mkfs and mount", median(firstOwn)).atMost(100),
			milliseconds("later stage", median(again)),
			milliseconds("beyond fsck and mount", median(againOwn)).atMost(100),
			mebibytes("idle memory", usage.RSS).atMost(40),
		}, errors.Join(waitErr, err)
	}
}

// fillGuest attaches the disks, and returns the slot of each.
func (c *cluster) fillGuest(ctx context.Context) ([]rig.Volume, []cloud.PublishContext, error) {
	volumes, err := c.stock(ctx, min(c.nodeDisks, c.vms[0].FreeSlots))
	if err != nil {
		return nil, nil, err
	}
	if err := c.attachByHand(volumes); err != nil {
		return nil, nil, err
	}
	slots := make([]cloud.PublishContext, len(volumes))
	return volumes, slots, together(ctx, len(volumes), func(ctx context.Context, i int) (err error) {
		slots[i], err = c.controller.Attach(ctx, volumes[i], c.vms[0].NodeID)
		return err
	})
}

// staging is one volume on its node.
type staging struct {
	node       rig.Node
	volume     rig.Volume
	slot       cloud.PublishContext
	mkfs, fsck string
}

type stageTimes struct {
	first, again, bareFirst, bareAgain time.Duration
}

func (s *staging) measure(ctx context.Context) (times stageTimes, err error) {
	if times.first, err = s.stage(ctx); err != nil {
		return times, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(s.node.StagingPath(s.volume)))
	if err != nil || len(mounts) != 1 {
		return times, errors.Join(fmt.Errorf("volume %s was staged, but is not mounted", s.volume.ID), err)
	}
	device := fmt.Sprint("/dev/loop", mounts[0].Minor)
	if err := s.node.Unmount(ctx, s.volume); err != nil {
		return times, err
	}
	if times.bareFirst, err = s.bare(ctx, device, s.mkfs, "-q", "-F", "-m0", "-Enodiscard"); err != nil {
		return times, err
	}
	if times.bareAgain, err = s.bare(ctx, device, s.fsck, "-p"); err != nil {
		return times, err
	}
	times.again, err = s.stage(ctx)
	return times, err
}

func (s *staging) stage(ctx context.Context) (time.Duration, error) {
	began := time.Now()
	err := s.node.Stage(ctx, s.volume, s.slot)
	return time.Since(began), err
}

// bare times a program on the device and then a mount, which it undoes.
func (s *staging) bare(ctx context.Context, device, program string, args ...string) (time.Duration, error) {
	path := s.node.TargetPath(s.volume)
	if err := os.MkdirAll(path, 0o750); err != nil {
		return 0, err
	}
	began := time.Now()
	if output, err := exec.CommandContext(ctx, program, append(args, device)...).CombinedOutput(); err != nil {
		return 0, fmt.Errorf("%s failed on %s: %w: %s", program, device, err, output)
	}
	if err := unix.Mount(device, path, "ext4", 0, ""); err != nil {
		return 0, fmt.Errorf("cannot mount %s: %w", device, err)
	}
	return time.Since(began), unix.Unmount(path, 0)
}
