package vsphere

import (
	"context"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Options are the settings of the vSphere back end.
type Options struct {
	cloud.Options

	// Records outlive the process. Nil keeps them in memory: a create then checks
	// every datastore that it could have chosen, and an in-tree disk that moves is
	// lost sight of at a restart.
	Records Records
	// Migrations may be nil.
	Migrations Migrations
	// Visitor is for a program that runs beside the controller, to inspect. It
	// leaves alone the sessions that dead controllers left behind.
	Visitor bool
}

// RecordKind is a set of records with its own keys.
type RecordKind string

// The kinds of record. Keys and values are opaque to a Records.
const (
	// CreateRecord says on which datastore the volume of a name is made.
	CreateRecord RecordKind = "create"
	// SnapshotRecord says of which disk the snapshot of a name is taken.
	SnapshotRecord RecordKind = "snapshot"
	// PathRecord says which First Class Disk an in-tree vmdk path became.
	PathRecord RecordKind = "path"
)

// Records stores the few facts that vSphere cannot. The back end removes each
// record once it is of no more use.
type Records interface {
	// Get returns the value of a key, or "" if it has none.
	Get(ctx context.Context, kind RecordKind, key string) (string, error)
	// Add stores a value unless the key has one, and returns the value in force.
	Add(ctx context.Context, kind RecordKind, key, value string) (string, error)
	// Delete succeeds if the key has no value.
	Delete(ctx context.Context, kind RecordKind, key string) error
	// List returns the value of every key.
	List(ctx context.Context, kind RecordKind) (map[string]string, error)
}

// Migrations is the official driver's own map of in-tree volumes. Berth reads it
// to take over, and writes it to keep the way back open. Where the cluster has
// no such map, it is empty and writes do nothing.
type Migrations interface {
	// List returns the disk of each path, as its PersistentVolume spells the path.
	List(ctx context.Context) (map[cloud.VolumeID]cloud.DiskID, error)
	// Add succeeds if the disk has an entry.
	Add(ctx context.Context, path cloud.VolumeID, disk cloud.DiskID) error
	// Delete succeeds if the disk has no entry.
	Delete(ctx context.Context, disk cloud.DiskID) error
}
