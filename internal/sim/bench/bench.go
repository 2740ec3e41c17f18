// Package bench measures real driver processes against the simulated clouds, with
// the clouds' own throttles on, and judges Berth's figures by its targets.
package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

const (
	usualRuns = 3
	// runTimeout is several times the longest run.
	runTimeout = 20 * time.Minute
)

// Options configure Run. Only Berth is required.
type Options struct {
	// Berth is the path of the program.
	Berth string
	// Only picks scenarios by name, or by a group such as "azure". Empty means all.
	Only []string
	// Runs replaces each scenario's own number of runs.
	Runs int
	// Others are measured beside Berth, and are not judged.
	Others []Program
	// Progress gets a line as each scenario ends.
	Progress io.Writer
}

// session is one use of the benchmark.
type session struct {
	Options
	sizes

	apiOnce sync.Once
	api     *apiserver.Server
	apiErr  error

	progressMu sync.Mutex
}

// Run measures the scenarios. One that fails or cannot run here says so in its
// result, and does not stop the rest.
func Run(ctx context.Context, options Options) (Report, error) {
	return (&session{Options: options, sizes: fullSize}).run(ctx)
}

// Scenarios returns every scenario's name and title, as results without figures.
func Scenarios() (all []Result) {
	for _, each := range catalogue(fullSize) {
		all = append(all, Result{Name: each.name, Title: each.title})
	}
	return all
}

func (s *session) run(ctx context.Context) (Report, error) {
	picked, err := pick(catalogue(s.sizes), s.Only)
	if err = errors.Join(err, checkOthers(s.Others)); err != nil {
		return Report{}, err
	}
	if s.Runs < 0 {
		return Report{}, errors.New("the number of runs cannot be negative")
	}
	s.Progress = cmp.Or(s.Progress, io.Discard)
	defer s.closeAPI()

	report := Report{CPUs: runtime.NumCPU(), Results: make([]Result, len(picked))}
	var sideBySide sync.WaitGroup
	starts := time.NewTicker(s.stagger)
	defer starts.Stop()
	for i, each := range picked {
		if each.waits {
			sideBySide.Go(func() { report.Results[i] = s.measure(ctx, each, starts.C) })
		}
	}
	sideBySide.Wait()
	for i, each := range picked {
		if !each.waits {
			report.Results[i] = s.measure(ctx, each, nil)
		}
	}
	return report, ctx.Err()
}

func pick(all []scenario, only []string) ([]scenario, error) {
	for _, name := range only {
		if !slices.ContainsFunc(all, func(each scenario) bool { return each.answersTo(name) }) {
			return nil, fmt.Errorf("there is no scenario or group %q; --list shows them", name)
		}
	}
	return slices.DeleteFunc(all, func(each scenario) bool {
		return len(only) > 0 && !slices.ContainsFunc(only, each.answersTo)
	}), nil
}

func (s scenario) answersTo(name string) bool {
	return s.name == name || strings.HasPrefix(s.name, strings.TrimSuffix(name, "/")+"/")
}

// measure makes all the runs of a scenario: side by side, each at a tick of
// starts, or without starts one after the other.
func (s *session) measure(ctx context.Context, of scenario, starts <-chan time.Time) Result {
	programs := []Program{{Name: berthName}}
	for _, other := range s.Others {
		if other.Kind == of.openTo {
			programs = append(programs, other)
		}
	}
	all := make([]series, len(programs))
	var running sync.WaitGroup
	for p, program := range programs {
		all[p] = series{program.Name, make([]outcome, cmp.Or(s.Runs, of.runs, usualRuns))}
		for i := range all[p].runs {
			run := func() { all[p].runs[i].sample, all[p].runs[i].err = s.runOnce(ctx, of, program, i) }
			if starts == nil {
				run()
				continue
			}
			select {
			case <-starts:
			case <-ctx.Done():
			}
			running.Go(run)
		}
	}
	running.Wait()
	result := summarise(of, all)
	result.Load = loadAverage()

	s.progressMu.Lock()
	defer s.progressMu.Unlock()
	fmt.Fprintf(s.Progress, "%s: %s\n", result.Name, result.Verdict)
	return result
}

func (s *session) runOnce(ctx context.Context, of scenario, program Program, index int) (_ sample, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, runTimeout)
	defer cancel()
	t := &trial{session: s, program: program, seed: uint64(index + 1)}
	defer func() { err = errors.Join(err, t.close()) }()
	return of.run(ctx, t)
}

// apiServer starts the one API server that all scenarios share.
func (s *session) apiServer(ctx context.Context) (*apiserver.Server, error) {
	s.apiOnce.Do(func() { s.api, s.apiErr = apiserver.Start(ctx, apiserver.Options{}) })
	return s.api, s.apiErr
}

func (s *session) closeAPI() {
	if s.api != nil {
		_ = s.api.Close() // At worst, a temporary directory stays.
	}
}

// loadAverage is that of the last minute, or zero if unknown.
func loadAverage() (load float64) {
	text, _ := os.ReadFile("/proc/loadavg")
	_, _ = fmt.Sscan(string(text), &load)
	return load
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
