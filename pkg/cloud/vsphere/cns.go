package vsphere

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/vmware/govmomi/cns"
	cnstypes "github.com/vmware/govmomi/cns/types"
	"github.com/vmware/govmomi/object"
	"github.com/vmware/govmomi/vim25/mo"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Cloud Native Storage (CNS) is vCenter's register of container volumes. Berth
// keeps it up to date in the background, and needs it only to change an attached
// disk, or to attach with a role that may not reconfigure VMs.

const (
	// cnsPause is the time between a batch's calls and the one look at their tasks.
	cnsPause = time.Second
	// cnsTries bounds the tries for one entry. Whatever needs the entry makes it.
	cnsTries = 5
)

// cnsCall starts a CNS task.
type cnsCall func(*session, *cns.Client) (*object.Task, error)

func (vc *vCenter) startCNS(ctx context.Context, start cnsCall) (moRef, error) {
	return inSession(ctx, vc, writes, func(s *session) (moRef, error) {
		client, err := s.cns(ctx)
		if err != nil {
			return moRef{}, err
		}
		task, err := start(s, client)
		if err != nil {
			return moRef{}, err
		}
		return task.Reference(), nil
	})
}

// runCNS runs a CNS task for one volume.
func (vc *vCenter) runCNS(ctx context.Context, start cnsCall) error {
	task, err := vc.startCNS(ctx, start)
	if err != nil {
		return err
	}
	outcomes, err := vc.awaitCNS(ctx, task)
	if err != nil {
		return lostSightOf(task, err)
	}
	return outcomes[task]
}

// awaitCNS returns how each task ended. Their results have types that vCenter
// sends only to a client of the vSAN API, so the task watcher cannot serve.
func (vc *vCenter) awaitCNS(ctx context.Context, tasks ...moRef) (map[moRef]error, error) {
	outcomes := map[moRef]error{}
	return outcomes, poll(ctx, func() (bool, error) {
		contents, err := ask(ctx, vc, func(s *session) ([]types.ObjectContent, error) {
			reader, err := s.asVSANClient(ctx)
			if err != nil {
				return nil, err
			}
			return retrieve(ctx, reader, objects(tasks...), properties(typeTask, "info"))
		})
		for _, task := range decodeReadable[mo.Task](contents) {
			if hasEnded(task.Info) {
				outcomes[task.Self] = vc.classify(cnsError(task.Info), writes)
			}
		}
		return len(outcomes) == len(tasks), err
	})
}

// asVSANClient returns the session as one that speaks the vSAN version of the API.
func (s *session) asVSANClient(ctx context.Context) (*session, error) {
	service, err := s.cns(ctx)
	if err != nil {
		return nil, err
	}
	client := *s.Client
	client.Client = service.NewServiceClient(s.URL().Path, cns.Namespace)
	client.Version = service.Version
	client.RoundTripper = newObservedSOAP(client.Client, s.vc.observe)
	return &session{Client: &client, vc: s.vc}, nil
}

// cnsError also finds the fault that a task which succeeded has for its volume.
func cnsError(info types.TaskInfo) error {
	batch, _ := info.Result.(cnstypes.CnsVolumeOperationBatchResult)
	for _, result := range batch.VolumeResults {
		if fault := result.GetCnsVolumeOperationResult().Fault; fault != nil {
			return faultError{*fault}
		}
	}
	return taskError(info)
}

func cnsID(id cloud.DiskID) cnstypes.CnsVolumeId { return cnstypes.CnsVolumeId{Id: string(id)} }

// enlisting registers a disk under the config's cluster-id, by which the official driver would know it.
func (b *backend) enlisting(ctx context.Context, id cloud.DiskID, name string, use claim) cnsCall {
	return func(s *session, client *cns.Client) (*object.Task, error) {
		cluster := cnstypes.CnsContainerCluster{
			ClusterType:   string(cnstypes.CnsClusterTypeKubernetes),
			ClusterFlavor: string(cnstypes.CnsClusterFlavorVanilla),
			ClusterId:     string(cmp.Or(b.config.ClusterID, b.cluster, "berth")),
			VSphereUser:   s.user,
		}
		metadata := cnstypes.CnsVolumeMetadata{ContainerCluster: cluster, ContainerClusterArray: []cnstypes.CnsContainerCluster{cluster}}
		add := func(kind cnstypes.CnsKubernetesEntityType, namespace, name string) {
			if name != "" {
				metadata.EntityMetadata = append(metadata.EntityMetadata, &cnstypes.CnsKubernetesEntityMetadata{
					CnsEntityMetadata: cnstypes.CnsEntityMetadata{EntityName: name, ClusterID: cluster.ClusterId},
					EntityType:        string(kind), Namespace: namespace,
				})
			}
		}
		add(cnstypes.CnsKubernetesEntityTypePV, "", use.volume)
		add(cnstypes.CnsKubernetesEntityTypePVC, use.namespace, use.name)
		return client.CreateVolume(ctx, []cnstypes.CnsVolumeCreateSpec{{
			Name: name, VolumeType: string(cnstypes.CnsVolumeTypeBlock), Metadata: metadata,
			BackingObjectDetails: &cnstypes.CnsBlockBackingDetails{BackingDiskId: string(id)},
		}})
	}
}

