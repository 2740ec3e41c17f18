package azure

import (
	"cmp"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
)

const gib = 1 << 30

// diskSpec is what a caller can say of a disk or snapshot.
type diskSpec struct {
	Location         string            `json:"location"`
	ExtendedLocation object            `json:"extendedLocation,omitempty"`
	Zones            []string          `json:"zones,omitempty"`
	Tags             map[string]string `json:"tags,omitempty"`
	SKU              struct {
		Name string `json:"name"`
	} `json:"sku"`
	Properties diskProperties `json:"properties"`
}

type diskProperties struct {
	CreationData creationData `json:"creationData"`
	SizeGiB      int64        `json:"diskSizeGB"`
	IOPS         int64        `json:"diskIOPSReadWrite,omitempty"`
	MBps         int64        `json:"diskMBpsReadWrite,omitempty"`
	MaxShares    int          `json:"maxShares,omitempty"`
	Encryption   struct {
		Type  string `json:"type,omitempty"`
		SetID string `json:"diskEncryptionSetId,omitempty"`
	} `json:"encryption"`
	NetworkAccessPolicy string `json:"networkAccessPolicy,omitempty"`
	PublicNetworkAccess string `json:"publicNetworkAccess,omitempty"`
	DiskAccessID        string `json:"diskAccessId,omitempty"`
	DataAccessAuthMode  string `json:"dataAccessAuthMode,omitempty"`
	Bursting            bool   `json:"burstingEnabled,omitempty"`
	Incremental         bool   `json:"incremental,omitempty"`
}

type creationData struct {
	Option               string `json:"createOption"`
	Source               string `json:"sourceResourceId,omitempty"`
	SourceUniqueID       string `json:"sourceUniqueId,omitempty"`
	SectorSize           int    `json:"logicalSectorSize,omitempty"`
	PerformancePlus      bool   `json:"performancePlus,omitempty"`
	InstantAccessMinutes int    `json:"instantAccessDurationMinutes,omitempty"`
}

// disk is a managed disk or a snapshot.
type disk struct {
	diskSpec
	// id and name keep the letter case of the call that made the disk.
	id, name, uniqueID, file string
	serial                   int
	created                  time.Time
	// copied is when the background copy ends, if there is one.
	copied time.Time
	state  state
	op     *operation
	// holders are the VMs that list the disk. formerHolders are those before the last change.
	holders, formerHolders []*machine
	// performanceChanges are the times of the latest changes to IOPS or throughput.
	performanceChanges []time.Time
}

func isSnapshot(id string) bool {
	return strings.Contains(lower(id)+"/", "/microsoft.compute/snapshots/")
}

// store is the map in which a disk or snapshot of that ID belongs.
func (c *Cloud) store(id string) map[string]*disk {
	if isSnapshot(id) {
		return c.snapshots
	}
	return c.disks
}

func (d *disk) copying() bool { return time.Now().Before(d.copied) }

func (d *disk) accessState() string {
	switch {
	case !d.copying():
		return "Available"
	case d.Properties.CreationData.InstantAccessMinutes > 0:
		return "InstantAccess"
	default:
		return "Pending"
	}
}

// fileBytes stops short of 16 TiB, which is more than a file on ext4 can have.
func (d *disk) fileBytes() int64 { return min(d.Properties.SizeGiB, 16383) * gib }

func (d *disk) zone() string { return strings.Join(d.Zones, ",") }

func (d *disk) json(holders []*machine) object {
	var body object
	// A diskSpec is plain data, so neither step can fail.
	text, _ := json.Marshal(d.diskSpec)
	_ = json.Unmarshal(text, &body)
	properties, _ := body["properties"].(object)
	body["id"], body["name"], body["type"] = d.id, d.name, "Microsoft.Compute/"+filepath.Base(filepath.Dir(d.id))
	properties["provisioningState"], properties["uniqueId"], properties["timeCreated"] = d.state, d.uniqueID, d.created.UTC()
	properties["diskSizeBytes"], properties["diskState"] = d.Properties.SizeGiB*gib, "Unattached"
	if d.copying() {
		properties["completionPercent"] = 40.5
	} else if !d.copied.IsZero() {
		properties["completionPercent"] = 100
	}
	if isSnapshot(d.id) {
		properties["snapshotAccessState"] = d.accessState()
	}
	var managers []string
	for _, vm := range holders {
		managers = append(managers, vm.managerID())
		body["managedBy"], properties["diskState"] = managers[0], "Reserved"
		if vm.running() {
			properties["diskState"] = "Attached"
		}
	}
	if d.Properties.MaxShares > 1 && managers != nil {
		body["managedByExtended"] = managers
	}
	return body
}

func (c *Cloud) getDisk(r *request) reply {
	d := c.store(r.id)[r.id]
	if d == nil {
		return notFound(r.id).reply()
	}
	return reply{http.StatusOK, d.json(d.holders)}
}

func (c *Cloud) getLinked(r *request) reply {
	if !c.present[r.id] {
		return notFound(r.id).reply()
	}
	return reply{http.StatusOK, object{"id": r.id, "name": r.name, "location": Location}}
}

// putDisk updates a disk that exists, as the real call does.
func (c *Cloud) putDisk(r *request) reply {
	var spec diskSpec
	if err := r.decode(&spec); err != nil {
		return err.reply()
	}
	if d := c.store(r.id)[r.id]; d != nil {
		spec.Properties.SizeGiB = cmp.Or(spec.Properties.SizeGiB, d.Properties.SizeGiB)
		spec.SKU.Name = cmp.Or(spec.SKU.Name, d.SKU.Name)
		return c.updateDisk(r, d, spec)
	}
	if err := c.checkLinks(spec.Properties); err != nil {
		return err.reply()
	}
	d, err := c.newDisk(computeID(r.subscription, r.group, r.route.segments[7]+"/"+r.name), spec)
	if err != nil {
		return err.reply()
	}
	c.operate(r, d, updating, func() *armError { return nil })
	return reply{http.StatusAccepted, d.json(nil)}
}

