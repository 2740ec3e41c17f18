// Package keylock is a set of mutexes, one for each key in use.
package keylock

import (
	"context"
	"sync"
)

// Set holds no memory for a key that nobody holds. Its zero value is ready.
type Set[Key comparable] struct {
	mu   sync.Mutex
	held map[Key]chan struct{}
}

// Lock waits for the key, or returns ctx's error. A caller that has gone never gets
// the key, so that its work cannot follow that of the call which replaced it.
func (s *Set[Key]) Lock(ctx context.Context, key Key) (unlock func(), err error) {
	for {
		unlock, released := s.take(key)
		if unlock != nil {
			if err := ctx.Err(); err != nil {
				unlock()
				return nil, err
			}
			return unlock, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// take returns either the way to unlock the key, or a channel that closes when
// its present holder does.
func (s *Set[Key]) take(key Key) (unlock func(), released <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if other, ok := s.held[key]; ok {
		return nil, other
	}
	if s.held == nil {
		s.held = map[Key]chan struct{}{}
	}
	own := make(chan struct{})
	s.held[key] = own
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.held, key)
		close(own)
	}, nil
}
