package azure

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	actionPrefix = "Microsoft.Compute/"
	// diagnosisWidth is how many VMs are looked at at once.
	diagnosisWidth = 16
)

// groupActions are needed wherever disks and snapshots are kept.
// Azure asks for beginGetAccess on the source of every snapshot, clone and restore.
var groupActions = []string{
	"disks/read", "disks/write", "disks/delete", "disks/beginGetAccess/action", "snapshots/read", "snapshots/write", "snapshots/delete",
	"locations/operations/read", "locations/DiskOperations/read",
}

// vmActionsOf returns what is needed on a VM: read, and one of the ways to write.
func vmActionsOf(place vmPlace) (read, action, update string) {
	kind := "virtualMachines/"
	if place.uniform() {
		kind = "virtualMachineScaleSets/virtualMachines/"
	}
	return kind + "read", kind + "attachDetachDataDisks/action", kind + "write"
}

// grants is what each of the account's roles allows on one scope.
type grants []struct{ Actions, NotActions []string }

func (g grants) allow(action string) bool {
	matches := func(pattern string) bool {
		matched, _ := regexp.MatchString("(?i)^"+strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*")+"$", actionPrefix+action)
		return matched
	}
	for _, role := range g {
		if slices.ContainsFunc(role.Actions, matches) && !slices.ContainsFunc(role.NotActions, matches) {
			return true
		}
	}
	return false
}

// grantsOn returns none where the account has no role at all.
func (b *backend) grantsOn(ctx context.Context, subscription, scope string) (all grants, err error) {
	of := call{listPermissionsCall, b.client.in(subscription), nil, "read the rights on " + scope}
	for next := b.urlOf(scope+"/providers/Microsoft.Authorization/permissions", "2022-04-01"); next != ""; {
		var page struct {
			Value    grants
			NextLink string
		}
		if _, err := b.client.get(ctx, of, next, &page); armErrorIn(err).Code == "AuthorizationFailed" {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
		all, next = append(all, page.Value...), page.NextLink
	}
	return all, nil
}

func (b *backend) urlOf(path, version string) string {
	return b.config.endpoint + (&url.URL{Path: path}).EscapedPath() + "?api-version=" + version
}

// findingOf parts an error into its cause and the next step that ends it.
func findingOf(object string, err error) cloud.Finding {
	text := err.Error()
	if at := strings.LastIndex(text, "; "); at >= 0 {
		return cloud.Finding{Object: object, Problem: text[:at], Fix: text[at+2:]}
	}
	return cloud.Finding{Object: object, Problem: text, Fix: "put that right, and run the check again"}
}

func lacking(object, action string) cloud.Finding {
	return cloud.Finding{
		Object: object, Problem: "Berth's identity lacks " + actionPrefix + action,
		Fix: "add that action to its role there; docs/azure.md has the whole role",
	}
}

func (b *backend) diagnoseGroup(ctx context.Context, group resourceGroup) (findings []cloud.Finding, err error) {
	granted, err := b.grantsOn(ctx, group.subscription, group.String())
	if err != nil {
		return nil, err
	}
	for _, action := range groupActions {
		if !granted.allow(action) {
			findings = append(findings, lacking(group.label(), action))
		}
	}
	return findings, nil
}

func (b *backend) DiagnoseAccess(ctx context.Context, vms []cloud.VMRef) []cloud.Finding {
	home := b.config.home
	findings, err := b.diagnoseGroup(ctx, home)
	if err != nil {
		// Nothing else can work without TLS, a login and the resource group.
		return []cloud.Finding{findingOf("cloud config "+b.client.login.source.Name, err)}
	}
	if _, err := b.fetchCatalog(ctx, region{home.subscription, b.config.location}); cloud.KindOf(err) == cloud.Denied {
		finding := lacking("subscription "+home.subscription, "skus/read")
		finding.Problem += fmt.Sprintf(", so every node is taken to have %d slots", assumedSlots)
		findings = append(findings, finding)
	} else if err != nil {
		findings = append(findings, findingOf("subscription "+home.subscription, err))
	}
	lackingOn := map[string][]string{}
	for _, result := range eachVM(b.withoutInheritedRights(ctx, vms), func(ref cloud.VMRef) ([]string, error) { return b.missingOnVM(ctx, ref) }) {
		if result.err != nil {
			findings = append(findings, findingOf("VM "+result.name, result.err))
		}
		for _, action := range result.value {
			lackingOn[action] = append(lackingOn[action], result.name)
		}
	}
	for _, action := range slices.Sorted(maps.Keys(lackingOn)) {
		findings = append(findings, lacking(vmsLabel(lackingOn[action]), action))
	}
	return findings
}

// withoutInheritedRights drops the VMs whose resource group gives all that
// they need. That spares a large cluster a call for each.
func (b *backend) withoutInheritedRights(ctx context.Context, vms []cloud.VMRef) []cloud.VMRef {
	if len(vms) < worthAList {
		return vms
	}
	inherited := map[string]grants{}
	return slices.DeleteFunc(slices.Clone(vms), func(ref cloud.VMRef) bool {
		place, ok := parseVMPlace(ref.ID)
		scope := place.resourceGroup.String()
		if _, asked := inherited[scope]; ok && !asked {
			inherited[scope], _ = b.grantsOn(ctx, place.subscription, scope) // Each VM is then asked about.
		}
		return len(inherited[scope].missingOn(place)) == 0
	})
}

func (b *backend) missingOnVM(ctx context.Context, ref cloud.VMRef) (missing []string, err error) {
	place, err := placeOf(ref)
	if err != nil {
		return nil, err
	}
	granted, err := b.grantsOn(ctx, place.subscription, place.armID())
	if err != nil {
		return nil, err
	}
	return granted.missingOn(place), nil
}

func (g grants) missingOn(place vmPlace) (missing []string) {
	read, action, update := vmActionsOf(place)
	if !g.allow(read) {
		missing = append(missing, read)
	}
	if !g.allow(action) && !g.allow(update) {
		missing = append(missing, action)
	}
	return missing
}

type vmResult[Value any] struct {
	name  string
	value Value
	err   error
}

func eachVM[Value any](vms []cloud.VMRef, look func(cloud.VMRef) (Value, error)) []vmResult[Value] {
	results := make([]vmResult[Value], len(vms))
	var group errgroup.Group
	group.SetLimit(diagnosisWidth)
	for i, ref := range vms {
		group.Go(func() error {
			results[i].name = string(ref.ID)
			if place, ok := parseVMPlace(ref.ID); ok {
				results[i].name = place.String()
			}
			results[i].value, results[i].err = look(ref)
			return nil
		})
	}
	_ = group.Wait() // Errors are in the results.
	return results
}

func vmsLabel(names []string) string {
	if len(names) > 3 {
		return fmt.Sprintf("VM %s and %d more", strings.Join(names[:3], ", "), len(names)-3)
	}
	return "VM " + strings.Join(names, ", ")
}

func (b *backend) DiagnoseClass(ctx context.Context, parameters cloud.Parameters, vms []cloud.VMRef) (findings []cloud.Finding) {
	class, err := parseStorageClass(parameters, nil)
	if err != nil {
		return []cloud.Finding{findingOf("parameters", err)}
	}
	group := class.or(b.config.home)
	if group.lower() != b.config.home.lower() {
		if findings, err = b.diagnoseGroup(ctx, group); err != nil {
			return []cloud.Finding{findingOf(group.label(), err)}
		}
	}
	for _, linked := range []string{class.encryptionSet, class.diskAccess} {
		if linked == "" {
			continue
		}
		of := call{getLinkedCall, b.client.in(strings.Split(linked, "/")[2]), nil, "read it"}
		if _, err := b.client.get(ctx, of, b.urlOf(linked, "2023-04-02"), nil); err != nil {
			findings = append(findings, findingOf(linked, err))
		}
	}
	// DiagnoseAccess reports a catalog that cannot be read.
	location := cmp.Or(class.location, b.config.location)
	if offered, _ := b.catalogOf(ctx, region{group.lower().subscription, location}, ""); class.sku != "" && len(offered.diskSKUs) > 0 && !offered.diskSKUs[strings.ToLower(string(class.sku))] {
		findings = append(findings, cloud.Finding{Object: "skuName", Problem: fmt.Sprintf("%s has no %s disks", location, class.sku), Fix: "choose another SKU"})
	}
	return append(findings, b.diagnoseReach(ctx, class, vms)...)
}

// diagnoseReach names the VMs that could not attach a disk of the class.
func (b *backend) diagnoseReach(ctx context.Context, class storageClass, vms []cloud.VMRef) (findings []cloud.Finding) {
	premium := class.sku != "" && !strings.HasPrefix(string(class.sku), "Standard")
	if !premium && class.location == "" {
		return nil
	}
	affected, surveyed := map[cloud.Finding][]string{}, b.survey(ctx, vms)
	for _, result := range eachVM(vms, func(ref cloud.VMRef) (_ cloud.Finding, err error) {
		vm, listed := surveyed[ref]
		if !listed {
			if vm, err = b.readVM(ctx, ref); err != nil {
				return cloud.Finding{}, err
			}
		}
		if class.location != "" && class.location != vm.location {
			return cloud.Finding{Problem: fmt.Sprintf("a VM in %s cannot attach the class's disks in %s", vm.location, class.location), Fix: "remove or correct location"}, nil
		}
		size, err := b.sizeOf(ctx, vm)
		if premium && size.noPremium {
			return cloud.Finding{Problem: fmt.Sprintf("size %s cannot attach %s disks", vm.size, class.sku), Fix: "use a size with premium storage, or keep the class's pods off these nodes"}, nil
		}
		return cloud.Finding{}, err
	}) {
		if result.err != nil {
			findings = append(findings, findingOf("VM "+result.name, result.err))
		} else if result.value.Problem != "" {
			affected[result.value] = append(affected[result.value], result.name)
		}
	}
	for finding, names := range affected {
		finding.Object = vmsLabel(names)
		findings = append(findings, finding)
	}
	slices.SortFunc(findings, func(a, b cloud.Finding) int { return cmp.Compare(a.Object, b.Object) })
	return findings
}
