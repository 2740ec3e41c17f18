// Package attacher is a VolumeAttachment controller that speaks only CSI to its
// driver. It keeps the contract of the stock external-attacher, so that either
// can replace the other on a live cluster.
package attacher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth-csi/berth/internal/binder"
	"github.com/berth-csi/berth/internal/leader"
	"github.com/berth-csi/berth/internal/reconcile"
)

// The values of the Options that are left zero.
const (
	DefaultTimeout      = 5 * time.Minute
	DefaultResyncPeriod = time.Minute
)

// apiTimeout keeps a hung request from holding its lane's slot.
const apiTimeout = 30 * time.Second

// Options are the attacher's settings. Config, Address and Namespace are required.
type Options struct {
	// Config reaches the API server. Its QPS and Burst bound all requests but
	// watches and those for the Lease.
	Config *rest.Config
	// Address is the driver's socket, as PATH or unix://PATH.
	Address string
	// Namespace holds the Lease.
	Namespace string
	// Driver, if set, is the name that the driver must report.
	Driver string
	// Timeout bounds one call to the driver.
	Timeout time.Duration
	// ResyncPeriod is how often attachments are compared with ListVolumes.
	ResyncPeriod time.Duration
	// DefaultFSType is sent for a volume that names no file system.
	DefaultFSType string
	// ClaimRescue runs package binder beside the attacher.
	ClaimRescue bool
	// Metrics may be nil.
	Metrics prometheus.Registerer
	// Logger defaults to slog.Default.
	Logger *slog.Logger
}

// attacher is what outlives a term as leader.
type attacher struct {
	Options
	client  kubernetes.Interface
	driver  *driver
	caches  *caches
	metrics *metrics
	// binder is nil if claim rescue is off.
	binder *binder.Binder
}

// Run serves the driver at options.Address until ctx ends, and then returns nil.
// It leads only while the driver is ready. It fails if it loses the Lease.
func Run(ctx context.Context, options Options) error {
	options.Timeout = cmp.Or(options.Timeout, DefaultTimeout)
	options.ResyncPeriod = cmp.Or(options.ResyncPeriod, DefaultResyncPeriod)
	options.Logger = cmp.Or(options.Logger, slog.Default())

	driver, err := dial(options.Address, options.Timeout)
	if err != nil {
		return err
	}
	defer driver.close()
	a := &attacher{Options: options, driver: driver}
	if err := a.run(ctx); ctx.Err() == nil {
		return err
	}
	return nil
}

func (a *attacher) run(ctx context.Context) error {
	a.Logger.Info("connecting to the driver", "address", a.Address)
	name, err := a.driver.name(ctx)
	if err != nil {
		return err
	}
	if a.Driver != "" && a.Driver != name {
		return fmt.Errorf("the driver at %s is %s, not %s; check --csi-address and --driver-name", a.Address, name, a.Driver)
	}
	a.Driver = name
	if err := a.prepare(); err != nil {
		return err
	}

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	a.caches.factory.Start(ctx.Done())
	a.caches.factory.WaitForCacheSync(ctx.Done())
	for ctx.Err() == nil {
		a.Logger.Info("standing by until the driver is ready", "driver", a.Driver)
		if err := a.driver.whileReady(ctx, a.seekLease); err != nil {
			return err
		}
	}
	return nil
}

func (a *attacher) prepare() (err error) {
	config := rest.CopyConfig(a.Config)
	config.Timeout = apiTimeout
	if a.client, err = kubernetes.NewForConfig(config); err != nil {
		return fmt.Errorf("cannot make a Kubernetes client: %w; check --kubeconfig", err)
	}
	if a.caches, err = newCaches(a.Config, a.Driver); err != nil {
		return err
	}
	a.metrics = newMetrics(a.Metrics, a.caches)
	if a.ClaimRescue {
		a.binder = binder.New(binder.Options{
			Client: a.client, Informers: a.caches.factory, Driver: a.Driver, Metrics: a.Metrics, Logger: a.Logger,
		})
	}
	return nil
}

func (a *attacher) seekLease(ctx context.Context) error {
	return leader.Run(ctx, leader.Options{
		Config: a.Config, Namespace: a.Namespace, Name: "external-attacher-leader-" + a.Driver, Logger: a.Logger,
	}, a.lead)
}

func (a *attacher) lead(ctx context.Context) error {
	abilities, err := a.driver.abilities(ctx)
	if errors.Is(err, errDriverAway) {
		time.Sleep(probePeriod) // A driver that still claims to be ready must not make the Lease spin.
		return nil
	} else if err != nil {
		return err
	}
	a.Logger.Info("leading", "driver", a.Driver)
	a.metrics.leader.Set(1)
	defer a.metrics.leader.Set(0)

	group, ctx := errgroup.WithContext(ctx)
	events := reconcile.Recorder(ctx, a.client, "berth-attacher")
	group.Go(func() error { return newController(a, abilities, events).run(ctx) })
	if a.binder != nil {
		group.Go(func() error { return a.binder.Run(ctx, events) })
	}
	return group.Wait()
}
