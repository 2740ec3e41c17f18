package node_test

import (
	"errors"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/berth-csi/berth/internal/sim/guest"
)

func TestNoErrorIsFinalWhileTheVolumeStaysMounted(t *testing.T) {
	onGuests(t, func(r *rig) {
		v, twin := r.volume("a", "").withData().attach(0), r.volume("twin", "")
		r.must(errors.Join(v.stage(), v.publish("pod")))
		twin.serial = v.serial
		twin.attach(1)
		r.refused(v.stage(), codes.Unavailable, "all claim")
		r.refused(v.publish("pod"), codes.Unavailable, "all claim")
		r.refused(v.publish("other"), codes.FailedPrecondition, "all claim")
		r.must(errors.Join(v.unpublish("pod"), v.unstage()))
		r.refused(v.stage(), codes.FailedPrecondition, "all claim")
	}, guest.VSphere)
}
