package azure

import (
	"maps"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// lun is a data disk's slot on a VM.
type lun int32

// reservationLife is how long a write that got no clear answer may yet take effect.
const reservationLife = 10 * time.Minute

// lunLedger is what this process knows of one VM's LUNs beyond its present list.
type lunLedger struct {
	// lastUsed orders the LUNs by when they were last seen in use. A guest may keep
	// the device of a detached disk for a while, so a LUN is reused as late as can be.
	lastUsed [maxLUN + 1]uint64
	clock    uint64
	// reserved holds the LUNs of attaches that were sent and have not been seen listed.
	reserved map[cloud.DiskID]reservation
}

type reservation struct {
	lun       lun
	until     time.Time
	uncertain bool
}

// observe takes note of a VM's list.
func (l *lunLedger) observe(listed []listedDisk) {
	l.clock++
	for _, d := range listed {
		if at := d.lun(); at >= 0 && at <= maxLUN {
			l.lastUsed[at] = l.clock
		}
		delete(l.reserved, d.id)
	}
	maps.DeleteFunc(l.reserved, func(_ cloud.DiskID, r reservation) bool { return time.Now().After(r.until) })
}

// assign reserves a LUN for each disk. If it returns a disk, none is left for that one.
func (l *lunLedger) assign(disks []cloud.DiskID, listed []listedDisk, recorded map[cloud.DiskID]cloud.PublishContext) (chosen map[cloud.DiskID]lun, unplaced cloud.DiskID) {
	taken, claims := map[lun]bool{}, map[lun]map[cloud.DiskID]bool{}
	claim := func(disk cloud.DiskID, at lun) {
		if claims[at] == nil {
			claims[at] = map[cloud.DiskID]bool{}
		}
		claims[at][disk] = true
	}
	for _, d := range listed {
		taken[d.lun()] = true
	}
	for disk, slot := range recorded {
		if at, ok := recordedLUN(slot); ok {
			claim(disk, at)
		}
	}
	for disk, r := range l.reserved {
		claim(disk, r.lun)
	}
	chosen = map[cloud.DiskID]lun{}
	for _, disk := range disks {
		own, hasOwn := recordedLUN(recorded[disk])
		at, ok := own, hasOwn && !taken[own] && len(claims[own]) == 1
		if !ok {
			at, ok = l.best(disk, taken, claims)
		}
		if !ok {
			return nil, disk
		}
		chosen[disk], taken[at] = at, true
	}
	if l.reserved == nil {
		l.reserved = map[cloud.DiskID]reservation{}
	}
	for disk, at := range chosen {
		l.reserved[disk] = reservation{at, time.Now().Add(reservationLife), l.reserved[disk].uncertain}
	}
	return chosen, ""
}

// best returns the LUN that is reserved for the disk, or else the longest free.
func (l *lunLedger) best(disk cloud.DiskID, taken map[lun]bool, claims map[lun]map[cloud.DiskID]bool) (best lun, found bool) {
	for at := range lun(maxLUN + 1) {
		switch {
		case taken[at]:
		case len(claims[at]) == 1 && claims[at][disk]:
			return at, true
		case len(claims[at]) == 0 && (!found || l.lastUsed[at] < l.lastUsed[best]):
			best, found = at, true
		}
	}
	return best, found
}

func recordedLUN(slot cloud.PublishContext) (lun, bool) {
	number, ok := readLUN(lookUp(slot, lunKey))
	return lun(number), ok
}

// answered ends a reservation whose write was refused, unless that write or an
// earlier one for the disk may yet take effect.
func (l *lunLedger) answered(disk cloud.DiskID, uncertain bool) {
	if r, ok := l.reserved[disk]; ok && (uncertain || r.uncertain) {
		r.uncertain = true
		l.reserved[disk] = r
		return
	}
	delete(l.reserved, disk)
}
