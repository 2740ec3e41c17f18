package azure

import (
	"context"
	"encoding/json"
	"errors"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"

	"github.com/berth-csi/berth/pkg/cloud"
)

// plan is a change, made to fit the VM's list.
type plan struct {
	attach []plannedAttach
	detach []plannedDetach
	// repairs is true if an attach meets what a failed operation left: its own disk
	// listed already, or another still marked for detach.
	repairs bool
	// postponed are disks to attach whose failed detach has to be finished first.
	postponed []cloud.DiskID
}

type plannedAttach struct {
	cloud.Attachment
	lun lun
}

type plannedDetach struct {
	disk  cloud.DiskID
	force bool
}

func (p plan) detaches(id cloud.DiskID) bool {
	return slices.ContainsFunc(p.detach, func(d plannedDetach) bool { return d.disk == id })
}

func (p plan) attaches(id cloud.DiskID) bool {
	return slices.ContainsFunc(p.attach, func(a plannedAttach) bool { return a.Disk == id })
}

var errForceDue = errors.New("the time for a plain detach is up")

func (e *vmEdit) Apply(ctx context.Context, change cloud.DiskChange) (cloud.VM, error) {
	p, err := e.plan(change)
	if err != nil {
		return cloud.VM{}, err
	}
	if len(p.attach)+len(p.detach) == 0 {
		return e.VM(), nil
	}
	of, accepted, err := e.send(ctx, p)
	if err != nil {
		e.afterRefusal(p, err)
		return cloud.VM{}, e.blame(p, err)
	}
	shown, agrees := e.shownBy(accepted, p)
	if agrees {
		e.machine.observe(shown)
	}
	// With no operation to follow, the reply is only a list, and the VM has to confirm it.
	agrees = agrees && accepted.startsOperation()
	waiting, stop := e.untilForceIsDue(ctx, p)
	defer stop()
	if _, err := e.client.follow(waiting, of, accepted); err != nil {
		if errors.Is(context.Cause(waiting), errForceDue) {
			return cloud.VM{}, cloud.Errorf(cloud.Busy, "a detach from VM %s has taken more than %s; it will be forced", e.vm.place, e.forceDetachAfter)
		}
		return cloud.VM{}, e.blame(p, err)
	}
	after, err := e.outcome(ctx, p, shown, agrees)
	if err != nil {
		return cloud.VM{}, err
	}
	e.machine.observe(after)
	if len(p.postponed) > 0 {
		return cloud.VM{}, cloud.Errorf(cloud.Busy, "an earlier detach of disk %s from VM %s had to be finished first; %s", diskName(p.postponed[0]), e.vm.place, willRetry)
	}
	return after.describe(e.slots), nil
}

func diskName(id cloud.DiskID) string { return path.Base(string(id)) }

func (e *vmEdit) plan(change cloud.DiskChange) (p plan, err error) {
	var fresh []cloud.DiskID
	for _, wanted := range change.Attach {
		switch d, listed := e.vm.find(wanted.Disk); {
		case p.attaches(wanted.Disk) || listed && d.confirmed():
		case !listed:
			fresh, p.attach = append(fresh, wanted.Disk), append(p.attach, plannedAttach{Attachment: wanted})
		case d.detaching():
			p.postponed = append(p.postponed, wanted.Disk)
		default:
			p.repairs, p.attach = true, append(p.attach, plannedAttach{wanted, d.lun()})
		}
	}
	for _, id := range slices.Concat(change.Detach, p.postponed) {
		if d, listed := e.vm.find(id); listed && id != "" && !p.detaches(id) {
			p.detach = append(p.detach, plannedDetach{id, d.detaching() && e.machine.overdue(id, e.forceDetachAfter)})
		}
	}
	if len(p.attach) > 0 && slices.ContainsFunc(e.vm.disks, func(d listedDisk) bool { return d.detaching() && !p.detaches(d.id) }) {
		p.repairs = true
	}
	return p, e.assignLUNs(p.attach, fresh, change.Recorded)
}

func (e *vmEdit) assignLUNs(attach []plannedAttach, fresh []cloud.DiskID, recorded map[cloud.DiskID]cloud.PublishContext) error {
	e.machine.mu.Lock()
	defer e.machine.mu.Unlock()
	luns, unplaced := e.machine.luns.assign(fresh, e.vm.disks, recorded)
	if unplaced != "" {
		return cloud.Blame(unplaced, cloud.Errorf(cloud.Exhausted,
			"every LUN of VM %s is in use or on record for another volume; run the pod on another node", e.vm.place))
	}
	for i, a := range attach {
		if at, isFresh := luns[a.Disk]; isFresh {
			attach[i].lun = at
		}
	}
	return nil
}

