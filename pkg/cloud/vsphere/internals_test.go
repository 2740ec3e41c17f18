package vsphere

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/vmware/govmomi/vim25/types"
	"pgregory.net/rapid"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere/internal/config"
)

// drawDevices returns a VM's controllers and disks, and how many more volumes fit.
func drawDevices(t *rapid.T) (devices []types.BaseVirtualDevice, room int) {
	for bus := range int32(4) {
		common := types.VirtualSCSIController{SharedBus: types.VirtualSCSISharingNoSharing}
		common.Key, common.BusNumber = 1000+bus, bus
		kind := rapid.SampledFrom([]string{"none", "paravirtual", "shared", "lsi"}).Draw(t, "controller")
		switch kind {
		case "none":
			room += 15
			continue
		case "lsi":
			devices = append(devices, &types.VirtualLsiLogicController{VirtualSCSIController: common})
		case "shared":
			common.SharedBus = types.VirtualSCSISharingPhysicalSharing
			devices = append(devices, &types.ParaVirtualSCSIController{VirtualSCSIController: common})
		default:
			room += 15
			devices = append(devices, &types.ParaVirtualSCSIController{VirtualSCSIController: common})
		}
		for _, unit := range rapid.SliceOfDistinct(rapid.Int32Range(0, 20).Filter(func(unit int32) bool { return unit != 7 }), rapid.ID).Draw(t, "units") {
			devices = append(devices, &types.VirtualDisk{VirtualDevice: types.VirtualDevice{Key: 2000 + 64*bus + unit, ControllerKey: common.Key, UnitNumber: &unit}})
			if kind == "paravirtual" && unit < 16 {
				room--
			}
		}
	}
	return rapid.Permutation(devices).Draw(t, "order"), room
}

// checkAddition is what vCenter would ask of one more device.
func checkAddition(devices []types.BaseVirtualDevice, added types.BaseVirtualDevice) error {
	plain := added.GetVirtualDevice()
	_, seated := added.(*types.ParaVirtualSCSIController)
	for _, other := range devices {
		theirs := other.GetVirtualDevice()
		if theirs.Key == plain.Key {
			return fmt.Errorf("key %d is used twice", plain.Key)
		}
		if plain.UnitNumber != nil && theirs.UnitNumber != nil && theirs.ControllerKey == plain.ControllerKey && *theirs.UnitNumber == *plain.UnitNumber {
			return errors.New("a unit is used twice")
		}
		controller, ok := other.(types.BaseVirtualSCSIController)
		if own, isController := added.(*types.ParaVirtualSCSIController); ok && isController && controller.GetVirtualSCSIController().BusNumber == own.BusNumber {
			return errors.New("a bus is used twice")
		}
		if paravirtual, ok := other.(*types.ParaVirtualSCSIController); ok && paravirtual.Key == plain.ControllerKey {
			seated = paravirtual.SharedBus == types.VirtualSCSISharingNoSharing && *plain.UnitNumber != 7 && *plain.UnitNumber < 16
		}
	}
	if !seated {
		return errors.New("a disk is not in a usable unit of a paravirtual controller")
	}
	return nil
}

func TestSlotsAreCountedExactlyAndNeverGivenTwice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		devices, room := drawDevices(t)
		slots := freeSlots(devices)
		if len(slots) != room {
			t.Fatalf("%d free slots, want %d", len(slots), room)
		}
		count := rapid.IntRange(0, room).Draw(t, "disks")
		changes := additions(slots, slices.Repeat([]disk{{store: &datastore{}}}, count))
		for _, change := range changes {
			if err := checkAddition(devices, change.spec.Device); err != nil || change.spec.FileOperation != "" {
				t.Fatalf("%v, with file operation %q", err, change.spec.FileOperation)
			}
			devices = append(devices, change.spec.Device)
		}
		if left := len(freeSlots(devices)); left != room-count {
			t.Fatalf("%d slots are left, want %d", left, room-count)
		}
		onExisting := len(filter(slots, func(slot scsiSlot) bool { return slot.controllerKey > 0 }))
		if added, needed := len(changes)-count, (max(0, count-onExisting)+14)/15; added != needed {
			t.Fatalf("%d controllers were added, want %d", added, needed)
		}
	})
}

