package main

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/demo"
)

func demoCommand() *cobra.Command {
	var options demo.Options
	command := &cobra.Command{
		Use:   "demo",
		Short: "Take a volume through its life on both simulated clouds",
		Args:  cobra.NoArgs,
		RunE: func(command *cobra.Command, _ []string) (err error) {
			options.Out = command.OutOrStdout()
			if options.Berth, err = findBerth(options.Berth); err != nil {
				return err
			}
			for _, kind := range clouds.All() {
				if err := demo.Run(command.Context(), kind, options); err != nil {
					return err
				}
			}
			return nil
		},
	}
	command.Flags().StringVar(&options.Berth, "berth", "", "`path` of the berth program (default: beside this one)")
	command.Flags().DurationVar(&options.OperationTime, "op-time", 500*time.Millisecond, "time that the cloud takes over a change")
	return command
}