func (c *Cloud) newDisk(id string, spec diskSpec) (*disk, *armError) {
	d := &disk{diskSpec: spec, id: id, name: filepath.Base(id), uniqueID: c.newUUID(), serial: c.nextSerial(), created: time.Now(), state: succeeded}
	d.file = filepath.Join(c.options.Dir, "disks", d.uniqueID)
	sourceFile, err := c.resolveSource(d)
	if err != nil {
		return nil, err
	}
	d.applyDefaults()
	if err := d.check(); err != nil {
		return nil, err
	}
	// A run with the same seed may have left a file of this name.
	_ = os.Remove(d.file)
	if err := sim.CreateDiskFile(d.file, d.fileBytes(), sourceFile); err != nil {
		return nil, refusal(http.StatusInternalServerError, "InternalDiskManagementError", "%v", err)
	}
	c.store(id)[lower(id)] = d
	return d, nil
}

func (c *Cloud) patchDisk(r *request) reply {
	d := c.store(r.id)[r.id]
	if d == nil {
		return notFound(r.id).reply()
	}
	spec := d.diskSpec
	spec.Tags, spec.Zones, spec.ExtendedLocation = nil, nil, nil
	if err := r.decode(&spec); err != nil {
		return err.reply()
	}
	if spec.Zones, spec.ExtendedLocation = d.Zones, d.ExtendedLocation; spec.Tags == nil {
		spec.Tags = d.Tags
	}
	if spec.SKU != d.SKU && !tunable(spec.SKU.Name) && spec.Properties.IOPS == d.Properties.IOPS && spec.Properties.MBps == d.Properties.MBps {
		spec.Properties.IOPS, spec.Properties.MBps = 0, 0
	}
	return c.updateDisk(r, d, spec)
}

func (c *Cloud) updateDisk(r *request, d *disk, spec diskSpec) reply {
	next := *d
	next.diskSpec = spec
	next.applyDefaults()
	if err := cmp.Or(d.busy(), next.check(), c.checkUpdate(d, &next)); err != nil {
		return err.reply()
	}
	next.Properties.CreationData = d.Properties.CreationData
	c.operate(r, d, updating, func() *armError {
		if d.retunedBy(&next) {
			d.performanceChanges = append(c.recentPerformanceChanges(d), time.Now())
		}
		grows := next.Properties.SizeGiB > d.Properties.SizeGiB
		d.diskSpec = next.diskSpec
		if grows {
			return c.grow(d)
		}
		return nil
	})
	return reply{http.StatusAccepted, d.json(d.holders)}
}

func (c *Cloud) grow(d *disk) *armError {
	if err := os.Truncate(d.file, d.fileBytes()); err != nil {
		return refusal(0, "InternalDiskManagementError", "%v", err)
	}
	for _, vm := range d.holders {
		if vm.guest != nil && vm.find(d).plugged {
			c.noteGuestError(vm.guest.Resize(d.file))
		}
		c.publishMetadata(vm)
	}
	return nil
}

func (c *Cloud) deleteDisk(r *request) reply {
	d := c.store(r.id)[r.id]
	switch {
	case d == nil:
		return reply{status: http.StatusNoContent}
	case len(d.holders) > 0:
		return refusal(http.StatusConflict, "OperationNotAllowed", "Disk %s is attached to VM %s.", d.name, d.holders[0].managerID()).reply()
	case d.busy() != nil:
		return d.busy().reply()
	case c.feedsCopy(d):
		return refusal(http.StatusConflict, "OperationNotAllowed", "Snapshot %s is the source of a copy that is in progress.", d.name).reply()
	}
	c.operate(r, d, deleting, func() *armError {
		delete(c.store(r.id), r.id)
		if err := os.Remove(d.file); err != nil {
			return refusal(0, "InternalDiskManagementError", "%v", err)
		}
		return nil
	})
	return reply{status: http.StatusAccepted}
}

func (c *Cloud) feedsCopy(source *disk) bool {
	for _, d := range c.snapshots {
		if d.copying() && d.Properties.CreationData.Option == "CopyStart" && d.Properties.CreationData.SourceUniqueID == source.uniqueID {
			return true
		}
	}
	return false
}

func (d *disk) busy() *armError {
	if d.op.isRunning() {
		return refusal(http.StatusConflict, "Conflict", "Another operation on '%s' is in progress. Retry when it has finished.", d.id)
	}
	return nil
}

// operate starts the operation that r asks for on a disk. A create that fails
// leaves a Failed disk behind; any other failure leaves the disk as it was.
func (c *Cloud) operate(r *request, d *disk, during state, change func() *armError) {
	fault, before := r.fault.Kind, d.state
	if d.op == nil && r.Method == http.MethodPut {
		before = failed
	}
	d.state = during
	d.op = c.begin(d.id, c.durationOf(r), func(op *operation) (state, *armError) {
		d.state = before
		if fault == sim.FailInOperation {
			return failed, refusal(0, "InternalDiskManagementError", "An internal disk management error occurred on '%s'.", d.id)
		}
		if fault != sim.Preempt || c.random.IntN(2) == 0 {
			if err := change(); err != nil {
				return failed, err
			}
			d.state = succeeded
		}
		if fault == sim.Preempt {
			return canceled, errPreempted
		}
		if during != deleting {
			op.output = d.json(d.holders)
		}
		return succeeded, nil
	})
	c.announce(r, d.op, true)
}
