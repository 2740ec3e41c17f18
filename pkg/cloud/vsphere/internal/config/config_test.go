package config

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	iniStart  = "[VirtualCenter \"vc\"]\nuser = u\n"
	iniLogin  = iniStart + "password = p\n"
	yamlStart = "vcenter:\n  vc:\n    user: u\n"
)

func TestMain(m *testing.M) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "VSPHERE_") {
			_ = os.Unsetenv(name)
		}
	}
	m.Run()
}

func load(text string, secrets cloud.SecretReader) (Config, error) {
	source := cloud.ConfigSource{Name: "test.conf", Read: func(context.Context) ([]byte, error) { return []byte(text), nil }}
	return Load(context.Background(), source, secrets)
}

func mustLoad(t *testing.T, text string) Config {
	t.Helper()
	config, err := load(text, nil)
	if err != nil {
		t.Fatalf("%q: %v", text, err)
	}
	return config
}

func sample(t testing.TB, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func equal(t *testing.T, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

// refused checks that the error has each part, and nothing of the password Winter.
func refused(t *testing.T, text string, parts ...string) {
	t.Helper()
	_, err := load(text, nil)
	if cloud.KindOf(err) != cloud.Precondition || strings.Contains(err.Error(), "Winter") {
		t.Fatalf("%q: got %v", text, err)
	}
	for _, part := range append(parts, "test.conf") {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("%q: %q is not in: %v", text, part, err)
		}
	}
}

func TestFileSavedOnWindows(t *testing.T) {
	equal(t, mustLoad(t, sample(t, "csi-vsphere-windows.conf")), Config{
		ClusterID: "shop-prod",
		VCenters: []VCenter{{
			Host: "vcenter.example", Port: 443, User: `CORP\svc-k8s`, Password: NewPassword(`p#ss;w"rd`), Datacenters: []string{"DC One", "DC2"},
		}},
		Snapshots: SnapshotLimits{3, 3, 3},
	})
}

func TestInTreeFileAndYAMLGiveTheSameConnection(t *testing.T) {
	want := VCenter{
		Host: "vcenter.example", Port: 443, User: "svc-k8s@vsphere.example", Password: NewPassword("example-only"),
		Insecure: true, Datacenters: []string{"Lab"},
	}
	yaml := sample(t, "vsphere-cloud-provider.yaml")
	equal(t, mustLoad(t, yaml).VCenters, []VCenter{want})
	equal(t, mustLoad(t, strings.ReplaceAll(yaml, "insecureFlag", "insecure-flag")).VCenters, []VCenter{want})
	want.DefaultDatastore = "Pod1/ds-08"
	equal(t, mustLoad(t, sample(t, "vsphere-intree.conf")).VCenters, []VCenter{want})
	equal(t, mustLoad(t, `[Global]
		server = https://VCenter.example/sdk
		user = svc-k8s@vsphere.example ; the service account
		password = example-only
		insecure-flag
		datacenter = Lab
		datastore = Pod1/ds-08`).VCenters, []VCenter{want})
}

func TestPasswordThatWouldBeCutOrChangedIsRefused(t *testing.T) {
	refused(t, sample(t, "csi-vsphere-unquoted.conf"), "line 6", "quote it")
	for _, value := range []string{
		`Winter;x`, `Winter #x`, `#Winter`, `Winter"b"c`, `"Winter\tb"`, `"Winter\nb"`, `'Winter'`, `“Winter”`, `Winter\b`, `"Winter`, `"Winter"x`, "Winter\\\nx",
	} {
		refused(t, iniStart+"Password = "+value, "line 3", "quote it")
	}
	for _, value := range []string{`Winter #x`, `!Winter`, `&Winter`, `&Winter x`, `[Winter]`, `{Winter}`, `"Winter\tb"`} {
		refused(t, yamlStart+"    password: "+value, "line 4", "quote it")
	}
	refused(t, "[Global]\nuser = \"CORP\\tom\"", "line 2", "user")
}

func TestPasswordIsReadAsWritten(t *testing.T) {
	for text, want := range map[string]string{
		iniStart + `password = "a#b;c" ; rotated in May`: "a#b;c",
		iniStart + `password = "a\\t\" "`:                `a\t" `,
		iniStart + `password = it's $x=ü`:                "it's $x=ü",
		yamlStart + "    password: 0123":                 "0123",
		yamlStart + "    password: no":                   "no",
		yamlStart + "    password: a#b":                  "a#b",
		yamlStart + `    password: '*a\t #b' # note`:     `*a\t #b`,
		yamlStart + "    password: |\n      abc\n":       "abc",
	} {
		equal(t, mustLoad(t, text).VCenters[0].Password.Reveal(), want)
	}
}

func TestBadFileGetsAnErrorThatQuotesNothing(t *testing.T) {
	for text, part := range map[string]string{
		iniStart + "password: Winter":          "line 3",
		iniStart + "password":                  "no value",
		iniStart + "password = \"Winter\x00\"": "line 3",
		iniStart:                               "no password",
		iniLogin + "port = Winter":             "port",
		iniLogin + "insecure-flag = Winter":    "insecure-flag",
		iniLogin + "[VirtualCenter \"VC\"]\nuser = u\npassword = p":         "twice",
		iniLogin + "[Labels]\nzone = z\ntopology-categories = a":            "both",
		iniLogin + "[Snapshot]\nglobal-max-snapshots-per-block-volume = -1": "global-max",
		"[VirtualCenter \"u:Winter@vc\"]":                                   "address",
		"[Global]\nuser = u":                                                "no vCenter",
		yamlStart + "    password: *Winter":                                 "single quotes",
		yamlStart + "    password: Winter: x":                               "line 4",
		iniStart + "password =\u00a0Winter":                                 "line 3 has a no-break space",
		"```yaml\nglobal: {}":                                               "fence",
		"global: Winter":                                                    "line 1",
		"apiVersion: v1\nkind: Secret":                                      "manifest",
		"global: {server: vc, secretName: login}":                           "--kubeconfig",
	} {
		refused(t, text, part)
	}
}

func TestPasswordNeverPrints(t *testing.T) {
	config := mustLoad(t, iniStart+"password = Winter")
	hidden := struct{ config Config }{config}
	var out bytes.Buffer
	for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q"} {
		fmt.Fprintf(&out, verb+verb, config, hidden)
	}
	for _, handler := range []slog.Handler{slog.NewTextHandler(&out, nil), slog.NewJSONHandler(&out, nil)} {
		slog.New(handler).Info("loaded", "config", config, "password", config.VCenters[0].Password)
	}
	if err := json.NewEncoder(&out).Encode(config); err != nil {
		t.Fatal(err)
	}
	if strings.Contains(out.String(), "Winter") || !strings.Contains(out.String(), redacted) {
		t.Fatal(out.String())
	}
}

