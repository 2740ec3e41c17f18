package vsphere

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere/internal/config"
	"github.com/berth-csi/berth/pkg/internal/keylock"
)

// fanOut bounds the calls that one request makes at a time.
const fanOut = 8

type backend struct {
	// config is as it was at the start. Each login reads its vCenter's part again.
	config   config.Config
	cluster  cloud.ClusterID
	log      *slog.Logger
	vCenters []*vCenter

	intents intents
	paths   pathMap
	index   diskIndex
	cns     cnsQueue

	// names serialises the work on a volume's or snapshot's name, and disks that on a disk.
	names keylock.Set[string]
	disks keylock.Set[cloud.DiskID]

	work *workGroup
}

var _ interface {
	cloud.Backend
	cloud.Snapshotter
	cloud.Expander
	cloud.Modifier
	cloud.CapacityReporter
	cloud.Diagnoser
} = (*backend)(nil)

// New reads the config. It makes no call to vCenter.
func New(ctx context.Context, options Options) (cloud.Backend, error) {
	settings, err := config.Load(ctx, options.Config, options.Secrets)
	if err != nil {
		return nil, err
	}
	options.Logger = cmp.Or(options.Logger, slog.Default())
	if options.Observe == nil {
		options.Observe = func(cloud.Call) {}
	}
	records := options.Records
	if records == nil {
		records = &memoryRecords{}
	}
	b := &backend{
		config:  settings,
		cluster: options.Cluster,
		log:     options.Logger,
		intents: intents{records: records, durable: options.Records != nil, cluster: options.Cluster},
		paths:   pathMap{records: records, migrations: options.Migrations},
		work:    newWorkGroup(),
	}
	lockOut := &lockOutGuard{}
	for _, server := range settings.VCenters {
		b.vCenters = append(b.vCenters, newVCenter(server, options, b.work, lockOut, len(settings.VCenters) > 1))
	}
	return b, nil
}

func (b *backend) Info() cloud.Info {
	return cloud.Info{Topology: len(b.config.Topology) > 0}
}

func (b *backend) Close(ctx context.Context) error {
	errs := []error{b.work.stop(ctx)}
	for _, vc := range b.vCenters {
		errs = append(errs, vc.logOut(ctx))
	}
	return errors.Join(errs...)
}

// workGroup is the work that no caller's deadline ends, only Close.
type workGroup struct {
	ctx     context.Context
	cancel  context.CancelFunc
	mu      sync.Mutex
	running sync.WaitGroup
}

func newWorkGroup() *workGroup {
	ctx, cancel := context.WithCancel(context.Background())
	return &workGroup{ctx: ctx, cancel: cancel}
}

// start is false once the group has been stopped.
func (g *workGroup) start(work func(context.Context)) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.ctx.Err() != nil {
		return false
	}
	g.running.Go(func() { work(g.ctx) })
	return true
}

func (g *workGroup) stop(ctx context.Context) error {
	g.mu.Lock()
	g.cancel()
	g.mu.Unlock()
	stopped := make(chan struct{})
	go func() { g.running.Wait(); close(stopped) }()
	select {
	case <-stopped:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

var errClosed = cloud.Errorf(cloud.Unavailable, "the controller is shutting down; the next one will retry")

// exclusively runs work on a name to its end, even if the caller gives up. A
// request that was dropped on its way could still reach vCenter after its retry.
func exclusively[Result any](ctx context.Context, b *backend, name string, work func(context.Context) (Result, error)) (Result, error) {
	var none, result Result
	stillRunning := func() error {
		return cloud.Errorf(cloud.Uncertain, "vCenter is still at work (%w); a retry picks up the result", ctx.Err())
	}
	unlock, err := b.names.Lock(ctx, name)
	if err != nil {
		return none, stillRunning()
	}
	done := make(chan struct{})
	if !b.work.start(func(ctx context.Context) {
		defer close(done)
		defer unlock()
		result, err = work(ctx)
	}) {
		unlock()
		return none, errClosed
	}
	select {
	case <-done:
		return result, err
	case <-ctx.Done():
		return none, stillRunning()
	}
}

// gather runs fetch for every item, a few at a time, and joins the results in
// order. It returns what it got along with the first error.
func gather[Item, Result any](items []Item, fetch func(Item) ([]Result, error)) ([]Result, error) {
	parts := make([][]Result, len(items))
	var group errgroup.Group
	group.SetLimit(fanOut)
	for i, item := range items {
		group.Go(func() (err error) {
			parts[i], err = fetch(item)
			return err
		})
	}
	err := group.Wait()
	var all []Result
	for _, part := range parts {
		all = append(all, part...)
	}
	return all, err
}

// filter returns the items that pass, in a new slice.
func filter[Item any](items []Item, pass func(Item) bool) []Item {
	var passed []Item
	for _, item := range items {
		if pass(item) {
			passed = append(passed, item)
		}
	}
	return passed
}

// convert returns the result of to for each item.
func convert[From, To any](items []From, to func(From) To) []To {
	var results []To
	for _, item := range items {
		results = append(results, to(item))
	}
	return results
}

// digest is a short stand-in for any list of texts.
func digest(parts ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q", parts))
	return hex.EncodeToString(sum[:8])
}

// some lists the first few names, so that a message stays short.
func some(names []string) string {
	const most = 8
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

func isTrue(flag *bool) bool { return flag != nil && *flag }
