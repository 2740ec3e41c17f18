package records_test

import (
	"fmt"
	"maps"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/berth-csi/berth/internal/records"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

func TestMain(m *testing.M) { apiserver.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func inNamespace(t *testing.T, namespace string) (*records.ConfigMaps, kubernetes.Interface) {
	client := apiserver.Shared(t).Client
	_, err := client.CoreV1().Namespaces().Create(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: namespace}}, metav1.CreateOptions{})
	check(t, err)
	return records.NewConfigMaps(client, namespace), client
}

func TestAnyKeyIsKeptUntilItIsDeleted(t *testing.T) {
	store, client := inNamespace(t, "keys")
	ctx := t.Context()
	want := map[string]string{"[ds 1] kubevols/ü.vmdk": "a", "[ds 1] kubevols/Ü.vmdk": "b", strings.Repeat("long/", 200): "c"}
	for key, value := range want {
		_, err := store.Add(ctx, vsphere.PathRecord, key, value)
		check(t, err)
		if other, err := store.Get(ctx, vsphere.CreateRecord, key); other != "" || err != nil {
			t.Errorf("another kind has %q for the key: %v", other, err)
		}
	}
	_, err := store.Add(ctx, vsphere.CreateRecord, "stays", "d")
	check(t, err)
	if got, err := store.List(ctx, vsphere.PathRecord); err != nil || !maps.Equal(got, want) {
		t.Errorf("listed %q: %v", got, err)
	}
	for key, value := range want {
		if got, err := store.Get(ctx, vsphere.PathRecord, key); got != value || err != nil {
			t.Errorf("got %q, want %q: %v", got, value, err)
		}
		check(t, store.Delete(ctx, vsphere.PathRecord, key))
		check(t, store.Delete(ctx, vsphere.PathRecord, key))
	}
	left, err := client.CoreV1().ConfigMaps("keys").List(ctx, metav1.ListOptions{})
	check(t, err)
	// Later versions must find what this one stored.
	stored := map[string]string{"version": "1", "key": "stays", "value": "d"}
	if len(left.Items) != 1 || left.Items[0].Name != "berth-create-ab90b11836e7dd5814b9004fa89a58c1" || !maps.Equal(left.Items[0].Data, stored) {
		t.Errorf("left %v", left.Items)
	}
}

func TestRacingWritersAgreeOnOneValue(t *testing.T) {
	store, _ := inNamespace(t, "race")
	var got [8]string
	var writers sync.WaitGroup
	for i := range got {
		writers.Go(func() {
			var err error
			if got[i], err = store.Add(t.Context(), vsphere.CreateRecord, "pvc-1", fmt.Sprint(i)); err != nil {
				t.Error(err)
			}
		})
	}
	writers.Wait()
	for _, value := range got {
		if value == "" || value != got[0] {
			t.Fatalf("the writers were told %q", got)
		}
	}
}

func TestRecordOfANewerFormatFailsOnlyItsOwnKey(t *testing.T) {
	store, client := inNamespace(t, "newer")
	ctx, configMaps := t.Context(), client.CoreV1().ConfigMaps("newer")
	_, err := store.Add(ctx, vsphere.PathRecord, "new", "a")
	check(t, err)
	all, err := configMaps.List(ctx, metav1.ListOptions{})
	check(t, err)
	newer := all.Items[0]
	check(t, configMaps.Delete(ctx, newer.Name, metav1.DeleteOptions{}))
	newer.Data["version"], newer.ResourceVersion = "2", ""
	_, err = configMaps.Create(ctx, &newer, metav1.CreateOptions{})
	check(t, err)
	_, err = store.Add(ctx, vsphere.PathRecord, "old", "b")
	check(t, err)

	if _, err := store.Add(ctx, vsphere.PathRecord, "new", "c"); err == nil || !strings.Contains(err.Error(), newer.Name) {
		t.Errorf("got %v, want an error that names the ConfigMap", err)
	}
	if got, err := store.List(ctx, vsphere.PathRecord); err != nil || !maps.Equal(got, map[string]string{"old": "b"}) {
		t.Errorf("listed %q: %v", got, err)
	}
}

func TestRefusalIsNotTakenForAbsence(t *testing.T) {
	config := rest.CopyConfig(apiserver.Shared(t).Config)
	config.Impersonate.UserName = "nobody"
	if _, err := records.NewConfigMaps(kubernetes.NewForConfigOrDie(config), "default").Get(t.Context(), vsphere.PathRecord, "a"); err == nil {
		t.Error("a forbidden get succeeded")
	}
	migrations, err := records.NewMigrations(config)
	check(t, err)
	if _, err := migrations.List(t.Context()); err == nil {
		t.Error("a forbidden list succeeded")
	}
}

const migrationCRD = `
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: cnsvspherevolumemigrations.cns.vmware.com}
spec:
  group: cns.vmware.com
  scope: Cluster
  names: {kind: CnsVSphereVolumeMigration, plural: cnsvspherevolumemigrations}
  versions:
  - name: v1alpha1
    served: true
    storage: true
    schema:
      openAPIV3Schema:
        type: object
        properties:
          spec:
            type: object
            required: [volumeid, volumepath]
            properties: {volumeid: {type: string}, volumepath: {type: string}, protectvolumefromvmdelete: {type: boolean}}
`

func TestMigrationsAreKeptOnlyWhereTheirCRDExists(t *testing.T) {
	const path, disk = cloud.VolumeID("[pod/ds 1] kubevols/a.vmdk"), cloud.DiskID("6a1c2d3e-0000-4000-8000-00000000000f")
	ctx, config := t.Context(), apiserver.Shared(t).Config
	migrations, err := records.NewMigrations(config)
	check(t, err)
	addAndList := func() map[cloud.VolumeID]cloud.DiskID {
		check(t, migrations.Add(ctx, path, disk))
		listed, err := migrations.List(ctx)
		check(t, err)
		return listed
	}
	if listed := addAndList(); len(listed) != 0 {
		t.Errorf("listed %v without a CRD", listed)
	}
	check(t, migrations.Delete(ctx, disk))

	var crd unstructured.Unstructured
	check(t, yaml.Unmarshal([]byte(migrationCRD), &crd.Object))
	crds := schema.GroupVersionResource{Group: "apiextensions.k8s.io", Version: "v1", Resource: "customresourcedefinitions"}
	_, err = dynamic.NewForConfigOrDie(config).Resource(crds).Create(ctx, &crd, metav1.CreateOptions{})
	check(t, err)
	testenv.Eventually(t, func() error {
		if listed := addAndList(); listed[path] != disk {
			return fmt.Errorf("listed %v", listed)
		}
		return nil
	})
	if listed := addAndList(); len(listed) != 1 {
		t.Errorf("listed %v after a second add", listed)
	}
	check(t, migrations.Delete(ctx, disk))
	if listed, err := migrations.List(ctx); len(listed) != 0 || err != nil {
		t.Errorf("listed %v after the delete: %v", listed, err)
	}
}
