package azure

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"

	"github.com/berth-csi/berth/pkg/cloud"
)

func TestRefusalsAreSortedByStatusAndCode(t *testing.T) {
	for _, c := range []struct {
		status int
		body   string
		want   cloud.Kind
	}{
		{429, `{"error": {"code": "OperationNotAllowed", "target": "dataDisks"}}`, cloud.Unavailable},
		{409, `{"error": {"code": "OperationNotAllowed", "target": "dataDisks"}}`, cloud.Exhausted},
		{409, `{"error": {"code": "OperationNotAllowed"}}`, cloud.Precondition},
		{400, `{"error": {"code": "InvalidParameter", "target": "instanceIds"}}`, cloud.NotFound},
		{404, `{"error": {"code": "ResourceNotFound"}}`, cloud.NotFound},
		{404, `{"error": {"code": "SubscriptionNotFound"}}`, cloud.Denied},
		{404, `<html>a proxy's page</html>`, cloud.Precondition},
		{502, `<html>a proxy's page</html>`, cloud.Uncertain},
		{500, `{"error": {"code": "NotFound"}}`, cloud.Uncertain},
	} {
		if got, _ := refusalIn(exchange{status: c.status, body: []byte(c.body)}).classify(true); got != c.want {
			t.Errorf("%d %s: got kind %d, want %d", c.status, c.body, got, c.want)
		}
	}
}

func TestAzuresMessageLosesURLsAndTokens(t *testing.T) {
	said := &armError{Code: "Bad", Message: "Disk 'a' at https://blob.example/a?sig=SECRET refused Bearer SECRET and eyJhbGciOiJSUzI1NiJ9.SECRET"}
	if text := said.Error(); strings.Contains(text, "SECRET") || !strings.Contains(text, "Disk 'a'") {
		t.Errorf("got %q", text)
	}
}

// backendOn returns a back end that is logged in to a server with odd replies.
func backendOn(t *testing.T, handler http.HandlerFunc) *backend {
	server := httptest.NewTLSServer(handler)
	t.Cleanup(server.Close)
	read := func(context.Context) ([]byte, error) {
		return fmt.Appendf(nil, `{"resourceManagerEndpoint": %q, %s}`, server.URL, sampleConfig), nil
	}
	made, err := New(t.Context(), Options{Options: cloud.Options{Config: cloud.ConfigSource{Read: read}}})
	if err != nil {
		t.Fatal(err)
	}
	b := made.(*backend)
	b.client.wire.client.Transport = server.Client().Transport
	b.client.login.current.Store(&azcore.AccessToken{Token: "token", RefreshOn: time.Now().Add(time.Hour)})
	return b
}

func TestDeleteIsFollowedThroughLocationAndOnlyOnARMsHost(t *testing.T) {
	var polls, strays atomic.Int32
	elsewhere := httptest.NewTLSServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { strays.Add(1) }))
	defer elsewhere.Close()
	b := backendOn(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.Method == http.MethodDelete && strings.HasSuffix(r.URL.Path, "/astray"):
			w.Header().Set("Location", elsewhere.URL)
			w.WriteHeader(http.StatusAccepted)
		case r.Method == http.MethodDelete:
			w.Header().Set("Location", "https://"+r.Host+"/monitor")
			w.WriteHeader(http.StatusAccepted)
		case r.URL.Path != "/monitor":
			_, _ = w.Write([]byte(`{"properties": {"provisioningState": "Succeeded"}}`))
		case polls.Add(1) < 3:
			w.WriteHeader(http.StatusAccepted)
		}
	})
	if err := b.DeleteVolume(t.Context(), sampleCompute+"disks/a"); err != nil || polls.Load() != 3 {
		t.Errorf("got %v after %d polls", err, polls.Load())
	}
	if err := b.DeleteVolume(t.Context(), sampleCompute+"disks/astray"); cloud.KindOf(err) != cloud.Uncertain || strays.Load() > 0 {
		t.Errorf("got %v, and %d calls went to another host", err, strays.Load())
	}
}

