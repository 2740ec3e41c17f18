package azure

import (
	"cmp"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
)

var metadataLimit = limit{"metadata", 5, 5 * 60}

// metadataView is a VM's data disks as instance metadata shows them from some time on.
type metadataView struct {
	from  time.Time
	disks []object
}

// publishMetadata makes instance metadata show the guest's present disks, after the lag.
func (c *Cloud) publishMetadata(vm *machine) {
	view := metadataView{time.Now().Add(c.scaled(cmp.Or(c.switches.MetadataLag, 500*time.Millisecond))), []object{}}
	for _, a := range vm.disks {
		if a.plugged {
			view.disks = append(view.disks, object{
				"lun": strconv.Itoa(a.lun), "name": a.disk.name, "caching": a.caching, "createOption": "Attach",
				"diskSizeGB":  strconv.FormatInt(a.disk.Properties.SizeGiB, 10),
				"managedDisk": object{"id": shoutGroup(a.disk.id), "storageAccountType": a.disk.SKU.Name},
			})
		}
	}
	vm.metadata = append(vm.metadata, view)
	vm.dropOldViews()
}

// dropOldViews leaves the view in force first in the list.
func (vm *machine) dropOldViews() {
	for i := len(vm.metadata) - 1; i > 0; i-- {
		if !time.Now().Before(vm.metadata[i].from) {
			vm.metadata = vm.metadata[i:]
			return
		}
	}
}

// serveMetadata serves /<VM>/metadata/instance and any part of it.
func (c *Cloud) serveMetadata(w http.ResponseWriter, r *http.Request) {
	answer := c.metadataReply(r)
	if text, isLeaf := answer.body.(string); isLeaf {
		_, _ = io.WriteString(w, text)
		return
	}
	write(w, answer)
}

func (c *Cloud) metadataReply(r *http.Request) reply {
	refuse := func(status int, text string) reply { return reply{status, object{"error": text}} }
	c.mu.Lock()
	defer c.mu.Unlock()
	directory, path, found := strings.Cut(strings.TrimPrefix(r.URL.Path, "/"), "/metadata/instance")
	vm := c.machineIn(directory)
	switch {
	case !found || vm == nil:
		return refuse(http.StatusNotFound, "Not found")
	case r.Method != http.MethodGet:
		return refuse(http.StatusMethodNotAllowed, "Method not allowed")
	case !strings.EqualFold(r.Header.Get("Metadata"), "true") || r.Header.Get("X-Forwarded-For") != "":
		return refuse(http.StatusBadRequest, "Bad request. Required metadata header not specified")
	case !versionPattern.MatchString(r.URL.Query().Get("api-version")):
		return refuse(http.StatusBadRequest, "Bad request. api-version is invalid or was not specified in the request")
	}
	b := vm.buckets.refilled(Subscription, metadataLimit, c.options.Speedup)
	if b.wait() > 0 {
		return refuse(http.StatusTooManyRequests, "Too many requests")
	}
	b.take()
	part := descend(vm.instanceMetadata(), path)
	if part == nil {
		return refuse(http.StatusNotFound, "Not found")
	}
	if _, isLeaf := part.(string); isLeaf && r.URL.Query().Get("format") != "text" {
		return refuse(http.StatusBadRequest, "Bad request. Query parameter format=text is required for a leaf")
	}
	return reply{http.StatusOK, part}
}

func (c *Cloud) machineIn(directory string) *machine {
	for _, vm := range c.vms {
		if vm.directory() == directory {
			return vm
		}
	}
	return nil
}

func descend(part any, path string) any {
	for name := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '/' }) {
		parent, _ := part.(object)
		part = parent[name]
	}
	return part
}

// instanceMetadata has only strings for scalars, as the real service does.
func (vm *machine) instanceMetadata() object {
	vm.dropOldViews()
	return object{"compute": object{
		"azEnvironment": "AzurePublicCloud", "location": Location, "name": vm.armName(), "platformFaultDomain": "0",
		"resourceGroupName": vm.ResourceGroup, "resourceId": vm.id, "subscriptionId": Subscription,
		"vmId": vm.uuid, "vmScaleSetName": vm.ScaleSet, "vmSize": string(vm.Size), "zone": vm.Zone, "osType": "Linux",
		"osProfile": object{"computerName": vm.ComputerName}, "storageProfile": object{"dataDisks": vm.metadata[0].disks},
	}}
}
