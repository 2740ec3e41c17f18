package chaos

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"
)

// gauge is a figure that must not grow from storm to storm, and how much is noise.
// Idle connections to the cloud come and go, each with a descriptor and two goroutines.
type gauge struct {
	name  string
	slack float64
}

var gauges = []gauge{{"go_goroutines", 40}, {"process_open_fds", 20}, {"go_memstats_next_gc_bytes", 6 << 20}, {"process_resident_memory_bytes", 12 << 20}}

func TestProcessesStayFlatWithoutKills(t *testing.T) {
	if !*long {
		t.Skip("needs -long, which `make chaos` gives")
	}
	const storms = 6
	shape := longPlan
	shape.long, shape.kills, shape.metrics, shape.nodes, shape.calls = false, false, true, 3, 2500
	onEachCloud(t, func(t *testing.T, kind string) {
		counts := &figures{}
		w := newWorld(t, kind, 1, shape, counts)
		series := map[string][]float64{}
		processes := []*process{w.controllers.all()[0], w.nodes[0].plugin}
		for range storms {
			if w.run(mishaps); t.Failed() {
				return
			}
			w.pause(time.Second) // Background work on the last volumes ends.
			for _, p := range processes {
				text := scrape(t, p.metricsAddress)
				for _, g := range gauges {
					series[p.name+g.name] = append(series[p.name+g.name], valueOf(t, text, g.name))
				}
			}
		}
		t.Logf("after each of %d storms, with %d calls in all:", storms, counts.calls.total())
		for _, p := range processes {
			for _, g := range gauges {
				values := series[p.name+g.name]
				t.Logf("%s %s %.0f", p.name, g.name, values)
				if early, late := max(values[0], values[1]), min(values[storms-2], values[storms-1]); late > early+g.slack {
					t.Errorf("%s of %s grew from %.0f to %.0f", g.name, p.name, early, late)
				}
			}
		}
	})
}

func scrape(t *testing.T, address string) string {
	response, err := http.Get("http://" + address + "/metrics")
	check(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	check(t, err)
	return string(text)
}

func valueOf(t *testing.T, metrics, name string) (value float64) {
	_, rest, _ := strings.Cut(metrics, "\n"+name+" ")
	if _, err := fmt.Sscan(rest, &value); err != nil {
		t.Fatalf("the metrics have no %s: %v", name, err)
	}
	return value
}
