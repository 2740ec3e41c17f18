// Package nodefacts is the Node annotation through which the controller tells a
// node plugin what it cannot see without cloud credentials.
//
// The node plugin registers first, with what it knows. The controller reads the
// ID from CSINode and writes the annotation. The node plugin then registers
// again, and the controller lifts the start-up taint once CSINode agrees.
package nodefacts

import (
	"encoding/json"

	"github.com/berth-csi/berth/pkg/cloud"
)

const formatVersion = 1

// Facts are true of one VM. A node ignores those of another, since a Node object
// can outlive its VM.
type Facts struct {
	VMUUID   cloud.VMUUID   `json:"vmUUID"`
	NodeID   cloud.NodeID   `json:"nodeID"`
	Topology cloud.Topology `json:"topology,omitempty"`
	// Limit is how many of the driver's volumes the VM can hold, and at least 1.
	Limit int64 `json:"limit"`
}

type stored struct {
	Version int `json:"version"`
	Facts
}

// Annotation is the key that holds the facts.
func Annotation(driver string) string { return driver + "/berth-node-facts" }

// StartupTaint is the key of the taint that keeps pods off a node until the
// driver is ready there.
func StartupTaint(driver string) string { return driver + "/agent-not-ready" }

// Encode returns the annotation's value.
func (f Facts) Encode() string {
	text, _ := json.Marshal(stored{formatVersion, f}) // Strings and numbers always marshal.
	return string(text)
}

// Read returns the facts in a Node's annotations, if they are there and sound.
func Read(annotations map[string]string, driver string) (Facts, bool) {
	var value stored
	err := json.Unmarshal([]byte(annotations[Annotation(driver)]), &value)
	if err != nil || value.Version != formatVersion || value.Limit < 1 {
		return Facts{}, false
	}
	return value.Facts, true
}
