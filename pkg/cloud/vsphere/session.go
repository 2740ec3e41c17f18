package vsphere

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vmware/govmomi/cns"
	"github.com/vmware/govmomi/pbm"
	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"
	"github.com/vmware/govmomi/vslm"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere/internal/config"
)

type moRef = types.ManagedObjectReference

// vCenter is one server: its session, and what has been read from it.
type vCenter struct {
	// name is the first part of a VMID.
	name    string
	server  config.VCenter
	options Options
	observe observer
	log     *slog.Logger
	work    *workGroup

	// hasPeers is true if other vCenters are configured, which this one must not hold up.
	hasPeers bool
	silence  atomic.Pointer[silence]

	current atomic.Pointer[session]
	// loggingIn is a lock that can be given up on. It guards logins.
	loggingIn chan struct{}
	logins    loginGate
	// lockOut is shared by all vCenters.
	lockOut *lockOutGuard

	// ownTasks holds the tasks for which a request of this process is waiting.
	ownTasks sync.Map
	// keepsTags is set once a new disk was seen to have the metadata of its spec.
	keepsTags atomic.Bool

	inventoryCache cached[*inventory]
	vmHostCache    cached[*vmHosts]
	tagCache       cached[tagMap]
	policyCache    cached[map[string]policyID]
	complianceOf   cache[policyID, map[string]bool]
	listings       cache[moRef, []disk]
	storeTasks     cache[string, []types.TaskInfo]
}

func newVCenter(server config.VCenter, options Options, work *workGroup, lockOut *lockOutGuard, hasPeers bool) *vCenter {
	return &vCenter{
		name: server.Host, server: server, options: options, work: work, lockOut: lockOut, hasPeers: hasPeers,
		observe:   options.Observe,
		log:       options.Logger.With("vcenter", server.Host),
		loggingIn: make(chan struct{}, 1),
	}
}

// session is one login. Its views and collectors end with it.
type session struct {
	*vim25.Client
	vc        *vCenter
	key, user string

	watcherMu sync.Mutex
	watcher   *taskWatcher

	catalogClient cached[catalogClient]
	cnsClient     cached[*cns.Client]
	pbmClient     cached[*pbm.Client]
}

// ask makes calls that change nothing.
func ask[Result any](ctx context.Context, vc *vCenter, calls func(*session) (Result, error)) (Result, error) {
	return inSession(ctx, vc, reads, calls)
}

// inSession runs calls, and again in a new session if the old one has ended.
// vCenter checks the session first, so a write is not made twice.
func inSession[Result any](ctx context.Context, vc *vCenter, effect effect, calls func(*session) (Result, error)) (Result, error) {
	const renewals = 2
	for attempt := 0; ; attempt++ {
		s, err := vc.session(ctx)
		if err != nil {
			var none Result
			return none, vc.classify(err, reads)
		}
		result, err := calls(s)
		vc.noteSilence(ctx, err)
		if !isFault[*types.NotAuthenticated](err) {
			return result, vc.classify(err, effect)
		}
		vc.retire(ctx, s)
		if attempt == renewals {
			return result, vc.classify(err, effect)
		}
	}
}

// silence is a try to connect that timed out.
type silence struct {
	cause error
	at    time.Time
}

// silentFor is how long a vCenter that did not answer is not asked again. Searches
// go to all vCenters, and each would wait out the timeout.
const silentFor = time.Minute

func (vc *vCenter) noteSilence(ctx context.Context, err error) {
	if vc.hasPeers && ctx.Err() == nil && isConnectTimeout(err) {
		vc.silence.Store(&silence{err, time.Now()})
	}
}

func (vc *vCenter) checkSilence() error {
	if last := vc.silence.Load(); last != nil && time.Since(last.at) < silentFor {
		return vc.classify(last.cause, reads)
	}
	return nil
}

// retire drops a session that was refused. It logs out all the same, since a
// side service can refuse a session that vCenter itself still holds.
func (vc *vCenter) retire(ctx context.Context, s *session) {
	if vc.current.CompareAndSwap(s, nil) {
		vc.log.Debug("The vCenter session ended", "error", s.logOut(ctx))
	}
}

