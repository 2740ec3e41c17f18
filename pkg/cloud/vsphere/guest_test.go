package vsphere

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	simguest "github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	guestSerial = "VMware-42 1c 7e 09 5a 33 b1 d4-8e 60 2f 91 c7 0a 44 5b"
	guestUUID   = "421c7e09-5a33-b1d4-8e60-2f91c70a445b"
)

func identifyGuest(t *testing.T, root string) (cloud.GuestInfo, error) {
	inside, err := NewGuest(GuestOptions{HostRoot: root})
	if err != nil {
		t.Fatal(err)
	}
	return inside.Identify(t.Context())
}

func TestNodeIDIsTheSerialOrElseTheProductUUID(t *testing.T) {
	const other = "8fcf0b42-f2a2-54d1-329b-575d9bc5e19c"
	for _, c := range []struct {
		serial, product string
		want            cloud.NodeID
	}{
		{guestSerial, other, guestUUID},
		{"Not Specified", strings.ToUpper(other), other},
		{guestSerial[:30], other, other},
		{"", "00000000-0000-0000-0000-000000000000", ""},
		{"", "", ""},
	} {
		root := t.TempDir()
		dir := filepath.Join(root, "sys/class/dmi/id")
		if err := os.MkdirAll(dir, 0o750); err != nil {
			t.Fatal(err)
		}
		for name, text := range map[string]string{"product_serial": c.serial, "product_uuid": c.product} {
			if err := os.WriteFile(filepath.Join(dir, name), []byte(text+"\n"), 0o600); err != nil {
				t.Fatal(err)
			}
		}
		if info, err := identifyGuest(t, root); info.NodeID != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%+v gave %q, %v", c, info.NodeID, err)
		}
	}
}

func TestSwappedProductUUIDIsOneOfTheSpellingsThatFindTheVM(t *testing.T) {
	vm, err := simguest.New(simguest.Options{Root: t.TempDir(), Kind: simguest.VSphere, UUID: guestUUID})
	if err != nil {
		t.Fatal(err)
	}
	defer vm.Close()
	if err := vm.SwapUUID(); err != nil {
		t.Fatal(err)
	}
	if info, err := identifyGuest(t, vm.Root()); err != nil || swapUUID(info.UUID) != guestUUID {
		t.Errorf("got %q, %v", info.UUID, err)
	}
}

func FuzzSerial(f *testing.F) {
	for _, seed := range []string{guestSerial, guestSerial + " 00", "VMware-", "VMware-" + guestUUID, guestUUID, "VMware-" + strings.Repeat("00 ", 16)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, serial string) {
		id, ok := uuidInSerial(serial)
		digits := strings.ReplaceAll(string(id), "-", "")
		if plain := strings.Join(strings.Fields(strings.ToLower(strings.ReplaceAll(serial, "-", ""))), ""); ok && (len(id) != 36 || plain != "vmware"+digits) {
			t.Errorf("%q gave %q", serial, id)
		}
	})
}
