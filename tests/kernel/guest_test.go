//go:build kernel

package kernel

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
	"github.com/berth-csi/berth/pkg/node"
)

const (
	insideVariable = "BERTH_INSIDE_GUEST"
	serial         = "VMware-42 1c 7e 09 5a 33 b1 d4-8e 60 2f 91 c7 0a 44 5b"
	mib            = 1 << 20
)

// diskBytes differ, so that a size tells which disk was found.
var diskBytes = map[string]int64{"first": 32 * mib, "second": 40 * mib, "third": 24 * mib, "lun0": 48 * mib, "lun3": 56 * mib}

// slots are in QEMU's terms: its serials have 64 bits, and its NVMe model is its own.
var slots = map[cloud.VolumeID]cloud.Slot{
	"first":  bySerial("5000c29000000001"),
	"second": bySerial("5000c29000000002"),
	"third":  bySerial("5000c29000000003"),
	"lun3":   {Address: &cloud.SlotAddress{LUN: 3, NVMeModel: "QEMU NVMe Ctrl", NVMeNamespace: 5}},
}

func bySerial(naa string) cloud.Slot {
	return cloud.Slot{Serial: &cloud.SlotSerial{NAA: naa, Vendor: "VMware", HostDrivers: []string{"vmw_pvscsi"}}}
}

type qemuGuest struct{ cloud.Guest }

func (qemuGuest) Locate(_ context.Context, volume cloud.VolumeID, _ cloud.PublishContext) (cloud.Slot, error) {
	return slots[volume], nil
}

func hotplug(name string, target int) {
	fmt.Printf(monitorPrefix+`{"execute":"device_add","arguments":{"driver":"scsi-hd","id":%q,"drive":%[1]q,"scsi-id":%d,"vendor":"VMware","wwn":"0x%s"}}`+"\n",
		name, target, slots[cloud.VolumeID(name)].Serial.NAA)
}

// plugin calls the node for volumes that are named after their disks.
type plugin struct {
	*testing.T
	csi.NodeServer
}

var capability = &csi.VolumeCapability{
	AccessMode: &csi.VolumeCapability_AccessMode{Mode: csi.VolumeCapability_AccessMode_SINGLE_NODE_WRITER},
	AccessType: &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{}},
}

// stage returns the sysfs directory of the disk that was mounted.
func (p plugin) stage(name string, wantBytes int64) string {
	p.Helper()
	_, err := p.NodeStageVolume(p.Context(), &csi.NodeStageVolumeRequest{VolumeId: name, StagingTargetPath: "/tmp/" + name, VolumeCapability: capability})
	must(p.T, err)
	mounts, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter("/tmp/" + name))
	must(p.T, err)
	dir := "/sys/block/" + filepath.Base(mounts[0].Source)
	if size, err := os.ReadFile(dir + "/size"); err != nil || string(size) != fmt.Sprintln(wantBytes/512) {
		p.Fatalf("%s is on %s, which has %q sectors (%v)", name, dir, size, err)
	}
	return dir
}

func (p plugin) unstage(name string) {
	p.Helper()
	_, err := p.NodeUnstageVolume(p.Context(), &csi.NodeUnstageVolumeRequest{VolumeId: name, StagingTargetPath: "/tmp/" + name})
	must(p.T, err)
}

func (p plugin) fileSystemBytes(name string) int64 {
	stats, err := p.NodeGetVolumeStats(p.Context(), &csi.NodeGetVolumeStatsRequest{VolumeId: name, VolumePath: "/tmp/" + name})
	must(p.T, err)
	return stats.GetUsage()[0].GetTotal()
}

func (p plugin) resize(name string, bytes int64) {
	fmt.Printf(monitorPrefix+`{"execute":"block_resize","arguments":{"node-name":%q,"size":%d}}`+"\n", name, bytes)
}

// TestInsideTheGuest is one story, whose steps build on each other.
func TestInsideTheGuest(t *testing.T) {
	if os.Getenv(insideVariable) == "" {
		t.Skip("TestNodeOnARealKernel runs this in its guest")
	}
	guest, err := vsphere.NewGuest(vsphere.GuestOptions{})
	must(t, err)
	service, err := node.New(node.Options{Guest: qemuGuest{guest}, StateDir: "/tmp/state"})
	must(t, err)
	step := func(name string, do func(p plugin)) {
		if !t.Run(name, func(t *testing.T) { do(plugin{t, service}) }) {
			t.FailNow()
		}
	}

	step("the node ID is read from DMI", func(p plugin) {
		if info, err := p.NodeGetInfo(p.Context(), &csi.NodeGetInfoRequest{}); info.GetNodeId() != "421c7e09-5a33-b1d4-8e60-2f91c70a445b" {
			p.Errorf("got %v, %v", info, err)
		}
	})
	step("an NVMe namespace is found by its nsid", func(p plugin) { p.stage("lun3", diskBytes["lun3"]) })
	step("hot-plugged PVSCSI disks are found by their serials", func(p plugin) {
		hotplug("second", 1)
		hotplug("first", 2)
		p.stage("first", diskBytes["first"])
		p.stage("second", diskBytes["second"])
		must(p.T, os.WriteFile("/tmp/first/data", []byte("kept"), 0o600))
	})
	step("a rescan grows ext4 while it is mounted", func(p plugin) {
		p.resize("first", 96*mib)
		_, err := p.NodeExpandVolume(p.Context(), &csi.NodeExpandVolumeRequest{
			VolumeId: "first", VolumePath: "/tmp/first", CapacityRange: &csi.CapacityRange{RequiredBytes: 96 * mib},
		})
		if must(p.T, err); p.fileSystemBytes("first") < 64*mib {
			p.Errorf("it has %d bytes", p.fileSystemBytes("first"))
		}
	})
	step("an offline device is deleted, and its disk found by a scan", func(p plugin) {
		dir := p.stage("first", 96*mib)
		p.unstage("first")
		must(p.T, os.WriteFile(dir+"/device/state", []byte("offline\n"), 0))
		p.stage("first", 96*mib)
		if data, err := os.ReadFile("/tmp/first/data"); string(data) != "kept" {
			p.Errorf("got %q, %v", data, err)
		}
	})
	step("a stage sees that a disk has grown, and grows ext4", func(p plugin) {
		p.unstage("first")
		p.resize("first", 160*mib)
		// The monitor works in order, so the resize is done once this disk shows.
		hotplug("third", 3)
		p.stage("third", diskBytes["third"])
		if p.stage("first", 160*mib); p.fileSystemBytes("first") < 128*mib {
			p.Errorf("it has %d bytes", p.fileSystemBytes("first"))
		}
	})
	step("the VPD page stands in for wwid", func(p plugin) {
		must(p.T, unix.Mount("/dev/null", p.stage("second", diskBytes["second"])+"/device/wwid", "", unix.MS_BIND, ""))
		p.unstage("second")
		p.stage("second", diskBytes["second"])
	})
	step("an unplugged disk is reported, and can be unstaged", func(p plugin) {
		fmt.Println(monitorPrefix + `{"execute":"device_del","arguments":{"id":"first"}}`)
		testenv.Eventually(p, func() error {
			health, err := p.NodeGetVolumeHealth(p.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: "first"})
			if len(health.GetVolumeHealth().GetHealthStatuses()) == 0 {
				return errors.Join(errors.New("it is reported healthy"), err)
			}
			return nil
		})
		p.unstage("first")
	})
}
