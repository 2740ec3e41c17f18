package vsphere

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/vmware/govmomi/vapi/rest"
	"github.com/vmware/govmomi/vapi/tags"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere/internal/config"
)

// preferredCategory is the official driver's: a datastore with a tag of it is
// chosen first in the place that has the tag's name.
const preferredCategory = "cns.vmware.topology-preferred-datastores"

// tagMap holds, by category and then by object ID, the names of the attached tags.
type tagMap map[string]map[string][]string

func (b *backend) Topology(ctx context.Context, ref cloud.VMRef) (cloud.Topology, error) {
	if len(b.config.Topology) == 0 {
		return nil, nil
	}
	vc, read, err := b.readVM(ctx, ref, "name", "config.uuid", "runtime.host")
	if err != nil {
		return nil, err
	}
	place, err := b.placeOfVM(ctx, vc, read, recent)
	if cloud.KindOf(err) == cloud.Precondition {
		place, err = b.placeOfVM(ctx, vc, read, fresh)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot tell the place of VM %s (%s): %w", read.Name, ref.ID, err)
	}
	return place, nil
}

func (b *backend) placeOfVM(ctx context.Context, vc *vCenter, vm mo.VirtualMachine, maxAge time.Duration) (cloud.Topology, error) {
	if vm.Runtime.Host == nil {
		return nil, cloud.Errorf(cloud.Unavailable, "it is on no host; %s", adviceRetry)
	}
	inv, err := vc.inventory(ctx, maxAge)
	if err != nil {
		return nil, err
	}
	attached, err := b.tags(ctx, vc, maxAge)
	if err != nil {
		return nil, err
	}
	return b.placeOf(inv, attached, *vm.Runtime.Host)
}

// placeOf takes each category's tag from the host or its nearest ancestor that has one.
func (b *backend) placeOf(inv *inventory, attached tagMap, host moRef) (cloud.Topology, error) {
	lineage := inv.lineage(host)
	if len(lineage) == 0 {
		return nil, cloud.Errorf(cloud.Precondition, "the account cannot see host %s; give it read access to the host and its ancestors", host.Value)
	}
	lineage = append(lineage, inv.entities[lineage[len(lineage)-1]].parent)
	place := cloud.Topology{}
	for _, category := range b.config.Topology {
		byObject := attached[category.Name]
		at := slices.IndexFunc(lineage, func(ref moRef) bool { return len(byObject[ref.Value]) > 0 })
		if at < 0 {
			return nil, cloud.Errorf(cloud.Precondition, "host %s has no tag of category %q, nor has its cluster, a folder or its datacenter; attach one",
				inv.entities[host].name, category.Name)
		}
		names := byObject[lineage[at].Value]
		if len(names) > 1 {
			return nil, cloud.Errorf(cloud.Precondition, "%s has several tags of category %q (%s); keep one", inv.path(lineage[at]), category.Name, some(names))
		}
		place[category.Label] = names[0]
		if category.InTreeLabel != "" {
			place[category.InTreeLabel] = names[0]
		}
	}
	return place, nil
}

// hostsIn returns the hosts that have all the labels.
func (b *backend) hostsIn(ctx context.Context, vc *vCenter, inv *inventory, wanted cloud.Topology, maxAge time.Duration) ([]moRef, error) {
	attached, err := b.tags(ctx, vc, maxAge)
	if err != nil {
		return nil, err
	}
	return filter(inv.hosts, func(ref moRef) bool {
		place, err := b.placeOf(inv, attached, ref)
		for key, value := range wanted {
			if place[key] != value {
				return false
			}
		}
		return err == nil
	}), nil
}

// placesMounting returns the places of the hosts that mount a datastore.
func (b *backend) placesMounting(ctx context.Context, store *datastore) ([]cloud.Topology, error) {
	inv, err := store.vc.inventory(ctx, recent)
	if err != nil {
		return nil, err
	}
	attached, err := b.tags(ctx, store.vc, recent)
	if err != nil {
		return nil, err
	}
	var places []cloud.Topology
	for _, ref := range inv.hosts {
		if place, err := b.placeOf(inv, attached, ref); err == nil && store.hosts[ref] {
			places = appendPlace(places, place)
		}
	}
	return places, nil
}

