// Package vsphere simulates a vCenter on loopback: vim25, CNS, PBM, vslm and tags.
//
// govmomi's simulator supplies the service content, the request decoder and the
// tagging service. Disks, VMs, tasks, sessions and the property collector are kept
// here under one lock, because govmomi's own have no shared attachment state, no
// queue per VM and no failure inside a task, and look for updates on a 20 ms tick.
package vsphere

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
)

// The names in a new simulator.
const (
	User       = "berth@vsphere.example"
	Datacenter = "Lab"
	// SharedDatastore is mounted by every host of the first datacenter. With zones
	// it does not exist: zone-1 has zone-1-ds, and so on.
	SharedDatastore = "shared"
	ZoneCategory    = "k8s-zone"
)

// Settings are what only this simulator takes. The zero value is a current vCenter.
type Settings struct {
	// Host is the loopback address to listen on, 127.0.0.1 unless set. A config
	// with several vCenters needs a different one for each.
	Host    string
	Version Version
	// MoreDatacenters each get a cluster, hosts and the datastore NAME-shared, but no VM.
	MoreDatacenters []string
	// GuestLag is how late a disk shows up in its guest.
	GuestLag time.Duration

	// The rest choose between behaviours that only a real vCenter could settle.

	// CopiesKeepDiskUUID gives a clone or a restored disk the disk UUID of its source.
	CopiesKeepDiskUUID bool
	// CloneTaskOnSource lists a clone's task on the datastore of its source. Otherwise it is on that of the new disk.
	CloneTaskOnSource bool
	// OmitVDiskID leaves vDiskId out of a device that was added without one.
	OmitVDiskID bool
	// SnapshotsBlockDelete refuses to delete an FCD that has snapshots. Otherwise they go with it.
	SnapshotsBlockDelete bool
	// StaleVMReads lets sim.StaleRead show a VM's previous devices. Otherwise it
	// affects only the disk catalogue.
	StaleVMReads bool
	// EnableUUIDAsFlag shows disk.EnableUUID as config.flags.diskUuidEnabled. Otherwise it is in extraConfig.
	EnableUUIDAsFlag bool
	// WidePVSCSI allows units up to 64 on a PVSCSI controller.
	WidePVSCSI bool
}

type ref = types.ManagedObjectReference

// Cloud is a running vCenter.
type Cloud struct {
	options  sim.Options
	settings Settings
	calls    sim.Calls
	faults   *sim.Faults
	methods  map[string]method
	content  types.ServiceContent
	tagging  *tagging
	server   *http.Server
	port     int
	closing  chan struct{}
	workers  sync.WaitGroup

	// mu guards all the state. What a reply is made of is never changed in place,
	// so replies are encoded after it is released.
	mu sync.Mutex
	// changed is closed, and replaced, when something that can be watched changes.
	changed chan struct{}
	random  *rand.ChaCha8
	serial  int

	inventory
	account
	catalogue
	taskLog
	fcds          map[string]*disk
	policies      []*policy
	cnsDown       bool
	lockConflicts int
}

var _ sim.Cloud = (*Cloud)(nil)

// Start runs a vCenter with the default settings.
func Start(options sim.Options) (*Cloud, error) { return StartWith(options, Settings{}) }

// StartWith runs a vCenter, and writes a config for it into options.Dir.
func StartWith(options sim.Options, settings Settings) (*Cloud, error) {
	settings.Host = cmp.Or(settings.Host, "127.0.0.1")
	settings.Version = cmp.Or(settings.Version, Version80U3)
	options.Speedup = cmp.Or(options.Speedup, 1)
	if err := check(options, settings); err != nil {
		return nil, err
	}
	var err error
	if options.Dir, err = filepath.Abs(options.Dir); err != nil {
		return nil, err
	}
	c := &Cloud{
		options:  options,
		settings: settings,
		faults:   sim.NewFaults(options.Seed),
		methods:  allMethods(),
		closing:  make(chan struct{}),
		changed:  make(chan struct{}),
		random:   rand.NewChaCha8(sha256.Sum256(fmt.Append(nil, settings.Host, options.Seed))),
		account:  newAccount(),
		fcds:     map[string]*disk{},
	}
	c.catalogue = newCatalogue(time.Duration(float64(defaultCatalogueLag) / options.Speedup))
	c.content = settings.Version.serviceContent(c.newUUID())
	for _, step := range []func() error{c.prepareDir, c.startTagging, c.populate, c.listen, c.WriteConfig} {
		if err := step(); err != nil {
			return nil, errors.Join(fmt.Errorf("cannot start a simulated vCenter in %s: %w", options.Dir, err), c.Close())
		}
	}
	return c, nil
}