func TestEmptyReplyProvesNothing(t *testing.T) {
	for _, body := range []string{"", "{}", "<html>"} {
		b := backendOn(t, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(body)) })
		_, diskErr := b.GetVolume(t.Context(), sampleCompute+"disks/a")
		_, vmErr := b.GetVM(t.Context(), cloud.VMRef{ID: sampleCompute + "virtualMachines/a"})
		if cloud.KindOf(diskErr) != cloud.Unavailable || cloud.KindOf(vmErr) != cloud.Unavailable {
			t.Errorf("reply %q gave %v and %v", body, diskErr, vmErr)
		}
	}
}

func TestListGoesOnFromThePageThatFailed(t *testing.T) {
	var calls atomic.Int32
	b := backendOn(t, func(w http.ResponseWriter, r *http.Request) {
		switch {
		case calls.Add(1)%2 == 1:
			w.WriteHeader(http.StatusServiceUnavailable)
		case r.URL.Path != "/next":
			_, _ = fmt.Fprintf(w, `{"value": [{"id": "%sdisks/a"}], "nextLink": "https://%s/next"}`, sampleCompute, r.Host)
		default:
			_, _ = fmt.Fprintf(w, `{"value": [{"id": "%sdisks/b"}]}`, sampleCompute)
		}
	})
	b.config.home.subscription = strings.Split(sampleCompute, "/")[2]
	volumes, err := b.ListVolumes(t.Context(), []cloud.VolumeID{sampleCompute + "disks/a", sampleCompute + "disks/b"})
	if err != nil || len(volumes) != 2 || calls.Load() != 4 {
		t.Errorf("got %d volumes and %v after %d calls", len(volumes), err, calls.Load())
	}
}

func TestSnapshotIsReadyOnlyWhileAzureCanRestoreIt(t *testing.T) {
	const instant = `"creationData": {"instantAccessDurationMinutes": 60}, "completionPercent": 40, `
	for properties, want := range map[string]bool{
		instant + `"snapshotAccessState": "InstantAccess"`: true,
		instant + `"snapshotAccessState": "Pending"`:       false,
		`"snapshotAccessState": "Pending"`:                 false,
		`"completionPercent": 40`:                          false,
		`"completionPercent": 100`:                         true,
		`"incremental": true`:                              true,
	} {
		b := backendOn(t, func(w http.ResponseWriter, _ *http.Request) {
			_, _ = fmt.Fprintf(w, `{"properties": {"provisioningState": "Succeeded", %s}}`, properties)
		})
		if got, err := b.GetSnapshot(t.Context(), sampleCompute+"snapshots/a"); err != nil || got.Ready != want {
			t.Errorf("%s: got ready %t and %v", properties, got.Ready, err)
		}
	}
}

func TestReplyThatListsADiskButNamesNoOperationProvesNoAttach(t *testing.T) {
	const listed = `{"dataDisks": [{"lun": 0, "name": "a", "managedDisk": {"id": "` + sampleCompute + `disks/a"}}]}`
	var written atomic.Bool
	b := backendOn(t, func(w http.ResponseWriter, r *http.Request) {
		state, profile := "Succeeded", "{}"
		if r.Method == http.MethodPost {
			written.Store(true)
			_, _ = w.Write([]byte(listed))
			return
		} else if written.Load() {
			state, profile = "Updating", listed
		}
		_, _ = fmt.Fprintf(w, `{"properties": {"vmId": "11111111-1111-1111-1111-111111111111", "provisioningState": %q, "storageProfile": %s}}`, state, profile)
	})
	edit, err := b.EditVM(t.Context(), cloud.VMRef{ID: sampleCompute + "virtualMachines/a"})
	if err != nil {
		t.Fatal(err)
	}
	_, err = edit.Apply(t.Context(), cloud.DiskChange{Attach: []cloud.Attachment{{Disk: cloud.DiskID(strings.ToLower(sampleCompute + "disks/a"))}}})
	if cloud.KindOf(err) != cloud.Uncertain || !written.Load() {
		t.Errorf("got %v", err)
	}
}
