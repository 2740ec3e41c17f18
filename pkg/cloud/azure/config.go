package azure

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strconv"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/configtext"
	"github.com/berth-csi/berth/pkg/internal/params"
)

// config is what Berth takes from azure.json.
type config struct {
	home     resourceGroup
	location string
	// edgeZone and edgeZoneType are the extended location of new disks and snapshots.
	edgeZone, edgeZoneType string
	// mayLackScaleSets is true if the config says that the nodes are in none.
	mayLackScaleSets bool

	environment
	// stack is true on Azure Stack Hub, which has older APIs and fewer SKUs.
	stack                  bool
	caFile                 string
	diskVersion, vmVersion string

	identity identity
}

// environment is the hosts of one Azure cloud. With a resourceManagerEndpoint,
// authority and audience are empty until that endpoint has been asked.
type environment struct {
	name, endpoint, authority, audience string
}

var environments = map[string]environment{
	"AzurePublicCloud":       {"", "https://management.azure.com", "https://login.microsoftonline.com/", "https://management.core.windows.net/"},
	"AzureChinaCloud":        {"", "https://management.chinacloudapi.cn", "https://login.chinacloudapi.cn/", "https://management.core.chinacloudapi.cn/"},
	"AzureUSGovernmentCloud": {"", "https://management.usgovcloudapi.net", "https://login.microsoftonline.us/", "https://management.core.usgovcloudapi.net/"},
}

const stackCloud = "AzureStackCloud"

var (
	regionPattern  = regexp.MustCompile(`^[a-z0-9][a-z0-9-]{0,63}$`)
	versionPattern = regexp.MustCompile(`^(\d{4}-\d\d-\d\d(-preview)?)?$`)
)

// configKeys is every key that has an effect. The file is shared with the cloud
// controller manager, so any other key is ignored.
var configKeys = []string{
	"cloud", "resourceManagerEndpoint", "disableAzureStackCloud", "caFile", "diskApiVersion", "vmApiVersion",
	"subscriptionId", "resourceGroup", "location", "extendedLocationName", "extendedLocationType", "vmType",
	"tenantId", "aadClientId", "aadClientSecret", "aadClientCertPath", "aadClientCertPassword",
	"useFederatedWorkloadIdentityExtension", "aadFederatedTokenFile", "useManagedIdentityExtension", "userAssignedIdentityID",
}

// configValues holds trimmed values under the spellings of configKeys.
type configValues map[string]string

func readConfig(ctx context.Context, source cloud.ConfigSource) (config, error) {
	text, err := configtext.Read(ctx, source)
	if err != nil {
		return config{}, err
	}
	parsed, err := parseConfig(text, os.Getenv)
	if err != nil {
		return config{}, cloud.Errorf(cloud.Precondition, "cloud config %s: %w", source.Name, err)
	}
	return parsed, nil
}

func parseConfig(text []byte, getenv func(string) string) (config, error) {
	values, err := decodeConfig(text)
	if err != nil {
		return config{}, err
	}
	c := config{
		home:     resourceGroup{values["subscriptionId"], values["resourceGroup"]},
		location: regionName(values["location"]),
		edgeZone: values["extendedLocationName"], edgeZoneType: cmp.Or(values["extendedLocationType"], "EdgeZone"),
		mayLackScaleSets: strings.EqualFold(values["vmType"], "standard"),
		caFile:           values["caFile"], diskVersion: values["diskApiVersion"], vmVersion: values["vmApiVersion"],
	}
	switch {
	case !subscriptionPattern.MatchString(c.home.subscription):
		return config{}, errors.New("subscriptionId is missing or malformed; set it to the ID of the nodes' subscription")
	case !c.home.valid():
		return config{}, errors.New("resourceGroup is missing or malformed; set it to the name of the nodes' resource group")
	case !regionPattern.MatchString(c.location):
		return config{}, errors.New("location is missing or malformed; set it to the nodes' region, such as westeurope")
	case !versionPattern.MatchString(c.diskVersion) || !versionPattern.MatchString(c.vmVersion):
		return config{}, errors.New("diskApiVersion or vmApiVersion is malformed; write it as a date, such as 2025-04-01")
	}
	if err := c.chooseCloud(values); err != nil {
		return config{}, err
	}
	c.identity, err = chooseIdentity(values, getenv)
	return c, err
}

