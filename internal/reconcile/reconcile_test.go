package reconcile

import (
	"strings"
	"testing"
	"time"
	"unicode/utf8"
)

func TestShortenKeepsBothEndsAsValidText(t *testing.T) {
	for _, filler := range []string{"a", "é", "€", "\xff!"} {
		for _, count := range []int{0, 1010, 1011, 1012, 5000} {
			message := "object" + strings.Repeat(filler, count) + "the fix"
			got := Shorten(message)
			if len(got) > 1024 || !utf8.ValidString(got) || !strings.HasPrefix(got, "object") || !strings.HasSuffix(got, "the fix") {
				t.Errorf("%d of %q gave %d bytes: %q", count, filler, len(got), got)
			}
			if len(message) <= 1024 && utf8.ValidString(message) && got != message {
				t.Errorf("%d of %q fit, but were changed", count, filler)
			}
		}
	}
}

func TestBackoffDoublesUpToItsLimit(t *testing.T) {
	for failures, want := range map[int]time.Duration{0: time.Second, 3: 8 * time.Second, 6: time.Minute, 1000: time.Minute} {
		if got := Backoff(time.Second, time.Minute, failures); got != want {
			t.Errorf("after %d failures: %v, want %v", failures, got, want)
		}
	}
}
