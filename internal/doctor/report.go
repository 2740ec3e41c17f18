package doctor

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// reportVersion changes if a field of the JSON goes or changes its meaning.
const reportVersion = 1

// Report is the result of a command. docs/commands.md describes its JSON.
type Report struct {
	Version  int       `json:"version"`
	Cloud    string    `json:"cloud"`
	Driver   string    `json:"driver"`
	Findings []Finding `json:"findings"`
	Skipped  []Skip    `json:"skipped"`

	// Each of the rest is nil unless its command was run.
	Nodes     []NodeRow     `json:"nodes,omitzero"`
	Volumes   []VolumeRow   `json:"volumes,omitzero"`
	Snapshots []SnapshotRow `json:"snapshots,omitzero"`
	Chains    []Chain       `json:"chains,omitzero"`
}

// Finding is one thing that is wrong.
type Finding struct {
	Severity Severity `json:"severity"`
	Check    Check    `json:"check"`
	Object   string   `json:"object"`
	Cause    string   `json:"cause"`
	Fix      string   `json:"fix"`
}

// Severity says whether a finding fails the command.
type Severity string

// A Problem fails the command, and a Note does not.
const (
	Problem Severity = "problem"
	Note    Severity = "note"
)

// Check names a kind of finding, for scripts.
type Check string

// The kinds of finding.
const (
	CheckCloudConfig Check = "cloud-config"
	CheckCloudAccess Check = "cloud-access"
	CheckController  Check = "controller"
	CheckOtherDriver Check = "other-driver"
	CheckSnapshotAPI Check = "snapshot-api"
	CheckNotServed   Check = "not-served"
	CheckClass       Check = "class"
	CheckClaim       Check = "claim"
	CheckProvision   Check = "provision"
	CheckScheduling  Check = "scheduling"
	CheckZone        Check = "zone"
	CheckNode        Check = "node"
	CheckNodePlugin  Check = "node-plugin"
	CheckNodeFull    Check = "node-full"
	CheckNoVM        Check = "no-vm"
	CheckVM          Check = "vm"
	CheckProviderID  Check = "provider-id"
	CheckIdentity    Check = "identity"
	CheckDisk        Check = "disk"
	CheckDiskHeld    Check = "disk-held"
	CheckAttachment  Check = "attachment"
	CheckMount       Check = "mount"
	CheckOrphan      Check = "orphan"
)

// Skip is a part of a command that could not be done.
type Skip struct {
	What string `json:"what"`
	Why  string `json:"why"`
}

// NodeRow is a Node beside its VM.
type NodeRow struct {
	Name       string       `json:"name"`
	NodeID     cloud.NodeID `json:"nodeID"`
	Registered bool         `json:"registered"`
	ProviderID string       `json:"providerID"`
	Addresses  []string     `json:"addresses"`
	Zone       string       `json:"zone"`
	// VM is nil if it was not found or not read.
	VM *VMRow `json:"vm"`
	// Mismatches names the fields of VM that the Node disagrees with.
	Mismatches []string `json:"mismatches"`
}

// VMRow is a VM as the cloud has it.
type VMRow struct {
	ID         cloud.VMID       `json:"id"`
	UUID       cloud.VMUUID     `json:"uuid"`
	Name       string           `json:"name"`
	HostName   string           `json:"hostName"`
	Addresses  []string         `json:"addresses"`
	ProviderID string           `json:"providerID"`
	Power      cloud.PowerState `json:"power"`
	SlotsUsed  int              `json:"slotsUsed"`
	SlotsFree  int              `json:"slotsFree"`
}

// VolumeRow is a disk beside its PersistentVolume. Either may be absent.
type VolumeRow struct {
	Disk             cloud.DiskID `json:"disk"`
	Name             string       `json:"name"`
	PersistentVolume string       `json:"persistentVolume"`
	Claim            string       `json:"claim"`
	Bytes            int64        `json:"bytes"`
	Created          *time.Time   `json:"created"`
	Holders          []Holder     `json:"holders"`
	State            VolumeState  `json:"state"`
}

// VolumeState sums up a VolumeRow.
type VolumeState string

