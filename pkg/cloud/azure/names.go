package azure

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/keylock"
)

// listingLife bounds how late a second VM of the same name is noticed.
const listingLife = 10 * time.Minute

// nameIndex resolves the plain node names that the official node plugin reports.
// Like the official driver, it looks in the config's resource group only.
type nameIndex struct {
	refreshing keylock.Set[struct{}]
	latest     atomic.Pointer[listing]
}

// listing is every VM of the resource group, under each of its plain names.
type listing struct {
	began time.Time
	vms   map[string][]cloud.VMRef
}

// forget drops a listing that names a VM which has turned out to be gone.
func (n *nameIndex) forget(gone cloud.VMRef) {
	latest := n.latest.Load()
	for _, refs := range value(latest).vms {
		if slices.Contains(refs, gone) {
			n.latest.CompareAndSwap(latest, nil)
		}
	}
}

func (b *backend) findByName(ctx context.Context, name string) (cloud.VMRef, error) {
	asked := time.Now()
	// Only a listing begun after the question can show that the name is missing or ambiguous.
	answers := func(l *listing) bool {
		return l != nil && (!l.began.Before(asked) || len(l.vms[name]) == 1 && time.Since(l.began) < listingLife)
	}
	latest := b.names.latest.Load()
	if !answers(latest) {
		unlock, err := b.names.refreshing.Lock(ctx, struct{}{})
		if err != nil {
			return cloud.VMRef{}, cloud.Errorf(cloud.Unavailable, "cannot find the VM of node %s: the list of VMs has not come yet; %s", name, willRetry)
		}
		defer unlock()
		if latest = b.names.latest.Load(); !answers(latest) {
			if latest, err = b.listVMs(ctx); err != nil {
				return cloud.VMRef{}, err
			}
			b.names.latest.Store(latest)
		}
	}
	return latest.only(name, b.config.home)
}

func (l *listing) only(name string, in resourceGroup) (cloud.VMRef, error) {
	switch refs := l.vms[name]; len(refs) {
	case 0:
		return cloud.VMRef{}, cloud.Errorf(cloud.NotFound,
			"no VM that Berth may see in resource group %s is named %s; run Berth's node plugin on that node, so that it reports its VM", in.group, name)
	case 1:
		return refs[0], nil
	default:
		var candidates []string
		for _, ref := range refs {
			place, _ := parseVMPlace(ref.ID)
			candidates = append(candidates, place.String())
		}
		return cloud.VMRef{}, cloud.Errorf(cloud.Precondition,
			"node name %s fits %d VMs (%.500s); run Berth's node plugin on that node, so that it reports its VM's UUID", name, len(refs), strings.Join(candidates, ", "))
	}
}

func (l *listing) add(vm reading) {
	if vm.uuid == "" || vm.place.name == "" {
		return
	}
	for _, name := range vm.plainNames() {
		if !slices.Contains(l.vms[name], vm.ref()) {
			l.vms[name] = append(l.vms[name], vm.ref())
		}
	}
}

func (b *backend) listVMs(ctx context.Context) (*listing, error) {
	found := &listing{time.Now(), map[string][]cloud.VMRef{}}
	if err := b.eachVMIn(ctx, b.config.home, found.add); err != nil {
		return nil, err
	}
	sets, err := b.listUniformSets(ctx)
	if err != nil && (cloud.KindOf(err) != cloud.Denied || !b.config.mayLackScaleSets) {
		return nil, err
	}
	for _, set := range sets {
		if err := b.eachInstanceOf(ctx, b.config.home, set, "", found.add); ignoreNotFound(err) != nil {
			return nil, err
		}
	}
	return found, nil
}

func (b *backend) eachVMIn(ctx context.Context, group resourceGroup, visit func(reading)) error {
	of := call{listVMsCall, b.client.in(group.subscription), nil, "list the VMs of " + group.label()}
	return eachPage(ctx, b.client, of, of.in.vms.NewListPager(group.group, nil), func(page armcompute.VirtualMachinesClientListResponse) {
		for _, vm := range page.Value {
			visit(vmReading(new(value(vm))))
		}
	})
}

func (b *backend) eachInstanceOf(ctx context.Context, group resourceGroup, set, expand string, visit func(reading)) error {
	of := call{listScaleSetsCall, b.client.in(group.subscription), nil, "list the VMs of scale set " + set}
	pager := of.in.instances.NewListPager(group.group, set, &armcompute.VirtualMachineScaleSetVMsClientListOptions{Expand: optional(expand)})
	return eachPage(ctx, b.client, of, pager, func(page armcompute.VirtualMachineScaleSetVMsClientListResponse) {
		for _, vm := range page.Value {
			visit(instanceReading(new(value(vm))))
		}
	})
}

// listUniformSets leaves out flexible sets, whose VMs are listed as standalone ones are.
func (b *backend) listUniformSets(ctx context.Context) (names []string, err error) {
	group, in := b.config.home.group, b.client.in(b.config.home.subscription)
	err = eachPage(ctx, b.client, call{listScaleSetsCall, in, nil, "list the scale sets of resource group " + group}, in.scaleSets.NewListPager(group, nil),
		func(page armcompute.VirtualMachineScaleSetsClientListResponse) {
			for _, set := range page.Value {
				if value(value(value(set).Properties).OrchestrationMode) != armcompute.OrchestrationModeFlexible {
					names = append(names, value(value(set).Name))
				}
			}
		})
	return names, err
}
