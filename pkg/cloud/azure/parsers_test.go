package azure

import (
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	sampleUUID    = "421c7e09-5a33-b1d4-8e60-2f91c70a445b"
	sampleCompute = "/subscriptions/" + sampleUUID + "/resourceGroups/MC_shop(1)/providers/Microsoft.Compute/"
	sampleConfig  = `"subscriptionId": "s", "resourceGroup": "g", "location": "l", "tenantId": "t", "aadClientId": "c", "aadClientSecret": "SECRET"`
)

func noEnvironment(string) string { return "" }

// checkPlainPath fails if an ID could be anything but a path in a URL.
func checkPlainPath(t *testing.T, id string) {
	t.Helper()
	if parsed, err := url.Parse("https://arm" + id); err != nil || parsed.Path != id || path.Clean(id) != id {
		t.Errorf("%q is not a plain path", id)
	}
}

func FuzzIDs(f *testing.F) {
	for _, seed := range []string{
		sampleCompute + "disks/pvc-1", strings.ToUpper(sampleCompute + "disks/a"), sampleCompute + "disks/..", sampleCompute + "disks/a?b", sampleCompute + "disks/a%2fb",
		sampleCompute + "virtualMachines/a", sampleCompute + "virtualMachineScaleSets/a_b/virtualMachines/a_b_3", sampleUUID + "@s/Größe/n/7", sampleUUID + "@s/../n", "",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := parseDiskID(text); err == nil {
			checkPlainPath(t, id.String())
			if again, err := parseDiskID(id.diskID()); err != nil || again.diskID() != id.diskID() {
				t.Errorf("the canonical form of %q reads as %v, %v", text, again, err)
			}
		}
		place, isVM := parseVMPlace(text)
		if uuid, nodePlace, isNode := parseNodeID(cloud.NodeID(text)); isNode {
			place, isVM = nodePlace, true
			if id, err := formatNodeID(uuid, place); err == nil && string(id) != strings.ToLower(text) {
				t.Errorf("node ID %q is written back as %q", text, id)
			}
		}
		if again, _ := parseVMPlace(place.vmID()); isVM {
			if checkPlainPath(t, place.armID()); again != place {
				t.Errorf("the VMID of %q reads as %v", text, again)
			}
		}
		if name := resourceName(text, maxResourceName); len(name) > maxResourceName || !validNewName.MatchString(name) {
			t.Errorf("%q becomes %q, which Azure would refuse", text, name)
		}
	})
}

func TestLongestNodeIDFitsKubernetes(t *testing.T) {
	place, ok := newVMPlace(resourceGroup{sampleUUID, strings.Repeat("g", 90)}, strings.Repeat("n", 64), "2147483647")
	id, err := formatNodeID(sampleUUID, place)
	if _, again, _ := parseNodeID(id); !ok || err != nil || again != place {
		t.Errorf("got %q, %v", id, err)
	}
}

func FuzzParameters(f *testing.F) {
	f.Add("skuName", "Premium_LRS", "tags", "a=b,c=${pv.metadata.name}")
	f.Add("resourceGroup", "../x", "DEVICE-SETTING/queue", "")
	f.Add("tags", "a=b;;=", "tagValueDelimiter", "=")
	f.Add("diskName", "${pvc.metadata.name}/..", "csi.storage.k8s.io/pv/name", "?")
	b := &backend{config: config{home: resourceGroup{"s", "g"}, location: "l"}}
	f.Fuzz(func(t *testing.T, key1, value1, key2, value2 string) {
		given := cloud.Parameters{key1: value1, key2: value2}
		disk, diskErr := b.newOrder(cloud.CreateRequest{Name: "a", Parameters: given})
		snapshot, snapshotErr := b.newSnapshotOrder(cloud.SnapshotRequest{Name: "a", Source: sampleCompute + "disks/a", Parameters: given})
		for id, err := range map[*resourceID]error{&disk.id: diskErr, &snapshot.id: snapshotErr} {
			if err == nil {
				checkPlainPath(t, id.String())
			} else if cloud.KindOf(err) != cloud.Invalid {
				t.Errorf("error %q is not Invalid", err)
			}
		}
	})
}

