package doctor_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/berth-csi/berth/internal/doctor"
	"github.com/berth-csi/berth/internal/kube"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

func TestMain(m *testing.M) { apiserver.Main(m) }

const (
	installNamespace = "kube-system"
	appNamespace     = "default"
	gib              = 1 << 30
)

// world is a real API server and a simulated cloud. The commands see a whole
// cluster, so tests take turns, and each removes what it made.
type world struct {
	*testing.T
	ctx     context.Context
	kind    clouds.Kind
	sim     sim.Cloud
	vms     []sim.VM
	client  kubernetes.Interface
	dynamic dynamic.Interface
	options doctor.Options
	// backend stands in for the controller.
	backend cloud.Backend
}

func onBothClouds(t *testing.T, test func(*world)) {
	for _, kind := range clouds.All() {
		t.Run(kind.Name, func(t *testing.T) { test(healthyWorld(t, kind)) })
	}
}

// healthyWorld has Berth's chart, two nodes in two zones, and the class "fast".
func healthyWorld(t *testing.T, kind clouds.Kind) *world {
	w := newWorld(t, kind, sim.Options{VMs: 2, Zones: 2})
	w.install()
	for _, vm := range w.vms {
		w.addNode(vm.Name, vm)
	}
	w.addClass("fast", "")
	return w
}