// afterRefusal frees the plan's LUNs, unless the write may yet take effect.
func (e *vmEdit) afterRefusal(p plan, err error) {
	e.machine.setConflicted(cloud.KindOf(err) == cloud.Busy && armErrorIn(err).Code != "PreconditionFailed")
	e.machine.mu.Lock()
	defer e.machine.mu.Unlock()
	for _, a := range p.attach {
		e.machine.luns.answered(a.Disk, cloud.KindOf(err) == cloud.Uncertain)
	}
}

// untilForceIsDue ends the wait for an operation when one of its detaches is to be forced.
func (e *vmEdit) untilForceIsDue(ctx context.Context, p plan) (context.Context, context.CancelFunc) {
	var waits []time.Duration
	for _, d := range p.detach {
		if d.force {
			e.log.Warn("Forcing a detach", "volume", d.disk, "vm", e.vm.place.vmID())
		} else if wait, ever := e.machine.untilForce(d.disk, e.forceDetachAfter); ever {
			waits = append(waits, wait)
		}
	}
	if len(waits) == 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeoutCause(ctx, slices.Min(waits), errForceDue)
}

// shownBy returns the VM with the list in the reply to a write, and whether that
// list holds the whole plan. Not every cloud sends one.
func (e *vmEdit) shownBy(accepted exchange, p plan) (shown reading, agrees bool) {
	type profile struct{ DataDisks []*armcompute.DataDisk }
	var body struct {
		profile
		Properties struct{ StorageProfile profile }
	}
	if json.Unmarshal(accepted.body, &body) != nil {
		return reading{}, false
	}
	shown = e.vm
	shown.disks = listDisks(append(body.DataDisks, body.Properties.StorageProfile.DataDisks...))
	for i, d := range shown.disks {
		before, _ := e.vm.find(d.id)
		shown.disks[i].progress = before.progress
	}
	for _, a := range p.attach {
		if d, listed := shown.find(a.Disk); !listed || d.detaching() || d.lun() != a.lun {
			return reading{}, false
		}
	}
	for _, wanted := range p.detach {
		if d, _ := shown.find(wanted.disk); d.entry == nil || !d.detaching() {
			return reading{}, false
		}
	}
	return shown, true
}

// outcome returns the VM after an operation has succeeded. That success, with a
// reply that listed the change, is Azure's confirmation. While reads are plentiful
// the VM is read once more anyway, which also checks its vmId again.
func (e *vmEdit) outcome(ctx context.Context, p plan, shown reading, agrees bool) (reading, error) {
	scarce := e.machine.reads.strained() || e.client.in(e.vm.place.subscription).buckets.get(armReads).strained()
	after := shown
	after.disks = slices.DeleteFunc(slices.Clone(shown.disks), func(d listedDisk) bool { return p.detaches(d.id) })
	if !agrees || p.repairs || !scarce {
		var err error
		if after, err = e.readVM(ctx, e.vm.ref()); isNotFound(err) {
			return reading{}, err
		} else if err != nil {
			return reading{}, cloud.Errorf(cloud.Uncertain, "Azure has changed the disks of VM %s, but the result is not known: %w", e.vm.place, err)
		}
	}
	for i, d := range after.disks {
		// The instance view can lag behind the operation.
		if p.attaches(d.id) && d.progress != progressFailed && agrees {
			after.disks[i].progress = progressDone
		}
	}
	return after, after.shows(p)
}

func (r reading) shows(p plan) error {
	for _, a := range p.attach {
		if d, listed := r.find(a.Disk); !listed || !d.confirmed() {
			return cloud.Errorf(cloud.Uncertain, "Azure reported success, but VM %s does not show disk %s as attached; %s", r.place, diskName(a.Disk), willRetry)
		}
	}
	for _, d := range p.detach {
		if _, listed := r.find(d.disk); listed {
			return cloud.Errorf(cloud.Uncertain, "Azure reported success, but VM %s still lists disk %s; %s", r.place, diskName(d.disk), willRetry)
		}
	}
	return nil
}

// blame marks the disk that Azure's message names, if it names just one of the plan.
// The text only chooses which disk to try apart, never what is reported as done.
func (e *vmEdit) blame(p plan, err error) error {
	said := armErrorIn(err)
	kind := cloud.KindOf(err)
	if kind == cloud.Invalid {
		// The same request can succeed on another VM, or after a change to this one.
		err = cloud.Errorf(cloud.Precondition, "%w", err)
	}
	if kind == cloud.Busy || said.Code == "AttachDiskWhileBeingDetached" {
		return err
	}
	var disks []cloud.DiskID
	for _, a := range p.attach {
		disks = append(disks, a.Disk)
	}
	for _, d := range p.detach {
		disks = append(disks, d.disk)
	}
	text := strings.ToLower(said.text())
	words := strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(` '",`, r) })
	disks = slices.DeleteFunc(disks, func(id cloud.DiskID) bool {
		return !slices.Contains(words, string(id)) && !slices.Contains(words, string(id)+".") && !strings.Contains(text, "disk '"+diskName(id)+"'")
	})
	if len(disks) != 1 {
		return err
	}
	return cloud.Blame(disks[0], err)
}
