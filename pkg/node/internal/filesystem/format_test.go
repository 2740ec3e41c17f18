package filesystem

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/berth-csi/berth/pkg/internal/mkfs"
)

func TestXFSFeaturesArePinnedAsFarAsMkfsKnowsThem(t *testing.T) {
	for usage, want := range map[string]string{
		"[-m crc=0|1,rmapbt=0|1,bigtime=0|1]": "-m bigtime=1,uuid=ID,rmapbt=0",
		"[-m rmapbt=0|1,inobtcount=0|1,bigtime=0|1,metadir=0|1] [-i nrext64=0|1,exchange=0|1] [-n parent=0|1]": "-i nrext64=0,exchange=0 " +
			"-m bigtime=1,uuid=ID,inobtcount=0,rmapbt=0,metadir=0 -n parent=0",
	} {
		args := strings.Join(xfsArgs(usage, uuid.Nil, mkfs.Options{"-m": {"bigtime=1"}}), " ")
		if got := strings.Replace(args, uuid.Nil.String(), "ID", 1); got != "-q -f -K "+want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func FuzzPlacesLieOnTheDevice(f *testing.F) {
	for _, bytes := range []int64{mib, mib + 512, 300 * mib, 2047 * mib, 1 << 30, 32767 << 30, 64 << 40} {
		f.Add(bytes / 512)
	}
	f.Fuzz(func(t *testing.T, sectors int64) {
		if sectors < mib/512 || sectors > 1<<40 {
			return
		}
		bytes := sectors * 512
		for _, part := range slices.Concat(telltales(bytes), markerPlaces(bytes)) {
			if part.offset < 0 || part.offset%4096 != 0 || part.length <= 0 || part.offset+part.length > bytes {
				t.Errorf("%+v is not on a device of %d bytes", part, bytes)
			}
		}
		if first := markerPlaces(bytes)[0]; !slices.Contains(markerPlaces(16*bytes), first) || first.offset+256*kib < bytes/5*4 {
			t.Errorf("the marker at %d of %d is too low, or is lost when the device grows", first.offset, bytes)
		}
	})
}
