//go:build e2e

package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/internal/doctor"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/internal/testcluster"
)

func TestCommandsReportNothingOnAHealthyCluster(t *testing.T) {
	s := newScenario(t)
	s.createClaim(newClaim("data", movableClass()))
	s.startPod(newPod("app", "node-1", "data"))

	const nothing = "No problem found.\n"
	if got := s.run(s.berth(), "doctor"); got != nothing {
		t.Errorf("doctor says:\n%s", got)
	}
	if got := s.run(s.berth(), "volumes", "--orphans"); got != nothing {
		t.Errorf("volumes --orphans says:\n%s", got)
	}
	inPod := []string{"--namespace=" + cluster.Kind.Namespace(), "exec", "deploy/" + testcluster.Release + "-controller", "--", "berth"}
	if got := s.run("kubectl", append(inPod, "doctor")...); got != nothing {
		t.Errorf("in the controller's pod, doctor says:\n%s", got)
	}
	chain := s.run("kubectl", append(inPod, "explain", "pod/app", "-n", s.namespace)...)
	if strings.Count(chain, " ok ") != 8 || !containsAll(chain, byCloud("LUN ", "SCSI "), nothing) || strings.Contains(chain, "SKIPPED") {
		t.Errorf("in the controller's pod, explain says:\n%s", chain)
	}

	plugins := t.TempDir()
	for _, name := range []string{"kubectl-berth", "kubectl_complete-berth"} {
		s.must(os.Symlink(s.berth(), filepath.Join(plugins, name)))
	}
	kubectl := func(args ...string) string {
		return s.run("env", append([]string{"PATH=" + plugins + ":" + testcluster.ToolsPath() + ":" + os.Getenv("PATH"), "kubectl"}, args...)...)
	}
	for _, want := range [][]string{
		{kubectl("berth", "volumes"), s.volume("data").Name, s.namespace + "/data", "1Gi", "node-1", nothing},
		// The nodes have no providerID, which is marked and is no problem.
		{kubectl("berth", "nodes"), string(cluster.Nodes[0].VM().UUID), string(cluster.Nodes[1].VM().UUID), "kubectl patch node node-1", nothing},
		{kubectl("berth", "explain", "--help"), "kubectl berth explain pod/NAME"},
		{kubectl("__complete", "berth", "explain", "-n", s.namespace, "pod/"), "pod/app\n"},
	} {
		if !containsAll(want[0], want[1:]...) {
			t.Errorf("want %q in:\n%s", want[1:], want[0])
		}
	}
}

func TestCommandsNameWhyAClaimHasNoVolume(t *testing.T) {
	s := newScenario(t)
	wrong, right := byCloud("skuNmae", "datastorurl"), byCloud("skuName", "datastoreurl")
	s.createClaim(newClaim("typo", s.createClass(map[string]string{wrong: "x"})))
	s.createClaim(newClaim("waiting", movableClass()))
	s.createPod(newPod("homeless", "no-such-node", "waiting"))
	s.createClaim(newClaim("zonal", s.zonalClass("node-1")))
	s.startPod(newPod("first", "node-1", "zonal"))
	s.createPod(newPod("far", "node-2", "zonal"))

	s.expectFinding("explain pvc/typo", doctor.CheckClass, wrong, `did you mean "`+right)
	s.expectFinding("doctor", doctor.CheckClass, wrong, `did you mean "`+right)
	s.expectFinding("explain pvc/waiting", doctor.CheckScheduling, "Pod "+s.namespace+"/homeless", "didn't match Pod's node affinity/selector", "change the pod's nodeSelector")
	s.expectFinding("explain pod/far", doctor.CheckZone, s.volume("zonal").Name, "only on node-2", "let the pod run on a node in that zone")
}

