package testcluster

import (
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

const cloudDir = Dir + "/cloud"

// Kind is a cloud, as the chart spells it.
type Kind string

// The clouds.
const (
	Azure   Kind = "azure"
	VSphere Kind = "vsphere"
)

// ParseKind checks a cloud's name.
func ParseKind(name string) (Kind, error) {
	if kind := Kind(name); kind == Azure || kind == VSphere {
		return kind, nil
	}
	return "", fmt.Errorf("no cloud %q; want azure or vsphere", name)
}

// Driver is the CSI driver's name.
func (k Kind) Driver() string {
	if k == Azure {
		return "disk.csi.azure.com"
	}
	return "csi.vsphere.vmware.com"
}

// Namespace is where the official driver runs, and so where Berth is installed.
func (k Kind) Namespace() string {
	if k == Azure {
		return "kube-system"
	}
	return "vmware-system-csi"
}

// startCloud starts the simulator, and returns the address in its config.
func (c *Cluster) startCloud() (address string, err error) {
	options := sim.Options{
		Dir: cloudDir, VMs: 2, Zones: 2, Guests: true,
		OperationTime: 500 * time.Millisecond, DiskTime: 200 * time.Millisecond,
		// The tests do in minutes what a node sees in a day.
		Speedup: 10,
	}
	if c.Kind == Azure {
		if c.Azure, err = azure.Start(options); err != nil {
			return "", err
		}
		c.Cloud, c.caFile = c.Azure, c.Azure.CAFile()
		return strings.TrimPrefix(c.Azure.URL(), "https://"), nil
	}
	if c.VSphere, err = vsphere.Start(options); err != nil {
		return "", err
	}
	c.Cloud, c.caFile = c.VSphere, c.VSphere.CAFile()
	// Both zones reach this one, and it has the most room. The example classes name the policy.
	_, storeErr := c.VSphere.AddDatastore(vsphere.DatastoreSpec{Name: vsphere.SharedDatastore, Bytes: 1 << 50})
	_, policyErr := c.VSphere.AddPolicy("Gold", vsphere.SharedDatastore)
	return net.JoinHostPort(c.VSphere.Host(), strconv.Itoa(c.VSphere.Port())), errors.Join(storeErr, policyErr)
}

func (c *Cluster) guest(vm cloud.VMID) *guest.Guest {
	if c.Kind == Azure {
		return c.Azure.Guest(vm)
	}
	return c.VSphere.Guest(vm)
}
