package config

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"gopkg.in/gcfg.v1/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	defaultPort          = "443"
	defaultSnapshotLimit = 3
)

// resolve turns the settings as written into checked ones.
func (f *file) resolve(ctx context.Context, secrets cloud.SecretReader) (config Config, err error) {
	config.ClusterID = cloud.ClusterID(strings.TrimSpace(f.Global.ClusterID))
	if config.Topology, err = f.categories(); err != nil {
		return Config{}, err
	}
	if config.Snapshots, err = f.snapshotLimits(); err != nil {
		return Config{}, err
	}
	if config.VCenters, err = f.vCenters(ctx, secrets); err != nil {
		return Config{}, err
	}
	return config, nil
}

func (f *file) vCenters(ctx context.Context, secrets cloud.SecretReader) ([]VCenter, error) {
	// The oldest in-tree form names its only vCenter in the global section.
	if server := cmp.Or(f.Global.Server, f.Workspace.Server); server != "" && len(f.VirtualCenter) == 0 {
		f.sectionOf(server)
	}
	if len(f.VirtualCenter) == 0 {
		return nil, errors.New(`it names no vCenter; add a [VirtualCenter "HOST"] section, or in YAML a vcenter entry with a server`)
	}
	var vCenters []VCenter
	listed := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(f.VirtualCenter)) {
		settings := f.VirtualCenter[name].inherit(f.Global)
		settings.Server = cmp.Or(settings.Server, name, f.Global.Server)
		if len(f.VirtualCenter) == 1 || sameHost(f.Workspace.Server, settings.Server) {
			settings.Datacenters = cmp.Or(settings.Datacenters, f.Workspace.Datacenter)
			settings.Datastore = cmp.Or(f.Workspace.DefaultDatastore, settings.Datastore)
		}
		vCenter, err := settings.vCenter(ctx, secrets)
		if err != nil {
			return nil, err
		}
		if listed[vCenter.Host] {
			return nil, fmt.Errorf("vCenter %s is listed twice; merge the two entries", vCenter.Host)
		}
		vCenters, listed[vCenter.Host] = append(vCenters, vCenter), true
	}
	slices.SortFunc(vCenters, func(a, b VCenter) int { return cmp.Compare(a.Host, b.Host) })
	return vCenters, nil
}

func (s section) vCenter(ctx context.Context, secrets cloud.SecretReader) (VCenter, error) {
	host, port, ok := splitServer(s.Server)
	if !ok {
		// The value is not shown: a URL can hold a password.
		return VCenter{}, errors.New(`a vCenter's address is missing or malformed; write only its host name or IP address, as in [VirtualCenter "vcenter.example"]`)
	}
	vCenter := VCenter{
		Host:                  host,
		CAFile:                strings.TrimSpace(s.CAFile),
		Thumbprint:            strings.ToUpper(strings.TrimSpace(s.Thumbprint)),
		Datacenters:           splitList(s.Datacenters),
		DefaultDatastore:      strings.TrimSpace(s.Datastore),
		MigrationDatastoreURL: strings.TrimSpace(s.MigrationDatastoreURL),
	}
	number, err := strconv.ParseUint(strings.TrimSpace(cmp.Or(port, s.Port, defaultPort)), 10, 16)
	if err != nil || number == 0 {
		return VCenter{}, fmt.Errorf("the port of vCenter %s is not a number from 1 to 65535; correct it, or leave it out for 443", host)
	}
	vCenter.Port = int(number)
	if vCenter.Insecure, err = s.Insecure.value(); err != nil {
		return VCenter{}, fmt.Errorf("insecure-flag of vCenter %s is neither true nor false; set it to one of them", host)
	}
	if vCenter.User, vCenter.Password, err = s.credentials(ctx, host, secrets); err != nil {
		return VCenter{}, err
	}
	return vCenter, nil
}

func (t toggle) value() (bool, error) {
	text := strings.TrimSpace(cmp.Or(string(t), "false"))
	if value, err := strconv.ParseBool(text); err == nil {
		return value, nil
	}
	return types.ParseBool(text)
}

// splitServer takes a host, a host and port, or the URL of a vCenter's API.
func splitServer(server string) (host, port string, ok bool) {
	server = strings.ToLower(strings.TrimSpace(server))
	if _, err := netip.ParseAddr(server); err == nil {
		return server, "", true
	}
	address, err := url.Parse("https://" + strings.TrimPrefix(server, "https://"))
	if err != nil || address.User != nil || address.Hostname() == "" || address.RawQuery != "" || address.Fragment != "" {
		return "", "", false
	}
	path := strings.Trim(address.Path, "/")
	return address.Hostname(), address.Port(), path == "" || path == "sdk"
}

func sameHost(a, b string) bool {
	hostA, _, _ := splitServer(a)
	hostB, _, ok := splitServer(b)
	return ok && hostA == hostB
}

// splitList returns the distinct items of a list with commas.
func splitList(list string) []string {
	var items []string
	seen := map[string]bool{"": true}
	for item := range strings.SplitSeq(list, ",") {
		if item = strings.TrimSpace(item); !seen[item] {
			seen[item] = true
			items = append(items, item)
		}
	}
	return items
}

func (f *file) categories() ([]Category, error) {
	const csiPrefix, betaPrefix = "topology.csi.vmware.com/", "failure-domain.beta.kubernetes.io/"
	var categories []Category
	for _, place := range []struct{ key, name string }{{"region", f.Labels.Region}, {"zone", f.Labels.Zone}} {
		name := strings.TrimSpace(place.name)
		if name == "" {
			continue
		}
		category := Category{Name: name, Label: betaPrefix + place.key, InTreeLabel: csiPrefix + place.key}
		if custom := f.TopologyCategory[name]; custom != nil {
			category.Label = cmp.Or(strings.TrimSpace(custom.Label), category.Label)
		}
		categories = append(categories, category)
	}
	names := splitList(f.Labels.Categories)
	if len(names) > 0 && len(categories) > 0 {
		return nil, errors.New("it has both topology-categories and zone or region; keep the form that the nodes' labels follow")
	}
	for _, name := range names {
		categories = append(categories, Category{Name: name, Label: csiPrefix + name})
	}
	return categories, nil
}

func (f *file) snapshotLimits() (SnapshotLimits, error) {
	global, globalErr := snapshotLimit("global-max-snapshots-per-block-volume", f.Snapshot.Default, defaultSnapshotLimit)
	vsan, vsanErr := snapshotLimit("granular-max-snapshots-per-block-volume-vsan", f.Snapshot.VSAN, global)
	vvol, vvolErr := snapshotLimit("granular-max-snapshots-per-block-volume-vvol", f.Snapshot.VVol, global)
	return SnapshotLimits{Default: global, VSAN: vsan, VVol: vvol}, cmp.Or(globalErr, vsanErr, vvolErr)
}

// snapshotLimit takes 0 to mean not set, as the official driver does.
func snapshotLimit(key, text string, fallback int) (int, error) {
	limit, err := strconv.Atoi(strings.TrimSpace(cmp.Or(text, "0")))
	if err != nil || limit < 0 {
		return 0, fmt.Errorf("%s is not a whole number of snapshots; set it to 1 or more, or leave it out", key)
	}
	return cmp.Or(limit, fallback), nil
}
