package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/cli-runtime/pkg/genericclioptions"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/berth-csi/berth/internal/doctor"
	"github.com/berth-csi/berth/internal/kube"
	"github.com/berth-csi/berth/internal/version"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

// errProblemsFound ends a command that has printed its report. It gives exit status 2.
var errProblemsFound = errors.New("problems were found")

const operatorHelp = `

The command only reads. It finds the install and its cloud config; before an
install, pass --cloud and --cloud-config. The exit status is 0 if it finds no
problem, 2 if it finds one, and 1 if it cannot run.`

// operatorFlags are the flags that doctor, nodes, volumes and explain share.
type operatorFlags struct {
	connection *genericclioptions.ConfigFlags
	kind       cloudKind
	driverName driverName
	output     outputFormat
	options    doctor.Options
}

func operatorCommands() []*cobra.Command {
	return []*cobra.Command{doctorCommand(), nodesCommand(), volumesCommand(), explainCommand()}
}

func doctorCommand() *cobra.Command {
	return new(operatorFlags).bind(&cobra.Command{
		Use:   "doctor",
		Short: "Check the cluster and the cloud, before an install or after",
		Long:  "Checks the cloud config, the login and its rights, each node's VM, the StorageClasses,\nthe volumes, the snapshot API and other drivers of the same name.",
		Args:  cobra.NoArgs,
	}, doctor.Doctor)
}

func nodesCommand() *cobra.Command {
	return new(operatorFlags).bind(&cobra.Command{
		Use:   "nodes",
		Short: "Show each Node beside its VM",
		Long:  "Shows each Node's VM, power state and slots, and marks a providerID, name or address\nthat does not match.",
		Args:  cobra.NoArgs,
	}, doctor.Nodes)
}

func volumesCommand() *cobra.Command {
	var orphans bool
	command := new(operatorFlags).bind(&cobra.Command{
		Use:   "volumes [--orphans]",
		Short: "Show the cloud's disks beside the PersistentVolumes",
		Long:  "Shows each disk with its PersistentVolume, size, holder and age.",
		Args:  cobra.NoArgs,
	}, func(ctx context.Context, options doctor.Options) (*doctor.Report, error) {
		return doctor.Volumes(ctx, options, orphans)
	})
	command.Flags().BoolVar(&orphans, "orphans", false, "list only the disks and snapshots that nothing refers to, and stray attachments")
	return command
}

func explainCommand() *cobra.Command {
	var f operatorFlags
	var subject doctor.Subject
	return f.bind(&cobra.Command{
		Use:   "explain pod/NAME|pvc/NAME",
		Short: "Say why a pod or a claim is waiting for its volume",
		Long:  "Follows claim, class, volume, attachment, VM, slot, device and mount, and stops at the\nfirst broken link with the cause and the next step.",
		Args: func(_ *cobra.Command, args []string) (err error) {
			// Like kubectl, it takes "pod NAME" too.
			subject, err = doctor.ParseSubject(strings.Join(args, "/"))
			return err
		},
		ValidArgsFunction: f.completeSubject,
	}, func(ctx context.Context, options doctor.Options) (_ *doctor.Report, err error) {
		if subject.Namespace, _, err = f.connection.ToRawKubeConfigLoader().Namespace(); err != nil {
			return nil, err
		}
		return doctor.Explain(ctx, options, subject)
	})
}

// bind gives a command the shared flags, and makes it print what examine finds.
func (f *operatorFlags) bind(command *cobra.Command, examine func(context.Context, doctor.Options) (*doctor.Report, error)) *cobra.Command {
	command.Long += operatorHelp
	flags := command.Flags()
	flags.SortFlags = false
	f.output = outputTable
	flags.VarP(&f.output, "output", "o", "table or json")
	f.kind.register(command)
	flags.StringVar(&f.options.ConfigFile, "cloud-config", "", "cloud config `file` (default: the install's)")
	flags.Var(&f.driverName, "driver-name", "CSI driver name (default: the install's, or that of the cloud's official driver)")
	flags.StringVar((*string)(&f.options.ClusterID), "cluster-id", "", "`tag` of this cluster's disks (default: the install's, or the UID of kube-system)")
	flags.BoolVar(&f.options.SkipCloud, "skip-cloud", false, "make only the checks that need no cloud")
	command.MarkFlagsMutuallyExclusive("skip-cloud", "cloud-config")
	f.connection = genericclioptions.NewConfigFlags(true)
	f.connection.CacheDir = nil
	f.connection.AddFlags(flags)
	f.registerCompletions(command)

	command.RunE = func(command *cobra.Command, _ []string) error {
		// The report says what failed, and the libraries' own log is not made safe for a terminal.
		klog.SetSlogLogger(slog.New(slog.DiscardHandler))
		options, err := f.complete()
		if err != nil {
			return err
		}
		report, err := examine(command.Context(), options)
		if err != nil {
			return errors.New(doctor.Printable(err.Error()))
		}
		write := report.WriteText
		if f.output == outputJSON {
			write = report.WriteJSON
		}
		if err := write(command.OutOrStdout()); err != nil || report.Problems() == 0 {
			return err
		}
		return errProblemsFound
	}
	return command
}

func (f *operatorFlags) complete() (options doctor.Options, err error) {
	options = f.options
	if options.API, err = f.connection.ToRESTConfig(); err != nil {
		return options, fmt.Errorf("cannot load the Kubernetes connection: %w; check --kubeconfig and --context", err)
	}
	options.API.UserAgent = "berth/" + version.String()
	options.Cloud, options.Driver, options.Open, options.CheckParameters = string(f.kind), string(f.driverName), visitBackend, checkParameters
	if os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		options.PodNamespace = kube.Namespace()
	}
	return options, nil
}

func visitBackend(ctx context.Context, connection doctor.Connection) (cloud.Backend, error) {
	client, err := kubernetes.NewForConfig(connection.API)
	if err != nil {
		return nil, err
	}
	return backendSettings{
		kind: cloudKind(connection.Cloud), options: connection.Options, visitor: true,
		api: connection.API, client: client, namespace: connection.Namespace,
	}.open(ctx)
}

func checkParameters(kind string, parameters cloud.Parameters) error {
	if cloudKind(kind) == cloudAzure {
		return azure.CheckParameters(parameters)
	}
	return vsphere.CheckParameters(parameters)
}

// outputFormat is the value of --output.
type outputFormat string

const (
	outputTable outputFormat = "table"
	outputJSON  outputFormat = "json"
)

func (o *outputFormat) String() string { return string(*o) }
func (o *outputFormat) Type() string   { return "format" }

func (o *outputFormat) Set(value string) error {
	if format := outputFormat(value); format != outputTable && format != outputJSON {
		return errors.New("want table or json")
	}
	*o = outputFormat(value)
	return nil
}

// asInvoked makes the program serve kubectl when it is run by a plugin's name.
func asInvoked(root *cobra.Command, args []string) *cobra.Command {
	switch strings.TrimSuffix(filepath.Base(args[0]), ".exe") {
	case "kubectl-berth":
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl berth"}
	case "kubectl_complete-berth":
		args = append([]string{args[0], cobra.ShellCompRequestCmd}, args[1:]...)
	}
	root.SetArgs(args[1:])
	return root
}