func TestVCentersFallBackToGlobalWhichTheEnvironmentOverrides(t *testing.T) {
	t.Setenv("VSPHERE_PASSWORD", "from#env")
	t.Setenv("VSPHERE_VCENTER_PORT", "8443")
	t.Setenv("VSPHERE_VCENTER_X", "fd00::1")
	t.Setenv("VCENTER_X_USERNAME", "x")
	equal(t, mustLoad(t, `[Global]
		user = all
		password = old
		insecure-flag = yes
		[VirtualCenter "b:444"]
		password = own
		insecure-flag = false
		ca-file = /ca.pem
		migration-datastore-url = ds:///vmfs/volumes/1/
		[VirtualCenter "a"]`).VCenters, []VCenter{
		{Host: "a", Port: 8443, User: "all", Password: NewPassword("from#env"), Insecure: true},
		{Host: "b", Port: 444, User: "all", Password: NewPassword("own"), CAFile: "/ca.pem", MigrationDatastoreURL: "ds:///vmfs/volumes/1/"},
		{Host: "fd00::1", Port: 8443, User: "x", Password: NewPassword("from#env"), Insecure: true},
	})
}

func TestCredentialsKeptElsewhereWin(t *testing.T) {
	want := []VCenter{{Host: "vc", Port: 443, User: "stored", Password: NewPassword("a#b ")}}
	for _, data := range []map[string][]byte{
		{"VC.username": []byte("stored\n"), "VC.password": []byte("a#b \n"), "other.password": []byte("no")},
		{"server_1": []byte("vc"), "username_1": []byte("stored"), "password_1": []byte("a#b ")},
	} {
		config, err := load(iniLogin+"[Global]\nsecret-name = login\nsecret-namespace = infra",
			func(_ context.Context, namespace, name string) (map[string][]byte, error) {
				equal(t, namespace+"/"+name, "infra/login")
				return data, nil
			})
		equal(t, err, nil)
		equal(t, config.VCenters, want)

		directory := t.TempDir()
		for key, value := range data {
			equal(t, os.WriteFile(filepath.Join(directory, key), value, 0o600), nil)
		}
		equal(t, mustLoad(t, fmt.Sprintf("global: {server: vc, secretsDirectory: %q}", directory)).VCenters, want)
	}
	refused(t, fmt.Sprintf("global: {server: vc, secretsDirectory: %q}", t.TempDir()), "vc.username")
}

