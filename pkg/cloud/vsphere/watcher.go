package vsphere

import (
	"context"
	"sync"
	"time"

	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"
	"golang.org/x/sync/errgroup"
)

const (
	longPollSeconds = 10
	tidyUpTimeout   = 5 * time.Second
)

// taskWatcher learns of the end of all of a session's tasks through one list
// view and one long poll. It makes no call while there is no task. On any
// failure it ends, and the next task starts a new one.
type taskWatcher struct {
	ctx  context.Context
	stop context.CancelFunc
	// toFeed and toPoll wake the two loops.
	toFeed, toPoll chan struct{}

	mu      sync.Mutex
	waiting map[moRef]chan types.TaskInfo
	// added and removed are the changes that the view has yet to get.
	added, removed []moRef
}

func (s *session) taskWatcher() *taskWatcher {
	s.watcherMu.Lock()
	defer s.watcherMu.Unlock()
	if s.watcher != nil && s.watcher.ctx.Err() == nil {
		return s.watcher
	}
	w := &taskWatcher{toFeed: make(chan struct{}, 1), toPoll: make(chan struct{}, 1), waiting: map[moRef]chan types.TaskInfo{}}
	w.ctx, w.stop = context.WithCancel(s.vc.work.ctx)
	s.watcher = w
	s.vc.work.start(func(context.Context) {
		defer w.stop()
		s.vc.log.Debug("The watch on tasks ended", "error", w.run(s))
	})
	return w
}

func (s *session) stopWatcher() {
	s.watcherMu.Lock()
	defer s.watcherMu.Unlock()
	if s.watcher != nil {
		s.watcher.stop()
	}
}

// add returns a channel that gets the task's state, error and result at its end.
func (w *taskWatcher) add(task moRef) <-chan types.TaskInfo {
	ended := make(chan types.TaskInfo, 1)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.waiting[task] = ended
	w.added = append(w.added, task)
	wake(w.toFeed)
	wake(w.toPoll)
	return ended
}

// remove costs no call: the view is told along with the next task.
func (w *taskWatcher) remove(task moRef) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.waiting, task)
	w.removed = append(w.removed, task)
}

func wake(loop chan<- struct{}) {
	select {
	case loop <- struct{}{}:
	default:
	}
}

func (w *taskWatcher) run(s *session) error {
	view, err := methods.CreateListView(w.ctx, s, &types.CreateListView{This: *s.ServiceContent.ViewManager})
	if err != nil {
		return err
	}
	var collector moRef
	defer func() { w.tidyUp(s, view.Returnval, collector) }()
	created, err := methods.CreatePropertyCollector(w.ctx, s, &types.CreatePropertyCollector{This: s.ServiceContent.PropertyCollector})
	if err != nil {
		return err
	}
	collector = created.Returnval
	// The whole of info would also report each step of progress.
	_, err = methods.CreateFilter(w.ctx, s, &types.CreateFilter{This: collector, Spec: types.PropertyFilterSpec{
		ObjectSet: through("view", view.Returnval),
		PropSet:   []types.PropertySpec{properties(typeTask, "info.state", "info.error", "info.result")},
	}})
	if err != nil {
		return err
	}
	loops, ctx := errgroup.WithContext(w.ctx)
	loops.Go(func() error { return w.feed(ctx, s, view.Returnval) })
	loops.Go(func() error { return w.listen(ctx, s, collector) })
	return loops.Wait()
}

// tidyUp is for a session that goes on. Its failure leaves only what a logout removes.
func (w *taskWatcher) tidyUp(s *session, view, collector moRef) {
	w.stop()
	ctx, cancel := context.WithTimeout(context.Background(), tidyUpTimeout)
	defer cancel()
	if s.vc.current.Load() != s {
		return
	}
	if collector.Value != "" {
		_, _ = methods.CancelWaitForUpdates(ctx, s, &types.CancelWaitForUpdates{This: collector})
		_, _ = methods.DestroyPropertyCollector(ctx, s, &types.DestroyPropertyCollector{This: collector})
	}
	_, _ = methods.DestroyView(ctx, s, &types.DestroyView{This: view})
}

// feed puts new tasks into the view, as many in one call as have gathered.
func (w *taskWatcher) feed(ctx context.Context, s *session, view moRef) error {
	for {
		select {
		case <-w.toFeed:
		case <-ctx.Done():
			return ctx.Err()
		}
		w.mu.Lock()
		request := types.ModifyListView{This: view, Add: w.added, Remove: w.removed}
		w.added, w.removed = nil, nil
		w.mu.Unlock()
		if len(request.Add)+len(request.Remove) == 0 {
			continue
		}
		if _, err := methods.ModifyListView(ctx, s, &request); err != nil {
			return err
		}
	}
}

func (w *taskWatcher) listen(ctx context.Context, s *session, collector moRef) error {
	request := types.WaitForUpdatesEx{This: collector, Options: &types.WaitOptions{MaxWaitSeconds: new(int32(longPollSeconds))}}
	for {
		for w.isIdle() {
			select {
			case <-w.toPoll:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		response, err := methods.WaitForUpdatesEx(ctx, s, &request)
		if err != nil {
			return err
		}
		if response.Returnval == nil {
			continue
		}
		request.Version = response.Returnval.Version
		for _, changes := range response.Returnval.FilterSet {
			for _, update := range changes.ObjectSet {
				w.deliver(update)
			}
		}
	}
}

func (w *taskWatcher) isIdle() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.waiting) == 0
}

func (w *taskWatcher) deliver(update types.ObjectUpdate) {
	var info types.TaskInfo
	for _, change := range update.ChangeSet {
		switch change.Name {
		case "info.state":
			info.State, _ = change.Val.(types.TaskInfoState)
		case "info.result":
			info.Result = change.Val
		case "info.error":
			if fault, ok := change.Val.(types.LocalizedMethodFault); ok {
				info.Error = &fault
			}
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if ended, ok := w.waiting[update.Obj]; ok && hasEnded(info) {
		ended <- info
		delete(w.waiting, update.Obj)
	}
}
