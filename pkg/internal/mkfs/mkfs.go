// Package mkfs reads a file system type and a user's mkfs options. It admits only
// options that it knows, so the text can never name a device or a path.
package mkfs

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/internal/params"
)

// Type is a file system that Berth can make.
type Type string

// The types.
const (
	Ext2 Type = "ext2"
	Ext3 Type = "ext3"
	Ext4 Type = "ext4"
	XFS  Type = "xfs"
)

// ParseType ignores letter case, and leaves an empty type empty.
func ParseType(text string) (Type, error) {
	if text = strings.TrimSpace(text); text == "" {
		return "", nil
	}
	found, err := params.OneOf(text, Ext4, Ext3, Ext2, XFS)
	if err != nil {
		return "", cloud.Errorf(cloud.Invalid, "fsType: %w", err)
	}
	return found, nil
}

// Options holds, for each flag, the items of its comma-separated value.
type Options map[string][]string

// Has is true if a flag has an item with that key.
func (o Options) Has(flag, key string) bool {
	return slices.ContainsFunc(o[flag], func(item string) bool { return keyOf(item) == key })
}

// Args gives each flag once, since mke2fs forgets all but the last.
func (o Options) Args() []string {
	var args []string
	for _, flag := range slices.Sorted(maps.Keys(o)) {
		args = append(args, flag, strings.Join(o[flag], ","))
	}
	return args
}

// rule says what a flag takes.
type rule struct {
	// bare flags take no value. Berth passes them anyway.
	bare bool
	// keys are the items that the flag admits. With none it takes one word, or a list of features.
	keys     []string
	features bool
}

// Discarding is left out of both tables: it would erase the marker of a format in progress.
var extRules = map[string]rule{
	"-F": {bare: true}, "-q": {bare: true},
	"-b": {}, "-C": {}, "-e": {}, "-g": {}, "-G": {}, "-i": {}, "-I": {}, "-L": {}, "-m": {}, "-N": {}, "-T": {},
	"-O": {features: true},
	"-J": {keys: []string{"size", "fast_commit_size"}},
	"-E": {keys: []string{"encoding", "lazy_itable_init", "lazy_journal_init", "nodiscard", "num_backup_sb",
		"packed_meta_blocks", "quotatype", "resize", "root_owner", "stride", "stripe_width", "stripe-width"}},
}

var xfsRules = map[string]rule{
	"-f": {bare: true}, "-K": {bare: true}, "-q": {bare: true},
	"-L": {},
	"-b": {keys: []string{"size"}},
	"-d": {keys: []string{"agcount", "agsize", "cowextsize", "extszinherit", "noalign", "su", "sunit", "sw", "swidth"}},
	"-i": {keys: []string{"align", "exchange", "maxpct", "nrext64", "perblock", "projid32bit", "size", "sparse"}},
	"-l": {keys: []string{"lazy-count", "size", "su", "sunit", "version"}},
	"-m": {keys: []string{"bigtime", "crc", "finobt", "inobtcount", "metadir", "reflink", "rmapbt"}},
	"-n": {keys: []string{"ftype", "parent", "size"}},
	"-s": {keys: []string{"size"}},
}

const maxOptionBytes = 1024

var itemPattern = regexp.MustCompile(`^\^?\w[\w.-]*(=\w[\w.:-]*)?$`)

// ParseOptions reads options for one type, or for ext4 if that is empty. Its errors are Invalid.
func ParseOptions(kind Type, text string) (Options, error) {
	if len(text) > maxOptionBytes {
		return nil, cloud.Errorf(cloud.Invalid, "mkfsOptions has %d bytes; use at most %d", len(text), maxOptionBytes)
	}
	rules := extRules
	if kind == XFS {
		rules = xfsRules
	}
	options := Options{}
	for words := strings.Fields(text); len(words) > 0; words = words[1:] {
		cut := min(2, len(words[0]))
		flag, value := words[0][:cut], words[0][cut:]
		allowed, known := rules[flag]
		if !known || allowed.bare && value != "" {
			return nil, cloud.Errorf(cloud.Invalid, "mkfsOptions: %.64q is not allowed for this file system; use %s",
				words[0], strings.Join(slices.Sorted(maps.Keys(rules)), ", "))
		}
		if allowed.bare {
			continue
		}
		if value == "" && len(words) > 1 {
			words = words[1:]
			value = words[0]
		}
		options[flag] = append(options[flag], strings.Split(value, ",")...)
		if err := allowed.check(flag, options[flag]); err != nil {
			return nil, err
		}
	}
	return options, nil
}

func (r rule) check(flag string, items []string) error {
	if r.keys == nil && !r.features && len(items) > 1 {
		return cloud.Errorf(cloud.Invalid, "mkfsOptions: %s takes one value; remove the others", flag)
	}
	for _, item := range items {
		switch {
		case !itemPattern.MatchString(item):
			return cloud.Errorf(cloud.Invalid, "mkfsOptions: %s needs a word or key=value, without quotes or slashes, not %.64q", flag, item)
		case r.keys != nil && !slices.Contains(r.keys, keyOf(item)):
			return cloud.Errorf(cloud.Invalid, "mkfsOptions: %s %.64q is not allowed; use %s", flag, item, strings.Join(r.keys, ", "))
		case r.features && strings.EqualFold(item, "journal_dev"):
			return cloud.Errorf(cloud.Invalid, "mkfsOptions: %s %s makes no file system; remove it", flag, item)
		}
	}
	return nil
}

func keyOf(item string) string {
	key, _, _ := strings.Cut(item, "=")
	return key
}
