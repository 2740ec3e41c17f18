package cases

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
)

// The first answer may not have reached the sidecar, which stops at a final code.
func TestRefusedRetryOfACreateThatWorkedGivesNoFinalCode(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		snapshot := &csi.CreateSnapshotRequest{Name: "taken", SourceVolumeId: string(l.create("made").ID)}
		_, err := l.CreateSnapshot(l.ctx, snapshot)
		must(t, err)

		l.cloud.Faults().Inject(sim.Fault{Kind: sim.Refuse, Operation: sim.ReadDisk})
		_, err = l.Create(l.ctx, rig.Claim("made"))
		wantError(t, err, codes.Unavailable)
		_, err = l.CreateSnapshot(l.ctx, snapshot)
		wantError(t, err, codes.Unavailable)
		snapshot.Name = "never taken"
		_, err = l.CreateSnapshot(l.ctx, snapshot)
		wantError(t, err, codes.PermissionDenied)
	})
}

func TestNewDiskWhoseTagsCannotBeReadIsNotTakenForAnother(t *testing.T) {
	t.Parallel()
	l := newLab(t, clouds.VSphere(), sim.Options{})
	l.cloud.Faults().Inject(sim.Fault{Kind: sim.ServerError, Operation: sim.ReadDisk, Times: 1})
	l.cloud.Faults().Inject(sim.Fault{Kind: sim.ServerError, Operation: sim.UpdateDisk, Times: 1})
	l.create("new")
	l.wantDisks(1)
	if struck := l.cloud.Faults().Struck(sim.ServerError); struck != 2 {
		t.Fatalf("%d faults struck, want both", struck)
	}
}
