package vsphere

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere/internal/config"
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

// loginGate keeps a wrong password from locking the account. Changed credentials
// are tried at once, while the window has room.
type loginGate struct {
	refused  credentials
	cause    error
	pause    time.Duration
	refusals []time.Time
}

// admit returns the last refusal if it is too early for another try.
func (g *loginGate) admit(with credentials) error {
	if g.cause == nil {
		return nil
	}
	var next time.Time
	if with == g.refused {
		next = g.refusals[len(g.refusals)-1].Add(g.pause)
	}
	if reopens := g.refusals[0].Add(lockOutWindow); len(g.refusals) == maxRefusals && reopens.After(next) {
		next = reopens
	}
	if wait := time.Until(next); wait > 0 {
		return fmt.Errorf("%w (the next try is in %s, so as not to lock the account)", g.cause, wait.Round(time.Second))
	}
	return nil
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
	g.refusals = append(g.refusals, time.Now())
	g.refusals = g.refusals[max(0, len(g.refusals)-maxRefusals):]
}

func (vc *vCenter) lockLogins(ctx context.Context) (unlock func(), err error) {
	select {
	case vc.loggingIn <- struct{}{}:
		return func() { <-vc.loggingIn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// session returns the one session, and logs in if there is none. A login runs to
// its end even if the caller gives up, lest its session or its refusal go unseen.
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
// caller holds the login lock.
func (vc *vCenter) withCredentials(ctx context.Context, try func(config.VCenter) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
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
	if err = vc.classify(try(server), reads); err != nil {
		err = fmt.Errorf("cannot log in as %s: %w", server.User, err)
	}
	vc.logins.record(with, err)
	return err
}

func (vc *vCenter) logIn(ctx context.Context) (s *session, err error) {
	err = vc.withCredentials(ctx, func(server config.VCenter) error {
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
	client, err := vim25.NewClient(ctx, observedSOAP{connection, vc.observe})
	if err != nil {
		return nil, err
	}
	client.Client = connection
	if !client.IsVC() || client.ServiceContent.VStorageObjectManager == nil {
		return nil, cloud.Errorf(cloud.Precondition, "%s is %s, not a vCenter with First Class Disks; name the vCenter in the cloud config",
			vc.name, client.ServiceContent.About.FullName)
	}
	login, err := methods.Login(ctx, client, &types.Login{
		This: *client.ServiceContent.SessionManager, UserName: server.User, Password: server.Password.Reveal(), Locale: "en_US",
	})
	if err != nil {
		return nil, err
	}
	return &session{Client: client, vc: vc, key: login.Returnval.Key, user: login.Returnval.UserName}, nil
}
