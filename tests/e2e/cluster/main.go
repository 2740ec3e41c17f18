// Command cluster starts and removes the test cluster, for `make cluster` and
// `make cluster-down`.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
	"time"

	"github.com/berth-csi/berth/internal/testcluster"
)

const readyFile = testcluster.Dir + "/ready"

func main() {
	testcluster.Enter(stayUp)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "cluster:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	if len(args) == 1 && args[0] == "down" {
		return testcluster.Down()
	}
	if len(args) != 2 || (args[0] != "up" && args[0] != "run") {
		return errors.New("want `up CLOUD`, `down`, or `run CLOUD` to stay in the foreground")
	}
	kind, err := testcluster.ParseKind(args[1])
	if err != nil {
		return err
	}
	if args[0] == "run" {
		return testcluster.Launch(ctx, kind)
	}
	return up(ctx, kind)
}

// up runs the cluster in the background, and shows its output until it is ready.
func up(ctx context.Context, kind testcluster.Kind) error {
	if _, err := os.Stat(readyFile); err == nil {
		return errors.New("a cluster is up already; `make cluster-down` removes it")
	}
	// A pipe would break when this process ends.
	output, err := os.CreateTemp("", "berth-cluster-")
	if err != nil {
		return err
	}
	defer output.Close()
	shown, err := os.Open(output.Name())
	if err := errors.Join(err, os.Remove(output.Name())); err != nil {
		return err
	}
	defer shown.Close()

	fmt.Printf("Starting a cluster on simulated %s. This takes about a minute.\n", kind)
	launcher := exec.Command("/proc/self/exe", "run", string(kind))
	launcher.Args[0], launcher.Stdout, launcher.Stderr = os.Args[0], output, output
	launcher.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := launcher.Start(); err != nil {
		return err
	}
	ended := make(chan error, 1)
	go func() { ended <- launcher.Wait() }()
	defer func() { _, _ = io.Copy(os.Stdout, shown) }() // The outcome is known either way.
	for {
		select {
		case <-ctx.Done():
			return errors.Join(errors.New("interrupted"), launcher.Process.Signal(syscall.SIGTERM), <-ended)
		case err := <-ended:
			return errors.Join(errors.New("the cluster did not start"), err)
		case <-time.After(200 * time.Millisecond):
		}
		if _, err := os.Stat(readyFile); err == nil {
			return nil
		}
	}
}

func stayUp(cluster *testcluster.Cluster) int {
	fmt.Printf(`The cluster is up, with Berth and the classes of deploy/examples/%s.yaml.

  export KUBECONFIG=%s PATH=%s:%s/bin:$PATH
  kubectl apply -f deploy/examples/app.yaml
  berth nodes

Remove it with: make cluster-down
`, cluster.Kind, testcluster.Kubeconfig, testcluster.ToolsPath(), cluster.Source)
	if err := os.WriteFile(readyFile, nil, 0o600); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	select {}
}
