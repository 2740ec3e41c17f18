package binder

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/berth-csi/berth/internal/reconcile"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

func TestMain(m *testing.M) { apiserver.Main(m) }

const (
	selectedNode = "volume.kubernetes.io/selected-node"
	zoneLabel    = "topology.disk.csi.azure.com/zone"
)

var (
	oneGiB        = corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}
	readWriteOnce = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
)

// cluster has a driver, a node in zone-1 and a class that waits, all of one name.
type cluster struct {
	*testing.T
	api    *apiserver.Server
	core   typedcorev1.CoreV1Interface
	name   string
	driver string
}

func newCluster(t *testing.T) *cluster {
	t.Parallel()
	api, name := apiserver.Shared(t), apiserver.UniqueName("test")
	c := &cluster{t, api, api.Client.CoreV1(), name, name}
	apiserver.Create(t, c.core.Nodes(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{zoneLabel: "zone-1"}}})
	c.class(func(class *storagev1.StorageClass) { class.Name = name })
	return c
}

func (c *cluster) check(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

func (c *cluster) start() *Binder {
	client := kubernetes.NewForConfigOrDie(c.api.ConfigWith(c,
		apiserver.Rule("", "persistentvolumeclaims", "list watch patch"),
		apiserver.Rule("", "pods persistentvolumes", "list watch"),
		apiserver.Rule("storage.k8s.io", "storageclasses", "list watch"),
		apiserver.Rule("", "nodes", "get"),
		apiserver.Rule("", "events", "create patch"),
	))
	factory := informers.NewSharedInformerFactoryWithOptions(client, 0,
		informers.WithTransform(func(object any) (any, error) { return Trim(object), nil }))
	binder := New(Options{Client: client, Informers: factory, Driver: c.driver, Logger: slog.New(slog.DiscardHandler)})
	ctx, cancel := context.WithCancel(context.Background())
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())
	result := make(chan error)
	go func() { result <- binder.Run(ctx, reconcile.Recorder(ctx, client, "test")) }()
	c.Cleanup(func() { cancel(); c.check(<-result) })
	return binder
}

func (c *cluster) class(adjust func(*storagev1.StorageClass)) string {
	class := &storagev1.StorageClass{
		ObjectMeta:  metav1.ObjectMeta{Name: apiserver.UniqueName("class")},
		Provisioner: c.driver, VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	}
	adjust(class)
	return apiserver.Create(c, c.api.Client.StorageV1().StorageClasses(), class).Name
}

func claimSpec(class string) corev1.PersistentVolumeClaimSpec {
	return corev1.PersistentVolumeClaimSpec{StorageClassName: &class, AccessModes: readWriteOnce, Resources: corev1.VolumeResourceRequirements{Requests: oneGiB}}
}

func (c *cluster) claim(class string, adjust ...func(*corev1.PersistentVolumeClaim)) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Name: apiserver.UniqueName("claim")}, Spec: claimSpec(class)}
	for _, change := range adjust {
		change(claim)
	}
	return apiserver.Create(c, c.core.PersistentVolumeClaims(metav1.NamespaceDefault), claim)
}

func (c *cluster) pod(node string, volume corev1.VolumeSource) *corev1.Pod {
	return apiserver.Create(c, c.core.Pods(metav1.NamespaceDefault), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: apiserver.UniqueName("pod")},
		Spec: corev1.PodSpec{
			NodeName: node, Containers: []corev1.Container{{Name: "app", Image: "app"}},
			Volumes: []corev1.Volume{{Name: "scratch"}, {Name: "data", VolumeSource: volume}},
		},
	})
}

func using(claim *corev1.PersistentVolumeClaim) corev1.VolumeSource {
	return corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
}

// placed gives the claim a pod on the cluster's node.
func (c *cluster) placed(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	c.pod(c.name, using(claim))
	return claim
}

func (c *cluster) selected(claim *corev1.PersistentVolumeClaim) string {
	claim, err := c.core.PersistentVolumeClaims(claim.Namespace).Get(c.Context(), claim.Name, metav1.GetOptions{})
	c.check(err)
	return claim.Annotations[selectedNode]
}

