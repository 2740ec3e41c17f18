package azure_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/arm"
	azcloud "github.com/Azure/azure-sdk-for-go/sdk/azcore/cloud"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/policy"
	"github.com/Azure/azure-sdk-for-go/sdk/azcore/runtime"
	"github.com/Azure/azure-sdk-for-go/sdk/azidentity"
	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/testenv"
)

const group = azure.ResourceGroup

var quickly = &runtime.PollUntilDoneOptions{Frequency: 5 * time.Millisecond}

// stock is the simulator with the SDK's clients as they ship, but for retries.
type stock struct {
	*azure.Cloud
	t     *testing.T
	disks *armcompute.DisksClient
	vms   *armcompute.VirtualMachinesClient
}

func must[Value any](value Value, err error) Value {
	if err != nil {
		panic(err)
	}
	return value
}

func start(t *testing.T, options sim.Options) stock {
	options.Dir, options.VMs = t.TempDir(), 2
	c := must(azure.StartWith(options, azure.VMSpec{Size: azure.Size4Slots}))
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Error(err)
		}
	})
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(c.CAFile())))
	client := azcore.ClientOptions{
		Transport: &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}},
		Retry:     policy.RetryOptions{MaxRetries: -1},
		Cloud: azcloud.Configuration{ActiveDirectoryAuthorityHost: c.URL(), Services: map[azcloud.ServiceName]azcloud.ServiceConfiguration{
			azcloud.ResourceManager: {Endpoint: c.URL(), Audience: c.URL()},
		}},
	}
	credential := must(azidentity.NewClientSecretCredential("adfs", azure.ClientID, c.Credentials()[0],
		&azidentity.ClientSecretCredentialOptions{ClientOptions: client, DisableInstanceDiscovery: true}))
	armOptions := &arm.ClientOptions{ClientOptions: client}
	return stock{c, t, must(armcompute.NewDisksClient(azure.Subscription, credential, armOptions)), must(armcompute.NewVirtualMachinesClient(azure.Subscription, credential, armOptions))}
}

type actionPoller = runtime.Poller[armcompute.VirtualMachinesClientAttachDetachDataDisksResponse]

// change takes each disk's name after "+" to attach it, or "-" to detach it.
func (s stock) change(vm string, disks ...string) (*actionPoller, error) {
	var request armcompute.AttachDetachDataDisksRequest
	for _, disk := range disks {
		_, _ = s.CreateDisk(disk[1:], 1, "") // It may exist.
		id := "/subscriptions/" + azure.Subscription + "/resourceGroups/" + group + "/providers/Microsoft.Compute/disks/" + disk[1:]
		if disk[0] == '+' {
			request.DataDisksToAttach = append(request.DataDisksToAttach, &armcompute.DataDisksToAttach{DiskID: &id})
		} else {
			request.DataDisksToDetach = append(request.DataDisksToDetach, &armcompute.DataDisksToDetach{DiskID: &id})
		}
	}
	return s.vms.BeginAttachDetachDataDisks(s.t.Context(), group, vm, request, nil)
}

func (s stock) finish(poller *actionPoller, err error) error {
	if err == nil {
		_, err = poller.PollUntilDone(s.t.Context(), quickly)
	}
	return err
}

func (s stock) wantCode(err error, want string) {
	s.t.Helper()
	got := ""
	if refusal, ok := errors.AsType[*azcore.ResponseError](err); ok {
		got = refusal.ErrorCode
	} else if err != nil {
		got = err.Error()
	}
	if got != want {
		s.t.Errorf("got code %q, want %q", got, want)
	}
}

