package attacher

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc/codes"
)

type metrics struct {
	leader   prometheus.Gauge
	duration *prometheus.HistogramVec
	errors   *prometheus.CounterVec
	lost     prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer, caches *caches) *metrics {
	with := promauto.With(registerer)
	m := &metrics{
		leader: with.NewGauge(prometheus.GaugeOpts{
			Name: "berth_attacher_leader", Help: "1 if this attacher holds the Lease.",
		}),
		duration: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "berth_attacher_duration_seconds", Help: "Time from seeing that an operation is due to its success, with retries.",
			Buckets: prometheus.ExponentialBuckets(0.125, 2, 14),
		}, []string{"operation"}),
		errors: with.NewCounterVec(prometheus.CounterOpts{
			Name: "berth_attacher_errors_total", Help: "Failed attempts, by the driver's gRPC code, or Kubernetes if it was not the driver.",
		}, []string{"operation", "code"}),
		lost: with.NewCounter(prometheus.CounterOpts{
			Name: "berth_attacher_lost_attachments_total", Help: "Attached volumes that the driver did not list, and that were published again.",
		}),
	}
	for _, op := range []operation{opAttach, opDetach} {
		labels := prometheus.Labels{"operation": string(op)}
		with.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "berth_attacher_backlog", Help: "VolumeAttachments that wait for an operation.", ConstLabels: labels,
		}, func() float64 { count, _ := backlog(caches, op); return float64(count) })
		with.NewGaugeFunc(prometheus.GaugeOpts{
			Name: "berth_attacher_oldest_seconds", Help: "How long the oldest VolumeAttachment in the backlog has waited.", ConstLabels: labels,
		}, func() float64 { _, age := backlog(caches, op); return age.Seconds() })
		// A series that starts at zero shows its first increase.
		m.duration.With(labels)
		m.errors.WithLabelValues(string(op), notFromDriver)
	}
	return m
}

const notFromDriver = "Kubernetes"

func (m *metrics) failed(op operation, f failure) {
	code := notFromDriver
	if f.code != codes.OK {
		code = f.code.String()
	}
	m.errors.WithLabelValues(string(op), code).Inc()
}

// backlog is read from the cache, so a standby reports it even when nothing leads.
func backlog(caches *caches, of operation) (count int, oldest time.Duration) {
	for _, va := range caches.allAttachments() {
		if op, due := caches.due(va); !due || op != of {
			continue
		}
		since := va.CreationTimestamp
		if va.DeletionTimestamp != nil {
			since = *va.DeletionTimestamp
		}
		count, oldest = count+1, max(oldest, time.Since(since.Time))
	}
	return count, oldest
}