// decodeConfig never quotes the text in an error, since it holds secrets.
func decodeConfig(text []byte) (configValues, error) {
	// The official driver also takes YAML.
	if !bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) {
		if converted, err := yaml.YAMLToJSONStrict(text); err == nil {
			text = converted
		}
	}
	var whole map[string]json.RawMessage
	if err := json.Unmarshal(text, &whole); err != nil {
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			line := 1 + bytes.Count(text[:max(0, syntax.Offset-1)], []byte("\n"))
			return nil, fmt.Errorf("line %d is not valid JSON; look there for a missing or extra comma, a comment or a wrong quote", line)
		}
		return nil, errors.New("it is not a JSON object; check that it is azure.json")
	}
	// The text is read again in order, since a map hides a key that is given twice.
	values, decoder := configValues{}, json.NewDecoder(bytes.NewReader(text))
	_, err := decoder.Token()
	for err == nil && decoder.More() {
		var written json.Token
		var value json.RawMessage
		if written, err = decoder.Token(); err == nil {
			err = decoder.Decode(&value)
		}
		if err == nil {
			err = values.set(fmt.Sprint(written), value)
		}
	}
	return values, err
}

func (v configValues) set(written string, raw json.RawMessage) error {
	key, err := params.OneOf(strings.TrimSpace(written), configKeys...)
	if err != nil {
		return nil
	}
	value := string(raw)
	if value == "null" {
		return nil
	} else if value != "true" && value != "false" && json.Unmarshal(raw, &value) != nil {
		return fmt.Errorf("%s must be text, true or false; put its value in double quotes", key)
	}
	value = strings.TrimSpace(value)
	if earlier, twice := v[key]; twice && earlier != value {
		return fmt.Errorf("%s is given twice with different values; remove one", key)
	}
	v[key] = value
	return nil
}

func (v configValues) flag(key string) (bool, error) {
	set, err := strconv.ParseBool(strings.ToLower(cmp.Or(v[key], "false")))
	if err != nil {
		return false, fmt.Errorf("%s is neither true nor false; set it to one of them", key)
	}
	return set, nil
}

func (c *config) chooseCloud(values configValues) error {
	name := cmp.Or(values["cloud"], "AzurePublicCloud")
	notStack, err := values.flag("disableAzureStackCloud")
	if err != nil {
		return err
	}
	if c.stack = strings.EqualFold(name, stackCloud) && !notStack; c.stack {
		c.diskVersion, c.vmVersion = cmp.Or(c.diskVersion, "2019-03-01"), cmp.Or(c.vmVersion, "2017-12-01")
	}
	if endpoint := strings.TrimRight(values["resourceManagerEndpoint"], "/"); endpoint != "" {
		if parsed, err := url.Parse(endpoint); err != nil || parsed.Host == "" || !strings.EqualFold(endpoint, "https://"+parsed.Host) {
			return errors.New("resourceManagerEndpoint is malformed; write it as https://HOST or https://HOST:PORT")
		}
		c.environment = environment{name: name, endpoint: strings.ToLower(endpoint)}
		return nil
	}
	// These are the names that the Azure CLI and instance metadata use.
	name = cmp.Or(map[string]string{"azurecloud": "AzurePublicCloud", "azureusgovernment": "AzureUSGovernmentCloud"}[strings.ToLower(name)], name)
	if name, err = params.OneOf(name, "AzurePublicCloud", "AzureChinaCloud", "AzureUSGovernmentCloud"); err != nil {
		return fmt.Errorf("cloud: %w. Any other cloud needs resourceManagerEndpoint", err)
	}
	c.environment = environments[name]
	return nil
}
