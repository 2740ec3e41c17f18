package vsphere

import (
	"fmt"

	"github.com/vmware/govmomi/simulator/vpx"
	"github.com/vmware/govmomi/vim25/types"
)

// Version is a vCenter release, as the digits of major, minor and update.
type Version int

// The releases at which something that matters here changed.
const (
	// Version67U3 is the first with CNS.
	Version67U3 Version = 673
	// Version70 extends detached volumes through CNS.
	Version70 Version = 700
	// Version70U2 extends attached volumes, and updates an FCD's metadata.
	Version70U2 Version = 702
	// Version80U3 sets keepAfterDeleteVm when CNS registers a disk, and tells of file locks. It is the default.
	Version80U3 Version = 803
	// Version91 takes several specs in one CNS call.
	Version91 Version = 910
)

func (v Version) String() string { return fmt.Sprintf("%d.%d.%d", v/100, v/10%10, v%10) }

func (v Version) apiVersion() string {
	if v < Version70 {
		return v.String()
	}
	return v.String() + ".0"
}

// hardware is the hardware version of a new VM.
func (v Version) hardware() int {
	switch {
	case v < Version70:
		return 15
	case v < Version70U2:
		return 17
	default:
		return 19
	}
}

func (v Version) serviceContent(instanceUUID string) types.ServiceContent {
	content := vpx.ServiceContent
	content.About.Version = v.String()
	content.About.ApiVersion = v.apiVersion()
	content.About.FullName = "VMware vCenter Server " + v.String() + " (simulated)"
	content.About.InstanceUuid = instanceUUID
	return content
}
