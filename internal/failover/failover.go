// Package failover frees the pods and disks of a dead VM. When a Node is not ready
// and the cloud confirms that its VM is off or deleted, it sets Kubernetes'
// out-of-service taint, and it removes the taint once the node is back and clean.
package failover

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	corelisters "k8s.io/client-go/listers/core/v1"
	storagelisters "k8s.io/client-go/listers/storage/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"

	"github.com/berth-csi/berth/internal/reconcile"
	"github.com/berth-csi/berth/pkg/cloud"
)

// The reasons of the events on Nodes.
const (
	ReasonTainted  = "FailoverStarted"
	ReasonWithheld = "FailoverWithheld"
	ReasonNotClean = "FailoverWaitingForCleanup"
	ReasonLifted   = "FailoverEnded"
)

const (
	workers = 16
	// stepTimeout bounds one node's turn, and so the age of the evidence for a taint.
	stepTimeout = 30 * time.Second
	// cacheLag is how long a node that was just tainted may still look untainted.
	cacheLag = 30 * time.Second
	// readsPerSecond spares the cloud when a whole cluster turns not ready.
	readsPerSecond = 5
)

// Options are the settings. Metrics and Logger may be nil.
type Options struct {
	Client kubernetes.Interface
	// Informers has been started with its Node, CSINode, PersistentVolume and
	// VolumeAttachment informers.
	Informers informers.SharedInformerFactory
	Backend   cloud.Backend
	Driver    string
	// MaxNodes is how many nodes may have Berth's taint at once.
	MaxNodes int
	Metrics  prometheus.Registerer
	Logger   *slog.Logger
}

type controller struct {
	Options
	pace        pace
	nodes       corelisters.NodeLister
	csiNodes    storagelisters.CSINodeLister
	attachments storagelisters.VolumeAttachmentLister
	pvs         corelisters.PersistentVolumeLister
	queue       workqueue.TypedDelayingInterface[string]
	reads       *rate.Limiter
	events      record.EventRecorder
	findings    *prometheus.CounterVec
	capped      prometheus.Counter

	// tainting makes counting the tainted nodes and adding one a single step.
	tainting sync.Mutex

	mu      sync.Mutex
	outages map[string]*outage
}

// Run works until ctx ends, and then returns nil. Only the active controller runs it.
func Run(ctx context.Context, options Options) error {
	return run(ctx, options, usualPace)
}

func run(ctx context.Context, options Options, pace pace) error {
	if options.MaxNodes < 1 {
		return fmt.Errorf("failover is limited to %d nodes; set --failover-max-nodes to 1 or more", options.MaxNodes)
	}
	options.Logger = cmp.Or(options.Logger, slog.Default())
	core, storage := options.Informers.Core().V1(), options.Informers.Storage().V1()
	c := &controller{
		Options: options, pace: pace,
		nodes: core.Nodes().Lister(), pvs: core.PersistentVolumes().Lister(),
		csiNodes: storage.CSINodes().Lister(), attachments: storage.VolumeAttachments().Lister(),
		queue:   workqueue.NewTypedDelayingQueue[string](),
		reads:   rate.NewLimiter(readsPerSecond, workers),
		events:  reconcile.Recorder(ctx, options.Client, "berth-failover"),
		outages: map[string]*outage{},
	}
	defer c.queue.ShutDown()
	c.registerMetrics()
	if !cache.WaitForCacheSync(ctx.Done(), core.Nodes().Informer().HasSynced, core.PersistentVolumes().Informer().HasSynced,
		storage.CSINodes().Informer().HasSynced, storage.VolumeAttachments().Informer().HasSynced) {
		return nil
	}
	handler := reconcile.OnChange(func(node *corev1.Node) { c.queue.Add(node.Name) })
	handler.DeleteFunc = func(node cache.DeletedObject[*corev1.Node]) { c.queue.Add(node.GetName()) }
	if err := reconcile.Watch(ctx, core.Nodes().TypedInformer(), handler); err != nil && ctx.Err() == nil {
		return err
	}
	reconcile.Drain(ctx, c.queue, workers, func(name string) { c.step(ctx, name) })
	return nil
}

