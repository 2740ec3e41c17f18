package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"
	"k8s.io/client-go/kubernetes"

	"github.com/berth-csi/berth/internal/active"
	"github.com/berth-csi/berth/internal/cloudmetrics"
	"github.com/berth-csi/berth/internal/kube"
	"github.com/berth-csi/berth/internal/server"
	"github.com/berth-csi/berth/pkg/controller"
)

type controllerFlags struct {
	serverFlags
	backend          backendSettings
	endpoint         string
	failover         bool
	failoverMaxNodes int
}

func controllerCommand() *cobra.Command {
	var f controllerFlags
	command := &cobra.Command{
		Use:   "controller --cloud azure|vsphere --cloud-config FILE --endpoint unix://PATH",
		Short: "Create, attach, snapshot and delete disks",
		Long:  "Serves the CSI Controller service. With an API server, one controller is active and the others stand by.",
		Args:  cobra.NoArgs,
		RunE:  func(command *cobra.Command, _ []string) error { return f.run(command.Context()) },
	}
	flags := command.Flags()
	f.register(flags)
	f.backend.kind.register(command)
	flags.StringVar(&f.endpoint, "endpoint", "", "CSI socket, as unix://`PATH`")
	flags.StringVar(&f.backend.configFile, "cloud-config", "", "cloud config `file` (default: where the official driver looks)")
	flags.StringVar(&f.backend.configSecret, "cloud-config-secret", defaultConfigSecret, "Azure: `NAMESPACE/NAME` of the Secret to read when no file is given")
	flags.StringVar((*string)(&f.backend.options.Cluster), "cluster-id", "", "`tag` for this cluster's disks and snapshots (default: the UID of kube-system)")
	flags.DurationVar(&f.backend.forceDetachAfter, "force-detach-after", 0, "Azure: force a detach that has not ended after this long, which can lose unwritten data (default: never)")
	flags.BoolVar(&f.failover, "failover", false, "taint a node out of service when it is not ready and its VM is off or deleted")
	flags.IntVar(&f.failoverMaxNodes, "failover-max-nodes", 1, "most nodes that failover has tainted at once")
	cobra.CheckErr(errors.Join(command.MarkFlagRequired("cloud"), command.MarkFlagRequired("endpoint")))
	return command
}

func (f *controllerFlags) run(ctx context.Context) error {
	logger, metrics := f.startLogging(), newMetricsRegistry()
	f.backend.options.Logger, f.backend.options.Observe = logger, cloudmetrics.Observer(metrics)
	driver := f.driverName.or(f.backend.kind)
	if err := f.connect(); err != nil {
		return err
	}
	backend, err := f.backend.open(ctx)
	if err != nil {
		return err
	}

	options := controller.Options{Backend: backend, Metrics: metrics, Logger: logger}
	identity := server.Identity{Driver: driver, Topology: backend.Info().Topology}
	drained := make(chan struct{})
	jobs := []func() error{func() error { return server.HTTP{Metrics: metrics}.Serve(ctx, f.httpEndpoint) }}
	if f.backend.client != nil {
		candidate, err := active.New(active.Options{
			Config: f.backend.api, Client: f.backend.client, Namespace: f.backend.namespace, Driver: driver,
			Backend: backend, FailoverMaxNodes: f.failoverMaxNodes, Metrics: metrics, Logger: logger,
		})
		if err != nil {
			return err
		}
		options.Cluster, identity.Ready = candidate.Cluster(), candidate.IsActive
		jobs = append(jobs, func() error { return candidate.Run(ctx, drained) })
	}
	listener, err := server.Listen(f.endpoint)
	if err != nil {
		return err
	}
	logger.Info("serving", "driver", identity.Driver, "endpoint", f.endpoint, "kubernetes", f.backend.client != nil)
	return untilFirstError(append(jobs, func() error {
		defer close(drained)
		defer closeBackend(backend)
		return server.CSI{Identity: identity, Controller: controller.New(options), Logger: logger, Metrics: metrics}.Serve(ctx, listener)
	}))
}

// connect finds the API server, if there is one, and checks the flags that depend on it.
func (f *controllerFlags) connect() (err error) {
	if f.failoverMaxNodes < 1 || f.backend.forceDetachAfter < 0 {
		return errors.New("--failover-max-nodes must be at least 1, and --force-detach-after must not be negative")
	}
	if !f.failover {
		f.failoverMaxNodes = 0
	}
	f.backend.namespace = kube.Namespace()
	if f.backend.api, err = kube.Config(f.kubeconfig); errors.Is(err, kube.ErrNoAPI) && !f.failover {
		return nil
	} else if err != nil {
		return err
	}
	f.backend.client, err = kubernetes.NewForConfig(f.backend.api)
	return err
}

// untilFirstError runs the jobs, and does not wait for the rest once one has
// failed: a controller that has lost its Lease must stop now, not gracefully.
func untilFirstError(jobs []func() error) error {
	results := make(chan error, len(jobs))
	for _, job := range jobs {
		go func() { results <- job() }()
	}
	for range jobs {
		if err := <-results; err != nil {
			return err
		}
	}
	return nil
}
