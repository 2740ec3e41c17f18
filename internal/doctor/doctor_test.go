package doctor_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/berth-csi/berth/internal/doctor"
	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/clouds"
	vspheresim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

// addVM adds a VM in the zone of node-1.
func (w *world) addVM(name string) sim.VM {
	if vCenter, ok := w.sim.(*vspheresim.Cloud); ok {
		return must(vCenter.AddVM(vspheresim.VMSpec{Name: name, ESXHost: vCenter.ESXHost(w.vms[0].ID)}))
	}
	return must(w.sim.(*azuresim.Cloud).AddVM(azuresim.VMSpec{Name: name, Zone: "1"}))
}

func decode(text string) (decoded doctor.Report) {
	if err := json.Unmarshal([]byte(text), &decoded); err != nil {
		panic(err)
	}
	return decoded
}

func TestAWrongPasswordCostsOneLogin(t *testing.T) {
	onBothClouds(t, func(w *world) {
		for i := range 20 {
			name := fmt.Sprint("more-", i)
			w.addNode(name, w.addVM(name))
		}
		w.addWaitingPod("db", w.vms[0])
		w.addClass("typo", "parameters: {colour: red}")
		w.sim.(interface{ SetPassword(string) }).SetPassword("rotated-without-telling")

		logins := 0
		for name, command := range map[string]func() report{
			"doctor":  func() report { return w.doctor().expectProblems(2).expect(doctor.Problem, doctor.CheckClass, "colour") },
			"nodes":   func() report { return w.nodes().expectProblems(1) },
			"volumes": func() report { return w.volumes(true).expectProblems(1) },
			"explain": func() report { return w.explain("pod/db").expectProblems(1) },
		} {
			command().expect(doctor.Problem, doctor.CheckCloudAccess, byCloud(w, "FIX set aadClientSecret", "FIX correct the user or password")).expectSkipped("VMs, disks")
			if vCenter, ok := w.sim.(*vspheresim.Cloud); ok {
				if logins++; vCenter.FailedLogins() != logins {
					w.Errorf("after %s, %d commands have made %d refused logins", name, logins, vCenter.FailedLogins())
				}
			} else if tries := w.sim.Calls().Counts().Where(func(call sim.Call) bool { return strings.Contains(strings.ToLower(call.Method), "token") }); tries != 1 {
				w.Errorf("%s asked for %d tokens: %v", name, tries, w.sim.Calls().Counts())
			}
		}
	})
}

func TestAMissingPrivilegeIsNamed(t *testing.T) {
	onBothClouds(t, func(w *world) {
		w.addWaitingPod("db", w.vms[0])
		privilege := byCloud(w, "Microsoft.Compute/disks/write", "VirtualMachine.Config.AddExistingDisk")
		if vCenter, ok := w.sim.(*vspheresim.Cloud); ok {
			vCenter.SetPrivilege(privilege, false)
		} else {
			w.sim.(*azuresim.Cloud).SetRole("*", "!"+privilege)
		}
		w.doctor().expectOnly(doctor.CheckCloudAccess, privilege, "FIX add")
		w.explain("pod/db").expectEnd("slot", doctor.LinkBroken).expectOnly(doctor.CheckCloudAccess, privilege)
	})
}

func TestABadConfigOrCertificateIsOneFinding(t *testing.T) {
	onBothClouds(t, func(w *world) {
		w.editConfig(byCloud(w, `"caFile"`, `ca-file.*`), byCloud(w, `"other"`, ""))
		w.doctor().expectOnly(doctor.CheckCloudAccess, "certificate", byCloud(w, "FIX set caFile", "FIX set ca-file"))
		w.editConfig(`(?s).+`, "[{ not a config")
		w.doctor().expectOnly(doctor.CheckCloudConfig, "Secret kube-system/cloud").expectSkipped("VMs, disks")
		w.remove(corev1.SchemeGroupVersion.WithKind("Secret"), installNamespace, "cloud")
		w.doctor().expectOnly(doctor.CheckCloudConfig, "Secret kube-system/cloud", "not found")
	})
}

