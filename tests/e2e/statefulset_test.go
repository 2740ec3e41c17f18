//go:build e2e

package e2e

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// startDatabase starts the StatefulSet db, whose pod db-0 prefers a node and runs
// as an ordinary user. It has a file system at /mnt/files and a device at /dev/raw.
func (s *scenario) startDatabase(node string, withDevice bool) *corev1.Pod {
	s.Helper()
	spec := newPod("", "", "files").Spec
	spec.Volumes = nil
	spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(1000)), FSGroup: new(int64(2000))}
	spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{Weight: 100, Preference: corev1.NodeSelectorTerm{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{node}}},
		}}},
	}}
	claims := []corev1.PersistentVolumeClaim{*newClaim("files", movableClass())}
	if withDevice {
		raw := newClaim("raw", movableClass())
		raw.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
		claims = append(claims, *raw)
		spec.Containers[0].VolumeDevices = []corev1.VolumeDevice{{Name: "raw", DevicePath: "/dev/raw"}}
	}
	labels := map[string]string{"app": "db"}
	_, err := cluster.Client.AppsV1().StatefulSets(s.namespace).Create(s.ctx, &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "db"},
		Spec: appsv1.StatefulSetSpec{
			Selector:             &metav1.LabelSelector{MatchLabels: labels},
			Template:             corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: spec},
			VolumeClaimTemplates: claims,
		},
	}, metav1.CreateOptions{})
	s.must(err)
	return s.awaitPod("db-0", node)
}

// The drained node is the leader's, so the move also needs the standby to take over.
func TestStatefulSetKeepsItsDataThroughADrain(t *testing.T) {
	s := newScenario(t)
	from := s.leader().Spec.NodeName
	to := otherNode(from).Name
	s.startDatabase(from, true)
	file, raw := s.write("db-0", "/mnt/files/table"), s.write("db-0", "/dev/raw")
	if got := s.exec("db-0", "stat -c %g /mnt/files/table"); got != "2000" {
		t.Errorf("a new file has the group %s, want the fsGroup", got)
	}

	s.Cleanup(func() {
		s.kubectl("uncordon", from)
		s.awaitHealthy()
	})
	s.kubectl("drain", from, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=2m")

	s.awaitPod("db-0", to)
	s.expectData("db-0", "/mnt/files/table", file)
	s.expectData("db-0", "/dev/raw", raw)
	s.expectHolder("files-db-0", to)
	s.expectHolder("raw-db-0", to)
}
