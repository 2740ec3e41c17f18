package azure

import (
	"testing"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/resourcemanager/compute/armcompute/v9"
)

func TestOnlyADiskChangeIsWaitedForWithoutBound(t *testing.T) {
	for name, c := range map[string]struct {
		progress              diskProgress
		detaching, conflicted bool
		atFirst, afterAnHour  bool
	}{
		"attach":                  {progress: progressRunning, atFirst: true, afterAnHour: true},
		"detach":                  {detaching: true, atFirst: true, afterAnHour: true},
		"failed detach":           {progress: progressFailed, detaching: true},
		"other update":            {progress: progressDone},
		"other update in the way": {progress: progressDone, conflicted: true, atFirst: true},
		"update of unknown kind":  {progress: progressUnknown, atFirst: true},
	} {
		e := &vmEdit{backend: &backend{}, machine: newMachine(vmPlace{}), vm: reading{
			provisionedAs: "Updating", disks: []listedDisk{{entry: &armcompute.DataDisk{ToBeDetached: &c.detaching}, progress: c.progress}},
		}}
		if atFirst, afterAnHour := e.mustWait(c.conflicted, 0), e.mustWait(c.conflicted, time.Hour); atFirst != c.atFirst || afterAnHour != c.afterAnHour {
			t.Errorf("%s: waits at first: %t, after an hour: %t", name, atFirst, afterAnHour)
		}
	}
}
