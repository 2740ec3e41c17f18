package azure

import (
	"bytes"
	"cmp"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/guest"
)

// wanted is a disk that a request names.
type wanted struct {
	DiskID        string    `json:"diskId"`
	LUN           *int      `json:"lun"`
	Caching       string    `json:"caching"`
	Accelerated   bool      `json:"writeAcceleratorEnabled"`
	DetachOption  string    `json:"detachOption"`
	EncryptionSet reference `json:"diskEncryptionSet"`
	// These are set in a VM update only.
	ToBeDetached bool `json:"toBeDetached"`
	ManagedDisk  struct {
		ID            string    `json:"id"`
		EncryptionSet reference `json:"diskEncryptionSet"`
	} `json:"managedDisk"`
}

type reference struct {
	ID string `json:"id"`
}

// change is a request to alter a VM's disks. It is checked as a whole before any
// of it is made.
type change struct {
	vm     *machine
	attach []*attachment
	detach []*attachment
	// named are the entries that a failure of this change can strike.
	named []*attachment
	force bool
}

func (c *Cloud) attachDetach(r *request) reply {
	if c.switches.NoAttachDetach || r.predates("2023-09-01") {
		return refusal(http.StatusBadRequest, "NoRegisteredProviderFound", "No registered resource provider found for this API version and type.").reply()
	}
	vm, err := c.machineOf(r)
	var body struct {
		Attach []wanted `json:"dataDisksToAttach"`
		Detach []wanted `json:"dataDisksToDetach"`
	}
	if err := cmp.Or(err, r.decode(&body)); err != nil {
		return err.reply()
	}
	if len(body.Attach)+len(body.Detach) == 0 {
		return invalid("dataDisksToAttach", "At least one disk to attach or detach is required.").reply()
	}
	planned, err := c.plan(vm, body.Attach, body.Detach, c.switches.RefuseRepeats)
	if err != nil {
		return err.reply()
	}
	return c.accept(r, planned, vm.storageProfile)
}

// updateVM takes the whole list of data disks, so a disk left out is detached.
func (c *Cloud) updateVM(r *request) reply {
	vm, err := c.machineOf(r)
	var body struct {
		Properties struct {
			StorageProfile struct {
				DataDisks *[]wanted `json:"dataDisks"`
			} `json:"storageProfile"`
		} `json:"properties"`
	}
	if err := cmp.Or(err, r.decode(&body)); err != nil {
		return err.reply()
	}
	if c.switches.UpdatesJoinNetwork && !c.account.may(joinAction) {
		return linkedRefusal(joinAction, vm.id+"/networkInterfaces/nic").reply()
	}
	if r.predates("2019-03-01") && bytes.Contains(r.body, []byte(`"toBeDetached"`)) {
		return refusal(http.StatusBadRequest, "BadRequest", "Could not find member 'toBeDetached' on object of type 'DataDisk'.").reply()
	}
	if match := r.Header.Get("If-Match"); match != "" && match != "*" && match != vm.quotedETag() {
		return refusal(http.StatusPreconditionFailed, "PreconditionFailed", "The ETag %s does not match that of the resource.", match).reply()
	}
	var attach, detach []wanted
	if list := body.Properties.StorageProfile.DataDisks; list != nil {
		if attach, detach, err = c.difference(vm, *list); err != nil {
			return err.reply()
		}
	}
	planned, err := c.plan(vm, attach, detach, false)
	if err != nil {
		return err.reply()
	}
	return c.accept(r, planned, func() object { return vm.json(nil) })
}

func (c *Cloud) difference(vm *machine, list []wanted) (attach, detach []wanted, _ *armError) {
	omitted := slices.Clone(vm.disks)
	for _, entry := range list {
		entry.DiskID, entry.EncryptionSet = entry.ManagedDisk.ID, entry.ManagedDisk.EncryptionSet
		listed := vm.find(c.disks[lower(entry.DiskID)])
		omitted = slices.DeleteFunc(omitted, func(a *attachment) bool { return a == listed })
		switch {
		case entry.LUN == nil:
			return nil, nil, invalid("dataDisk.lun", "Required parameter 'dataDisk.lun' is missing (null).")
		case entry.ToBeDetached && listed == nil:
			return nil, nil, refusal(http.StatusConflict, "DetachUnattachedDisk", "Disk '%s' is not attached, and cannot be detached.", entry.DiskID)
		case entry.ToBeDetached:
			detach = append(detach, entry)
		case listed != nil && listed.lun != *entry.LUN:
			return nil, nil, refusal(http.StatusConflict, "PropertyChangeNotAllowed", "Changing the LUN of disk '%s' is not allowed.", entry.DiskID)
		case listed == nil || listed.detaching || !listed.plugged:
			attach = append(attach, entry)
		}
	}
	for _, a := range omitted {
		detach = append(detach, wanted{DiskID: a.disk.id})
	}
	return attach, detach, nil
}

