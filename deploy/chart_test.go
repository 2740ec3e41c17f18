// Package deploy holds the Helm chart, the manifests rendered from it and example
// classes. It has no code but their tests.
package deploy

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/berth-csi/berth/internal/testenv"
)

var update = flag.Bool("update", false, "write the manifests instead of comparing them")

var (
	azure   = []string{"--namespace=kube-system", "--set=cloud=azure"}
	vsphere = []string{"--namespace=vmware-system-csi", "--set=cloud=vsphere,cloudConfig.existingSecret=vsphere-config-secret"}
)

func template(t *testing.T, cloud []string, args ...string) (string, error) {
	t.Helper()
	common := []string{"template", "berth", "chart", "--kube-version=1.34.0", "--set=image=berth.invalid/replace-me"}
	output, err := exec.Command(testenv.RequireTool(t, "helm"), slices.Concat(common, cloud, args)...).CombinedOutput()
	return string(output), err
}

// render decodes strictly, so a misspelt or repeated field fails the test.
func render(t *testing.T, cloud []string, args ...string) (objects []runtime.Object) {
	t.Helper()
	text, err := template(t, cloud, args...)
	if err != nil {
		t.Fatal(text)
	}
	decoder := serializer.NewCodecFactory(scheme.Scheme, serializer.EnableStrict).UniversalDeserializer()
	for _, document := range strings.Split("\n"+text, "\n---\n")[1:] {
		object, _, err := decoder.Decode([]byte(document), nil, nil)
		if err != nil {
			t.Fatalf("%v in:\n%s", err, document)
		}
		objects = append(objects, object)
	}
	return objects
}

func all[T runtime.Object](objects []runtime.Object) (found []T) {
	for _, object := range objects {
		if typed, ok := object.(T); ok {
			found = append(found, typed)
		}
	}
	return found
}

func controllerPod(objects []runtime.Object) corev1.PodSpec {
	return all[*appsv1.Deployment](objects)[0].Spec.Template.Spec
}

