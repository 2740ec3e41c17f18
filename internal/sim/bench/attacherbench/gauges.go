package attacherbench

import (
	"context"
	"fmt"
	"regexp"
	"strconv"

	"k8s.io/client-go/kubernetes"
)

var writeSeries = regexp.MustCompile(`(?m)^apiserver_request_total\{.*resource="(?:persistentvolumes|persistentvolumeclaims|volumeattachments|events)".*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)$`)

// countWrites includes those that failed.
func countWrites(ctx context.Context, client kubernetes.Interface) (total float64, err error) {
	metrics, err := client.Discovery().RESTClient().Get().AbsPath("/metrics").SetHeader("Accept", "text/plain").DoRaw(ctx)
	if err != nil {
		return 0, fmt.Errorf("cannot read the API server's metrics: %w", err)
	}
	for _, series := range writeSeries.FindAllSubmatch(metrics, -1) {
		count, err := strconv.ParseFloat(string(series[1]), 64)
		if err != nil {
			return 0, err
		}
		total += count
	}
	return total, nil
}
