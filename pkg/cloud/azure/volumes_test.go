package azure_test

import (
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
)

const zoneLabel = "topology.disk.csi.azure.com/zone"

func TestNewDiskHasTheOfficialDefaultsAndTags(t *testing.T) {
	inEachCloud(t, func(r *rig, _ azuresim.Switches) {
		volume := r.create(cloud.CreateRequest{Name: "pvc-1", Size: cloud.SizeRange{Required: oneGiB + 1}, Parameters: cloud.Parameters{
			"csi.storage.k8s.io/pvc/name": "data", "csi.storage.k8s.io/pvc/namespace": "shop", "csi.storage.k8s.io/pv/name": "pvc-1",
			"tags": " a = 1,2 ; claim=${pvc.metadata.namespace}.${pvc.metadata.name};", "tagValueDelimiter": ";",
		}})
		r.wantEqual("ID", volume.ID, "/subscriptions/"+azuresim.Subscription+"/resourceGroups/Berth-Nodes/providers/Microsoft.Compute/disks/pvc-1")
		r.wantEqual("volume", []any{volume.Disk, volume.Bytes, volume.Cluster, volume.Reach, volume.Context["requestedsizegib"]},
			[]any{r.sim.Disks()[0].ID, 2 * oneGiB, "ours", []cloud.Topology{{zoneLabel: ""}}, "2"})
		for path, want := range map[string]any{
			"sku.name": "StandardSSD_LRS", "properties.networkAccessPolicy": "DenyAll", "properties.publicNetworkAccess": "Disabled",
			"tags": map[string]string{
				"a": "1,2", "claim": "shop.data", "berth-cluster": "ours", "berth-request": "pvc-1", "k8s-azure-created-by": "kubernetes-azure-dd",
				"kubernetes.io-created-for-pv-name": "pvc-1", "kubernetes.io-created-for-pvc-name": "data", "kubernetes.io-created-for-pvc-namespace": "shop",
			},
		} {
			r.wantEqual(path, r.field(volume.ID, path), want)
		}
		for range 2 {
			r.must(r.DeleteVolume(r.ctx, cloud.VolumeID(strings.ToUpper(string(volume.ID)))))
		}
		r.wantEqual("disks", len(r.sim.Disks()), 0)
	})
}

func TestParametersReachTheDisk(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.sim.AddResourceGroup("other-subscription", "Data")
	set, access := linkedID("diskEncryptionSets"), linkedID("diskAccesses")
	r.sim.AddLinkedResource(set)
	r.sim.AddLinkedResource(access)
	type fields = map[string]any
	for name, c := range map[string]struct {
		sizeGiB    int64
		parameters cloud.Parameters
		want       fields
	}{
		"ultra-small": {1, cloud.Parameters{"skuName": "UltraSSD_LRS"}, fields{"properties.diskSizeGB": 4, "properties.diskIOPSReadWrite": 500, "properties.diskMBpsReadWrite": 100}},
		"ultra-large": {40000, cloud.Parameters{"skuName": "UltraSSD_LRS"}, fields{"properties.diskIOPSReadWrite": 40000, "properties.diskMBpsReadWrite": 157}},
		"ultra-iops":  {8, cloud.Parameters{"skuName": "UltraSSD_LRS", "diskiopsreadwrite": "900"}, fields{"properties.diskIOPSReadWrite": 900, "properties.diskMBpsReadWrite": 100}},
		"v2": {10, cloud.Parameters{"skuName": "PremiumV2_LRS", "DiskMBpsReadWrite": "200", "LogicalSectorSize": "512"},
			fields{"properties.diskIOPSReadWrite": 3000, "properties.diskMBpsReadWrite": 200, "properties.creationData.logicalSectorSize": 512}},
		"plus": {1, cloud.Parameters{"skuName": "Premium_LRS", "enablePerformancePlus": "TRUE", "enableBursting": "true"},
			fields{"properties.diskSizeGB": 513, "properties.creationData.performancePlus": true, "properties.burstingEnabled": true}},
		"key": {1, cloud.Parameters{"diskEncryptionSetID": set}, fields{"properties.encryption.diskEncryptionSetId": set, "properties.encryption.type": "EncryptionAtRestWithCustomerKey"}},
		"keys": {1, cloud.Parameters{"diskEncryptionSetID": set, "diskEncryptionType": "EncryptionAtRestWithPlatformAndCustomerKeys"},
			fields{"properties.encryption.type": "EncryptionAtRestWithPlatformAndCustomerKeys"}},
		"private":   {1, cloud.Parameters{"diskAccessID": access}, fields{"properties.networkAccessPolicy": "AllowPrivate", "properties.diskAccessId": access}},
		"public":    {1, cloud.Parameters{"networkAccessPolicy": "allowall", "publicNetworkAccess": "enabled"}, fields{"properties.networkAccessPolicy": "AllowAll", "properties.publicNetworkAccess": "Enabled"}},
		"elsewhere": {1, cloud.Parameters{"subscriptionID": "other-subscription", "resourceGroup": "Data", "location": "North Europe"}, fields{"location": "northeurope", "id": "/subscriptions/other-subscription/resourceGroups/Data/providers/Microsoft.Compute/disks/elsewhere"}},
		"named":     {1, cloud.Parameters{"diskName": "db-${pv.metadata.name}", "csi.storage.k8s.io/pv/name": "pv7"}, fields{"name": "db-pv7"}},
		"inert": {1, cloud.Parameters{"kind": "managed", "zoned": "true", "perfProfile": "advanced", "device-setting/queue/scheduler": "none", "userAgent": "x",
			"attachDiskInitialDelay": "1", "enableAsyncAttach": "x", "fsType": "XFS", "skuName": ""}, fields{"sku.name": "StandardSSD_LRS"}},
	} {
		volume := r.create(order(name, c.sizeGiB, c.parameters))
		for path, want := range c.want {
			r.wantEqual(name+" "+path, r.field(volume.ID, path), want)
		}
	}
}