func TestManifestsAreCurrent(t *testing.T) {
	const header = "# Rendered from deploy/chart by `make manifests`. Do not edit.\n# No image is published: replace berth.invalid/replace-me by your own.\n"
	for name, cloud := range map[string][]string{"azure": azure, "vsphere": vsphere} {
		text, err := template(t, cloud)
		if err != nil {
			t.Fatal(text)
		}
		// Helm's versions differ in their blank lines.
		path, want := filepath.Join("manifests", name+".yaml"), header+regexp.MustCompile("\n+").ReplaceAllString(text, "\n")
		if *update {
			if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if got, err := os.ReadFile(path); err != nil || string(got) != want {
			t.Errorf("%s is not what the chart renders; run `make manifests`", path)
		}
	}
}

func TestBadValuesAreRefusedByName(t *testing.T) {
	for _, test := range []struct {
		cloud        []string
		values, want string
	}{
		{azure, "image=", "make image"},
		{azure, "cloud=aws", "'azure', 'vsphere'"},
		{azure, "failover.enable=true", "'enable' not allowed"},
		{azure, "forceDetachAfter=soon", "forceDetachAfter"},
		{azure, "node.kubeletDir=var/lib/kubelet", "kubeletDir"},
		{azure, "storageCapacity=true", "storageCapacity is for vSphere only"},
		{azure, "workloadIdentity.tenantID=t", "needs workloadIdentity.clientID"},
		{vsphere, "forceDetachAfter=10m", "forceDetachAfter is for Azure only"},
		{vsphere, "cloudConfig.existingSecret=", "--set-file cloudConfig.content"},
		{vsphere, "cloudConfig.content=x", "keep one"},
		{vsphere, "cloudConfig.files.ca=x", "needs cloudConfig.content"},
	} {
		if output, err := template(t, test.cloud, "--set="+test.values); err == nil || !strings.Contains(output, test.want) {
			t.Errorf("%s gave %v and %.300q, want an error with %q", test.values, err, output, test.want)
		}
	}
}

func TestConfigFileReachesTheControllerUnchangedAndCanRotate(t *testing.T) {
	const content = "\ufeff[Global]\r\npassword = \"a,b#{{ c }}\\\\\"\r\n"
	file := filepath.Join(t.TempDir(), "config")
	if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	objects := render(t, vsphere, "--set=cloudConfig.existingSecret=", "--set-file=cloudConfig.content="+file+",cloudConfig.files.ca="+file)
	secret, pod := all[*corev1.Secret](objects)[0], controllerPod(objects)
	if string(secret.Data["csi-vsphere.conf"]) != content || string(secret.Data["ca"]) != content {
		t.Errorf("the Secret has %q, want %q twice", secret.Data, content)
	}
	controller, mount := pod.Containers[0], pod.Containers[0].VolumeMounts[1]
	if pod.Volumes[1].Secret.SecretName != secret.Name || !slices.Contains(controller.Args, "--cloud-config=/etc/berth/csi-vsphere.conf") ||
		mount.Name != pod.Volumes[1].Name || mount.MountPath != "/etc/berth" || mount.SubPath != "" {
		t.Errorf("the Secret is not mounted whole where the controller reads: %+v", pod)
	}
}

func TestValuesReachTheContainers(t *testing.T) {
	objects := render(t, azure, "--set=failover.enabled=true,failover.maxNodes=3,forceDetachAfter=10m,claimRescue=false,clusterID=a: b",
		"--set=workloadIdentity.clientID=app,node.kubeletDir=/data/kubelet/,attacher.extraArgs={--timeout=1m}")
	pod, node := controllerPod(objects), all[*appsv1.DaemonSet](objects)[0].Spec.Template.Spec.Containers[0]
	for _, test := range []struct {
		container corev1.Container
		want      []string
	}{
		{pod.Containers[0], []string{"--failover", "--failover-max-nodes=3", "--force-detach-after=10m", "--cluster-id=a: b"}},
		{pod.Containers[1], []string{"--claim-rescue=false", "--timeout=1m"}},
		{node, []string{"--kubelet-dir=/data/kubelet", "--endpoint=unix:///data/kubelet/plugins/disk.csi.azure.com/csi.sock"}},
	} {
		for _, arg := range test.want {
			if !slices.Contains(test.container.Args, arg) {
				t.Errorf("%s has %q, want %s", test.container.Name, test.container.Args, arg)
			}
		}
	}
	if !slices.Contains(pod.Containers[0].Env, corev1.EnvVar{Name: "AZURE_CLIENT_ID", Value: "app"}) || pod.Volumes[1].Projected == nil {
		t.Errorf("the controller has no workload identity: %+v", pod)
	}
	if path := node.VolumeMounts[0].MountPath; path != "/data/kubelet" {
		t.Errorf("kubelet's directory is mounted at %s", path)
	}
}

func TestControllerAndNodeAreSwitchedOnSeparately(t *testing.T) {
	for values, want := range map[string][2]int{"controller.enabled=false": {0, 1}, "node.enabled=false": {1, 0}} {
		objects := render(t, vsphere, "--set="+values)
		if got := [2]int{len(all[*appsv1.Deployment](objects)), len(all[*appsv1.DaemonSet](objects))}; got != want {
			t.Errorf("%s gives %v Deployments and DaemonSets, want %v", values, got, want)
		}
	}
}

func TestPrivilegesAreFew(t *testing.T) {
	objects := render(t, vsphere, "--set=attacher.kind=stock,storageCapacity=true",
		"--set-json=cloudConfig.credentialSecrets=[{\"namespace\": \"other\", \"name\": \"login\"}]")
	for _, container := range controllerPod(objects).Containers {
		if rights := container.SecurityContext; !*rights.ReadOnlyRootFilesystem || *rights.AllowPrivilegeEscalation || rights.Privileged != nil {
			t.Errorf("%s runs with %+v", container.Name, rights)
		}
	}
	rules := map[string][]rbacv1.PolicyRule{}
	for _, role := range all[*rbacv1.ClusterRole](objects) {
		rules[role.Name] = role.Rules
	}
	for _, role := range all[*rbacv1.Role](objects) {
		rules[role.Namespace+"/"+role.Name] = role.Rules
	}
	if node := rules["berth-node"]; len(node) != 1 || !slices.Equal(node[0].Verbs, []string{"get", "list", "watch"}) {
		t.Errorf("the node plugin may %v, want only reads", node)
	}
	var secrets []string
	for role, rules := range rules {
		for _, rule := range rules {
			if slices.Contains(rule.Resources, "secrets") || slices.Contains(rule.Resources, "*") {
				secrets = append(secrets, role+" "+strings.Join(slices.Concat(rule.Verbs, rule.ResourceNames), " "))
			}
		}
	}
	if want := []string{"other/berth-read-login get login"}; !slices.Equal(secrets, want) {
		t.Errorf("the rights on Secrets are %q, want %q", secrets, want)
	}
}

func TestSidecarsAreTheVersionsThatAreTested(t *testing.T) {
	tools, err := os.ReadFile("../tools/go.mod")
	if err != nil {
		t.Fatal(err)
	}
	for _, sidecar := range controllerPod(render(t, azure)).Containers[2:] {
		_, version, _ := strings.Cut(sidecar.Image, ":")
		if !regexp.MustCompile(`/external-` + sidecar.Name + `/v\d+ ` + regexp.QuoteMeta(version) + `\s`).Match(tools) {
			t.Errorf("the chart has %s, and tools/go.mod another version", sidecar.Image)
		}
	}
}
