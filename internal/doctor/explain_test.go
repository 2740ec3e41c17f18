package doctor_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth-csi/berth/internal/doctor"
	"github.com/berth-csi/berth/internal/sim/clouds"
	vspheresim "github.com/berth-csi/berth/internal/sim/vsphere"
)

func TestAHealthyClusterHasNothingToReport(t *testing.T) {
	onBothClouds(t, func(w *world) {
		w.addRunningPod("db", w.vms[0])
		w.addClaim("unused", "fast")
		w.doctor().expectNothing()
		w.nodes().expectNothing()
		w.volumes(false).expectNothing()
		w.volumes(true).expectNothing()
		w.explain("pvc/db").expectNothing().expectEnd("mount", doctor.LinkOK)
		w.explain("pvc/unused").expectNothing().expectEnd("volume", doctor.LinkWaiting)

		var links []string
		for _, link := range w.explain("pod/db").expectNothing().Chains[0].Links {
			links = append(links, link.Link+" "+string(link.State))
		}
		if got, want := strings.Join(links, ", "), "claim ok, class ok, volume ok, attachment ok, vm ok, slot ok, device ok, mount ok"; got != want {
			w.Errorf("links: %s\nwant:  %s", got, want)
		}
	})
}

func TestAMisspeltClassIsAnsweredWithTheNearestWord(t *testing.T) {
	onBothClouds(t, func(w *world) {
		wrong, right := byCloud(w, "skuNmae", "datastorurl"), byCloud(w, `"skuName"`, `"datastoreurl"`)
		w.addClass("typo", "parameters: {"+wrong+": x}")
		w.addClaim("data", "typo")
		w.addClaim("lost", "fsat")
		w.explain("pvc/data").expectEnd("class", doctor.LinkBroken).expectOnly(doctor.CheckClass, "StorageClass typo", wrong, "FIX did you mean "+right)
		w.explain("pvc/lost").expectEnd("class", doctor.LinkBroken).expectOnly(doctor.CheckClass, `FIX did you mean "fast"`)
		w.options.SkipCloud = true
		w.doctor().expectOnly(doctor.CheckClass, wrong, right).expectSkipped("cloud", "--skip-cloud")
	})
}

func TestANodeWithoutAVMIsNamedWithItsID(t *testing.T) {
	onBothClouds(t, func(w *world) {
		gone := w.vms[1]
		w.addWaitingPod("db", gone)
		w.must(w.sim.DeleteVM(gone.ID))
		want := []string{"Node " + gone.Name, string(gone.UUID), "delete the Node"}
		w.explain("pod/db").expectEnd("vm", doctor.LinkBroken).expectOnly(doctor.CheckNoVM, want...)
		w.doctor().expectOnly(doctor.CheckNoVM, want...)
		if rows := w.nodes().expectOnly(doctor.CheckNoVM, want...).Nodes; rows[0].VM == nil || rows[1].VM != nil {
			w.Errorf("want a VM for the first node only, got %+v", rows)
		}
	})
}

func TestAnUnfitVMIsNamedWithTheSetting(t *testing.T) {
	w := healthyWorld(t, clouds.VSphere())
	vCenter := w.sim.(*vspheresim.Cloud)
	w.addWaitingPod("db", w.vms[0])
	w.must(vCenter.SetEnableUUID(w.vms[0].ID, false))
	w.addNode("old", must(vCenter.AddVM(vspheresim.VMSpec{Name: "old", HardwareVersion: 11})))
	w.explain("pod/db").expectEnd("vm", doctor.LinkBroken).expectOnly(doctor.CheckVM, "node-1", "set disk.EnableUUID to TRUE")
	w.doctor().expectProblems(2).expect(doctor.Problem, doctor.CheckVM, "node-1", "disk.EnableUUID").expect(doctor.Problem, doctor.CheckVM, "hardware version 11", "FIX upgrade")
}

func TestADiskHeldByAnotherVMNamesTheHolder(t *testing.T) {
	onBothClouds(t, func(w *world) {
		disk := w.addBoundClaim("db", w.vms[0])
		holder := w.addVM("backup")
		w.must(w.sim.Attach(disk.Disk, holder.ID))
		w.addAttachment("db", "node-1", "{attached: false, attachError: {message: some words of the cloud}}")
		w.addPod("db", "db", "nodeName: node-1")
		want := []string{"held by VM backup", "no node of this cluster", "detach it there"}
		w.explain("pod/db").expectEnd("slot", doctor.LinkBroken).expectOnly(doctor.CheckDiskHeld, want...)
		w.doctor().expectOnly(doctor.CheckDiskHeld, want...)

		w.addNode("backup", holder)
		w.explain("pod/db").expectOnly(doctor.CheckDiskHeld, "node backup", "no VolumeAttachment")
	})
}

