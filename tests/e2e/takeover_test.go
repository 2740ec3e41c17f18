//go:build e2e

package e2e

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/leader"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/testcluster"
)

func TestInTreeVolumeKeepsItsData(t *testing.T) {
	t.Parallel()
	s := newScenario(t)
	disk, provisioner, source := s.createInTreeDisk(s.namespace+"-in-tree", cluster.Node("node-1"))
	existing := s.fill(disk)
	s.createStatic("data", disk, provisioner, source)
	s.startPod(newPod("app", "node-1", "data"))
	s.expectData("app", "/mnt/data/file", existing)
	s.expectHolder("data", "node-1")

	added := s.write("app", "/mnt/data/more")
	s.deletePod("app")
	s.awaitDetached("data")
	s.startPod(newPod("app", "node-1", "data"))
	s.expectData("app", "/mnt/data/file", existing)
	s.expectData("app", "/mnt/data/more", added)
}

// fill gives a disk an ext4 file system that has one file, named file.
func (s *scenario) fill(disk sim.Disk) data {
	s.Helper()
	content := strings.Repeat(disk.Name, 1000)
	s.run("mkfs.ext4", "-q", "-d", filepath.Dir(s.tempFile("file", content)), disk.File)
	return data{fmt.Sprintf("%x  -", sha256.Sum256([]byte(content)))}
}

func TestTakeOverByTheGuideDisturbsNothing(t *testing.T) {
	s := newScenario(t)
	node := cluster.Node("node-1")
	inUse, saved := s.createOfficialVolume("in-use", node), s.createOfficialVolume("saved", node)
	s.takeSnapshot("backup", "saved")

	s.Cleanup(func() {
		// Otherwise the guide has left a whole install for the tests that follow.
		if s.Failed() {
			s.must(cluster.Install(s.ctx, "--take-ownership", "--force-conflicts"))
		}
	})
	s.installOfficialStandIn()
	s.attachAsOfficial("in-use", node)
	expectUndisturbed := s.startWriter("writer", node.Name, "in-use")
	s.expectData("writer", "/mnt/in-use/file", inUse)
	s.registerAsOfficial(node)
	step := s.guide()

	step("3. ")
	step("4. ")
	if driver := s.kubectl("get", "csidriver", cluster.Kind.Driver(), "--output=yaml"); !strings.Contains(driver, "release-name: berth\n") {
		t.Errorf("Helm has not adopted the CSIDriver:\n%s", driver)
	}
	s.expectSidecarsWithLeader("external-attacher-leader-")
	expectUndisturbed()
	if entry, err := node.Registration(s.ctx); err != nil || entry == nil || entry.NodeID != officialNodeID(node) {
		t.Fatalf("the CSINode has %v (%v), want the official plugin's ID still", entry, err)
	}

	step("5. ")
	step("6. ")
	s.awaitHealthy()
	expectUndisturbed()
	if releases := s.run("helm", "list", "--all-namespaces", "--short"); releases != testcluster.Release+"\n" {
		t.Errorf("Helm has the releases %q, want only Berth's", releases)
	}

	// The attachment has the old plugin's node ID on record, and must end all the same.
	s.deletePod("writer")
	restored := newClaim("restored", "berth")
	restored.Spec.DataSource = fromSnapshot("backup")
	s.createClaim(restored)
	s.startPod(newPod("restored", node.Name, "restored"))
	s.expectData("restored", "/mnt/restored/file", saved)
	s.awaitDetached("in-use")
}

// guide returns a function that runs the commands under a heading of the take-over guide.
func (s *scenario) guide() (step func(heading string)) {
	s.Helper()
	text, err := os.ReadFile(filepath.Join(cluster.Source, "docs/take-over.md"))
	s.must(err)
	commands := func(heading string) string {
		match := regexp.MustCompile("(?s)# " + regexp.QuoteMeta(heading) + ".*?```sh\n(.*?)```").FindSubmatch(text)
		if match == nil {
			s.Fatalf("the guide has no commands under %q", heading)
		}
		return string(match[1])
	}
	values, err := os.ReadFile(testcluster.ValuesFile)
	s.must(err)
	// The config stays in the Secret where the official driver has it.
	secret, key := byCloud("azure-cloud-provider", "vsphere-config-secret"), byCloud("cloud-config", "csi-vsphere.conf")
	s.kubectl("create", "secret", "generic", secret, "--namespace="+cluster.Kind.Namespace(), "--from-file="+key+"="+cluster.Cloud.ConfigFile())
	dir := filepath.Dir(s.tempFile("berth-values.yaml", string(values)+byCloud("", "cloudConfig: {existingSecret: "+secret+"}\n")))
	s.must(os.Symlink(filepath.Join(cluster.Source, "deploy"), filepath.Join(dir, "deploy")))
	return func(heading string) {
		s.Helper()
		s.run("sh", "-e", "-c", `cd "$0"; `+commands(byCloud("On Azure", "On vSphere"))+commands(heading), dir)
	}
}