func check(options sim.Options, settings Settings) error {
	if address, err := netip.ParseAddr(settings.Host); err != nil || !address.IsLoopback() {
		return fmt.Errorf("the simulator listens on loopback only, and %q is not a loopback address", settings.Host)
	}
	if options.Dir == "" {
		return errors.New("the simulator needs a directory for its config and disks")
	}
	if options.VMs < 0 || options.Zones < 0 || options.Speedup < 0 {
		return errors.New("the number of VMs, the number of zones and the speed-up cannot be negative")
	}
	return nil
}

// prepareDir gives the disks a directory of their own, as an earlier run may have left its files.
func (c *Cloud) prepareDir() (err error) {
	if err := os.MkdirAll(c.options.Dir, 0o750); err != nil {
		return err
	}
	c.diskDir, err = os.MkdirTemp(c.options.Dir, "disks-")
	return err
}

// Host is the vCenter's address, as a config and a VMID have it.
func (c *Cloud) Host() string { return c.settings.Host }

// Port is the vCenter's port.
func (c *Cloud) Port() int { return c.port }

// ConfigFile is the path of a csi-vsphere.conf that reaches this simulator.
func (c *Cloud) ConfigFile() string { return filepath.Join(c.options.Dir, "csi-vsphere.conf") }

// CAFile is the path of the certificate that the simulator serves.
func (c *Cloud) CAFile() string { return filepath.Join(c.options.Dir, "vcenter-ca.pem") }

// ConfigSection is this vCenter's part of a config, with the current password.
func (c *Cloud) ConfigSection() string {
	return fmt.Sprintf("[VirtualCenter %q]\nport = %d\nuser = %q\npassword = %q\nca-file = %q\n",
		c.Host(), c.port, User, c.Password(), c.CAFile())
}

// WriteConfig replaces the config file by one that has the current password.
func (c *Cloud) WriteConfig() error {
	text := c.ConfigSection()
	if c.options.Zones > 0 {
		text += fmt.Sprintf("\n[Labels]\ntopology-categories = %q\n", ZoneCategory)
	}
	draft := c.ConfigFile() + ".new"
	if err := os.WriteFile(draft, []byte(text), 0o600); err != nil {
		return err
	}
	return os.Rename(draft, c.ConfigFile())
}

// Calls counts the round trips.
func (c *Cloud) Calls() *sim.Calls { return &c.calls }

// Faults are the faults in force.
func (c *Cloud) Faults() *sim.Faults { return c.faults }

// Close stops the simulator and frees its loop devices. Unfinished tasks are dropped.
func (c *Cloud) Close() error {
	c.mu.Lock()
	if c.closed() {
		c.mu.Unlock()
		return nil
	}
	close(c.closing)
	vms := slices.Clone(c.vms)
	c.mu.Unlock()

	var errs []error
	if c.server != nil {
		errs = append(errs, c.server.Close())
	}
	c.workers.Wait()
	for _, vm := range vms {
		errs = append(errs, vm.view.close())
	}
	return errors.Join(errs...)
}

func (c *Cloud) closed() bool {
	select {
	case <-c.closing:
		return true
	default:
		return false
	}
}

// pause is false if the simulator was closed meanwhile.
func (c *Cloud) pause(duration time.Duration) bool {
	if duration > 0 {
		select {
		case <-time.After(duration):
		case <-c.closing:
		}
	}
	return !c.closed()
}

// notify wakes the calls that wait for updates.
func (c *Cloud) notify() {
	close(c.changed)
	c.changed = make(chan struct{})
}

// unlocked does slow work without holding up other calls.
func (c *Cloud) unlocked(work func() error) error {
	c.mu.Unlock()
	defer c.mu.Lock()
	return work()
}

// change makes a change under the lock, and returns once the guests show it.
func (c *Cloud) change(work func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed() {
		return errors.New("the simulator is closed")
	}
	defer c.notify()
	return errors.Join(work(), c.updateGuests())
}

func (c *Cloud) newUUID() string { return uuid.Must(uuid.NewRandomFromReader(c.random)).String() }

func (c *Cloud) newRef(kind, prefix string) ref {
	c.serial++
	return ref{Type: kind, Value: fmt.Sprint(prefix, c.serial)}
}
