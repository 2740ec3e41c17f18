package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"
)

// everything is the object of an event that may concern any volume.
const everything = ""

type event struct {
	at           time.Time
	object, text string
}

// history is what happened in one run.
type history struct {
	mu     sync.Mutex
	events []event
}

func (h *history) note(object, format string, args ...any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.events = append(h.events, event{time.Now(), object, fmt.Sprintf(format, args...)})
}

var durationPattern = regexp.MustCompile(`\d+ ms`)

// of returns an object's latest events, among the mishaps of that time. A snapshot
// is named after its volume, and has that volume's history.
func (h *history) of(object string) string {
	const ownEvents = 60
	h.mu.Lock()
	defer h.mu.Unlock()
	var lines []string
	var previous string
	own, first, shown := 0, 0, 0
	for _, e := range slices.Backward(h.events) {
		if !strings.HasPrefix(object, e.object) || own == ownEvents {
			continue
		}
		// Retries that all fail alike must not crowd out what led to them.
		gist := durationPattern.ReplaceAllString(e.text, "")
		if gist == previous {
			continue
		}
		previous = gist
		lines = append(lines, fmt.Sprintf("%s %s", e.at.Format("15:04:05.000"), e.text))
		if e.object != everything {
			own, first, shown = own+1, cmp.Or(first, len(lines)), len(lines)
		}
	}
	if own > 0 {
		lines = lines[:shown]
	}
	// A leak is found long after its cause.
	lines = lines[max(0, first-10):]
	slices.Reverse(lines)
	return strings.Join(lines, "\n")
}

func (h *history) lastObject() string {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, e := range slices.Backward(h.events) {
		if e.object != everything {
			return e.object
		}
	}
	return everything
}

// tally counts things by name.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
	sum    int
}

func (t *tally) add(name string, count int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int{}
	}
	t.counts[name] += count
	t.sum += count
}

func (t *tally) of(name string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.counts[name]
}

func (t *tally) total() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.sum
}

func (t *tally) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	var parts []string
	for _, name := range slices.Sorted(maps.Keys(t.counts)) {
		parts = append(parts, fmt.Sprint(name, " ", t.counts[name]))
	}
	return fmt.Sprintf("%d (%s)", t.sum, strings.Join(parts, ", "))
}

// figures are the counts of one cloud, over all its seeds.
type figures struct {
	// calls and answers count the CSI calls that reached a berth process.
	calls, answers                  tally
	kills, mishaps, faults, checked tally
}

func (f *figures) String() string {
	return fmt.Sprintf("CSI calls: %s\nanswers: %s\nkills: %s\nmishaps: %s\nfaults: %s\nchecks of data: %s",
		&f.calls, &f.answers, &f.kills, &f.mishaps, &f.faults, &f.checked)
}
