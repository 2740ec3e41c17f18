package controller

import (
	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/berth-csi/berth/pkg/cloud"
)

// madeNames are the latest names for which a volume or snapshot may exist. Its
// answer may never have arrived, and a sidecar whose retry then gets a final code
// takes it that nothing was made, and never deletes it.
type madeNames struct{ names *lru.Cache[string, struct{}] }

func newMadeNames() madeNames {
	names, _ := lru.New[string, struct{}](maxPending) // Fails only for a size below 1.
	return madeNames{names}
}

// conclude takes the outcome of a create. For a name that may exist, an error that
// says nothing of the request itself becomes Uncertain.
func (m madeNames) conclude(name string, err error) error {
	switch kind := cloud.KindOf(err); {
	case err == nil || kind == cloud.Uncertain:
		m.names.Add(name, struct{}{})
	case kind == cloud.Denied || kind == cloud.Unauthenticated || kind == cloud.Precondition || kind == cloud.Internal:
		if m.names.Contains(name) {
			return cloud.Errorf(cloud.Uncertain, "%w", err)
		}
	}
	return err
}
