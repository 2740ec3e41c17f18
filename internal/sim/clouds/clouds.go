// Package clouds pairs each simulator with the back end that talks to it.
package clouds

import (
	"context"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	vspheresim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

// Kind is one cloud.
type Kind struct {
	// Name is the value for --cloud.
	Name string
	// Driver is the default CSI driver name.
	Driver string
	Start  func(sim.Options) (sim.Cloud, error)
	// Open returns the back end with its default settings.
	Open func(context.Context, cloud.Options) (cloud.Backend, error)
}

// All returns both clouds.
func All() []Kind { return []Kind{Azure(), VSphere()} }

// Azure returns that cloud.
func Azure() Kind {
	return Kind{
		Name:   "azure",
		Driver: "disk.csi.azure.com",
		Start:  func(options sim.Options) (sim.Cloud, error) { return azuresim.Start(options) },
		Open: func(ctx context.Context, options cloud.Options) (cloud.Backend, error) {
			return azure.New(ctx, azure.Options{Options: options})
		},
	}
}

// VSphere returns that cloud.
func VSphere() Kind {
	return Kind{
		Name:   "vsphere",
		Driver: "csi.vsphere.vmware.com",
		Start:  func(options sim.Options) (sim.Cloud, error) { return vspheresim.Start(options) },
		Open: func(ctx context.Context, options cloud.Options) (cloud.Backend, error) {
			return vsphere.New(ctx, vsphere.Options{Options: options})
		},
	}
}