func (c *Cloud) plan(vm *machine, attach, detach []wanted, refuseRepeats bool) (*change, *armError) {
	planned := &change{vm: vm}
	for _, entry := range detach {
		if listed := vm.find(c.disks[lower(entry.DiskID)]); listed != nil {
			planned.detach, planned.named = append(planned.detach, listed), append(planned.named, listed)
			planned.force = planned.force || entry.DetachOption == "ForceDetach"
		} else if refuseRepeats {
			return nil, refusal(http.StatusBadRequest, "BadRequest", "Disk '%s' is not attached to the VM.", entry.DiskID)
		}
	}
	if vm.op.isRunning() && c.switches.RefuseOverlap && !planned.force {
		return nil, refusal(http.StatusConflict, "Conflict", "The request failed due to conflict with a concurrent request.")
	}
	for _, entry := range attach {
		if err := c.planAttach(planned, entry, refuseRepeats); err != nil {
			return nil, err
		}
	}
	count := len(vm.disks) + len(planned.attach)
	if c.switches.DetachesFreeSlots {
		count -= len(planned.detach)
	}
	if count > slotsOf[vm.Size] {
		return nil, notAllowed("The maximum number of data disks allowed to be attached to a VM of this size is %d.", slotsOf[vm.Size]).about("dataDisks")
	}
	return planned, nil
}

func (c *Cloud) planAttach(planned *change, entry wanted, refuseRepeats bool) *armError {
	vm, d := planned.vm, c.disks[lower(entry.DiskID)]
	if d == nil || d.state == deleting {
		return refusal(http.StatusNotFound, "NotFound", "Disk %s is not found.", entry.DiskID)
	}
	for _, other := range vm.disks {
		if leaving := slices.Contains(planned.detach, other); other.detaching && !leaving || other.disk == d && leaving {
			return refusal(http.StatusConflict, "AttachDiskWhileBeingDetached",
				"Cannot attach data disk '%s' to VM '%s' because the disk is currently being detached or the last detach operation failed.", other.disk.name, vm.armName())
		}
	}
	if listed := vm.find(d); listed != nil {
		if refuseRepeats {
			return refusal(http.StatusBadRequest, "BadRequest", "Disk '%s' is already attached to the VM.", d.id)
		}
		planned.named = append(planned.named, listed)
		return nil
	}
	added := &attachment{disk: d, caching: cmp.Or(entry.Caching, "None"), accelerated: entry.Accelerated, encryptionSet: entry.EncryptionSet.ID}
	if err := cmp.Or(c.authorizeLinked("disks/write", d.id), added.fits(vm), planned.place(added, entry.LUN)); err != nil {
		return err
	}
	planned.attach, planned.named = append(planned.attach, added), append(planned.named, added)
	return nil
}

func (a *attachment) fits(vm *machine) *armError {
	d := a.disk
	switch {
	case len(d.holders) >= max(1, d.Properties.MaxShares):
		return refusal(http.StatusConflict, "ConflictingUserInput",
			"Disk '%s' cannot be attached as the disk is already owned by VM '%s'.", d.id, d.holders[0].managerID())
	case slices.ContainsFunc(d.holders, func(other *machine) bool { return !other.find(d).plugged && !other.find(d).failed }):
		return refusal(http.StatusConflict, "ConflictingUserInput", "Disk '%s' is being attached to another VM.", d.id)
	case d.state != succeeded:
		return notAllowed("Disk '%s' cannot be attached while its provisioning state is %s.", d.id, d.state)
	case d.Location != Location:
		return refusal(http.StatusNotFound, "NotFound", "Disk %s is not found in this Azure location.", d.id)
	case d.zone() != vm.Zone && !strings.HasSuffix(d.SKU.Name, "_ZRS"):
		return refusal(http.StatusBadRequest, "BadRequest",
			"Disk %s cannot be attached to the VM because it is not in the same zone as the VM. VM zone: '%s'. Disk zone: '%s'.", d.id, vm.Zone, d.zone())
	case vm.Size == SizeNoPremium && !strings.HasPrefix(d.SKU.Name, "Standard"):
		return notAllowed("Disk '%s' needs premium storage, which VM size %s does not support.", d.name, vm.Size)
	case !slices.Contains([]string{"None", "ReadOnly", "ReadWrite"}, a.caching) || a.caching != "None" && !d.cacheable():
		return invalid("dataDisk.caching", "Caching '%s' is not supported for disk '%s'.", a.caching, d.name)
	case a.accelerated && a.caching == "ReadWrite":
		return invalid("dataDisk.caching", "Write Accelerator on disk '%s' needs caching None or ReadOnly.", d.name)
	}
	return nil
}

