package vsphere

import (
	"regexp"
	"strings"
)

// The metadata of a disk that Berth made. These keys are stored for good.
const (
	// tagRequest is a digest of what was asked for, and marks the disk as Berth's.
	tagRequest = "berth.v1.request"
	// tagCluster is left out if the cluster has no ID.
	tagCluster = "berth.v1.cluster"
)

// maxNameBytes leaves room for the mark of an unfinished copy in vSphere's 80.
const maxNameBytes = 56

// unfinishedMark is in the name of a copy until it has its size, tags and flags.
// A restore cannot be given metadata, so the name must say whose the copy is.
const unfinishedMark = "+berth-"

var notPlain = regexp.MustCompile(`[^A-Za-z0-9._-]`)

// diskName is the name in vCenter for a requested name, the same on every retry.
func diskName(requested string) string {
	plain := notPlain.ReplaceAllString(requested, "_")
	if plain == requested && plain != "" && len(plain) <= maxNameBytes {
		return plain
	}
	suffix := "-" + digest(requested)
	return plain[:min(len(plain), maxNameBytes-len(suffix))] + suffix
}

func (b *backend) unfinishedName(name string) string {
	return name + unfinishedMark + digest(string(b.cluster))
}

func isUnfinished(name string) bool { return strings.Contains(name, unfinishedMark) }

// finalName is the name that a disk has or, if it is unfinished, will have.
func finalName(name string) string {
	final, _, _ := strings.Cut(name, unfinishedMark)
	return final
}

// ownName returns a disk's final name, and whether it was made for this cluster.
// An unfinished copy may still have the tags of its source.
func (b *backend) ownName(d disk) (name string, ours bool) {
	name = finalName(d.name)
	if isUnfinished(d.name) {
		return name, d.name == b.unfinishedName(name)
	}
	return name, d.tags[tagRequest] != "" && d.tags[tagCluster] == string(b.cluster)
}

// snapshotDescription is all that a snapshot can carry: "berth.v1 <name> <cluster>".
func (b *backend) snapshotDescription(name string) string {
	if b.cluster == "" {
		return snapshotMark + name
	}
	return snapshotMark + name + " " + string(b.cluster)
}

const snapshotMark = "berth.v1 "

func parseSnapshotDescription(description string) (name, cluster string, isBerths bool) {
	rest, isBerths := strings.CutPrefix(description, snapshotMark)
	if !isBerths {
		return description, "", false
	}
	name, cluster, _ = strings.Cut(rest, " ")
	return name, cluster, true
}