func TestAVolumeInUseOnAnotherNodeNamesThePod(t *testing.T) {
	onBothClouds(t, func(w *world) {
		w.addRunningPod("db", w.vms[0])
		w.addNode("third", w.addVM("third"))
		w.addPod("rival", "db", "nodeName: third")
		w.explain("pvc/db").expectEnd("attachment", doctor.LinkBroken).expectOnly(doctor.CheckDiskHeld, "node node-1", "FIX stop pod db")

		w.patch(nodeKind, "", "node-1", `status: {conditions: [{type: Ready, status: Unknown}]}`, "status")
		w.explain("pod/rival").expectOnly(doctor.CheckDiskHeld, "not ready", "out-of-service")
	})
}

func TestAFullNodeIsNamed(t *testing.T) {
	onBothClouds(t, func(w *world) {
		full := w.vms[0]
		w.addWaitingPod("db", full)
		for i := range full.FreeSlots {
			w.must(w.sim.Attach(must(w.sim.CreateDisk(fmt.Sprint("foreign-", i), gib, full.ID)).ID, full.ID))
		}
		w.explain("pod/db").expectEnd("slot", doctor.LinkBroken).expectOnly(doctor.CheckNodeFull, "node-1", fmt.Sprintf("holds %d disks", full.FreeSlots), "another node")
		w.doctor().expectProblems(0).expect(doctor.Note, doctor.CheckNodeFull, "node-1")

		// Where the limit is right, it is the scheduler that holds the pod back.
		w.remove(csiNodeKind, "", "node-1")
		w.register("node-1", full, 1)
		w.addClaim("more", "fast")
		w.addPod("more", "more", "nodeSelector: {kubernetes.io/hostname: node-1}")
		w.explain("pod/more").expectOnly(doctor.CheckNodeFull, "node-1 takes 1 volumes and has 1")
	})
}

func TestAZoneMismatchNamesBothZones(t *testing.T) {
	onBothClouds(t, func(w *world) {
		key, here := zoneOf(w.vms[0])
		_, there := zoneOf(w.vms[1])
		w.addBoundClaim("db", w.vms[0])
		w.addPod("placed", "db", "nodeName: node-2")
		w.addPod("pending", "db", "nodeSelector: {kubernetes.io/hostname: node-2}")
		w.addClass("pinned", "allowedTopologies: [{matchLabelExpressions: [{key: "+key+", values: ["+here+"]}]}]")
		w.addClaim("new", "pinned")
		w.addPod("new", "new", "nodeName: node-2")
		owners := map[string]string{"placed": "PersistentVolume pv-db", "pending": "PersistentVolume pv-db", "new": "StorageClass pinned"}
		// This PersistentVolume does not say where its disk is. vSphere finds that out only at the attach.
		if w.kind.Name == "azure" {
			w.addVolume("static", w.makeDisk("static", w.vms[0]).ID, "")
			w.bind("static")
			w.addPod("static", "static", "nodeName: node-2")
			owners["static"] = "disk static"
		}
		for pod, owner := range owners {
			w.explain("pod/"+pod).expectOnly(doctor.CheckZone, owner, key+"="+here, key+"="+there, "node-2")
		}
	})
}

func TestAClaimThatWaitsForItsPodSaysWhy(t *testing.T) {
	w := healthyWorld(t, clouds.Azure())
	for name, test := range map[string]struct {
		spec, scheduler string
		want            []string
	}{
		"no-fit":  {"nodeSelector: {gpu: big}", "0/2 nodes are available", []string{"Pod default/no-fit", "0/2 nodes are available", "nodeSelector"}},
		"foreign": {"schedulerName: batch", "", []string{"scheduler batch has not taken it up"}},
		"gated":   {"schedulingGates: [{name: quota}]", "", []string{"scheduling gate quota"}},
		"pinned":  {"nodeName: node-1", "", []string{"without the scheduler's volume binding", "annotate pvc pinned volume.kubernetes.io/selected-node=node-1"}},
	} {
		w.addClaim(name, "fast")
		if w.addPod(name, name, test.spec); test.scheduler != "" {
			w.unschedulable(name, test.scheduler)
		}
		w.explain("pvc/"+name).expectEnd("volume", doctor.LinkBroken).expectOnly(doctor.CheckScheduling, test.want...)
	}
	w.addClaim("fresh", "fast")
	w.addPod("fresh", "fresh", "")
	w.explain("pod/fresh").expectNothing().expectEnd("volume", doctor.LinkWaiting)
	w.addPod("orphan", "absent", "")
	w.explain("pod/orphan").expectEnd("claim", doctor.LinkBroken).expectOnly(doctor.CheckClaim, "claim absent does not exist")
}

