// Package active makes one of a cluster's controllers the active one, and runs
// the background work that only that one does.
package active

import (
	"context"
	"log/slog"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth-csi/berth/internal/clusterview"
	"github.com/berth-csi/berth/internal/failover"
	"github.com/berth-csi/berth/internal/leader"
	"github.com/berth-csi/berth/internal/nodesetup"
	"github.com/berth-csi/berth/internal/reconcile"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/controller"
)

// Options configure New.
type Options struct {
	Config    *rest.Config
	Client    kubernetes.Interface
	Namespace string
	Driver    string
	Backend   cloud.Backend
	// FailoverMaxNodes is how many nodes failover may taint at once. Zero turns it off.
	FailoverMaxNodes int
	Metrics          prometheus.Registerer
	Logger           *slog.Logger
}

// Candidate is a controller that is active or on standby.
type Candidate struct {
	options   Options
	informers informers.SharedInformerFactory
	view      *clusterview.View
	active    atomic.Bool
}

// New makes no call to the API server.
func New(options Options) (*Candidate, error) {
	factory := clusterview.NewInformers(options.Client)
	view, err := clusterview.New(options.Client, factory, options.Driver)
	return &Candidate{options: options, informers: factory, view: view}, err
}

// Cluster is the controller's view, which is filled by the time it is active.
func (c *Candidate) Cluster() controller.Cluster { return c.view }

// IsActive is true while this controller holds the Lease.
func (c *Candidate) IsActive() bool { return c.active.Load() }

// Run stands by with warm caches, and then leads until ctx ends. It keeps the
// Lease until drained is closed, so that calls still running meet no second
// controller. An error means that the process must exit at once.
func (c *Candidate) Run(ctx context.Context, drained <-chan struct{}) error {
	c.informers.Start(ctx.Done())
	if c.informers.WaitForCacheSync(ctx.Done()); ctx.Err() != nil {
		return nil
	}
	lease := leader.Options{Config: c.options.Config, Namespace: c.options.Namespace, Name: "berth-controller-" + c.options.Driver, Logger: c.options.Logger}
	return leader.Run(ctx, lease, func(leading context.Context) error {
		c.active.Store(true)
		err := c.work(leading)
		c.active.Store(false)
		if ctx.Err() != nil {
			<-drained
		}
		return err
	})
}

func (c *Candidate) work(ctx context.Context) error {
	o := c.options
	jobs, ctx := errgroup.WithContext(ctx)
	jobs.Go(func() error {
		return nodesetup.Run(ctx, nodesetup.Options{
			Client: o.Client, Informers: c.informers, Cluster: c.view, Backend: o.Backend, Driver: o.Driver,
			Events: reconcile.Recorder(ctx, o.Client, "berth-controller"), Logger: o.Logger,
		})
	})
	if o.FailoverMaxNodes > 0 {
		jobs.Go(func() error {
			return failover.Run(ctx, failover.Options{
				Client: o.Client, Informers: c.informers, Backend: o.Backend, Driver: o.Driver,
				MaxNodes: o.FailoverMaxNodes, Metrics: o.Metrics, Logger: o.Logger,
			})
		})
	}
	return jobs.Wait()
}
