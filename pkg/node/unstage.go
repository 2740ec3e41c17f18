package node

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/poll"
	"github.com/berth-csi/berth/pkg/node/internal/device"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

// releaseWait outlasts a passing copy of the mounts, as when a container starts.
const releaseWait = 2 * time.Second

func (s *service) NodeUnstageVolume(ctx context.Context, request *csi.NodeUnstageVolumeRequest) (*csi.NodeUnstageVolumeResponse, error) {
	at, err := s.parsePlace(request.GetVolumeId(), "staging_target_path", request.GetStagingTargetPath())
	if err == nil {
		err = s.turns.take(ctx, at, func(table mounts.Table) error { return s.unstage(ctx, at, table) })
	}
	return reply(request.GetVolumeId(), &csi.NodeUnstageVolumeResponse{}, err)
}

// unstage succeeds only once the disk is safe to detach.
func (s *service) unstage(ctx context.Context, at place, table mounts.Table) error {
	mount, mounted := table.At(at.path)
	if mounted && s.owners.foreign(mount, at.volume) {
		return nil // The volume is not staged here.
	}
	users := s.owners.mountsOf(table.Where(func(other mounts.Mount) bool { return other.Raw }), at.volume)
	if mounted {
		users = table.Of(mount.Device).Besides(at.path)
	}
	for _, user := range users {
		if _, ok := s.working(user); ok {
			return cloud.Errorf(cloud.Precondition, "it is still mounted at %s; unpublish or unmount it there first", user.Path)
		}
	}
	if mounted {
		if err := s.unmount(ctx, at, mount); err != nil {
			return err
		}
	}
	staged, ok := s.owners.recordOf(at)
	if !ok {
		return nil
	}
	if err := s.awaitRelease(ctx, at, staged.Device); err != nil {
		return err
	}
	s.owners.forget(at.path)
	return nil
}

// unmount first records a mount that another driver made, so that a retry knows what was here.
func (s *service) unmount(ctx context.Context, at place, mount mounts.Mount) error {
	if err := s.owners.remember(at, mount.Device, mount.ReadOnly); err != nil {
		// A full node must still be able to shed its pods.
		s.logger.Warn("unmounting without a record", "volume", at.volume, "error", err)
	}
	return mounts.Unmount(ctx, at.path)
}

// awaitRelease waits until no mount namespace holds the file system.
func (s *service) awaitRelease(ctx context.Context, at place, number device.Number) error {
	under, ok := s.working(mounts.Mount{Device: number})
	if !ok {
		return nil
	}
	handle, err := under.Lock(ctx)
	if err != nil {
		return err
	}
	defer handle.Close()
	// A claim is exclusive, so one by multipathd, which takes any free disk, shows that the file system has let go.
	released := func() bool { return !handle.Claimed() || len(under.Holders()) > 0 }
	if released() {
		return nil
	}
	table, err := mounts.Read()
	if err != nil {
		return err
	}
	// Since an earlier try, the number may have been freed and given to another disk.
	if slices.ContainsFunc(table.Of(number), func(mount mounts.Mount) bool { return s.owners.foreign(mount, at.volume) }) {
		return nil
	}
	// Removing the empty mount point detaches the copies that other namespaces took of it.
	if unix.Rmdir(at.path) == nil {
		if err := os.Mkdir(at.path, 0o750); err != nil {
			return err
		}
	}
	if poll.Until(ctx, releaseWait, released) {
		return nil
	}
	return cloud.Errorf(cloud.Precondition, "it is unmounted here, but %s is still held by %s, and a detach now could lose data; stop that first",
		under, describeHolder(number))
}

// describeHolder names a process that has a device mounted, if this one can see it.
func describeHolder(number device.Number) string {
	tables, _ := filepath.Glob("/proc/[0-9]*/mountinfo") // The pattern is sound.
	for _, file := range tables {
		if table, _ := os.ReadFile(file); strings.Contains(string(table), " "+number.String()+" /") {
			name, _ := os.ReadFile(filepath.Join(filepath.Dir(file), "comm")) // The process may have ended.
			return fmt.Sprintf("the mount namespace of process %s (%s)", filepath.Base(filepath.Dir(file)), strings.TrimSpace(string(name)))
		}
	}
	return fmt.Sprintf("another mount namespace or an open file (on the node, try `grep -l ' %s ' /proc/*/mountinfo`)", number)
}
