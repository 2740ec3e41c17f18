package registrar_test

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/internal/registrar"
	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

const (
	driver = "csi.vsphere.vmware.com"
	vmUUID = "421c7e09-5a33-b1d4-8e60-2f91c70a445b"
)

func TestMain(m *testing.M) { apiserver.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// register plays kubelet's part.
func register(t *testing.T, socket, refusal string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		connection, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
		must(t, err)
		defer connection.Close()
		client := registration.NewRegistrationClient(connection)
		info, err := client.GetInfo(t.Context(), &registration.InfoRequest{})
		if err != nil {
			return err
		}
		if info.GetName() != driver || info.GetType() != registration.CSIPlugin || info.GetEndpoint() != "/plugins/csi.sock" {
			t.Fatalf("got %v", info)
		}
		_, err = client.NotifyRegistrationStatus(t.Context(), &registration.RegistrationStatus{PluginRegistered: refusal == "", Error: refusal})
		return err
	})
}

func TestSocketIsMadeAgainWhenRemovedOrWhenTheAnswerChanges(t *testing.T) {
	dir, err := os.MkdirTemp("", "kubelet") // A socket's path must be short.
	must(t, err)
	defer os.RemoveAll(dir)
	socket, changed := filepath.Join(dir, "plugins_registry", driver+"-reg.sock"), make(chan struct{})
	r := registrar.New(registrar.Options{Driver: driver, KubeletDir: dir, Socket: "/plugins/csi.sock", Changed: changed, Logger: slog.New(slog.DiscardHandler)})
	ctx, stop := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- r.Run(ctx) }()

	register(t, socket, "topology value collision")
	if err := r.Health(); err == nil || !strings.Contains(err.Error(), "topology value collision") {
		t.Errorf("health is %v", err)
	}
	// A kubelet that has restarted finds the same socket.
	register(t, socket, "")
	must(t, errors.Join(r.Health(), os.RemoveAll(filepath.Dir(socket))))
	register(t, socket, "")

	// The link keeps the old socket's inode from being reused.
	must(t, os.Link(socket, filepath.Join(dir, "old")))
	changed <- struct{}{}
	testenv.Eventually(t, func() error {
		if connection, err := net.Dial("unix", filepath.Join(dir, "old")); err == nil {
			return errors.Join(errors.New("the old socket still listens"), connection.Close())
		}
		return nil
	})
	register(t, socket, "")

	stop()
	must(t, <-ended)
	if _, err := os.Lstat(socket); err == nil {
		t.Error("the socket outlived the plugin")
	}
}

func TestNodeReportsItsOwnFactsAndKeepsItsLabels(t *testing.T) {
	const zone, region, rack = "topology.csi.vmware.com/zone", "failure-domain.beta.kubernetes.io/region", "topology.csi.vmware.com/rack"
	core := apiserver.Shared(t).Client.CoreV1()
	vm, err := guest.New(guest.Options{Root: t.TempDir(), Kind: guest.VSphere, UUID: vmUUID})
	must(t, err)
	defer vm.Close()
	inside, err := vsphere.NewGuest(vsphere.GuestOptions{HostRoot: vm.Root()})
	must(t, err)
	informed := registrar.Inform(inside, core, driver, "own")
	go informed.Run(t.Context())

	impatient, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	if _, err := informed.Identify(impatient); cloud.KindOf(err) != cloud.Unavailable {
		t.Fatalf("without a Node, got %v", err)
	}
	reports := func(limit int64, topology cloud.Topology) {
		t.Helper()
		if info, err := informed.Identify(t.Context()); err != nil || info.NodeID != vmUUID || info.Limit != limit || !maps.Equal(info.Topology, topology) {
			t.Fatalf("got %+v, %v", info, err)
		}
	}
	awaitChange := func() {
		t.Helper()
		testenv.Eventually(t, func() error {
			select {
			case <-informed.Changed():
				return nil
			default:
				return errors.New("no change was signalled")
			}
		})
	}
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "own", Labels: map[string]string{zone: "kept", region: "kept", "team": "a"}}}
	annotate := func(facts nodefacts.Facts) {
		node.Annotations = map[string]string{nodefacts.Annotation(driver): facts.Encode()}
	}
	annotate(nodefacts.Facts{VMUUID: "earlier-vm", NodeID: "earlier-vm", Limit: 3, Topology: cloud.Topology{rack: "other"}})
	_, err = core.Nodes().Create(t.Context(), node, metav1.CreateOptions{})
	must(t, err)
	reports(59, cloud.Topology{zone: "kept"})

	// The controller knows the VM by the other byte order.
	annotate(nodefacts.Facts{VMUUID: "swapped", NodeID: vmUUID, Limit: 44, Topology: cloud.Topology{zone: "new", region: "new", rack: "new"}})
	_, err = core.Nodes().Update(t.Context(), node, metav1.UpdateOptions{})
	must(t, err)
	awaitChange()
	reports(44, cloud.Topology{zone: "kept", region: "kept", rack: "new"})

	must(t, core.Nodes().Delete(t.Context(), "own", metav1.DeleteOptions{}))
	_, err = core.Nodes().Create(t.Context(), node, metav1.CreateOptions{})
	must(t, err)
	awaitChange()
}