func TestANodeWithoutItsPluginIsNamed(t *testing.T) {
	onBothClouds(t, func(w *world) {
		w.addWaitingPod("db", w.vms[0])
		w.remove(csiNodeKind, "", "node-1")
		w.explain("pod/db").expectOnly(doctor.CheckNodePlugin, "has not registered", "node.kubeletDir")

		w.patch(podKind, installNamespace, "plugin-node-1", `status: {conditions: [], containerStatuses: [{name: node, image: berth, imageID: "", ready: false, restartCount: 0, state: {waiting: {reason: ImagePullBackOff}}}]}`, "status")
		w.explain("pod/db").expectOnly(doctor.CheckNodePlugin, "ImagePullBackOff")

		w.remove(podKind, installNamespace, "plugin-node-1")
		want := []string{"Node node-1", "no node plugin", "node.tolerations"}
		w.explain("pod/db").expectEnd("attachment", doctor.LinkBroken).expectOnly(doctor.CheckNodePlugin, want...)
		w.doctor().expectOnly(doctor.CheckNodePlugin, want...)
	})
}

func TestAnErrorOnRecordIsShownWhenNoPlainerCauseIsFound(t *testing.T) {
	onBothClouds(t, func(w *world) {
		claim := w.addClaim("new", "fast")
		w.addPod("new", "new", "")
		w.selectNode("new", "node-1")
		w.explain("pvc/new").expectNothing().expectEnd("volume", doctor.LinkWaiting)
		w.warn(claim, "ProvisioningFailed", "the quota is used up")
		w.explain("pvc/new").expectEnd("volume", doctor.LinkBroken).expectOnly(doctor.CheckProvision, "the quota is used up")

		w.addBoundClaim("db", w.vms[0])
		w.addAttachment("db", "node-1", "{attached: false, attachError: {message: the host is on fire}}")
		w.addPod("db", "db", "nodeName: node-1")
		w.explain("pod/db").expectEnd("attachment", doctor.LinkBroken).expectOnly(doctor.CheckAttachment, "the host is on fire")

		w.patch(deploymentKind, installNamespace, "berth-controller", "spec: {replicas: 0}")
		w.patch(deploymentKind, installNamespace, "berth-controller", "status: {replicas: 0, readyReplicas: 0}", "status")
		w.explain("pod/db").expectOnly(doctor.CheckController, "scaled to zero")
		w.doctor().expectOnly(doctor.CheckController, "scaled to zero")
	})
}

func TestALongWaitWithoutAnErrorIsAProblem(t *testing.T) {
	w := healthyWorld(t, clouds.Azure())
	w.addClaim("unscheduled", "fast")
	w.addPod("unscheduled", "unscheduled", "")
	w.addClaim("unprovisioned", "fast")
	w.addPod("unprovisioned", "unprovisioned", "")
	w.selectNode("unprovisioned", "node-1")
	w.addBoundClaim("unasked", w.vms[0])
	w.addPod("unasked", "unasked", "nodeName: node-1")
	w.addWaitingPod("unattached", w.vms[0])
	w.explain("pod/unasked").expectNothing()
	w.explain("pod/unattached").expectNothing()

	doctor.LosePatience(t)
	w.explain("pod/unscheduled").expectOnly(doctor.CheckScheduling, "default-scheduler has not taken it up")
	w.explain("pod/unprovisioned").expectOnly(doctor.CheckProvision, "no error is on record", "-c provisioner")
	w.explain("pod/unasked").expectEnd("attachment", doctor.LinkBroken).expectOnly(doctor.CheckAttachment, "kube-controller-manager")
	w.explain("pod/unattached").expectEnd("attachment", doctor.LinkBroken).expectOnly(doctor.CheckAttachment, "with no error", "-c attacher")
}