func TestMutableParametersOverrideTheClassInDiskAndContext(t *testing.T) {
	r := newRig(t, rigOptions{})
	request := order("a", 10, cloud.Parameters{"storageAccountType": "Premium_LRS", "cachingMode": "ReadOnly", "fstype": "xfs"})
	request.Mutable = cloud.Parameters{"skuname": "premiumv2_lrs", "DiskIOPSReadWrite": "4000"}
	r.wantEqual("context", r.create(request).Context,
		cloud.VolumeContext{"skuName": "PremiumV2_LRS", "DiskIOPSReadWrite": "4000", "cachingmode": "None", "fstype": "xfs", "requestedsizegib": "10"})
}

func TestContextHoldsOnlyWhatTheOfficialDriverCanRead(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.wantEqual("context", r.create(order("a", 1, cloud.Parameters{"maxShares": "", " cachingMode": "none ", "fsType": " xfs"})).Context,
		cloud.VolumeContext{"skuName": "StandardSSD_LRS", "cachingMode": "None", "fsType": "xfs", "requestedsizegib": "1"})
}

func TestBadRequestIsRefusedBeforeAnyCall(t *testing.T) {
	r := newRig(t, rigOptions{})
	for word, parameters := range map[string]cloud.Parameters{
		`did you mean "skuName"`:     {"skuNmae": "Premium_LRS"},
		`did you mean "Premium_LRS"`: {"skuName": "Premum_LRS"},
		"different values":           {"skuName": "Premium_LRS", "storageAccountType": "Standard_LRS"},
		"cannot be set on":           {"DiskIOPSReadWrite": "500"},
		"LogicalSectorSize":          {"LogicalSectorSize": "512"},
		"unmanaged":                  {"kind": "Shared"},
		"storageAccount":             {"storageAccount": "x"},
		"Windows":                    {"fsType": "ntfs"},
		"/dev/sda":                   {"mkfsOptions": "/dev/sda"},
		"needs diskAccessID":         {"networkAccessPolicy": "AllowPrivate"},
		"needs networkAccessPolicy":  {"networkAccessPolicy": "DenyAll", "diskAccessID": linkedID("diskAccesses")},
		"needs diskEncryptionSetID":  {"diskEncryptionType": "EncryptionAtRestWithCustomerKey"},
		"cannot be shared":           {"skuName": "Standard_LRS", "maxShares": "2"},
		"resource group":             {"resourceGroup": "../other"},
		"subscription":               {"subscriptionID": "a?b"},
		"key=value":                  {"tags": "a=1,2"},
		"none of":                    {"tags": "a/b=1"},
		"Berth's own":                {"tags": "Berth-Cluster=theirs"},
	} {
		r.wantError(azure.CheckParameters(parameters), cloud.Invalid, word)
		_, err := r.CreateVolume(r.ctx, order("a", 1, parameters))
		r.wantError(err, cloud.Invalid, word)
	}
	for _, size := range []cloud.SizeRange{{Required: 1<<63 - 1}, {Required: 32768 * oneGiB}, {Required: 1, Limit: oneGiB - 1}} {
		_, err := r.CreateVolume(r.ctx, cloud.CreateRequest{Name: "a", Size: size})
		r.wantError(err, cloud.OutOfRange)
	}
	_, err := r.PrepareAttach(r.ctx, cloud.AttachRequest{Volume: "https://account.blob.example/vhds/a.vhd?sig=SECRET"})
	r.wantError(err, cloud.NotFound, "unmanaged")
	r.wantEqual("the signature is in the error", strings.Contains(err.Error(), "SECRET"), false)
	r.wantEqual("calls", r.sim.Calls().Counts().Total(), 0)
}

