package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

// Verdict says how Berth did against a target, or against all of a scenario's.
type Verdict string

// The verdicts. A figure without a target has none.
const (
	Holds    Verdict = "holds"
	Misses   Verdict = "MISSES"
	Failed   Verdict = "FAILED"
	Skipped  Verdict = "skipped"
	Measured Verdict = "measured"
)

// Report is the result of the benchmark.
type Report struct {
	CPUs    int      `json:"cpus"`
	Results []Result `json:"results"`
}

// Result is that of one scenario.
type Result struct {
	Name    string  `json:"name"`
	Title   string  `json:"title"`
	Verdict Verdict `json:"verdict"`
	Runs    int     `json:"runs"`
	// Load is the machine's load average when the scenario ended.
	Load float64 `json:"load"`
	// Programs are those that were run, Berth first.
	Programs []string `json:"programs"`
	// Problems says why a program has no figures.
	Problems map[string]string `json:"problems,omitempty"`
	Figures  []Figure          `json:"figures"`
}

// Figure is one quantity, for each program that has it.
type Figure struct {
	Name    string           `json:"name"`
	Unit    string           `json:"unit,omitempty"`
	AtMost  *float64         `json:"atMost,omitempty"`
	AtLeast *float64         `json:"atLeast,omitempty"`
	Verdict Verdict          `json:"verdict,omitempty"`
	Values  map[string]Value `json:"values"`
}

// Value is a figure over all runs.
type Value struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

// reading is a figure from one run.
type reading struct {
	name, unit  string
	value       float64
	most, least *float64
	// rivalled makes the best of the other programs the target.
	rivalled bool
}

// sample is what one run measured, in the order in which it is shown.
type sample []reading

func seconds(name string, d time.Duration) reading {
	return reading{name: name, unit: "s", value: d.Seconds()}
}

func milliseconds(name string, d time.Duration) reading {
	return reading{name: name, unit: "ms", value: d.Seconds() * 1000}
}

func mebibytes(name string, bytes int64) reading {
	return reading{name: name, unit: "MiB", value: float64(bytes) / (1 << 20)}
}

func count(name string, n int) reading { return reading{name: name, value: float64(n)} }

func ratio[Number ~int | ~int64](name string, a, b Number) reading {
	return reading{name: name, value: float64(a) / float64(b)}
}

func (r reading) atMost(limit float64) reading {
	r.most = &limit
	return r
}

func (r reading) atLeast(limit float64) reading {
	r.least = &limit
	return r
}

// series is all the runs of one program in one scenario.
type series struct {
	program string
	runs    []outcome
}

type outcome struct {
	sample sample
	err    error
}

func (s series) err() error {
	for _, run := range s.runs {
		if run.err != nil {
			return run.err
		}
	}
	return nil
}

func (s series) value(figure int) Value {
	var values []float64
	for _, run := range s.runs {
		values = append(values, run.sample[figure].value)
	}
	return Value{median(values), slices.Min(values), slices.Max(values)}
}

// median takes the higher of two middle values.
func median[Number cmp.Ordered](values []Number) Number {
	return slices.Sorted(slices.Values(values))[len(values)/2]
}

// errCannotRun is for a scenario that needs something which this machine lacks.
var errCannotRun = errors.New("cannot run here")

// summarise takes Berth's series first.
func summarise(of scenario, all []series) Result {
	result := Result{Name: of.name, Title: of.title, Verdict: Measured, Runs: len(all[0].runs), Problems: map[string]string{}}
	var sound []series
	for _, each := range all {
		result.Programs = append(result.Programs, each.program)
		if err := each.err(); err != nil {
			result.Problems[each.program] = err.Error()
		} else {
			sound = append(sound, each)
		}
	}
	if err := all[0].err(); errors.Is(err, errCannotRun) || errors.Is(err, apiserver.ErrNotInstalled) {
		result.Verdict = Skipped
		return result
	} else if err != nil {
		result.Verdict = Failed
		return result
	}
	for i := range sound[0].runs[0].sample {
		figure := figureOf(sound, i)
		if figure.Verdict != "" && result.Verdict != Misses {
			result.Verdict = figure.Verdict
		}
		result.Figures = append(result.Figures, figure)
	}
	if len(result.Problems) > 0 {
		result.Verdict = Failed
	}
	return result
}

func figureOf(all []series, index int) Figure {
	first := all[0].runs[0].sample[index]
	figure := Figure{Name: first.name, Unit: first.unit, AtMost: first.most, AtLeast: first.least, Values: map[string]Value{}}
	for i, each := range all {
		value := each.value(index)
		figure.Values[each.program] = value
		if i > 0 && first.rivalled && (figure.AtMost == nil || value.Median < *figure.AtMost) {
			figure.AtMost = &value.Median
		}
	}
	figure.Verdict = figure.judge(figure.Values[all[0].program])
	return figure
}

// judge goes by the median, but what must never happen may happen in no run.
func (f Figure) judge(value Value) Verdict {
	switch {
	case f.AtMost == nil && f.AtLeast == nil:
		return ""
	case f.AtMost != nil && (value.Median > *f.AtMost || *f.AtMost == 0 && value.Max > 0):
		return Misses
	case f.AtLeast != nil && value.Min < *f.AtLeast:
		return Misses
	default:
		return Holds
	}
}

// Err names the scenarios that missed a target or failed, and is nil if none did.
func (r Report) Err() error {
	var names []string
	for _, result := range r.Results {
		if result.Verdict == Misses || result.Verdict == Failed {
			names = append(names, result.Name)
		}
	}
	if len(names) == 0 {
		return nil
	}
	return fmt.Errorf("these scenarios missed a target or failed: %v; a busy machine disturbs times, so run them again by name", names)
}