func TestKubeletsErrorsAreSortedIntoDeviceAndMount(t *testing.T) {
	w := healthyWorld(t, clouds.Azure())
	for name, test := range map[string]struct{ message, link string }{
		"stage":   {`MountVolume.MountDevice failed for volume "pv-stage" : it has a partition table`, "device"},
		"publish": {`MountVolume.SetUp failed for volume "pv-publish" : bad option`, "mount"},
	} {
		w.attach(name, w.addBoundClaim(name, w.vms[0]), w.vms[0])
		pod := w.addPod(name, name, "nodeName: node-1")
		w.warn(pod, "FailedMount", `MountVolume.SetUp failed for volume "token" : not this volume`)
		w.explain("pod/"+name).expectNothing().expectEnd("mount", doctor.LinkWaiting)
		w.warn(pod, "FailedMount", test.message)
		w.explain("pod/"+name).expectEnd(test.link, doctor.LinkBroken).expectOnly(doctor.CheckMount, test.message)
	}
}

func TestADiskThatIsNotWhereKubernetesThinksIsNamed(t *testing.T) {
	onBothClouds(t, func(w *world) {
		disk := w.addRunningPod("db", w.vms[0])
		w.must(w.sim.Detach(disk.Disk, w.vms[0].ID))
		w.explain("pod/db").expectEnd("slot", doctor.LinkBroken).expectOnly(doctor.CheckAttachment, "does not hold the disk")
		w.doctor().expectOnly(doctor.CheckAttachment, "pv-db", "does not hold the disk")

		if w.kind.Name == "azure" {
			w.must(w.sim.Attach(must(w.sim.CreateDisk("usurper", gib, w.vms[0].ID)).ID, w.vms[0].ID))
			w.must(w.sim.Attach(disk.Disk, w.vms[0].ID))
			w.explain("pod/db").expectOnly(doctor.CheckAttachment, "records LUN 0", "has LUN 1")
			w.must(w.sim.Detach(disk.Disk, w.vms[0].ID))
		}
		w.must(w.backend.DeleteVolume(w.ctx, disk.ID))
		w.explain("pod/db").expectEnd("volume", doctor.LinkBroken).expectOnly(doctor.CheckDisk, "has no disk "+string(disk.ID))
		w.volumes(false).expectOnly(doctor.CheckDisk, "has no disk "+string(disk.ID))
		w.volumes(true).expectNothing()
	})
}

func TestAnInlineInTreeDiskIsFollowedAndIsNoOrphan(t *testing.T) {
	w := healthyWorld(t, clouds.Azure())
	disk := w.makeDisk("inline", w.vms[0])
	w.create(`
apiVersion: v1
kind: Pod
metadata: {name: old, namespace: default}
spec:
  nodeName: node-2
  containers: [{name: main, image: app}]
  volumes: [{name: scratch, emptyDir: {}}, {name: data, azureDisk: {kind: Managed, diskName: inline, diskURI: %q}}]`, disk.ID)
	w.explain("pod/old").expectEnd("vm", doctor.LinkBroken).expectOnly(doctor.CheckZone, "disk inline")
	w.volumes(true).expectNothing()
}

func TestTextFromTheClusterCannotDriveTheTerminal(t *testing.T) {
	w := healthyWorld(t, clouds.Azure())
	const hostile = "a\x1b[2J\u009b31m\u202e\r\nNo problem found.\t%s"
	w.addClaim("data", "fast")
	w.addPod("web", "data", "")
	w.patch(podKind, appNamespace, "web", fmt.Sprintf(`status: {conditions: [{type: PodScheduled, status: "False", message: %+q}]}`, hostile), "status")
	found := w.explain("pod/web").expectOnly(doctor.CheckScheduling, hostile)
	if strings.ContainsAny(found.text+found.json, "\x1b\u009b\u202e\r\t") || strings.Contains(found.text, "\nNo problem") {
		t.Errorf("control characters got through: %q\n%q", found.text, found.json)
	}
	if decoded := decode(found.json); !strings.HasSuffix(decoded.Findings[0].Cause, hostile) {
		t.Errorf("the JSON has changed the text to %q", decoded.Findings[0].Cause)
	}
}

func TestAWrongSubjectGetsAPlainError(t *testing.T) {
	for _, text := range []string{"", "db", "pod/", "node/a", "pod/a/b", "pod/../secrets", "pvc/A?watch=1"} {
		if _, err := doctor.ParseSubject(text); err == nil || !strings.Contains(err.Error(), "pod/NAME or pvc/NAME") {
			t.Errorf("ParseSubject(%q) = %v", text, err)
		}
	}
	w := healthyWorld(t, clouds.Azure())
	w.addVolume("data", "x", "")
	w.bind("data")
	_, err := doctor.Explain(w.ctx, w.options, doctor.Subject{Namespace: appNamespace, Name: "dta"})
	if err == nil || !containsAll(err.Error(), "has no claim dta", "did you mean data?") {
		t.Errorf("got %v", err)
	}
}