func TestAzuresOwnRefusalOfACreateIsFinal(t *testing.T) {
	r := newRig(t, rigOptions{})
	_, err := r.CreateVolume(r.ctx, order("a", 1, cloud.Parameters{"skuName": "Premium_LRS", "enableBursting": "true"}))
	r.wantError(err, cloud.Invalid, "512 GiB")
	_, err = r.CreateVolume(r.ctx, order("a", 1, cloud.Parameters{"resourceGroup": "nowhere"}))
	r.wantError(err, cloud.Invalid, "nowhere does not exist")
}

func TestDiskGoesToTheFirstPlacement(t *testing.T) {
	r := newRig(t, rigOptions{})
	in := func(name string, parameters cloud.Parameters, zones ...string) (cloud.Volume, error) {
		request := order(name, 1, parameters)
		for _, zone := range zones {
			request.Placements = append(request.Placements, cloud.Placement{Topology: cloud.Topology{zoneLabel: zone}})
		}
		return r.CreateVolume(r.ctx, request)
	}
	reach := func(volume cloud.Volume, err error) (zones []string) {
		r.must(err)
		for _, place := range volume.Reach {
			zones = append(zones, place[zoneLabel])
		}
		return zones
	}
	r.wantEqual("zonal", reach(in("a", nil, "westeurope-2", "westeurope-1")), "[westeurope-2]")
	r.wantEqual("retried for another zone", reach(in("a", nil, "westeurope-1")), "[westeurope-2]")
	r.wantEqual("a node without a zone", reach(in("b", nil, "", "westeurope-1")), []string{""})
	r.wantEqual("a fault domain", reach(in("c", nil, "1")), []string{""})
	r.wantEqual("another region", reach(in("d", nil, "eastus2-3")), "[eastus2-3]")
	r.wantEqual("ZRS", reach(in("e", cloud.Parameters{"skuName": "Premium_ZRS"}, "westeurope-1")), "[westeurope-1 westeurope-2 westeurope-3 westeurope-4 ]")
	_, err := in("f", cloud.Parameters{"location": "eastus2"}, "westeurope-1")
	r.wantError(err, cloud.Invalid, "allowedTopologies")
}

func TestAnyNameGivesTheSameOneDiskOnEveryTry(t *testing.T) {
	r := newRig(t, rigOptions{})
	names := []string{strings.Repeat("x", 100) + "1", strings.Repeat("x", 100) + "2", "a b/../c?", "a-b-..-c-", "ディスク"}
	var creates sync.WaitGroup
	for _, name := range names {
		for range 3 {
			creates.Go(func() {
				if _, err := r.CreateVolume(r.ctx, order(name, 1, nil)); err != nil {
					t.Error(err)
				}
			})
		}
	}
	creates.Wait()
	r.restarted(azure.Options{}).disk(names[0])
	r.wantEqual("disks and writes", []int{len(r.sim.Disks()), r.sim.Calls().Counts().Writes()}, []int{5, 5})
}

