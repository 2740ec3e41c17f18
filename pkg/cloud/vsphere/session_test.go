package vsphere_test

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vmware/govmomi/vim25/soap"

	"github.com/berth-csi/berth/internal/sim"
	vcsim "github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
)

func (l *lab) touch(d driver) error { return of(d.GetVM(l.ctx, refOf(l.vms[0]))).err }

func TestOneSessionIsOpenedLateRenewedAndClosed(t *testing.T) {
	l := newLab(t)
	equal(t, "calls of the constructor", l.vc.Calls().Counts().Total(), 0)
	for logins := 1; logins <= 3; logins++ {
		l.vc.EndSessions()
		var running sync.WaitGroup
		for range 10 {
			running.Go(func() {
				if err := l.touch(l.driver); err != nil {
					t.Error(err)
				}
			})
		}
		running.Wait()
		equal(t, "logins", l.callsOf("Login"), logins)
	}
	check(t, l.Close(l.ctx))
	wantError(t, l.touch(l.driver), cloud.Unavailable, "shutting down")
	equal(t, "sessions", l.vc.Sessions(), 0)
}

func TestSessionsOfKilledControllersDoNotPileUp(t *testing.T) {
	l := newLab(t)
	check(t, l.touch(l.another(inCluster("green"))))
	for range 50 {
		check(t, l.touch(l.another()))
	}
	equal(t, "sessions: another cluster's, and the last two", l.vc.Sessions(), 3)
	check(t, l.touch(l.another(func(options *vsphere.Options) { options.Visitor = true })))
	equal(t, "sessions with a visitor", l.vc.Sessions(), 4)

	l.vc.SetPrivilege(vcsim.TerminateSession, false)
	check(t, l.touch(l.another()))
}

func TestWrongPasswordIsTriedOnceAndACorrectionIsPickedUp(t *testing.T) {
	l := newLab(t)
	wrong := l.vc.Password()
	l.vc.SetPassword("rotated secret")
	for range 20 {
		err := l.touch(l.driver)
		wantError(t, err, cloud.Unauthenticated, vcsim.User, "password")
		if strings.Contains(err.Error(), wrong) {
			t.Fatalf("the error holds the password: %v", err)
		}
	}
	equal(t, "failed logins", l.vc.FailedLogins(), 1)
	check(t, l.vc.WriteConfig())
	check(t, l.touch(l.driver))
}

func TestVCentersThatShareAUserShareItsFewTries(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1}, vcsim.Settings{})
	config := "[Labels]\ntopology-categories = " + vcsim.ZoneCategory + "\n"
	var linked []*vcsim.Cloud
	for n := range 5 {
		vc := startVCenter(t, sim.Options{VMs: 1}, vcsim.Settings{Host: fmt.Sprint("127.0.0.", n+2)})
		linked, config = append(linked, vc), config+vc.ConfigSection()
		vc.SetPassword("rotated secret")
	}
	d := l.another(l.withConfig(config))
	for range 3 {
		if _, err := d.FindVM(l.ctx, nodeWithout); err == nil || !strings.Contains(err.Error(), "password") {
			t.Fatalf("got %v, want an error about the password", err)
		}
	}
	failed := 0
	for _, vc := range linked {
		failed += vc.FailedLogins()
	}
	equal(t, "failed logins", failed, 3)
}

func TestRefusedLoginForTagsCountsEvenIfItsCallerHasGone(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, Zones: 1}, vcsim.Settings{})
	check(t, l.touch(l.driver))
	l.vc.SetPassword("rotated secret")
	l.vc.Faults().Inject(sim.Fault{Kind: sim.Delay, Operation: sim.Login, Times: 1, Delay: time.Second})
	ctx, giveUp := context.WithCancel(l.ctx)
	var asking sync.WaitGroup
	asking.Go(func() { _, _ = l.Topology(ctx, refOf(l.vms[0])) })
	l.waitUntil("the login is on its way", func() bool { return l.vc.Faults().Struck(sim.Delay) == 1 })
	giveUp()
	asking.Wait()
	l.waitUntil("the login is refused", func() bool { return l.vc.FailedLogins() == 1 })

	of(l.Topology(l.ctx, refOf(l.vms[0]))).fails(t, cloud.Unauthenticated, "next try")
	equal(t, "failed logins", l.vc.FailedLogins(), 1)
}

func TestCertificateIsVerifiedUnlessThatIsTurnedOff(t *testing.T) {
	l := newLab(t)
	block, _ := pem.Decode(of(os.ReadFile(l.vc.CAFile())).must(t))
	certificate := of(x509.ParseCertificate(block.Bytes)).must(t)
	withoutCA, _, _ := strings.Cut(l.vc.ConfigSection(), "ca-file")
	try := func(setting string) error { return l.touch(l.another(l.withConfig(withoutCA + setting + "\n"))) }

	wantError(t, try(""), cloud.Precondition, "ca-file or thumbprint")
	wantError(t, try("thumbprint = "+strings.Repeat("AB:", 19)+"AB"), cloud.Precondition, soap.ThumbprintSHA256(certificate))
	equal(t, "passwords sent", l.callsOf("Login"), 0)
	check(t, try("thumbprint = "+soap.ThumbprintSHA1(certificate)))
	check(t, try("thumbprint = "+strings.ToLower(soap.ThumbprintSHA256(certificate))))
	check(t, try("insecure-flag = true"))
}

