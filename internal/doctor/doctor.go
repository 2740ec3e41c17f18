// Package doctor tells an operator what is wrong, and how to put it right.
//
// Each command reads the cluster once into a plain snapshot, asks the cloud
// through pkg/cloud, and runs small checks that the commands share. None writes.
package doctor

import (
	"context"
	"fmt"
	"net/http"
	"sync"

	"k8s.io/client-go/rest"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Options say what to examine. API, Open and CheckParameters are required.
type Options struct {
	API *rest.Config
	// Cloud, Driver, ConfigFile and ClusterID default to those of the install.
	Cloud, Driver, ConfigFile string
	ClusterID                 cloud.ClusterID
	// SkipCloud leaves the cloud alone.
	SkipCloud bool
	// PodNamespace is the namespace of the pod that this process runs in, if any.
	PodNamespace string

	// Open returns the back end of a cloud.
	Open func(context.Context, Connection) (cloud.Backend, error)
	// CheckParameters checks those of a StorageClass, offline.
	CheckParameters func(cloudName string, parameters cloud.Parameters) error
}

// Connection is what it takes to open a back end as the controller has it.
type Connection struct {
	cloud.Options
	Cloud string
	// Namespace holds the controller's records.
	Namespace string
	// API refuses every request but a read.
	API *rest.Config
}

// exam is one run of one command.
type exam struct {
	options  Options
	platform platform
	driver   string
	// install is nil if there is none, or it may not be read.
	install *install
	cluster *cluster
	cloud   *cloudReader

	mu     sync.Mutex
	report Report
	seen   map[Finding]bool
}

// examine prepares an exam, runs a command's checks and returns what they found.
func examine(ctx context.Context, options Options, wanted scope, checks func(*exam) error) (*Report, error) {
	options.API = readOnly(options.API)
	e := &exam{options: options, seen: map[Finding]bool{}}
	e.report = Report{Version: reportVersion, Findings: []Finding{}, Skipped: []Skip{}}
	api, err := newAPIReader(options.API, e.skip)
	if err != nil {
		return nil, err
	}
	if e.cluster, err = api.read(ctx, wanted); err != nil {
		return nil, err
	}
	if err := e.identify(); err != nil {
		return nil, err
	}
	e.cluster.index(e.driver)
	e.report.Cloud, e.report.Driver = e.platform.name, e.driver

	defer e.connect(ctx, api.client)()
	if err := checks(e); err != nil {
		return nil, err
	}
	// What an interrupted run found is an artefact of the interruption.
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	e.report.sort()
	return &e.report, nil
}

// Doctor checks a cluster and its cloud, before an install or after.
func Doctor(ctx context.Context, options Options) (*Report, error) {
	return examine(ctx, options, scope{pods: true, setup: true, snapshots: true}, func(e *exam) error {
		machines := e.readMachines(ctx, e.cluster.nodes)
		e.add(e.diagnoseAccess(ctx, machines)...)
		e.checkInstall()
		e.checkRivals()
		e.checkSnapshotAPI()
		e.checkClasses(ctx, machines)
		identities := newIdentities(machines)
		for _, m := range machines {
			e.add(e.nodeFindings(m)...)
			// Berth needs none of this, so what is merely untidy is left to berth nodes.
			e.add(problemsOf(identities.check(m))...)
		}
		stock := e.takeStock(ctx)
		stock.addHolders(ctx, machines)
		stock.checkVolumes()
		return nil
	})
}

func (e *exam) add(findings ...Finding) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, finding := range findings {
		if !e.seen[finding] {
			e.seen[finding] = true
			e.report.Findings = append(e.report.Findings, finding)
		}
	}
}

func (e *exam) skip(what, why string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.report.Skipped = append(e.report.Skipped, Skip{what, why})
}

// readOnly keeps the promise not to write, whatever a back end does with its records.
func readOnly(config *rest.Config) *rest.Config {
	config = rest.CopyConfig(config)
	config.QPS, config.Burst = 200, 400
	config.WarningHandlerWithContext = rest.NoWarnings{}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return onlyGet{next} })
	return config
}

type onlyGet struct{ next http.RoundTripper }

func (t onlyGet) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method != http.MethodGet {
		return nil, fmt.Errorf("this command only reads, so it does not send %s %s", request.Method, request.URL.Path)
	}
	return t.next.RoundTrip(request)
}
