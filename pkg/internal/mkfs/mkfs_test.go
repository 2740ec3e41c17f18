package mkfs_test

import (
	"strings"
	"testing"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/mkfs"
)

var accepted = []struct {
	kind       mkfs.Type
	text, args string
}{
	{"", "  ", ""},
	{mkfs.Ext4, "-F -m1 -E stride=4 -O ^huge_file,quota\t-Elazy_itable_init=0", "-E stride=4,lazy_itable_init=0 -O ^huge_file,quota -m 1"},
	{mkfs.XFS, "-K -m reflink=0 -d su=64k,sw=2 -L pg-data", "-L pg-data -d su=64k,sw=2 -m reflink=0"},
}

var refusedExt = []string{
	"/dev/sda", "sda", "1000", "-", "--", "-- sda", "-Fsda", "-L", "-L a b", "-L -n", "-L a,b", "-L $(id)", "-L 'a'", "-d etc", "-z undo", "-n", "-S",
	"-U clear", "-J device=sda", "-E offset=1", "-E discard", "-O journal_dev", "-m 1 -m 2", "-L " + strings.Repeat("a", 2000),
}

var refusedXFS = []string{"-d name=sda", "-d file", "-l logdev=sda", "-r rtdev=sda", "-p proto", "-c options=x", "-m uuid=1", "-N", "-d size=1g"}

func TestOptionsAreMergedByFlag(t *testing.T) {
	for _, c := range accepted {
		options, err := mkfs.ParseOptions(c.kind, c.text)
		if got := strings.Join(options.Args(), " "); err != nil || got != c.args {
			t.Errorf("%q gave %q, %v", c.text, got, err)
		}
	}
}

func TestOptionsThatCouldNameAFileOrDefeatTheMarkerAreRefused(t *testing.T) {
	for kind, texts := range map[mkfs.Type][]string{mkfs.Ext4: refusedExt, mkfs.XFS: refusedXFS} {
		for _, text := range texts {
			if _, err := mkfs.ParseOptions(kind, text); cloud.KindOf(err) != cloud.Invalid {
				t.Errorf("%s %.40q gave %v", kind, text, err)
			}
		}
	}
}

func FuzzOptions(f *testing.F) {
	for _, c := range accepted {
		f.Add(c.kind == mkfs.XFS, c.text)
	}
	for _, text := range refusedExt {
		f.Add(false, text)
	}
	for _, text := range refusedXFS {
		f.Add(true, text)
	}
	f.Fuzz(func(t *testing.T, xfs bool, text string) {
		options, _ := mkfs.ParseOptions(map[bool]mkfs.Type{true: mkfs.XFS}[xfs], text)
		for i, arg := range options.Args() {
			isFlag := len(arg) == 2 && arg[0] == '-'
			isValue := arg != "" && arg[0] != '-' && !strings.ContainsAny(arg, "/ \x00")
			if i%2 == 0 && !isFlag || i%2 == 1 && !isValue {
				t.Errorf("%q gave %q", text, options.Args())
			}
		}
	})
}
