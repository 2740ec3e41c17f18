package chaos

import (
	"context"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/sim/rig"
)

// longestTransit is how long a request can be on its way to the cloud. No driver
// can call back one that a dead controller has sent. In a cluster the Lease keeps
// the next controller waiting for 15 s; here it waits for twice this time.
const longestTransit = 100 * time.Millisecond

// process is a berth process that is not expected to end by itself.
type process struct {
	*rig.Server
	name, metricsAddress string
	doomed               atomic.Bool
	// silent is closed once the process is dead, and all that it sent has arrived.
	silent chan struct{}
}

func (w *world) start(name string, start func(flags ...string) (*rig.Server, error)) (*process, error) {
	p := &process{name: name, silent: make(chan struct{})}
	var flags []string
	var err error
	if w.plan.metrics {
		if p.metricsAddress, err = freeAddress(); err != nil {
			return nil, err
		}
		flags = []string{"--http-endpoint", p.metricsAddress}
	}
	if p.Server, err = start(flags...); err != nil {
		return nil, err
	}
	go func() {
		state := p.Wait()
		if !p.doomed.Load() && w.ctx.Err() == nil {
			log := p.Log()
			w.checker.violate(crash, name, "it ended with %s:\n%s", state, log[max(0, len(log)-4000):])
		}
		time.Sleep(2 * longestTransit)
		close(p.silent)
	}()
	return p, nil
}

func freeAddress() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return listener.Addr().String(), listener.Close()
}

// kill ends the process and its children, such as mkfs, as the end of a container does.
func (p *process) kill() {
	p.doomed.Store(true)
	_ = syscall.Kill(-p.PID(), syscall.SIGKILL) // It may have crashed, which is reported.
	p.Wait()
}

// controllers are those that take calls: one, none after a kill, or two in a leader change.
type controllers struct {
	mu      sync.Mutex
	serving []*process
	started int
}

func (c *controllers) all() []*process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.serving)
}

func (c *controllers) retireOldest() *process {
	c.mu.Lock()
	defer c.mu.Unlock()
	oldest := c.serving[0]
	c.serving = c.serving[1:]
	return oldest
}

func (w *world) startController() error {
	name := fmt.Sprint("controller-", w.controllers.started%2)
	w.controllers.started++
	started, err := w.start(name, func(flags ...string) (*rig.Server, error) {
		server, _, err := w.rig.StartController(w.ctx, name, append(flags, "--cluster-id", "chaos")...)
		return server, err
	})
	if err != nil {
		return err
	}
	w.controllers.mu.Lock()
	defer w.controllers.mu.Unlock()
	w.controllers.serving = append(w.controllers.serving, started)
	return nil
}

// node is a VM with a node plugin. A rebuilt VM is another node.
type node struct {
	vm    sim.VM
	paths rig.Node
	// conn lasts across restarts of the plugin.
	conn *grpc.ClientConn
	gone atomic.Bool
	// staging gets a signal when a stage is sent, if anybody waits for one.
	staging chan struct{}

	// Only the goroutine that brings mishaps on VMs uses these.
	plugin *process
	linger guest.Linger
}

func (w *world) addNode(vm sim.VM) error {
	n := &node{vm: vm, staging: make(chan struct{})}
	err := w.startPlugin(n)
	if err != nil {
		return err
	}
	n.paths.KubeletDir = filepath.Join(w.rig.Dir, vm.Name)
	if n.conn, err = rig.Dial(n.plugin.Endpoint); err != nil {
		return err
	}
	context.AfterFunc(w.ctx, func() { _ = n.conn.Close() })
	infos := ask[csi.NodeGetInfoResponse](&caller{world: w, dice: newDice(w.seed, 1)}, step{
		method: csi.Node_NodeGetInfo_FullMethodName, object: vm.Name, node: n, request: &csi.NodeGetInfoRequest{}, deadline: patience, giveUp: isFinal,
	})
	if len(infos) == 0 || infos[0].GetNodeId() != string(vm.NodeID) {
		return fmt.Errorf("node %s reports %v", vm.NodeID, infos)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.nodes = append(w.nodes, n)
	return nil
}

func (w *world) startPlugin(n *node) (err error) {
	n.plugin, err = w.start(n.vm.Name, func(flags ...string) (*rig.Server, error) {
		server, _, err := w.rig.StartNode(w.ctx, n.vm, flags...)
		return server, err
	})
	return err
}

func (w *world) liveNodes() []*node {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.nodes), func(n *node) bool { return n.gone.Load() })
}

// dropMounts does to a node's mounts what the end of its kernel would.
func (n *node) dropMounts() error {
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(n.paths.KubeletDir))
	for _, mount := range slices.Backward(mounts) {
		err = errors.Join(err, unix.Unmount(mount.Mountpoint, unix.MNT_DETACH))
	}
	return err
}
