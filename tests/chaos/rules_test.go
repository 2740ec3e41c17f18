package chaos

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/pkg/cloud"
)

// scene is a cloud that a test sets by hand, with a checker on it. It starts with
// volume "a", attached to VM 1 at LUN 0 and snapshotted, and a foreign disk on VM 1.
type scene struct {
	*checker
	t          *testing.T
	vms        []sim.VM
	disks      []sim.Disk
	taken      []sim.Snapshot
	a, another *sim.Disk
	broken     []rule
}

func (s *scene) VMs() []sim.VM             { return s.vms }
func (s *scene) Disks() []sim.Disk         { return s.disks }
func (s *scene) Snapshots() []sim.Snapshot { return s.taken }

var lun0, lun1 = cloud.PublishContext{"LUN": "0"}, cloud.PublishContext{"LUN": "1"}

func newScene(t *testing.T) *scene {
	s := &scene{t: t, vms: []sim.VM{{ID: "vm-1", UUID: "1"}, {ID: "vm-2", UUID: "2"}}, taken: []sim.Snapshot{{ID: "s-id", Name: "s", Source: "a-id"}}}
	for _, name := range []string{"another", "a"} {
		disk := sim.Disk{ID: cloud.DiskID(name + "-id"), Name: name, Bytes: 1 << 20, File: filepath.Join(t.TempDir(), name)}
		disk.Holders = map[cloud.VMID]cloud.PublishContext{"vm-1": lun0}
		check(t, sim.CreateDiskFile(disk.File, disk.Bytes, ""))
		check(t, spot{path: disk.File}.write(stamp(name)))
		s.disks = append(s.disks, disk)
	}
	s.another, s.a = &s.disks[0], &s.disks[1]
	s.checker = newChecker(s, func(v violation) { s.broken = append(s.broken, v.rule) })
	s.foreign[s.another.ID] = &foreignRecord{"vm-1", digestOf(s.another.File)}
	s.created("a", "A-ID", s.a.Bytes)
	s.attaching("a", "1")
	s.attached("a", "1", lun0)
	s.snapshotted("s", "a", "s-id")
	return s
}

func (s *scene) detachByHand() {
	check(s.t, s.upset("1", s.a.ID, func() error { clear(s.a.Holders); return nil }))
}

func (s *scene) unpublish() {
	s.detaching("a", "1")
	clear(s.a.Holders)
	s.detached("a", "1")
}

