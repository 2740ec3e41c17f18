package attacherbench

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"strconv"

	"k8s.io/client-go/kubernetes"
)

var (
	writeSeries = regexp.MustCompile(`(?m)^apiserver_request_total\{.*resource="(?:persistentvolumes|persistentvolumeclaims|volumeattachments|events)".*verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\S+)$`)
	highWater   = regexp.MustCompile(`VmHWM:\s+(\d+) kB`)
)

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

// peakRSS asks the running process, since the figure at exit includes the memory of
// the parent that it was forked from.
func peakRSS(pid int) (int64, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return 0, err
	}
	match := highWater.FindSubmatch(status)
	if match == nil {
		return 0, fmt.Errorf("process %d has ended, so its peak memory is unknown", pid)
	}
	kibibytes, err := strconv.ParseInt(string(match[1]), 10, 64)
	return kibibytes << 10, err
}
