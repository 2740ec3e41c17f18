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
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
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
		grpc.ChainUnaryInterceptor(newObserver(c.Logger, c.Metrics).intercept, c.refuseOnStandby),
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

// refuseOnStandby keeps a controller that is not the active one away from the cloud.
func (c CSI) refuseOnStandby(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	usesCloud := strings.HasPrefix(info.FullMethod, "/"+csi.Controller_ServiceDesc.ServiceName+"/") &&
		info.FullMethod != csi.Controller_ControllerGetCapabilities_FullMethodName
	if usesCloud && !c.Identity.isReady() {
		return nil, status.Error(codes.Unavailable, "this controller is a standby; the one that holds the Lease serves the call")
	}
	return handle(ctx, request)
}