func FuzzConfig(f *testing.F) {
	for _, seed := range []string{"{" + sampleConfig + "}", "{" + sampleConfig + ",}", "null", "[]", "aadClientSecret: [SECRET", `{"cloud": 1}`, "{} {}"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if parsed, err := parseConfig(text, noEnvironment); err == nil {
			checkPlainPath(t, parsed.home.String())
			if !strings.HasPrefix(parsed.endpoint, "https://") || parsed.identity.method == "" {
				t.Errorf("accepted endpoint %q with method %q", parsed.endpoint, parsed.identity.method)
			}
		}
	})
}

func TestConfigSavedOnWindowsIsRead(t *testing.T) {
	got, err := readConfig(t.Context(), cloud.ConfigFile("testdata/azure-windows.json"))
	want := config{
		home: resourceGroup{"22222222-2222-2222-2222-222222222222", "MC_shop_prod_westeurope"}, location: "westeurope", edgeZoneType: "EdgeZone",
		environment: environments["AzurePublicCloud"],
		identity:    identity{method: clientSecret, tenant: "11111111-1111-1111-1111-111111111111", client: "33333333-3333-3333-3333-333333333333", secret: "example-only"},
	}
	if err != nil || got != want {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestConfigChoosesTheCloud(t *testing.T) {
	for text, endpoint := range map[string]string{
		`{"cloud": " azurechinacloud ", ` + sampleConfig + "}":                          "https://management.chinacloudapi.cn",
		`{"Cloud": "AzureUSGovernment", ` + sampleConfig + "}":                          "https://management.usgovcloudapi.net",
		`{"resourceManagerEndpoint": "https://ARM.example:8443/",` + sampleConfig + "}": "https://arm.example:8443",
		strings.ReplaceAll(sampleConfig, ", ", "\n"):                                    "https://management.azure.com",
	} {
		if got, err := parseConfig([]byte(text), noEnvironment); err != nil || got.endpoint != endpoint {
			t.Errorf("%s: got %q, %v", text, got.endpoint, err)
		}
	}
}

func TestBrokenConfigIsExplainedWithoutItsSecret(t *testing.T) {
	for text, want := range map[string]string{
		"{\n" + sampleConfig + "\n\"cloud\": \"\"}": "line 3",
		`["SECRET"]`:                    "not a JSON object",
		`{"aadClientSecret": "SECRET"}`: "subscriptionId is missing",
		`{"AADCLIENTSECRET": "other", ` + sampleConfig + "}":                   "aadClientSecret is given twice",
		`{"cloud": "AzureChinaClod", ` + sampleConfig + "}":                    `did you mean "AzureChinaCloud"`,
		`{"resourceManagerEndpoint": "http://arm", ` + sampleConfig + "}":      "https://HOST",
		`{"useManagedIdentityExtension": "SECRET", ` + sampleConfig + "}":      "neither true nor false",
		`{"subscriptionId": "s", "resourceGroup": "g", "location": "l"}`:       "no way to log in",
		`{"useFederatedWorkloadIdentityExtension": true,` + sampleConfig + "}": "no token file",
	} {
		if _, err := parseConfig([]byte(text), noEnvironment); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "SECRET") {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

// documentedKeys returns the first name in each row of the tables under a heading.
func documentedKeys(t *testing.T, file, heading string) (keys []string) {
	page, err := os.ReadFile("../../../docs/" + file)
	if err != nil {
		t.Fatal(err)
	}
	_, section, _ := strings.Cut(string(page), "\n## "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n## ")
	for _, match := range regexp.MustCompile("(?m)^\\| `([^`]+)`").FindAllStringSubmatch(section, -1) {
		keys = append(keys, match[1])
	}
	return slices.Sorted(slices.Values(keys))
}

func TestDocsListExactlyTheKeysThatAreRead(t *testing.T) {
	for _, c := range []struct {
		file, heading string
		keys          []string
	}{
		{"azure-parameters.md", "StorageClass", storageClassKeys.Names()},
		{"azure-parameters.md", "VolumeSnapshotClass", snapshotClassKeys.Names()},
		{"azure-parameters.md", "VolumeAttributesClass", attributesClassKeys.Names()},
		{"azure.md", "Config", configKeys},
	} {
		want := slices.DeleteFunc(slices.Sorted(slices.Values(c.keys)), func(key string) bool { return strings.HasPrefix(key, "csi.storage.k8s.io/") })
		if got := documentedKeys(t, c.file, c.heading); !slices.Equal(got, want) {
			t.Errorf("%s in %s lists\n%q, and the code has\n%q", c.heading, c.file, got, want)
		}
	}
}
