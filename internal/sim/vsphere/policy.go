package vsphere

import (
	"slices"

	pbm "github.com/vmware/govmomi/pbm/types"
	"github.com/vmware/govmomi/vim25/types"
)

// policy is a storage policy. Nil stands for none, which every datastore satisfies.
type policy struct {
	id, name   string
	compatible []*datastore
}

// AddPolicy adds a storage policy that only the named datastores satisfy, and returns its ID.
func (c *Cloud) AddPolicy(name string, datastores ...string) (id string, err error) {
	err = c.change(func() error {
		added := &policy{id: c.newUUID(), name: name}
		for _, storeName := range datastores {
			store, err := named[*datastore](c, storeName)
			if err != nil {
				return err
			}
			added.compatible = append(added.compatible, store)
		}
		id, c.policies = added.id, append(c.policies, added)
		return nil
	})
	return id, err
}

func (p *policy) check(store *datastore) error {
	if p == nil || slices.Contains(p.compatible, store) {
		return nil
	}
	return faultf(&types.InvalidDatastore{Datastore: &store.self, Name: store.name},
		"Datastore '%s' does not satisfy the storage policy '%s'.", store.name, p.name)
}

func (c *Cloud) policyByID(id string) (*policy, error) {
	for _, p := range c.policies {
		if p.id == id {
			return p, nil
		}
	}
	return nil, invalidArgument("profileId")
}

func (c *Cloud) policyOf(profiles []types.BaseVirtualMachineProfileSpec) (*policy, error) {
	for _, profile := range profiles {
		if defined, ok := profile.(*types.VirtualMachineDefinedProfileSpec); ok {
			return c.policyByID(defined.ProfileId)
		}
	}
	return nil, nil
}

func (c *Cloud) setPolicy(d *disk, profiles []types.BaseVirtualMachineProfileSpec) error {
	next, err := c.policyOf(profiles)
	if err != nil {
		return err
	}
	if err := next.check(d.store); err != nil {
		return err
	}
	d.policy = next
	return nil
}

func (c *call) pbmContent(*pbm.PbmRetrieveServiceContent) (any, error) {
	return pbm.PbmServiceInstanceContent{
		AboutInfo:       pbm.PbmAboutInfo{Name: "PBM", Version: "2.0"},
		ProfileManager:  ref{Type: "PbmProfileProfileManager", Value: "ProfileManager"},
		PlacementSolver: ref{Type: "PbmPlacementSolver", Value: "placementSolver"},
	}, nil
}

func (c *call) queryPolicies(*pbm.PbmQueryProfile) (any, error) {
	var ids []pbm.PbmProfileId
	for _, p := range c.policies {
		ids = append(ids, pbm.PbmProfileId{UniqueId: p.id})
	}
	return ids, c.require(c.root, ViewPolicies)
}

func (c *call) retrievePolicies(request *pbm.PbmRetrieveContent) (any, error) {
	if len(request.ProfileIds) == 0 {
		return nil, invalidArgument("profileIds")
	}
	var profiles []pbm.BasePbmProfile
	for _, id := range request.ProfileIds {
		p, err := c.policyByID(id.UniqueId)
		if err != nil {
			return nil, err
		}
		profiles = append(profiles, &pbm.PbmCapabilityProfile{
			PbmProfile:      pbm.PbmProfile{ProfileId: id, Name: p.name},
			ProfileCategory: string(pbm.PbmProfileCategoryEnumREQUIREMENT),
			ResourceType:    pbm.PbmProfileResourceType{ResourceType: string(pbm.PbmProfileResourceTypeEnumSTORAGE)},
		})
	}
	return profiles, c.require(c.root, ViewPolicies)
}

// checkRequirements returns incompatible datastores too, each with its errors.
func (c *call) checkRequirements(request *pbm.PbmCheckRequirements) (any, error) {
	var required []*policy
	for _, requirement := range request.PlacementSubjectRequirement {
		profile, ok := requirement.(*pbm.PbmPlacementCapabilityProfileRequirement)
		if !ok {
			return nil, invalidArgument("placementSubjectRequirement")
		}
		p, err := c.policyByID(profile.ProfileId.UniqueId)
		if err != nil {
			return nil, err
		}
		required = append(required, p)
	}
	var results []pbm.PbmPlacementCompatibilityResult
	for _, store := range c.datastores {
		result := pbm.PbmPlacementCompatibilityResult{Hub: pbm.PbmPlacementHub{HubType: store.self.Type, HubId: store.self.Value}}
		for _, p := range required {
			if err := p.check(store); err != nil {
				result.Error = append(result.Error, *localized(err))
			}
		}
		if allows(request.HubsToSearch, result.Hub) {
			results = append(results, result)
		}
	}
	return results, c.require(c.root, ViewPolicies)
}