func TestSilentVCenterIsWaitedForOnlyOnce(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, Zones: 1}, vcsim.Settings{})
	silent := of(net.Listen("tcp", "127.0.0.2:0")).must(t)
	t.Cleanup(func() { check(t, silent.Close()) })
	var tries atomic.Int64
	d := l.another(l.withConfig(fmt.Sprintf("%s[VirtualCenter %q]\nuser = a@b\npassword = c\n", l.vc.ConfigSection(), silent.Addr())),
		func(options *vsphere.Options) {
			options.Observe = func(call cloud.Call) {
				if call.Failed {
					tries.Add(1)
				}
			}
		})
	for range 3 {
		equal(t, "VM", of(d.FindVM(l.ctx, l.vms[0].NodeID)).must(t), refOf(l.vms[0]))
	}
	of(d.FindVM(l.ctx, nodeWithout)).fails(t, cloud.Unavailable, "127.0.0.2")
	equal(t, "tries to connect", tries.Load(), 1)
}

func TestEveryRoundTripIsObserved(t *testing.T) {
	l := newLabWith(t, sim.Options{VMs: 1, Zones: 1}, vcsim.Settings{})
	of(l.vc.AddPolicy("gold", "zone-1-ds")).must(t)
	var seen, throttled atomic.Int64
	d := l.another(func(options *vsphere.Options) {
		options.Observe = func(call cloud.Call) {
			if seen.Add(1); call.Throttled && call.Failed && call.Operation == "FindAllByUuid" {
				throttled.Add(1)
			}
		}
	})
	d.attach(l.vms[0], d.create("pvc-1", "storagepolicyname", "gold").ID).must(t)
	l.vc.Faults().Inject(sim.Fault{Kind: sim.Throttle, Operation: sim.ReadVM, Times: 1})
	of(d.FindVM(l.ctx, nodeWithout)).fails(t, cloud.Unavailable)
	equal(t, "throttled calls", throttled.Load(), 1)
	l.waitUntil("both sides count the same", func() bool { return int(seen.Load()) == l.vc.Calls().Counts().Total() })
}

func wantFindings(t *testing.T, findings []cloud.Finding, mentions ...string) {
	t.Helper()
	if len(findings) != len(mentions) {
		t.Fatalf("got findings %q, want one each about %q", findings, mentions)
	}
	for i, finding := range findings {
		if !strings.Contains(fmt.Sprint(finding), mentions[i]) || finding.Object == "" || finding.Problem == "" || finding.Fix == "" {
			t.Errorf("got %q, want a whole finding about %q", finding, mentions[i])
		}
	}
}

func TestDiagnosisNamesWhatIsWrongWithAccess(t *testing.T) {
	l := newLab(t)
	vms := []cloud.VMRef{refOf(l.vms[0]), refOf(l.vms[1])}
	l.addDatastore(vcsim.DatastoreSpec{Name: "not ours"})
	check(t, l.vc.SetPrivilegeOn("not ours", vcsim.FileManagement, false))
	wantFindings(t, l.DiagnoseAccess(l.ctx, vms))

	withoutCA, _, _ := strings.Cut(l.vc.ConfigSection(), "ca-file")
	wantFindings(t, l.another(l.withConfig(withoutCA)).DiagnoseAccess(l.ctx, vms), "certificate")
	wantFindings(t, l.another(l.withConfig(l.vc.ConfigSection()+"[Labels]\ntopology-categories = rack\n")).DiagnoseAccess(l.ctx, vms), `"rack"`)

	l.vc.SetPrivilege(vcsim.CNSSearchable, false)
	l.vc.SetPrivilege(vcsim.FileManagement, false)
	check(t, l.vc.SetPrivilegeOn(l.vms[1].Name, vcsim.RemoveDisk, false))
	wantFindings(t, l.DiagnoseAccess(l.ctx, vms), vcsim.CNSSearchable, vcsim.FileManagement, vcsim.RemoveDisk)

	l.vc.SetPassword("rotated secret")
	wantFindings(t, l.another().DiagnoseAccess(l.ctx, vms), "password")
	equal(t, "writes", l.vc.Calls().Counts().Writes(), 0)
}

func TestDiagnosisNamesWhatIsWrongWithAClass(t *testing.T) {
	l := newLab(t)
	vms := []cloud.VMRef{refOf(l.vms[0]), refOf(l.vms[1])}
	l.addDatastore(vcsim.DatastoreSpec{Name: "local", Hosts: []string{l.vc.ESXHost(l.vms[0].ID)}})
	of(l.vc.AddPolicy("gold", vcsim.SharedDatastore)).must(t)
	diagnose := func(key, value string) []cloud.Finding {
		return l.DiagnoseClass(l.ctx, cloud.Parameters{key: value, "csi.storage.k8s.io/fstype": "xfs"}, vms)
	}
	wantFindings(t, diagnose("storagepolicyname", "gold"))
	wantFindings(t, diagnose("storagepolicyname", "glod"), `"gold"`)
	wantFindings(t, diagnose("datastor", "shared"), `"datastore"`)
	wantFindings(t, diagnose("datastore", "sharde"), `"shared"`)
	wantFindings(t, diagnose("datastore", "local"), l.vc.ESXHost(l.vms[1].ID))
}
