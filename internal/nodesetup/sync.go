package nodesetup

import (
	"context"
	"encoding/json"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/berth-csi/berth/internal/clusterview"
	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/pkg/cloud"
)

// state is the part of a Node that this package looks after.
type state struct {
	facts   string
	tainted bool
}

func (s *setup) stateOf(node *corev1.Node) state {
	return state{node.Annotations[nodefacts.Annotation(s.Driver)], slices.ContainsFunc(node.Spec.Taints, s.isStartupTaint)}
}

func (s *setup) isStartupTaint(taint corev1.Taint) bool {
	return taint.Key == nodefacts.StartupTaint(s.Driver)
}

func (s *setup) sync(ctx context.Context, name string) error {
	ctx, cancel := context.WithTimeout(ctx, syncTimeout)
	defer cancel()
	node, nodeErr := s.Informers.Core().V1().Nodes().Lister().Get(name)
	csiNode, csiNodeErr := s.Informers.Storage().V1().CSINodes().Lister().Get(name)
	if apierrors.IsNotFound(nodeErr) || apierrors.IsNotFound(csiNodeErr) {
		s.forget(name)
		return nil
	}
	entry, registered := clusterview.DriverOn(csiNode, s.Driver)
	if !registered {
		return nil
	}
	facts, err := s.factsOf(ctx, name, cloud.NodeID(entry.NodeID))
	if err != nil {
		s.Events.Eventf(node, corev1.EventTypeWarning, "VMLookupFailed", "Cannot read the VM of node %s, whose ID is %s: %v", name, entry.NodeID, err)
		return err
	}
	s.scheduleRefresh(name)
	now := s.stateOf(node)
	want := state{facts: facts.Encode(), tainted: now.tainted && !shows(entry, facts)}
	if now == want {
		return nil
	}
	return retry.RetryOnConflict(retry.DefaultRetry, func() error { return s.update(ctx, name, want.facts, shows(entry, facts)) })
}

// shows is true once the node plugin has registered with the facts.
func shows(entry storagev1.CSINodeDriver, facts nodefacts.Facts) bool {
	for key := range facts.Topology {
		if !slices.Contains(entry.TopologyKeys, key) {
			return false
		}
	}
	return entry.Allocatable != nil && entry.Allocatable.Count != nil && int64(*entry.Allocatable.Count) == facts.Limit
}

// nodePatch is a merge patch. The resource version guards the taints, which it
// replaces as a whole.
type nodePatch struct {
	Metadata struct {
		ResourceVersion string            `json:"resourceVersion"`
		Annotations     map[string]string `json:"annotations"`
	} `json:"metadata"`
	Spec struct {
		Taints []corev1.Taint `json:"taints"`
	} `json:"spec"`
}

func (s *setup) update(ctx context.Context, name, facts string, untaint bool) error {
	node, err := s.Client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	var patch nodePatch
	patch.Metadata.ResourceVersion = node.ResourceVersion
	patch.Metadata.Annotations = map[string]string{nodefacts.Annotation(s.Driver): facts}
	patch.Spec.Taints = node.Spec.Taints
	if untaint {
		patch.Spec.Taints = slices.DeleteFunc(patch.Spec.Taints, s.isStartupTaint)
	}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	_, err = s.Client.CoreV1().Nodes().Patch(ctx, name, types.MergePatchType, body, metav1.PatchOptions{})
	return err
}
