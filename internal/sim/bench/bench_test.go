package bench

import (
	"bytes"
	"encoding/xml"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv"
)

var tiny = sizes{speedup: 1000, stagger: time.Millisecond, fleetVMs: 10, manyNodes: 5, idleVMs: 2, nodeDisks: 2, attachments: 4}

// Times are not judged here: at this speed, nearly every one misses its target.
func TestEveryScenarioRuns(t *testing.T) {
	berth, err := rig.Build(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	other := Program{
		Name: "by name", Kind: "azure", NodeID: "{name}",
		Command: []string{berth, "controller", "--cloud=azure", "--cloud-config={config}", "--endpoint={endpoint}"},
	}
	report, err := (&session{Options: Options{Berth: berth, Runs: 1, Others: []Program{other}}, sizes: tiny}).run(t.Context())
	if err != nil || len(report.Results) != len(Scenarios()) {
		t.Fatalf("got %d results and error %v", len(report.Results), err)
	}
	for _, result := range report.Results {
		t.Run(result.Name, func(t *testing.T) {
			if result.Verdict == Skipped {
				testenv.Lacks(t, result.Problems[berthName])
			}
			if result.Verdict == Failed || len(result.Figures) == 0 {
				t.Errorf("got %d figures and problems %v", len(result.Figures), result.Problems)
			}
			if strings.HasSuffix(result.Name, "baseline") && valueOf(result, "writes") < disksPerVM {
				t.Errorf("the baseline made %v writes for %d disks", valueOf(result, "writes"), disksPerVM)
			}
		})
	}
	var chart bytes.Buffer
	if err := errors.Join(report.WriteChart(&chart), xml.Unmarshal(chart.Bytes(), new(struct{}))); err != nil || !strings.Contains(chart.String(), other.Name) {
		t.Errorf("got error %v and chart %s", err, &chart)
	}
}

func valueOf(result Result, name string) float64 {
	for _, figure := range result.Figures {
		if figure.Name == name {
			return figure.Values[berthName].Median
		}
	}
	return 0
}

func runsOf(program string, like reading, values ...float64) series {
	all := series{program: program}
	for _, like.value = range values {
		all.runs = append(all.runs, outcome{sample: sample{like, count("fine", 0).atMost(1)}})
	}
	return all
}

func TestVerdicts(t *testing.T) {
	limited, never, some, rivalled := count("x", 0).atMost(2), count("x", 0).atMost(0), count("x", 0).atLeast(1), reading{name: "x", rivalled: true}
	broken := func(program string, err error) series { return series{program, []outcome{{err: err}}} }
	for name, test := range map[string]struct {
		all  []series
		want Verdict
	}{
		"one slow run of three":       {[]series{runsOf(berthName, limited, 9, 2, 1)}, Holds},
		"two slow runs of three":      {[]series{runsOf(berthName, limited, 9, 3, 1)}, Misses},
		"a 429 in one run":            {[]series{runsOf(berthName, never, 0, 1, 0)}, Misses},
		"an empty bucket in one run":  {[]series{runsOf(berthName, some, 2, 0, 2)}, Misses},
		"a slow other program":        {[]series{runsOf(berthName, limited, 1), runsOf("a", limited, 9)}, Holds},
		"slower than the best rival":  {[]series{runsOf(berthName, rivalled, 5), runsOf("a", rivalled, 6), runsOf("b", rivalled, 4)}, Misses},
		"faster than the only rival":  {[]series{runsOf(berthName, rivalled, 5), runsOf("a", rivalled, 6)}, Holds},
		"another program that fails":  {[]series{runsOf(berthName, limited, 1), broken("a", errors.New("no"))}, Failed},
		"a run that fails":            {[]series{broken(berthName, errors.New("no"))}, Failed},
		"a machine that lacks a tool": {[]series{broken(berthName, errCannotRun)}, Skipped},
	} {
		t.Run(name, func(t *testing.T) {
			report := Report{Results: []Result{summarise(scenario{name: "work"}, test.all)}}
			if got := report.Results[0].Verdict; got != test.want {
				t.Errorf("got %s, want %s", got, test.want)
			}
			if fails := test.want == Misses || test.want == Failed; (report.Err() != nil) != fails {
				t.Errorf("got error %v", report.Err())
			}
			var text strings.Builder
			if err := report.WriteText(&text); err != nil || !strings.Contains(text.String(), "  "+string(test.want)) {
				t.Errorf("got error %v and text %s", err, &text)
			}
		})
	}
}

func TestScenariosArePickedByNameOrGroup(t *testing.T) {
	picked, err := pick(catalogue(tiny), []string{"azure/attach/1", "idle"})
	var names []string
	for _, each := range picked {
		names = append(names, each.name)
	}
	if got := strings.Join(names, " "); err != nil || got != "azure/attach/1 idle/azure idle/vsphere" {
		t.Errorf("got %q and error %v", got, err)
	}
	if _, err := Run(t.Context(), Options{Only: []string{"azu"}}); err == nil || !strings.Contains(err.Error(), "--list") {
		t.Errorf("got %v for a part of a name", err)
	}
}

func TestBadListsOfProgramsAreRefused(t *testing.T) {
	for text, want := range map[string]string{
		`{}`:                               "not a JSON list",
		`[{"nume": "a"}]`:                  "nume",
		`[{"name": "berth"}]`:              "name of its own",
		`[{"name": "a", "kind": "other"}]`: "use one of",
		`[{"name": "a", "kind": "azure"}]`: "needs a command",
		`[{"name": "a", "kind": "azure", "command": ["./missing"]}]`: "cannot be run",
	} {
		path := filepath.Join(t.TempDir(), "others.json")
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		others, err := ReadPrograms(path)
		if err == nil {
			_, err = Run(t.Context(), Options{Others: others})
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
