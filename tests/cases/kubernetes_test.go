package cases

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
)

func TestRecordedLUNStaysReservedForADiskDetachedByHand(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.Azure(), sim.Options{})
	volumes, vm := l.createMany(2), l.vms[0]
	recorded := l.attach(volumes[0], vm)
	kube := l.withKubernetes()
	kube.join(vm, corev1.ConditionTrue)
	kube.record(volumes[0], vm, recorded)
	must(t, l.cloud.Detach(l.disk(volumes[0]).ID, vm.ID))
	l.restart()

	if slot := l.attach(volumes[1], vm); slot["LUN"] == recorded["LUN"] {
		t.Fatalf("another disk got the recorded LUN %s", slot["LUN"])
	}
	if slot := l.attach(volumes[0], vm); slot["LUN"] != recorded["LUN"] {
		t.Fatalf("came back on LUN %s, not %s", slot["LUN"], recorded["LUN"])
	}
}

func TestStrayDiskIsTakenOnlyFromANodeThatCannotBeUsingIt(t *testing.T) {
	type holder struct {
		refusal                   string
		foreign, off, inUse, kept bool
		ready                     corev1.ConditionStatus
	}
	holders := []holder{
		{ready: corev1.ConditionTrue},
		{ready: corev1.ConditionUnknown, off: true, inUse: true},
		{ready: corev1.ConditionTrue, inUse: true, refusal: "reports it in use"},
		{ready: corev1.ConditionUnknown, refusal: "is not ready"},
		{ready: corev1.ConditionUnknown, off: true, kept: true, refusal: "VolumeAttachment"},
		{foreign: true, off: true, refusal: "not known as a node"},
	}
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{VMs: len(holders) + 1})
		volumes, target, kube := l.createMany(len(holders)), l.vms[len(holders)], l.withKubernetes()
		for n, h := range holders {
			vm := l.vms[n]
			must(t, l.cloud.Attach(l.disk(volumes[n]).ID, vm.ID))
			// Kubernetes may spell the volume otherwise than the request does.
			respelt := rig.Volume{ID: cloud.VolumeID(strings.ToUpper(string(volumes[n].ID)))}
			if h.inUse {
				kube.join(vm, h.ready, respelt)
			} else if !h.foreign {
				kube.join(vm, h.ready)
			}
			if h.kept {
				kube.record(respelt, vm, nil)
			}
			if h.off {
				must(t, l.cloud.SetPower(vm.ID, cloud.PoweredOff))
			}
		}
		l.restart()
		for n, err := range l.attachAll(volumes, target) {
			if refusal := holders[n].refusal; refusal != "" {
				wantError(t, err, codes.FailedPrecondition, l.vms[n].Name, refusal)
				l.wantHolders(volumes[n], l.vms[n])
			} else {
				must(t, err)
				l.wantHolders(volumes[n], target)
			}
		}
	})
}

func TestTaintGoesOnlyOnceCSINodeShowsTheLimitLessForeignDisks(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{Zones: 2})
		vm, claim, kube := l.vms[0], rig.Claim("ours"), l.withKubernetes()
		claim.AccessibilityRequirements = &csi.TopologyRequirement{Requisite: []*csi.Topology{{Segments: vm.Topology}}}
		volume, err := l.Create(l.ctx, claim)
		must(t, err)
		l.addForeignDisks(vm, 1)
		kube.join(vm, corev1.ConditionTrue)
		kube.record(volume, vm, l.attach(volume, vm))
		l.restart()
		taints := func() (keys []string) {
			for _, taint := range kube.node(vm).Spec.Taints {
				keys = append(keys, taint.Key)
			}
			return keys
		}

		var facts nodefacts.Facts
		testenv.Eventually(t, func() error {
			var ok bool
			if facts, ok = nodefacts.Read(kube.node(vm).Annotations, kube.driver); !ok {
				return errors.New("the node has no facts")
			}
			return nil
		})
		if facts.Limit != int64(vm.FreeSlots-1) || facts.VMUUID != vm.UUID || !maps.Equal(facts.Topology, vm.Topology) {
			t.Fatalf("facts are %+v for %+v", facts, vm)
		}
		if !slices.Contains(taints(), nodefacts.StartupTaint(kube.driver)) {
			t.Fatal("the taint went before CSINode showed the limit")
		}

		kube.register(vm, storagev1.CSINodeDriver{
			TopologyKeys: slices.Collect(maps.Keys(facts.Topology)),
			Allocatable:  &storagev1.VolumeNodeResources{Count: new(int32(facts.Limit))},
		})
		testenv.Eventually(t, func() error {
			if left := taints(); slices.Contains(left, nodefacts.StartupTaint(kube.driver)) || !slices.Contains(left, "example.com/other") {
				return fmt.Errorf("taints: %v", left)
			}
			return nil
		})
	})
}

