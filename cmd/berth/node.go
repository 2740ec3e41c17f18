package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth-csi/berth/internal/kube"
	"github.com/berth-csi/berth/internal/registrar"
	"github.com/berth-csi/berth/internal/server"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
	"github.com/berth-csi/berth/pkg/node"
)

type nodeFlags struct {
	serverFlags
	cloud                    cloudKind
	endpoint, stateDir       string
	hostRoot                 string
	nodeName, kubeletDir     string
	metadataURL              string
	metadataCheck            bool
	metadataWait, deviceWait time.Duration
}

func nodeCommand() *cobra.Command {
	var f nodeFlags
	command := &cobra.Command{
		Use:   "node",
		Short: "Serve the CSI Node service: find, format and mount disks",
		Args:  cobra.NoArgs,
		RunE:  func(command *cobra.Command, _ []string) error { return f.run(command.Context()) },
	}
	flags := command.Flags()
	f.register(flags)
	f.cloud.register(command)
	flags.StringVar(&f.endpoint, "endpoint", "", "CSI socket, as unix://`PATH`")
	flags.StringVar(&f.stateDir, "state-dir", "", "`directory` that records whose each mount is (default: the socket's path with .state added)")
	flags.StringVar(&f.hostRoot, "host-root", "/", "`directory` that holds the node's sys/ and dev/")
	flags.StringVar(&f.nodeName, "node-name", "", "`name` of this Node, from which to read topology and limit (default: use no Kubernetes API)")
	flags.StringVar(&f.kubeletDir, "kubelet-dir", "", "kubelet's `directory`, such as /var/lib/kubelet (default: do not register)")
	flags.StringVar(&f.metadataURL, "metadata-url", "", "Azure: root `URL` of the instance metadata service (default: Azure's)")
	flags.BoolVar(&f.metadataCheck, "metadata-check", true, "Azure: check each LUN against instance metadata")
	flags.DurationVar(&f.metadataWait, "metadata-wait", 30*time.Second, "Azure: how long a format waits for instance metadata to name the disk")
	flags.DurationVar(&f.deviceWait, "device-wait", 30*time.Second, "how long a call waits for a disk to show or grow")
	cobra.CheckErr(errors.Join(command.MarkFlagRequired("cloud"), command.MarkFlagRequired("endpoint")))
	return command
}

func (f *nodeFlags) run(ctx context.Context) error {
	if f.metadataWait <= 0 || f.deviceWait <= 0 {
		return errors.New("--metadata-wait and --device-wait must be above zero")
	}
	logger, metrics, driver := f.startLogging(), newMetricsRegistry(), f.driverName.or(f.cloud)
	guest, err := f.newGuest(logger)
	if err != nil {
		return err
	}
	informed, err := f.inform(guest, driver)
	if err != nil {
		return err
	}
	listener, err := server.Listen(f.endpoint)
	if err != nil {
		return err
	}
	defer listener.Close()
	socket, err := filepath.Abs(listener.Addr().String())
	if err != nil {
		return err
	}
	registration := registrar.Options{Driver: driver, KubeletDir: f.kubeletDir, Socket: socket, Logger: logger}
	if informed != nil {
		guest, registration.Changed = informed, informed.Changed()
	}
	service, err := node.New(node.Options{
		Guest: guest, StateDir: cmp.Or(f.stateDir, socket+".state"), HostRoot: f.hostRoot, DeviceWait: f.deviceWait, Logger: logger,
	})
	if err != nil {
		return err
	}

	tasks, ctx := errgroup.WithContext(ctx)
	kubelet := registrar.New(registration)
	if informed != nil {
		go informed.Run(ctx)
	}
	if f.kubeletDir != "" {
		tasks.Go(func() error { return kubelet.Run(ctx) })
	}
	tasks.Go(func() error { return server.HTTP{Metrics: metrics, Health: kubelet.Health}.Serve(ctx, f.httpEndpoint) })
	tasks.Go(func() error {
		// Only an Azure node always has a topology. Kubelet takes one from NodeGetInfo regardless.
		identity := server.Identity{Driver: driver, Topology: f.cloud == cloudAzure}
		return server.CSI{Identity: identity, Node: service, Logger: logger, Metrics: metrics}.Serve(ctx, listener)
	})
	if err := releaseStartupPages(); err != nil {
		logger.Debug("cannot release the memory used at start-up", "error", err)
	}
	logger.Info("serving", "driver", driver, "endpoint", f.endpoint)
	return tasks.Wait()
}

func (f *nodeFlags) newGuest(logger *slog.Logger) (cloud.Guest, error) {
	if f.cloud == cloudAzure {
		return azure.NewGuest(azure.GuestOptions{MetadataURL: f.metadataURL, SkipDiskCheck: !f.metadataCheck, ProofWait: f.metadataWait, Logger: logger})
	}
	return vsphere.NewGuest(vsphere.GuestOptions{HostRoot: f.hostRoot})
}

// inform returns nil if the node is to use no Kubernetes API.
func (f *nodeFlags) inform(guest cloud.Guest, driver string) (*registrar.InformedGuest, error) {
	if f.nodeName == "" {
		if f.kubeconfig != "" {
			return nil, errors.New("--kubeconfig needs --node-name")
		}
		return nil, nil
	}
	config, err := kube.Config(f.kubeconfig)
	if err != nil {
		return nil, err
	}
	client, err := corev1client.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	return registrar.Inform(guest, client, driver, f.nodeName), nil
}
