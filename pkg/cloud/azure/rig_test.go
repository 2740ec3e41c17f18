package azure_test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
)

const oneGiB = 1 << 30

type wholeBackend interface {
	cloud.Backend
	cloud.Snapshotter
	cloud.Expander
	cloud.Modifier
	cloud.Diagnoser
}

// rig is a back end on a simulator. Its methods fail the test on an error, but for
// those of the back end itself and those that return one.
type rig struct {
	wholeBackend
	t   *testing.T
	ctx context.Context
	sim *azuresim.Cloud
	vms []sim.VM
}

type rigOptions struct {
	sim.Options
	vm       azuresim.VMSpec
	switches azuresim.Switches
}

func newRig(t *testing.T, options rigOptions) *rig {
	t.Helper()
	options.Dir, options.VMs, options.Speedup = t.TempDir(), cmp.Or(options.VMs, 2), cmp.Or(options.Speedup, 1000)
	simulator, err := azuresim.StartWith(options.Options, options.vm)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	r := &rig{t: t, ctx: ctx, sim: simulator, vms: simulator.VMs()}
	t.Cleanup(func() {
		cancel()
		r.must(simulator.Close())
	})
	simulator.SetSwitches(options.switches)
	return r.restarted(azure.Options{})
}

// restarted returns a rig with a new back end on the same simulator.
func (r *rig) restarted(options azure.Options) *rig {
	r.t.Helper()
	options.Config, options.Cluster = cloud.ConfigFile(r.sim.ConfigFile()), cmp.Or(options.Cluster, "ours")
	options.Logger = cmp.Or(options.Logger, slog.New(slog.DiscardHandler))
	backend, err := azure.New(r.ctx, options)
	r.must(err)
	r.t.Cleanup(func() { r.must(backend.Close(context.Background())) })
	return &rig{backend.(wholeBackend), r.t, r.ctx, r.sim, r.vms}
}

// configure rewrites the config file. A nil value takes a key out.
func (r *rig) configure(changes map[string]any) {
	r.t.Helper()
	config := r.sim.Config()
	maps.Copy(config, changes)
	text, err := json.Marshal(config)
	r.must(err)
	r.must(os.WriteFile(r.sim.ConfigFile(), text, 0o600))
}

func (r *rig) must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) wantError(err error, kind cloud.Kind, words ...string) {
	r.t.Helper()
	if err == nil || cloud.KindOf(err) != kind {
		r.t.Fatalf("got error %v of kind %d, want kind %d", err, cloud.KindOf(err), kind)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			r.t.Errorf("error %q lacks %q", err, word)
		}
	}
}

func (r *rig) wantEqual(what string, got, want any) {
	r.t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		r.t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func (r *rig) inject(fault sim.Fault) (remove func()) { return r.sim.Faults().Inject(fault) }

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	testenv.Eventually(r.t, func() error {
		if !done() {
			return fmt.Errorf("still waiting for %s", what)
		}
		return nil
	})
}

// soon is a context for a call that is expected to wait until it ends.
func (r *rig) soon() context.Context {
	ctx, cancel := context.WithTimeout(r.ctx, 300*time.Millisecond)
	r.t.Cleanup(cancel)
	return ctx
}

func order(name string, sizeGiB int64, parameters cloud.Parameters) cloud.CreateRequest {
	return cloud.CreateRequest{Name: name, Size: cloud.SizeRange{Required: sizeGiB * oneGiB}, Parameters: parameters}
}

func (r *rig) create(request cloud.CreateRequest) cloud.Volume {
	r.t.Helper()
	volume, err := r.CreateVolume(r.ctx, request)
	r.must(err)
	return volume
}

func (r *rig) disk(name string) cloud.Volume {
	r.t.Helper()
	return r.create(order(name, 1, nil))
}

func refOf(vm sim.VM) cloud.VMRef { return cloud.VMRef{ID: vm.ID, UUID: vm.UUID} }

func (r *rig) attaching(volumes ...cloud.Volume) (change cloud.DiskChange) {
	r.t.Helper()
	for _, volume := range volumes {
		attachment, err := r.PrepareAttach(r.ctx, cloud.AttachRequest{Volume: volume.ID, Context: volume.Context})
		r.must(err)
		change.Attach = append(change.Attach, attachment)
	}
	return change
}

func detaching(volumes ...cloud.Volume) (change cloud.DiskChange) {
	for _, volume := range volumes {
		change.Detach = append(change.Detach, volume.Disk)
	}
	return change
}

func (r *rig) edit(vm sim.VM) cloud.VMEdit {
	r.t.Helper()
	edit, err := r.EditVM(r.ctx, refOf(vm))
	r.must(err)
	return edit
}

func (r *rig) try(vm sim.VM, change cloud.DiskChange) error {
	r.t.Helper()
	_, err := r.edit(vm).Apply(r.ctx, change)
	return err
}

// apply also checks what the back end reports against the simulator's true state.
func (r *rig) apply(vm sim.VM, change cloud.DiskChange) {
	r.t.Helper()
	after, err := r.edit(vm).Apply(r.ctx, change)
	r.must(err)
	r.wantEqual("confirmed disks", confirmedOn(after), r.plugged(vm))
}

// confirmedOn and plugged give each disk as "name@LUN".
func confirmedOn(vm cloud.VM) (disks []string) {
	for _, disk := range vm.Disks {
		if id := string(disk.Disk); !disk.Unconfirmed {
			disks = append(disks, id[strings.LastIndex(id, "/")+1:]+"@"+disk.Context["LUN"])
		}
	}
	return slices.Sorted(slices.Values(disks))
}

func (r *rig) plugged(vm sim.VM) (disks []string) {
	for _, disk := range r.sim.Disks() {
		if slot, held := disk.Holders[vm.ID]; held {
			disks = append(disks, strings.ToLower(disk.Name)+"@"+slot["LUN"])
		}
	}
	return slices.Sorted(slices.Values(disks))
}

// field reads a dotted path from a resource as Azure has it.
func (r *rig) field(id any, path string) (part any) {
	part = r.sim.Resource(fmt.Sprint(id))
	for name := range strings.SplitSeq(path, ".") {
		if list, ok := part.([]map[string]any); ok {
			part = list[0]
		}
		parent, _ := part.(map[string]any)
		part = parent[name]
	}
	return part
}

func (r *rig) callsTo(method string) int {
	return r.sim.Calls().Counts().Where(func(call sim.Call) bool { return strings.Contains(call.Method, method) })
}

func linkedID(kind string) string {
	return "/subscriptions/" + azuresim.Subscription + "/resourceGroups/" + azuresim.ResourceGroup + "/providers/Microsoft.Compute/" + kind + "/one"
}

// inEachCloud runs a test with every switch for unknown behaviour off, and with each on.
func inEachCloud(t *testing.T, test func(*rig, azuresim.Switches)) {
	for name, switches := range map[string]azuresim.Switches{
		"default":             {},
		"no attachDetach":     {NoAttachDetach: true},
		"bare replies":        {BareReplies: true},
		"overlap refused":     {RefuseOverlap: true},
		"repeats refused":     {RefuseRepeats: true},
		"detaches free slots": {DetachesFreeSlots: true},
		"failures undone":     {UndoFailures: true},
		"no disk statuses":    {NoDiskStatuses: true},
		"consistent VMs":      {ConsistentVMs: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(newRig(t, rigOptions{switches: switches}), switches)
		})
	}
}
