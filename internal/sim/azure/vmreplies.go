package azure

import (
	"fmt"
	"net/http"
	"strings"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

func (vm *machine) storageProfile() object {
	disks := []object{}
	for _, a := range vm.disks {
		disks = append(disks, object{
			"lun": a.lun, "name": a.disk.name, "createOption": "Attach", "caching": a.caching, "deleteOption": "Detach",
			"diskSizeGB": a.disk.Properties.SizeGiB, "toBeDetached": a.detaching, "writeAcceleratorEnabled": a.accelerated,
			"managedDisk": object{"id": shoutGroup(a.disk.id), "storageAccountType": a.disk.SKU.Name},
		})
	}
	return object{"dataDisks": disks, "osDisk": object{
		"osType": "Linux", "name": vm.armName() + "_OsDisk", "createOption": "FromImage",
		"managedDisk": object{"id": computeID(Subscription, vm.ResourceGroup, "disks/"+vm.armName()+"_OsDisk")},
	}}
}

// shoutGroup puts an ID's resource group in upper case, as some real replies do.
func shoutGroup(id string) string {
	parts := strings.Split(id, "/")
	parts[4] = strings.ToUpper(parts[4])
	return strings.Join(parts, "/")
}

func (vm *machine) json(instanceView object) object {
	properties := object{
		"vmId": vm.uuid, "provisioningState": vm.state, "storageProfile": vm.storageProfile(),
		"hardwareProfile": object{"vmSize": vm.Size}, "osProfile": object{"computerName": vm.ComputerName},
		"networkProfile": object{"networkInterfaces": []object{{"id": vm.id + "/networkInterfaces/nic"}}},
	}
	body := object{"id": vm.id, "name": vm.armName(), "location": Location, "etag": vm.quotedETag(), "properties": properties}
	if instanceView != nil {
		properties["instanceView"] = instanceView
	}
	if vm.Zone != "" {
		body["zones"] = []string{vm.Zone}
	}
	switch vm.Kind {
	case Uniform:
		body["instanceId"], body["sku"] = vm.instance, object{"name": vm.Size, "tier": "Standard"}
		// Older API versions give an instance's size in its sku only.
		delete(properties, "hardwareProfile")
	case Flexible:
		properties["virtualMachineScaleSet"] = object{"id": vm.scaleSetID()}
	}
	return body
}

// remember keeps the VM's present state for stale reads.
func (vm *machine) remember() {
	former := *vm
	former.former, former.disks = nil, nil
	for _, a := range vm.disks {
		former.disks = append(former.disks, new(*a))
	}
	vm.former = &former
}

func (c *Cloud) instanceView(r *request, vm *machine) object {
	if r.fault.Kind == sim.StaleRead {
		vm = vm.former
	}
	statuses := []object{{"code": "ProvisioningState/" + lower(vm.state)}}
	if code := map[cloud.PowerState]string{cloud.PoweredOn: "running", cloud.PoweredOff: "deallocated"}[vm.power]; code != "" {
		statuses = append(statuses, object{"code": "PowerState/" + code})
	}
	view := object{"computerName": vm.ComputerName, "statuses": statuses}
	if c.switches.NoDiskStatuses {
		return view
	}
	disks := []object{{"name": vm.armName() + "_OsDisk", "statuses": []object{{"code": "ProvisioningState/succeeded"}}}}
	for _, a := range vm.disks {
		code := "succeeded"
		if a.failed {
			code = "failed/DiskOperationFailed"
		} else if a.detaching || !a.plugged {
			code = "updating"
		}
		disks = append(disks, object{"name": a.disk.name, "statuses": []object{{"code": "ProvisioningState/" + code}}})
	}
	view["disks"] = disks
	return view
}

func (c *Cloud) expanded(r *request, vm *machine) object {
	var view object
	if strings.EqualFold(r.URL.Query().Get("$expand"), "instanceView") {
		view = c.instanceView(r, vm)
	}
	if r.fault.Kind == sim.StaleRead && !c.switches.ConsistentVMs {
		vm = vm.former
	}
	return vm.json(view)
}

func (c *Cloud) machineOf(r *request) (*machine, *armError) {
	if vm := c.vms[r.id]; vm != nil {
		return vm, nil
	}
	setID, _, uniform := strings.Cut(r.id, "/virtualmachines/")
	switch uniform = uniform && strings.Contains(setID, "/virtualmachinescalesets/"); {
	case !uniform:
		return nil, notFound(r.id)
	case len(c.instancesOf(setID)) == 0:
		return nil, refusal(http.StatusNotFound, "ParentResourceNotFound", "The parent resource '%s' could not be found.", setID)
	case r.Method == http.MethodGet:
		return nil, refusal(http.StatusNotFound, "NotFound", "The entity was not found in this Azure location.")
	default:
		return nil, invalid("instanceIds", "The provided instanceId %s is not an active Virtual Machine Scale Set VM instanceId.", r.name)
	}
}

func (c *Cloud) getVM(r *request) reply {
	vm, err := c.machineOf(r)
	if err != nil {
		return err.reply()
	}
	body := c.expanded(r, vm)
	r.replyHeader.Set("ETag", fmt.Sprint(body["etag"]))
	return reply{http.StatusOK, body}
}

func (c *Cloud) getInstanceView(r *request) reply {
	vm, err := c.machineOf(r)
	if err != nil {
		return err.reply()
	}
	return reply{http.StatusOK, c.instanceView(r, vm)}
}