// isSettled is true if the register is already as a call wanted it.
func isSettled(err error) bool {
	return err == nil || isFault[*cnstypes.CnsAlreadyRegisteredFault](err) || isFault[*cnstypes.CnsVolumeAlreadyExistsFault](err)
}

// throughCNS runs a call on a disk, which it registers first if need be.
func (b *backend) throughCNS(ctx context.Context, d disk, start cnsCall) error {
	vc := d.store.vc
	listed, err := ask(ctx, vc, func(s *session) (*cnstypes.CnsQueryResult, error) {
		client, err := s.cns(ctx)
		if err != nil {
			return nil, err
		}
		return client.QueryVolume(ctx, &cnstypes.CnsQueryFilter{VolumeIds: []cnstypes.CnsVolumeId{cnsID(d.id)}})
	})
	if err == nil && len(listed.Volumes) == 0 {
		err = vc.runCNS(ctx, b.enlisting(ctx, d.id, d.name, claim{}))
	}
	if !isSettled(err) {
		return fmt.Errorf("cannot register disk %s in CNS: %w", d.id, err)
	}
	return vc.runCNS(ctx, start)
}

func (b *backend) extendAttached(ctx context.Context, d disk, bytes int64) error {
	return b.throughCNS(ctx, d, func(_ *session, client *cns.Client) (*object.Task, error) {
		return client.ExtendVolume(ctx, []cnstypes.CnsVolumeExtendSpec{{VolumeId: cnsID(d.id), CapacityInMb: bytes / mebibyte}})
	})
}

func (b *backend) setPolicyAttached(ctx context.Context, d disk, profile []types.BaseVirtualMachineProfileSpec) error {
	return b.throughCNS(ctx, d, func(_ *session, client *cns.Client) (*object.Task, error) {
		return client.ReconfigVolumePolicy(ctx, []cnstypes.CnsVolumePolicyReconfigSpec{{VolumeId: cnsID(d.id), Profile: profile}})
	})
}

// cnsQueue holds the last wish for each disk's entry.
type cnsQueue struct {
	mu      sync.Mutex
	pending map[cloud.DiskID]cnsJob
	running bool
}

type cnsJob struct {
	vc    *vCenter
	call  func(context.Context) cnsCall
	tries int
}

func (b *backend) enlistLater(d disk, use claim) {
	b.queueCNS(d.id, cnsJob{vc: d.store.vc, call: func(ctx context.Context) cnsCall { return b.enlisting(ctx, d.id, d.name, use) }})
}

// delistLater is tried once, since CNS also drops a deleted disk by itself in time.
func (b *backend) delistLater(d disk) {
	b.queueCNS(d.id, cnsJob{vc: d.store.vc, tries: cnsTries - 1, call: func(ctx context.Context) cnsCall {
		return func(_ *session, client *cns.Client) (*object.Task, error) {
			return client.DeleteVolume(ctx, []cnstypes.CnsVolumeId{cnsID(d.id)}, false)
		}
	}})
}

func (b *backend) queueCNS(id cloud.DiskID, job cnsJob) {
	q := &b.cns
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.pending == nil {
		q.pending = map[cloud.DiskID]cnsJob{}
	}
	q.pending[id] = job
	if !q.running {
		q.running = b.work.start(b.drainCNS)
	}
}

// next takes the pending jobs, with those of failed for which nothing newer has come.
func (q *cnsQueue) next(failed map[cloud.DiskID]cnsJob) map[cloud.DiskID]cnsJob {
	q.mu.Lock()
	defer q.mu.Unlock()
	maps.Copy(failed, q.pending)
	q.pending, q.running = nil, len(failed) > 0
	return failed
}

func (b *backend) drainCNS(ctx context.Context) {
	for jobs := b.cns.next(map[cloud.DiskID]cnsJob{}); len(jobs) > 0 && ctx.Err() == nil; {
		failed := map[cloud.DiskID]cnsJob{}
		for _, vc := range b.vCenters {
			for id, err := range vc.runCNSJobs(ctx, jobs) {
				job := jobs[id]
				if job.tries++; job.tries < cnsTries {
					failed[id] = job
				} else if _, exists := b.index.get(id); exists && ctx.Err() == nil {
					b.log.Warn("The volume works, but is missing from vCenter's list of container volumes", "volume", id, "error", err)
				}
			}
		}
		jobs = b.cns.next(failed)
	}
}

// runCNSJobs runs this vCenter's jobs, and returns the errors of those that failed.
func (vc *vCenter) runCNSJobs(ctx context.Context, jobs map[cloud.DiskID]cnsJob) map[cloud.DiskID]error {
	failures := map[cloud.DiskID]error{}
	tasks := map[moRef]cloud.DiskID{}
	for id, job := range jobs {
		if job.vc != vc {
			continue
		}
		if task, err := vc.startCNS(ctx, job.call(ctx)); err == nil {
			tasks[task] = id
		} else if !isSettled(err) {
			failures[id] = err
		}
	}
	if len(tasks)+len(failures) == 0 || sleep(ctx, cnsPause) != nil || len(tasks) == 0 {
		return failures
	}
	outcomes, waitErr := vc.awaitCNS(ctx, slices.Collect(maps.Keys(tasks))...)
	for task, id := range tasks {
		if err := cmp.Or(outcomes[task], waitErr); !isSettled(err) {
			failures[id] = err
		}
	}
	return failures
}
