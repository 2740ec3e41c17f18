// Package poll waits for things that give no signal, such as a file in sysfs.
package poll

import (
	"context"
	"time"
)

// Until calls done, at once and then at most a tenth of a second apart, until it
// is true, the limit has passed or ctx has ended. It returns done's last answer.
func Until(ctx context.Context, limit time.Duration, done func() bool) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for pause := time.Millisecond; !done(); pause = min(2*pause, 100*time.Millisecond) {
		if ctx.Err() != nil {
			return false
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
	return true
}