func TestWithoutTheCloudTheKubernetesHalfIsDone(t *testing.T) {
	onBothClouds(t, func(w *world) {
		w.addRunningPod("db", w.vms[0])
		w.remove(podKind, installNamespace, "plugin-node-2")
		w.remove(csiNodeKind, "", "node-2")
		w.must(w.backend.Close(w.ctx))
		w.sim.Faults().Inject(sim.Fault{Kind: sim.ServerError})

		w.doctor().expectOnly(doctor.CheckNodePlugin, "node-2").expectSkipped("VMs, disks", "kubectl -n kube-system exec deploy/berth-controller")
		w.explain("pod/db").expectProblems(0).expectEnd("mount", doctor.LinkOK)
		w.addClaim("new", "fast")
		w.explain("pvc/new").expectProblems(0).expectSkipped("VMs, disks")
		rows := w.volumes(false).expectProblems(0).Volumes
		if len(rows) != 1 || rows[0].State != doctor.VolumeUnknown || rows[0].Holders[0].Node != "node-1" || rows[0].Bytes != gib {
			w.Errorf("got %+v", rows)
		}
		// A config that was named is expected to work from here.
		w.options.ConfigFile = w.sim.ConfigFile()
		w.doctor().expect(doctor.Problem, doctor.CheckCloudAccess, "cloud login")
	})
}

func TestTheIdentityOfThePodIsNotTriedElsewhere(t *testing.T) {
	w := healthyWorld(t, clouds.Azure())
	w.editConfig(`^\{`, `{"useManagedIdentityExtension": true,`)
	w.options.Open = func(context.Context, doctor.Connection) (cloud.Backend, error) {
		t.Error("the back end was opened")
		return nil, os.ErrInvalid
	}
	w.doctor().expectProblems(0).expectSkipped("identity", "exec deploy/berth-controller")
}

func TestTheControllersOwnRightsAreEnough(t *testing.T) {
	onBothClouds(t, func(w *world) {
		w.addRunningPod("db", w.vms[0])
		w.options.API = rest.CopyConfig(w.options.API)
		w.options.API.Impersonate.UserName = "system:serviceaccount:kube-system:berth-controller"
		// It may not read the Secret that it has mounted.
		w.doctor().expectProblems(0).expectSkipped("forbidden", "--cloud-config")
		w.options.ConfigFile = w.sim.ConfigFile()
		w.doctor().expectNothing()
		w.volumes(true).expectNothing()
		w.explain("pod/db").expectNothing()

		w.options.API.Impersonate.UserName = "nobody"
		if _, err := doctor.Doctor(w.ctx, w.options); err == nil || !containsAll(err.Error(), "cannot list", "ask for that right") {
			w.Errorf("a user without rights got %v", err)
		}
	})
}

func TestABackEndCannotWriteAndItsFilesAreRemoved(t *testing.T) {
	w := healthyWorld(t, clouds.VSphere())
	scratch, open := t.TempDir(), w.options.Open
	t.Setenv("TMPDIR", scratch)
	w.options.Open = func(ctx context.Context, connection doctor.Connection) (cloud.Backend, error) {
		record := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "record"}}
		_, err := kubernetes.NewForConfigOrDie(connection.API).CoreV1().ConfigMaps(connection.Namespace).Create(ctx, record, metav1.CreateOptions{})
		if err == nil || !strings.Contains(err.Error(), "only reads") {
			t.Errorf("a write gave %v", err)
		}
		if copies := must(filepath.Glob(scratch + "/*/*")); len(copies) != 1 || filepath.Base(copies[0]) != "ca" {
			t.Errorf("want a copy of the CA alone, got %v", copies)
		}
		return open(ctx, connection)
	}
	w.doctor().expectNothing()
	if left := must(os.ReadDir(scratch)); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
	if sessions := w.sim.(*vspheresim.Cloud).Sessions(); sessions > 0 {
		t.Errorf("%d sessions were left open", sessions)
	}
}

