package attacher

import (
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

// The stock attacher's names are spelled out, so that a change to ours fails.
const stockAnnotation = "csi.alpha.kubernetes.io/node-id"

func (c *cluster) stockFinalizer() string {
	return "external-attacher/" + strings.ReplaceAll(c.driver, ".", "-")
}

func TestLeavesWhatTheStockAttacherWouldInThreeWrites(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	pv := c.createPV("disk", func(pv *corev1.PersistentVolume) { pv.Finalizers = []string{"example.com/other"} })
	name := c.ask(pv)
	gate := make(chan struct{})
	r := c.start(func(r *replica) { r.onPublish = waitFor(gate) })

	c.until("the Publish", func() bool { return len(r.published()) == 1 })
	va := c.attachment(name)
	if !slices.Equal(va.Finalizers, []string{c.stockFinalizer()}) || va.Annotations[stockAnnotation] != "vm-1" || va.Status.Attached {
		t.Errorf("during the Publish: %v", va)
	}
	if got := slices.Sorted(slices.Values(c.pv(pv).Finalizers)); !slices.Equal(got, []string{"example.com/other", c.stockFinalizer()}) {
		t.Errorf("the PV has finalizers %v", got)
	}
	if got := r.metric("berth_attacher_backlog", "attach"); got != 1 {
		t.Errorf("the backlog is %v", got)
	}
	close(gate)
	if got := c.awaitAttached(name).Status.AttachmentMetadata; !maps.Equal(got, map[string]string{"LUN": "1"}) {
		t.Errorf("the metadata is %v", got)
	}
	c.withdraw(name)
	c.awaitGone(name)
	r.stop()
	if r.writes.Load() != 3+1 || len(r.published()) != 1 || !slices.Equal(r.unpublished(), []target{{"disk", "vm-1"}}) {
		t.Errorf("%d writes, %d publishes, unpublished %v", r.writes.Load(), len(r.published()), r.unpublished())
	}
	if !slices.Contains(c.pv(pv).Finalizers, c.stockFinalizer()) {
		t.Error("the PV lost its finalizer at the detach")
	}
}

func TestTakesOverFromTheStockAttacher(t *testing.T) {
	c := newCluster(t)
	c.register("new-style-id")
	pv := c.createPV("disk", func(pv *corev1.PersistentVolume) { pv.Finalizers = []string{c.stockFinalizer()} })
	name := c.ask(pv, func(va *storagev1.VolumeAttachment) {
		va.Finalizers = []string{c.stockFinalizer(), "example.com/other"}
		va.Annotations = map[string]string{stockAnnotation: "old-style-id"}
	})
	va := c.attachment(name)
	va.Status = storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: map[string]string{"LUN": "7"}}
	va, err := c.client.StorageV1().VolumeAttachments().UpdateStatus(t.Context(), va, metav1.UpdateOptions{})
	c.check(err)
	foreign := c.ask(pv, func(va *storagev1.VolumeAttachment) { va.Spec.Attacher = "other.example.com" })

	r := c.start()
	c.awaitAttached(c.ask(c.createPV("later")))
	if len(r.published()) != 1 || c.attachment(name).ResourceVersion != va.ResourceVersion || len(c.attachment(foreign).Finalizers) > 0 {
		t.Fatalf("touched a settled or a foreign attachment; published %v", r.published())
	}

	c.deletePV(pv)
	c.withdraw(name)
	va = c.await(name, func(s storagev1.VolumeAttachmentStatus) bool { return !s.Attached })
	if !slices.Equal(va.Finalizers, []string{"example.com/other"}) || va.Status.AttachmentMetadata != nil {
		t.Errorf("after the detach: %v", va)
	}
	if got := r.unpublished(); !slices.Equal(got, []target{{"disk", "old-style-id"}}) {
		t.Errorf("unpublished %v", got)
	}
	c.pv(pv) // It stays for as long as a VolumeAttachment names it.
	_, err = c.client.StorageV1().VolumeAttachments().Patch(t.Context(), name, types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`), metav1.PatchOptions{})
	c.check(err)
	c.until("the end of the PV", func() bool {
		_, err := c.client.CoreV1().PersistentVolumes().Get(t.Context(), pv, metav1.GetOptions{})
		return apierrors.IsNotFound(err)
	})
}

func TestRequestFollowsThePVAndTheDriversCapabilities(t *testing.T) {
	for name, able := range map[string]bool{"plain": false, "able": true} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			c.register("vm-1")
			secrets := c.client.CoreV1().Secrets(metav1.NamespaceDefault)
			secret := apiserver.Create(t, secrets, &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: c.node}, StringData: map[string]string{"key": "old"}})
			r := c.start(func(r *replica) {
				r.options.DefaultFSType = "xfs"
				if able {
					r.capabilities = append(r.capabilities, csi.ControllerServiceCapability_RPC_PUBLISH_READONLY, csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER)
				}
			})
			mounted := c.awaitAttached(c.ask(c.createPV("mounted", func(pv *corev1.PersistentVolume) {
				pv.Spec.MountOptions, pv.Spec.CSI.ReadOnly = []string{"noatime"}, true
				pv.Spec.CSI.VolumeAttributes = map[string]string{"cachingMode": "None"}
				pv.Spec.CSI.ControllerPublishSecretRef = &corev1.SecretReference{Namespace: secret.Namespace, Name: secret.Name}
			})))
			c.awaitAttached(c.ask(c.createPV("raw", func(pv *corev1.PersistentVolume) {
				pv.Spec.VolumeMode, pv.Spec.AccessModes[0] = new(corev1.PersistentVolumeBlock), corev1.ReadWriteMany
			})))

			mode := csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER
			if able {
				mode = csi.VolumeCapability_AccessMode_SINGLE_NODE_MULTI_WRITER
			}
			want := []*csi.ControllerPublishVolumeRequest{{
				VolumeId: "mounted", NodeId: "vm-1", Readonly: able,
				Secrets: map[string]string{"key": "old"}, VolumeContext: map[string]string{"cachingMode": "None"},
				VolumeCapability: &csi.VolumeCapability{
					AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
					AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: "xfs", MountFlags: []string{"noatime"}}},
				},
			}, {
				VolumeId: "raw", NodeId: "vm-1",
				VolumeCapability: &csi.VolumeCapability{
					AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_MULTI_NODE_MULTI_WRITER},
					AccessType: &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}},
				},
			}}
			if got := r.published(); !slices.EqualFunc(got, want, func(a, b *csi.ControllerPublishVolumeRequest) bool { return proto.Equal(a, b) }) {
				t.Errorf("got %v\nwant %v", got, want)
			}

			secret.StringData = map[string]string{"key": "rotated"}
			_, err := secrets.Update(t.Context(), secret, metav1.UpdateOptions{})
			c.check(err)
			c.withdraw(mounted.Name)
			c.awaitGone(mounted.Name)
			r.locked(func() {
				if got := r.unpublishes[0].GetSecrets()["key"]; got != "rotated" {
					t.Errorf("the detach had the secret %q", got)
				}
			})
		})
	}
}

func TestServesInTreeAndInlineVolumes(t *testing.T) {
	c := newCluster(t)
	c.driver = "csi.vsphere.vmware.com"
	c.register("vm-1")
	r := c.start()
	inTree := func(path, migratedTo string) string {
		return c.createPV("", func(pv *corev1.PersistentVolume) {
			pv.Annotations = map[string]string{"pv.kubernetes.io/migrated-to": migratedTo}
			pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "default", Name: "claim"}
			pv.Spec.PersistentVolumeSource = corev1.PersistentVolumeSource{VsphereVolume: &corev1.VsphereVirtualDiskVolumeSource{VolumePath: path}}
		})
	}
	migrated, handedBack := inTree("[ds 1] a.vmdk", c.driver), inTree("[ds 1] b.vmdk", "")
	inline := c.ask("", func(va *storagev1.VolumeAttachment) {
		va.Spec.Source = storagev1.VolumeAttachmentSource{InlineVolumeSpec: new(c.volumeSpec("[ds 1] c.vmdk"))}
	})
	for _, name := range []string{c.ask(migrated), c.ask(handedBack), inline} {
		c.awaitAttached(name)
		c.withdraw(name)
		c.awaitGone(name)
	}
	if got, want := r.unpublished(), []target{{"[ds 1] a.vmdk", "vm-1"}, {"[ds 1] b.vmdk", "vm-1"}, {"[ds 1] c.vmdk", "vm-1"}}; !slices.Equal(got, want) {
		t.Errorf("unpublished %v", got)
	}
	c.until("the release of the PV that is not migrated", func() bool { return len(c.pv(handedBack).Finalizers) == 0 })
	if got := c.pv(migrated).Finalizers; !slices.Equal(got, []string{"external-attacher/csi-vsphere-vmware-com"}) {
		t.Errorf("the migrated PV has finalizers %v", got)
	}
}

func TestRefusesVolumesThatCannotBeAttached(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	deleted := c.createPV("deleted", func(pv *corev1.PersistentVolume) { pv.Finalizers = []string{"example.com/other"} })
	c.deletePV(deleted)
	r := c.start()
	for text, pv := range map[string]string{
		"is being deleted": deleted,
		"access modes": c.createPV("mixed", func(pv *corev1.PersistentVolume) {
			pv.Spec.AccessModes = append(pv.Spec.AccessModes, corev1.ReadOnlyMany)
		}),
		"another driver": c.createPV("foreign", func(pv *corev1.PersistentVolume) { pv.Spec.CSI.Driver = "other.example.com" }),
		"Secret default/absent": c.createPV("locked", func(pv *corev1.PersistentVolume) {
			pv.Spec.CSI.ControllerPublishSecretRef = &corev1.SecretReference{Namespace: "default", Name: "absent"}
		}),
	} {
		name := c.ask(pv)
		if failure := c.awaitAttachError(name, text); failure.ErrorCode != nil {
			t.Errorf("%q has code %d, but is not from the driver", text, *failure.ErrorCode)
		}
		c.withdraw(name)
		c.awaitGone(name)
	}
	if len(r.published())+len(r.unpublished()) > 0 {
		t.Errorf("called the driver: %v, %v", r.published(), r.unpublished())
	}
}

func TestAttachesAgainWhatTheDriverNoLongerLists(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	r := c.start(func(r *replica) {
		r.options.ResyncPeriod = 50 * time.Millisecond
		r.capabilities = append(r.capabilities, csi.ControllerServiceCapability_RPC_LIST_VOLUMES, csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES)
	})
	c.awaitAttached(c.ask(c.createPV("a")))
	lost := c.awaitAttached(c.ask(c.createPV("b"))).Name
	awaitLists := func() {
		var before int
		r.locked(func() { before = r.lists })
		c.until("further lists", func() (enough bool) { r.locked(func() { enough = r.lists > before+2 }); return enough })
	}
	r.locked(func() { r.holders["a"] = "VM-1" })
	awaitLists()
	if got := r.published(); len(got) != 2 {
		t.Fatalf("published a listed volume again: %v", got)
	}

	r.locked(func() { delete(r.holders, "b") })
	c.await(lost, func(s storagev1.VolumeAttachmentStatus) bool { return s.AttachmentMetadata["LUN"] != "2" })

	// The node's name passes to a new VM, which has none of the disks.
	c.register("vm-2")
	c.until("the new record", func() bool { return c.attachment(lost).Annotations[stockAnnotation] == "vm-2" })
	if got := r.unpublished(); len(got) > 0 {
		t.Errorf("detached volumes that are wanted: %v", got)
	}
}