func newWorld(t *testing.T, kind clouds.Kind, options sim.Options) *world {
	server := apiserver.Shared(t)
	w := &world{T: t, ctx: context.Background(), kind: kind, client: server.Client, dynamic: dynamic.NewForConfigOrDie(server.Config)}
	options.Dir, options.Speedup = t.TempDir(), 1000
	w.sim = must(kind.Start(options))
	t.Cleanup(func() { w.must(w.sim.Close()) })
	w.vms = w.sim.VMs()
	w.backend = must(kind.Open(w.ctx, cloud.Options{Config: cloud.ConfigFile(w.sim.ConfigFile()), Cluster: must(kube.ClusterID(w.ctx, w.client)), Logger: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { _ = w.backend.Close(w.ctx) }) // Some tests take its login away.
	w.options = doctor.Options{
		API: server.Config,
		Open: func(ctx context.Context, connection doctor.Connection) (cloud.Backend, error) {
			if connection.Cloud == "azure" {
				return azure.New(ctx, azure.Options{Options: connection.Options})
			}
			return vsphere.New(ctx, vsphere.Options{Options: connection.Options, Visitor: true})
		},
		CheckParameters: func(name string, parameters cloud.Parameters) error {
			if name == "azure" {
				return azure.CheckParameters(parameters)
			}
			return vsphere.CheckParameters(parameters)
		},
	}
	return w
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func byCloud[T any](w *world, azure, vsphere T) T {
	if w.kind.Name == "azure" {
		return azure
	}
	return vsphere
}

// create makes the objects in a YAML text, with their status, and returns the last.
func (w *world) create(format string, args ...any) (created *unstructured.Unstructured) {
	w.Helper()
	decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(fmt.Sprintf(format, args...)))
	for {
		var object unstructured.Unstructured
		if err := decoder.Decode(&object.Object); errors.Is(err, io.EOF) {
			return created
		} else if w.must(err); len(object.Object) == 0 {
			continue
		}
		client := w.resource(object.GroupVersionKind(), object.GetNamespace())
		made, err := client.Create(w.ctx, &object, metav1.CreateOptions{})
		w.must(err)
		w.Cleanup(func() {
			if err := client.Delete(w.ctx, made.GetName(), *metav1.NewDeleteOptions(0)); !apierrors.IsNotFound(err) {
				w.must(err)
			}
		})
		if created = made; object.Object["status"] != nil && object.GetKind() != "Node" {
			made.Object["status"] = object.Object["status"]
			created, err = client.UpdateStatus(w.ctx, made, metav1.UpdateOptions{})
			w.must(err)
		}
	}
}

func (w *world) resource(kind schema.GroupVersionKind, namespace string) dynamic.ResourceInterface {
	resource, _ := meta.UnsafeGuessKindToResource(kind)
	return w.dynamic.Resource(resource).Namespace(namespace)
}

var (
	nodeKind       = corev1.SchemeGroupVersion.WithKind("Node")
	podKind        = corev1.SchemeGroupVersion.WithKind("Pod")
	claimKind      = corev1.SchemeGroupVersion.WithKind("PersistentVolumeClaim")
	csiNodeKind    = storagev1.SchemeGroupVersion.WithKind("CSINode")
	deploymentKind = appsv1.SchemeGroupVersion.WithKind("Deployment")
)

func (w *world) patch(kind schema.GroupVersionKind, namespace, name, patch string, subresource ...string) {
	w.Helper()
	_, err := w.resource(kind, namespace).Patch(w.ctx, name, types.MergePatchType, must(yaml.ToJSON([]byte("# YAML\n"+patch))), metav1.PatchOptions{}, subresource...)
	w.must(err)
}

func (w *world) remove(kind schema.GroupVersionKind, namespace, name string) {
	w.Helper()
	w.must(w.resource(kind, namespace).Delete(w.ctx, name, *metav1.NewDeleteOptions(0)))
}

var renderedCharts = map[string]string{}

// install applies the real chart, so that a change to its labels, flags or rights shows here.
func (w *world) install(helmArgs ...string) {
	w.Helper()
	args := append([]string{"template", "berth", "../../deploy/chart", "--namespace=" + installNamespace, "--kube-version=1.34.0",
		"--set=image=berth,snapshotter.enabled=false,cloudConfig.existingSecret=cloud,cloudConfig.key=config,cloud=" + w.kind.Name}, helmArgs...)
	key := strings.Join(args, " ")
	if renderedCharts[key] == "" {
		var complaints bytes.Buffer
		helm := exec.Command(testenv.RequireTool(w, "helm"), args...)
		helm.Stderr = &complaints
		output, err := helm.Output()
		if err != nil {
			w.Fatal(err, complaints.String())
		}
		renderedCharts[key] = string(output)
	}
	w.create("%s", renderedCharts[key])
	w.patch(deploymentKind, installNamespace, "berth-controller", "status: {replicas: 2, readyReplicas: 2}", "status")

	// The config names its CA by the path in the controller's pod.
	ca := must(filepath.Glob(filepath.Join(filepath.Dir(w.sim.ConfigFile()), "*.pem")))[0]
	config := strings.ReplaceAll(string(must(os.ReadFile(w.sim.ConfigFile()))), ca, "/etc/berth/ca")
	w.create("{apiVersion: v1, kind: Secret, metadata: {name: cloud, namespace: %s}, stringData: {config: %q, ca: %q}}", installNamespace, config, must(os.ReadFile(ca)))
}

// editConfig changes the installed cloud config.
func (w *world) editConfig(pattern, replacement string) {
	w.Helper()
	secrets := w.client.CoreV1().Secrets(installNamespace)
	secret := must(secrets.Get(w.ctx, "cloud", metav1.GetOptions{}))
	edited := regexp.MustCompile(pattern).ReplaceAll(secret.Data["config"], []byte(replacement))
	if bytes.Equal(edited, secret.Data["config"]) {
		w.Fatalf("the config has no %s", pattern)
	}
	secret.Data["config"] = edited
	must(secrets.Update(w.ctx, secret, metav1.UpdateOptions{}))
}

// run checks what holds of every command: it writes nothing, shows no credential, and gives each finding a fix.
func (w *world) run(command func(context.Context, doctor.Options) (*doctor.Report, error)) report {
	w.Helper()
	w.sim.Calls().Reset()
	found, err := command(w.ctx, w.options)
	w.must(err)
	if writes := w.sim.Calls().Counts().Writes(); writes > 0 {
		w.Errorf("the command made %d writes to the cloud", writes)
	}
	var text, json strings.Builder
	w.must(errors.Join(found.WriteText(&text), found.WriteJSON(&json)))
	for _, credential := range w.sim.Credentials() {
		if strings.Contains(text.String()+json.String(), credential) {
			w.Errorf("the report holds a credential:\n%s", text.String())
		}
	}
	for _, f := range found.Findings {
		if f.Object == "" || f.Cause == "" || f.Fix == "" || strings.Contains(f.Cause+f.Fix, "%!") {
			w.Errorf("incomplete finding %+v", f)
		}
	}
	if testing.Verbose() {
		w.Log("\n" + text.String())
	}
	return report{found, w.T, text.String(), json.String()}
}

func (w *world) doctor() report { w.Helper(); return w.run(doctor.Doctor) }
func (w *world) nodes() report  { w.Helper(); return w.run(doctor.Nodes) }

func (w *world) volumes(orphans bool) report {
	w.Helper()
	return w.run(func(ctx context.Context, o doctor.Options) (*doctor.Report, error) {
		return doctor.Volumes(ctx, o, orphans)
	})
}

func (w *world) explain(text string) report {
	w.Helper()
	subject := must(doctor.ParseSubject(text))
	subject.Namespace = appNamespace
	return w.run(func(ctx context.Context, o doctor.Options) (*doctor.Report, error) {
		return doctor.Explain(ctx, o, subject)
	})
}

type report struct {
	*doctor.Report
	t          *testing.T
	text, json string
}

func (r report) expectNothing() report {
	r.t.Helper()
	if len(r.Findings)+len(r.Skipped) > 0 {
		r.t.Errorf("want nothing reported, got:\n%s", r.text)
	}
	return r
}

// expect wants a finding that has each of the texts.
func (r report) expect(severity doctor.Severity, check doctor.Check, texts ...string) report {
	r.t.Helper()
	for _, f := range r.Findings {
		if f.Severity == severity && f.Check == check && containsAll(f.Object+" "+f.Cause+" FIX "+f.Fix, texts...) {
			return r
		}
	}
	r.t.Errorf("want a %s of kind %s that says %q, got:\n%s", severity, check, texts, r.json)
	return r
}

// expectOnly wants one problem, and no other that would send the operator astray.
func (r report) expectOnly(check doctor.Check, texts ...string) report {
	r.t.Helper()
	return r.expect(doctor.Problem, check, texts...).expectProblems(1)
}

func (r report) expectProblems(want int) report {
	r.t.Helper()
	if r.Problems() != want {
		r.t.Errorf("want %d problems, got:\n%s", want, r.text)
	}
	return r
}

func (r report) expectSkipped(texts ...string) report {
	r.t.Helper()
	for _, skip := range r.Skipped {
		if containsAll(skip.What+" "+skip.Why, texts...) {
			return r
		}
	}
	r.t.Errorf("want a skip that says %q, got:\n%s", texts, r.text)
	return r
}

// expectEnd checks the last link of the only chain.
func (r report) expectEnd(link string, state doctor.LinkState) report {
	r.t.Helper()
	if len(r.Chains) != 1 {
		r.t.Fatalf("want one chain, got:\n%s", r.text)
	}
	if last := r.Chains[0].Links[len(r.Chains[0].Links)-1]; last.Link != link || last.State != state {
		r.t.Errorf("want the chain to end with %s %s, got:\n%s", link, state, r.text)
	}
	return r
}

func containsAll(text string, parts ...string) bool {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return false
		}
	}
	return true
}
