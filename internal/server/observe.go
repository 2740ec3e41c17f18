package server

import (
	"context"
	"log/slog"
	"path"
	"runtime/debug"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// observer logs and measures every call, and keeps a panic in one from ending the rest.
type observer struct {
	logger   *slog.Logger
	duration *prometheus.HistogramVec
}

func newObserver(logger *slog.Logger, metrics prometheus.Registerer) observer {
	if logger == nil {
		logger = slog.Default()
	}
	return observer{logger, promauto.With(metrics).NewHistogramVec(prometheus.HistogramOpts{
		Name:    "berth_rpc_duration_seconds",
		Help:    "Time taken to answer a CSI call.",
		Buckets: prometheus.ExponentialBuckets(0.01, 2.5, 12),
	}, []string{"method", "code"})}
}

func (o observer) intercept(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (response any, err error) {
	method, began := path.Base(info.FullMethod), time.Now()
	defer func() {
		if cause := recover(); cause != nil {
			o.logger.Error("panic", "method", method, "cause", cause, "stack", string(debug.Stack()))
			err = status.Errorf(codes.Internal, "%s hit a bug in Berth; report it with the driver's log", method)
		}
		took, result := time.Since(began), status.Convert(err)
		o.duration.WithLabelValues(method, result.Code().String()).Observe(took.Seconds())
		attributes := append(subjects(request), slog.Duration("took", took))
		if err != nil {
			attributes = append(attributes, slog.String("code", result.Code().String()), slog.String("error", result.Message()))
		}
		o.logger.LogAttrs(ctx, levelOf(method, err), method, attributes...)
	}()
	return handle(ctx, request)
}

func levelOf(method string, err error) slog.Level {
	switch {
	case err != nil:
		return slog.LevelWarn
	case method == "Probe" || strings.Contains(method, "Get") || strings.Contains(method, "List"):
		return slog.LevelDebug
	default:
		return slog.LevelInfo
	}
}

// subjects picks the IDs from a request. Whole requests are never logged, since
// secrets and mount flags can hold credentials.
func subjects(request any) []slog.Attr {
	var attributes []slog.Attr
	if r, ok := request.(interface{ GetName() string }); ok {
		attributes = append(attributes, slog.String("name", r.GetName()))
	}
	if r, ok := request.(interface{ GetVolumeId() string }); ok {
		attributes = append(attributes, slog.String("volume", r.GetVolumeId()))
	}
	if r, ok := request.(interface{ GetSourceVolumeId() string }); ok {
		attributes = append(attributes, slog.String("volume", r.GetSourceVolumeId()))
	}
	if r, ok := request.(interface{ GetSnapshotId() string }); ok {
		attributes = append(attributes, slog.String("snapshot", r.GetSnapshotId()))
	}
	if r, ok := request.(interface{ GetNodeId() string }); ok {
		attributes = append(attributes, slog.String("node", r.GetNodeId()))
	}
	return attributes
}
