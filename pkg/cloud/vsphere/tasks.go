package vsphere

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	// recheckAfter is how long the watcher's silence about a task is trusted.
	recheckAfter = 15 * time.Second
	// maxFailedPolls is how many reads in a row may fail before a wait is given up.
	maxFailedPolls = 5

	activationPrefix = "berth-"
)

// activation marks a task with what it is about, for a later process to read.
func activation(subject string) string { return activationPrefix + digest(subject) + "-" }

// runTask starts a task and waits for its result.
func (vc *vCenter) runTask(ctx context.Context, subject string, start func(context.Context, *session) (moRef, error)) (types.AnyType, error) {
	marked := context.WithValue(ctx, types.ID{}, activation(subject)+rand.Text()[:8])
	task, err := inSession(ctx, vc, writes, func(s *session) (moRef, error) { return start(marked, s) })
	if err != nil {
		return nil, err
	}
	vc.ownTasks.Store(task, nil)
	defer vc.ownTasks.Delete(task)

	var info types.TaskInfo
	err = poll(ctx, func() (bool, error) {
		info, err = ask(ctx, vc, func(s *session) (types.TaskInfo, error) { return s.awaitTask(ctx, task) })
		return hasEnded(info), err
	})
	if err != nil {
		return nil, lostSightOf(task, err)
	}
	return info.Result, vc.classify(taskError(info), writes)
}

// taskResponse is the response to any call that starts a task.
type taskResponse interface {
	~struct {
		Returnval moRef `xml:"returnval" json:"returnval"`
	}
}

// started returns the task of a response.
func started[Response taskResponse](response *Response, err error) (moRef, error) {
	if err != nil {
		return moRef{}, err
	}
	return struct{ Returnval moRef }(*response).Returnval, nil
}

func lostSightOf(task moRef, err error) error {
	return cloud.Errorf(cloud.Uncertain, "the outcome of %s is not known yet: %w", task.Value, err)
}

// awaitTask returns when the task has ended or the watcher has failed. It reads
// the task itself then, and whenever the watcher has been silent for long.
func (s *session) awaitTask(ctx context.Context, task moRef) (types.TaskInfo, error) {
	watcher := s.taskWatcher()
	ended := watcher.add(task)
	defer watcher.remove(task)
	for {
		select {
		case info := <-ended:
			return info, nil
		case <-ctx.Done():
			return types.TaskInfo{}, ctx.Err()
		case <-watcher.ctx.Done():
		case <-time.After(recheckAfter):
		}
		read, err := retrieveOne[mo.Task](ctx, s, task, "info")
		if err != nil || hasEnded(read.Info) || watcher.ctx.Err() != nil {
			return read.Info, err
		}
	}
}

func hasEnded(info types.TaskInfo) bool {
	return info.State == types.TaskInfoStateSuccess || info.State == types.TaskInfoStateError
}

func taskError(info types.TaskInfo) error {
	switch {
	case info.State == types.TaskInfoStateSuccess:
		return nil
	case info.Error == nil:
		return faultError{types.LocalizedMethodFault{LocalizedMessage: "the task failed, and gave no reason"}}
	default:
		return faultError{*info.Error}
	}
}

// poll calls check until it is done, at pauses of a tenth of the time gone by.
// It rides out a few failures.
func poll(ctx context.Context, check func() (done bool, err error)) error {
	began := time.Now()
	for failures := 0; ; {
		done, err := check()
		switch {
		case err == nil && done:
			return nil
		case err == nil:
			failures = 0
		default:
			if failures++; failures == maxFailedPolls {
				return err
			}
		}
		pause := min(max(time.Since(began)/10, 5*time.Millisecond<<failures), 2*time.Second)
		if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
}

// unfinishedTasks returns the tasks that are queued or running on the entities.
func (vc *vCenter) unfinishedTasks(ctx context.Context, entities ...moRef) ([]types.TaskInfo, error) {
	return ask(ctx, vc, func(s *session) ([]types.TaskInfo, error) {
		contents, err := retrieveRelated(ctx, s, "recentTask", entities,
			properties(typeTask, "info.state", "info.descriptionId", "info.activationId"))
		var unfinished []types.TaskInfo
		for _, content := range contents {
			task, err := decode[mo.Task](content)
			if isFault[*types.ManagedObjectNotFound](err) {
				continue
			} else if err != nil {
				return nil, err
			}
			if task.Info.Task = task.Self; !hasEnded(task.Info) {
				unfinished = append(unfinished, task.Info)
			}
		}
		return unfinished, err
	})
}

// taskKinds are words, in lower case, of which a task's descriptionId holds one.
type taskKinds []string

var (
	vmDiskTasks   = taskKinds{"reconfig", "attach", "detach"}
	newDiskTasks  = taskKinds{"createdisk", "clonevstorageobject"}
	snapshotTasks = taskKinds{"snapshot"}
)

func (kinds taskKinds) match(task types.TaskInfo) bool {
	description := strings.ToLower(task.DescriptionId)
	return slices.ContainsFunc(kinds, func(word string) bool { return strings.Contains(description, word) })
}

// awaitStrayTasks waits for the tasks now on the datastores that may be about
// subject: those of a killed controller, or whose reply was lost. The caller
// holds the subject's lock, so a task that this process waits for is not one.
func (vc *vCenter) awaitStrayTasks(ctx context.Context, stores []*datastore, kinds taskKinds, subject string) error {
	refs := convert(stores, func(store *datastore) moRef { return store.ref })
	key := fmt.Sprint(refs)
	var awaited []types.TaskInfo
	first := true
	err := poll(ctx, func() (bool, error) {
		tasks, err := vc.storeTasks.get(ctx, key, fresh, func() ([]types.TaskInfo, error) { return vc.unfinishedTasks(ctx, refs...) })
		if err != nil {
			return false, err
		}
		awaited = filter(tasks, func(task types.TaskInfo) bool {
			_, own := vc.ownTasks.Load(task.Task)
			aboutAnother := strings.HasPrefix(task.ActivationId, activationPrefix) && !strings.HasPrefix(task.ActivationId, activation(subject))
			seenAtFirst := first || slices.ContainsFunc(awaited, func(other types.TaskInfo) bool { return other.Task == task.Task })
			return kinds.match(task) && !own && !aboutAnother && seenAtFirst
		})
		first = false
		return len(awaited) == 0, nil
	})
	return vc.classify(err, reads)
}
