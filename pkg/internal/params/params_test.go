package params

import (
	"strings"
	"testing"

	"github.com/berth-csi/berth/pkg/cloud"
)

type class struct {
	format string
	shares int64
	burst  bool
}

var table = Table[class]{
	{Name: "diskFormat", Aliases: []string{"format"}, Set: func(c *class, value string) (err error) {
		c.format, err = OneOf(value, "thin", "zeroedthick", "eagerzeroedthick")
		return err
	}},
	{Name: "maxShares", Set: func(c *class, value string) (err error) {
		c.shares, err = Int(value, 1, 15)
		return err
	}},
	{Name: "burst", Set: func(c *class, value string) (err error) {
		c.burst, err = Bool(value)
		return err
	}},
	{Name: "zoned"},
}

func TestCaseAndSpacesChangeNothing(t *testing.T) {
	var got class
	err := table.Parse(cloud.Parameters{" FORMAT": " Thin ", "maxshares": "3", "Burst": "TRUE", "zoned": "x"}, &got)
	if want := (class{"thin", 3, true}); err != nil || got != want {
		t.Fatalf("got %+v, %v", got, err)
	}
}

func TestBadParametersAreRefusedWithTheNearestChoice(t *testing.T) {
	for want, given := range map[string]cloud.Parameters{
		`did you mean "maxShares"? Valid: diskFormat, maxShares`: {"maxshare": "1"},
		`did you mean "zeroedthick"? Valid: thin,`:               {"diskformat": "zeroedthink"},
		"from 1 to 15":     {"maxShares": "16"},
		"different values": {"format": "thin", "diskFormat": "zeroedthick"},
	} {
		err := table.Parse(given, &class{})
		if cloud.KindOf(err) != cloud.Invalid || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want %s", given, err, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("format", "thin")
	f.Add("maxShares", "99999999999999999999")
	f.Add(strings.Repeat("é", 5000), "\x00")
	f.Fuzz(func(t *testing.T, key, value string) {
		err := table.Parse(cloud.Parameters{key: value}, &class{})
		if err != nil && (cloud.KindOf(err) != cloud.Invalid || len(err.Error()) > 1024) {
			t.Fatalf("unclear refusal: %v", err)
		}
	})
}
