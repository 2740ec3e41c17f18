package azure

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
)

// object is a JSON object in a reply. The simulator spells replies out by hand,
// so that it does not share the SDK's idea of them.
type object = map[string]any

func lower[Text ~string](text Text) string { return strings.ToLower(string(text)) }

// request is one call to ARM or the token service.
type request struct {
	*http.Request
	route *route
	body  []byte
	// These are the parts of the path, as the caller spelled them.
	subscription, group, name string
	// id is the lower-case ID of the resource that the path names.
	id    string
	fault sim.Fault
	// replyHeader goes on the reply, whatever that turns out to be.
	replyHeader http.Header
}

type reply struct {
	status int
	body   any
}

// armError is a refusal, or the failure of an operation.
type armError struct {
	status  int
	Code    string   `json:"code"`
	Message string   `json:"message"`
	Target  string   `json:"target,omitempty"`
	Details []object `json:"details,omitempty"`
}

func refusal(status int, code, format string, args ...any) *armError {
	return &armError{status: status, Code: code, Message: fmt.Sprintf(format, args...)}
}

func (e *armError) Error() string { return e.Code + ": " + e.Message }

func (e *armError) about(target string) *armError {
	e.Target = target
	return e
}

func (e *armError) reply() reply { return reply{e.status, object{"error": e}} }

func notFound(id string) *armError {
	return refusal(http.StatusNotFound, "ResourceNotFound",
		"The Resource '%s' was not found. For more details please go to https://aka.ms/ARMResourceNotFoundFix", id)
}

func (r *request) decode(into any) *armError {
	if err := json.Unmarshal(r.body, into); err != nil {
		return refusal(http.StatusBadRequest, "InvalidRequestContent", "The request content was invalid and could not be deserialized: %v", err)
	}
	return nil
}

// predates is true if the call's API version is older than that one.
func (r *request) predates(version string) bool { return r.URL.Query().Get("api-version") < version }

var diskIDPattern = regexp.MustCompile(`(?i)/subscriptions/[^"]*/disks/[^"]+`)

func (c *Cloud) serveARM(w http.ResponseWriter, raw *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, raw.Body, 4<<20))
	if err != nil {
		write(w, refusal(http.StatusRequestEntityTooLarge, "RequestEntityTooLarge", "The request content is too large.").reply())
		return
	}
	r := &request{Request: raw, body: body, replyHeader: http.Header{}}
	r.findRoute()
	r.fault, _ = c.faults.Strike(r.route.operation, append(diskIDPattern.FindAllString(string(body), -1), r.id, c.targetOfPoll(r))...)
	if r.fault.Kind == sim.Delay {
		// The call is served even if the caller has gone, as one held up on its way would be.
		select {
		case <-time.After(r.fault.Delay):
		case <-c.closed:
		}
	}
	answer := c.answer(r)
	c.calls.Record(sim.Call{Operation: r.route.operation, Method: r.route.name, Throttled: answer.status == http.StatusTooManyRequests})
	if r.fault.Kind == sim.LoseReply {
		panic(http.ErrAbortHandler)
	}
	maps.Copy(w.Header(), r.replyHeader)
	write(w, answer)
}

func (c *Cloud) answer(r *request) reply {
	c.mu.Lock()
	defer c.mu.Unlock()
	if r.fault.Kind == sim.ServerError || c.isClosed() {
		status := []int{http.StatusInternalServerError, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout}
		return refusal(status[c.random.IntN(len(status))], "InternalServerError", "Encountered internal server error.").reply()
	}
	if r.route.operation == sim.Login {
		return c.answerLogin(r)
	}
	for _, check := range []func(*request) *armError{c.authenticate, c.checkScope, c.throttleARM, c.authorize, c.throttleCompute} {
		if err := check(r); err != nil {
			return err.reply()
		}
	}
	return r.route.serve(c, r)
}

var versionPattern = regexp.MustCompile(`^20\d\d-\d\d-\d\d(-preview)?$`)

func (c *Cloud) checkScope(r *request) *armError {
	version := r.URL.Query().Get("api-version")
	switch {
	case version == "":
		return refusal(http.StatusBadRequest, "MissingApiVersionParameter", "The api-version query parameter (?api-version=) is required for all requests.")
	case !versionPattern.MatchString(version):
		return refusal(http.StatusBadRequest, "InvalidApiVersionParameter", "The api-version '%s' is invalid.", version)
	case r.subscription != "" && !c.present[lower("/subscriptions/"+r.subscription)]:
		return refusal(http.StatusNotFound, "SubscriptionNotFound", "The subscription '%s' could not be found.", r.subscription)
	case r.group != "" && !c.present[lower(groupID(r.subscription, r.group))]:
		return refusal(http.StatusNotFound, "ResourceGroupNotFound", "Resource group '%s' could not be found.", r.group)
	}
	return nil
}

// hint sets Retry-After, which has whole seconds only. A simulator that runs
// fast also sends the SDKs' millisecond header.
func (c *Cloud) hint(r *request, wait time.Duration) {
	r.replyHeader.Set("Retry-After", strconv.Itoa(int((wait+time.Second-1)/time.Second)))
	if c.options.Speedup != 1 {
		r.replyHeader.Set("Retry-After-Ms", strconv.FormatInt(wait.Milliseconds()+1, 10))
	}
}

func write(w http.ResponseWriter, answer reply) {
	if answer.body == nil {
		w.WriteHeader(answer.status)
		return
	}
	w.Header().Set("Content-Type", "application/json; charset=utf-8")
	w.WriteHeader(answer.status)
	// An error means that the caller has gone.
	_ = json.NewEncoder(w).Encode(answer.body)
}
