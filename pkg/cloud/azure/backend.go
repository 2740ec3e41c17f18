package azure

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/keylock"
)

// Options configure New.
type Options struct {
	cloud.Options
	// ForceDetachAfter is how long Azure may work on a detach before it is forced,
	// which can lose writes that the VM has not flushed. Zero means never.
	ForceDetachAfter time.Duration
}

// How many of each thing the back end remembers. Forgetting one costs only a call.
const (
	vmsKept    = 8192
	disksKept  = 4096
	scopesKept = 256
)

type backend struct {
	config           config
	cluster          cloud.ClusterID
	forceDetachAfter time.Duration
	log              *slog.Logger
	client           *client
	close            context.CancelFunc

	machines *memo[vmPlace, *machine]
	catalogs *memo[region, *catalogCache]
	names    nameIndex
	// updatesUntil says until when disks are changed by VM update in a scope.
	updatesUntil *lru.Cache[writeScope, time.Time]
	// writing has a lock for each disk and snapshot, by its canonical ID.
	writing keylock.Set[string]
	// unsure holds the disks and snapshots whose create was sent and has not been seen to end.
	unsure *lru.Cache[string, struct{}]
	// altered holds the disks that no longer match the context they were created with.
	altered *lru.Cache[cloud.DiskID, struct{}]
}

var _ interface {
	cloud.Backend
	cloud.Snapshotter
	cloud.Expander
	cloud.Modifier
	cloud.Diagnoser
	cloud.Surveyor
} = (*backend)(nil)

// New reads the config and returns the back end. It makes no call to Azure.
func New(ctx context.Context, options Options) (cloud.Backend, error) {
	if options.Config.Read == nil || options.ForceDetachAfter < 0 {
		return nil, cloud.Errorf(cloud.Invalid, "the Azure back end needs a cloud config, and a force-detach time that is not negative")
	}
	config, err := readConfig(ctx, options.Config)
	if err != nil {
		return nil, err
	}
	wire, err := newWire(config.caFile, options.Observe)
	if err != nil {
		return nil, err
	}
	log := cmp.Or(options.Logger, slog.Default())
	life, end := context.WithCancel(context.Background())
	c := &client{
		life: life, wire: wire, endpoint: config.endpoint,
		login:    &login{source: options.Config, wire: wire, log: log, environment: config.environment, identity: config.identity},
		versions: map[apiFamily]string{diskAPI: config.diskVersion, vmAPI: config.vmVersion},
		timings:  newMemo(scopesKept, func(string) *timings { return &timings{} }),
	}
	c.subscriptions = newMemo(scopesKept, c.newSubscription)
	return &backend{
		config: config, cluster: options.Cluster, forceDetachAfter: options.ForceDetachAfter, log: log, client: c, close: end,
		machines:     newMemo(vmsKept, newMachine),
		catalogs:     newMemo(scopesKept, func(region) *catalogCache { return &catalogCache{} }),
		updatesUntil: newLRU[writeScope, time.Time](scopesKept),
		unsure:       newLRU[string, struct{}](disksKept),
		altered:      newLRU[cloud.DiskID, struct{}](disksKept),
	}, nil
}

func (b *backend) Info() cloud.Info { return cloud.Info{Topology: true, SharedDisks: true} }

func (b *backend) Close(context.Context) error {
	b.close()
	b.client.wire.client.CloseIdleConnections()
	return nil
}

// lock keeps this process's writes to one disk or snapshot apart.
func (b *backend) lock(ctx context.Context, id resourceID) (unlock func(), err error) {
	if unlock, err = b.writing.Lock(ctx, id.canonical()); err != nil {
		return nil, cloud.Errorf(cloud.Busy, "other work on %s has not finished; %s", id.name, willRetry)
	}
	return unlock, nil
}

// callOn describes a call on a disk or snapshot. The verb completes "cannot ...".
func (b *backend) callOn(kind callKind, verb string, id resourceID) call {
	noun := " disk "
	if id.kind == snapshotType {
		noun = " snapshot "
	}
	return call{callKind: kind, in: b.client.in(id.subscription), doing: verb + noun + id.group + "/" + id.name}
}
