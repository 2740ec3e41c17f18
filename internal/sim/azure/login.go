package azure

import (
	"crypto"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
)

const (
	environmentName = "sim"
	identityPath    = "/identity/token"
	tokenLife       = time.Hour
)

// account is the one principal that the simulator knows.
type account struct {
	password    string
	certificate *x509.Certificate
	role        []string
	// tokens gives the time at which each token expires.
	tokens recent[time.Time]
}

// Credentials returns the password, and then the latest tokens.
func (c *Cloud) Credentials() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return append([]string{c.account.password}, c.account.tokens.order...)
}

// SetPassword changes the secret that the token service takes, and ends every
// token. The same text serves as client secret, as federated token and as the
// managed identity's header. The config file keeps the old one.
func (c *Cloud) SetPassword(password string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.account.password = password
	clear(c.account.tokens.values)
}

// TrustCertificate lets the holder of an RSA certificate's key log in.
func (c *Cloud) TrustCertificate(certificate *x509.Certificate) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.account.certificate = certificate
}

// IdentityEndpoint is the value of IDENTITY_ENDPOINT with which the SDK gets a
// managed identity's token here. IDENTITY_HEADER must hold the password.
func (c *Cloud) IdentityEndpoint() string { return c.url + identityPath }

// SetRole replaces the account's role, which starts as "*". An action may hold
// wildcards, and one that starts with "!" is a NotAction.
func (c *Cloud) SetRole(actions ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.account.role = slices.Clone(actions)
}

func (c *Cloud) answerLogin(r *request) reply {
	switch r.fault.Kind {
	case sim.Refuse:
		return loginRefusal(53003, "Access has been blocked by Conditional Access policies.")
	case sim.Throttle:
		if r.fault.Delay > 0 {
			c.hint(r, r.fault.Delay)
		}
		return reply{http.StatusTooManyRequests, object{"error": "temporarily_unavailable"}}
	default:
		return r.route.serve(c, r)
	}
}

func loginRefusal(code int, text string) reply {
	return reply{http.StatusUnauthorized, object{
		"error": "invalid_client", "error_description": "AADSTS" + strconv.Itoa(code) + ": " + text, "error_codes": []int{code},
	}}
}

func (c *Cloud) endpoints(*request) reply {
	return reply{http.StatusOK, []object{{
		"name":            environmentName,
		"resourceManager": c.url,
		"authentication":  object{"loginEndpoint": c.url, "audiences": []string{c.url}},
	}}}
}

func (c *Cloud) openIDConfiguration(r *request) reply {
	tenant := c.url + "/" + r.name
	return reply{http.StatusOK, object{
		"token_endpoint": tenant + "/oauth2/v2.0/token", "authorization_endpoint": tenant + "/oauth2/v2.0/authorize", "issuer": tenant + "/v2.0",
	}}
}

func (c *Cloud) clientToken(r *request) reply {
	form, _ := url.ParseQuery(string(r.body))
	assertion := form.Get("client_assertion")
	switch {
	case form.Get("client_id") != ClientID:
		return loginRefusal(700016, "Application with identifier '"+form.Get("client_id")+"' was not found in the directory.")
	case assertion == "" && form.Get("client_secret") != c.account.password:
		// Echoing the secret is unkinder than the real service, and shows whether a client passes such text on.
		return loginRefusal(7000215, "Invalid client secret provided: "+form.Get("client_secret"))
	case assertion != "" && assertion != c.account.password && !c.account.signed(assertion):
		return loginRefusal(700027, "Client assertion failed signature validation: "+assertion)
	}
	return reply{http.StatusOK, object{"access_token": c.newToken(), "expires_in": int(tokenLife.Seconds()), "token_type": "Bearer"}}
}

