package vsphere

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere/internal/config"
	"github.com/berth-csi/berth/pkg/internal/keylock"
)

// By default, single sign-on locks an account at the fifth refusal in three minutes.
const (
	lockOutWindow = 3 * time.Minute
	maxRefusals   = 3
	firstPause    = 100 * time.Second
	longestPause  = 10 * time.Minute
)

type credentials struct {
	user     string
	password config.Password
}

// loginGate spaces out the tries of credentials that one vCenter has refused.
// Changed credentials are let through at once.
type loginGate struct {
	refused credentials
	cause   error
	pause   time.Duration
	next    time.Time
}

// admit returns the last refusal if it is too early for another try.
func (g *loginGate) admit(with credentials) error {
	if wait := time.Until(g.next); with == g.refused && wait > 0 {
		return tooEarly(g.cause, wait)
	}
	return nil
}

func tooEarly(cause error, wait time.Duration) error {
	return fmt.Errorf("%w (the next try is in %s, so as not to lock the account)", cause, wait.Round(time.Second))
}

// record takes the outcome of a try.
func (g *loginGate) record(with credentials, err error) {
	if err == nil {
		*g = loginGate{}
	}
	if cloud.KindOf(err) != cloud.Unauthenticated {
		return
	}
	if with != g.refused {
		g.pause = 0
	}
	g.refused, g.cause, g.pause = with, err, min(max(2*g.pause, firstPause), longestPause)
	g.next = time.Now().Add(g.pause)
}

// lockOutGuard bounds each user's refused logins on all vCenters together, since
// linked vCenters, or those in one directory, count against one account.
type lockOutGuard struct {
	trying keylock.Set[string]
	// refusals holds the last few []time.Time of each user, under that user's lock.
	refusals sync.Map
}

// try runs logIn, which sends the password, unless one more refusal would be too many.
func (g *lockOutGuard) try(ctx context.Context, user string, logIn func() error) error {
	user = strings.ToLower(user)
	unlock, err := g.trying.Lock(ctx, user)
	if err != nil {
		return err
	}
	defer unlock()
	stored, _ := g.refusals.Load(user)
	times, _ := stored.([]time.Time)
	times = filter(times, func(at time.Time) bool { return time.Since(at) < lockOutWindow })
	if len(times) >= maxRefusals {
		return tooEarly(cloud.Errorf(cloud.Unavailable, "%d logins have just been refused; check the user and password in the cloud config", len(times)),
			lockOutWindow-time.Since(times[0]))
	}
	if err = logIn(); isFault[types.BaseInvalidLogin](err) {
		g.refusals.Store(user, append(times, time.Now()))
	}
	return err
}

func (vc *vCenter) lockLogins(ctx context.Context) (unlock func(), err error) {
	select {
	case vc.loggingIn <- struct{}{}:
		return func() { <-vc.loggingIn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// session returns the one session, and logs in if there is none. A caller that
// gives up does not wait for the login.
func (vc *vCenter) session(ctx context.Context) (*session, error) {
	if s, err := vc.current.Load(), vc.checkSilence(); s != nil || err != nil {
		return s, err
	}
	unlock, err := vc.lockLogins(ctx)
	if err != nil {
		return nil, err
	}
	s, err := vc.current.Load(), vc.checkSilence()
	if s != nil || err != nil {
		unlock()
		return s, err
	}
	done := make(chan struct{})
	if !vc.work.start(func(ctx context.Context) {
		defer close(done)
		defer unlock()
		if s, err = vc.logIn(context.WithoutCancel(ctx)); err == nil {
			vc.current.Store(s)
		}
	}) {
		unlock()
		return nil, errClosed
	}
	select {
	case <-done:
		return s, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// withCredentials makes one try at a login, with the config as it is now. The
// caller holds the login lock. A try runs to its end even if the caller gives up,
// lest its session or its refusal go unseen.
func (vc *vCenter) withCredentials(ctx context.Context, try func(context.Context, config.VCenter) error) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
	defer cancel()
	latest, err := config.Load(ctx, vc.options.Config, vc.options.Secrets)
	if err != nil {
		return err
	}
	at := slices.IndexFunc(latest.VCenters, func(server config.VCenter) bool { return server.Address() == vc.server.Address() })
	if at < 0 {
		return cloud.Errorf(cloud.Precondition, "vCenter %s is no longer in cloud config %s; restart the controller to take up the change", vc.name, vc.options.Config.Name)
	}
	server := latest.VCenters[at]
	with := credentials{server.User, server.Password}
	if err := vc.logins.admit(with); err != nil {
		return err
	}
	if err = vc.classify(try(ctx, server), reads); err != nil {
		err = fmt.Errorf("cannot log in as %s: %w", server.User, err)
	}
	vc.logins.record(with, err)
	return err
}

func (vc *vCenter) logIn(ctx context.Context) (s *session, err error) {
	err = vc.withCredentials(ctx, func(ctx context.Context, server config.VCenter) error {
		s, err = vc.openSession(ctx, server)
		return err
	})
	if err != nil {
		vc.noteSilence(ctx, err)
		return nil, err
	}
	vc.log.Info("Logged in to vCenter", "version", s.ServiceContent.About.Version)
	if !vc.options.Visitor {
		if err := s.endStaleSessions(ctx); err != nil {
			vc.log.Debug("Sessions of killed controllers are left to expire", "error", err)
		}
	}
	return s, nil
}

func (vc *vCenter) openSession(ctx context.Context, server config.VCenter) (_ *session, err error) {
	// The user agent is how a controller knows the sessions of its own cluster.
	userAgent := "berth-controller/" + digest(string(vc.options.Cluster))
	if vc.options.Visitor {
		userAgent = "berth"
	}
	connection, err := newSOAPClient(server, userAgent)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			connection.CloseIdleConnections()
		}
	}()
	client, err := vim25.NewClient(ctx, newObservedSOAP(connection, vc.observe))
	if err != nil {
		return nil, err
	}
	client.Client = connection
	if !client.IsVC() || client.ServiceContent.VStorageObjectManager == nil {
		return nil, cloud.Errorf(cloud.Precondition, "%s is %s, not a vCenter with First Class Disks; name the vCenter in the cloud config",
			vc.name, client.ServiceContent.About.FullName)
	}
	var login *types.LoginResponse
	err = vc.lockOut.try(ctx, server.User, func() (err error) {
		login, err = methods.Login(ctx, client, &types.Login{
			This: *client.ServiceContent.SessionManager, UserName: server.User, Password: server.Password.Reveal(), Locale: "en_US",
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	return &session{Client: client, vc: vc, key: login.Returnval.Key, user: login.Returnval.UserName}, nil
}
