package azure

import (
	"net/http"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
)

// state is that of an operation, or a resource's provisioningState.
type state string

const (
	inProgress state = "InProgress"
	updating   state = "Updating"
	deleting   state = "Deleting"
	succeeded  state = "Succeeded"
	failed     state = "Failed"
	canceled   state = "Canceled"
)

// operation is a long-running operation.
type operation struct {
	name, target string
	start, due   time.Time
	timer        *time.Timer
	// finish makes the change when it is due.
	finish  func(*operation) (state, *armError)
	state   state
	failure *armError
	output  object
	polls   int
	onVM    bool
	buckets buckets
}

var errPreempted = &armError{Code: "OperationPreempted", Message: "Operation execution has been preempted by a more recent operation."}

// opaque stands for the signature in a status URL, which can run to kilobytes.
var opaque = "&t=638&c=" + strings.Repeat("MIIHhzCCBm", 120) + "&s=sim-opaque-signature"

func (c *Cloud) begin(target string, takes time.Duration, finish func(*operation) (state, *armError)) *operation {
	now := time.Now()
	op := &operation{name: c.newUUID(), target: target, start: now, due: now.Add(takes), finish: finish, state: inProgress, buckets: buckets{}}
	c.running[op.name] = op
	op.timer = time.AfterFunc(takes, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.finishIfDue(op)
	})
	return op
}

// durationOf is how long the operation that r starts will take.
func (c *Cloud) durationOf(r *request) time.Duration {
	takes := c.options.DiskTime
	if c.switches.OperationTime != nil {
		takes = c.switches.OperationTime(r.route.operation)
	} else if r.route.operation == sim.ChangeDisks {
		takes = c.options.OperationTime
	}
	if r.fault.Kind == sim.SlowOperation {
		takes += r.fault.Delay
	}
	return takes
}

// finishIfDue is also called by a poll, so that a late timer does not slow an operation.
func (c *Cloud) finishIfDue(op *operation) {
	if op.state == inProgress && !time.Now().Before(op.due) {
		outcome, failure := op.finish(op)
		c.end(op, outcome, failure)
	}
}

func (c *Cloud) end(op *operation, outcome state, failure *armError) {
	op.timer.Stop()
	if now := time.Now(); now.Before(op.due) {
		op.due = now
	}
	op.state, op.failure, op.finish = outcome, failure, nil
	delete(c.running, op.name)
	c.finished.put(op.name, op)
}

func (op *operation) isRunning() bool { return op != nil && op.state == inProgress }

func (c *Cloud) operation(name string) *operation {
	if op := c.running[name]; op != nil {
		return op
	}
	return c.finished.values[name]
}

// targetOfPoll lets a fault aimed at a VM or disk strike the polls of its operations.
func (c *Cloud) targetOfPoll(r *request) string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if op := c.operation(r.name); op != nil {
		return op.target
	}
	return ""
}

// announce puts an operation's status URL on the reply that starts it.
func (c *Cloud) announce(r *request, op *operation, withLocation bool) {
	kind := "/DiskOperations/"
	if op.onVM {
		kind = "/operations/"
	}
	status := c.url + "/subscriptions/" + r.subscription + "/providers/Microsoft.Compute/locations/" + Location + kind + op.name +
		"?api-version=" + r.URL.Query().Get("api-version") + opaque
	r.replyHeader.Set("Azure-AsyncOperation", status)
	if withLocation {
		r.replyHeader.Set("Location", status+"&monitor=true")
	}
	switch {
	case op.onVM && c.switches.Hints != NoHints:
		c.hint(r, c.scaled(4*time.Second))
	case !op.onVM && r.Method != http.MethodDelete:
		c.hint(r, c.scaled(2*time.Second))
	}
}

func (c *Cloud) poll(r *request) reply {
	op := c.operation(r.name)
	if op == nil || r.URL.Query().Get("s") == "" {
		return refusal(http.StatusNotFound, "NotFound", "The operation was not found.").reply()
	}
	c.finishIfDue(op)
	if op.polls++; op.isRunning() && op.onVM && c.switches.Hints != NoHints {
		seconds := time.Duration(2)
		if c.switches.Hints == LongHint && op.polls == 4 {
			seconds = 37
		}
		c.hint(r, c.scaled(seconds*time.Second))
	}
	if r.URL.Query().Has("monitor") {
		return op.monitorReply()
	}
	body := object{"name": op.name, "status": op.state, "startTime": op.start.UTC()}
	if !op.isRunning() {
		body["endTime"] = op.due.UTC()
	}
	if op.failure != nil {
		body["error"] = op.failure
	}
	if op.output != nil && !c.switches.BareReplies {
		body["properties"] = object{"output": op.output}
	}
	return reply{http.StatusOK, body}
}

// monitorReply answers the Location URL, which speaks through its status code.
func (op *operation) monitorReply() reply {
	switch {
	case op.isRunning():
		return reply{status: http.StatusAccepted}
	case op.failure != nil:
		return reply{http.StatusConflict, object{"error": op.failure}}
	case op.output != nil:
		return reply{http.StatusOK, op.output}
	default:
		return reply{status: http.StatusOK}
	}
}