func TestStockSDKTakesADiskThroughItsLife(t *testing.T) {
	s := start(t, sim.Options{Speedup: 1000, DiskTime: 10 * time.Millisecond, OperationTime: 10 * time.Millisecond})
	ctx := t.Context()
	body := armcompute.Disk{Location: new(azure.Location), Properties: &armcompute.DiskProperties{
		DiskSizeGB: new(int32(2)), CreationData: &armcompute.CreationData{CreateOption: new(armcompute.DiskCreateOptionEmpty)},
	}}
	disk := must(must(s.disks.BeginCreateOrUpdate(ctx, group, "a", body, nil)).PollUntilDone(ctx, quickly))
	update := func(list ...*armcompute.DataDisk) int {
		vm := armcompute.VirtualMachine{Properties: &armcompute.VirtualMachineProperties{StorageProfile: &armcompute.StorageProfile{DataDisks: list}}}
		return len(must(must(s.vms.BeginCreateOrUpdate(ctx, group, "NODE-1", vm, nil)).PollUntilDone(ctx, quickly)).Properties.StorageProfile.DataDisks)
	}
	entry := &armcompute.DataDisk{Lun: new(int32(5)), ManagedDisk: &armcompute.ManagedDiskParameters{ID: disk.ID}}
	s.wantCode(s.finish(s.change("node-1", "+unlisted")), "")
	if count, holders := update(entry), s.Disks()[0].Holders; count != 1 || holders[s.VMs()[0].ID]["LUN"] != "5" {
		t.Errorf("a PUT of one disk left %d on the VM, and holders %v", count, holders)
	}
	_, err := s.disks.BeginDelete(ctx, group, "a", nil)
	s.wantCode(err, "OperationNotAllowed")
	entry.ToBeDetached = new(true)
	update(entry)
	for range 2 {
		must(must(s.disks.BeginDelete(ctx, group, "a", nil)).PollUntilDone(ctx, quickly))
	}
	_, err = s.disks.Get(ctx, group, "a", nil)
	s.wantCode(err, "ResourceNotFound")
}

func TestDiskIsListedBeforeItIsAttachedAndALaterWritePreempts(t *testing.T) {
	s := start(t, sim.Options{OperationTime: time.Hour})
	first := must(s.change("node-1", "+a"))
	vm := must(s.vms.Get(t.Context(), group, "node-1", nil))
	if listed, held := len(vm.Properties.StorageProfile.DataDisks), len(s.Disks()[0].Holders); listed != 1 || held != 0 || s.Idle() {
		t.Errorf("during the attach, %d disks are listed and %d held", listed, held)
	}
	s.wantCode(s.finish(s.change("node-2", "+a")), "ConflictingUserInput")
	must(s.change("node-1", "-a"))
	s.wantCode(s.finish(first, nil), "OperationPreempted")
	s.wantCode(s.finish(s.change("node-1", "+b")), "AttachDiskWhileBeingDetached")
	s.SetSwitches(azure.Switches{RefuseOverlap: true})
	s.wantCode(s.finish(s.change("node-1", "-a")), "Conflict")
}

func TestSwitchesDecideRepeatsAndWhetherADetachFreesItsSlot(t *testing.T) {
	s := start(t, sim.Options{})
	s.wantCode(s.finish(s.change("node-1", "+a", "+b", "+c", "+d")), "")
	s.wantCode(s.finish(s.change("node-1", "+e", "-a")), "OperationNotAllowed")
	s.wantCode(s.finish(s.change("node-1", "+b", "-e")), "")
	s.SetSwitches(azure.Switches{DetachesFreeSlots: true, RefuseRepeats: true})
	s.wantCode(s.finish(s.change("node-1", "+e", "-a")), "")
	s.wantCode(s.finish(s.change("node-1", "+b")), "BadRequest")
	s.wantCode(s.finish(s.change("node-1", "-a")), "BadRequest")
}