func TestSameNamedDiskIsNeverUpdatedOrAdopted(t *testing.T) {
	r := newRig(t, rigOptions{})
	ours := r.disk("ours")
	r.restarted(azure.Options{Options: cloud.Options{Cluster: "theirs"}}).disk("theirs")
	_, err := r.sim.CreateDisk("untagged", oneGiB, "")
	r.must(err)
	r.sim.Calls().Reset()
	clone := order("ours", 1, nil)
	clone.FromVolume = ours.ID
	for word, request := range map[string]cloud.CreateRequest{
		"size": order("ours", 2, nil), "source": clone, "SKU": order("ours", 1, cloud.Parameters{"skuName": "Premium_LRS"}),
		"cluster theirs": order("theirs", 1, nil), "not made for": order("untagged", 1, nil),
		"request ours": order("second-claim", 1, cloud.Parameters{"diskName": "ours"}),
	} {
		_, err := r.CreateVolume(r.ctx, request)
		r.wantError(err, cloud.AlreadyExists, word)
	}
	r.wantEqual("writes", r.sim.Calls().Counts().Writes(), 0)
}

func TestCreateThatMayHaveHappenedIsUncertainUntilItIsKnown(t *testing.T) {
	for name, fault := range map[string]sim.Fault{
		"throttled poll": {Kind: sim.Throttle, Operation: sim.Poll, Delay: time.Minute},
		"refused poll":   {Kind: sim.Refuse, Operation: sim.Poll},
		"lost reply":     {Kind: sim.LoseReply, Operation: sim.CreateDisk},
		"failure":        {Kind: sim.FailInOperation},
		"preemption":     {Kind: sim.Preempt},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, rigOptions{})
			r.inject(fault)
			_, err := r.CreateVolume(r.ctx, order("a", 1, nil))
			r.wantError(err, cloud.Uncertain)
			r.wantEqual("writes", r.sim.Calls().Counts().Writes(), 1)

			r.inject(sim.Fault{Kind: sim.Refuse, Operation: sim.ReadDisk})
			_, err = r.CreateVolume(r.ctx, order("a", 1, nil))
			r.wantError(err, cloud.Uncertain, "AuthorizationFailed")

			r.sim.Faults().Clear()
			r.apply(r.vms[0], r.attaching(r.disk("a")))
			r.wantEqual("disks", len(r.sim.Disks()), 1)
		})
	}
}

func TestDeleteSucceedsOnlyOnProof(t *testing.T) {
	r := newRig(t, rigOptions{})
	a := r.disk("a")
	r.apply(r.vms[0], r.attaching(a))
	r.wantError(r.DeleteVolume(r.ctx, a.ID), cloud.Precondition, "node-1")
	r.apply(r.vms[0], detaching(a))
	for kind, fault := range map[cloud.Kind]sim.Fault{
		cloud.Denied:      {Kind: sim.Refuse, Operation: sim.ReadDisk},
		cloud.Unavailable: {Kind: sim.ServerError, Operation: sim.ReadDisk},
		cloud.Uncertain:   {Kind: sim.FailInOperation},
	} {
		remove := r.inject(fault)
		r.wantError(r.DeleteVolume(r.ctx, a.ID), kind)
		remove()
	}
	r.wantError(r.DeleteVolume(r.ctx, cloud.VolumeID(strings.Replace(string(a.ID), azuresim.Subscription, "unseen", 1))), cloud.Denied)
	r.wantEqual("disks", len(r.sim.Disks()), 1)
}

func TestListHoldsOurDisksAndKnownOnesWithNoCallPerDisk(t *testing.T) {
	r := newRig(t, rigOptions{vm: azuresim.VMSpec{Kind: azuresim.Uniform}, switches: azuresim.Switches{PageSize: 2}})
	r.sim.AddResourceGroup(azuresim.Subscription, "data")
	r.sim.AddResourceGroup("second", "data")
	theirs := r.restarted(azure.Options{Options: cloud.Options{Cluster: "theirs"}})
	a, known := r.disk("a"), theirs.create(order("known", 1, cloud.Parameters{"subscriptionID": "second", "resourceGroup": "data"}))
	r.create(order("b", 1, cloud.Parameters{"resourceGroup": "data"}))
	theirs.disk("unknown")
	r.apply(r.vms[0], r.attaching(a))
	r.sim.Calls().Reset()
	r.inject(sim.Fault{Kind: sim.EmptyPage, Times: 1})
	unseen := cloud.VolumeID(strings.Replace(string(a.ID), azuresim.Subscription, "unseen", 1))
	volumes, err := r.ListVolumes(r.ctx, []cloud.VolumeID{a.ID, known.ID, cloud.VolumeID(known.Disk), a.ID + "gone", unseen, "nonsense"})
	r.must(err)
	var got []any
	for _, volume := range volumes {
		got = append(got, volume.Name, volume.Holders)
	}
	r.wantEqual("volumes", got, []any{"a", []cloud.VMID{r.vms[0].ID}, "b", "[]", "known", "[]"})
	r.wantEqual("spelling", volumes[0].ID, a.ID)
	r.wantEqual("disk reads", r.sim.Calls().Counts().Of(sim.ReadDisk), 0)

	r.inject(sim.Fault{Kind: sim.Refuse, Operation: sim.List, Times: 1})
	volumes, err = r.ListVolumes(r.ctx, nil)
	r.must(err)
	r.wantEqual("volumes when only the resource group can be listed", len(volumes), 1)
}

