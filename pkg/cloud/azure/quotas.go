package azure

import (
	"net/http"
	"strconv"
	"strings"
	"time"
)

func perMinute(capacity, refill, reserve float64) *limit {
	return &limit{capacity, time.Duration(float64(time.Minute) / refill), reserve}
}

// The buckets of one VM or operation.
var (
	vmWriteLimit = perMinute(12, 4, 1)
	vmReadLimit  = perMinute(36, 12, 1)
	pollLimit    = perMinute(45, 15, 0)
)

// The buckets of a subscription: ARM's own, then Compute's.
var (
	armReads   = perMinute(250, 1500, 20)
	armWrites  = perMinute(200, 600, 10)
	armDeletes = perMinute(200, 600, 10)

	vmActions       = perMinute(1500, 500, 20)
	vmUpdates       = perMinute(1500, 500, 20)
	vmReads         = perMinute(24000, 8000, 20)
	instanceReads   = perMinute(6000, 2000, 20)
	vmLists         = perMinute(900, 300, 10)
	scaleSetLists   = perMinute(1080, 360, 10)
	vmPolls         = perMinute(15000, 5000, 20)
	diskWrites      = perMinute(3000, 830, 20)
	diskDeletes     = perMinute(3000, 800, 20)
	diskReads       = perMinute(15000, 4000, 20)
	diskLists       = perMinute(240, 64, 4)
	diskPolls       = perMinute(50000, 13000, 20)
	armCountHeaders = map[*limit]string{armReads: "reads", armWrites: "writes", armDeletes: "deletes"}
)

// apiFamily says which of the config's API versions applies to a call.
type apiFamily int

const (
	fixedAPI apiFamily = iota
	diskAPI
	vmAPI
)

// callKind is one kind of call to ARM.
type callKind struct {
	// name is the call's label in metrics.
	name         string
	api          apiFamily
	arm, compute *limit
}

var (
	getDiskCall        = callKind{"get disk", diskAPI, armReads, diskReads}
	listDisksCall      = callKind{"list disks", diskAPI, armReads, diskLists}
	createDiskCall     = callKind{"create disk", diskAPI, armWrites, diskWrites}
	updateDiskCall     = callKind{"update disk", diskAPI, armWrites, diskWrites}
	deleteDiskCall     = callKind{"delete disk", diskAPI, armDeletes, diskDeletes}
	getSnapshotCall    = callKind{"get snapshot", diskAPI, armReads, diskReads}
	listSnapshotsCall  = callKind{"list snapshots", diskAPI, armReads, diskLists}
	createSnapshotCall = callKind{"create snapshot", diskAPI, armWrites, diskWrites}
	deleteSnapshotCall = callKind{"delete snapshot", diskAPI, armDeletes, diskDeletes}
	pollDiskCall       = callKind{"poll disk operation", fixedAPI, armReads, diskPolls}

	getVMCall         = callKind{"get VM", vmAPI, armReads, vmReads}
	getInstanceCall   = callKind{"get VM", vmAPI, armReads, instanceReads}
	listVMsCall       = callKind{"list VMs", vmAPI, armReads, vmLists}
	listScaleSetsCall = callKind{"list scale sets", vmAPI, armReads, scaleSetLists}
	attachDetachCall  = callKind{"attach and detach", vmAPI, armWrites, vmActions}
	updateVMCall      = callKind{"update VM", vmAPI, armWrites, vmUpdates}
	pollVMCall        = callKind{"poll VM operation", fixedAPI, armReads, vmPolls}

	listSKUsCall        = callKind{"list SKUs", fixedAPI, armReads, nil}
	listPermissionsCall = callKind{"list permissions", fixedAPI, armReads, nil}
	getLinkedCall       = callKind{"get linked resource", diskAPI, armReads, diskReads}
)

func (k callKind) writes() bool { return k.arm != armReads }

// counts is what a reply says is left in each bucket, or -1.
type counts struct {
	own, compute, arm int
}

func countsIn(header http.Header, arm *limit) counts {
	found := counts{-1, -1, -1}
	lowest := func(count *int, text string) {
		if left, err := strconv.Atoi(strings.TrimSpace(text)); err == nil && left >= 0 && (*count < 0 || left < *count) {
			*count = left
		}
	}
	for _, scope := range []string{"", "global-"} {
		lowest(&found.arm, header.Get("x-ms-ratelimit-remaining-subscription-"+scope+armCountHeaders[arm]))
	}
	for pair := range strings.SplitSeq(strings.Join(header.Values("x-ms-ratelimit-remaining-resource"), ","), ",") {
		if policy, left, _ := strings.Cut(pair, ";"); strings.HasSuffix(policy, "Resource") {
			lowest(&found.own, left)
		} else {
			lowest(&found.compute, left)
		}
	}
	return found
}
