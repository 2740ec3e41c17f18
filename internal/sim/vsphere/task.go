package vsphere

import (
	"errors"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
)

// vCenter forgets a finished task after ten minutes. A busy simulator forgets
// sooner, to bound its memory.
const (
	taskLife         = 10 * time.Minute
	maxFinishedTasks = 10_000
	// recentFinished is how many finished tasks an entity's recentTask keeps.
	recentFinished = 2
)

// job is the work of a task.
type job struct {
	descriptionID string
	// on shows the task in its recentTask.
	on *entity
	// queue is nil if the task waits for no other.
	queue    *queue
	duration time.Duration
	// run takes effect at the end of the duration, under the lock.
	run func() (any, error)
}

// queue runs tasks one at a time, in order of arrival.
type queue struct {
	last chan struct{}
}

type task struct {
	on *entity
	// state is replaced on each change.
	state *mo.Task
}

func (t *task) properties(*call) any { return t.state }

type taskLog struct {
	unfinishedTasks int
	// heldCalls are being delayed, and may yet start a task.
	heldCalls     int
	finishedTasks []*task
}

// Idle is true if no task is queued or running, and no call is being delayed.
func (c *Cloud) Idle() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.unfinishedTasks+c.heldCalls == 0
}

func (c *call) startTask(work job) ref {
	self := c.newRef("Task", "task-")
	t := &task{on: work.on, state: &mo.Task{Info: types.TaskInfo{
		Key: self.Value, Task: self, Name: c.soap.Name, DescriptionId: work.descriptionID,
		Entity: &work.on.self, EntityName: work.on.name, State: types.TaskInfoStateQueued, QueueTime: time.Now(),
		Reason: &types.TaskReasonUser{UserName: c.session.UserName}, ActivationId: c.soap.Header.ID,
	}}}
	c.objects[self] = t
	c.unfinishedTasks++
	work.on.tasks = append(work.on.tasks, t)
	if c.fault.Kind == sim.SlowOperation {
		work.duration += c.fault.Delay
	}
	var previous chan struct{}
	done := make(chan struct{})
	if work.queue != nil {
		previous, work.queue.last = work.queue.last, done
	}
	c.notify()
	if !c.closed() {
		c.workers.Go(func() {
			defer close(done)
			if previous != nil {
				<-previous
			}
			c.runTask(t, work)
		})
	}
	return self
}

func (c *call) runTask(t *task, work job) {
	c.mu.Lock()
	c.updateTask(t, func(info *types.TaskInfo) { info.State, info.StartTime = types.TaskInfoStateRunning, new(time.Now()) })
	c.mu.Unlock()
	if !c.pause(work.duration) {
		return
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	result, err := guarded(func() (any, error) {
		result, err := c.strikeWork(work.run)
		return result, errors.Join(err, c.updateGuests())
	})
	c.updateTask(t, func(info *types.TaskInfo) {
		info.CompleteTime = new(time.Now())
		if err != nil {
			info.State, info.Error = types.TaskInfoStateError, localized(err)
		} else {
			info.State, info.Result = types.TaskInfoStateSuccess, result
		}
	})
	c.retire(t)
}

func (c *Cloud) updateTask(t *task, change func(*types.TaskInfo)) {
	t.state = new(*t.state)
	change(&t.state.Info)
	c.notify()
}

// retire files a finished task, and forgets old ones.
func (c *Cloud) retire(t *task) {
	c.unfinishedTasks--
	t.on.dropTask(t)
	t.on.finished = append(t.on.finished[max(0, len(t.on.finished)+1-recentFinished):], t)
	c.finishedTasks = append(c.finishedTasks, t)
	for {
		oldest := c.finishedTasks[0]
		if len(c.finishedTasks) <= maxFinishedTasks && time.Since(*oldest.state.Info.CompleteTime) < taskLife {
			return
		}
		c.finishedTasks = c.finishedTasks[1:]
		oldest.on.dropTask(oldest)
		delete(c.objects, oldest.state.Info.Task)
	}
}

func (e *entity) dropTask(t *task) {
	e.tasks, e.finished = without(e.tasks, t), without(e.finished, t)
}

func without[T comparable](list []T, item T) []T {
	return slices.DeleteFunc(list, func(other T) bool { return other == item })
}