func TestOnlyTheNodeWithoutAVMGetsAnError(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{VMs: 3})
		kube, lost := l.withKubernetes(), l.vms[0]
		must(t, l.cloud.DeleteVM(lost.ID))
		for _, vm := range l.vms {
			kube.join(vm, corev1.ConditionTrue)
		}
		l.restart()

		volumes := l.createMany(3)
		l.attach(volumes[1], l.vms[1])
		l.attach(volumes[2], l.vms[2])
		_, err := l.Attach(l.ctx, volumes[0], lost.NodeID)
		wantError(t, err, codes.NotFound, string(lost.UUID))
		testenv.Eventually(t, func() error {
			events, err := kube.Client.CoreV1().Events("").List(l.ctx, metav1.ListOptions{FieldSelector: "involvedObject.name=" + kube.nodeName(lost)})
			if err != nil || len(events.Items) == 0 || !strings.Contains(events.Items[0].Message, string(lost.UUID)) {
				return fmt.Errorf("no event names the UUID: %v, %w", events, err)
			}
			return nil
		})
	})
}

func TestListSpellsIDsAsKubernetesHasThem(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		volumes, vm, kube := l.createMany(5), l.vms[0], l.withKubernetes()
		static := l.addForeignDisks(vm, 2)[0]
		// These are the node IDs that a take-over finds.
		vm.NodeID = cloud.NodeID(strings.ToUpper(string(vm.NodeID)))
		if kind.Name == "azure" {
			vm.NodeID = cloud.NodeID(vm.Name)
		}
		kube.join(vm, corev1.ConditionTrue)
		slot := l.attach(volumes[0], vm)
		volumes[0].ID = cloud.VolumeID(strings.ToUpper(string(volumes[0].ID)))
		kube.record(volumes[0], vm, slot)
		kube.record(static, vm, nil)
		l.restart()

		want := map[string]string{string(static.ID): string(vm.NodeID), string(volumes[0].ID): string(vm.NodeID)}
		for _, volume := range volumes[1:] {
			want[string(volume.ID)] = ""
		}
		got := map[string]string{}
		for request := (&csi.ListVolumesRequest{MaxEntries: 4}); ; {
			page, err := l.ListVolumes(l.ctx, request)
			must(t, err)
			for _, entry := range page.GetEntries() {
				got[entry.GetVolume().GetVolumeId()] += strings.Join(entry.GetStatus().GetPublishedNodeIds(), ",")
			}
			if request.StartingToken = page.GetNextToken(); request.GetStartingToken() == "" {
				break
			}
		}
		if !maps.Equal(got, want) {
			t.Fatalf("listed %v\nwant   %v", got, want)
		}
	})
}

func TestStandbyStaysAwayFromTheCloudUntilTheLeaderStops(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.VSphere(), sim.Options{})
	kube := l.withKubernetes()
	kube.join(l.vms[0], corev1.ConditionTrue)
	l.restart()

	var calls sim.Calls
	backend, err := l.kind.Open(l.ctx, cloud.Options{
		Config: cloud.ConfigFile(l.cloud.ConfigFile()), Observe: func(cloud.Call) { calls.Record(sim.Call{}) },
	})
	must(t, err)
	ctx, cancel := context.WithCancel(l.ctx)
	var running sync.WaitGroup
	defer func() {
		cancel()
		running.Wait()
		must(t, backend.Close(context.Background()))
	}()
	standby := kube.candidate(ctx, &running, backend, slog.New(slog.DiscardHandler))
	testenv.Eventually(t, func() error {
		if len(standby.Cluster().Nodes()) == 0 {
			return errors.New("the standby's caches are cold")
		}
		return nil
	})
	l.attach(l.create("data"), l.vms[0])
	if standby.IsActive() || calls.Counts().Total() > 0 {
		t.Fatalf("the standby is active, or made %d calls", calls.Counts().Total())
	}
	l.stop()
	testenv.Eventually(t, func() error {
		if !standby.IsActive() || calls.Counts().Total() == 0 {
			return errors.New("the standby has not taken over")
		}
		return nil
	})
}