func TestExpansionGrowsOnceAndNeverShrinks(t *testing.T) {
	r := newRig(t, rigOptions{})
	a := r.disk("a")
	r.apply(r.vms[0], r.attaching(a))
	r.inject(sim.Fault{Kind: sim.LoseReply, Operation: sim.UpdateDisk, Times: 1})
	_, err := r.ExpandVolume(r.ctx, a.ID, cloud.SizeRange{Required: 2*oneGiB + 1})
	r.wantError(err, cloud.Uncertain)
	for _, required := range []int64{2*oneGiB + 1, 1} {
		bytes, err := r.ExpandVolume(r.ctx, a.ID, cloud.SizeRange{Required: required})
		r.must(err)
		r.wantEqual("bytes", bytes, 3*oneGiB)
	}
	file, err := os.Stat(r.sim.Disks()[0].File)
	r.must(err)
	r.wantEqual("file size and updates", []any{file.Size(), r.sim.Calls().Counts().Of(sim.UpdateDisk)}, []any{3 * oneGiB, 1})
	_, err = r.ExpandVolume(r.ctx, a.ID, cloud.SizeRange{Required: 5000 * oneGiB})
	r.wantError(err, cloud.Precondition, "needs the disk detached")
}

func TestModifyChangesOnlyWhatDiffers(t *testing.T) {
	r := newRig(t, rigOptions{})
	a := r.create(order("a", 100, nil))
	r.wantError(r.ModifyVolume(r.ctx, a.ID, cloud.Parameters{"DiskIOPSReadWrite": "4000"}), cloud.Invalid, "StandardSSD_LRS")
	r.wantError(r.ModifyVolume(r.ctx, a.ID, cloud.Parameters{"cachingMode": "None"}), cloud.Invalid, "unknown parameter")
	r.wantError(r.ModifyVolume(r.ctx, a.ID+"gone", cloud.Parameters{"skuName": "Premium_LRS"}), cloud.NotFound)
	r.must(r.ModifyVolume(r.ctx, a.ID, cloud.Parameters{"skuName": "PremiumV2_LRS"}))
	r.apply(r.vms[0], r.attaching(a))
	for range 6 {
		r.must(r.ModifyVolume(r.ctx, a.ID, cloud.Parameters{"skuName": "PremiumV2_LRS", "DiskIOPSReadWrite": "4000", "DiskMBpsReadWrite": "200"}))
	}
	r.wantEqual("IOPS, throughput, updates",
		[]any{r.field(a.ID, "properties.diskIOPSReadWrite"), r.field(a.ID, "properties.diskMBpsReadWrite"), r.sim.Calls().Counts().Of(sim.UpdateDisk)}, "[4000 200 2]")
}

func TestAttachKeepsAKeyThatWasChangedSinceTheCreate(t *testing.T) {
	for _, switches := range []azuresim.Switches{{}, {NoAttachDetach: true}} {
		r := newRig(t, rigOptions{switches: switches})
		present := linkedID("diskEncryptionSets")
		r.sim.AddLinkedResource(present)
		a := r.create(order("a", 1, cloud.Parameters{"diskEncryptionSetID": present}))
		a.Context["diskEncryptionSetID"] = present + "-retired"
		r.apply(r.vms[0], r.attaching(a))
		r.wantEqual("encryption set", r.field(a.ID, "properties.encryption.diskEncryptionSetId"), present)
	}
}