func TestEachBucketEmptiesAtItsRealSize(t *testing.T) {
	// So slow a cloud refills nothing during the test.
	s := start(t, sim.Options{Speedup: 1e-6, OperationTime: time.Hour})
	allowed := func(code string, call func() error) (count int) {
		for ; count < 300; count++ {
			if err := call(); err != nil {
				s.wantCode(err, code)
				break
			}
		}
		return count
	}
	var poller *actionPoller
	got := []int{
		allowed("OperationNotAllowed", func() error { _, err := s.change("node-1", "+a"); return err }),
		allowed("OperationNotAllowed", func() (err error) {
			if poller == nil {
				poller = must(s.change("node-2", "+b"))
			}
			_, err = poller.Poll(t.Context()) //nolint:bodyclose // The SDK has read and closed it.
			return err
		}),
		allowed("OperationNotAllowed", func() error { _, err := s.vms.Get(t.Context(), group, "node-1", nil); return err }),
		allowed("SubscriptionRequestsThrottled", func() error { _, err := s.disks.Get(t.Context(), group, "a", nil); return err }),
	}
	if want := []int{12, 45, 36, 250 - 46 - 37}; fmt.Sprint(got) != fmt.Sprint(want) || s.Calls().Counts().Throttled() != 4 {
		t.Errorf("writes, polls, VM reads and further reads allowed: got %v, want %v", got, want)
	}
}

func TestPollHintsComeInThreeStyles(t *testing.T) {
	s := start(t, sim.Options{OperationTime: time.Hour})
	for hints, want := range map[azure.Hints]string{azure.NoHints: ",,,,", azure.ShortHints: "2,2,2,2,2", azure.LongHint: "2,2,2,37,2"} {
		s.SetSwitches(azure.Switches{Hints: hints})
		poller, got := must(s.change("node-1", "+a")), []string{}
		for range 5 {
			got = append(got, must(poller.Poll(t.Context())).Header.Get("Retry-After")) //nolint:bodyclose // The SDK has read and closed it.
		}
		if strings.Join(got, ",") != want {
			t.Errorf("style %d: got %q, want %s", hints, got, want)
		}
	}
}

func readMetadata(vm sim.VM, path, header string) (int, string) {
	request := must(http.NewRequest(http.MethodGet, vm.MetadataURL+"/metadata/instance"+path+"api-version=2021-10-01", nil))
	request.Header.Set("Metadata", header)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

func TestMetadataIsPerVMLateAndThrottled(t *testing.T) {
	s := start(t, sim.Options{Speedup: 1e-3})
	vm := s.VMs()[1]
	disksShown := func() int {
		var disks []struct{ LUN string }
		if _, body := readMetadata(vm, "/compute/storageProfile/dataDisks?", "true"); json.Unmarshal([]byte(body), &disks) != nil {
			t.Fatalf("got %s", body)
		}
		return len(disks)
	}
	s.wantCode(s.finish(s.change(vm.Name, "+a")), "")
	late := disksShown()
	s.SetSwitches(azure.Switches{MetadataLag: time.Nanosecond})
	s.wantCode(s.finish(s.change(vm.Name, "+b")), "")
	if caughtUp := disksShown(); late != 0 || caughtUp != 2 {
		t.Errorf("metadata showed %d disks during the lag, and %d after it", late, caughtUp)
	}
	if status, _ := readMetadata(vm, "?", ""); status != http.StatusBadRequest {
		t.Errorf("without the header, got %d", status)
	}
	for range 3 {
		if _, body := readMetadata(vm, "/compute/vmId?format=text&", "true"); body != string(vm.UUID) {
			t.Errorf("got vmId %s, want %s", body, vm.UUID)
		}
	}
	if status, _ := readMetadata(vm, "?", "true"); status != http.StatusTooManyRequests {
		t.Errorf("the sixth request got %d", status)
	}
}

func TestOnlyTheHoldersGuestGetsADevice(t *testing.T) {
	testenv.RequireRoot(t)
	s := start(t, sim.Options{Guests: true, Speedup: 1000})
	s.wantCode(s.finish(s.change("node-1", "+a")), "")
	file, holder := s.Disks()[0].File, s.Guest(s.VMs()[0].ID)
	testenv.Eventually(t, func() error {
		_, err := os.Stat(holder.DevicePath(file))
		return err
	})
	other := s.Guest(s.VMs()[1].ID).DevicePath(file)
	s.wantCode(s.finish(s.change("node-1", "-a")), "")
	if after := holder.DevicePath(file); other != "" || after != "" {
		t.Errorf("the other VM shows %q, and the holder %q after the detach", other, after)
	}
}
