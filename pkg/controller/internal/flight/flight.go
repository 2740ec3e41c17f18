// Package flight runs work that outlives its caller's deadline, and that a retry joins.
package flight

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"
)

// Group runs at most one flight for each key. Its zero value is ready.
type Group[Key comparable, Result any] struct {
	mu      sync.Mutex
	flights map[Key]*flight[Result]
}

type flight[Result any] struct {
	callers int
	abandon context.CancelCauseFunc
	done    chan struct{}
	result  Result
	err     error
	// gaveUp is true if the work ended early because its callers had gone.
	gaveUp bool
}

var errAbandoned = errors.New("every caller has gone")

// Do starts work, or joins the work already running for the key, and waits for
// its result or for ctx. The context that work gets ends once no caller is left:
// work heeds it until it has asked the cloud for a change, and not after.
func (g *Group[Key, Result]) Do(ctx context.Context, key Key, work func(wanted context.Context) (Result, error)) (Result, error) {
	for ctx.Err() == nil {
		f := g.join(ctx, key, work)
		select {
		case <-f.done:
			if !f.gaveUp {
				return f.result, f.err
			}
		case <-ctx.Done():
			g.leave(f)
		}
	}
	var none Result
	return none, ctx.Err()
}

func (g *Group[Key, Result]) join(ctx context.Context, key Key, work func(context.Context) (Result, error)) *flight[Result] {
	g.mu.Lock()
	defer g.mu.Unlock()
	f, running := g.flights[key]
	if !running {
		wanted, abandon := context.WithCancelCause(context.WithoutCancel(ctx))
		f = &flight[Result]{abandon: abandon, done: make(chan struct{})}
		if g.flights == nil {
			g.flights = map[Key]*flight[Result]{}
		}
		g.flights[key] = f
		go g.run(wanted, key, f, work)
	}
	f.callers++
	return f
}

func (g *Group[Key, Result]) leave(f *flight[Result]) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if f.callers--; f.callers == 0 {
		f.abandon(errAbandoned)
	}
}

func (g *Group[Key, Result]) run(wanted context.Context, key Key, f *flight[Result], work func(context.Context) (Result, error)) {
	defer func() {
		// The gRPC server's own recovery does not reach this goroutine.
		if cause := recover(); cause != nil {
			f.err = fmt.Errorf("hit a bug in Berth; report it: %v\n%s", cause, debug.Stack())
		}
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.flights, key)
		f.abandon(nil)
		close(f.done)
	}()
	f.result, f.err = work(wanted)
	f.gaveUp = f.err != nil && wanted.Err() != nil
}
