package attacherbench

import (
	"flag"
	"strings"
	"testing"
)

var (
	command     = flag.String("attacher", "", "the program to measure and its arguments, with spaces between")
	attachments = flag.Int("attachments", 0, "how many attachments (default 10,000)")
)

func BenchmarkAttacher(b *testing.B) {
	words := strings.Fields(*command)
	if len(words) == 0 {
		b.Skip("needs -attacher")
	}
	for b.Loop() {
		figures, err := Run(b.Context(), Options{Program: words[0], Args: words[1:], Attachments: *attachments})
		if err != nil {
			b.Fatal(err)
		}
		b.ReportMetric(figures.AttachTime.Seconds(), "attach-s")
		b.ReportMetric(figures.MedianAttachTime.Seconds(), "median-attach-s")
		b.ReportMetric(figures.WritesPerAttach, "writes/attach")
		b.ReportMetric(figures.BehindDetaches.Seconds(), "behind-detaches-s")
		b.ReportMetric(float64(figures.PeakRSS)/(1<<20), "peak-MiB")
		b.ReportMetric(figures.CPU.Seconds(), "cpu-s")
	}
}
