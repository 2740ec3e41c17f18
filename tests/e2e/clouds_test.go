//go:build e2e

package e2e

import (
	"encoding/json"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/internal/testcluster"
)

// zonalClass returns a class whose disks reach the node's zone and no other.
func (s *scenario) zonalClass(node string) string {
	s.Helper()
	if cluster.Kind == testcluster.Azure {
		return "berth"
	}
	zone := cluster.Node(node).VM().Topology["topology.csi.vmware.com/"+vsphere.ZoneCategory]
	return s.createClass(map[string]string{"datastoreurl": cluster.VSphere.DatastoreURL(zone + "-ds")})
}

// isPremium is true of a disk that has the attributes of the example class berth-premium.
func (s *scenario) isPremium(disk sim.Disk) bool {
	s.Helper()
	if cluster.Kind == testcluster.Azure {
		sku, err := json.Marshal(cluster.Azure.Resource(string(disk.ID))["sku"])
		s.must(err)
		return strings.Contains(string(sku), "Premium_LRS")
	}
	info, err := cluster.VSphere.DiskInfo(disk.ID)
	s.must(err)
	return info.Policy == "Gold"
}

// handleOf spells a disk's ID as the cloud does.
func handleOf(disk sim.Disk) string {
	if cluster.Kind == testcluster.Azure {
		return cluster.Azure.Resource(string(disk.ID))["id"].(string)
	}
	return string(disk.ID)
}

// createInTreeDisk makes a blank disk as the in-tree plugin did.
func (s *scenario) createInTreeDisk(name string, near *testcluster.Node) (disk sim.Disk, provisioner string, source corev1.PersistentVolumeSource) {
	s.Helper()
	if cluster.Kind == testcluster.Azure {
		disk, err := cluster.Cloud.CreateDisk(name, gib, near.VM().ID)
		s.must(err)
		source.AzureDisk = &corev1.AzureDiskVolumeSource{DiskName: name, DataDiskURI: handleOf(disk), Kind: new(corev1.AzureManagedDisk)}
		return disk, "kubernetes.io/azure-disk", source
	}
	disk, err := cluster.VSphere.CreateVMDK(vsphere.SharedDatastore, "kubevols/"+name+".vmdk", gib)
	s.must(err)
	source.VsphereVolume = &corev1.VsphereVirtualDiskVolumeSource{VolumePath: handleOf(disk), FSType: "ext4"}
	return disk, "kubernetes.io/vsphere-volume", source
}
