// Package server serves CSI on a Unix socket, and health and metrics over HTTP.
package server

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
)

const (
	// maxRequestBytes leaves room for the topology of thousands of nodes.
	maxRequestBytes = 1 << 20
	// shutdownGrace is within the 30 s that Kubernetes gives a pod by default.
	shutdownGrace = 20 * time.Second
)

// CSI is what to serve. Controller or Node may be nil.
type CSI struct {
	Identity   Identity
	Controller csi.ControllerServer
	Node       csi.NodeServer
	Logger     *slog.Logger
	// Metrics may be nil.
	Metrics prometheus.Registerer
}

// Listen opens an endpoint of the form unix://PATH. It replaces a socket that an
// earlier process left behind, but no other file.
func Listen(endpoint string) (net.Listener, error) {
	path, ok := strings.CutPrefix(endpoint, "unix://")
	if !ok || path == "" {
		return nil, fmt.Errorf("endpoint %q is not of the form unix://PATH", endpoint)
	}
	if info, err := os.Lstat(path); err == nil {
		if info.Mode().Type() != fs.ModeSocket {
			return nil, fmt.Errorf("endpoint %s exists and is not a socket; choose another path", path)
		}
		if err := os.Remove(path); err != nil {
			return nil, err
		}
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o750); err != nil {
		return nil, err
	}
	return net.Listen("unix", path)
}

// Serve answers until ctx ends, then lets running calls finish for a while.
func (c CSI) Serve(ctx context.Context, listener net.Listener) error {
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(maxRequestBytes),
		grpc.UnaryInterceptor(newObserver(c.Logger, c.Metrics).intercept),
	)
	csi.RegisterIdentityServer(server, identityServer{identity: c.Identity})
	if c.Controller != nil {
		csi.RegisterControllerServer(server, c.Controller)
	}
	if c.Node != nil {
		csi.RegisterNodeServer(server, c.Node)
	}

	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}
	impatient := time.AfterFunc(shutdownGrace, server.Stop)
	defer impatient.Stop()
	server.GracefulStop()
	if err := <-failed; !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}
