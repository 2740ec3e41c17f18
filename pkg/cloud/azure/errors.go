package azure

import (
	"cmp"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// armError is ARM's refusal of a call, or the failure of an operation.
type armError struct {
	Code, Message, Target string
	Details               []armError
	// status is zero for a failure inside an operation.
	status     int
	retryAfter time.Duration
}

func refusalIn(reply exchange) *armError {
	var body struct{ Error armError }
	// A gateway's reply need not be JSON, and then its status says all there is.
	_ = json.Unmarshal(reply.body, &body)
	body.Error.status, body.Error.retryAfter = reply.status, retryAfter(reply.header)
	return &body.Error
}

func (e *armError) Error() string {
	code := fmt.Sprintf("%.64s", cmp.Or(e.Code, fmt.Sprint("HTTP ", e.status)))
	// What ARM says of a token may quote it.
	if text := e.text(); text != "" && e.status != http.StatusUnauthorized {
		return fmt.Sprintf("Azure says %s: %.500s", code, strings.TrimSuffix(scrub(text), "."))
	}
	return "Azure says " + code
}

func (e *armError) text() string {
	text := e.Message
	for _, detail := range e.Details {
		text += " " + detail.Message
	}
	return strings.TrimSpace(text)
}

// opaquePattern matches URLs, which may be signed, and what looks like a token.
var opaquePattern = regexp.MustCompile(`(?i:https?://|bearer )[^\s'"]+|eyJ[\w.-]{16,}|[A-Za-z0-9+=]{100,}`)

func scrub(text string) string {
	return strings.Join(strings.Fields(opaquePattern.ReplaceAllString(text, "[removed]")), " ")
}

// armErrorIn returns what Azure said, and the zero value if it said nothing.
func armErrorIn(err error) armError {
	if found, ok := errors.AsType[*armError](err); ok {
		return *found
	}
	return armError{}
}

func isNotFound(err error) bool { return cloud.KindOf(err) == cloud.NotFound }

var (
	// notFoundCodes confirm that a resource is gone. Any other 404 may come from a
	// proxy or a cloud without the route, and proves nothing.
	notFoundCodes    = []string{"ResourceNotFound", "ResourceGroupNotFound", "ParentResourceNotFound", "NotFound"}
	unsupportedCodes = []string{"NoRegisteredProviderFound", "InvalidResourceType", "InvalidApiVersionParameter", "UnsupportedApiVersion"}
	busyCodes        = []string{"Conflict", "AnotherOperationInProgress", "RetryableError", "DetachUnattachedDisk"}
)

// unsupported is true if the cloud lacks the call, or its API version.
func (e *armError) unsupported() bool {
	return slices.Contains(unsupportedCodes, e.Code) || e.status == http.StatusMethodNotAllowed || e.status == http.StatusNotImplemented ||
		e.status == http.StatusNotFound && e.Code == ""
}

const willRetry = "it will be tried again"

// classify is the one place where Azure's statuses and codes become kinds.
func (e *armError) classify(write bool) (kind cloud.Kind, nextStep string) {
	switch {
	case e.status == http.StatusTooManyRequests:
		return cloud.Unavailable, willRetry + " when the rate limit allows"
	case e.status == http.StatusUnauthorized:
		return cloud.Unauthenticated, "check that tenantId is the subscription's tenant, and the controller's clock"
	case e.Code == "RequestDisallowedByPolicy":
		return cloud.Denied, "change the class or the Azure Policy assignment"
	case e.status == http.StatusForbidden, e.Code == "SubscriptionNotFound":
		return cloud.Denied, "give Berth's identity the role in docs/azure.md on that scope"
	case e.unsupported():
		return cloud.Precondition, "set diskApiVersion and vmApiVersion in the cloud config to versions that this cloud serves"
	case e.status >= http.StatusInternalServerError, e.status == http.StatusRequestTimeout:
		if write {
			return cloud.Uncertain, willRetry
		}
		return cloud.Unavailable, willRetry
	case slices.Contains(notFoundCodes, e.Code), e.Code == "InvalidParameter" && e.Target == "instanceIds":
		return cloud.NotFound, "check the ID, and whether it was deleted"
	case e.status == http.StatusPreconditionFailed, slices.Contains(busyCodes, e.Code):
		return cloud.Busy, willRetry + " after the other change"
	case e.Code == "OperationNotAllowed" && e.Target == "dataDisks":
		return cloud.Exhausted, "run the pod on another node, or use a larger VM size"
	case e.Code == "AttachDiskWhileBeingDetached":
		return cloud.Precondition, "Kubernetes repeats the unfinished detach of a volume, and for any other disk run az vm disk detach"
	case e.Code == "QuotaExceeded":
		return cloud.Exhausted, "raise the subscription's quota, or delete unused disks"
	case e.status == 0:
		return cloud.Uncertain, willRetry + "; if it keeps failing, see the resource's activity log"
	case e.status == http.StatusBadRequest && write:
		return cloud.Invalid, "correct the class or the volume"
	default:
		return cloud.Precondition, "put that right, and " + willRetry
	}
}

func (e *armError) explain(doing string, write bool) error {
	kind, nextStep := e.classify(write)
	return cloud.Errorf(kind, "cannot %s: %w; %s", doing, e, nextStep)
}

// unreachable explains a round trip that got no reply, without its URL. The kind
// applies unless the request is known not to have left.
func unreachable(doing string, err error, kind cloud.Kind) error {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err
	}
	if untrusted, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return cloud.Errorf(cloud.Precondition, "cannot %s: %w; set caFile in the cloud config to the CA that signed the TLS certificate", doing, untrusted)
	}
	return cloud.Errorf(kind, "cannot %s: no reply from Azure: %s; %s, so check the network only if this lasts", doing, scrub(err.Error()), willRetry)
}