func (vc *vCenter) logOut(ctx context.Context) error {
	// A login that is under way would otherwise leave its session behind.
	unlock, err := vc.lockLogins(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	s := vc.current.Swap(nil)
	if s == nil {
		return nil
	}
	return vc.classify(s.logOut(ctx), reads)
}

func (s *session) logOut(ctx context.Context) error {
	defer s.CloseIdleConnections()
	s.stopWatcher()
	_, err := methods.Logout(ctx, s, &types.Logout{This: *s.ServiceContent.SessionManager})
	if isFault[*types.NotAuthenticated](err) {
		return nil
	}
	return err
}

// endStaleSessions ends the sessions of controllers that were killed. It spares
// the one last used, which may be a live controller's in a change of leader.
func (s *session) endStaleSessions(ctx context.Context) error {
	manager, err := retrieveOne[mo.SessionManager](ctx, s, *s.ServiceContent.SessionManager, "sessionList")
	if err != nil {
		return err
	}
	others := filter(manager.SessionList, func(other types.UserSession) bool {
		return other.Key != s.key && other.UserName == s.user && other.UserAgent == s.UserAgent
	})
	if len(others) < 2 {
		return nil
	}
	slices.SortFunc(others, func(a, b types.UserSession) int { return b.LastActiveTime.Compare(a.LastActiveTime) })
	_, err = methods.TerminateSession(ctx, s, &types.TerminateSession{
		This:      manager.Self,
		SessionId: convert(others[1:], func(other types.UserSession) string { return other.Key }),
	})
	return err
}

// diskManager is the per-datastore API for First Class Disks, which never lags.
func (s *session) diskManager() moRef { return *s.ServiceContent.VStorageObjectManager }

// catalogClient reaches vCenter's catalog of all First Class Disks, which lags.
type catalogClient struct {
	observedSOAP
	manager moRef
}

func (s *session) catalog(ctx context.Context) (catalogClient, error) {
	return s.catalogClient.get(ctx, anyAge, func() (catalogClient, error) {
		client, err := openService(ctx, s, "VslmRetrieveContent", vslm.NewClient)
		if err != nil {
			return catalogClient{}, err
		}
		return catalogClient{newObservedSOAP(client, s.vc.observe), client.ServiceContent.VStorageObjectManager}, nil
	})
}

func (s *session) cns(ctx context.Context) (*cns.Client, error) {
	return s.cnsClient.get(ctx, anyAge, func() (*cns.Client, error) {
		client, err := openService(ctx, s, "CnsServiceVersions", cns.NewClient)
		if err == nil {
			client.RoundTripper = newObservedSOAP(client.RoundTripper, s.vc.observe)
		}
		return client, err
	})
}

func (s *session) pbm(ctx context.Context) (*pbm.Client, error) {
	return s.pbmClient.get(ctx, anyAge, func() (*pbm.Client, error) {
		client, err := openService(ctx, s, "PbmRetrieveServiceContent", pbm.NewClient)
		if err == nil {
			client.RoundTripper = newObservedSOAP(client.RoundTripper, s.vc.observe)
		}
		return client, err
	})
}

// openService reaches a side service on first use, so that one which is down
// holds up only the work that needs it.
func openService[Client any](ctx context.Context, s *session, operation string, open func(context.Context, *vim25.Client) (Client, error)) (Client, error) {
	var client Client
	err := s.vc.observe.around(ctx, operation, func(ctx context.Context) (err error) {
		client, err = open(ctx, s.Client)
		return err
	})
	// Nothing has been asked of the service yet, whatever the caller came for.
	if isFault[*types.NotAuthenticated](err) {
		return client, err
	}
	return client, s.vc.classify(err, reads)
}

func (vc *vCenter) vmID(vm moRef) cloud.VMID { return cloud.VMID(vc.name + "/" + vm.Value) }