// place gives a new entry the LUN asked for, or else the lowest free one.
func (ch *change) place(added *attachment, lun *int) *armError {
	all := slices.Concat(ch.vm.disks, ch.attach)
	inUse := func() bool { return slices.ContainsFunc(all, func(a *attachment) bool { return a.lun == added.lun }) }
	if lun != nil {
		added.lun = *lun
	}
	for lun == nil && inUse() {
		added.lun++
	}
	switch {
	case slices.ContainsFunc(all, func(a *attachment) bool { return strings.EqualFold(a.disk.name, added.disk.name) }):
		return invalid("dataDisk.name", "The VM already has a disk with the name of '%s'.", added.disk.id)
	case added.lun < 0 || added.lun > 63:
		return invalid("dataDisk.lun", "The value '%d' of parameter 'lun' is out of range. Value must be between '0' and '63' inclusive.", added.lun)
	case inUse():
		return invalid("dataDisk.lun", "A disk at LUN %d already exists.", added.lun)
	}
	return nil
}

// list makes the VM show the change. The guest sees none of it until settle.
func (c *Cloud) list(planned *change) {
	vm := planned.vm
	vm.remember()
	if vm.op.isRunning() {
		failure := errPreempted
		if planned.force {
			failure = refusal(0, "DataDisksForceDetached", "The data disks were force detached by a later operation.")
		}
		c.end(vm.op, canceled, failure)
	}
	for _, a := range planned.attach {
		vm.disks = append(vm.disks, a)
		a.disk.formerHolders, a.disk.holders = a.disk.holders, append(slices.Clone(a.disk.holders), vm)
		if key := &a.disk.Properties.Encryption; a.encryptionSet != "" && !strings.EqualFold(a.encryptionSet, key.SetID) {
			key.Type, key.SetID = "EncryptionAtRestWithCustomerKey", a.encryptionSet
		}
	}
	for _, a := range planned.detach {
		a.detaching = true
	}
	for _, a := range planned.named {
		a.failed = false
	}
	vm.etag++
	vm.state = updating
}

func (c *Cloud) accept(r *request, planned *change, body func() object) reply {
	vm, fault := planned.vm, r.fault
	c.list(planned)
	vm.op = c.begin(vm.id, c.durationOf(r), func(*operation) (state, *armError) {
		switch fault.Kind {
		case sim.FailInOperation:
			return failed, c.fail(planned, fault.Target)
		case sim.Preempt:
			if c.random.IntN(2) == 0 {
				c.undo(vm, planned.named)
			}
			c.settle(vm, nil)
			return canceled, errPreempted
		default:
			c.settle(vm, nil)
			return succeeded, nil
		}
	})
	vm.op.onVM = true
	c.announce(r, vm.op, c.switches.BareReplies)
	if c.switches.BareReplies {
		return reply{status: http.StatusAccepted}
	}
	r.replyHeader.Set("ETag", vm.quotedETag())
	return reply{http.StatusOK, body()}
}

// fail strikes the disk that the fault names, or else every disk of the change.
func (c *Cloud) fail(planned *change, target string) *armError {
	vm := planned.vm
	failure := refusal(0, "InternalExecutionError", "An internal execution error occurred. Please retry later.")
	struck := slices.DeleteFunc(slices.Clone(planned.named), func(a *attachment) bool { return a.plugged && !a.detaching })
	if i := slices.IndexFunc(struck, func(a *attachment) bool { return strings.EqualFold(a.disk.id, target) }); i >= 0 {
		struck = struck[i : i+1]
		failure = refusal(0, "DiskOperationFailed", "The operation on disk '%s' failed on the host.", struck[0].disk.name)
	}
	if c.switches.UndoFailures {
		c.undo(vm, struck)
		c.settle(vm, nil)
		return failure
	}
	c.settle(vm, struck)
	vm.state = failed
	return failure
}

func (c *Cloud) undo(vm *machine, entries []*attachment) {
	for _, a := range entries {
		if a.detaching = false; !a.plugged {
			c.remove(vm, a)
		}
	}
}

// settle brings the guest in line with the VM's list, but for the entries that
// fail. Like the real cloud it works on the whole list, so it also finishes what
// an earlier operation left undone.
func (c *Cloud) settle(vm *machine, failing []*attachment) {
	for _, a := range slices.Clone(vm.disks) {
		switch a.failed = slices.Contains(failing, a); {
		case a.failed:
		case a.detaching:
			c.remove(vm, a)
		case !a.plugged:
			a.plugged = true
			if vm.guest != nil {
				c.noteGuestError(vm.guest.Plug(guest.Disk{File: a.disk.file, LUN: a.lun}))
			}
		}
	}
	vm.state = succeeded
	c.publishMetadata(vm)
}

func (c *Cloud) remove(vm *machine, a *attachment) {
	if a.plugged && vm.guest != nil {
		c.noteGuestError(vm.guest.Unplug(a.disk.file))
	}
	vm.disks = slices.DeleteFunc(vm.disks, func(other *attachment) bool { return other == a })
	d := a.disk
	d.formerHolders, d.holders = d.holders, slices.DeleteFunc(slices.Clone(d.holders), func(other *machine) bool { return other == vm })
}

// beginUpdate starts an operation that has nothing to do with disks.
func (c *Cloud) beginUpdate(vm *machine, takes time.Duration) {
	c.list(&change{vm: vm})
	vm.op = c.begin(vm.id, takes, func(*operation) (state, *armError) {
		c.settle(vm, nil)
		return succeeded, nil
	})
}
