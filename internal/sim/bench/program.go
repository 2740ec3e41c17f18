package bench

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/pkg/cloud"
)

const (
	berthName    = "berth"
	attacherKind = "attacher"
)

// Program is another CSI controller or attacher to measure.
type Program struct {
	Name string `json:"name"`
	// Kind is the name of a controller's cloud, or "attacher".
	Kind string `json:"kind"`
	// Command is run with no shell, and no environment but PATH. For a controller,
	// {endpoint}, {config} and {ca} stand for the socket to serve, the cloud config
	// and the simulator's certificate. An attacher is also passed --csi-address and
	// --kubeconfig.
	Command []string `json:"command"`
	// NodeID is the form of a controller's node IDs, in which {name} and {uuid} stand
	// for the VM's. The default is Berth's form.
	NodeID string `json:"nodeID"`
}

// ReadPrograms reads a JSON list of programs.
func ReadPrograms(path string) (programs []Program, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&programs); err != nil {
		return nil, fmt.Errorf("%s is not a JSON list of programs: %w; see docs/performance.md", path, err)
	}
	return programs, nil
}

func checkOthers(others []Program) error {
	kinds, names := []string{attacherKind}, []string{"", berthName}
	for _, kind := range clouds.All() {
		kinds = append(kinds, kind.Name)
	}
	for _, other := range others {
		switch {
		case slices.Contains(names, other.Name):
			return fmt.Errorf("program %q needs a name of its own", other.Name)
		case !slices.Contains(kinds, other.Kind):
			return fmt.Errorf("program %q has kind %q; use one of %v", other.Name, other.Kind, kinds)
		case len(other.Command) == 0:
			return fmt.Errorf("program %q needs a command", other.Name)
		}
		if _, err := exec.LookPath(other.Command[0]); err != nil {
			return fmt.Errorf("program %q cannot be run: %w", other.Name, err)
		}
		names = append(names, other.Name)
	}
	return nil
}

func (p Program) isBerth() bool { return p.Name == berthName }

func (p Program) command(endpoint string, on simulator) (words []string) {
	placeholders := strings.NewReplacer("{endpoint}", endpoint, "{config}", on.ConfigFile(), "{ca}", on.CAFile())
	for _, word := range p.Command {
		words = append(words, placeholders.Replace(word))
	}
	return words
}

func (p Program) nodeID(vm sim.VM) cloud.NodeID {
	return cmp.Or(cloud.NodeID(strings.NewReplacer("{name}", vm.Name, "{uuid}", string(vm.UUID)).Replace(p.NodeID)), vm.NodeID)
}
