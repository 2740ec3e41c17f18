// Package config reads a vSphere cloud config in any of its three formats:
// csi-vsphere.conf, the in-tree vsphere.conf and the cloud provider's YAML.
package config

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"regexp"
	"strconv"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/configtext"
)

// Config is what Berth needs from a cloud config. Two loads of the same settings
// are equal under reflect.DeepEqual.
type Config struct {
	// VCenters has at least one entry, and is sorted by host.
	VCenters []VCenter
	// ClusterID is empty if the file has none.
	ClusterID cloud.ClusterID
	// Topology is empty if the cluster has no zones.
	Topology  []Category
	Snapshots SnapshotLimits
}

// VCenter says how to reach one vCenter.
type VCenter struct {
	// Host is a lower-case name or an IP address, without port or brackets.
	Host     string
	Port     int
	User     string
	Password Password

	// Insecure turns the check of the server's certificate off.
	Insecure   bool
	CAFile     string
	Thumbprint string

	// Datacenters are names or inventory paths. None means all.
	Datacenters []string
	// DefaultDatastore is the in-tree plugin's default, a name or an inventory path.
	DefaultDatastore string
	// MigrationDatastoreURL takes the volumes of an in-tree class that names no datastore.
	MigrationDatastoreURL string
}

// Address is the host and port, as a URL has them.
func (v VCenter) Address() string { return net.JoinHostPort(v.Host, strconv.Itoa(v.Port)) }

// Category is a tag category whose tags name places.
type Category struct {
	Name string
	// Label is the key under which the official driver reports the tag.
	Label string
	// InTreeLabel is the key by which a translated in-tree volume asks for the tag.
	// Only the categories given as zone and region have one.
	InTreeLabel string
}

// SnapshotLimits say how many snapshots one volume may have, by kind of datastore.
// Each is at least 1.
type SnapshotLimits struct {
	Default, VSAN, VVol int
}

// Load reads the config, applies the environment's overrides and fetches
// credentials that are kept elsewhere. secrets may be nil.
func Load(ctx context.Context, source cloud.ConfigSource, secrets cloud.SecretReader) (Config, error) {
	text, err := configtext.Read(ctx, source)
	if err != nil {
		return Config{}, err
	}
	config, err := parse(ctx, text, secrets)
	if err == nil {
		return config, nil
	}
	kind := cloud.KindOf(err)
	if kind == cloud.Internal {
		kind = cloud.Precondition
	}
	return Config{}, cloud.Errorf(kind, "cloud config %s: %w", source.Name, err)
}

// pasted matches a code fence, and a no-break space before a value begins.
var pasted = regexp.MustCompile("(?m)^```|^[\\w \t-]*[=:]?[ \t]*\u00a0")

func parse(ctx context.Context, text []byte, secrets cloud.SecretReader) (Config, error) {
	if at := pasted.FindIndex(text); at != nil {
		return Config{}, fmt.Errorf("line %d has a no-break space or a ``` fence, as text pasted from a web page does; remove it, or type the line again",
			1+bytes.Count(text[:at[0]], []byte("\n")))
	}
	read := readYAML
	if isINI(text) {
		read = readINI
	}
	written, err := read(text)
	if err != nil {
		return Config{}, err
	}
	written.applyEnvironment()
	return written.resolve(ctx, secrets)
}
