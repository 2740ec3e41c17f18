// Package attacherbench measures an attacher program, Berth's or the stock one, on
// a real API server. The driver is a stand-in that takes a fixed time for any call.
package attacherbench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	storagelisters "k8s.io/client-go/listers/storage/v1"

	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

// Options say what to measure. Only Program is required.
type Options struct {
	// Program is run with Args, and then --csi-address and --kubeconfig.
	Program string
	Args    []string
	// Attachments defaults to 10,000. Each has a PV, a claim and a pending pod.
	Attachments int
	// Detaches defaults to 1,000, and is at most Attachments.
	Detaches int
	// OperationTime is how long the driver takes to attach or detach. It defaults to 3 s.
	OperationTime time.Duration
}

// Figures are the result of one run.
type Figures struct {
	// AttachTime runs from the program's start, with every attachment waiting, until
	// all are marked attached.
	AttachTime time.Duration
	// MedianAttachTime is the same, until half are.
	MedianAttachTime time.Duration
	// WritesPerAttach is the API server's count over that time, without the Lease's.
	WritesPerAttach float64
	// BehindDetaches runs from the creation of a VolumeAttachment to its arrival at the
	// driver. It is the worse of two: one made while the driver has the detaches, and
	// one made as they all end and have to be written.
	BehindDetaches time.Duration
	// PeakRSS, in bytes, and CPU are the program's over the whole run.
	PeakRSS int64
	CPU     time.Duration
}

type run struct {
	Options
	api         *apiserver.Server
	driver      *driver
	program     *apiserver.Process
	attachments storagelisters.VolumeAttachmentLister
}

// Run starts an API server and the program, and measures until it is done or ctx ends.
func Run(ctx context.Context, options Options) (figures Figures, err error) {
	options.Attachments = cmp.Or(options.Attachments, 10_000)
	options.Detaches = min(cmp.Or(options.Detaches, 1000), options.Attachments)
	options.OperationTime = cmp.Or(options.OperationTime, 3*time.Second)
	if options.Program == "" || options.Detaches < 0 || options.OperationTime < 0 {
		return Figures{}, errors.New("the attacher benchmark needs a program, and sizes that are not negative")
	}
	if options.Program, err = filepath.Abs(options.Program); err != nil {
		return Figures{}, err
	}
	dir, err := os.MkdirTemp("", "berth-bench-")
	if err != nil {
		return Figures{}, err
	}
	defer os.RemoveAll(dir)

	r := &run{Options: options, driver: newDriver(options.OperationTime)}
	if r.api, err = apiserver.Start(ctx, apiserver.Options{}); err != nil {
		return Figures{}, err
	}
	defer r.api.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	socket := filepath.Join(dir, "csi.sock")
	if err := errors.Join(r.driver.serve(ctx, socket), r.populate(ctx)); err != nil {
		return Figures{}, err
	}
	factory := informers.NewSharedInformerFactory(r.api.Client, 0)
	r.attachments = factory.Storage().V1().VolumeAttachments().Lister()
	factory.Start(ctx.Done())
	factory.WaitForCacheSync(ctx.Done())
	return r.measure(ctx, dir, socket)
}

func (r *run) measure(ctx context.Context, dir, socket string) (figures Figures, err error) {
	writesBefore, err := countWrites(ctx, r.api.Client)
	if err != nil {
		return figures, err
	}
	began := time.Now()
	args := slices.Concat(r.Args, []string{"--csi-address=" + socket, "--kubeconfig=" + r.api.Kubeconfig})
	if r.program, err = apiserver.StartProcess(dir, r.Program, args...); err != nil {
		return figures, err
	}
	defer func() {
		used := r.program.Kill()
		figures.CPU = used.UserTime() + used.SystemTime()
	}()

	if err := r.await(ctx, func(attached, _ int) bool { return 2*attached >= r.Attachments }); err != nil {
		return figures, err
	}
	figures.MedianAttachTime = time.Since(began)
	if err := r.awaitAttached(ctx, r.Attachments); err != nil {
		return figures, err
	}
	figures.AttachTime = time.Since(began)
	writes, err := countWrites(ctx, r.api.Client)
	if err != nil {
		return figures, err
	}
	figures.WritesPerAttach = (writes - writesBefore) / float64(r.Attachments)
	if figures.BehindDetaches, err = r.attachBehindDetaches(ctx); err != nil {
		return figures, err
	}
	usage, err := rig.UsageOf(r.program.PID())
	figures.PeakRSS = usage.PeakRSS
	return figures, err
}

func (r *run) attachBehindDetaches(ctx context.Context) (worst time.Duration, err error) {
	if err := inParallel(ctx, r.Detaches, func(ctx context.Context, i int) error {
		return r.api.Client.StorageV1().VolumeAttachments().Delete(ctx, attachmentName(i), metav1.DeleteOptions{})
	}); err != nil {
		return 0, err
	}
	var created [lateComers]time.Time
	create := func(n int) error {
		created[n] = time.Now()
		return r.createAttachment(ctx, r.Attachments+n)
	}
	if err := create(0); err != nil {
		return 0, err
	}
	time.Sleep(r.OperationTime)
	r.driver.finishDetaches()
	if err := create(1); err != nil {
		return 0, err
	}
	if err := r.awaitAttached(ctx, r.Attachments-r.Detaches+lateComers); err != nil {
		return 0, err
	}
	for n, at := range created {
		arrived, ok := r.driver.arrival(volumeID(r.Attachments + n))
		if !ok {
			return 0, fmt.Errorf("%s marked a volume attached without calling the driver", r.Program)
		}
		worst = max(worst, arrived.Sub(at))
	}
	return worst, nil
}

// awaitAttached waits until there are exactly so many VolumeAttachments, all attached.
func (r *run) awaitAttached(ctx context.Context, want int) error {
	return r.await(ctx, func(attached, total int) bool { return attached == want && total == want })
}

func (r *run) await(ctx context.Context, done func(attached, total int) bool) error {
	return wait.PollUntilContextCancel(ctx, 100*time.Millisecond, true, func(context.Context) (bool, error) {
		all, err := r.attachments.List(labels.Everything())
		attached := 0
		for _, va := range all {
			if va.Status.Attached && va.DeletionTimestamp == nil {
				attached++
			}
		}
		return done(attached, len(all)), errors.Join(err, r.program.Err())
	})
}
