package attacher

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

func TestDetachEndsWhenTheNodeAndThePVAreGone(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	first := c.start()
	pv, forced := c.createPV("disk"), c.createPV("forced")
	names := []string{c.awaitAttached(c.ask(pv)).Name, c.awaitAttached(c.ask(forced)).Name}
	first.stop()

	c.unregister()
	_, err := c.client.CoreV1().PersistentVolumes().Patch(t.Context(), forced, types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	c.check(err)
	c.deletePV(forced)
	r := c.start()
	for _, name := range names {
		c.withdraw(name)
		c.awaitGone(name)
	}
	if got := r.unpublished(); !slices.Equal(got, []target{{"disk", "vm-1"}, {"forced", "vm-1"}}) {
		t.Errorf("unpublished %v", got)
	}

	c.node += "-other"
	c.register("vm-2")
	c.awaitAttached(c.ask(pv))
}

func TestAttachWaitsQuietlyForTheNodePlugin(t *testing.T) {
	c := newCluster(t)
	r := c.start()
	name := c.ask(c.createPV("disk"))
	c.until("a failed attempt", func() bool { return r.metric("berth_attacher_errors_total", "Kubernetes") > 0 })
	if va := c.attachment(name); va.Status.AttachError != nil || len(va.Finalizers) > 0 {
		t.Errorf("wrote to the object: %v", va)
	}
	c.register("vm-1")
	c.awaitAttached(name)
}

func TestPassingErrorsAreNotWritten(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	name := c.ask(c.createPV("disk"))
	r := c.start(func(r *replica) {
		r.onPublish = answers(status.Error(codes.Unavailable, "throttled"), status.Error(codes.Aborted, "busy"), nil)
	})
	c.awaitAttached(name)
	if r.writes.Load() != 3 || len(r.published()) != 3 {
		t.Errorf("%d writes and %d publishes, want 3 of each", r.writes.Load(), len(r.published()))
	}
}

func TestTimedOutAttachIsUndoneBeforeAnotherVMIsTried(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	r := c.start(func(r *replica) {
		r.options.Timeout = 2 * time.Second
		r.onPublish = func(ctx context.Context, to target) error {
			if to.nodeID == "vm-1" {
				<-ctx.Done()
			}
			return ctx.Err()
		}
	})
	name := c.ask(c.createPV("disk"))
	c.until("the Publish", func() bool { return len(r.published()) > 0 })
	c.register("vm-2")
	if got := c.awaitAttached(name).Annotations[stockAnnotation]; got != "vm-2" {
		t.Errorf("recorded %q", got)
	}
	if got := slices.Compact(r.unpublished()); !slices.Equal(got, []target{{"disk", "vm-1"}}) {
		t.Errorf("unpublished %v", got)
	}
}

func TestFailedAttachIsStillDetached(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	r := c.start(func(r *replica) { r.onPublish = answers(status.Error(codes.Internal, "it may have landed")) })
	name := c.ask(c.createPV("disk"))
	c.awaitAttachError(name, "it may have landed")
	c.withdraw(name)
	c.awaitGone(name)
	if got := r.unpublished(); !slices.Equal(got, []target{{"disk", "vm-1"}}) {
		t.Errorf("unpublished %v", got)
	}
}

func (c *cluster) createPod(volume corev1.VolumeSource) *corev1.Pod {
	return apiserver.Create(c, c.client.CoreV1().Pods(metav1.NamespaceDefault), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: apiserver.UniqueName("pod")},
		Spec: corev1.PodSpec{
			NodeName: c.node, Containers: []corev1.Container{{Name: "app", Image: "app"}},
			Volumes: []corev1.Volume{{Name: "data", VolumeSource: volume}},
		},
	})
}

func (c *cluster) createClaim(class string) (*corev1.PersistentVolumeClaim, corev1.VolumeSource) {
	claim := apiserver.Create(c, c.client.CoreV1().PersistentVolumeClaims(metav1.NamespaceDefault), &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{Name: apiserver.UniqueName("claim")},
		Spec: corev1.PersistentVolumeClaimSpec{
			StorageClassName: &class, Resources: corev1.VolumeResourceRequirements{Requests: oneGiB},
			AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		},
	})
	return claim, corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
}

