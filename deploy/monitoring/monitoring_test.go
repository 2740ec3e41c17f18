// Package monitoring_test checks the dashboard, the alerts and the manual against
// what the running programs serve.
package monitoring_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

func TestMain(m *testing.M) { apiserver.Main(m) }

var (
	selectorPattern = regexp.MustCompile(`(berth_\w+)(?:\{([^}]*)\})?`)
	matcherPattern  = regexp.MustCompile(`(\w+)(=~|!~|!=|=)"([^"]*)"`)
	groupingPattern = regexp.MustCompile(`by \(([^)]*)\)`)
	templatePattern = regexp.MustCompile(`\$labels\.(\w+)|\{\{(\w+)\}\}`)
)

// query is an expression, and the text in which its labels are shown.
type query struct{ expr, shown string }

// served holds the values of each label of each series name.
type served map[string]map[string][]string

func TestEachMetricInUseIsServedAndEachOneServedIsDocumented(t *testing.T) {
	queries := slices.Concat(alertQueries(t), dashboardQueries(t))
	addresses := startBerth(t)
	var metrics served
	// Some series appear only once the attach has been made.
	testenv.Eventually(t, func() (err error) {
		if metrics, err = scrape(addresses); err != nil {
			return err
		}
		for _, q := range queries {
			err = errors.Join(err, metrics.check(q))
		}
		return err
	})

	for _, wrong := range []query{
		{expr: `berth_nothing_total`},
		{expr: `berth_attacher_backlog{node="a"}`},
		{expr: `berth_attacher_backlog{operation="attack"}`},
		{expr: `berth_rpc_duration_seconds_count{code=~"OK|Forbidden"}`},
		{expr: `sum by (vm) (berth_attacher_backlog)`},
		{expr: `sum(berth_attacher_backlog)`, shown: "{{operation}}"},
	} {
		if metrics.check(wrong) == nil {
			t.Errorf("the check accepts %+v", wrong)
		}
	}
	manual := string(must(os.ReadFile("../../docs/monitoring.md")))
	for name := range metrics {
		if family := regexp.MustCompile(`_(bucket|sum|count)$`).ReplaceAllString(name, ""); !strings.Contains(manual, "`"+family+"`") {
			t.Errorf("docs/monitoring.md lacks %s", family)
		}
	}
}

func (s served) check(q query) error {
	var grouped []string
	for _, clause := range groupingPattern.FindAllStringSubmatch(q.expr, -1) {
		grouped = append(grouped, strings.Split(clause[1], ", ")...)
	}
	for _, label := range templatePattern.FindAllStringSubmatch(q.shown, -1) {
		if !slices.Contains(grouped, label[1]+label[2]) {
			return fmt.Errorf("%s drops the label in %s", q.expr, label[0])
		}
	}
	selectors := selectorPattern.FindAllStringSubmatch(q.expr, -1)
	if len(selectors) == 0 {
		return fmt.Errorf("%s uses no metric of Berth", q.expr)
	}
	for _, selector := range selectors {
		labels, exists := s[selector[1]]
		if !exists {
			return fmt.Errorf("%s is not served", selector[1])
		}
		for _, label := range grouped {
			if labels[label] == nil {
				return fmt.Errorf("%s has no label %s", selector[1], label)
			}
		}
		for _, matcher := range matcherPattern.FindAllStringSubmatch(selector[2], -1) {
			if err := checkValues(matcher[1], matcher[3], labels[matcher[1]]); err != nil {
				return fmt.Errorf("%s: %w", selector[0], err)
			}
		}
	}
	return nil
}

func checkValues(label, pattern string, values []string) error {
	for code := codes.OK; label == "code" && values != nil && code <= codes.Unauthenticated; code++ {
		values = append(values, code.String())
	}
	for alternative := range strings.SplitSeq(pattern, "|") {
		if alternative != "$job" && !slices.ContainsFunc(values, regexp.MustCompile("^"+alternative+"$").MatchString) {
			return fmt.Errorf("%s is never %s, only %v", label, alternative, values)
		}
	}
	return nil
}

func scrape(addresses []string) (served, error) {
	metrics := served{}
	for _, address := range addresses {
		response, err := http.Get("http://" + address + "/metrics")
		if err != nil {
			return nil, err
		}
		text, err := io.ReadAll(response.Body)
		if err := errors.Join(err, response.Body.Close()); err != nil {
			return nil, err
		}
		for _, series := range regexp.MustCompile(`(?m)^`+selectorPattern.String()).FindAllStringSubmatch(string(text), -1) {
			if metrics[series[1]] == nil {
				metrics[series[1]] = map[string][]string{"job": {"added by Prometheus"}}
			}
			for _, label := range matcherPattern.FindAllStringSubmatch(series[2], -1) {
				metrics[series[1]][label[1]] = append(metrics[series[1]][label[1]], label[3])
			}
		}
	}
	return metrics, nil
}

