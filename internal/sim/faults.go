package sim

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"
)

// FaultKind is a way in which a call goes wrong.
type FaultKind string

// The kinds of fault. A cloud that lacks one shows its nearest equivalent.
const (
	// Refuse turns the call away for lack of a right.
	Refuse FaultKind = "refuse"
	// Throttle turns the call away for its rate, with Delay as the hint if set.
	Throttle FaultKind = "throttle"
	// ServerError answers 5xx, and does nothing.
	ServerError FaultKind = "server error"
	// FailInOperation accepts a write, whose operation then fails.
	FailInOperation FaultKind = "fail in operation"
	// LoseReply does the work, and drops the connection.
	LoseReply FaultKind = "lose reply"
	// Preempt reports a write as cancelled, whether or not it took effect.
	Preempt FaultKind = "preempt"
	// Delay holds the call for Delay, then serves it.
	Delay FaultKind = "delay"
	// SlowOperation accepts a write, whose operation then takes Delay longer.
	SlowOperation FaultKind = "slow operation"
	// StaleRead answers a read that the real cloud caches from an earlier state.
	StaleRead FaultKind = "stale read"
	// EmptyPage answers a list with a page that is empty but not the last.
	EmptyPage FaultKind = "empty page"
	// ExpireLogin ends the caller's token or session before the call.
	ExpireLogin FaultKind = "expire login"
)

// Fault makes matching calls go wrong.
type Fault struct {
	Kind FaultKind
	// Operation limits the fault to one operation.
	Operation Operation
	// Target limits the fault to calls that name this VMID or DiskID.
	Target string
	// Times limits how often the fault strikes.
	Times int
	// Chance is the probability that a matching call is struck. Zero means always.
	Chance float64
	Delay  time.Duration
}

// Faults is the set of faults in force.
type Faults struct {
	mu     sync.Mutex
	random *rand.Rand
	active []*Fault
	struck map[FaultKind]int
}

// NewFaults returns an empty set, whose chances follow the seed.
func NewFaults(seed uint64) *Faults {
	return &Faults{random: rand.New(rand.NewPCG(seed, 0)), struck: map[FaultKind]int{}}
}

// Inject puts a fault in force, until it is used up or removed.
func (f *Faults) Inject(fault Fault) (remove func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.active = append(f.active, &fault)
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.remove(&fault)
	}
}

// Clear removes every fault.
func (f *Faults) Clear() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.active = nil
}

// Struck says how often faults of a kind have struck.
func (f *Faults) Struck(kind FaultKind) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.struck[kind]
}

// Strike returns the fault for one call, if any. A simulator asks once per call,
// with the IDs of the VM and disks that the call names.
func (f *Faults) Strike(operation Operation, targets ...string) (Fault, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, fault := range f.active {
		if !fault.matches(operation, targets) || (fault.Chance > 0 && f.random.Float64() >= fault.Chance) {
			continue
		}
		f.struck[fault.Kind]++
		if fault.Times > 0 {
			if fault.Times--; fault.Times == 0 {
				f.remove(fault)
			}
		}
		return *fault, true
	}
	return Fault{}, false
}

func (f *Faults) remove(fault *Fault) {
	f.active = slices.DeleteFunc(f.active, func(other *Fault) bool { return other == fault })
}

func (f *Fault) matches(operation Operation, targets []string) bool {
	isTarget := func(target string) bool { return strings.EqualFold(target, f.Target) }
	return f.Kind.canStrike(operation) &&
		(f.Operation == "" || f.Operation == operation) &&
		(f.Target == "" || slices.ContainsFunc(targets, isTarget))
}

func (k FaultKind) canStrike(operation Operation) bool {
	switch k {
	case FailInOperation, Preempt, SlowOperation:
		return operation.IsWrite()
	case StaleRead:
		return operation == ReadVM || operation == ReadDisk || operation == List
	case EmptyPage:
		return operation == List
	case ExpireLogin:
		return operation != Login
	default:
		return true
	}
}
