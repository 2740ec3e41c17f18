package azure

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	defaultMetadataURL = "http://169.254.169.254"
	// metadataSpacing keeps within the VM's 5 requests a second, and leaves one for others.
	metadataSpacing  = 250 * time.Millisecond
	metadataTimeout  = 5 * time.Second
	metadataTries    = 3
	maxMetadataBytes = 1 << 20
)

// instanceMetadata is the part of the compute document that a node uses. Every scalar in it is a string.
type instanceMetadata struct {
	VMID           string `json:"vmId"`
	ResourceID     string `json:"resourceId"`
	Location       string `json:"location"`
	Zone           string `json:"zone"`
	StorageProfile struct {
		DataDisks []metadataDisk `json:"dataDisks"`
	} `json:"storageProfile"`
}

type metadataDisk struct {
	LUN         string `json:"lun"`
	ManagedDisk struct {
		ID string `json:"id"`
	} `json:"managedDisk"`
}

func (d metadataDisk) id() cloud.DiskID {
	return cloud.DiskID(strings.ToLower(cmp.Or(d.ManagedDisk.ID, "an unmanaged disk")))
}

// diskAt is empty if no disk is listed there.
func (m instanceMetadata) diskAt(lun int) cloud.DiskID {
	for _, disk := range m.StorageProfile.DataDisks {
		if at, ok := readLUN(disk.LUN); ok && at == lun {
			return disk.id()
		}
	}
	return ""
}

func (m instanceMetadata) lunOf(wanted cloud.DiskID) (int, bool) {
	for _, disk := range m.StorageProfile.DataDisks {
		if disk.id() == wanted {
			return readLUN(disk.LUN)
		}
	}
	return 0, false
}

// metadataReading is one request. Its results are set before done is closed.
type metadataReading struct {
	done chan struct{}
	vm   instanceMetadata
	err  error
}

// metadataClient paces requests, and lets all who wait share the next one.
type metadataClient struct {
	url    string
	client *http.Client

	mu sync.Mutex
	// next has not been sent yet, so its answer is newer than the call of anyone who joins it.
	next     *metadataReading
	lastSent time.Time
	// latest is the answer to the request sent at lastSent, if it has come.
	latest *instanceMetadata
}

func newMetadataClient(root string) (*metadataClient, error) {
	parsed, err := url.Parse(cmp.Or(root, defaultMetadataURL))
	if err != nil || parsed.Host == "" || parsed.User != nil || parsed.Scheme != "http" && parsed.Scheme != "https" {
		return nil, cloud.Errorf(cloud.Invalid, "the metadata URL is not of the form %s; correct --metadata-url", defaultMetadataURL)
	}
	parsed = parsed.JoinPath("metadata/instance/compute")
	parsed.RawQuery = "api-version=2021-10-01"
	return &metadataClient{url: parsed.String(), client: &http.Client{
		// The service refuses a request that came through a proxy, and this transport has none.
		Transport:     &http.Transport{IdleConnTimeout: time.Minute},
		Timeout:       metadataTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}, nil
}

// read returns a reading that was begun after the call. Only while the pace forbids
// a request does it return the latest one instead, if that suffices.
func (c *metadataClient) read(ctx context.Context, suffices func(instanceMetadata) bool) (instanceMetadata, error) {
	began := time.Now()
	for try := 1; ; try++ {
		reading := c.join(suffices)
		select {
		case <-reading.done:
		case <-ctx.Done():
			return instanceMetadata{}, ctx.Err()
		}
		if reading.err == nil || try == metadataTries || time.Since(began) >= metadataTimeout {
			return reading.vm, reading.err
		}
	}
}

func (c *metadataClient) join(suffices func(instanceMetadata) bool) *metadataReading {
	c.mu.Lock()
	defer c.mu.Unlock()
	wait := metadataSpacing - time.Since(c.lastSent)
	if wait > 0 && c.latest != nil && suffices(*c.latest) {
		recent := &metadataReading{done: make(chan struct{}), vm: *c.latest}
		close(recent.done)
		return recent
	}
	if c.next == nil {
		c.next = &metadataReading{done: make(chan struct{})}
		time.AfterFunc(wait, c.send)
	}
	return c.next
}

func (c *metadataClient) send() {
	c.mu.Lock()
	reading, sent := c.next, time.Now()
	c.next, c.lastSent, c.latest = nil, sent, nil
	c.mu.Unlock()

	defer close(reading.done)
	vm, err := c.fetch()
	if err != nil {
		reading.err = fmt.Errorf("instance metadata cannot be read: %w", err)
		return
	}
	reading.vm = vm
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lastSent.Equal(sent) {
		c.latest = &vm
	}
}

func (c *metadataClient) fetch() (vm instanceMetadata, err error) {
	request, err := http.NewRequest(http.MethodGet, c.url, nil)
	if err != nil {
		return vm, err
	}
	request.Header.Set("Metadata", "true")
	response, err := c.client.Do(request)
	if err != nil {
		return vm, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return vm, fmt.Errorf("%s answered %s", c.url, response.Status)
	}
	err = json.NewDecoder(io.LimitReader(response.Body, maxMetadataBytes)).Decode(&vm)
	return vm, err
}