// preferredAmong returns the datastores that are tagged as preferred in a place, or all if none is.
func (b *backend) preferredAmong(ctx context.Context, stores []*datastore, place cloud.Topology) ([]*datastore, error) {
	if len(place) == 0 || len(b.config.Topology) == 0 || len(stores) == 1 {
		return stores, nil
	}
	attached, err := b.tags(ctx, stores[0].vc, recent)
	if err != nil {
		return nil, err
	}
	values := slices.Collect(maps.Values(place))
	preferred := filter(stores, func(store *datastore) bool {
		return slices.ContainsFunc(attached[preferredCategory][store.ref.Value], func(name string) bool { return slices.Contains(values, name) })
	})
	if len(preferred) == 0 {
		return stores, nil
	}
	return preferred, nil
}

// tags reads the tags of all objects at once. The tagging service needs a
// session of its own, which lasts only for the reading.
func (b *backend) tags(ctx context.Context, vc *vCenter, maxAge time.Duration) (tagMap, error) {
	return vc.tagCache.get(ctx, maxAge, func() (tagMap, error) {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		client, err := vc.logInForTags(ctx)
		if err != nil {
			return nil, err
		}
		defer func() {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tidyUpTimeout)
			defer cancel()
			if err := client.Logout(ctx); err != nil {
				vc.log.Debug("A tagging session is left to expire", "error", err)
			}
		}()
		wanted := append(convert(b.config.Topology, func(category config.Category) string { return category.Name }), preferredCategory)
		attached, err := readTags(ctx, tags.NewManager(client), wanted)
		if err != nil {
			return nil, fmt.Errorf("cannot read tags: %w", vc.classify(err, reads))
		}
		return attached, nil
	})
}

func (vc *vCenter) logInForTags(ctx context.Context) (*rest.Client, error) {
	s, err := vc.session(ctx)
	if err != nil {
		return nil, vc.classify(err, reads)
	}
	client := rest.NewClient(s.Client)
	client.Transport = observedTags{client.Transport, vc.observe}
	unlock, err := vc.lockLogins(ctx)
	if err != nil {
		return nil, vc.classify(err, reads)
	}
	defer unlock()
	return client, vc.withCredentials(ctx, func(ctx context.Context, server config.VCenter) error {
		return vc.lockOut.try(ctx, server.User, func() error {
			err := client.Login(ctx, url.UserPassword(server.User, server.Password.Reveal()))
			if rest.IsStatusError(err, http.StatusUnauthorized) {
				return faultError{types.LocalizedMethodFault{Fault: &types.InvalidLogin{}, LocalizedMessage: "the tagging service refused the login"}}
			}
			return err
		})
	})
}

func readTags(ctx context.Context, manager *tags.Manager, wanted []string) (tagMap, error) {
	categories, err := manager.GetCategories(ctx)
	if err != nil {
		return nil, err
	}
	attached := tagMap{}
	for _, category := range filter(categories, func(category tags.Category) bool { return slices.Contains(wanted, category.Name) }) {
		members, err := manager.GetTagsForCategory(ctx, category.ID)
		if err != nil {
			return nil, err
		}
		if len(members) == 0 {
			continue
		}
		names := map[string]string{}
		for _, tag := range members {
			names[tag.ID] = tag.Name
		}
		uses, err := manager.ListAttachedObjectsOnTags(ctx, slices.Sorted(maps.Keys(names)))
		if err != nil {
			return nil, err
		}
		byObject := map[string][]string{}
		for _, use := range uses {
			for _, object := range use.ObjectIDs {
				id := object.Reference().Value
				byObject[id] = append(byObject[id], names[use.TagID])
			}
		}
		attached[category.Name] = byObject
	}
	return attached, nil
}
