package azure

import (
	"cmp"
	"context"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

// worthAList is how many VMs one list must cover to be cheaper than reading each.
const worthAList = 10

func (b *backend) SurveyVMs(ctx context.Context, vms []cloud.VMRef) map[cloud.VMRef]cloud.VM {
	surveyed := map[cloud.VMRef]cloud.VM{}
	power := map[string]map[vmPlace]cloud.PowerState{}
	for ref, vm := range b.survey(ctx, vms) {
		known := vm.place.uniform()
		if subscription := vm.place.subscription; !known {
			if power[subscription] == nil {
				power[subscription] = b.listPower(ctx, subscription)
			}
			vm.power, known = power[subscription][vm.place]
		}
		if size, err := b.sizeOf(ctx, vm); err == nil && known {
			surveyed[ref] = vm.describe(cmp.Or(size.slots, max(assumedSlots, len(vm.disks))))
		}
	}
	return surveyed
}

// survey lists each resource group and uniform scale set that has many of the VMs.
// Only a scale set's list has power states. What a failed list leaves out is read
// one by one, and gives its error then.
func (b *backend) survey(ctx context.Context, vms []cloud.VMRef) map[cloud.VMRef]reading {
	wanted, lists := map[cloud.VMRef]bool{}, map[vmPlace]int{}
	for _, ref := range vms {
		place, ok := parseVMPlace(ref.ID)
		list := vmPlace{resourceGroup: place.resourceGroup}
		if place.uniform() {
			list.name = place.name
		}
		if ok {
			wanted[ref] = true
			lists[list]++
		}
	}
	found := map[cloud.VMRef]reading{}
	add := func(vm reading) {
		if wanted[vm.ref()] {
			found[vm.ref()] = vm
		}
	}
	for list, count := range lists {
		switch {
		case count < worthAList:
		case list.name == "":
			_ = b.eachVMIn(ctx, list.resourceGroup, add)
		default:
			_ = b.eachInstanceOf(ctx, list.resourceGroup, list.name, "instanceView", add)
		}
	}
	return found
}

// listPower returns the power states that the subscription's list of VMs shows.
func (b *backend) listPower(ctx context.Context, subscription string) map[vmPlace]cloud.PowerState {
	states, in := map[vmPlace]cloud.PowerState{}, b.client.in(subscription)
	pages := in.vms.NewListAllPager(&armcompute.VirtualMachinesClientListAllOptions{StatusOnly: new("true")})
	_ = eachPage(ctx, b.client, call{listVMsCall, in, nil, "list the VMs of subscription " + subscription}, pages,
		func(page armcompute.VirtualMachinesClientListAllResponse) {
			for _, listed := range page.Value {
				if vm := vmReading(new(value(listed))); vm.power != cloud.PowerUnknown {
					states[vm.place] = vm.power
				}
			}
		})
	return states
}
