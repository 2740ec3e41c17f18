package main

import (
	"fmt"
	"log/slog"
	"os"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"
)

// serverFlags are the flags that the controller, the node and the attacher share.
type serverFlags struct {
	driverName   driverName
	httpEndpoint string
	kubeconfig   string
	logLevel     slog.Level
}

func (f *serverFlags) register(flags *pflag.FlagSet) {
	flags.Var(&f.driverName, "driver-name", "CSI driver name (default: that of the cloud's official driver)")
	flags.StringVar(&f.httpEndpoint, "http-endpoint", "", "`address` for /metrics and /healthz, such as :9808 (default: off)")
	flags.StringVar(&f.kubeconfig, "kubeconfig", "", "kubeconfig `file` (default: the pod's service account, if any)")
	flags.TextVar(&f.logLevel, "log-level", slog.LevelInfo, "`level`: debug, info, warn or error")
}

// startLogging makes one logger serve Berth and the Kubernetes libraries.
func (f *serverFlags) startLogging() *slog.Logger {
	logger := slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: f.logLevel}))
	slog.SetDefault(logger)
	// client-go logs request bodies, Secrets too, at its verbose levels.
	klog.SetSlogLogger(slog.New(slog.NewJSONHandler(os.Stderr, &slog.HandlerOptions{Level: max(f.logLevel, slog.LevelInfo)})))
	return logger
}

func newMetricsRegistry() *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return registry
}

// driverName is the value of --driver-name.
type driverName string

func (d *driverName) String() string { return string(*d) }
func (d *driverName) Type() string   { return "name" }

func (d *driverName) Set(value string) error {
	const longest = 63
	if problems := validation.IsDNS1123Subdomain(value); len(problems) > 0 || len(value) > longest {
		return fmt.Errorf("want a domain name of at most %d characters. %s", longest, strings.Join(problems, "; "))
	}
	*d = driverName(value)
	return nil
}

// or returns the name that was given, or else the cloud's usual one.
func (d driverName) or(kind cloudKind) string {
	if d != "" {
		return string(d)
	}
	return kind.defaultDriver()
}