func TestFaultPointsAtItsDisk(t *testing.T) {
	steps := []deviceChange{{}, {disk: "a", file: "[ds] fcd/a.vmdk"}, {disk: "b", file: "[ds] fcd/aa.vmdk"}}
	said := func(message string) types.BaseMethodFault {
		fault := &types.GenericVmConfigFault{}
		fault.FaultMessage = []types.LocalizableMessage{{Message: message}}
		return fault
	}
	for i, test := range []struct {
		fault types.BaseMethodFault
		want  cloud.DiskID
	}{
		{&types.InvalidDeviceSpec{DeviceIndex: 2}, "b"},
		{&types.InvalidDeviceSpec{DeviceIndex: 0}, ""},
		{&types.InvalidDeviceSpec{DeviceIndex: 9}, ""},
		{&types.FileLocked{FileFault: types.FileFault{File: "[ds] fcd/a.vmdk"}}, "a"},
		{said("Cannot open the disk '/vmfs/volumes/5f3e/fcd/aa.vmdk'"), "b"},
		{said("Failed to lock the file"), ""},
	} {
		if got, _ := culprit(steps, faultError{types.LocalizedMethodFault{Fault: test.fault}}); got.disk != test.want {
			t.Errorf("fault %d points at %q, want %q", i, got.disk, test.want)
		}
	}
}

func TestLoginsNeverReachTheLockOut(t *testing.T) {
	for name, password := range map[string]func(second int) string{
		"one wrong password":    func(int) string { return "wrong" },
		"a new one at each try": func(second int) string { return fmt.Sprint(second) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var vc vCenter
				var guard lockOutGuard
				var tries []int
				for second := range 3600 {
					if with := (credentials{"user", config.NewPassword(password(second))}); vc.logins.admit(with) == nil {
						vc.logins.record(with, vc.classify(guard.try(t.Context(), with.user, func() error {
							tries = append(tries, second)
							return faultError{types.LocalizedMethodFault{Fault: &types.InvalidLogin{}}}
						}), reads))
					}
					time.Sleep(time.Second)
				}
				for i := 3; i < len(tries); i++ {
					if tries[i]-tries[i-3] < 180 {
						t.Fatalf("four tries within 180 s: %v", tries)
					}
				}
				if tries[len(tries)-1] < 3000 {
					t.Errorf("it gave up: %v", tries)
				}
			})
		})
	}
}

func TestFreshReadingBeginsAfterItIsAskedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var readings cached[time.Time]
		loads := 0
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() {
				asked := time.Now()
				began, _ := readings.get(context.Background(), fresh, func() (time.Time, error) {
					defer time.Sleep(time.Second)
					loads++
					return time.Now(), nil
				})
				if began.Before(asked) {
					t.Errorf("the reading is %s too old", asked.Sub(began))
				}
			})
			time.Sleep(time.Millisecond)
		}
		callers.Wait()
		if loads != 2 {
			t.Errorf("%d readings, want one for the first caller and one for all the others", loads)
		}
	})
}

func FuzzVolumeID(f *testing.F) {
	for _, seed := range []string{
		"6A1C2D3E-0000-4000-8000-00000000000F", "[pod/ds 1] kubevols/a.vmdk", "[ds]a.vmdk", "[ds] //a/./b.vmdk", "[ds] ../a.vmdk",
		"[] a.vmdk", "[ds] ./ /a.vmdk", "[ds] a\x00.vmdk", "file:6a1c", "", "[",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, id string) {
		h, err := parseVolumeID(cloud.VolumeID(id))
		if err != nil {
			if kind := cloud.KindOf(err); kind != cloud.NotFound && kind != cloud.Invalid {
				t.Fatalf("kind %d: %v", kind, err)
			}
			return
		}
		if again, err := parseVolumeID(cloud.VolumeID(h.diskID())); err != nil || again != h {
			t.Fatalf("%q gives %q, which gives %q: %v", id, h.diskID(), again.diskID(), err)
		}
		if slices.Contains(strings.Split(h.path.file, "/"), "..") || strings.HasPrefix(h.path.file, "/") {
			t.Fatalf("%q leaves its datastore", h.path)
		}
	})
}

func FuzzUUIDsAndSnapshotIDs(f *testing.F) {
	f.Add("42 1c 7e 09 5a 33 b1 d4-8e 60 2f 91 c7 0a 44 5b", "8FCF0B42-F2A2-54D1-329B-575D9BC5E19C")
	f.Add("00000000-0000-0000-0000-000000000000", "+")
	f.Fuzz(func(t *testing.T, left, right string) {
		if id, ok := parseVMUUID(left); ok {
			if again, _ := parseVMUUID(string(id)); again != id || swapUUID(swapUUID(id)) != id {
				t.Fatalf("%q is not stable", id)
			}
		}
		if h, err := parseSnapshotID(cloud.SnapshotID(left + "+" + right)); err == nil {
			if again, err := parseSnapshotID(h.id()); err != nil || again != h {
				t.Fatalf("%q is not stable: %v", h.id(), err)
			}
		}
	})
}

