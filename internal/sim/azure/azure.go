// Package azure simulates Azure Resource Manager, its token service and each
// VM's instance metadata, on loopback. It shares no code with the back end.
package azure

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

// Where the VMs are, and who may log in.
const (
	Subscription  = "5ab5c41b-7104-4000-8000-00000000b347"
	ResourceGroup = "Berth-Nodes"
	Location      = "westeurope"
	ClientID      = "c11e4700-0000-4000-8000-00000000b347"
)

// Cloud is a running simulator.
type Cloud struct {
	options sim.Options
	calls   sim.Calls
	faults  *sim.Faults
	// url serves ARM and tokens over HTTPS, and metadataURL serves plain HTTP.
	url, metadataURL string
	servers          []*http.Server
	closed           chan struct{}

	mu       sync.Mutex
	random   *rand.Rand
	switches Switches
	account  account
	// Every key is a lower-case ARM ID.
	// present holds subscriptions, resource groups, encryption sets and disk accesses.
	present   map[string]bool
	vms       map[string]*machine
	disks     map[string]*disk
	snapshots map[string]*disk
	buckets   buckets
	running   map[string]*operation
	finished  recent[*operation]
	serial    int
	// guestErr is the first failure of a simulated guest. Close reports it.
	guestErr error
}

var _ sim.Cloud = (*Cloud)(nil)

// Start runs a simulator whose VMs are standalone, with SCSI and 16 slots.
func Start(options sim.Options) (*Cloud, error) { return StartWith(options, VMSpec{}) }

// StartWith runs a simulator whose VMs have the kind and size of the template.
func StartWith(options sim.Options, template VMSpec) (*Cloud, error) {
	if options.Dir == "" || options.Zones < 0 || options.Zones > 3 || options.Speedup < 0 {
		return nil, errors.New("the Azure simulator needs a directory, 0 to 3 zones and a speed-up that is not negative")
	}
	dir, err := filepath.Abs(options.Dir)
	if err != nil {
		return nil, err
	}
	options.Dir, options.Speedup = dir, cmp.Or(options.Speedup, 1)
	c := &Cloud{
		options:   options,
		faults:    sim.NewFaults(options.Seed),
		closed:    make(chan struct{}),
		random:    rand.New(rand.NewPCG(options.Seed, 1)),
		present:   map[string]bool{},
		vms:       map[string]*machine{},
		disks:     map[string]*disk{},
		snapshots: map[string]*disk{},
		buckets:   buckets{},
		running:   map[string]*operation{},
	}
	c.account = account{password: "sim-secret-" + c.newUUID(), role: []string{"*"}}
	c.AddResourceGroup(Subscription, ResourceGroup)
	if err := c.start(template); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Cloud) start(template VMSpec) error {
	if err := os.MkdirAll(filepath.Join(c.options.Dir, "disks"), 0o755); err != nil {
		return err
	}
	if err := c.listen(); err != nil {
		return err
	}
	for i := range c.options.VMs {
		spec := template
		spec.Name = "node-" + strconv.Itoa(i+1)
		if c.options.Zones > 0 {
			spec.Zone = strconv.Itoa(i%c.options.Zones + 1)
		}
		if _, err := c.AddVM(spec); err != nil {
			return err
		}
	}
	config := c.Config()
	if template.Kind != Standalone {
		config["vmType"], config["enableVmssFlexNodes"] = "vmss", template.Kind == Flexible
	}
	text, err := json.MarshalIndent(config, "", "  ")
	if err != nil {
		return err
	}
	return os.WriteFile(c.ConfigFile(), append(text, '\n'), 0o600)
}

// Config returns the keys of an azure.json that logs in with the present
// password. The official driver can use it too, with SSL_CERT_FILE set to CAFile.
func (c *Cloud) Config() map[string]any {
	c.mu.Lock()
	defer c.mu.Unlock()
	return object{
		"cloud":                   environmentName,
		"resourceManagerEndpoint": c.url,
		"caFile":                  c.CAFile(),
		// With any other tenant, the official driver first asks Microsoft about the host.
		"tenantId":            "adfs",
		"aadClientId":         ClientID,
		"aadClientSecret":     c.account.password,
		"subscriptionId":      Subscription,
		"resourceGroup":       ResourceGroup,
		"location":            Location,
		"vmType":              "standard",
		"useInstanceMetadata": false,
	}
}

// ConfigFile is the path of an azure.json with the first password.
func (c *Cloud) ConfigFile() string { return filepath.Join(c.options.Dir, "azure.json") }

// CAFile is the path of the certificate that the simulator presents.
func (c *Cloud) CAFile() string { return filepath.Join(c.options.Dir, "azure-ca.pem") }

// URL is the address of ARM and of the token service.
func (c *Cloud) URL() string { return c.url }

// Calls counts the round trips to ARM and the token service.
func (c *Cloud) Calls() *sim.Calls { return &c.calls }

// Faults is the set of faults in force.
func (c *Cloud) Faults() *sim.Faults { return c.faults }

// Idle is true if no operation is running.
func (c *Cloud) Idle() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.running) == 0
}

// Close stops the simulator and frees its loop devices.
func (c *Cloud) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isClosed() {
		return nil
	}
	close(c.closed)
	for _, op := range c.running {
		c.end(op, canceled, nil)
	}
	errs := []error{c.guestErr}
	for _, server := range c.servers {
		errs = append(errs, server.Close())
	}
	for _, vm := range c.vms {
		if vm.guest != nil {
			errs = append(errs, vm.guest.Close())
		}
	}
	return errors.Join(errs...)
}

func (c *Cloud) isClosed() bool {
	select {
	case <-c.closed:
		return true
	default:
		return false
	}
}

// scaled turns a time in the real cloud into the simulator's.
func (c *Cloud) scaled(d time.Duration) time.Duration {
	return time.Duration(float64(d) / c.options.Speedup)
}

func (c *Cloud) nextSerial() int {
	c.serial++
	return c.serial
}

func (c *Cloud) newUUID() string {
	a, b := c.random.Uint64(), c.random.Uint64()
	return fmt.Sprintf("%08x-%04x-4%03x-8%03x-%012x", a>>32, a>>16&0xffff, a&0xfff, b>>52, b&0xffffffffffff)
}

func (c *Cloud) noteGuestError(err error) { c.guestErr = cmp.Or(c.guestErr, err) }

func topologyOf(zone string) cloud.Topology {
	if zone == "" {
		return cloud.Topology{"topology.disk.csi.azure.com/zone": ""}
	}
	name := Location + "-" + zone
	return cloud.Topology{"topology.disk.csi.azure.com/zone": name, "topology.kubernetes.io/zone": name}
}

// recent is a map that forgets its oldest entries, so that a long run stays small.
type recent[Value any] struct {
	values map[string]Value
	order  []string
}

const recentEntries = 4096

func (r *recent[Value]) put(key string, value Value) {
	if r.values == nil {
		r.values = map[string]Value{}
	}
	r.values[key] = value
	if r.order = append(r.order, key); len(r.order) > recentEntries {
		delete(r.values, r.order[0])
		r.order = r.order[1:]
	}
}