func TestEachRuleFires(t *testing.T) {
	for name, test := range map[string]struct {
		play func(*scene)
		want rule
	}{
		"create of no disk":          {func(s *scene) { s.created("b", "b-id", 1) }, falseSuccess},
		"create of another's disk":   {func(s *scene) { s.created("b", "a-id", 1) }, falseSuccess},
		"create of too small a disk": {func(s *scene) { s.created("a", "a-id", 1<<30) }, falseSuccess},
		"two disks for one name":     {func(s *scene) { s.another.Name = "a"; s.created("a", "another-id", 1) }, falseSuccess},
		"growth that did not happen": {func(s *scene) { s.grown("a", 1<<30) }, falseSuccess},
		"delete that did not happen": {func(s *scene) { s.deleting("a")() }, falseSuccess},
		"attach that did not happen": {func(s *scene) { s.attaching("a", "2"); s.attached("a", "2", lun0) }, falseSuccess},
		"attach at another slot":     {func(s *scene) { s.attached("a", "1", lun1) }, falseSuccess},
		"detach that did not happen": {func(s *scene) { s.detaching("a", "1"); s.detached("a", "1") }, falseSuccess},
		"snapshot that is not there": {func(s *scene) { s.snapshotted("t", "a", "t-id") }, falseSuccess},
		"snapshot of another disk":   {func(s *scene) { s.taken[0].Source = "b-id"; s.snapshotted("s", "a", "s-id") }, falseSuccess},
		"two snapshots for one name": {func(s *scene) { s.taken[0].ID = "t-id"; s.snapshotted("s", "a", "t-id") }, falseSuccess},
		"snapshot that stays":        {func(s *scene) { s.deletingSnapshot("s")() }, falseSuccess},
		"publish of nothing":         {func(s *scene) { s.published("a", backingFile(s.a.File+"-not"), s.a.File, false) }, falseSuccess},
		"growth that no pod sees":    {func(s *scene) { s.grownOnNode("a", s.a.File, 1<<30) }, falseSuccess},
		"old answer, given twice":    {func(s *scene) { s.detachByHand(); s.attached("a", "1", lun0); s.attached("a", "1", lun0) }, falseSuccess},
		"not found, though there":    {func(s *scene) { s.refused("a", status.Error(codes.NotFound, "")) }, falseNotFound},
		"disk that vanishes":         {func(s *scene) { s.disks = s.disks[:1]; s.sweep() }, diskLost},
		"disk that shrinks":          {func(s *scene) { s.a.Bytes--; s.sweep() }, diskLost},
		"snapshot that vanishes":     {func(s *scene) { s.taken = nil; s.deletingSnapshot("s") }, diskLost},
		"disk on two VMs":            {func(s *scene) { s.attaching("a", "2"); s.a.Holders["vm-2"] = lun0; s.sweep() }, secondWriter},
		"disk taken from its VM":     {func(s *scene) { clear(s.a.Holders); s.sweep() }, diskTaken},
		"disk moved to another slot": {func(s *scene) { s.a.Holders["vm-1"] = lun1; s.sweep() }, diskTaken},
		"attach that lands late":     {func(s *scene) { s.unpublish(); s.a.Holders["vm-1"] = lun0; s.sweep() }, strayDisk},
		"disk on the rebuilt VM":     {func(s *scene) { s.detachByHand(); s.vms[0].UUID, s.a.Holders["vm-1"] = "3", lun0; s.sweep() }, strayDisk},
		"foreign disk detached":      {func(s *scene) { clear(s.another.Holders); s.sweep() }, foreignTouched},
		"foreign disk deleted":       {func(s *scene) { s.disks = s.disks[1:]; s.sweep() }, foreignTouched},
		"foreign disk written to":    {func(s *scene) { check(s.t, spot{s.another.File, 1 << 19}.write("x")); s.sweep() }, foreignTouched},
		"another volume's data":      {func(s *scene) { s.holds("a", spot{path: s.another.File}, "a") }, dataLost},
		"data on a new volume":       {func(s *scene) { s.holds("a", spot{path: s.a.File}, "") }, dataLost},
		"file that is gone":          {func(s *scene) { s.holds("a", spot{path: s.a.File + "-not"}, "a") }, dataLost},
		"format in spite of doubt":   {func(s *scene) { defer s.unchanged("a", s.a.File)(); check(s.t, spot{path: s.a.File}.write("")) }, dataLost},
		"another disk, once upset":   {func(s *scene) { s.published("a", s.another.File, s.a.File, true) }, wrongDevice},
		"disk left at the end":       {func(s *scene) { s.taken = nil; s.finish() }, leak},
		"snapshot left at the end":   {func(s *scene) { s.deleting("a"); s.disks = s.disks[:1]; s.finish() }, leak},
		"target left":                {func(s *scene) { s.unstaged("a", s.t.TempDir(), s.a.File) }, leak},
		"file left in staging":       {func(s *scene) { s.unstaged("a", filepath.Dir(s.a.File), s.a.File+"-not") }, leak},
		"mount left":                 {func(s *scene) { testenv.RequireRoot(s.t); s.noMountsIn(memoryDir(s.t)) }, leak},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScene(t)
			if test.play(s); !slices.Equal(s.broken, []rule{test.want}) {
				t.Errorf("the checker reports %q, want %q", s.broken, test.want)
			}
		})
	}
}

func TestNoRuleFiresOnASoundLife(t *testing.T) {
	s := newScene(t)
	s.holds("a", spot{path: s.a.File}, "a")
	s.published("a", s.a.File, s.a.File, false)
	s.detachByHand()
	s.published("a", "", s.a.File, true)
	if _, there := s.attached("a", "1", lun0); there {
		t.Error("an answer that a detach by hand overtook is taken as true")
	}
	s.sweep()
	s.unpublish()
	snapshotDeleted, diskDeleted := s.deletingSnapshot("s"), s.deleting("a")
	s.taken, s.disks = nil, s.disks[:1]
	snapshotDeleted()
	diskDeleted()
	if s.finish(); len(s.broken) > 0 {
		t.Errorf("the checker reports %q", s.broken)
	}
}

// The last two rules need a running world.
func TestACrashAndAStuckVolumeAreReportedWithTheirHistory(t *testing.T) {
	for want, sabotage := range map[rule]func(*world){
		crash: func(w *world) { check(w.t, unix.Kill(w.controllers.all()[0].PID(), unix.SIGKILL)) },
		noProgress: func(w *world) {
			w.plan.patience = 0
			w.nodes[0].plugin.kill()
		},
	} {
		reports := make(chan string, 1)
		shape := plan{nodes: 1, volumes: 1, calls: 2, podLife: 1, patience: patience, complain: func(text string) { reports <- text }}
		w := newWorld(t, "vsphere", 1, shape, &figures{})
		sabotage(w)
		w.run(nil)
		text := <-reports
		if !strings.Contains(text, "seed 1: "+string(want)) || want == noProgress && !strings.Contains(text, "CreateVolume") {
			t.Errorf("want a report that %s, got:\n%s", want, text)
		}
	}
}
