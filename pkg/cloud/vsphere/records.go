package vsphere

import (
	"context"
	"encoding/json"
	"maps"
	"sync"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// An intent outlives its request, so that a late retry, or a controller that has
// not yet noticed the loss of its Lease, is sent to the same place.
const (
	intentLifetime = 24 * time.Hour
	sweepInterval  = time.Hour
)

// intent is the value of a CreateRecord or a SnapshotRecord. It is written
// before vCenter is asked.
type intent struct {
	// VCenter and Datastore, a URL, say where a volume is made.
	VCenter   string `json:"vCenter,omitempty"`
	Datastore string `json:"datastore,omitempty"`
	// Disk is the source of a snapshot.
	Disk    cloud.DiskID `json:"disk,omitempty"`
	Written time.Time    `json:"written"`
}

type intents struct {
	records Records
	// durable is false if the records end with the process.
	durable bool
	cluster cloud.ClusterID

	mu        sync.Mutex
	lastSweep time.Time
}

func (i *intents) key(name string) string { return string(i.cluster) + "/" + name }

func recordError(kind RecordKind, key string, err error) error {
	if err == nil {
		return nil
	}
	return cloud.Errorf(cloud.Unavailable, "cannot use the %s record %q: %w; check the controller's access to the Kubernetes API", kind, key, err)
}

func parseIntent(kind RecordKind, key, value string) (*intent, error) {
	var parsed intent
	if err := json.Unmarshal([]byte(value), &parsed); err != nil {
		return nil, cloud.Errorf(cloud.Precondition, "the %s record %q is damaged: %w; delete its ConfigMap", kind, key, err)
	}
	return &parsed, nil
}

// get returns nil if there is no record.
func (i *intents) get(ctx context.Context, kind RecordKind, name string) (*intent, error) {
	value, err := i.records.Get(ctx, kind, i.key(name))
	if err != nil || value == "" {
		return nil, recordError(kind, name, err)
	}
	return parseIntent(kind, name, value)
}

// claim gives Busy if another controller has just recorded an intent of its own.
func (i *intents) claim(ctx context.Context, kind RecordKind, name string, wanted intent) error {
	wanted.Written = time.Now().UTC()
	value, err := json.Marshal(wanted)
	if err != nil {
		return err
	}
	inForce, err := i.records.Add(ctx, kind, i.key(name), string(value))
	if err == nil && inForce != string(value) {
		return cloud.Errorf(cloud.Busy, "another controller has just begun on %q; a retry picks up its result", name)
	}
	return recordError(kind, name, err)
}

func (i *intents) drop(ctx context.Context, kind RecordKind, name string) error {
	return recordError(kind, name, i.records.Delete(ctx, kind, i.key(name)))
}

func (i *intents) sweepIsDue() bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	due := time.Since(i.lastSweep) > sweepInterval
	if due {
		i.lastSweep = time.Now()
	}
	return due
}

// sweep removes the intents that have had their time.
func (i *intents) sweep(ctx context.Context) error {
	for _, kind := range []RecordKind{CreateRecord, SnapshotRecord} {
		all, err := i.records.List(ctx, kind)
		if err != nil {
			return err
		}
		for key, value := range all {
			if parsed, err := parseIntent(kind, key, value); err != nil || time.Since(parsed.Written) < intentLifetime {
				continue
			}
			if err := i.records.Delete(ctx, kind, key); err != nil {
				return err
			}
		}
	}
	return nil
}

// sweepIntents is called by the work that adds intents, so an idle controller makes no call.
func (b *backend) sweepIntents() {
	if !b.intents.sweepIsDue() {
		return
	}
	b.work.start(func(ctx context.Context) {
		if err := b.intents.sweep(ctx); err != nil && ctx.Err() == nil {
			b.log.Warn("Old records stay until the next sweep", "error", err)
		}
	})
}

// memoryRecords serves where there is no API server. Its zero value is ready.
type memoryRecords struct {
	mu     sync.Mutex
	values map[RecordKind]map[string]string
}

func (m *memoryRecords) Get(_ context.Context, kind RecordKind, key string) (string, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.values[kind][key], nil
}

func (m *memoryRecords) Add(_ context.Context, kind RecordKind, key, value string) (string, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if earlier, ok := m.values[kind][key]; ok {
		return earlier, nil
	}
	if m.values == nil {
		m.values = map[RecordKind]map[string]string{CreateRecord: {}, SnapshotRecord: {}, PathRecord: {}}
	}
	m.values[kind][key] = value
	return value, nil
}

func (m *memoryRecords) Delete(_ context.Context, kind RecordKind, key string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.values[kind], key)
	return nil
}

func (m *memoryRecords) List(_ context.Context, kind RecordKind) (map[string]string, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.values[kind]), nil
}
