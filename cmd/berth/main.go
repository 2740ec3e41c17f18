// Command berth is a Kubernetes CSI driver for vSphere and Azure disks.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth-csi/berth/internal/version"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := asInvoked(rootCommand(), os.Args).ExecuteContext(ctx)
	stop()
	if errors.Is(err, errProblemsFound) {
		os.Exit(2)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "berth:", err)
		os.Exit(1)
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "berth",
		Short:         "Kubernetes block volumes on vSphere and Azure",
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	// The servers.
	root.AddCommand(controllerCommand())
	root.AddCommand(nodeCommand())
	root.AddCommand(attacherCommand())

	// The commands for operators.
	root.AddCommand(operatorCommands()...)

	return root
}
