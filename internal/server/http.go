package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// HTTP serves /metrics and /healthz.
type HTTP struct {
	Metrics prometheus.Gatherer
	// Health returns why the process should be restarted. Nil means always healthy.
	Health func() error
}

// Serve answers on the address until ctx ends. With no address it does nothing.
func (h HTTP) Serve(ctx context.Context, address string) error {
	if address == "" {
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("cannot serve metrics and health: %w; check --http-endpoint", err)
	}
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(h.Metrics, promhttp.HandlerOpts{}))
	routes.HandleFunc("GET /healthz", h.serveHealth)
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func (h HTTP) serveHealth(w http.ResponseWriter, _ *http.Request) {
	if h.Health != nil {
		if err := h.Health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
	}
	fmt.Fprintln(w, "ok")
}
