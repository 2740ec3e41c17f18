package azure

import (
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	guestVMID     = "5c08b38e-4d57-4c23-ac45-aca61037f084"
	guestProvider = "/subscriptions/sub/resourceGroups/Group/providers/Microsoft.Compute/"
	guestDisk     = guestProvider + "disks/a"
)

func TestNodeIDAndZoneComeFromInstanceMetadata(t *testing.T) {
	for _, c := range []struct {
		vmID, resource, zone string
		id                   cloud.NodeID
		topology             cloud.Topology
	}{
		{strings.ToUpper(guestVMID), "virtualMachines/VM", "", guestVMID + "@sub/group/vm", cloud.Topology{zoneKey: ""}},
		{guestVMID, "virtualMachineScaleSets/set/virtualMachines/12", "3", guestVMID + "@sub/group/set/12",
			cloud.Topology{zoneKey: "westeurope-3", wellKnownZoneKey: "westeurope-3"}},
		{"", "virtualMachines/VM", "", "", nil},
	} {
		metadata := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Metadata") == "true" && r.URL.Path == "/metadata/instance/compute" && r.URL.Query().Has("api-version") {
				fmt.Fprintf(w, `{"vmId":%q,"resourceId":%q,"location":"WestEurope","zone":%q}`, c.vmID, guestProvider+c.resource, c.zone)
			}
		}))
		defer metadata.Close()
		inside, err := NewGuest(GuestOptions{MetadataURL: metadata.URL})
		if err != nil {
			t.Fatal(err)
		}
		if info, err := inside.Identify(t.Context()); info.NodeID != c.id || !maps.Equal(info.Topology, c.topology) || (err != nil) != (c.id == "") {
			t.Errorf("%+v gave %+v, %v", c, info, err)
		}
	}
}

// metadataInBubble answers without a socket, so that time can be simulated.
type metadataInBubble struct {
	mu       sync.Mutex
	requests []time.Time
	status   int
	disk     string
}

func (m *metadataInBubble) RoundTrip(*http.Request) (*http.Response, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.requests = append(m.requests, time.Now())
	body := "{}"
	if m.disk != "" {
		body = fmt.Sprintf(`{"storageProfile":{"dataDisks":[{"lun":"0","managedDisk":{"id":%q}}]}}`, m.disk)
	}
	return &http.Response{StatusCode: m.status, Body: io.NopCloser(strings.NewReader(body))}, nil
}

func (m *metadataInBubble) set(status int, disk string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.status, m.disk = status, disk
}

func guestInBubble(t *testing.T) (cloud.Guest, *metadataInBubble, cloud.Slot) {
	inside, err := NewGuest(GuestOptions{MetadataURL: "http://127.0.0.1:1", Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	metadata := &metadataInBubble{status: http.StatusOK}
	inside.(*guest).metadata.client.Transport = metadata
	return inside, metadata, cloud.Slot{Address: &cloud.SlotAddress{}}
}

func TestFormatsWaitABoundedTimeWithinTheMetadataRateLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inside, metadata, slot := guestInBubble(t)
		var formats sync.WaitGroup
		for range 64 {
			formats.Go(func() {
				began := time.Now()
				if err := inside.AwaitProof(t.Context(), guestDisk, slot); err != nil || time.Since(began).Truncate(time.Second) != defaultProofWait {
					t.Errorf("got %v after %v", err, time.Since(began))
				}
			})
			time.Sleep(7 * time.Millisecond)
		}
		formats.Wait()
		for i := 5; i < len(metadata.requests); i++ {
			if gap := metadata.requests[i].Sub(metadata.requests[i-5]); gap <= time.Second {
				t.Fatalf("six requests took %v", gap)
			}
		}
	})
}

func TestWaitForProofEndsWhenMetadataSpeaks(t *testing.T) {
	for disk, kind := range map[string]cloud.Kind{guestDisk: 0, guestDisk + "b": cloud.Unavailable} {
		synctest.Test(t, func(t *testing.T) {
			inside, metadata, slot := guestInBubble(t)
			began := time.Now()
			time.AfterFunc(3*time.Second, func() { metadata.set(http.StatusOK, disk) })
			err := inside.AwaitProof(t.Context(), guestDisk, slot)
			if cloud.KindOf(err) != kind || (err == nil) != (disk == guestDisk) || time.Since(began).Truncate(time.Second) != 3*time.Second {
				t.Errorf("%s gave %v after %v", disk, err, time.Since(began))
			}
		})
	}
}

func TestFailingMetadataIsSilenceAndOldProofLapses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inside, metadata, slot := guestInBubble(t)
		for _, status := range []int{http.StatusOK, http.StatusTooManyRequests} {
			metadata.set(status, guestDisk)
			if proven, err := inside.Verify(t.Context(), guestDisk, slot); err != nil || proven != (status == http.StatusOK) {
				t.Errorf("status %d gave %t, %v", status, proven, err)
			}
			time.Sleep(metadataSpacing)
		}
	})
}

func FuzzLUN(f *testing.F) {
	for _, seed := range []string{"", "0", "63", "64", "-1", "+1", "1.0", "0x1", "٣", "1\n", "/dev/sdc", "/dev/disk/azure/scsi1/lun1", "/dev/disk/azure/scsi1/lun", "/dev/disk/azure/scsi1/lun1-part1"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		lun, ok := readLUN(text)
		digits := strings.TrimPrefix(text, "/dev/disk/azure/scsi1/lun")
		number, err := strconv.ParseUint(digits, 10, 6)
		if valid := err == nil && len(digits) <= 2; ok != valid || ok && lun != int(number) {
			t.Errorf("%q gave %d, %t", text, lun, ok)
		}
	})
}
