package doctor

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	// firstTimeout is the wait for a cloud that has not answered yet.
	firstTimeout = 30 * time.Second
	readTimeout  = 2 * time.Minute
	listTimeout  = 10 * time.Minute

	// soloCalls are made one by one. There are several because an ID that can name
	// nothing is answered without a login.
	soloCalls     = 3
	parallelCalls = 16
)

// errNoCloud is the answer to every question once the cloud is skipped. The
// reason has been reported by then.
var errNoCloud = errors.New("the cloud was not asked")

// cloudReader asks the cloud, and gives it up for good after a refused login:
// vCenter locks an account after five.
type cloudReader struct {
	// backend is nil if none was opened.
	backend cloud.Backend
	onLoss  func(error)

	// heard is true once any round trip has succeeded.
	heard atomic.Bool

	solo sync.Mutex
	mu   sync.Mutex
	// asked counts the questions that have ended, and silent those that got no answer.
	asked, silent  int
	answered, lost bool
}

func (c *cloudReader) observe(call cloud.Call) {
	if !call.Failed {
		c.heard.Store(true)
	}
}

func (c *cloudReader) state() (asked int, usable bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.asked, c.backend != nil && !c.lost
}

func ask[Answer any](ctx context.Context, c *cloudReader, timeout time.Duration, question func(context.Context) (Answer, error)) (answer Answer, err error) {
	c.solo.Lock()
	asked, usable := c.state()
	if asked < soloCalls {
		defer c.solo.Unlock()
	} else {
		c.solo.Unlock()
	}
	if !usable {
		return answer, errNoCloud
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	defer time.AfterFunc(firstTimeout, func() {
		if !c.heard.Load() {
			cancel()
		}
	}).Stop()
	if answer, err = question(ctx); err != nil && ctx.Err() != nil {
		err = cloud.Errorf(cloud.Unavailable, "the cloud did not answer in time: %w", err)
	}
	return answer, c.record(err)
}

// record tells a cloud that is out of reach from one object that cannot be read.
func (c *cloudReader) record(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.asked++
	c.answered = c.answered || err == nil
	unreachable := false
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted || cloud.KindOf(err) == cloud.Unavailable {
		c.silent++
		unreachable = !c.answered && (!c.heard.Load() || c.silent >= soloCalls)
	}
	if !unreachable && cloud.KindOf(err) != cloud.Unauthenticated {
		return err
	}
	if !c.lost {
		c.lost = true
		c.onLoss(err)
	}
	return errNoCloud
}

// cloudLost reports a refused login, or a cloud that does not answer.
func (e *exam) cloudLost(err error) {
	if cloud.KindOf(err) == cloud.Unavailable && e.isRemote() {
		e.skipCloud(fmt.Errorf("%w. The controller may fare better: %s", err, e.install.runInPod()))
		return
	}
	e.add(fromError(CheckCloudAccess, "cloud login", err, "check the address and the credentials in the cloud config"))
	e.skipCloud(errors.New("there is no login"))
}

func (e *exam) skipCloud(why error) {
	e.skip("the checks that need the cloud (rights, VMs, disks, datastores)", why.Error())
}

func (e *exam) cannotList(what string, err error) {
	if !errors.Is(err, errNoCloud) {
		e.add(fromError(CheckCloudAccess, "the cloud's list of "+what, err, "try again, and check the account's rights with berth doctor"))
	}
}

// resolve is for use once the cloud has been asked something. It mostly makes no call.
func (e *exam) resolve(ctx context.Context, id cloud.VolumeID) (cloud.DiskID, error) {
	return ask(ctx, e.cloud, readTimeout, func(ctx context.Context) (cloud.DiskID, error) { return e.cloud.backend.ResolveDisk(ctx, id) })
}

func (e *exam) listDisks(ctx context.Context, known []cloud.VolumeID) ([]cloud.Volume, error) {
	return ask(ctx, e.cloud, listTimeout, func(ctx context.Context) ([]cloud.Volume, error) { return e.cloud.backend.ListVolumes(ctx, known) })
}

func (e *exam) readVM(ctx context.Context, ref cloud.VMRef) (cloud.VM, error) {
	return ask(ctx, e.cloud, readTimeout, func(ctx context.Context) (cloud.VM, error) { return e.cloud.backend.GetVM(ctx, ref) })
}

// tryLogin goes before the questions whose answers cannot show that there is no login.
func (e *exam) tryLogin(ctx context.Context) {
	switch asked, _ := e.cloud.state(); {
	case asked > 0:
	case len(e.cluster.nodes) > 0:
		e.readMachines(ctx, e.cluster.nodes[:min(soloCalls, len(e.cluster.nodes))])
	default:
		_, _ = e.listDisks(ctx, nil) // A lost cloud is reported as it is lost.
	}
}

func inParallel[In, Out any](inputs []In, work func(In) Out) []Out {
	outputs := make([]Out, len(inputs))
	var group errgroup.Group
	group.SetLimit(parallelCalls)
	for i, input := range inputs {
		group.Go(func() error {
			outputs[i] = work(input)
			return nil
		})
	}
	_ = group.Wait() // No job returns an error.
	return outputs
}

func (e *exam) diagnoseAccess(ctx context.Context, machines []*machine) []Finding {
	return fromCloud(CheckCloudAccess, e.diagnose(ctx, func(ctx context.Context, d cloud.Diagnoser) []cloud.Finding {
		return d.DiagnoseAccess(ctx, refsOf(machines))
	}))
}

func (e *exam) diagnose(ctx context.Context, question func(context.Context, cloud.Diagnoser) []cloud.Finding) []cloud.Finding {
	diagnoser, able := e.cloud.backend.(cloud.Diagnoser)
	if !able {
		return nil
	}
	e.tryLogin(ctx)
	// The only error is errNoCloud.
	findings, _ := ask(ctx, e.cloud, listTimeout, func(ctx context.Context) ([]cloud.Finding, error) { return question(ctx, diagnoser), nil })
	return findings
}
