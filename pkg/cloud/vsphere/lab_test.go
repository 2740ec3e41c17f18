package vsphere_test

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth-csi/berth/internal/sim"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

const (
	mib = int64(1) << 20
	gib = int64(1) << 30
)

// backend is everything that the vSphere back end can do.
type backend interface {
	cloud.Backend
	cloud.Snapshotter
	cloud.Expander
	cloud.Modifier
	cloud.CapacityReporter
	cloud.Diagnoser
}

// driver is a back end under test, with the steps that many tests take.
type driver struct {
	backend
	t   *testing.T
	ctx context.Context
}

// lab is a simulated vCenter and a controller's back end on it.
type lab struct {
	driver
	vc      *vcsim.Cloud
	vms     []sim.VM
	records *sharedRecords
}

func newLab(t *testing.T) *lab { return newLabWith(t, sim.Options{VMs: 3}, vcsim.Settings{}) }

func newLabWith(t *testing.T, options sim.Options, settings vcsim.Settings) *lab {
	t.Parallel()
	l := &lab{driver: driver{t: t}, vc: startVCenter(t, options, settings), records: &sharedRecords{}}
	l.vms = l.vc.VMs()
	l.driver = l.another()
	return l
}

func startVCenter(t *testing.T, options sim.Options, settings vcsim.Settings) *vcsim.Cloud {
	options.Dir = t.TempDir()
	vc, err := vcsim.StartWith(options, settings)
	check(t, err)
	t.Cleanup(func() { check(t, vc.Close()) })
	return vc
}

type option func(*vsphere.Options)

func withoutRecords(options *vsphere.Options) { options.Records = nil }

func inCluster(id cloud.ClusterID) option {
	return func(options *vsphere.Options) { options.Cluster = id }
}

func (l *lab) withConfig(text string) option {
	path := filepath.Join(l.t.TempDir(), "csi-vsphere.conf")
	check(l.t, os.WriteFile(path, []byte(text), 0o600))
	return func(options *vsphere.Options) { options.Config = cloud.ConfigFile(path) }
}

// another starts a further controller of the same cluster, as after a restart.
func (l *lab) another(changes ...option) driver {
	options := vsphere.Options{Options: cloud.Options{Config: cloud.ConfigFile(l.vc.ConfigFile()), Cluster: "blue"}, Records: l.records}
	for _, change := range changes {
		change(&options)
	}
	return newDriver(l.t, options)
}

