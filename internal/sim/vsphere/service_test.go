package vsphere_test

import (
	"context"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/vmware/govmomi/find"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/property"
	"github.com/vmware/govmomi/session"
	"github.com/vmware/govmomi/vapi/rest"
	"github.com/vmware/govmomi/vapi/tags"
	"github.com/vmware/govmomi/view"
	"github.com/vmware/govmomi/vim25/methods"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
)

func TestFaultsStrikeBeforeOrAfterTheWork(t *testing.T) {
	l := newLab(t)
	for _, c := range []struct {
		kind sim.FaultKind
		text string
		made int
	}{
		{sim.Refuse, "Permission", 0},
		{sim.Throttle, "503", 0},
		{sim.ServerError, "503", 0},
		{sim.FailInOperation, "general system error", 0},
		{sim.LoseReply, "EOF", 1},
		{sim.ExpireLogin, "not authenticated", 0},
	} {
		before := len(l.Disks())
		l.Faults().Inject(sim.Fault{Kind: c.kind, Operation: sim.CreateDisk, Times: 1})
		l.wantText(l.finish(l.fcds.CreateDisk(t.Context(), l.spec("a"))), c.text)
		l.await("idle", l.Idle)
		l.want("disks made under "+string(c.kind), len(l.Disks())-before, c.made)
	}
	counts := l.Calls().Counts()
	l.want("creates, throttled, sessions", []int{counts.Of(sim.CreateDisk), counts.Throttled(), l.Sessions()}, []int{6, 1, 0})
}

func TestPreemptedWriteMayHaveTakenEffect(t *testing.T) {
	l := newLab(t)
	l.Faults().Inject(sim.Fault{Kind: sim.Preempt})
	const tries = 12
	for range tries {
		l.wantFault(l.finish(l.fcds.CreateDisk(t.Context(), l.spec("a"))), &types.RequestCanceled{})
	}
	if made := len(l.Disks()); made == 0 || made == tries {
		t.Fatalf("%d of %d cancelled creates made a disk", made, tries)
	}
}

func TestDelayedCallIsServedAfterItsCallerLeft(t *testing.T) {
	l := newLab(t)
	l.Faults().Inject(sim.Fault{Kind: sim.Delay, Operation: sim.CreateDisk, Delay: 200 * time.Millisecond})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	go func() { _, _ = l.fcds.CreateDisk(ctx, l.spec("a")) }()
	l.await("the call arrives", func() bool { return l.Faults().Struck(sim.Delay) == 1 })
	cancel()
	l.await("idle", l.Idle)
	l.want("disks", len(l.Disks()), 1)
}

func TestListsComeInPages(t *testing.T) {
	t.Parallel()
	l := start(t, sim.Options{VMs: 250}, vsphere.Settings{})
	all := must(view.NewManager(l.client).CreateContainerView(t.Context(), l.client.ServiceContent.RootFolder, []string{"VirtualMachine"}, true))
	l.Calls().Reset()
	l.Faults().Inject(sim.Fault{Kind: sim.EmptyPage})
	var vms []mo.VirtualMachine
	check(all.Retrieve(t.Context(), []string{"VirtualMachine"}, []string{"config.uuid"}, &vms))
	l.want("VMs and calls", []int{len(vms), l.Calls().Counts().Total()}, []int{250, 4})
	l.wantFault(all.Retrieve(t.Context(), []string{"VirtualMachine"}, []string{"config.nonsense"}, &vms), &types.InvalidProperty{})
}

func TestOneWatchFollowsTasksThroughAListView(t *testing.T) {
	l := newLab(t)
	list := must(view.NewManager(l.client).CreateListView(t.Context(), nil))
	collector := must(property.DefaultCollector(l.client).Create(t.Context()))
	must(collector.CreateFilter(t.Context(), types.CreateFilter{Spec: types.PropertyFilterSpec{
		ObjectSet: []types.ObjectSpec{{Obj: list.Reference(), Skip: new(true), SelectSet: []types.BaseSelectionSpec{&types.TraversalSpec{Type: "ListView", Path: "view"}}}},
		PropSet:   []types.PropertySpec{{Type: "Task", PathSet: []string{"info.state"}}},
	}}))
	wait := func(version string) (*types.WaitForUpdatesExResponse, error) {
		return methods.WaitForUpdatesEx(t.Context(), l.client, &types.WaitForUpdatesEx{This: collector.Reference(), Version: version})
	}
	tasks := []types.ManagedObjectReference{must(l.begin(l.vms[0])).Reference()}
	l.await("idle", l.Idle)
	must(list.Add(t.Context(), tasks))
	entered := must(wait("")).Returnval
	l.want("state", entered.FilterSet[0].ObjectSet[0].ChangeSet[0].Val, types.TaskInfoStateSuccess)
	must(list.Remove(t.Context(), tasks))
	left := must(wait(entered.Version)).Returnval
	l.want("update", left.FilterSet[0].ObjectSet[0].Kind, types.ObjectUpdateKindLeave)
	l.wantFault(second(wait(entered.Version)), &types.InvalidCollectorVersion{})

	ended := make(chan error)
	go func() { ended <- second(wait(left.Version)) }()
	l.EndSessions()
	l.wantFault(<-ended, &types.NotAuthenticated{})
}

