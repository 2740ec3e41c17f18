// Package registrar tells kubelet of the node plugin, and tells it again when what
// the plugin reports has changed.
package registrar

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/berth-csi/berth/internal/server"
)

// checkInterval is how soon a socket that somebody removed is made again.
const checkInterval = time.Second

// Options say what to register, and where.
type Options struct {
	Driver string
	// KubeletDir and Socket, the CSI socket, must have the same paths for kubelet.
	KubeletDir, Socket string
	// Changed signals that NodeGetInfo has a new answer. It may be nil.
	Changed <-chan struct{}
	Logger  *slog.Logger
}

// Registrar serves kubelet's plugin registration service.
type Registrar struct {
	registration.UnimplementedRegistrationServer
	options Options

	mu      sync.Mutex
	refusal error
}

// New returns a registrar that does nothing until it is run.
func New(options Options) *Registrar { return &Registrar{options: options} }

// Run keeps a socket in kubelet's registry until ctx ends. Kubelet registers each
// socket that it finds when it starts, and each that is made later.
func (r *Registrar) Run(ctx context.Context) error {
	// The name is node-driver-registrar's, so a socket that it left is replaced.
	path := filepath.Join(r.options.KubeletDir, "plugins_registry", r.options.Driver+"-reg.sock")
	for ctx.Err() == nil {
		if err := r.serve(ctx, path); err != nil {
			return fmt.Errorf("cannot register with kubelet: %w; check --kubelet-dir", err)
		}
	}
	return nil
}

// serve returns when a new socket is needed.
func (r *Registrar) serve(ctx context.Context, path string) error {
	listener, err := server.Listen("unix://" + path)
	if err != nil {
		return err
	}
	service := grpc.NewServer()
	registration.RegisterRegistrationServer(service, r)
	ended := make(chan error, 1)
	go func() { ended <- service.Serve(listener) }()

	r.awaitChange(ctx, path)
	service.Stop()
	if err := <-ended; !errors.Is(err, grpc.ErrServerStopped) {
		return err
	}
	return nil
}

func (r *Registrar) awaitChange(ctx context.Context, path string) {
	check := time.NewTicker(checkInterval)
	defer check.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.options.Changed:
			r.options.Logger.Info("registering again, since the node's topology or limit has changed")
			return
		case <-check.C:
			if _, err := os.Lstat(path); err != nil {
				r.options.Logger.Warn("registering again, since the socket has gone", "error", err)
				return
			}
		}
	}
}

// GetInfo is kubelet's first call.
func (r *Registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type: registration.CSIPlugin, Name: r.options.Driver, Endpoint: r.options.Socket, SupportedVersions: []string{"1.0.0"},
	}, nil
}

// NotifyRegistrationStatus is kubelet's verdict. It tries again after a refusal.
func (r *Registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if status.GetPluginRegistered() {
		r.refusal = nil
		r.options.Logger.Info("registered with kubelet")
	} else {
		r.refusal = fmt.Errorf("kubelet refused to register %s: %s; see kubelet's log", r.options.Driver, status.GetError())
		r.options.Logger.Error("not registered", "error", r.refusal)
	}
	return &registration.RegistrationStatusResponse{}, nil
}

// Health returns kubelet's last refusal, unless it has since accepted the plugin.
func (r *Registrar) Health() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.refusal
}
