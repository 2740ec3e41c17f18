package cases

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
)

func TestProgramContainsNoSimulatorOrTestCode(t *testing.T) {
	t.Parallel()
	packages, err := exec.Command("go", "list", "-deps", "github.com/berth-csi/berth/cmd/berth").Output()
	must(t, err)
	for name := range strings.FieldsSeq(string(packages)) {
		for _, banned := range []string{"berth/internal/sim", "berth/internal/test", "/simulator", "k8s.io/kubernetes/"} {
			if strings.Contains(name, banned) {
				t.Errorf("berth links %s", name)
			}
		}
	}
}

func TestControllerWithABrokenConfigExitsWithTheCause(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		r, path := l.nodes(), filepath.Join(l.dir, "broken.conf")
		for _, content := range []string{"{[ not a config", " "} {
			must(t, os.WriteFile(path, []byte(content), 0o600))
			_, _, err := r.StartController(l.ctx, "broken", "--cloud-config", path)
			if err == nil || !strings.Contains(err.Error(), "exit status 1") || !strings.Contains(err.Error(), "cloud config "+path) {
				t.Fatalf("%q: got %v", content, err)
			}
		}
	})
}

func TestWrongPasswordIsUnauthenticatedAndCreatesNothing(t *testing.T) {
	onEachCloud(t, func(t *testing.T, kind clouds.Kind) {
		l := newLab(t, kind, sim.Options{})
		l.cloud.(interface{ SetPassword(string) }).SetPassword("rotated")
		_, err := l.Create(l.ctx, rig.Claim("data"))
		wantError(t, err, codes.Unauthenticated)
		l.wantDisks(0)
	})
}