func (c *controller) registerMetrics() {
	with := promauto.With(c.Metrics)
	c.findings = with.NewCounterVec(prometheus.CounterOpts{
		Name: "berth_failover_checks_total", Help: "Looks at the VM of a node that is not ready, by what they found.",
	}, []string{"result"})
	c.capped = with.NewCounter(prometheus.CounterOpts{
		Name: "berth_failover_capped_total", Help: "Times that a dead node was left untainted because of the cap.",
	})
	with.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "berth_failover_tainted_nodes", Help: "Nodes that have Berth's out-of-service taint.",
	}, func() float64 { return float64(c.cachedTainted()) })
}

func (c *controller) cachedTainted() (count int) {
	nodes, _ := c.nodes.List(labels.Everything()) // Reading a cache cannot fail.
	for _, node := range nodes {
		if _, ours := ownTaint(node); ours {
			count++
		}
	}
	return count
}

func (c *controller) step(ctx context.Context, name string) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	node, err := c.nodes.Get(name)
	if err == nil && isDown(node) && !isOutOfService(node) {
		c.queue.AddAfter(name, c.watch(ctx, node))
		return
	}
	c.mu.Lock()
	delete(c.outages, name)
	c.mu.Unlock()
	if err != nil || !isReady(node) {
		return
	}
	if taint, ours := ownTaint(node); ours && !c.lift(ctx, node, taint) {
		c.queue.AddAfter(name, c.pace.early)
	}
}

// watch looks at the VM of a node that is down, if that is due, and returns when
// to look again.
func (c *controller) watch(ctx context.Context, node *corev1.Node) time.Duration {
	o := c.outageOf(node)
	if wait := time.Until(o.nextLook); wait > 0 {
		return wait
	}
	found := c.examine(ctx, node)
	if errors.Is(ctx.Err(), context.Canceled) {
		return 0 // Shutting down: the reading says nothing of the VM.
	}
	c.findings.WithLabelValues(string(found.state)).Inc()
	confirmed := o.observe(found, c.pace)
	switch {
	case confirmed:
		if err := c.taint(ctx, node, found); err != nil {
			c.withhold(node, o, "capped or failed", fmt.Sprintf("%s, but %v", found.detail, err))
		} else {
			o.last, o.nextLook = finding{}, time.Now().Add(cacheLag)
		}
	case !found.dead():
		c.withhold(node, o, string(found.state), found.detail)
	}
	return time.Until(o.nextLook)
}

// outageOf starts afresh if the node has been replaced or its condition has changed.
func (c *controller) outageOf(node *corev1.Node) *outage {
	c.mu.Lock()
	defer c.mu.Unlock()
	o := c.outages[node.Name]
	if o == nil || o.episode != episodeOf(node) {
		o = &outage{episode: episodeOf(node), noticed: time.Now()}
		c.outages[node.Name] = o
	}
	return o
}

// withhold says why nothing is done: when the kind of reason changes, and again
// before the event expires.
func (c *controller) withhold(node *corev1.Node, o *outage, kind, why string) {
	const reminder = 10 * time.Minute
	if o.toldKind == kind && time.Since(o.toldAt) < reminder {
		return
	}
	o.toldKind, o.toldAt = kind, time.Now()
	c.tell(node, corev1.EventTypeWarning, ReasonWithheld, fmt.Sprintf("Node %s is not ready, and its pods and disks stay where they are: %s", node.Name, why))
}

func (c *controller) tell(node *corev1.Node, kind, reason, message string) {
	c.Logger.Info(message, "node", node.Name, "reason", reason)
	c.events.Event(node, kind, reason, reconcile.Shorten(message))
}
