// Command berth-sim runs the simulated clouds, the demo and the benchmark.
package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/version"
)

func main() {
	root := &cobra.Command{
		Use:           "berth-sim",
		Short:         "Simulated clouds for trying and measuring Berth",
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	for _, kind := range clouds.All() {
		root.AddCommand(serveCommand(kind))
	}
	root.AddCommand(demoCommand())
	root.AddCommand(benchCommand())

	// A reader that goes away, as head does, must not end a run before it has cleaned up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := root.ExecuteContext(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "berth-sim:", err)
		os.Exit(1)
	}
}

// findBerth returns the berth program that was named, or else the one beside this
// program, or else the one on PATH.
func findBerth(named string) (string, error) {
	if named != "" {
		return exec.LookPath(named)
	}
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), "berth")); err == nil {
			return path, nil
		}
	}
	path, err := exec.LookPath("berth")
	if err != nil {
		return "", fmt.Errorf("%w; run `make build`, or pass --berth", err)
	}
	return path, nil
}
