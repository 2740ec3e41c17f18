package attacher

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"

	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

func (c *cluster) leaseHolder() string {
	name := "external-attacher-leader-" + strings.ReplaceAll(c.driver, ".", "-")
	lease, err := c.client.CoordinationV1().Leases(metav1.NamespaceDefault).Get(c.Context(), name, metav1.GetOptions{})
	c.check(err)
	return *lease.Spec.HolderIdentity
}

func TestLeaseFollowsTheReadyDriver(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	name := c.ask(c.createPV("disk"))
	standby := c.start(func(r *replica) { r.ready.Store(false) })
	c.until("the standby's warm cache", func() bool { return standby.metric("berth_attacher_backlog", "attach") == 1 })

	active := c.start(func(r *replica) { r.onPublish = waitFor(nil) })
	c.until("the Publish", func() bool { return len(active.published()) == 1 })
	if len(standby.published()) > 0 || standby.metric("berth_attacher_leader") != 0 || active.metric("berth_attacher_leader") != 1 {
		t.Fatal("the standby leads")
	}

	// The active controller restarts as a standby, in the middle of an attach.
	active.ready.Store(false)
	c.until("the release", func() bool { return c.leaseHolder() == "" })
	standby.ready.Store(true)
	c.awaitAttached(name)

	standby.stop()
	if holder := c.leaseHolder(); holder != "" {
		t.Errorf("%s holds the Lease after its shutdown", holder)
	}
	active.ready.Store(true)
	c.withdraw(name)
	c.awaitGone(name)
}

func TestAnOldCopyIsNeverActedOn(t *testing.T) {
	c := newCluster(t)
	r := c.serve()
	r.options.Driver = c.driver
	driver, err := dial(r.options.Address, time.Minute)
	c.check(err)
	defer driver.close()
	a := &attacher{Options: r.options, driver: driver}
	c.check(a.prepare())
	controller := newController(a, abilities{}, &record.FakeRecorder{})

	// The informers are not started: their caches hold only what is put there.
	c.register("vm-1")
	csiNode, err := c.client.StorageV1().CSINodes().Get(t.Context(), c.node, metav1.GetOptions{})
	c.check(err)
	pv := c.pv(c.createPV("disk"))
	c.check(a.caches.factory.Storage().V1().CSINodes().Informer().GetStore().Add(csiNode))
	c.check(a.caches.factory.Core().V1().PersistentVolumes().Informer().GetStore().Add(pv))
	unrecorded := c.attachment(c.ask(pv.Name))
	recorded := unrecorded.DeepCopy()
	recorded.Finalizers = []string{c.stockFinalizer()}
	recorded.Annotations = map[string]string{stockAnnotation: "vm-1", a.caches.volumeIDAnnotation: "disk"}
	deleting := recorded.DeepCopy()
	deleting.DeletionTimestamp = new(metav1.Now())

	c.withdraw(unrecorded.Name)
	c.ask(pv.Name, func(va *storagev1.VolumeAttachment) { va.Name, va.Finalizers = unrecorded.Name, recorded.Finalizers })
	for _, old := range []*storagev1.VolumeAttachment{unrecorded, recorded, deleting} {
		c.check(a.caches.index.Update(old))
		op, _ := a.caches.due(old)
		lane := newLane(1)
		lane.slots <- struct{}{}
		controller.try(t.Context(), attempt{&job{task: taskFor(old, op)}, lane})
	}
	if len(r.published())+len(r.unpublished()) > 0 {
		t.Errorf("published %v and unpublished %v for an object that is gone", r.published(), r.unpublished())
	}
}

func TestWrongDriverIsRefusedAtOnce(t *testing.T) {
	for text, adjust := range map[string]func(*replica){
		"not other.example.com":   func(r *replica) { r.options.Driver = "other.example.com" },
		"does not attach volumes": func(r *replica) { r.capabilities = nil },
	} {
		t.Run(text, func(t *testing.T) {
			r := newCluster(t).serve(adjust)
			if err := Run(t.Context(), r.options); err == nil || !strings.Contains(err.Error(), text) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestAddressMustBeASocket(t *testing.T) {
	for _, address := range []string{"", "unix://", "tcp://127.0.0.1:1"} {
		if err := Run(t.Context(), Options{Address: address}); err == nil || !strings.Contains(err.Error(), "--csi-address") {
			t.Errorf("%q gave %v", address, err)
		}
	}
}

func TestClaimRescueRunsOnlyWhenOn(t *testing.T) {
	c := newCluster(t)
	c.register("vm-1")
	apiserver.Create(t, c.client.CoreV1().Nodes(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: c.node}})
	apiserver.Create(t, c.client.StorageV1().StorageClasses(), &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: c.driver}, Provisioner: c.driver, VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	})
	claim, volume := c.createClaim(c.driver)
	c.createPod(volume)
	selected := func() bool {
		claim, err := c.client.CoreV1().PersistentVolumeClaims(claim.Namespace).Get(t.Context(), claim.Name, metav1.GetOptions{})
		c.check(err)
		return claim.Annotations["volume.kubernetes.io/selected-node"] == c.node
	}

	off := c.start()
	c.awaitAttached(c.ask(c.createPV("disk")))
	off.stop()
	if selected() {
		t.Fatal("rescued a claim with claim rescue off")
	}
	c.start(func(r *replica) { r.options.ClaimRescue = true })
	c.until("the rescue", selected)
}
