package config

import (
	"cmp"
	"os"
	"strings"
)

// file holds the settings as written, in the shape of the two INI formats. Every
// value is still text, so that a bad one is reported in our words, not the parser's.
type file struct {
	Global        section
	VirtualCenter map[string]*section
	Workspace     struct {
		Server           string
		Datacenter       string
		DefaultDatastore string `gcfg:"default-datastore"`
	}
	Labels struct {
		Zone, Region string
		Categories   string `gcfg:"topology-categories"`
	}
	TopologyCategory map[string]*struct{ Label string }
	Snapshot         struct {
		Default string `gcfg:"global-max-snapshots-per-block-volume"`
		VSAN    string `gcfg:"granular-max-snapshots-per-block-volume-vsan"`
		VVol    string `gcfg:"granular-max-snapshots-per-block-volume-vvol"`
	}
}

// section is the global section or that of one vCenter.
type section struct {
	Server, Port, User, Password       string
	Datacenters, Datacenter, Datastore string
	Thumbprint                         string

	ClusterID             string `gcfg:"cluster-id"`
	Insecure              toggle `gcfg:"insecure-flag"`
	CAFile                string `gcfg:"ca-file"`
	MigrationDatastoreURL string `gcfg:"migration-datastore-url"`
	SecretName            string `gcfg:"secret-name"`
	SecretNamespace       string `gcfg:"secret-namespace"`
	SecretsDirectory      string `gcfg:"secrets-directory"`
}

// toggle is a yes or no as written. Empty means not set.
type toggle string

// inherit fills in what a vCenter's section leaves to the global one.
func (s section) inherit(global section) section {
	s.Port = cmp.Or(s.Port, global.Port)
	s.User = cmp.Or(s.User, global.User)
	s.Password = cmp.Or(s.Password, global.Password)
	s.Datacenters = cmp.Or(s.Datacenters, s.Datacenter, global.Datacenters, global.Datacenter)
	s.Datastore = cmp.Or(s.Datastore, global.Datastore)
	s.Thumbprint = cmp.Or(s.Thumbprint, global.Thumbprint)
	s.Insecure = cmp.Or(s.Insecure, global.Insecure)
	s.CAFile = cmp.Or(s.CAFile, global.CAFile)
	s.MigrationDatastoreURL = cmp.Or(s.MigrationDatastoreURL, global.MigrationDatastoreURL)
	s.SecretName = cmp.Or(s.SecretName, global.SecretName)
	s.SecretNamespace = cmp.Or(s.SecretNamespace, global.SecretNamespace)
	s.SecretsDirectory = cmp.Or(s.SecretsDirectory, global.SecretsDirectory)
	return s
}

// applyEnvironment honours the variables that the official driver reads.
func (f *file) applyEnvironment() {
	override(&f.Global.Server, "VSPHERE_VCENTER")
	override(&f.Global.Port, "VSPHERE_VCENTER_PORT")
	override(&f.Global.User, "VSPHERE_USER")
	override(&f.Global.Password, "VSPHERE_PASSWORD")
	override(&f.Global.Datacenters, "VSPHERE_DATACENTER")
	override(&f.Global.Insecure, "VSPHERE_INSECURE")
	override(&f.Labels.Region, "VSPHERE_LABEL_REGION")
	override(&f.Labels.Zone, "VSPHERE_LABEL_ZONE")

	for _, variable := range os.Environ() {
		name, host, _ := strings.Cut(variable, "=")
		id, found := strings.CutPrefix(name, "VSPHERE_VCENTER_")
		if !found || id == "PORT" || host == "" {
			continue
		}
		vCenter := f.sectionOf(host)
		override(&vCenter.User, "VCENTER_"+id+"_USERNAME")
		override(&vCenter.Password, "VCENTER_"+id+"_PASSWORD")
		override(&vCenter.Port, "VCENTER_"+id+"_PORT")
		override(&vCenter.Insecure, "VCENTER_"+id+"_INSECURE")
		override(&vCenter.Datacenters, "VCENTER_"+id+"_DATACENTERS")
	}
}

func override[T ~string](setting *T, variable string) {
	*setting = cmp.Or(T(os.Getenv(variable)), *setting)
}

// sectionOf returns a vCenter's section, which it adds if there is none.
func (f *file) sectionOf(server string) *section {
	for name, vCenter := range f.VirtualCenter {
		if sameHost(cmp.Or(vCenter.Server, name), server) {
			return vCenter
		}
	}
	if f.VirtualCenter == nil {
		f.VirtualCenter = map[string]*section{}
	}
	f.VirtualCenter[server] = &section{}
	return f.VirtualCenter[server]
}
