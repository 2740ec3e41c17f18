package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	pbmtypes "github.com/vmware/govmomi/pbm/types"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/params"
)

// policyID names a storage policy in one vCenter.
type policyID string

// policy gives Invalid for a name that vCenter does not have.
func (vc *vCenter) policy(ctx context.Context, name string, maxAge time.Duration) (policyID, error) {
	all, err := vc.policyCache.get(ctx, maxAge, func() (map[string]policyID, error) {
		return ask(ctx, vc, func(s *session) (map[string]policyID, error) { return readPolicies(ctx, s) })
	})
	if err != nil {
		return "", fmt.Errorf("cannot read the storage policies: %w", err)
	}
	if id, ok := all[name]; ok {
		return id, nil
	}
	valid := slices.Sorted(maps.Keys(all))
	return "", cloud.Errorf(cloud.Invalid, "vCenter %s has no storage policy %.128q; did you mean %q? Valid: %s", vc.name, name, params.Nearest(name, valid), some(valid))
}

func readPolicies(ctx context.Context, s *session) (map[string]policyID, error) {
	client, err := s.pbm(ctx)
	if err != nil {
		return nil, err
	}
	ids, err := client.QueryProfile(ctx,
		pbmtypes.PbmProfileResourceType{ResourceType: string(pbmtypes.PbmProfileResourceTypeEnumSTORAGE)}, string(pbmtypes.PbmProfileCategoryEnumREQUIREMENT))
	if err != nil || len(ids) == 0 {
		return nil, err
	}
	profiles, err := client.RetrieveContent(ctx, ids)
	byName := map[string]policyID{}
	for _, profile := range profiles {
		byName[profile.GetPbmProfile().Name] = policyID(profile.GetPbmProfile().ProfileId.UniqueId)
	}
	return byName, err
}

// profile returns nil for no name, which leaves the datastore's default policy.
func (vc *vCenter) profile(ctx context.Context, name string) ([]types.BaseVirtualMachineProfileSpec, error) {
	if name == "" {
		return nil, nil
	}
	id, err := vc.policy(ctx, name, recent)
	return []types.BaseVirtualMachineProfileSpec{&types.VirtualMachineDefinedProfileSpec{ProfileId: string(id)}}, err
}

// compliant returns those of the datastores that satisfy a policy, and fails if there is none.
func (b *backend) compliant(ctx context.Context, name string, stores []*datastore, maxAge time.Duration) ([]*datastore, error) {
	var compliant []*datastore
	var failure, unknown error
	exists := false
	for _, vc := range b.vCenters {
		own := filter(stores, func(store *datastore) bool { return store.vc == vc })
		if len(own) == 0 {
			continue
		}
		satisfying, err := vc.satisfying(ctx, name, maxAge)
		if cloud.KindOf(err) == cloud.Invalid {
			unknown = err
		} else {
			failure, exists = cmp.Or(failure, err), true
		}
		compliant = append(compliant, filter(own, func(store *datastore) bool { return satisfying[store.ref.Value] })...)
	}
	switch {
	case len(compliant) > 0:
		return compliant, nil
	case !exists:
		return nil, unknown
	}
	return nil, cmp.Or(failure, cloud.Errorf(cloud.Invalid, "storage policy %q is satisfied by none of the datastores %s; choose another policy or datastore", name, storeNames(stores)))
}

// satisfying returns the IDs of all datastores that satisfy a policy.
func (vc *vCenter) satisfying(ctx context.Context, name string, maxAge time.Duration) (map[string]bool, error) {
	id, err := vc.policy(ctx, name, maxAge)
	if err != nil {
		return nil, err
	}
	inv, err := vc.inventory(ctx, recent)
	if err != nil {
		return nil, err
	}
	hubs := convert(inv.datastores, func(store *datastore) pbmtypes.PbmPlacementHub {
		return pbmtypes.PbmPlacementHub{HubType: store.ref.Type, HubId: store.ref.Value}
	})
	return vc.complianceOf.get(ctx, id, maxAge, func() (map[string]bool, error) {
		return ask(ctx, vc, func(s *session) (map[string]bool, error) {
			client, err := s.pbm(ctx)
			if err != nil {
				return nil, err
			}
			result, err := client.CheckRequirements(ctx, hubs, nil, []pbmtypes.BasePbmPlacementRequirement{
				&pbmtypes.PbmPlacementCapabilityProfileRequirement{ProfileId: pbmtypes.PbmProfileId{UniqueId: string(id)}},
			})
			satisfying := map[string]bool{}
			for _, hub := range result.CompatibleDatastores() {
				satisfying[hub.HubId] = true
			}
			return satisfying, err
		})
	})
}
