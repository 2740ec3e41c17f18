package main

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
)

const (
	maxVMs   = 5000
	maxZones = 3
)

func serveCommand(kind clouds.Kind) *cobra.Command {
	options := sim.Options{Guests: true}
	command := &cobra.Command{
		Use:   kind.Name + " --dir DIR",
		Short: "Serve a simulated " + kind.Name + " cloud on loopback, until interrupted",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) (err error) {
			if options.VMs < 1 || options.VMs > maxVMs || options.Zones < 0 || options.Zones > maxZones || options.OperationTime < 0 {
				return fmt.Errorf("--vms must be from 1 to %d, --zones from 0 to %d, and --op-time not negative", maxVMs, maxZones)
			}
			if options.Dir == "" {
				return errors.New("--dir is required")
			}
			if options.Dir, err = filepath.Abs(options.Dir); err != nil {
				return err
			}
			options.DiskTime = options.OperationTime
			simulated, err := kind.Start(options)
			if err != nil {
				return err
			}
			printCommands(command.OutOrStdout(), kind, options.Dir, simulated)
			<-command.Context().Done()
			return simulated.Close()
		},
	}
	flags := command.Flags()
	flags.StringVar(&options.Dir, "dir", "", "`folder` for the cloud config, the disks and the VMs' host roots")
	flags.IntVar(&options.VMs, "vms", 2, "number of VMs")
	flags.IntVar(&options.Zones, "zones", 0, "number of zones to spread the VMs over")
	flags.DurationVar(&options.OperationTime, "op-time", 500*time.Millisecond, "time that the cloud takes over a change")
	return command
}

func printCommands(out io.Writer, kind clouds.Kind, dir string, simulated sim.Cloud) {
	endpoint := func(name string) string { return "unix://" + filepath.Join(dir, name+".sock") }
	fmt.Fprintf(out, "# The simulator is ready. Start Berth against it with:\n")
	fmt.Fprintf(out, "berth controller --cloud %s --cloud-config %q --endpoint %q\n", kind.Name, simulated.ConfigFile(), endpoint("controller"))
	for _, vm := range simulated.VMs() {
		metadata := ""
		if vm.MetadataURL != "" {
			metadata = " --metadata-url " + vm.MetadataURL
		}
		fmt.Fprintf(out, "# %s has the node ID %s\n", vm.Name, vm.NodeID)
		fmt.Fprintf(out, "berth node --cloud %s --host-root %q%s --endpoint %q\n", kind.Name, vm.HostRoot, metadata, endpoint(vm.Name))
	}
}
