package vsphere

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/vmware/govmomi/vim25/types"
	vslm "github.com/vmware/govmomi/vslm/types"

	"github.com/berth-csi/berth/internal/sim"
)

func vslmMethods() []method {
	return []method{
		on(sim.ReadDisk, (*call).vslmRetrieve),
		on(sim.List, (*call).vslmRetrieveMany),
		on(sim.ReadDisk, (*call).vslmMetadata),
		on(sim.List, (*call).vslmSearch),
		onVslmTask(sim.CreateDisk, func(c *call, request *vslm.VslmCreateDisk_Task) (job, error) {
			return c.createDisk(&types.CreateDisk_Task{Spec: request.Spec})
		}),
		onVslmTask(sim.UpdateDisk, func(c *call, request *vslm.VslmUpdateVStorageObjectMetadata_Task) (job, error) {
			d, err := c.locate(request.Id)
			if err != nil {
				return job{}, err
			}
			return c.updateDiskMetadata(&types.VCenterUpdateVStorageObjectMetadataEx_Task{
				Id: request.Id, Datastore: d.store.self, Metadata: request.Metadata, DeleteKeys: request.DeleteKeys,
			})
		}),
	}
}

// onVslmTask is a write through the global endpoint. There sim.Preempt shows as a
// SyncFault, which means that the work succeeded.
func onVslmTask[Request any](operation sim.Operation, plan func(*call, *Request) (job, error)) method {
	m := on(operation, func(c *call, request *Request) (any, error) {
		work, err := plan(c, request)
		if err != nil {
			return nil, err
		}
		if run := work.run; c.fault.Kind == sim.Preempt {
			c.fault = sim.Fault{}
			work.run = func() (any, error) {
				result, err := run()
				detail := &vslm.VslmSyncFault{}
				if made, ok := result.(types.VStorageObject); ok {
					detail.Id = &made.Config.Id
				}
				return nil, cmp.Or(err, faultf(detail, "The operation succeeded, but the catalogue could not be synchronized."))
			}
		}
		return ref{Type: "VslmTask", Value: c.startTask(work).Value}, nil
	})
	m.startsTask = true
	return m
}

func (c *call) vslmContent(*vslm.RetrieveContent) (any, error) {
	return vslm.VslmServiceInstanceContent{
		AboutInfo:             vslm.VslmAboutInfo{Name: "VMware Virtual Storage Lifecycle Manager Service", ApiVersion: "1.0.0"},
		SessionManager:        ref{Type: "VslmSessionManager", Value: "SessionManager"},
		VStorageObjectManager: ref{Type: "VslmVStorageObjectManager", Value: "VStorageObjectManager"},
	}, nil
}

func (c *call) vslmTaskInfo(request *vslm.VslmQueryInfo) (any, error) {
	t, err := lookUp[*task](c, ref{Type: "Task", Value: request.This.Value})
	if err != nil {
		return nil, err
	}
	info := t.state.Info
	return vslm.VslmTaskInfo{
		Key: info.Key, Task: request.This, DescriptionId: info.DescriptionId, State: vslm.VslmTaskInfoState(info.State),
		Error: info.Error, Result: info.Result, QueueTime: info.QueueTime, StartTime: info.StartTime, CompleteTime: info.CompleteTime,
	}, nil
}

// locate looks on the datastore that the catalogue names, so it misses a disk that
// is new or has just moved.
func (c *call) locate(id types.ID) (*disk, error) {
	d, listed := c.fcds[id.Id], c.listed(id.Id)
	if d == nil || listed == nil || listed.DatastoreUrl != d.store.url {
		return nil, notFound()
	}
	return c.fcd(id, d.store.self)
}

func (c *call) vslmRetrieve(request *vslm.VslmRetrieveVStorageObject) (any, error) {
	d, err := c.locate(request.Id)
	if err != nil {
		return nil, err
	}
	return d.vStorageObject(), nil
}

func (c *call) vslmRetrieveMany(request *vslm.VslmRetrieveVStorageObjects) (any, error) {
	var results []vslm.VslmVsoVStorageObjectResult
	for _, id := range request.Ids {
		results = append(results, *cmp.Or(c.listed(id.Id), &vslm.VslmVsoVStorageObjectResult{Id: id, Error: localized(notFound())}))
	}
	return results, nil
}

// vslmMetadata reads the disk itself, so it does not lag.
func (c *call) vslmMetadata(request *vslm.VslmRetrieveVStorageObjectMetadata) (any, error) {
	d := c.fcds[request.Id.Id]
	if d == nil {
		return nil, notFound()
	}
	if _, err := c.usableDatastore(d.store.self); err != nil {
		return nil, err
	}
	metadata := d.metadata
	if request.SnapshotId != nil {
		s, err := d.snapshot(*request.SnapshotId)
		if err != nil {
			return nil, err
		}
		metadata = s.metadata
	}
	return slices.DeleteFunc(slices.Clone(metadata), func(pair types.KeyValue) bool { return !strings.HasPrefix(pair.Key, request.Prefix) }), nil
}

// vslmSearch returns disks in the order of their IDs, by which a client pages.
func (c *call) vslmSearch(request *vslm.VslmListVStorageObjectForSpec) (any, error) {
	c.syncCatalogue()
	result := vslm.VslmVsoVStorageObjectQueryResult{AllRecordsReturned: true}
	for _, id := range slices.Sorted(maps.Keys(c.listings)) {
		listed := c.listed(id)
		if matched, err := matchesAll(listed, request.Query); err != nil {
			return nil, err
		} else if !matched {
			continue
		}
		if len(result.Id) >= int(request.MaxResult) || c.fault.Kind == sim.EmptyPage {
			result.AllRecordsReturned = false
			break
		}
		result.Id, result.QueryResults = append(result.Id, listed.Id), append(result.QueryResults, *listed)
	}
	return result, nil
}

var queryOperators = map[string]func(have, want string) bool{
	"equals":      func(have, want string) bool { return have == want },
	"notEquals":   func(have, want string) bool { return have != want },
	"greaterThan": func(have, want string) bool { return have > want },
	"contains":    strings.Contains,
	"startsWith":  strings.HasPrefix,
	"endsWith":    strings.HasSuffix,
}

func matchesAll(listed record, queries []vslm.VslmVsoVStorageObjectQuerySpec) (bool, error) {
	if listed == nil {
		return false, nil
	}
	fields := map[string][]string{"id": {listed.Id.Id}, "name": {listed.Name}, "metadataKey": nil, "metadataValue": nil}
	for _, pair := range listed.Metadata {
		fields["metadataKey"], fields["metadataValue"] = append(fields["metadataKey"], pair.Key), append(fields["metadataValue"], pair.Value)
	}
	for _, query := range queries {
		values, known := fields[query.QueryField]
		operator := queryOperators[query.QueryOperator]
		if !known || operator == nil {
			return false, invalidArgument("query")
		}
		matches := func(have string) bool {
			return slices.ContainsFunc(query.QueryValue, func(want string) bool { return operator(have, want) })
		}
		if !slices.ContainsFunc(values, matches) {
			return false, nil
		}
	}
	return true, nil
}
