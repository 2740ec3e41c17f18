package azure

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"maps"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Berth's own tags.
const (
	clusterTag = "berth-cluster"
	// requestTag holds the CSI name, which a disk's own name need not tell.
	requestTag = "berth-request"
	// stagingTag marks a snapshot that exists only to be copied to another region.
	stagingTag = "berth-staging"
)

// The official driver's tags.
const (
	creatorTag     = "k8s-azure-created-by"
	creatorValue   = "kubernetes-azure-dd"
	createdForTag  = "kubernetes.io-created-for-"
	acceleratorTag = "writeacceleratorenabled"
	sourceTag      = "source_volume_id"
)

// Azure's limits. Room is kept for the tags above.
const (
	maxUserTags      = 42
	maxTagKey        = 512
	maxTagValue      = 256
	maxResourceName  = 80
	stagingPrefix    = "local_"
	reservedTagChars = `<>%&?\/`
)

// tagSet is a resource's tags. Azure ignores the letter case of their keys.
type tagSet map[string]string

func tagsOf(tags map[string]*string) tagSet {
	set := make(tagSet, len(tags))
	for key, text := range tags {
		set[key] = value(text)
	}
	return set
}

func (t tagSet) get(key string) string { return lookUp(t, key) }

// set ignores an empty value.
func (t tagSet) set(key, text string) {
	if text != "" {
		replaceKey(t, key, text)
	}
}

// replaceKey sets a key, and removes its other spellings.
func replaceKey(in map[string]string, key, text string) {
	maps.DeleteFunc(in, func(written, _ string) bool { return strings.EqualFold(strings.TrimSpace(written), key) })
	in[key] = text
}

func (t tagSet) forSDK() map[string]*string {
	tags := make(map[string]*string, len(t))
	for key, text := range t {
		tags[key] = &text
	}
	return tags
}

// userTags parses "k=v,k=v".
func (p placing) userTags(templates *strings.Replacer) (tagSet, error) {
	tags := tagSet{}
	for pair := range strings.SplitSeq(p.tags, cmp.Or(p.tagDelimiter, ",")) {
		key, text, found := strings.Cut(pair, "=")
		key, text = strings.TrimSpace(key), templates.Replace(strings.TrimSpace(text))
		switch {
		case key == "" && !found:
			continue
		case key == "" || !found:
			return nil, fmt.Errorf("parameter tags: %.64q is not of the form key=value; if a value holds a comma, set tagValueDelimiter", pair)
		case strings.ContainsAny(key, reservedTagChars) || utf8.RuneCountInString(key) > maxTagKey:
			return nil, fmt.Errorf("parameter tags: key %.64q must have at most %d characters and none of %s", key, maxTagKey, reservedTagChars)
		case strings.HasPrefix(strings.ToLower(key), "berth-"):
			return nil, fmt.Errorf("parameter tags: keys that start with berth- are Berth's own; rename %.64q", key)
		case utf8.RuneCountInString(text) > maxTagValue:
			return nil, fmt.Errorf("parameter tags: the value of %.64q has more than %d characters; shorten it", key, maxTagValue)
		case len(tags) == maxUserTags:
			return nil, fmt.Errorf("parameter tags: there is room for %d; remove some", maxUserTags)
		}
		replaceKey(tags, key, text)
	}
	return tags, nil
}

// newTags returns the tags that new disks and snapshots have in common.
func (b *backend) newTags(class placing, templates *strings.Replacer, request string) (tagSet, error) {
	tags, err := class.userTags(templates)
	if err != nil {
		return nil, cloud.Errorf(cloud.Invalid, "%w", err)
	}
	tags.set(creatorTag, creatorValue)
	tags.set(clusterTag, string(b.cluster))
	tags.set(requestTag, resourceName(request, maxResourceName))
	return tags, nil
}

// madeFor is true of a resource that this cluster made for that request. One that
// the official driver began before a take-over counts if it bears the request's
// own name, which holds a UID.
func (b *backend) madeFor(request string, id resourceID, tags tagSet) bool {
	if tags.get(requestTag) == "" {
		return tags.get(creatorTag) == creatorValue && tags.get(clusterTag) == "" && id.name == request
	}
	return tags.get(requestTag) == resourceName(request, maxResourceName) && tags.get(clusterTag) == string(b.cluster)
}

// owns is true of what was made for this cluster, or with no cluster set, for none.
func (b *backend) owns(tags tagSet) bool {
	return tags.get(clusterTag) == string(b.cluster) && (b.cluster != "" || tags.get(requestTag) != "")
}

func takenError(id resourceID, tags tagSet) error {
	owner := "it was not made for this request"
	if cluster := tags.get(clusterTag); cluster != "" {
		owner = fmt.Sprintf("it was made for request %s of cluster %s", tags.get(requestTag), cluster)
	}
	return cloud.Errorf(cloud.AlreadyExists, "%s exists, and %s; choose another name or resource group, or use it through a static object", id, owner)
}

var (
	validNewName = regexp.MustCompile(`^[A-Za-z0-9]([-\w.]*\w)?$`)
	notInName    = regexp.MustCompile(`[^-\w.]+`)
)

// resourceName returns a name that Azure takes. One that has to be changed gets a
// digest of the whole, so that it is the same on every retry and stays unique.
func resourceName(wanted string, longest int) string {
	if len(wanted) <= longest && validNewName.MatchString(wanted) {
		return wanted
	}
	digest := sha256.Sum256([]byte(wanted))
	suffix := fmt.Sprintf("-%x", digest[:10])
	stem := cmp.Or(strings.TrimLeft(notInName.ReplaceAllString(wanted, "-"), "-_."), "berth")
	return stem[:min(len(stem), longest-len(suffix))] + suffix
}