func (c *cluster) awaitRescue(claim *corev1.PersistentVolumeClaim) {
	c.Helper()
	c.api.AwaitEvent(c, claim, ReasonRescued, "without volume binding")
	if got := c.selected(claim); got != c.name {
		c.Errorf("claim %s has node %q, want %q", claim.Name, got, c.name)
	}
}

func (c *cluster) awaitRefusal(claim *corev1.PersistentVolumeClaim, text string) {
	c.Helper()
	c.api.AwaitEvent(c, claim, ReasonNotRescued, text)
	if got := c.selected(claim); got != "" {
		c.Errorf("claim %s was given node %s", claim.Name, got)
	}
}

// settle waits until the binder has dealt with everything made so far.
func (c *cluster) settle() { c.awaitRescue(c.placed(c.claim(c.name))) }

func TestClaimOfAPodWithANodeNameIsRescued(t *testing.T) {
	c := newCluster(t)
	c.start()
	claim := c.claim(c.name)
	pod := c.pod(c.name, using(claim))
	c.awaitRescue(claim)
	c.api.AwaitEvent(t, pod, ReasonRescued, claim.Name)
}

func TestClaimIsRescuedOnceAnotherSchedulerBindsItsPod(t *testing.T) {
	c := newCluster(t)
	binder := c.start()
	claim := c.claim(c.name)
	pod := c.pod("", using(claim))
	c.settle()
	if _, watched, _ := binder.pods.GetStore().Get(pod); watched || c.selected(claim) != "" {
		t.Fatal("took an interest in a pod that has no node")
	}
	c.check(c.core.Pods(pod.Namespace).Bind(t.Context(), &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: corev1.ObjectReference{Name: c.name},
	}, metav1.CreateOptions{}))
	c.awaitRescue(claim)
}

func TestEphemeralClaimIsRescuedOnlyForItsOwner(t *testing.T) {
	c := newCluster(t)
	c.start()
	ephemeral := func(owned bool) *corev1.PersistentVolumeClaim {
		pod := c.pod(c.name, corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{
			VolumeClaimTemplate: &corev1.PersistentVolumeClaimTemplate{Spec: claimSpec(c.name)},
		}})
		return c.claim(c.name, func(claim *corev1.PersistentVolumeClaim) {
			claim.Name = pod.Name + "-data"
			if owned {
				claim.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod"))}
			}
		})
	}
	namesake := ephemeral(false)
	c.awaitRescue(ephemeral(true))
	if c.selected(namesake) != "" {
		t.Error("rescued a claim that the pod does not own")
	}
}

func TestOtherClaimsAreLeftAlone(t *testing.T) {
	c := newCluster(t)
	claims := map[string]*corev1.PersistentVolumeClaim{
		"chosen by the scheduler": c.claim(c.name, func(claim *corev1.PersistentVolumeClaim) {
			claim.Annotations = map[string]string{selectedNode: "other"}
		}),
		"bound":             c.claim(c.name, func(claim *corev1.PersistentVolumeClaim) { claim.Spec.VolumeName = "pv" }),
		"of another driver": c.claim(c.class(func(class *storagev1.StorageClass) { class.Provisioner = "other.example.com" })),
		"immediate":         c.claim(c.class(func(class *storagev1.StorageClass) { class.VolumeBindingMode = nil })),
		"without its class": c.claim(c.name + "-late"),
	}
	for _, claim := range claims {
		c.placed(claim)
	}
	c.start()
	c.settle()
	for kind, claim := range claims {
		if got := c.selected(claim); got != claim.Annotations[selectedNode] || len(c.api.Events(t, claim)) > 0 {
			t.Errorf("a claim that is %s got node %q or an event", kind, got)
		}
	}
	c.class(func(class *storagev1.StorageClass) { class.Name = c.name + "-late" })
	c.awaitRescue(claims["without its class"])
}

