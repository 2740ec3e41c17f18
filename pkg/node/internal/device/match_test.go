package device

import (
	"bytes"
	"encoding/hex"
	"slices"
	"testing"
)

// pages maps VPD pages, in hex, to the unit's identifiers.
var pages = map[string][]string{
	"00830014" + "010300106000c29bf1e846b0a92f708982c59e03": {"6000c29bf1e846b0a92f708982c59e03"},
	// A vendor's text, the port's NAA, then the unit's.
	"0083001e" + "020100024142" + "611300085000000000000001" + "010300085000000000000002": {"5000000000000002"},
	// The descriptor runs past the page's own length.
	"00830008" + "010300085000000000000002": nil,
	"00800006" + "010300025000":             nil,
	"0083ffff" + "010300ff50":               nil,
	"00":                                    nil,
}

func TestOnlyWholeIdentifiersOfTheUnitAreRead(t *testing.T) {
	for text, want := range pages {
		page, err := hex.DecodeString(text)
		if got := unitNAAs(page); err != nil || !slices.Equal(got, want) {
			t.Errorf("%s gave %v, %v", text, got, err)
		}
	}
}

func FuzzVPDPage(f *testing.F) {
	for text := range pages {
		page, _ := hex.DecodeString(text)
		f.Add(page)
	}
	f.Fuzz(func(t *testing.T, page []byte) {
		for _, naa := range unitNAAs(page) {
			id, err := hex.DecodeString(naa)
			if err != nil || len(id) == 0 || !bytes.Contains(page, append([]byte{byte(len(id))}, id...)) {
				t.Errorf("%x does not hold %q", page, naa)
			}
		}
	})
}
