package config

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

var (
	yamlPosition  = regexp.MustCompile(`^yaml: (?:unmarshal errors:\s+)?(line \d+):`)
	keySeparators = strings.NewReplacer("-", "", "_", "")
)

// mapping keeps values as nodes, so that a password such as 0123 or no stays text.
type mapping map[string]yaml.Node

func readYAML(text []byte) (*file, error) {
	var top mapping
	if err := yaml.Unmarshal(text, &top); err != nil {
		return nil, yamlError(err)
	}
	written := &file{VirtualCenter: map[string]*section{}}
	for key, node := range top {
		var err error
		switch plainKey(key) {
		case "global":
			err = readScalars(node, written.Global.yamlKeys())
		case "labels":
			err = readScalars(node, map[string]*string{
				"zone": &written.Labels.Zone, "region": &written.Labels.Region, "topologycategories": &written.Labels.Categories,
			})
		case "vcenter":
			err = readVCenters(node, written.VirtualCenter)
		case "apiversion":
			err = errors.New("this is a Kubernetes manifest; give Berth the config file that it holds")
		}
		if err != nil {
			return nil, err
		}
	}
	return written, nil
}

// plainKey makes insecureFlag and insecure-flag one key.
func plainKey(key string) string { return strings.ToLower(keySeparators.Replace(key)) }

func (s *section) yamlKeys() map[string]*string {
	return map[string]*string{
		"server": &s.Server, "port": &s.Port, "user": &s.User, "password": &s.Password,
		"datacenters": &s.Datacenters, "thumbprint": &s.Thumbprint, "clusterid": &s.ClusterID,
		"insecureflag": (*string)(&s.Insecure), "cafile": &s.CAFile, "migrationdatastoreurl": &s.MigrationDatastoreURL,
		"secretname": &s.SecretName, "secretnamespace": &s.SecretNamespace, "secretsdirectory": &s.SecretsDirectory,
	}
}

func readVCenters(node yaml.Node, into map[string]*section) error {
	var vCenters mapping
	if err := node.Decode(&vCenters); err != nil {
		return yamlError(err)
	}
	for name, settings := range vCenters {
		into[name] = &section{}
		if err := readScalars(settings, into[name].yamlKeys()); err != nil {
			return err
		}
	}
	return nil
}

// readScalars stores the values of the known keys, and ignores the others.
func readScalars(node yaml.Node, known map[string]*string) error {
	var settings mapping
	if err := node.Decode(&settings); err != nil {
		return yamlError(err)
	}
	seen := map[string]bool{}
	for spelling, value := range settings {
		key := plainKey(spelling)
		target := known[key]
		if target == nil {
			continue
		}
		if seen[key] {
			return fmt.Errorf("line %d: %s is given in two spellings; keep one", value.Line, key)
		}
		seen[key] = true
		if key == "password" && !readsAsWritten(value) {
			return fmt.Errorf("line %d: YAML would not read the password as written; quote it: put it in single quotes, and inside them write '' for a quote", value.Line)
		}
		var err error
		if *target, err = scalarText(value); err != nil {
			return err
		}
	}
	return nil
}

// readsAsWritten is false if YAML took part of the value for a comment, a tag, an
// anchor, a collection or an escape.
func readsAsWritten(value yaml.Node) bool {
	if value.Kind == yaml.AliasNode {
		value = *value.Alias
	}
	switch {
	case value.Kind != yaml.ScalarNode, value.Style&yaml.TaggedStyle != 0 && value.Tag != "!!str":
		return false
	case value.Style == 0:
		return value.LineComment == "" && value.Anchor == ""
	default:
		return !strings.ContainsAny(strings.TrimSuffix(value.Value, "\n"), "\a\b\t\n\v\f\r\x00\x1b")
	}
}

// scalarText returns a value's text, and a list's items with commas between.
func scalarText(value yaml.Node) (string, error) {
	items := []string{""}
	var err error
	if value.ShortTag() == "!!seq" {
		err = value.Decode(&items)
	} else {
		err = value.Decode(&items[0])
	}
	if err != nil {
		return "", yamlError(err)
	}
	return strings.TrimSuffix(strings.Join(items, ","), "\n"), nil
}

// yamlError keeps only the line number, since the parser's words quote the text.
func yamlError(err error) error {
	where := "the text"
	if position := yamlPosition.FindStringSubmatch(err.Error()); position != nil {
		where = position[1]
	}
	return fmt.Errorf("%s does not fit the cloud provider's YAML, and the file has no [Section] as csi-vsphere.conf does; "+
		"check the indentation, look for a repeated key, and put a value with special characters in single quotes", where)
}