// signed checks a JWT's RS256 or PS256 signature against the trusted certificate.
func (a *account) signed(jwt string) bool {
	dot := strings.LastIndex(jwt, ".")
	if a.certificate == nil || dot < 0 {
		return false
	}
	key, isRSA := a.certificate.PublicKey.(*rsa.PublicKey)
	signature, err := base64.RawURLEncoding.DecodeString(jwt[dot+1:])
	digest := sha256.Sum256([]byte(jwt[:dot]))
	return isRSA && err == nil &&
		(rsa.VerifyPKCS1v15(key, crypto.SHA256, digest[:], signature) == nil || rsa.VerifyPSS(key, crypto.SHA256, digest[:], signature, nil) == nil)
}

func (c *Cloud) identityToken(r *request) reply {
	query := r.URL.Query()
	if r.Header.Get("X-Identity-Header") != c.account.password || (query.Has("client_id") && query.Get("client_id") != ClientID) {
		return reply{http.StatusBadRequest, object{"error": "invalid_request", "error_description": "Identity not found"}}
	}
	return reply{http.StatusOK, object{
		"access_token": c.newToken(), "token_type": "Bearer", "resource": query.Get("resource"),
		"expires_on": strconv.FormatInt(time.Now().Add(tokenLife).Unix(), 10),
	}}
}

func (c *Cloud) newToken() string {
	token := "sim-token-" + c.newUUID()
	c.account.tokens.put(token, time.Now().Add(tokenLife))
	return token
}

func (c *Cloud) authenticate(r *request) *armError {
	token := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
	if r.fault.Kind == sim.ExpireLogin {
		delete(c.account.tokens.values, token)
	}
	if time.Now().Before(c.account.tokens.values[token]) {
		return nil
	}
	r.replyHeader.Set("WWW-Authenticate", `Bearer authorization_uri="`+c.url+`", error="invalid_token"`)
	return refusal(http.StatusUnauthorized, "ExpiredAuthenticationToken", "The access token '%s' is invalid or has expired.", token)
}

func (c *Cloud) authorize(r *request) *armError {
	action := "Microsoft.Compute/" + r.route.action
	if r.fault.Kind != sim.Refuse && (r.route.action == "" || c.account.may(action) && !c.hidden(r.id)) {
		return nil
	}
	return refusal(http.StatusForbidden, "AuthorizationFailed",
		"The client '%s' does not have authorization to perform action '%s' over scope '%s' or the scope is invalid. "+
			"If access was recently granted, please refresh your credentials.", ClientID, action, r.URL.Path)
}

// authorizeLinked checks a right on a resource that the request's body names.
func (c *Cloud) authorizeLinked(action, id string) *armError {
	if action = "Microsoft.Compute/" + action; !c.account.may(action) {
		return linkedRefusal(action, id)
	}
	return nil
}

const joinAction = "Microsoft.Network/networkInterfaces/join/action"

func linkedRefusal(action, id string) *armError {
	return refusal(http.StatusForbidden, "LinkedAuthorizationFailed",
		"The client '%s' does not have permission to perform action(s) '%s' on the linked scope(s) '%s'.", ClientID, action, id)
}

func (c *Cloud) hidden(id string) bool { return c.vms[id] != nil && c.vms[id].hidden }

func (a *account) may(action string) bool {
	// A wildcard in an action spans slashes, which one in a path does not.
	flat := func(text string) string { return strings.ReplaceAll(lower(text), "/", ":") }
	allowed := false
	for _, entry := range a.role {
		pattern, denies := strings.CutPrefix(entry, "!")
		if matches, _ := path.Match(flat(pattern), flat(action)); matches {
			if denies {
				return false
			}
			allowed = true
		}
	}
	return allowed
}

func (c *Cloud) listPermissions(r *request) reply {
	if c.hidden(r.id) {
		return refusal(http.StatusForbidden, "AuthorizationFailed", "The client '%s' has no role over scope '%s'.", ClientID, r.id).reply()
	}
	actions, notActions := []string{}, []string{}
	for _, entry := range c.account.role {
		if action, denies := strings.CutPrefix(entry, "!"); denies {
			notActions = append(notActions, action)
		} else {
			actions = append(actions, action)
		}
	}
	return reply{http.StatusOK, object{"value": []object{{"actions": actions, "notActions": notActions}}}}
}