func TestTopologyKeysAreThoseOfTheOfficialDriver(t *testing.T) {
	equal(t, mustLoad(t, iniLogin+"[Labels]\ntopology-categories = \"k8s-zone, rack\"").Topology, []Category{
		{Name: "k8s-zone", Label: "topology.csi.vmware.com/k8s-zone"}, {Name: "rack", Label: "topology.csi.vmware.com/rack"},
	})
	equal(t, mustLoad(t, iniLogin+"[Labels]\nzone = z\nregion = r\n[TopologyCategory \"z\"]\nlabel = topology.kubernetes.io/zone").Topology, []Category{
		{Name: "r", Label: "failure-domain.beta.kubernetes.io/region", InTreeLabel: "topology.csi.vmware.com/region"},
		{Name: "z", Label: "topology.kubernetes.io/zone", InTreeLabel: "topology.csi.vmware.com/zone"},
	})
}

func TestSnapshotLimitsFallBackToTheGlobalOne(t *testing.T) {
	text := iniLogin + "[Snapshot]\nglobal-max-snapshots-per-block-volume = 5\ngranular-max-snapshots-per-block-volume-vsan = 8"
	equal(t, mustLoad(t, text).Snapshots, SnapshotLimits{Default: 5, VSAN: 8, VVol: 5})
}

func FuzzLoad(f *testing.F) {
	for _, name := range []string{"csi-vsphere-unquoted.conf", "csi-vsphere-windows.conf", "vsphere-intree.conf", "vsphere-cloud-provider.yaml"} {
		f.Add(sample(f, name))
	}
	for _, text := range []string{"[a]\nb = c\\", "[a]\nb = \"c\\\nd\"", "[a \"\\", "global: &a {password: *a}", "vcenter: {a: ~}", "[VirtualCenter]"} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(strings.ToLower(text), "directory") {
			t.Skip("the config would name a path to read")
		}
		config, err := load(text, nil)
		if err != nil {
			equal(t, cloud.KindOf(err), cloud.Precondition)
			return
		}
		equal(t, mustLoad(t, text), config)
		equal(t, len(config.VCenters) > 0, true)
		for _, v := range config.VCenters {
			if v.Host == "" || v.Port == 0 || v.User == "" || v.Password.Reveal() == "" {
				t.Fatalf("incomplete: %+v", v)
			}
		}
	})
}

func FuzzQuotedPasswordIsReadExactly(f *testing.F) {
	for _, password := range []string{`p#ss;w"rd`, `a\tb`, " ü ", `\`, "a\u00a0"} {
		f.Add(password)
	}
	f.Fuzz(func(t *testing.T, password string) {
		if strings.ContainsAny(password, "\r\n") {
			t.Skip("a line break ends the setting")
		}
		quoted := strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(password)
		if config, err := load(iniStart+`password = "`+quoted+`"`, nil); err == nil {
			equal(t, config.VCenters[0].Password.Reveal(), password)
		}
	})
}
