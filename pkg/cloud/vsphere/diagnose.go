package vsphere

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
)

// The privileges that Berth needs besides reconfigurePrivileges.
var (
	rootPrivileges      = []string{"Cns.Searchable", "StorageProfile.View"}
	datastorePrivileges = []string{privilegeFiles}
)

// findingOf splits an error into its cause and the next step that ends it.
func findingOf(object string, err error) cloud.Finding {
	message := err.Error()
	at := strings.LastIndex(message, "; ")
	if at < 0 {
		return cloud.Finding{Object: object, Problem: message, Fix: "check the cloud config and vCenter"}
	}
	return cloud.Finding{Object: object, Problem: message[:at], Fix: message[at+2:]}
}

func (b *backend) DiagnoseAccess(ctx context.Context, vms []cloud.VMRef) []cloud.Finding {
	var findings []cloud.Finding
	for _, vc := range b.vCenters {
		own := map[moRef]string{}
		for _, ref := range vms {
			if in, vm, err := b.parseVMID(ref.ID); err == nil && in == vc {
				own[vm] = "VM " + string(ref.ID)
			}
		}
		found, err := b.diagnoseVCenter(ctx, vc, own)
		if findings = append(findings, found...); err != nil {
			findings = append(findings, findingOf("vCenter "+vc.name, err))
		}
	}
	return findings
}

func (b *backend) diagnoseVCenter(ctx context.Context, vc *vCenter, vms map[moRef]string) ([]cloud.Finding, error) {
	inv, err := vc.inventory(ctx, fresh)
	if err != nil {
		return nil, err
	}
	// Datastores that are not the cluster's need no privilege, so one that has it is enough.
	stores := map[moRef]string{}
	if !slices.ContainsFunc(inv.datastores, func(store *datastore) bool { return store.permitted }) {
		for _, store := range inv.datastores {
			stores[store.ref] = "datastore " + store.path
		}
	}
	findings, err := ask(ctx, vc, func(s *session) ([]cloud.Finding, error) {
		return gather([]privilegeCheck{
			{map[moRef]string{s.ServiceContent.RootFolder: "vCenter " + vc.name}, rootPrivileges},
			{stores, datastorePrivileges},
			{vms, reconfigurePrivileges},
		}, func(check privilegeCheck) ([]cloud.Finding, error) { return check.run(ctx, s) })
	})
	if err == nil && len(inv.datastores) == 0 {
		err = cloud.Errorf(cloud.Denied, "the account sees no datastore; grant it %s on those that are to hold volumes", privilegeFiles)
	}
	if err == nil && len(b.config.Topology) > 0 {
		err = b.checkCategories(ctx, vc)
	}
	return findings, err
}

// privilegeCheck is a set of entities, with their names for people, and what is needed on each.
type privilegeCheck struct {
	entities   map[moRef]string
	privileges []string
}

// run gives one finding for all the entities that lack the same privileges.
func (c privilegeCheck) run(ctx context.Context, s *session) ([]cloud.Finding, error) {
	lacking, err := s.lackingPrivileges(ctx, slices.Collect(maps.Keys(c.entities)), c.privileges...)
	alike := map[string][]string{}
	for ref, privileges := range lacking {
		alike[some(privileges)] = append(alike[some(privileges)], c.entities[ref])
	}
	return convert(slices.Sorted(maps.Keys(alike)), func(privileges string) cloud.Finding {
		slices.Sort(alike[privileges])
		return cloud.Finding{
			Object:  some(alike[privileges]),
			Problem: fmt.Sprintf("account %s lacks the privilege %s", s.user, privileges),
			Fix:     fmt.Sprintf("add %s to the account's role there", privileges),
		}
	}), err
}

func (b *backend) checkCategories(ctx context.Context, vc *vCenter) error {
	attached, err := b.tags(ctx, vc, fresh)
	if err != nil {
		return err
	}
	for _, category := range b.config.Topology {
		if len(attached[category.Name]) == 0 {
			return cloud.Errorf(cloud.Precondition, "nothing has a tag of category %q; tag the hosts or clusters, or correct [Labels] in the cloud config", category.Name)
		}
	}
	return nil
}

func (b *backend) DiagnoseClass(ctx context.Context, parameters cloud.Parameters, vms []cloud.VMRef) []cloud.Finding {
	const object = "parameters"
	parsed, err := parseClass(parameters)
	if err != nil {
		return []cloud.Finding{findingOf(object, err)}
	}
	placements := b.placementsOf(ctx, vms)
	sites, err := b.sites(ctx, parsed, placements)
	if err != nil {
		return []cloud.Finding{findingOf(object, err)}
	}
	// With zones, the scheduler keeps pods to where their volumes are. Without, any node may be asked.
	if len(b.config.Topology) > 0 || len(placements) == 0 {
		return nil
	}
	hosts, err := b.hostsOf(ctx, placements[0], recent)
	if err != nil {
		return []cloud.Finding{findingOf(object, err)}
	}
	var findings []cloud.Finding
	for _, store := range storesOf(sites) {
		apart := maps.Clone(hosts)
		maps.DeleteFunc(apart, func(each host, _ string) bool { return each.vc == store.vc && store.hosts[each.ref] })
		if len(apart) > 0 {
			findings = append(findings, cloud.Finding{
				Object:  "datastore " + store.path,
				Problem: fmt.Sprintf("it is not mounted on %s, so nodes there cannot attach its volumes", apart.describe(cloud.Placement{})),
				Fix:     "mount it there, or keep the pods off those nodes",
			})
		}
	}
	return findings
}

// placementsOf groups VMs by place. One whose place is not known is a finding about its node, not about a class.
func (b *backend) placementsOf(ctx context.Context, vms []cloud.VMRef) []cloud.Placement {
	each, _ := gather(vms, func(ref cloud.VMRef) ([]cloud.Placement, error) {
		place, err := b.Topology(ctx, ref)
		if err != nil {
			return nil, err
		}
		return []cloud.Placement{{Topology: place, Nodes: []cloud.NodeID{cloud.NodeID(ref.UUID)}}}, nil
	})
	var placements []cloud.Placement
	for _, one := range each {
		at := slices.IndexFunc(placements, func(placement cloud.Placement) bool { return maps.Equal(placement.Topology, one.Topology) })
		if at < 0 {
			at, placements = len(placements), append(placements, cloud.Placement{Topology: one.Topology})
		}
		placements[at].Nodes = append(placements[at].Nodes, one.Nodes...)
	}
	return placements
}
