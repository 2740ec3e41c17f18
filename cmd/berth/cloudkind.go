package main

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"
)

// cloudKind is the value of --cloud.
type cloudKind string

const (
	cloudAzure   cloudKind = "azure"
	cloudVSphere cloudKind = "vsphere"
)

func (k *cloudKind) register(command *cobra.Command) {
	command.Flags().Var(k, "cloud", "azure or vsphere")
	choices := []cobra.Completion{string(cloudAzure), string(cloudVSphere)}
	cobra.CheckErr(command.RegisterFlagCompletionFunc("cloud", cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)))
}

func (k *cloudKind) String() string { return string(*k) }
func (k *cloudKind) Type() string   { return "name" }

func (k *cloudKind) Set(value string) error {
	kind := cloudKind(strings.ToLower(value))
	if kind != cloudAzure && kind != cloudVSphere {
		return errors.New("want azure or vsphere")
	}
	*k = kind
	return nil
}

// defaultDriver is the official driver's name: Kubernetes routes in-tree
// volumes to no other.
func (k cloudKind) defaultDriver() string {
	if k == cloudAzure {
		return "disk.csi.azure.com"
	}
	return "csi.vsphere.vmware.com"
}
