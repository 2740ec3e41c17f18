// Package cloud says what a back end is: small interfaces, plain types and
// error kinds. It imports no cloud SDK and nothing of CSI or Kubernetes.
//
// Every method of a back end is safe for concurrent use and for a retry after
// a crash. It reports success, and NotFound, only when the cloud confirmed it.
package cloud

import (
	"context"
	"log/slog"
	"time"
)

// Backend is one cloud. Further abilities are optional interfaces:
// Snapshotter, Expander, Modifier, CapacityReporter, Diagnoser and Surveyor.
//
// A constructor reads its config but makes no call to the cloud, so that a
// standby controller never logs in.
type Backend interface {
	Volumes
	Machines

	// Info describes the back end. It makes no call.
	Info() Info
	// Close ends background work and logs out.
	Close(ctx context.Context) error
}

// Info is what the controller must know of a back end before it calls it.
type Info struct {
	// Topology is true if volumes are bound to places, and nodes report theirs.
	Topology bool
	// SharedDisks is true if a raw block volume can be attached to several VMs.
	SharedDisks bool
}

// Options are the settings that every back end takes. Only Config is required.
type Options struct {
	// Config is read again when credentials may have been rotated.
	Config ConfigSource
	// Secrets reads a Secret that the config names. Nil means there is no API server.
	Secrets SecretReader
	// Cluster is the tag for new disks and snapshots.
	Cluster ClusterID
	// Observe is told of every round trip to the cloud.
	Observe func(Call)
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// Call is one finished round trip to the cloud.
type Call struct {
	// Operation is one of a small fixed set of names, and never holds an ID.
	Operation string
	Duration  time.Duration
	Failed    bool
	Throttled bool
}
