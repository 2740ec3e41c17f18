package registrar

import (
	"context"
	"maps"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/pkg/cloud"
)

// InformedGuest is a guest that also reports what its own Node object says.
type InformedGuest struct {
	cloud.Guest
	driver, nodeName string
	informer         cache.Controller
	// seen is closed once the Node has been read.
	seen    chan struct{}
	changed chan struct{}

	mu   sync.Mutex
	node *metav1.ObjectMeta
	// own is the guest's own answer, and reported the last one given out. Both are nil at first.
	own, reported *cloud.GuestInfo
}

// Inform wraps a guest. The result must be run.
func Inform(guest cloud.Guest, client corev1client.CoreV1Interface, driver, nodeName string) *InformedGuest {
	g := &InformedGuest{Guest: guest, driver: driver, nodeName: nodeName, seen: make(chan struct{}), changed: make(chan struct{}, 1)}
	_, g.informer = cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(client.RESTClient(), "nodes", "", fields.OneTermEqualSelector("metadata.name", nodeName)),
		ObjectType:    &corev1.Node{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: g.observe, UpdateFunc: func(_, node any) { g.observe(node) }},
	})
	return g
}

// Run watches the Node until ctx ends.
func (g *InformedGuest) Run(ctx context.Context) { g.informer.RunWithContext(ctx) }

// Changed signals that Identify would no longer answer as it last did.
func (g *InformedGuest) Changed() <-chan struct{} { return g.changed }

func (g *InformedGuest) observe(object any) {
	node, ok := object.(*corev1.Node)
	if !ok {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	first := g.node == nil
	// A Node that is made again has a new CSINode, which lacks the driver.
	replaced := !first && g.node.UID != node.UID
	if g.node = &node.ObjectMeta; first {
		close(g.seen)
	}
	if g.reported == nil {
		return
	}
	if now := g.combine(); replaced || now.Limit != g.reported.Limit || !maps.Equal(now.Topology, g.reported.Topology) {
		g.reported = nil
		select {
		case g.changed <- struct{}{}:
		default:
		}
	}
}

// Identify waits for the Node, since an answer that went against its labels would be refused.
func (g *InformedGuest) Identify(ctx context.Context) (cloud.GuestInfo, error) {
	own, err := g.Guest.Identify(ctx)
	if err != nil {
		return own, err
	}
	select {
	case <-g.seen:
	case <-ctx.Done():
		return own, cloud.Errorf(cloud.Unavailable, "Node %s has not been read; check --node-name, and that the plugin may list and watch Nodes", g.nodeName)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.own = &own
	info := g.combine()
	g.reported = &info
	return info, nil
}

// combine ranks the Node's labels first, since kubelet refuses to change one, then
// what the guest sees itself, then the controller's facts.
func (g *InformedGuest) combine() cloud.GuestInfo {
	info := *g.own
	info.Topology = cloud.Topology{}
	facts, ok := nodefacts.Read(g.node.Annotations, g.driver)
	if ok && (facts.VMUUID == info.UUID || strings.EqualFold(string(facts.NodeID), string(info.NodeID))) {
		info.Limit = facts.Limit
		maps.Copy(info.Topology, facts.Topology)
	}
	maps.Copy(info.Topology, g.own.Topology)
	for key, value := range g.node.Labels {
		if _, reported := info.Topology[key]; reported || info.TopologyPrefix != "" && strings.HasPrefix(key, info.TopologyPrefix) {
			info.Topology[key] = value
		}
	}
	return info
}
