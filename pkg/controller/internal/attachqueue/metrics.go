package attachqueue

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct {
	size, wait prometheus.Histogram
}

func newMetrics(registry prometheus.Registerer, oldestAge func() float64) metrics {
	factory := promauto.With(registry)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "berth_queue_oldest_age_seconds",
		Help: "Age of the oldest attach or detach that is waiting for a batch.",
	}, oldestAge)
	return metrics{
		size: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "berth_queue_batch_size",
			Help:    "Attaches and detaches in one cloud write.",
			Buckets: prometheus.ExponentialBuckets(1, 2, 7),
		}),
		wait: factory.NewHistogram(prometheus.HistogramOpts{
			Name:    "berth_queue_wait_seconds",
			Help:    "Time from the arrival of an attach or detach until it is in a batch.",
			Buckets: prometheus.ExponentialBuckets(0.125, 2, 12),
		}),
	}
}

func (q *Queues) oldestAge() float64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	var oldest time.Duration
	for _, l := range q.lanes {
		if len(l.waiting) > 0 {
			oldest = max(oldest, time.Since(l.waiting[0].arrived))
		}
	}
	return oldest.Seconds()
}