func TestCommandsNameWhyAVolumeIsNotAttached(t *testing.T) {
	s := newScenario(t)
	node, outsider := cluster.Node("node-2"), s.addVMBesideNode2("outsider")
	disk, err := cluster.Cloud.CreateDisk("contested", gib, node.VM().ID)
	s.must(err)
	s.must(cluster.Cloud.Attach(disk.ID, outsider.ID))
	s.createStatic("data", disk, cluster.Kind.Driver(), corev1.PersistentVolumeSource{
		CSI: &corev1.CSIPersistentVolumeSource{Driver: cluster.Kind.Driver(), VolumeHandle: handleOf(disk)},
	})
	s.createPod(newPod("app", node.Name, "data"))
	// The outsider keeps the pod waiting while the other faults come and go.
	s.awaitEvent("app", "outsider")
	s.expectFinding("explain pod/app", doctor.CheckDiskHeld, "held by VM outsider", "detach it there")

	if cluster.Kind == testcluster.VSphere {
		s.during(func(fault bool) { s.must(cluster.VSphere.SetEnableUUID(node.VM().ID, !fault)) }, func() {
			s.expectFinding("explain pod/app", doctor.CheckVM, "VM node-2", "set disk.EnableUUID to TRUE")
		})
	}

	s.during(func(fault bool) {
		if fault {
			s.must(node.StopPlugin(s.ctx))
			return
		}
		s.must(node.StartPlugin(s.ctx))
		s.awaitHealthy()
	}, func() {
		s.expectFinding("explain pod/app", doctor.CheckNodePlugin, "Node node-2", "no node plugin runs on it", "node.affinity")
	})

	var fillers []sim.Disk
	defer func() {
		for _, filler := range fillers {
			s.must(cluster.Cloud.Detach(filler.ID, node.VM().ID))
		}
	}()
	for i := range node.VM().FreeSlots {
		filler, err := cluster.Cloud.CreateDisk(fmt.Sprint("filler-", i), gib, node.VM().ID)
		s.must(err)
		s.must(cluster.Cloud.Attach(filler.ID, node.VM().ID))
		fillers = append(fillers, filler)
	}
	s.must(cluster.Cloud.Detach(disk.ID, outsider.ID))
	s.expectFinding("explain pod/app", doctor.CheckNodeFull, "VM node-2 has no free slot", "run the pod on another node")
	s.deletePod("app")
}

func TestDoctorNamesWhatIsWrongWithTheCloud(t *testing.T) {
	s := newScenario(t)
	privilege := byCloud("Microsoft.Compute/disks/write", "VirtualMachine.Config.AddExistingDisk")
	s.during(func(fault bool) {
		switch {
		case cluster.Kind == testcluster.VSphere:
			cluster.VSphere.SetPrivilege(privilege, !fault)
		case fault:
			cluster.Azure.SetRole("*", "!"+privilege)
		default:
			cluster.Azure.SetRole("*")
		}
	}, func() { s.expectFinding("doctor", doctor.CheckCloudAccess, "lacks", privilege, "role") })

	// The controller keeps its own login, so that it cannot lock the account under later tests.
	config, err := os.ReadFile(cluster.Cloud.ConfigFile())
	s.must(err)
	mistyped := string(config)
	for _, secret := range cluster.Cloud.Credentials() {
		mistyped = strings.ReplaceAll(mistyped, strings.Trim(fmt.Sprintf("%q", secret), `"`), "mistyped")
	}
	s.expectFinding("doctor --cloud-config="+s.tempFile("config", mistyped), doctor.CheckCloudAccess, "cannot log in", byCloud("set aadClientSecret", "correct the user or password"))

	const uuid = "421c7e09-5a33-b1d4-8e60-2f91c70a0001"
	s.createNodeWithoutVM("bare-metal", uuid)
	s.expectFinding("doctor", doctor.CheckNoVM, "Node bare-metal", uuid, "delete the Node")
}

var buildBerth = sync.OnceValues(func() (string, error) { return rig.Build(testcluster.Dir) })

// berth is the path of the program, as an operator has it outside the cluster.
func (s *scenario) berth() string {
	s.Helper()
	path, err := buildBerth()
	s.must(err)
	return path
}

// during runs a check while a fault is on.
func (s *scenario) during(set func(fault bool), check func()) {
	set(true)
	defer set(false)
	check()
}

func (s *scenario) addVMBesideNode2(name string) (vm sim.VM) {
	s.Helper()
	var err error
	if cluster.Kind == testcluster.Azure {
		vm, err = cluster.Azure.AddVM(azure.VMSpec{Name: name, Zone: "2"})
	} else {
		vm, err = cluster.VSphere.AddVM(vsphere.VMSpec{Name: name, ESXHost: cluster.VSphere.ESXHost(cluster.Node("node-2").VM().ID)})
	}
	s.must(err)
	s.Cleanup(func() { s.must(cluster.Cloud.DeleteVM(vm.ID)) })
	return vm
}

// expectFinding waits until a command exits with 2 and reports one problem, which has each of the texts.
func (s *scenario) expectFinding(command string, check doctor.Check, texts ...string) {
	s.Helper()
	s.eventually(func() error {
		output, err := cluster.Run(s.ctx, s.berth(), append(strings.Fields(command), "--output=json", "--namespace="+s.namespace)...)
		var report doctor.Report
		if exit, failed := errors.AsType[*exec.ExitError](err); !failed || exit.ExitCode() != 2 || json.Unmarshal([]byte(output), &report) != nil {
			return fmt.Errorf("%s ended with %w, want status 2 and a report:\n%s", command, err, output)
		}
		if f := report.Findings[0]; report.Problems() != 1 || f.Check != check || !containsAll(f.Object+" "+f.Cause+" "+f.Fix, texts...) {
			return fmt.Errorf("%s: want one problem, of kind %s, that says %q:\n%s", command, check, texts, output)
		}
		return nil
	})
}
