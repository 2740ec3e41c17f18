package doctor

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/internal/nodefacts"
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

	solo    sync.Mutex
	mu      sync.Mutex
	answers int
	lost    bool
}

func (c *cloudReader) state() (answers int, usable bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.answers, c.backend != nil && !c.lost
}

func ask[Answer any](ctx context.Context, c *cloudReader, timeout time.Duration, question func(context.Context) (Answer, error)) (answer Answer, err error) {
	c.solo.Lock()
	answers, usable := c.state()
	if answers < soloCalls {
		defer c.solo.Unlock()
	} else {
		c.solo.Unlock()
	}
	if !usable {
		return answer, errNoCloud
	}
	if answers == 0 && timeout == readTimeout {
		timeout = firstTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if answer, err = question(ctx); err != nil && ctx.Err() != nil {
		err = cloud.Errorf(cloud.Unavailable, "the cloud gave no answer in %s: %w", timeout, err)
	}
	return answer, c.record(err)
}

func (c *cloudReader) record(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	unreachable := c.answers == 0 && (untrusted || cloud.KindOf(err) == cloud.Unavailable)
	if !unreachable && cloud.KindOf(err) != cloud.Unauthenticated {
		c.answers++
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

func (e *exam) readVM(ctx context.Context, ref cloud.VMRef) (cloud.VM, error) {
	return ask(ctx, e.cloud, readTimeout, func(ctx context.Context) (cloud.VM, error) { return e.cloud.backend.GetVM(ctx, ref) })
}

// machine is a Node and its VM.
type machine struct {
	node *corev1.Node
	// id is the one in CSINode if the node is registered, or else a guess.
	id         cloud.NodeID
	registered bool
	// vm is valid if err is nil.
	vm  cloud.VM
	err error
}

// readMachines reads the VM of each node.
func (e *exam) readMachines(ctx context.Context, nodes []*corev1.Node) []*machine {
	return e.lookUp(ctx, nodes, func(ctx context.Context, ref cloud.VMRef) (cloud.VM, error) { return e.cloud.backend.GetVM(ctx, ref) })
}

// locateMachines is cheaper than readMachines, and fills in only each VM's Ref.
func (e *exam) locateMachines(ctx context.Context, nodes []*corev1.Node) []*machine {
	return e.lookUp(ctx, nodes, func(_ context.Context, ref cloud.VMRef) (cloud.VM, error) { return cloud.VM{Ref: ref}, nil })
}

func (e *exam) lookUp(ctx context.Context, nodes []*corev1.Node, read func(context.Context, cloud.VMRef) (cloud.VM, error)) []*machine {
	byID := func(id cloud.NodeID) (cloud.VM, error) {
		return ask(ctx, e.cloud, readTimeout, func(ctx context.Context) (cloud.VM, error) {
			ref, err := e.cloud.backend.FindVM(ctx, id)
			if err != nil {
				return cloud.VM{}, err
			}
			return read(ctx, ref)
		})
	}
	return inParallel(nodes, func(node *corev1.Node) *machine {
		entry, registered := e.cluster.registrations[node.Name]
		m := &machine{node: node, id: cloud.NodeID(entry.NodeID), registered: registered}
		if !registered {
			m.id = e.platform.guessNodeID(node)
		}
		m.vm, m.err = byID(m.id)
		// A plugin that has gone has left its ID behind.
		if facts, ok := nodefacts.Read(node.Annotations, e.driver); ok && !registered && cloud.KindOf(m.err) == cloud.NotFound {
			m.id = facts.NodeID
			m.vm, m.err = byID(m.id)
		}
		return m
	})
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
	return fromCloud(CheckCloudAccess, "", e.diagnose(ctx, func(ctx context.Context, d cloud.Diagnoser) []cloud.Finding {
		return d.DiagnoseAccess(ctx, refsOf(machines))
	}))
}

func (e *exam) diagnose(ctx context.Context, question func(context.Context, cloud.Diagnoser) []cloud.Finding) []cloud.Finding {
	diagnoser, able := e.cloud.backend.(cloud.Diagnoser)
	if !able {
		return nil
	}
	// The only error is errNoCloud.
	findings, _ := ask(ctx, e.cloud, listTimeout, func(ctx context.Context) ([]cloud.Finding, error) { return question(ctx, diagnoser), nil })
	return findings
}

// refsOf returns the VMs that were found and that Berth would attach disks to.
func refsOf(machines []*machine) (refs []cloud.VMRef) {
	for _, m := range machines {
		if m.err == nil && !isWindows(m.node) {
			refs = append(refs, m.vm.Ref)
		}
	}
	return refs
}
