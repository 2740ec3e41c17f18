package vsphere

import (
	"crypto/rand"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
)

// Single sign-on's and vCenter's defaults.
const (
	lockOutFailures  = 5
	lockOutWindow    = 180 * time.Second
	lockOutTime      = 300 * time.Second
	idleTimeout      = 30 * time.Minute
	soapSessionLimit = 2000
	restSessionLimit = 550
)

// rememberedSecrets bounds what Credentials returns in a long run.
const rememberedSecrets = 4096

// account is the one user, with its sessions.
type account struct {
	password string
	// secrets are earlier passwords and the session cookies.
	secrets        []string
	failedLogins   int
	recentFailures []time.Time
	lockedUntil    time.Time
	// sessions are by cookie.
	sessions       map[string]*session
	sessionLimit   int
	sessionTimeout time.Duration
}

func newAccount() account {
	return account{password: rand.Text(), sessions: map[string]*session{}, sessionLimit: soapSessionLimit, sessionTimeout: idleTimeout}
}

type session struct {
	types.UserSession
	cookie string
	rest   bool
	// waiting counts the long polls, during which a session is not idle.
	waiting int
	// objects are the views, collectors and filters, which end with the session.
	objects map[ref]object
	// pages are the unread parts of retrievals, by token.
	pages map[string]page
}

func (c *Cloud) expired(s *session) bool {
	return s.waiting == 0 && time.Since(s.LastActiveTime) > c.sessionTimeout
}

// useSession returns nil unless the cookie belongs to a live session.
func (c *Cloud) useSession(cookie string, rest bool) *session {
	s := c.sessions[cookie]
	if s == nil || s.rest != rest {
		return nil
	}
	if c.expired(s) {
		c.endSession(s)
		return nil
	}
	s.LastActiveTime = time.Now()
	s.CallCount++
	return s
}

func (c *Cloud) endSession(s *session) {
	delete(c.sessions, s.cookie)
	c.notify()
}

func (c *Cloud) liveSessions(rest bool) []*session {
	var live []*session
	for _, s := range c.sessions {
		if c.expired(s) {
			c.endSession(s)
		} else if s.rest == rest {
			live = append(live, s)
		}
	}
	return live
}

func (c *Cloud) sessionByKey(key string) *session {
	for _, s := range c.liveSessions(false) {
		if s.Key == key {
			return s
		}
	}
	return nil
}

// authenticate refuses even the right password while the account is locked.
func (a *account) authenticate(user, password string) bool {
	now := time.Now()
	known := strings.EqualFold(user, User)
	if known && password == a.password && !now.Before(a.lockedUntil) {
		a.recentFailures = nil
		return true
	}
	a.failedLogins++
	if known {
		a.recentFailures = slices.DeleteFunc(append(a.recentFailures, now), func(at time.Time) bool { return now.Sub(at) > lockOutWindow })
		if len(a.recentFailures) >= lockOutFailures {
			a.lockedUntil, a.recentFailures = now.Add(lockOutTime), nil
		}
	}
	return false
}

func (a *account) remember(secret string) {
	a.secrets = append(a.secrets[max(0, len(a.secrets)+1-rememberedSecrets):], secret)
}

func (c *call) openSession(user, password string) (*session, error) {
	rest, limit := c.soap == nil, c.sessionLimit
	if rest {
		limit = min(limit, restSessionLimit)
	}
	if !c.authenticate(user, password) {
		return nil, faultf(&types.InvalidLogin{}, "Cannot complete login due to an incorrect user name or password.")
	}
	if len(c.liveSessions(rest)) >= limit {
		return nil, httpStatus(http.StatusServiceUnavailable)
	}
	// vCenter reports a user in this form, whichever was used to log in.
	name, domain, _ := strings.Cut(User, "@")
	s := &session{
		UserSession: types.UserSession{
			Key: c.newUUID(), UserName: strings.ToUpper(domain) + `\` + name, FullName: name,
			LoginTime: time.Now(), LastActiveTime: time.Now(), Locale: "en", MessageLocale: "en",
			IpAddress: c.Host(), UserAgent: c.request.UserAgent(),
		},
		cookie:  rand.Text(),
		rest:    rest,
		objects: map[ref]object{c.content.PropertyCollector: &collector{}},
		pages:   map[string]page{},
	}
	c.sessions[s.cookie] = s
	c.remember(s.cookie)
	return s, nil
}

func (c *call) login(request *types.Login) (any, error) {
	if c.session != nil {
		return nil, faultf(&types.InvalidLogin{}, "Cannot complete login: the session is already authenticated.")
	}
	s, err := c.openSession(request.UserName, request.Password)
	if err != nil {
		return nil, err
	}
	cookie := http.Cookie{Name: soap.SessionCookieName, Value: s.cookie, Path: "/", Secure: true, HttpOnly: true}
	c.header.Add("Set-Cookie", cookie.String())
	return s.UserSession, nil
}

func (c *call) logout(*types.Logout) (any, error) {
	c.endSession(c.session)
	return nil, nil
}

func (c *call) terminateSession(request *types.TerminateSession) (any, error) {
	if err := c.require(c.root, TerminateSession); err != nil {
		return nil, err
	}
	for _, key := range request.SessionId {
		switch s := c.sessionByKey(key); s {
		case nil:
			return nil, notFound()
		case c.session:
			return nil, invalidArgument("sessionId")
		default:
			c.endSession(s)
		}
	}
	return nil, nil
}

func (c *call) sessionIsActive(request *types.SessionIsActive) (any, error) {
	s := c.sessionByKey(request.SessionID)
	return s != nil && s.UserName == request.UserName, c.require(c.root, "Sessions.ValidateSession")
}

type sessionManager struct{}

func (sessionManager) properties(c *call) any {
	manager := &mo.SessionManager{}
	if c.session != nil {
		manager.CurrentSession = new(c.session.UserSession)
	}
	if c.granted(c.root, TerminateSession) {
		for _, s := range c.liveSessions(false) {
			manager.SessionList = append(manager.SessionList, s.UserSession)
		}
	}
	return manager
}

// Password is the one that the vCenter takes now.
func (c *Cloud) Password() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.password
}

// SetPassword changes the password. Sessions go on, and the config file keeps the
// old one until WriteConfig.
func (c *Cloud) SetPassword(password string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remember(c.password)
	c.password = password
}

// Credentials are the passwords and the session cookies.
func (c *Cloud) Credentials() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	return append([]string{c.password}, c.secrets...)
}

// FailedLogins counts the refused logins, over SOAP and REST.
func (c *Cloud) FailedLogins() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.failedLogins
}

// LockedOut is true for five minutes after five failed logins within three.
func (c *Cloud) LockedOut() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return time.Now().Before(c.lockedUntil)
}

// Sessions counts the live sessions, over SOAP and REST.
func (c *Cloud) Sessions() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.liveSessions(false)) + len(c.liveSessions(true))
}

// EndSessions ends every session, as a restart of vCenter does. Tasks go on.
func (c *Cloud) EndSessions() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.sessions)
	c.notify()
}

// SetSessionLimit sets how many sessions of each kind there can be. A further login gets a 503.
func (c *Cloud) SetSessionLimit(limit int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sessionLimit = limit
}

// SetSessionTimeout sets how long a session may be idle.
func (c *Cloud) SetSessionTimeout(timeout time.Duration) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sessionTimeout = timeout
}
