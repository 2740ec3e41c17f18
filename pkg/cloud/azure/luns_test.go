package azure

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"testing"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"
	"pgregory.net/rapid"

	"github.com/berth-csi/berth/pkg/cloud"
)

// lunModel is a VM as the ledger's rules describe it.
type lunModel struct {
	ledger                        lunLedger
	attached, recorded, uncertain map[cloud.DiskID]lun
	// freed lists the LUNs that have been used, the longest free first.
	freed []lun
}

func (m *lunModel) listed() (disks []listedDisk) {
	for id, at := range m.attached {
		disks = append(disks, listedDisk{id: id, entry: &armcompute.DataDisk{Lun: new(int32(at))}})
	}
	return disks
}

// open is true of a LUN that the disk may get.
func (m *lunModel) open(at lun, disk cloud.DiskID) bool {
	for _, claims := range []map[cloud.DiskID]lun{m.attached, m.recorded, m.uncertain} {
		for other, claimed := range claims {
			if claimed == at && other != disk {
				return false
			}
		}
	}
	return true
}

func (m *lunModel) expect(disk cloud.DiskID) (want lun, found bool) {
	for _, own := range []map[cloud.DiskID]lun{m.recorded, m.uncertain} {
		if at, has := own[disk]; has && m.open(at, disk) {
			return at, true
		}
	}
	for at := range lun(maxLUN + 1) {
		if m.open(at, disk) && (!found || slices.Index(m.freed, at) < slices.Index(m.freed, want)) {
			want, found = at, true
		}
	}
	return want, found
}

func (m *lunModel) attach(t *rapid.T, disk cloud.DiskID) {
	records := map[cloud.DiskID]cloud.PublishContext{}
	for id, at := range m.recorded {
		records[id] = cloud.PublishContext{lunKey: strconv.Itoa(int(at))}
	}
	want, possible := m.expect(disk)
	chosen, unplaced := m.ledger.assign([]cloud.DiskID{disk}, m.listed(), records)
	if possible != (unplaced == "") || chosen[disk] != want {
		t.Fatalf("disk %s got %v, want LUN %d (possible: %t)", disk, chosen, want, possible)
	}
	_, wasUncertain := m.uncertain[disk]
	switch outcome := rapid.IntRange(0, 5).Draw(t, "outcome"); {
	case !possible:
	case outcome < 2:
		m.ledger.answered(disk, outcome == 0)
		if outcome == 0 || wasUncertain {
			m.uncertain[disk] = want
		}
	default:
		m.attached[disk] = want
		delete(m.uncertain, disk)
	}
}

func TestLUNsFollowTheirRulesThroughAnyHistory(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &lunModel{attached: map[cloud.DiskID]lun{}, recorded: map[cloud.DiskID]lun{}, uncertain: map[cloud.DiskID]lun{}}
		// Foreign disks leave so few LUNs that they come round again.
		for at := lun(rapid.IntRange(3, 8).Draw(t, "LUNs left")); at <= maxLUN; at++ {
			m.attached[cloud.DiskID(fmt.Sprint("foreign", at))] = at
		}
		for range 60 {
			disk := cloud.DiskID(fmt.Sprint("disk", rapid.IntRange(0, 6).Draw(t, "disk")))
			at, isAttached := m.attached[disk]
			switch step := rapid.IntRange(0, 5).Draw(t, "step"); {
			case step == 0:
				m.recorded[disk] = lun(rapid.IntRange(0, 7).Draw(t, "recorded LUN"))
			case step == 1:
				delete(m.recorded, disk)
			case isAttached:
				delete(m.attached, disk)
				m.freed = append(slices.DeleteFunc(m.freed, func(other lun) bool { return other == at }), at)
			default:
				m.attach(t, disk)
			}
			m.ledger.observe(m.listed())
		}
	})
}

func TestBatchGetsDistinctLUNsThatNobodyElseClaims(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ids := rapid.Map(rapid.IntRange(0, 80), func(n int) cloud.DiskID { return cloud.DiskID(strconv.Itoa(n)) })
		batch := rapid.SliceOfNDistinct(ids, 1, 32, rapid.ID).Draw(t, "batch")
		recorded := rapid.MapOfN(ids, rapid.Map(rapid.IntRange(-1, 70), func(n int) cloud.PublishContext {
			return cloud.PublishContext{lunKey: strconv.Itoa(n)}
		}), 0, 30).Draw(t, "recorded")
		chosen, _ := new(lunLedger).assign(batch, nil, recorded)
		if distinct := slices.Compact(slices.Sorted(maps.Values(chosen))); len(distinct) != len(batch) {
			t.Fatalf("%d disks got LUNs %v", len(batch), distinct)
		}
		for disk, at := range chosen {
			for other, slot := range recorded {
				if other != disk && slot[lunKey] == strconv.Itoa(int(at)) {
					t.Fatalf("disk %s got LUN %d, which is on record for %s", disk, at, other)
				}
			}
		}
	})
}
