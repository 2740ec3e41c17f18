//go:build e2e

// Package e2e tests Berth on a real cluster, once for each cloud.
//
// A test that disturbs only its own namespace calls t.Parallel. One that disturbs
// a node, the driver or the cloud does not, and puts things back before it ends.
package e2e

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/testcluster"
)

var (
	onlyCloud = flag.String("cloud", "", "azure or vsphere (default: one after the other)")

	cluster *testcluster.Cluster
)

func TestMain(m *testing.M) {
	testcluster.Enter(func(started *testcluster.Cluster) int {
		cluster = started
		return m.Run()
	})
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	status := launch(ctx)
	stop()
	os.Exit(status)
}

func launch(ctx context.Context) (status int) {
	kinds := []testcluster.Kind{testcluster.Azure, testcluster.VSphere}
	if *onlyCloud != "" {
		kind, err := testcluster.ParseKind(*onlyCloud)
		if err != nil {
			fmt.Println(err)
			return 2
		}
		kinds = []testcluster.Kind{kind}
	}
	for _, kind := range kinds {
		fmt.Printf("### %s: starting a cluster\n", kind)
		began, outcome := time.Now(), "passed"
		if err := testcluster.Launch(ctx, kind); err != nil {
			status, outcome = 1, "FAILED: "+err.Error()
		}
		fmt.Printf("### %s: %s (%s)\n", kind, outcome, time.Since(began).Round(time.Second))
		if ctx.Err() != nil {
			return 1
		}
	}
	return status
}

// byCloud picks the value for the cloud under test.
func byCloud[T any](azure, vsphere T) T {
	if cluster.Kind == testcluster.Azure {
		return azure
	}
	return vsphere
}