func TestBeforeAnInstallItSaysWhatWouldNotBeServed(t *testing.T) {
	for _, kind := range clouds.All() {
		t.Run(kind.Name, func(t *testing.T) {
			w := newWorld(t, kind, sim.Options{VMs: 2})
			if _, err := doctor.Doctor(w.ctx, w.options); err == nil || !strings.Contains(err.Error(), "pass --cloud") {
				t.Errorf("a cluster with no sign of a cloud gave %v", err)
			}
			// One node has no plugin, and one has the official driver's.
			w.addBareNode("node-1", w.vms[0])
			w.addBareNode("node-2", w.vms[1])
			official := w.vms[1]
			official.NodeID = byCloud(w, "node-2", official.NodeID)
			w.register("node-2", official, 8)
			w.doctor().expectProblems(0).expectSkipped("no install", "--cloud-config").expect(doctor.Note, doctor.CheckSnapshotAPI, "volumesnapshots.snapshot.storage.k8s.io")
			w.options.ConfigFile = w.sim.ConfigFile()
			for i, row := range w.nodes().expectNothing().Nodes {
				if row.VM == nil || row.VM.UUID != w.vms[i].UUID {
					t.Errorf("%s has the VM %+v, want %s", row.Name, row.VM, w.vms[i].UUID)
				}
			}

			w.create("{apiVersion: v1, kind: Node, metadata: {name: win, labels: {kubernetes.io/os: windows}}}")
			w.addVolume("other", byCloud[cloud.VolumeID](w, "https://old.blob.example/vhds/a.vhd?sig=TOKEN", "file:0a1b"), "")
			w.create("{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: in-tree}, provisioner: %s, parameters: {%s}}",
				byCloud(w, "kubernetes.io/azure-disk", "kubernetes.io/vsphere-volume"), byCloud(w, "storageaccounttype: Premium_LSR", "diskformat: zeroedthink"))
			w.create("{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: %s, labels: {addonmanager.kubernetes.io/mode: Reconcile}}, spec: {}}", kind.Driver)
			w.addRivalPlugin()
			found := w.doctor().expectProblems(3).
				expect(doctor.Note, doctor.CheckNotServed, "Node win", "Windows").
				expect(doctor.Note, doctor.CheckOtherDriver, "DaemonSet kube-system/official").
				expect(doctor.Problem, doctor.CheckNotServed, "pv-other", byCloud(w, "unmanaged disk", "vSAN file share")).
				expect(doctor.Problem, doctor.CheckClass, "in-tree", byCloud(w, `"Premium_LRS"`, `"zeroedthick"`)).
				expect(doctor.Problem, doctor.CheckOtherDriver, "CSIDriver", "puts it back")
			if strings.Contains(found.json+w.volumes(false).json, "TOKEN") {
				t.Error("the token in a disk's URL is shown")
			}
			w.register("win", sim.VM{NodeID: "win"}, 8)
			w.doctor().expectProblems(4).expect(doctor.Problem, doctor.CheckNotServed, "Node win")
		})
	}
}

func (w *world) addRivalPlugin() {
	w.create(`
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: official, namespace: kube-system}
spec:
  selector: {matchLabels: {app: official}}
  template:
    metadata: {labels: {app: official}}
    spec:
      containers: [{name: plugin, image: official}]
      volumes: [{name: socket, hostPath: {path: /var/lib/kubelet/plugins/%s}}]
status: {currentNumberScheduled: 2, desiredNumberScheduled: 2, numberMisscheduled: 0, numberReady: 2}`, w.kind.Driver)
}

func TestAnotherDriverOfTheSameNameBesideBerthIsAProblem(t *testing.T) {
	w := healthyWorld(t, clouds.Azure())
	w.addRivalPlugin()
	w.create(`
apiVersion: apps/v1
kind: Deployment
metadata: {name: csi-azuredisk-controller, namespace: kube-system}
spec:
  selector: {matchLabels: {app: official}}
  template: {metadata: {labels: {app: official}}, spec: {containers: [{name: controller, image: official}]}}
status: {replicas: 1}`)
	w.doctor().expectProblems(2).
		expect(doctor.Problem, doctor.CheckOtherDriver, "another node plugin").
		expect(doctor.Problem, doctor.CheckOtherDriver, "another controller")
}

func TestAClassMustNameADatastoreThatTheNodesReach(t *testing.T) {
	w := newWorld(t, clouds.VSphere(), sim.Options{VMs: 2})
	w.install()
	w.addNode("node-1", w.vms[0])
	w.addClass("lost", "parameters: {datastoreurl: 'ds:///vmfs/volumes/none/'}")
	w.addClass("windows", "parameters: {csi.storage.k8s.io/fstype: ntfs}")
	w.addClass("sidecar", "parameters: {csi.storage.k8s.io/fsType: xfs}")
	w.doctor().expectProblems(3).
		expect(doctor.Problem, doctor.CheckClass, "StorageClass lost", "ds:///vmfs/volumes/none").
		expect(doctor.Problem, doctor.CheckNotServed, "StorageClass windows", "ntfs").
		expect(doctor.Problem, doctor.CheckClass, "StorageClass sidecar", "csi.storage.k8s.io/fstype")
}
