package doctor

import "testing"

// LosePatience makes every wait overdue, since the API server lets no object be backdated.
func LosePatience(t *testing.T) {
	usual := patience
	patience = 0
	t.Cleanup(func() { patience = usual })
}