func newDriver(t *testing.T, options vsphere.Options) driver {
	options.Logger = slog.New(slog.DiscardHandler)
	b, err := vsphere.New(t.Context(), options)
	check(t, err)
	t.Cleanup(func() { _ = b.Close(context.Background()) }) // A test may have left faults in force.
	return driver{b.(backend), t, t.Context()}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// outcome lets a call with two results be checked in one line.
type outcome[Value any] struct {
	value Value
	err   error
}

func of[Value any](value Value, err error) outcome[Value] { return outcome[Value]{value, err} }

func (o outcome[Value]) must(t *testing.T) Value {
	t.Helper()
	check(t, o.err)
	return o.value
}

func (o outcome[Value]) fails(t *testing.T, kind cloud.Kind, mentions ...string) {
	t.Helper()
	wantError(t, o.err, kind, mentions...)
}

func wantError(t *testing.T, err error, kind cloud.Kind, mentions ...string) {
	t.Helper()
	if err == nil || cloud.KindOf(err) != kind {
		t.Fatalf("got kind %d, want an error of kind %d: %v", cloud.KindOf(err), kind, err)
	}
	for _, mention := range mentions {
		if !strings.Contains(err.Error(), mention) {
			t.Errorf("the error does not mention %q: %v", mention, err)
		}
	}
}

func wantCulprit(t *testing.T, err error, want cloud.DiskID) {
	t.Helper()
	if got, _ := cloud.Culprit(err); got != want {
		t.Errorf("blamed %q, want %q: %v", got, want, err)
	}
}

func equal[Value comparable](t *testing.T, what string, got, want Value) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func sameItems[Item ~string](t *testing.T, what string, got []Item, want ...Item) {
	t.Helper()
	if !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(want))) {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func request(name string, parameters ...string) cloud.CreateRequest {
	r := cloud.CreateRequest{Name: name, Size: cloud.SizeRange{Required: 8 * mib}, Parameters: cloud.Parameters{}}
	for pair := range slices.Chunk(parameters, 2) {
		r.Parameters[pair[0]] = pair[1]
	}
	return r
}

func (d driver) create(name string, parameters ...string) cloud.Volume {
	d.t.Helper()
	return of(d.CreateVolume(d.ctx, request(name, parameters...))).must(d.t)
}

func refOf(vm sim.VM) cloud.VMRef { return cloud.VMRef{ID: vm.ID, UUID: vm.UUID} }

func (d driver) prepare(volumes ...cloud.VolumeID) []cloud.Attachment {
	d.t.Helper()
	var attachments []cloud.Attachment
	for _, volume := range volumes {
		attachments = append(attachments, of(d.PrepareAttach(d.ctx, cloud.AttachRequest{Volume: volume})).must(d.t))
	}
	return attachments
}

func (d driver) apply(vm sim.VM, change cloud.DiskChange) outcome[cloud.VM] {
	edit, err := d.EditVM(d.ctx, refOf(vm))
	if err != nil {
		return outcome[cloud.VM]{err: err}
	}
	return of(edit.Apply(d.ctx, change))
}

func (d driver) attach(vm sim.VM, volumes ...cloud.VolumeID) outcome[cloud.VM] {
	d.t.Helper()
	return d.apply(vm, cloud.DiskChange{Attach: d.prepare(volumes...)})
}

func (d driver) detach(vm sim.VM, volume cloud.VolumeID) outcome[cloud.VM] {
	d.t.Helper()
	return d.apply(vm, cloud.DiskChange{Detach: []cloud.DiskID{of(d.ResolveDisk(d.ctx, volume)).must(d.t)}})
}

func (d driver) holders(volume cloud.VolumeID) []cloud.VMID {
	d.t.Helper()
	return of(d.GetVolume(d.ctx, volume)).must(d.t).Holders
}

func (d driver) listed(known ...cloud.VolumeID) []cloud.VolumeID {
	d.t.Helper()
	var ids []cloud.VolumeID
	for _, volume := range of(d.ListVolumes(d.ctx, known)).must(d.t) {
		ids = append(ids, volume.ID)
	}
	return ids
}

func disksOf(vm cloud.VM) []cloud.DiskID {
	var ids []cloud.DiskID
	for _, attached := range vm.Disks {
		ids = append(ids, attached.Disk)
	}
	return ids
}

func (l *lab) info(id cloud.DiskID) vcsim.DiskInfo {
	l.t.Helper()
	return of(l.vc.DiskInfo(id)).must(l.t)
}

func (l *lab) addDatastore(spec vcsim.DatastoreSpec) string {
	l.t.Helper()
	return of(l.vc.AddDatastore(spec)).must(l.t)
}

func (l *lab) callsOf(method string) int {
	return l.vc.Calls().Counts().Where(func(call sim.Call) bool { return call.Method == method })
}

func (l *lab) waitUntil(what string, condition func() bool) {
	l.t.Helper()
	testenv.Eventually(l.t, func() error {
		if !condition() {
			return cloud.Errorf(cloud.Internal, "not yet: %s", what)
		}
		return nil
	})
}

// kill ends a controller as soon as vCenter runs a task for it, and leaves the task running.
func (l *lab) kill(victim driver, work func()) {
	l.t.Helper()
	l.waitUntil("vCenter is idle", l.vc.Idle)
	var running sync.WaitGroup
	ended := make(chan struct{})
	running.Go(func() { defer close(ended); work() })
	l.waitUntil("a task runs", func() bool {
		select {
		case <-ended:
			return true
		default:
			return !l.vc.Idle()
		}
	})
	_ = victim.Close(l.ctx) // What it has sent goes on regardless.
	running.Wait()
}

// sharedRecords stands for the API server: it outlives a back end.
type sharedRecords struct {
	mu     sync.Mutex
	values map[vsphere.RecordKind]map[string]string
	down   error
}

func (r *sharedRecords) with(kind vsphere.RecordKind, use func(map[string]string)) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.values == nil {
		r.values = map[vsphere.RecordKind]map[string]string{vsphere.CreateRecord: {}, vsphere.SnapshotRecord: {}, vsphere.PathRecord: {}}
	}
	if r.down == nil {
		use(r.values[kind])
	}
	return r.down
}

func (r *sharedRecords) setDown(err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.down = err
}

func (r *sharedRecords) count() (count int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, values := range r.values {
		count += len(values)
	}
	return count
}

func (r *sharedRecords) Get(_ context.Context, kind vsphere.RecordKind, key string) (value string, err error) {
	err = r.with(kind, func(values map[string]string) { value = values[key] })
	return value, err
}

func (r *sharedRecords) Add(_ context.Context, kind vsphere.RecordKind, key, value string) (inForce string, err error) {
	err = r.with(kind, func(values map[string]string) {
		if values[key] == "" {
			values[key] = value
		}
		inForce = values[key]
	})
	return inForce, err
}

func (r *sharedRecords) Delete(_ context.Context, kind vsphere.RecordKind, key string) error {
	return r.with(kind, func(values map[string]string) { delete(values, key) })
}

func (r *sharedRecords) List(_ context.Context, kind vsphere.RecordKind) (all map[string]string, err error) {
	err = r.with(kind, func(values map[string]string) { all = maps.Clone(values) })
	return all, err
}