// The states of a volume.
const (
	VolumeOK           VolumeState = "ok"
	VolumeProvisioning VolumeState = "provisioning"
	VolumeOrphan       VolumeState = "orphan"
	VolumeStray        VolumeState = "stray"
	VolumeMissing      VolumeState = "missing"
	VolumeTroubled     VolumeState = "troubled"
	VolumeNotServed    VolumeState = "not-served"
	VolumeUnknown      VolumeState = "unknown"
)

// Holder is a VM that has a disk. Without the cloud, only Node is known.
type Holder struct {
	VM     cloud.VMID `json:"vm"`
	VMName string     `json:"vmName"`
	Node   string     `json:"node"`
	// Stray is true if no VolumeAttachment asks for the disk to be there.
	Stray bool `json:"stray"`
}

// SnapshotRow is a snapshot that nothing refers to.
type SnapshotRow struct {
	ID      cloud.SnapshotID `json:"id"`
	Source  cloud.VolumeID   `json:"source"`
	Bytes   int64            `json:"bytes"`
	Created *time.Time       `json:"created"`
}

// Chain is the way from one claim to its mount, as far as it could be followed.
type Chain struct {
	// Volume is the name that the pod has for it, or else the claim's.
	Volume string `json:"volume"`
	Links  []Link `json:"links"`
}

// Link is one step of a Chain.
type Link struct {
	Link   string    `json:"link"`
	State  LinkState `json:"state"`
	Detail string    `json:"detail"`
}

// LinkState says whether a link holds.
type LinkState string

// The states of a link. A broken one is the last of its chain.
const (
	LinkOK      LinkState = "ok"
	LinkWaiting LinkState = "waiting"
	LinkBroken  LinkState = "broken"
	LinkSkipped LinkState = "skipped"
)

// Problems counts the findings that fail the command.
func (r *Report) Problems() int { return len(problemsOf(r.Findings)) }

func problemsOf(findings []Finding) []Finding {
	return slices.DeleteFunc(slices.Clone(findings), func(f Finding) bool { return f.Severity != Problem })
}

// sort puts problems before notes, and keeps the order of the checks, in which
// causes come before their effects.
func (r *Report) sort() {
	slices.SortStableFunc(r.Findings, func(a, b Finding) int { return cmp.Compare(b.Severity, a.Severity) })
	slices.SortFunc(r.Skipped, func(a, b Skip) int { return cmp.Compare(a.What, b.What) })
}

func problem(check Check, object, cause string, args ...any) Finding {
	return Finding{Severity: Problem, Check: check, Object: object, Cause: fmt.Sprintf(cause, args...)}
}

func (f Finding) fix(format string, args ...any) Finding {
	f.Fix = fmt.Sprintf(format, args...)
	return f
}

// noteIf makes the finding a note if it does no harm.
func (f Finding) noteIf(harmless bool) Finding {
	if harmless {
		f.Severity = Note
	}
	return f
}

// serversRetry is the next step of a server, which is none for the reader of a report.
var serversRetry = regexp.MustCompile(`will be (re)?tried`)

// split parts one of Berth's errors, which end in "; " and the next step.
func split(err error) (cause, step string) {
	cause = err.Error()
	if at := strings.LastIndex(cause, "; "); at >= 0 {
		cause, step = cause[:at], cause[at+2:]
	}
	if serversRetry.MatchString(step) {
		step = ""
	}
	return cause, step
}

func fromError(check Check, object string, err error, otherwise string) Finding {
	cause, step := split(err)
	return Finding{Problem, check, object, cause, cmp.Or(step, otherwise)}
}

func fromCloud(check Check, found []cloud.Finding) []Finding {
	var findings []Finding
	for _, f := range found {
		findings = append(findings, Finding{Problem, check, f.Object, f.Problem, f.Fix})
	}
	return findings
}

// some lists the first few names, and counts the rest.
func some(names []string) string {
	const shown = 5
	if len(names) <= shown {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:shown], ", "), len(names)-shown)
}

func knownTime(t time.Time) *time.Time {
	if t.IsZero() {
		return nil
	}
	return new(t.UTC().Truncate(time.Second))
}
