package doctor

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/pkg/cloud"
)

// platform is what must be known of a cloud even when it cannot be reached.
type platform struct {
	name string
	// driver is the default name, and controller the Deployment of the official driver.
	driver, controller string
	// providerScheme starts a Node's providerID.
	providerScheme string
	// slotKey is the entry of a publish context by which a node finds a disk.
	slotKey     string
	sharedDisks bool
	// guessNodeID stands in for the ID that a node plugin has yet to report.
	guessNodeID func(*corev1.Node) cloud.NodeID
	// moreSlots says how a VM comes to hold more disks.
	moreSlots string
}

var platforms = []platform{
	{
		name: "azure", driver: "disk.csi.azure.com", controller: "csi-azuredisk-controller",
		providerScheme: "azure://", slotKey: "LUN", sharedDisks: true,
		guessNodeID: func(node *corev1.Node) cloud.NodeID { return cloud.NodeID(node.Name) },
		moreSlots:   "use a larger VM size",
	},
	{
		name: "vsphere", driver: "csi.vsphere.vmware.com", controller: "vsphere-csi-controller",
		providerScheme: "vsphere://", slotKey: "diskUUID",
		guessNodeID: func(node *corev1.Node) cloud.NodeID { return cloud.NodeID(node.Status.NodeInfo.SystemUUID) },
		moreSlots:   "add a node",
	},
}
