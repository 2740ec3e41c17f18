package azure

import (
	"cmp"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/berth-csi/berth/internal/sim"
)

// item is an entry of a list. Only those on the page asked for are rendered.
type item struct {
	serial int
	json   func() object
}

// page answers a list call. A stale list lacks its newest item.
func (c *Cloud) page(r *request, items []item) reply {
	slices.SortFunc(items, func(a, b item) int { return a.serial - b.serial })
	if r.fault.Kind == sim.StaleRead && len(items) > 0 {
		items = items[:len(items)-1]
	}
	query := r.URL.Query()
	after, _ := strconv.Atoi(query.Get("$skiptoken"))
	items = slices.DeleteFunc(items, func(it item) bool { return it.serial <= after })
	size := min(len(items), cmp.Or(c.switches.PageSize, 200))
	if r.fault.Kind == sim.EmptyPage {
		size = 0
	}
	values := []object{}
	for _, it := range items[:size] {
		values, after = append(values, it.json()), it.serial
	}
	body := object{"value": values}
	if size < len(items) || r.fault.Kind == sim.EmptyPage {
		query.Set("$skiptoken", strconv.Itoa(after))
		body["nextLink"] = c.url + r.URL.EscapedPath() + "?" + query.Encode()
	}
	return reply{http.StatusOK, body}
}

func (c *Cloud) listDisks(r *request) reply {
	var items []item
	for id, d := range c.store(r.URL.Path) {
		if !r.covers(id) {
			continue
		}
		items = append(items, item{d.serial, func() object {
			holders := d.holders
			if r.fault.Kind == sim.StaleRead {
				holders = d.formerHolders
			}
			body := d.json(holders)
			body["id"] = shoutGroup(d.id)
			return body
		}})
	}
	return c.page(r, items)
}

func (c *Cloud) machineItems(r *request, vms []*machine) (items []item) {
	for _, vm := range vms {
		if !vm.hidden {
			items = append(items, item{vm.serial, func() object { return c.expanded(r, vm) }})
		}
	}
	return items
}

// listVMs knows the one filter that the real call does: 'virtualMachineScaleSet/id' eq 'ID'.
// With statusOnly, a subscription's list has the instance views and nothing of the models.
func (c *Cloud) listVMs(r *request) reply {
	filter := lower(r.URL.Query().Get("$filter"))
	vms := slices.DeleteFunc(slices.Collect(maps.Values(c.vms)), func(vm *machine) bool {
		return vm.Kind == Uniform || !r.covers(vm.id) || filter != "" && (vm.Kind != Flexible || !strings.Contains(filter, lower(vm.scaleSetID())+"'"))
	})
	items := c.machineItems(r, vms)
	if r.group == "" && r.URL.Query().Get("statusOnly") == "true" {
		items = nil
		for _, vm := range slices.DeleteFunc(vms, func(vm *machine) bool { return vm.hidden }) {
			items = append(items, item{vm.serial, func() object {
				return object{"id": shoutGroup(vm.id), "name": vm.Name, "properties": object{"instanceView": c.instanceView(r, vm)}}
			}})
		}
	}
	return c.page(r, items)
}

func (c *Cloud) instancesOf(setID string) []*machine {
	return slices.DeleteFunc(slices.Collect(maps.Values(c.vms)), func(vm *machine) bool {
		return vm.Kind == Standalone || lower(vm.scaleSetID()) != setID
	})
}

func (c *Cloud) listInstances(r *request) reply {
	instances := c.instancesOf(r.id)
	switch {
	case len(instances) == 0:
		return refusal(http.StatusNotFound, "ParentResourceNotFound", "The parent resource '%s' could not be found.", r.name).reply()
	case instances[0].Kind == Flexible:
		return refusal(http.StatusBadRequest, "BadRequest", "The operation is not allowed on a scale set with orchestration mode Flexible.").reply()
	}
	return c.page(r, c.machineItems(r, instances))
}

func (c *Cloud) listScaleSets(r *request) reply {
	first := map[string]*machine{}
	for _, vm := range c.vms {
		if other := first[vm.scaleSetID()]; vm.Kind != Standalone && r.covers(vm.id) && (other == nil || vm.serial < other.serial) {
			first[vm.scaleSetID()] = vm
		}
	}
	var items []item
	for id, vm := range first {
		items = append(items, item{vm.serial, func() object {
			return object{"id": id, "name": vm.ScaleSet, "location": Location, "sku": object{"name": vm.Size}, "properties": object{
				"orchestrationMode":     map[Kind]string{Uniform: "Uniform", Flexible: "Flexible"}[vm.Kind],
				"provisioningState":     succeeded,
				"virtualMachineProfile": object{"osProfile": object{"computerNamePrefix": vm.ScaleSet}},
			}}
		}})
	}
	return c.page(r, items)
}

func (c *Cloud) listSKUs(r *request) reply {
	skus := []object{}
	if filter := lower(r.URL.Query().Get("$filter")); filter != "" && filter != "location eq '"+Location+"'" {
		return reply{http.StatusOK, object{"value": skus}}
	}
	add := func(resourceType, name string, capabilities ...object) {
		skus = append(skus, object{
			"resourceType": resourceType, "name": name, "locations": []string{Location}, "capabilities": capabilities,
			"locationInfo": []object{{"location": Location, "zones": []string{"1", "2", "3"}}},
		})
	}
	for _, size := range slices.Sorted(maps.Keys(slotsOf)) {
		add("virtualMachines", string(size),
			object{"name": "MaxDataDiskCount", "value": strconv.Itoa(slotsOf[size])},
			object{"name": "PremiumIO", "value": map[bool]string{true: "True", false: "False"}[size != SizeNoPremium]})
	}
	for _, sku := range diskSKUs {
		add("disks", sku)
	}
	return reply{http.StatusOK, object{"value": skus}}
}
