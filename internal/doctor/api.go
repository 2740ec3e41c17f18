package doctor

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/pager"
)

const apiTimeout = time.Minute

// scope is what a command needs beyond nodes, volumes, classes and the install.
type scope struct {
	// pods asks for pods and claims: those in namespace, or with none, all.
	pods      bool
	namespace string
	events    bool
	snapshots bool
	// setup asks for the workloads of others, among which a rival driver may be.
	setup bool
}

type apiReader struct {
	client  kubernetes.Interface
	dynamic dynamic.Interface
	skip    func(what, why string)
}

func newAPIReader(config *rest.Config, skip func(what, why string)) (*apiReader, error) {
	config = rest.CopyConfig(config)
	if config.Timeout == 0 {
		config.Timeout = apiTimeout
	}
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return nil, err
	}
	dynamicClient, err := dynamic.NewForConfig(config)
	return &apiReader{client, dynamicClient, skip}, err
}

// read makes a fixed number of requests, paging aside, whatever the cluster's size.
func (a *apiReader) read(ctx context.Context, wanted scope) (*cluster, error) {
	c := &cluster{taken: time.Now()}
	group, ctx := errgroup.WithContext(ctx)
	core, storage, apps := a.client.CoreV1(), a.client.StorageV1(), a.client.AppsV1()
	need := func(what string, read func(context.Context) error) {
		group.Go(func() error { return cannotList(what, read(ctx)) })
	}
	// A user who may not see these still gets the other checks.
	want := func(what string, known *bool, read func(context.Context) error) {
		group.Go(func() error {
			err := read(ctx)
			if *known = err == nil; apierrors.IsForbidden(err) {
				a.skip("the checks that need "+what, err.Error())
				return nil
			}
			return cannotList(what, err)
		})
	}

	need("Nodes", into(&c.nodes, core.Nodes().List, ""))
	need("CSINodes", into(&c.csiNodes, storage.CSINodes().List, ""))
	need("PersistentVolumes", into(&c.volumes, core.PersistentVolumes().List, ""))
	need("VolumeAttachments", into(&c.attachments, storage.VolumeAttachments().List, ""))
	need("StorageClasses", into(&c.classes, storage.StorageClasses().List, ""))
	want("CSIDrivers", &c.knows.drivers, into(&c.drivers, storage.CSIDrivers().List, ""))
	workloads := labelName + "=" + berthName
	if wanted.setup {
		workloads = ""
		want("DaemonSets", &c.knows.daemonSets, into(&c.daemonSets, apps.DaemonSets("").List, ""))
		group.Go(func() error { c.snapshotLeaseHeld = a.isSnapshotLeaseHeld(ctx); return nil })
	}
	want("Deployments", &c.knows.deployments, into(&c.deployments, apps.Deployments("").List, workloads))
	want("Berth's pods", new(bool), into(&c.berthPods, core.Pods("").List, labelName+"="+berthName))
	if wanted.pods {
		need("Pods", into(&c.pods, core.Pods(wanted.namespace).List, ""))
		need("PersistentVolumeClaims", into(&c.claims, core.PersistentVolumeClaims(wanted.namespace).List, ""))
	}
	if wanted.events {
		want("Events", new(bool), into(&c.events, core.Events(wanted.namespace).List, ""))
	}
	if wanted.snapshots {
		want("VolumeSnapshotContents", &c.knows.contents, a.snapshotObjects(&c.contents, "volumesnapshotcontents"))
		want("VolumeSnapshots", &c.knows.snapshots, a.snapshotObjects(&c.snapshots, "volumesnapshots"))
		want("VolumeSnapshotClasses", new(bool), a.snapshotObjects(&c.snapshotClasses, "volumesnapshotclasses"))
	}
	return c, group.Wait()
}

func cannotList(what string, err error) error {
	switch {
	case err == nil:
		return nil
	case apierrors.IsForbidden(err):
		return fmt.Errorf("cannot list %s: %w; ask for that right, or run the command in the controller's pod", what, err)
	default:
		return fmt.Errorf("cannot list %s: %w; check that kubectl reaches the cluster with the same flags", what, err)
	}
}

// into returns a function that reads a whole list, page by page.
func into[Item any, List runtime.Object](items *[]*Item, list func(context.Context, metav1.ListOptions) (List, error), selector string) func(context.Context) error {
	return func(ctx context.Context) error {
		pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
			return list(ctx, options)
		})
		return pages.EachListItemWithAlloc(ctx, metav1.ListOptions{LabelSelector: selector}, func(object runtime.Object) error {
			dropBulk(object)
			*items = append(*items, any(object).(*Item))
			return nil
		})
	}
}

// dropBulk keeps a large cluster within the memory limit of the controller's pod.
func dropBulk(object runtime.Object) {
	object.(metav1.Object).SetManagedFields(nil)
	switch object := object.(type) {
	case *corev1.Node:
		object.Status.Images = nil
	case *corev1.Pod:
		object.Annotations, object.Spec.Containers, object.Spec.InitContainers = nil, nil, nil
	}
}

// snapshotObjects reads one kind of the snapshot API, whose CRD may be missing.
func (a *apiReader) snapshotObjects(list *customList, resource string) func(context.Context) error {
	return func(ctx context.Context) error {
		client := a.dynamic.Resource(schema.GroupVersionResource{Group: snapshotGroup, Version: "v1", Resource: resource})
		err := into(&list.items, client.List, "")(ctx)
		if apierrors.IsNotFound(err) {
			list.missingCRD = resource + "." + snapshotGroup
			return nil
		}
		return err
	}
}

// isSnapshotLeaseHeld is a sign of a snapshot controller that runs out of sight,
// as on a hosted control plane.
func (a *apiReader) isSnapshotLeaseHeld(ctx context.Context) bool {
	lease, err := a.client.CoordinationV1().Leases(metav1.NamespaceSystem).Get(ctx, "snapshot-controller-leader", metav1.GetOptions{})
	return err == nil && lease.Spec.RenewTime != nil && time.Since(lease.Spec.RenewTime.Time) < patience
}