func alertQueries(t *testing.T) (queries []query) {
	var file struct {
		Groups []struct {
			Name  string
			Rules []struct {
				Alert, Expr, For string
				Labels           struct{ Severity string }
				Annotations      struct{ Summary, Description string }
			}
		}
	}
	if err := yaml.UnmarshalStrict(must(os.ReadFile("alerts.yaml")), &file); err != nil {
		t.Fatal(err)
	}
	for _, rule := range file.Groups[0].Rules {
		queries = append(queries, query{rule.Expr, rule.Annotations.Summary + rule.Annotations.Description})
	}
	return queries
}

func dashboardQueries(t *testing.T) (queries []query) {
	var dashboard struct {
		Templating struct {
			List []struct{ Type, Query string }
		}
		Panels []struct {
			Targets []struct{ Expr, LegendFormat string }
		}
	}
	if err := json.Unmarshal(must(os.ReadFile("dashboard.json")), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatal("the dashboard has no panels:", err)
	}
	for _, variable := range dashboard.Templating.List {
		if variable.Type == "query" {
			queries = append(queries, query{expr: variable.Query})
		}
	}
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, query{target.Expr, target.LegendFormat})
		}
	}
	return queries
}

// startBerth runs a controller and an attacher, gives them one attach that meets
// one cloud error, and returns where they serve their metrics.
func startBerth(t *testing.T) (addresses []string) {
	const driver = "disk.csi.azure.com"
	api, ctx, create := apiserver.Shared(t), t.Context(), metav1.CreateOptions{}
	dir := must(os.MkdirTemp("", "berth-")) // A socket needs a short path.
	cloud := must(azure.Start(sim.Options{Dir: filepath.Join(dir, "cloud"), VMs: 1, Speedup: 100}))
	berth := &rig.Rig{Berth: must(rig.Build(dir)), Kind: "azure", Cloud: cloud, Dir: dir}
	t.Cleanup(func() {
		if err := errors.Join(berth.Close(), cloud.Close(), os.RemoveAll(dir)); err != nil {
			t.Error(err)
		}
	})
	cloud.Faults().Inject(sim.Fault{Kind: sim.ServerError, Operation: sim.ReadVM, Times: 1})

	addresses = []string{freeAddress(), freeAddress()}
	controller, _, err := berth.StartController(ctx, "controller", "--kubeconfig", api.Kubeconfig, "--failover", "--http-endpoint", addresses[0])
	if err != nil {
		t.Fatal(err)
	}
	attacher := must(rig.Start(filepath.Join(dir, "attacher.log"), nil, berth.Berth,
		"attacher", "--csi-address", controller.Endpoint, "--kubeconfig", api.Kubeconfig, "--http-endpoint", addresses[1]))
	t.Cleanup(func() { attacher.Kill() })

	vm := cloud.VMs()[0]
	node, volume := metav1.ObjectMeta{Name: vm.Name}, metav1.ObjectMeta{Name: "data"}
	must(api.Client.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: node}, create))
	must(api.Client.StorageV1().CSINodes().Create(ctx, &storagev1.CSINode{ObjectMeta: node, Spec: storagev1.CSINodeSpec{
		Drivers: []storagev1.CSINodeDriver{{Name: driver, NodeID: string(vm.NodeID)}},
	}}, create))
	must(api.Client.CoreV1().PersistentVolumes().Create(ctx, &corev1.PersistentVolume{ObjectMeta: volume, Spec: corev1.PersistentVolumeSpec{
		Capacity:    corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		PersistentVolumeSource: corev1.PersistentVolumeSource{
			CSI: &corev1.CSIPersistentVolumeSource{Driver: driver, VolumeHandle: string(must(cloud.CreateDisk("data", 1<<30, vm.ID)).ID)},
		},
	}}, create))
	must(api.Client.StorageV1().VolumeAttachments().Create(ctx, &storagev1.VolumeAttachment{ObjectMeta: volume, Spec: storagev1.VolumeAttachmentSpec{
		Attacher: driver, NodeName: vm.Name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &volume.Name},
	}}, create))
	return addresses
}

func freeAddress() string {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
