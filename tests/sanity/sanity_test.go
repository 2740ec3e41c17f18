// Package sanity runs csi-sanity against the real berth program on both simulated
// clouds, with real loop devices, mkfs and mounts.
package sanity

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	vspheresim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/internal/testenv"
)

// Ginkgo runs one suite in a process, so both clouds are in it.
func TestSanity(t *testing.T) {
	testenv.RequireRoot(t)
	testenv.RequireTool(t, "mkfs.xfs")
	berth, err := rig.Build(t.TempDir())
	must(t, err)
	for _, kind := range clouds.All() {
		config := start(t, kind, berth)
		ginkgo.Describe(kind.Name, func() { t.Cleanup(sanity.GinkgoTest(config).Finalize) })
	}
	gomega.RegisterFailHandler(ginkgo.Fail)
	ginkgo.RunSpecs(t, "csi-sanity")
}

func start(t *testing.T, kind clouds.Kind, berth string) *sanity.TestConfig {
	dir, err := os.MkdirTemp("", "berth-sanity-")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	simulated, err := kind.Start(sim.Options{Dir: filepath.Join(dir, "cloud"), VMs: 1, Guests: true, Speedup: 1000})
	must(t, err)
	t.Cleanup(func() { must(t, simulated.Close()) })
	if vcenter, ok := simulated.(*vspheresim.Cloud); ok {
		_, err := vcenter.AddPolicy("gold", vspheresim.SharedDatastore)
		must(t, err)
	}
	r := &rig.Rig{Berth: berth, Kind: kind.Name, Cloud: simulated, Dir: dir}
	t.Cleanup(func() { must(t, r.Close()) })
	controller, _, err := r.StartController(t.Context(), "controller", "--cluster-id", "sanity")
	must(t, err)
	node, client, err := r.StartNode(t.Context(), simulated.VMs()[0])
	must(t, err)
	t.Cleanup(func() {
		must(t, controller.Stop())
		must(t, node.Stop())
		if left := simulated.Disks(); len(left) > 0 {
			t.Errorf("%s: disks are left: %v", kind.Name, left)
		}
	})

	config := sanity.NewTestConfig()
	config.Address, config.ControllerAddress = node.Endpoint, controller.Endpoint
	config.TargetPath, config.StagingPath = filepath.Join(client.KubeletDir, "target"), filepath.Join(client.KubeletDir, "staging")
	config.TestVolumeSize, config.TestVolumeExpandSize = rig.GiB, 2*rig.GiB
	config.TestNodeVolumeAttachLimit = true
	config.IdempotentCount = 2
	// Growing a mounted ext4 takes CAP_SYS_RESOURCE, which containers often lack.
	config.TestVolumeParameters = map[string]string{"fsType": "xfs"}
	config.TestVolumeMutableParameters = map[string]map[string]string{
		"azure":   {"skuName": "Premium_LRS"},
		"vsphere": {"storagePolicyName": "gold"},
	}[kind.Name]
	return &config
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
