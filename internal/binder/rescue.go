package binder

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/component-helpers/storage/volume"

	"github.com/berth-csi/berth/internal/reconcile"
	"github.com/berth-csi/berth/internal/volumesource"
)

// The reasons of the events on claims and pods.
const (
	ReasonRescued    = "ClaimRescued"
	ReasonNotRescued = "ClaimNotRescued"
)

// The provisioner takes the node back when it cannot make the volume there.
const chooseAgainFirst, chooseAgainMax = 10 * time.Second, 5 * time.Minute

// rescuer is one Run. It has one worker, so it needs no lock.
type rescuer struct {
	*Binder
	events  record.EventRecorder
	queue   workqueue.TypedRateLimitingInterface[string]
	choices map[string]choice
}

// choice is how often a claim has been given a node, and when last.
type choice struct {
	claim types.UID
	times int
	last  time.Time
}

// wait is the time left until the claim may be given a node again.
func (c choice) wait() time.Duration {
	if c.times == 0 {
		return 0
	}
	return time.Until(c.last.Add(reconcile.Backoff(chooseAgainFirst, chooseAgainMax, c.times-1)))
}

// stranded is a claim of the driver that waits although its pod has a node.
type stranded struct {
	claim *corev1.PersistentVolumeClaim
	class *storagev1.StorageClass
	pod   *placedPod
}

func (r *rescuer) handle(ctx context.Context, key string) {
	s, found := r.find(key)
	if !found {
		r.queue.Forget(key)
		return
	}
	earlier := r.choices[key]
	if wait := earlier.wait(); wait > 0 {
		r.queue.AddAfter(key, wait)
		return
	}
	if err := r.rescue(ctx, s); err != nil {
		if !apierrors.IsConflict(err) && ctx.Err() == nil {
			r.tell(s, corev1.EventTypeWarning, ReasonNotRescued, "Berth cannot select that node: "+err.Error())
		}
		r.queue.AddRateLimited(key)
		return
	}
	r.queue.Forget(key)
	r.choices[key] = choice{s.claim.UID, earlier.times + 1, time.Now()}
	r.rescued.Inc()
	outcome := "Berth selected that node, so that the volume is made where the pod is"
	if earlier.times > 0 {
		outcome = "The provisioner could not make the volume there, and its events on the claim say why. Berth selected that node again"
	}
	r.tell(s, corev1.EventTypeNormal, ReasonRescued, outcome)
}

// find also forgets the choices made for a claim that is bound or gone.
func (r *rescuer) find(key string) (stranded, bool) {
	name, _ := cache.ParseObjectName(key) // The keys are made from object names.
	claim, err := r.claims.PersistentVolumeClaims(name.Namespace).Get(name.Name)
	settled := err != nil || claim.DeletionTimestamp != nil
	if settled || r.choices[key].claim != claim.UID {
		delete(r.choices, key)
	}
	if settled || volume.IsDelayBindingProvisioning(claim) {
		return stranded{}, false
	}
	class, err := r.classes.Get(volume.GetPersistentVolumeClaimClass(claim))
	if err != nil || !volumesource.OwnsClass(class, r.options.Driver) || !waitsForConsumer(class) {
		return stranded{}, false
	}
	var pods []*placedPod
	for _, object := range r.pods.GetStore().List() {
		if pod, ok := object.(*placedPod); ok && pod.consumes(claim) {
			pods = append(pods, pod)
		}
	}
	if len(pods) == 0 {
		return stranded{}, false
	}
	return stranded{claim, class, slices.MinFunc(pods, func(a, b *placedPod) int {
		return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	})}, true
}

func waitsForConsumer(class *storagev1.StorageClass) bool {
	return class.VolumeBindingMode != nil && *class.VolumeBindingMode == storagev1.VolumeBindingWaitForFirstConsumer
}

func (r *rescuer) rescue(ctx context.Context, s stranded) error {
	client := r.options.Client.CoreV1()
	node, err := client.Nodes().Get(ctx, s.pod.node, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("%w; check the pod's nodeName and the attacher's rights", err)
	}
	if err := r.checkNoStaticPV(s.claim, node); err != nil {
		return err
	}
	if err := r.checkTopology(s.class, node); err != nil {
		return err
	}
	// The resource version keeps a choice that the scheduler made meanwhile.
	patch, err := json.Marshal(metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{
		ResourceVersion: s.claim.ResourceVersion, Annotations: map[string]string{volume.AnnSelectedNode: node.Name},
	}})
	if err != nil {
		return err
	}
	_, err = client.PersistentVolumeClaims(s.claim.Namespace).Patch(ctx, s.claim.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// checkNoStaticPV keeps a new, empty disk from taking the place of one with data.
func (r *rescuer) checkNoStaticPV(claim *corev1.PersistentVolumeClaim, node *corev1.Node) error {
	pvs, err := r.pvs.List(labels.Everything())
	if err != nil {
		return err
	}
	if i := slices.IndexFunc(pvs, func(pv *corev1.PersistentVolume) bool { return volume.IsVolumeBoundToClaim(pv, claim) }); i >= 0 {
		return fmt.Errorf("PersistentVolume %s is reserved for this claim; if the two do not bind, compare their size, class and modes", pvs[i].Name)
	}
	match, err := volume.FindMatchingVolume(claim, pvs, node, nil, true, true)
	switch {
	case err != nil:
		return err
	case match != nil:
		return fmt.Errorf("PersistentVolume %s matches this claim and may hold its data; to use it, set the claim's spec.volumeName", match.Name)
	case claim.Spec.Selector != nil:
		return fmt.Errorf("claim %s has a selector, so it waits for a static PersistentVolume; create one and set the claim's spec.volumeName", claim.Name)
	}
	return nil
}

func (r *rescuer) checkTopology(class *storagev1.StorageClass, node *corev1.Node) error {
	class, err := volumesource.OfClass(class, r.options.Driver)
	if err != nil {
		return err
	}
	admits := func(term corev1.TopologySelectorTerm) bool {
		for _, required := range term.MatchLabelExpressions {
			if value, ok := node.Labels[required.Key]; !ok || !slices.Contains(required.Values, value) {
				return false
			}
		}
		return len(term.MatchLabelExpressions) > 0
	}
	if len(class.AllowedTopologies) > 0 && !slices.ContainsFunc(class.AllowedTopologies, admits) {
		return fmt.Errorf("the allowedTopologies of StorageClass %s exclude node %s; run the pod on an allowed node, or use another class", class.Name, node.Name)
	}
	return nil
}

func (r *rescuer) tell(s stranded, kind, reason, outcome string) {
	message := reconcile.Shorten(fmt.Sprintf("Pod %s was placed on node %s without volume binding, so claim %s was left waiting. %s",
		s.pod.Name, s.pod.node, s.claim.Name, outcome))
	r.options.Logger.Info(message, "namespace", s.claim.Namespace, "claim", s.claim.Name, "node", s.pod.node)
	r.events.Event(s.claim, kind, reason, message)
	r.events.Event(s.pod.reference(), kind, reason, message)
}