// installOfficialStandIn replaces Berth by objects with the official driver's names,
// installed as it is. Its controller does nothing, and its node plugin is Berth's.
func (s *scenario) installOfficialStandIn() {
	s.Helper()
	prefix, namespace := byCloud("csi-azuredisk", "vsphere-csi"), "--namespace="+cluster.Kind.Namespace()
	s.run("helm", "uninstall", testcluster.Release, namespace, "--cascade=foreground", "--wait")
	objects := s.run("helm", "template", prefix, "deploy/chart", namespace, "--values="+testcluster.ValuesFile,
		"--set=controller.enabled=false", "--show-only=templates/node.yaml", "--show-only=templates/node-rbac.yaml")
	objects += fmt.Sprintf(`
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: {name: %s}
spec: {attachRequired: true, podInfoOnMount: false%s}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: %[3]s}
spec:
  selector: {matchLabels: {app: %[3]s}}
  template:
    metadata: {labels: {app: %[3]s}}
    spec: {hostNetwork: true, terminationGracePeriodSeconds: 0, containers: [{name: idle, image: %q}]}
`, cluster.Kind.Driver(), byCloud(", fsGroupPolicy: File", ""), prefix+"-controller", testcluster.ShellImage)

	chart := filepath.Dir(s.tempFile("Chart.yaml", "{apiVersion: v2, name: stand-in, version: 1.0.0}"))
	templates := filepath.Join(chart, "templates")
	s.must(os.Mkdir(templates, 0o700))
	s.must(os.WriteFile(filepath.Join(templates, "objects.yaml"), []byte(objects), 0o600))
	if cluster.Kind == testcluster.VSphere {
		s.kubectl("apply", namespace, "--filename="+templates)
	} else {
		crds, err := cluster.SnapshotCRDs(s.ctx)
		s.must(err)
		s.run("cp", append(crds, templates)...)
		s.run("helm", "install", "azuredisk-csi-driver", chart, namespace, "--take-ownership", "--force-conflicts")
	}
	s.kubectl("rollout", "status", "daemonset", prefix+"-node", namespace, "--timeout=2m")
	s.must(cluster.AwaitDriver(s.ctx))
}

// officialNodeID is what the official node plugin reports.
func officialNodeID(node *testcluster.Node) string { return byCloud(node.Name, string(node.VM().UUID)) }

// registerAsOfficial puts that ID in the node's CSINode.
func (s *scenario) registerAsOfficial(node *testcluster.Node) {
	s.Helper()
	entry, err := node.Registration(s.ctx)
	s.must(err)
	entry.NodeID = officialNodeID(node)
	// An entry cannot be changed, only replaced.
	for _, drivers := range [][]storagev1.CSINodeDriver{nil, {*entry}} {
		csiNode, err := cluster.Client.StorageV1().CSINodes().Get(s.ctx, node.Name, metav1.GetOptions{})
		s.must(err)
		csiNode.Spec.Drivers = drivers
		_, err = cluster.Client.StorageV1().CSINodes().Update(s.ctx, csiNode, metav1.UpdateOptions{})
		s.must(err)
	}
}

// createOfficialVolume makes a claim whose disk has data, as the official provisioner leaves it.
func (s *scenario) createOfficialVolume(claim string, near *testcluster.Node) data {
	s.Helper()
	disk, err := cluster.Cloud.CreateDisk(s.namespace+"-"+claim, gib, near.VM().ID)
	s.must(err)
	s.createStatic(claim, disk, cluster.Kind.Driver(), corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
		Driver: cluster.Kind.Driver(), VolumeHandle: handleOf(disk), FSType: byCloud("", "ext4"),
		VolumeAttributes: byCloud(
			map[string]string{"requestedsizegib": "1", "skuName": "StandardSSD_LRS"},
			map[string]string{"type": "vSphere CNS Block Volume"}),
	}})
	return s.fill(disk)
}

// attachAsOfficial does the work of the official controller and external-attacher.
func (s *scenario) attachAsOfficial(claim string, node *testcluster.Node) {
	s.Helper()
	volume, driver := s.volume(claim), cluster.Kind.Driver()
	s.must(cluster.Cloud.Attach(s.disk(claim).ID, node.VM().ID))
	finalizer := "external-attacher/" + leader.Sanitize(driver)
	s.kubectl("patch", "pv", volume.Name, "--type=json", `--patch=[{"op": "add", "path": "/metadata/finalizers/-", "value": "`+finalizer+`"}]`)
	attachments := cluster.Client.StorageV1().VolumeAttachments()
	attachment, err := attachments.Create(s.ctx, &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{
			Name:        fmt.Sprintf("csi-%x", sha256.Sum256([]byte(volume.Spec.CSI.VolumeHandle+driver+node.Name))),
			Annotations: map[string]string{"csi.alpha.kubernetes.io/node-id": officialNodeID(node)},
			Finalizers:  []string{finalizer},
		},
		Spec: storagev1.VolumeAttachmentSpec{
			Attacher: driver, NodeName: node.Name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &volume.Name},
		},
	}, metav1.CreateOptions{})
	s.must(err)
	attachment.Status = storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: s.disk(claim).Holders[node.VM().ID]}
	_, err = attachments.UpdateStatus(s.ctx, attachment, metav1.UpdateOptions{})
	s.must(err)
}