func TestChoiceMadeMeanwhileIsNotOverwritten(t *testing.T) {
	c := newCluster(t)
	r := &rescuer{Binder: c.start()}
	seen := c.claim(c.name)
	c.annotate(seen, `"other"`)
	class := &storagev1.StorageClass{Provisioner: c.driver}
	err := r.rescue(t.Context(), stranded{seen, class, &placedPod{node: c.name}})
	if got := c.selected(seen); !apierrors.IsConflict(err) || got != "other" {
		t.Errorf("got %v, and node %q", err, got)
	}
}

func (c *cluster) annotate(claim *corev1.PersistentVolumeClaim, value string) {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%s}}}`, selectedNode, value)
	_, err := c.core.PersistentVolumeClaims(claim.Namespace).Patch(c.Context(), claim.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	c.check(err)
}

func TestClassThatForbidsTheNodeGivesOnlyAnEvent(t *testing.T) {
	c := newCluster(t)
	c.driver = "disk.csi.azure.com"
	c.start()
	for zone, allowed := range map[string]bool{"zone-1": true, "zone-2": false} {
		for _, class := range []string{
			c.class(func(class *storagev1.StorageClass) {
				class.AllowedTopologies = []corev1.TopologySelectorTerm{{
					MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: zoneLabel, Values: []string{"zone-9", zone}}},
				}}
			}),
			c.class(func(class *storagev1.StorageClass) {
				class.Provisioner, class.Parameters = "kubernetes.io/azure-disk", map[string]string{"zone": zone}
			}),
		} {
			if claim := c.placed(c.claim(class)); allowed {
				c.awaitRescue(claim)
			} else {
				c.awaitRefusal(claim, "allowedTopologies of StorageClass "+class)
			}
		}
	}
}

func TestWaitingStaticPVGivesOnlyAnEvent(t *testing.T) {
	c := newCluster(t)
	static := func(reserved *corev1.ObjectReference) *corev1.PersistentVolume {
		pv := apiserver.Create(t, c.core.PersistentVolumes(), &corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: apiserver.UniqueName("pv")},
			Spec: corev1.PersistentVolumeSpec{
				StorageClassName: c.name, Capacity: oneGiB, AccessModes: readWriteOnce, ClaimRef: reserved,
				PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: c.driver, VolumeHandle: "disk"}},
			},
		})
		pv.Status.Phase = corev1.VolumeAvailable
		pv, err := c.core.PersistentVolumes().UpdateStatus(t.Context(), pv, metav1.UpdateOptions{})
		c.check(err)
		return pv
	}
	matched, expected := c.placed(c.claim(c.name)), c.placed(c.claim(c.name))
	free, reserved := static(nil), static(&corev1.ObjectReference{Namespace: expected.Namespace, Name: expected.Name})
	selecting := c.placed(c.claim(c.name, func(claim *corev1.PersistentVolumeClaim) {
		claim.Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"data": "orders"}}
	}))
	c.start()
	c.awaitRefusal(matched, free.Name+" matches")
	c.awaitRefusal(expected, reserved.Name+" is reserved")
	c.awaitRefusal(selecting, "has a selector")

	c.check(c.core.PersistentVolumes().Delete(t.Context(), free.Name, metav1.DeleteOptions{}))
	c.awaitRescue(matched)
}

func TestChoiceThatWasTakenBackIsRepeatedOnlyLater(t *testing.T) {
	c := newCluster(t)
	c.start()
	claim := c.claim(c.name)
	began := time.Now()
	c.awaitRescue(c.placed(claim))
	c.annotate(claim, "null")
	testenv.Eventually(t, func() error {
		if c.selected(claim) == "" {
			return fmt.Errorf("claim %s has no node", claim.Name)
		}
		return nil
	})
	if took := time.Since(began); took < chooseAgainFirst {
		t.Errorf("chose again after %v", took)
	}
	c.api.AwaitEvent(t, claim, ReasonRescued, "could not make the volume there")
}

func TestWaitGrowsWithEachChoice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		made := time.Now()
		time.Sleep(time.Second)
		for times, want := range []time.Duration{0, 9 * time.Second, 19 * time.Second, 39 * time.Second} {
			if got := (choice{times: times, last: made}).wait(); got != want {
				t.Errorf("after %d choices: %v, want %v", times, got, want)
			}
		}
	})
}
