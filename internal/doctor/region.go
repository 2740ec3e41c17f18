package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	scheduling "k8s.io/component-helpers/scheduling/corev1"

	"github.com/berth-csi/berth/pkg/cloud"
)

// region is the set of nodes on which a volume can be used.
type region struct {
	// owner is the object that sets the bounds.
	owner string
	// terms are alternatives. None means everywhere.
	terms []corev1.NodeSelectorTerm
}

func regionOfClass(owner string, class *storagev1.StorageClass) region {
	r := region{owner: owner}
	for _, allowed := range class.AllowedTopologies {
		var term corev1.NodeSelectorTerm
		for _, label := range allowed.MatchLabelExpressions {
			term.MatchExpressions = append(term.MatchExpressions, isIn(label.Key, label.Values...))
		}
		r.terms = append(r.terms, term)
	}
	return r
}

func regionOfVolume(owner string, spec *corev1.PersistentVolumeSpec) region {
	if spec.NodeAffinity == nil || spec.NodeAffinity.Required == nil {
		return region{owner: owner}
	}
	return region{owner, spec.NodeAffinity.Required.NodeSelectorTerms}
}

func regionOfDisk(disk cloud.Volume) region {
	r := region{owner: "disk " + disk.Name}
	for _, place := range disk.Reach {
		var term corev1.NodeSelectorTerm
		for _, key := range slices.Sorted(maps.Keys(place)) {
			term.MatchExpressions = append(term.MatchExpressions, isIn(key, place[key]))
		}
		r.terms = append(r.terms, term)
	}
	return r
}

func isIn(key string, values ...string) corev1.NodeSelectorRequirement {
	return corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: values}
}

func (r region) admits(node *corev1.Node) bool {
	// The scheduler too takes a selector that it cannot parse as no match.
	matches, _ := scheduling.MatchNodeSelectorTerms(node, &corev1.NodeSelector{NodeSelectorTerms: r.terms})
	return matches || len(r.terms) == 0
}

func (r region) String() string {
	var alternatives []string
	for _, term := range r.terms {
		var parts []string
		for _, e := range slices.Concat(term.MatchExpressions, term.MatchFields) {
			if e.Operator == corev1.NodeSelectorOpIn {
				parts = append(parts, e.Key+"="+strings.Join(e.Values, "|"))
			} else {
				parts = append(parts, strings.TrimSpace(fmt.Sprint(e.Key, " ", e.Operator, " ", strings.Join(e.Values, "|"))))
			}
		}
		alternatives = append(alternatives, strings.Join(parts, ", "))
	}
	return strings.Join(alternatives, " or ")
}

// mismatch reports that none of the nodes open to a pod is in the region.
func (r region) mismatch(pod *corev1.Pod, nodes []*corev1.Node) Finding {
	labels := map[string]string{}
	for _, term := range r.terms {
		for _, expression := range term.MatchExpressions {
			labels[expression.Key] = "no label " + expression.Key
			if value, ok := nodes[0].Labels[expression.Key]; ok {
				labels[expression.Key] = expression.Key + "=" + value
			}
		}
	}
	return problem(CheckZone, describe("Pod", pod), "%s is bound to the zone %s, but the pod can run only on %s, and %s has %s",
		r.owner, r, some(namesOf(nodes)), nodes[0].Name, some(slices.Sorted(maps.Values(labels)))).
		fix("let the pod run on a node in that zone (see its nodeName, nodeSelector and affinity), or give it a volume in its own zone; a disk does not move between zones")
}
