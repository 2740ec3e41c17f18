package controller

import (
	"testing"

	"github.com/berth-csi/berth/pkg/cloud"
)

func TestDeletedDiskLeavesNoSlotOnRecord(t *testing.T) {
	var slots slotRecords
	gone, running := cloud.VMRef{ID: "gone"}, cloud.VMRef{ID: "running"}
	slots.add(gone, "deleted", cloud.PublishContext{"LUN": "0"})
	slots.add(running, "kept", cloud.PublishContext{"LUN": "0"})
	slots.removeDeleted("deleted")
	if len(slots.handedOut) != 1 || len(slots.handedOut[running]) != 1 {
		t.Fatalf("on record: %v", slots.handedOut)
	}
}
