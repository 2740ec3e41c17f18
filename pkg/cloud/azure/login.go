package azure

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"golang.org/x/sync/singleflight"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	loginTimeout = 30 * time.Second
	// refusalPause keeps a burst of calls from each repeating a refused login.
	refusalPause = time.Second
	// renewalLead is how long before its end a token is replaced.
	renewalLead = 5 * time.Minute
)

// login keeps a token for ARM. Every new token comes from a fresh reading of the
// config, which is how a rotated credential takes effect.
type login struct {
	source  cloud.ConfigSource
	wire    *wire
	log     *slog.Logger
	current atomic.Pointer[azcore.AccessToken]

	flight singleflight.Group
	// Only the login in flight touches the rest.
	environment environment
	identity    identity
	refusal     error
	pausedUntil time.Time
}

// token returns a token that has not expired. The login goes on if the caller
// leaves, and until the back end's life ends.
func (l *login) token(ctx, life context.Context) (string, error) {
	held := l.current.Load()
	if held != nil && time.Now().Before(held.RefreshOn) {
		return held.Token, nil
	}
	renewed := l.flight.DoChan("", func() (any, error) { return l.renew(life) })
	if held != nil && time.Until(held.ExpiresOn) > time.Minute {
		return held.Token, nil
	}
	select {
	case result := <-renewed:
		token, _ := result.Val.(string)
		return token, result.Err
	case <-ctx.Done():
		return "", cloud.Errorf(cloud.Unavailable, "the login to Azure has not finished: %w; it will be tried again", ctx.Err())
	}
}

// discard drops a token that ARM has refused.
func (l *login) discard(token string) {
	if held := l.current.Load(); held != nil && held.Token == token {
		l.current.CompareAndSwap(held, nil)
	}
}

func (l *login) renew(life context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(life, loginTimeout)
	defer cancel()
	if fresh, err := readConfig(ctx, l.source); err != nil {
		l.log.Warn("Logging in with the last credential that could be read", "error", err)
	} else if fresh.identity != l.identity {
		l.identity, l.refusal = fresh.identity, nil
	}
	if l.refusal != nil && time.Now().Before(l.pausedUntil) {
		return "", l.refusal
	}
	token, err := l.acquire(ctx)
	l.refusal, l.pausedUntil = err, time.Now().Add(armErrorIn(err).retryAfter)
	if cloud.KindOf(err) == cloud.Unauthenticated {
		l.pausedUntil = time.Now().Add(refusalPause)
	}
	if err != nil {
		return "", err
	}
	token.RefreshOn = token.ExpiresOn.Add(-min(renewalLead, time.Until(token.ExpiresOn)/2))
	l.current.Store(&token)
	return token.Token, nil
}

func (l *login) acquire(ctx context.Context) (azcore.AccessToken, error) {
	attempt := &loginAttempt{wire: l.wire}
	if l.environment.authority == "" {
		if err := l.discover(ctx, attempt); err != nil {
			return azcore.AccessToken{}, err
		}
	}
	options := azcore.ClientOptions{Transport: attempt, Retry: policy.RetryOptions{MaxRetries: -1}}
	options.Cloud.ActiveDirectoryAuthorityHost = l.environment.authority
	credential, err := l.identity.credential(options, l.environment.name != "")
	if err != nil {
		return azcore.AccessToken{}, cloud.Errorf(cloud.Unauthenticated, "cannot log in to Azure with %s: %s", l.identity, scrub(err.Error()))
	}
	token, err := credential.GetToken(ctx, policy.TokenRequestOptions{Scopes: []string{l.environment.audience + "/.default"}})
	if err != nil {
		// The SDK's text can quote the request or the reply, so it is not passed on.
		return azcore.AccessToken{}, attempt.failure(fmt.Sprintf("log in to Azure with %s from %s", l.identity, l.source.Name))
	}
	return token, nil
}

// discover asks a private cloud's ARM where its logins go.
func (l *login) discover(ctx context.Context, attempt *loginAttempt) error {
	type description struct {
		Name           string
		Authentication struct {
			LoginEndpoint string
			Audiences     []string
		}
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, l.environment.endpoint+"/metadata/endpoints?api-version=2019-05-01", nil)
	if err != nil {
		return err
	}
	if response, err := attempt.Do(request); err != nil || response.Body.Close() != nil || attempt.last.status != http.StatusOK {
		return attempt.failure("ask resourceManagerEndpoint where to log in")
	}
	// Azure Stack Hub describes itself in one object, and other clouds give a list.
	body := bytes.TrimSpace(attempt.last.body)
	if bytes.HasPrefix(body, []byte("{")) {
		body = slices.Concat([]byte("["), body, []byte("]"))
	}
	var clouds []description
	if json.Unmarshal(body, &clouds) == nil && len(clouds) > 1 {
		wanted := strings.NewReplacer("azurepubliccloud", "azurecloud", "governmentcloud", "government").Replace
		clouds = slices.DeleteFunc(clouds, func(d description) bool {
			return wanted(strings.ToLower(d.Name)) != wanted(strings.ToLower(l.environment.name))
		})
	}
	if len(clouds) != 1 || len(clouds[0].Authentication.Audiences) == 0 || !strings.HasPrefix(clouds[0].Authentication.LoginEndpoint, "https://") {
		return cloud.Errorf(cloud.Precondition, "resourceManagerEndpoint names no HTTPS login for cloud %q; correct both keys in %s", l.environment.name, l.source.Name)
	}
	found := clouds[0].Authentication
	// The SDK adds the tenant, which for AD FS is "adfs".
	l.environment.authority = strings.TrimSuffix(strings.TrimRight(found.LoginEndpoint, "/"), "/adfs") + "/"
	l.environment.audience = found.Audiences[0]
	return nil
}

// loginAttempt is the transport of one login. It keeps the last round trip, from
// which a failure is explained.
type loginAttempt struct {
	wire *wire
	last exchange
}

func (a *loginAttempt) Do(request *http.Request) (*http.Response, error) {
	a.last = exchange{}
	return a.wire.send("login", request, &a.last)
}

var (
	entraCodePattern = regexp.MustCompile(`AADSTS\d{4,8}`)
	entraAdvice      = map[string]string{
		"AADSTS7000215": "the secret is wrong; set aadClientSecret to the secret's value, not its ID",
		"AADSTS7000222": "the secret has expired; make a new one and set aadClientSecret",
		"AADSTS700016":  "the tenant has no such application; correct aadClientId or tenantId",
		"AADSTS90002":   "there is no such tenant; correct tenantId",
		"AADSTS700027":  "the certificate or token is not trusted; register it with the application",
		"AADSTS700213":  "no federated credential matches; add one for the controller's service account",
		"AADSTS70021":   "no federated credential matches; add one for the controller's service account",
	}
)

func (a *loginAttempt) failure(doing string) error {
	switch last := a.last; {
	case last.err != nil:
		return unreachable(doing, last.err, cloud.Unavailable)
	case last.status == http.StatusTooManyRequests || last.status == http.StatusGone || last.status >= http.StatusInternalServerError:
		err := &armError{status: last.status, Code: http.StatusText(last.status), retryAfter: retryAfter(last.header)}
		return cloud.Errorf(cloud.Unavailable, "cannot %s: %w; it will be tried again", doing, err)
	default:
		code := string(entraCodePattern.Find(last.body))
		return cloud.Errorf(cloud.Unauthenticated, "cannot %s (%s): %s", doing, cmp.Or(code, fmt.Sprint("HTTP ", last.status)),
			cmp.Or(entraAdvice[code], "the login was refused; check the credential, and that the identity is assigned to the controller"))
	}
}