func FuzzNames(f *testing.F) {
	f.Add("pvc-1", "blue")
	f.Add("", "")
	f.Add("a b+berth-/ü"+strings.Repeat("x", 200), "my cluster")
	f.Fuzz(func(t *testing.T, requested, cluster string) {
		b := &backend{cluster: cloud.ClusterID(cluster)}
		name := diskName(requested)
		unfinished := b.unfinishedName(name)
		if got, ours := b.ownName(disk{name: unfinished}); len(unfinished) > 80 || isUnfinished(name) || got != name || !ours {
			t.Fatalf("%q becomes %q", requested, unfinished)
		}
		if gotName, gotCluster, _ := parseSnapshotDescription(b.snapshotDescription(name)); gotName != name || gotCluster != cluster {
			t.Fatalf("a snapshot %q of %q reads as %q of %q", name, cluster, gotName, gotCluster)
		}
	})
}

func FuzzParametersAndSizes(f *testing.F) {
	for _, key := range classKeys.Names() {
		f.Add(key, "thin", int64(1), int64(0))
	}
	f.Add(" DiskFormat ", "zeroedthink", int64(1<<63-1), int64(-1))
	f.Add("mkfsOptions", "-O ^has_journal /dev/sda", int64(0), int64(5))
	f.Fuzz(func(t *testing.T, key, value string, required, limit int64) {
		if err := CheckParameters(cloud.Parameters{key: value}); err != nil && cloud.KindOf(err) != cloud.Invalid {
			t.Fatalf("not Invalid: %v", err)
		}
		bytes, err := sizeIn(cloud.SizeRange{Required: required, Limit: limit}, defaultBytes)
		if err == nil && (bytes < max(required, 1) || (limit > 0 && bytes > limit) || bytes%mebibyte != 0) {
			t.Fatalf("%d bytes for a range from %d to %d", bytes, required, limit)
		}
	})
}

// documented returns the keys in the first column of the table under a heading.
func documented(t *testing.T, page, heading string) []string {
	text, err := os.ReadFile("../../../docs/" + page)
	if err != nil {
		t.Fatal(err)
	}
	_, section, _ := strings.Cut(string(text), "# "+heading+"\n")
	section, _, _ = strings.Cut(section, "\n#")
	var keys []string
	for _, cell := range regexp.MustCompile(`(?m)^\|[^|]*`).FindAllString(section, -1) {
		for _, quoted := range regexp.MustCompile("`([^`]+)`").FindAllStringSubmatch(cell, -1) {
			keys = append(keys, quoted[1])
		}
	}
	slices.Sort(keys)
	return keys
}

func TestDocsListEveryParameterAndPrivilege(t *testing.T) {
	want := map[string][]string{"VolumeAttributesClass": mutableKeys.Names()}
	for _, key := range classKeys {
		heading := "Keys that act"
		if key.Set == nil {
			heading = "Keys without effect"
		} else if key.Set(&class{}, "") != nil && key.Set(&class{}, "true") != nil {
			heading = "Keys that are refused"
		}
		want[heading] = append(append(want[heading], key.Name), key.Aliases...)
	}
	for heading, keys := range want {
		if got := documented(t, "vsphere-parameters.md", heading); !slices.Equal(got, slices.Sorted(slices.Values(keys))) {
			t.Errorf("under %q the docs have %q, and the code %q", heading, got, keys)
		}
	}
	needed := slices.Concat(rootPrivileges, datastorePrivileges, reconfigurePrivileges)
	if got := documented(t, "vsphere.md", "Required privileges"); !slices.Equal(got, slices.Sorted(slices.Values(needed))) {
		t.Errorf("the docs require %q, and the code %q", got, needed)
	}
}

func TestFinishedDiskNeverGivesWayToAnUnfinishedCopy(t *testing.T) {
	var b backend
	now := time.Now()
	twins := []disk{
		{id: "a", name: b.unfinishedName("pvc-1"), created: now.Add(-time.Hour)},
		{id: "b", name: "pvc-1", created: now.Add(time.Second)},
		{id: "c", name: "pvc-1", created: now},
	}
	slices.SortFunc(twins, bySeniority)
	if got := convert(twins, func(d disk) cloud.DiskID { return d.id }); !slices.Equal(got, []cloud.DiskID{"c", "b", "a"}) {
		t.Errorf("got the order %q", got)
	}
}

func TestRequestWithoutAContextStillTimesOut(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client, err := newSOAPClient(config.VCenter{Host: "127.0.0.1", Port: 443}, "test")
		if err != nil {
			t.Fatal(err)
		}
		client.DefaultTransport().DialTLSContext = func(context.Context, string, string) (net.Conn, error) {
			near, silent := net.Pipe()
			go func() { _, _ = io.Copy(io.Discard, silent) }()
			return near, nil
		}
		if err := client.UseServiceVersion("vsan"); !os.IsTimeout(err) {
			t.Errorf("got %v, want a timeout", err)
		}
	})
}