func TestFiveBadLoginsLockTheAccount(t *testing.T) {
	l := newLab(t)
	old := l.Password()
	l.SetPassword("rotated")
	for range 4 {
		l.wantFault(second(l.login(old)), &types.InvalidLogin{})
	}
	l.want("locked after four", l.LockedOut(), false)
	l.wantText(rest.NewClient(l.client).Login(t.Context(), url.UserPassword(vsphere.User, old)), "401")
	l.wantFault(second(l.login("rotated")), &types.InvalidLogin{})
	l.want("failed logins", l.FailedLogins(), 6)
	check(l.ping(l.client))
}

func TestSessionsAreCappedAndEnd(t *testing.T) {
	l := newLab(t)
	l.SetSessionLimit(2)
	other := must(l.login(l.Password()))
	l.wantText(second(l.login(l.Password())), "503")
	key := must(session.NewManager(other).UserSession(t.Context())).Key
	check(session.NewManager(l.client).TerminateSession(t.Context(), []string{key}))
	l.wantFault(l.ping(other), &types.NotAuthenticated{})
	l.want("ended session", must(session.NewManager(other).UserSession(t.Context())) == nil, true)
	l.want("sessions", l.Sessions(), 1)
	l.SetSessionTimeout(time.Nanosecond)
	l.wantFault(second(l.vm(l.vms[0]).PowerState(t.Context())), &types.NotAuthenticated{})
}

func TestRevokedPrivilegeIsEnforcedAndReported(t *testing.T) {
	l := newLab(t)
	id := l.create("a")
	check(l.register(id))
	l.SetPrivilege(vsphere.RemoveDisk, false)
	check(l.SetPrivilegeOn("node-2", vsphere.RemoveDisk, true))
	key := must(session.NewManager(l.client).UserSession(t.Context())).Key
	granted := func(vm sim.VM) []bool {
		return must(object.NewAuthorizationManager(l.client).HasPrivilegeOnEntity(t.Context(), l.vm(vm).Reference(), key,
			[]string{vsphere.AddExistingDisk, vsphere.RemoveDisk}))
	}
	l.want("granted", append(granted(l.vms[0]), granted(l.vms[1])...), []bool{true, false, true, true})
	check(l.reconfigure(l.vms[0], l.add(id, 1)))
	l.wantFault(l.reconfigure(l.vms[0], remove(2001)), &types.NoPermission{})
	check(l.cnsDetach(l.vms[0], id))
}

func TestZonesAreTagsOnClusters(t *testing.T) {
	t.Parallel()
	l := start(t, sim.Options{VMs: 3, Zones: 2}, vsphere.Settings{})
	l.want("config names the category", strings.Contains(string(must(os.ReadFile(l.ConfigFile()))), `topology-categories = "k8s-zone"`), true)
	client := rest.NewClient(l.client)
	l.wantText(second(tags.NewManager(client).ListCategories(t.Context())), "401")
	check(client.Login(t.Context(), url.UserPassword(vsphere.User, l.Password())))
	for i, zone := range []string{"zone-1", "zone-2", "zone-1"} {
		ancestors := must(mo.Ancestors(t.Context(), l.client, l.client.ServiceContent.PropertyCollector, *l.read(l.vms[i]).Runtime.Host))
		l.want("tag", must(tags.NewManager(client).GetAttachedTags(t.Context(), ancestors[len(ancestors)-2].Self))[0].Name, zone)
		l.want("topology", l.vms[i].Topology, cloud.Topology{"topology.csi.vmware.com/k8s-zone": zone})
	}
	l.wantFault(l.reconfigure(l.vms[1], l.add(l.create("in zone-1"), 1)), &types.InvalidDatastore{})
	check(client.Logout(t.Context()))
	l.want("sessions", l.Sessions(), 1)
}

func TestVCentersAndDatacentersAreApart(t *testing.T) {
	l := newLab(t)
	other := start(t, sim.Options{VMs: 1}, vsphere.Settings{Host: "127.0.0.2", MoreDatacenters: []string{"DC Two"}})
	far := must(other.AddVM(vsphere.VMSpec{Name: "far", Datacenter: "DC Two"}))
	search := func(in *lab, datacenter string) int {
		where := must(find.NewFinder(in.client).Datacenter(t.Context(), datacenter))
		return len(must(object.NewSearchIndex(in.client).FindAllByUuid(t.Context(), where, string(far.UUID), true, nil)))
	}
	l.want("matches", []int{search(l, "Lab"), search(other, "Lab"), search(other, "DC Two")}, []int{0, 0, 1})
	l.want("same seed, other UUID", other.vms[0].UUID != l.vms[0].UUID, true)
	l.wantText(l.DeleteVM(other.vms[0].ID), "no VM")
	l.wantText(second(vsphere.StartWith(sim.Options{Dir: t.TempDir()}, vsphere.Settings{Host: "not-an-address"})), "loopback")
}

func BenchmarkAttachAndDetach(b *testing.B) {
	l := start(b, sim.Options{VMs: 500}, vsphere.Settings{})
	for _, vm := range l.vms {
		for range 16 {
			check(l.Attach(must(l.CreateDisk("filler", 1<<30, vm.ID)).ID, vm.ID))
		}
	}
	add := addPath(l.info(l.create("a")).Path, 1001, 15)
	for i := 0; b.Loop(); i++ {
		vm := l.vms[i%len(l.vms)]
		check(l.reconfigure(vm, add))
		check(l.reconfigure(vm, remove(2031)))
	}
}
