package main

import (
	"context"
	"errors"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/berth-csi/berth/internal/attacher"
	"github.com/berth-csi/berth/internal/kube"
	"github.com/berth-csi/berth/internal/server"
)

// attacherGCPercent is low because the heap is mostly caches that stay, and Go's
// default would keep as much again in reserve.
const attacherGCPercent = 25

type attacherFlags struct {
	serverFlags
	options attacher.Options
	qps     float32
	burst   int
}

func attacherCommand() *cobra.Command {
	var f attacherFlags
	command := &cobra.Command{
		Use:   "attacher --csi-address PATH",
		Short: "Attach and detach volumes as VolumeAttachments ask",
		Long:  "Runs beside the controller, in place of the stock external-attacher.",
		Args:  cobra.NoArgs,
		RunE:  func(command *cobra.Command, _ []string) error { return f.run(command.Context()) },
	}
	flags := command.Flags()
	f.register(flags)
	flags.Lookup("driver-name").Usage = "CSI driver name to insist on (default: whatever the driver reports)"
	flags.StringVar(&f.options.Address, "csi-address", "", "`path` of the controller's socket")
	flags.StringVar(&f.options.Namespace, "leader-election-namespace", "", "`namespace` of the Lease (default: the pod's)")
	flags.DurationVar(&f.options.Timeout, "timeout", attacher.DefaultTimeout, "limit on one call to the driver")
	flags.DurationVar(&f.options.ResyncPeriod, "reconcile-sync", attacher.DefaultResyncPeriod, "how often to compare attachments with the driver's list")
	flags.StringVar(&f.options.DefaultFSType, "default-fstype", "", "file system `type` to send for a volume that names none")
	flags.BoolVar(&f.options.ClaimRescue, "claim-rescue", true, "select the node for a waiting claim whose pod was placed without volume binding")
	flags.Float32Var(&f.qps, "kube-api-qps", 200, "requests a second to the API server")
	flags.IntVar(&f.burst, "kube-api-burst", 400, "requests to the API server in one burst")
	cobra.CheckErr(command.MarkFlagRequired("csi-address"))
	return command
}

func (f *attacherFlags) run(ctx context.Context) error {
	options := f.options
	if positive := options.Timeout > 0 && options.ResyncPeriod > 0 && f.qps > 0 && f.burst > 0; !positive {
		return errors.New("--timeout, --reconcile-sync, --kube-api-qps and --kube-api-burst must each be above zero")
	}
	config, err := kube.Config(f.kubeconfig)
	if err != nil {
		return err
	}
	config.QPS, config.Burst = f.qps, f.burst
	if options.Namespace == "" {
		options.Namespace = kube.Namespace()
	}
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(attacherGCPercent)
	}
	registry := newMetricsRegistry()
	options.Config, options.Driver, options.Metrics, options.Logger = config, string(f.driverName), registry, f.startLogging()

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return server.HTTP{Metrics: registry}.Serve(ctx, f.httpEndpoint) })
	group.Go(func() error { return attacher.Run(ctx, options) })
	return group.Wait()
}
