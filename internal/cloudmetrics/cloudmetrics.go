// Package cloudmetrics measures a back end's round trips.
package cloudmetrics

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Observer returns a value for cloud.Options.Observe.
func Observer(metrics prometheus.Registerer) func(cloud.Call) {
	factory := promauto.With(metrics)
	duration := factory.NewHistogramVec(prometheus.HistogramOpts{
		Name:    "berth_cloud_call_duration_seconds",
		Help:    "Time taken by one round trip to the cloud. The result is ok or error.",
		Buckets: prometheus.ExponentialBuckets(0.01, 3, 8),
	}, []string{"operation", "result"})
	throttled := factory.NewCounter(prometheus.CounterOpts{
		Name: "berth_cloud_throttled_total",
		Help: "Round trips that the cloud turned away for their rate.",
	})
	return func(call cloud.Call) {
		result := "ok"
		if call.Failed || call.Throttled {
			result = "error"
		}
		duration.WithLabelValues(call.Operation, result).Observe(call.Duration.Seconds())
		if call.Throttled {
			throttled.Inc()
		}
	}
}
