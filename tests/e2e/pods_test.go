//go:build e2e

package e2e

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/testcluster"
)

// newPod describes a pod that has each claim at /mnt/CLAIM. The scheduler places
// it: on node, unless that is empty.
func newPod(name, node string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PodSpec{
			HostNetwork:                   true,
			AutomountServiceAccountToken:  new(false),
			TerminationGracePeriodSeconds: new(int64(1)),
			Containers: []corev1.Container{{
				Name: "main", Image: testcluster.ShellImage, ImagePullPolicy: corev1.PullNever,
				Command: []string{"sh", "-c", "trap exit TERM; sleep 86400 & wait"},
			}},
		},
	}
	if node != "" {
		pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node}
	}
	main := &pod.Spec.Containers[0]
	for _, claim := range claims {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: corev1.VolumeSource{
			PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim},
		}})
		main.VolumeMounts = append(main.VolumeMounts, corev1.VolumeMount{Name: claim, MountPath: "/mnt/" + claim})
	}
	return pod
}

func (s *scenario) createPod(pod *corev1.Pod) {
	s.Helper()
	_, err := cluster.Client.CoreV1().Pods(s.namespace).Create(s.ctx, pod, metav1.CreateOptions{})
	s.must(err)
}

// startPod creates a pod and waits until it runs.
func (s *scenario) startPod(pod *corev1.Pod) *corev1.Pod {
	s.Helper()
	s.createPod(pod)
	return s.awaitPod(pod.Name, "")
}

// awaitPod waits until a pod runs: on node, unless that is empty.
func (s *scenario) awaitPod(name, node string) (pod *corev1.Pod) {
	s.Helper()
	s.eventually(func() (err error) {
		if pod, err = cluster.Client.CoreV1().Pods(s.namespace).Get(s.ctx, name, metav1.GetOptions{}); err != nil {
			return err
		}
		if !isReady(pod) || (node != "" && pod.Spec.NodeName != node) {
			return fmt.Errorf("pod %s is %s on %q, and not ready on %q", name, pod.Status.Phase, pod.Spec.NodeName, node)
		}
		return nil
	})
	return pod
}

func isReady(pod *corev1.Pod) bool {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodReady {
			return condition.Status == corev1.ConditionTrue && pod.DeletionTimestamp == nil
		}
	}
	return false
}

func (s *scenario) pod(name string) *corev1.Pod {
	s.Helper()
	pod, err := cluster.Client.CoreV1().Pods(s.namespace).Get(s.ctx, name, metav1.GetOptions{})
	s.must(err)
	return pod
}

func (s *scenario) deletePod(name string) {
	s.Helper()
	pods := cluster.Client.CoreV1().Pods(s.namespace)
	s.must(pods.Delete(s.ctx, name, metav1.DeleteOptions{}))
	s.eventually(func() error { return gone(pods.Get(s.ctx, name, metav1.GetOptions{})) })
}

// exec runs a shell script in a pod.
func (s *scenario) exec(pod, script string) string {
	s.Helper()
	return strings.TrimSpace(s.kubectl("exec", pod, "--", "sh", "-e", "-o", "pipefail", "-c", script))
}

// data is a MiB of random bytes that was written to a file or a device.
type data struct{ checksum string }

func (s *scenario) write(pod, path string) data {
	s.Helper()
	return data{s.exec(pod, "head -c 1048576 /dev/urandom >/dev/shm/data; dd if=/dev/shm/data of="+path+" bs=1M conv=fsync; sha256sum </dev/shm/data")}
}

func (s *scenario) expectData(pod, path string, want data) {
	s.Helper()
	if got := s.exec(pod, "head -c 1048576 "+path+" | sha256sum"); got != want.checksum {
		s.Fatalf("%s in pod %s has the checksum %s, want %s", path, pod, got, want.checksum)
	}
}

// fileSystemMiB is the size of the file system at a path.
func (s *scenario) fileSystemMiB(pod, path string) int64 {
	s.Helper()
	var blocks, size int64
	_, err := fmt.Sscan(s.exec(pod, "stat -f -c '%b %S' "+path), &blocks, &size)
	s.must(err)
	return blocks * size >> 20
}

// startWriter starts a pod that writes to a claim without pause, and ends for good
// at the first error. The function that it returns fails the test if the pod has
// stopped writing, or if the cloud has been asked to change any VM's disks since.
func (s *scenario) startWriter(name, node, claim string) (expectUndisturbed func()) {
	s.Helper()
	counter := "/mnt/" + claim + "/counter"
	pod := newPod(name, node, claim)
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	pod.Spec.Containers[0].Command = []string{"sh", "-e", "-c",
		"trap exit TERM; while :; do echo | dd of=" + counter + " oflag=append conv=notrunc,fsync 2>/dev/null; sleep 0.2; done"}
	s.startPod(pod)
	changes := cluster.Cloud.Calls().Counts().Of(sim.ChangeDisks)
	return func() {
		s.Helper()
		s.exec(name, "before=$(wc -c <"+counter+"); while [ $(wc -c <"+counter+") = $before ]; do sleep 0.1; done")
		if more := cluster.Cloud.Calls().Counts().Of(sim.ChangeDisks) - changes; more != 0 {
			s.Fatalf("the cloud was asked to attach or detach %d times under a running pod", more)
		}
	}
}