func TestLastingErrorsReachTheObjectTheClaimAndThePod(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	claim, volume := c.createClaim("")
	pod, bystander := c.createPod(volume), c.createPod(corev1.VolumeSource{})
	pv := c.createPV("disk", func(pv *corev1.PersistentVolume) {
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
	})
	mended := make(chan struct{})
	r := c.start(func(r *replica) {
		r.onPublish = func(context.Context, target) error {
			select {
			case <-mended:
				return nil
			default:
				return status.Error(codes.FailedPrecondition, "disk is held by vm-9: "+strings.Repeat("é", 3000)+"; detach it there")
			}
		}
		r.onUnpublish = answers(status.Error(codes.NotFound, "snapshot nightly blocks it"))
	})
	name := c.ask(pv)
	failure := c.awaitAttachError(name, "FailedPrecondition: disk is held by vm-9")
	if !strings.HasSuffix(failure.Message, "detach it there") || *failure.ErrorCode != int32(codes.FailedPrecondition) {
		t.Errorf("the error is %v", failure)
	}
	c.api.AwaitEvent(t, claim, ReasonAttachFailed, "held by vm-9")
	c.api.AwaitEvent(t, pod, ReasonAttachFailed, "detach it there")
	c.until("retries", func() bool { return len(r.published()) > 2 })
	if again := c.attachment(name).Status.AttachError; !again.Time.Equal(&failure.Time) {
		t.Error("wrote the same error again")
	}

	close(mended)
	if va := c.awaitAttached(name); va.Status.AttachError != nil {
		t.Errorf("the error stayed: %v", va.Status.AttachError)
	}
	c.withdraw(name)
	va := c.await(name, func(s storagev1.VolumeAttachmentStatus) bool { return s.DetachError != nil })
	if !va.Status.Attached || va.Status.DetachError.ErrorCode != nil {
		t.Errorf("after a failed detach: %v", &va.Status)
	}
	c.api.AwaitEvent(t, pod, ReasonDetachFailed, "snapshot nightly")
	if events := c.api.Events(t, bystander); len(events) > 0 {
		t.Errorf("a pod without the volume got %v", events)
	}
}

func TestErrorOfAnInlineVolumeReachesItsPod(t *testing.T) {
	c := newCluster(t)
	c.driver = "disk.csi.azure.com"
	c.register("vm-1")
	const uri = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d"
	pod := c.createPod(corev1.VolumeSource{AzureDisk: &corev1.AzureDiskVolumeSource{DiskName: "d", DataDiskURI: uri, Kind: new(corev1.AzureManagedDisk)}})
	c.start(func(r *replica) { r.onPublish = answers(status.Error(codes.NotFound, "no such disk")) })
	c.ask("", func(va *storagev1.VolumeAttachment) {
		va.Spec.Source = storagev1.VolumeAttachmentSource{InlineVolumeSpec: new(c.volumeSpec(uri))}
	})
	c.api.AwaitEvent(t, pod, ReasonAttachFailed, "no such disk")
}

func TestCodeEightMeansAFullNodeOnly(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	detached := make(chan struct{})
	r := c.start(func(r *replica) {
		r.onPublish, r.onUnpublish = answers(nil, status.Error(codes.ResourceExhausted, "no free slot")), waitFor(detached)
	})
	leaving := c.awaitAttached(c.ask(c.createPV("leaving"))).Name
	c.withdraw(leaving)
	c.until("the Unpublish", func() bool { return len(r.unpublished()) > 0 })
	name := c.ask(c.createPV("arriving"))
	c.until("a retry", func() bool { return len(r.published()) > 2 })
	if failure := c.attachment(name).Status.AttachError; failure != nil {
		t.Errorf("called the node full while a slot was being freed: %v", failure)
	}
	close(detached)
	if got := *c.awaitAttachError(name, "no free slot").ErrorCode; got != 8 {
		t.Errorf("a full node has code %d", got)
	}

	// gRPC uses the same code for a message that is too large.
	secret := apiserver.Create(t, c.client.CoreV1().Secrets(metav1.NamespaceDefault), &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: c.node}, Data: map[string][]byte{"key": make([]byte, corev1.MaxSecretSize)},
	})
	large := c.ask(c.createPV("large", func(pv *corev1.PersistentVolume) {
		pv.Spec.CSI.ControllerPublishSecretRef = &corev1.SecretReference{Namespace: secret.Namespace, Name: secret.Name}
	}))
	if got := *c.awaitAttachError(large, "larger than max").ErrorCode; got == 8 {
		t.Error("a large message was reported as a full node")
	}
}

func TestStuckCallsHoldUpNoOthers(t *testing.T) {
	const burst = 12
	c := newCluster(t)
	c.register("vm-1")
	attached := make(chan struct{})
	r := c.start(func(r *replica) {
		r.options.Config.QPS, r.options.Config.Burst = 20, 1000 // Two slots a lane.
		r.onPublish, r.onUnpublish = waitFor(attached), waitFor(nil)
	})
	var names []string
	for i := range burst {
		names = append(names, c.ask(c.createPV(fmt.Sprint("disk-", i))))
	}
	c.until("the whole batch at the driver", func() bool { return len(r.published()) == burst })
	close(attached)
	for _, name := range names {
		c.withdraw(c.awaitAttached(name).Name)
	}
	c.until("every detach at the driver", func() bool { return len(r.unpublished()) == burst })
	c.awaitAttached(c.ask(c.createPV("late")))
}
