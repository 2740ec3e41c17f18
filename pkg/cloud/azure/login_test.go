package azure_test

import (
	"bytes"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	azuresim "github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/azure"
)

func (r *rig) readVM() error {
	_, err := r.Topology(r.ctx, refOf(r.vms[0]))
	return err
}

func (r *rig) writeFile(path string, content []byte) string {
	r.t.Helper()
	if !filepath.IsAbs(path) {
		path = filepath.Join(r.t.TempDir(), path)
	}
	r.must(os.WriteFile(path, content, 0o600))
	return path
}

func (r *rig) newCertificate() (*x509.Certificate, []byte) {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	r.must(err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	r.must(err)
	certificate, err := x509.ParseCertificate(der)
	r.must(err)
	return certificate, append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
		pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})...)
}

const someTenant = "7e4a4700-0000-4000-8000-000000000001"

func TestRotatedSecretIsPickedUpAndAWrongOneIsExplained(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.wantEqual("calls made by New", r.sim.Calls().Counts().Total(), 0)
	r.must(r.readVM())
	r.sim.SetPassword("rotated")
	r.wantError(r.readVM(), cloud.Unauthenticated, "AADSTS7000215", "aadClientSecret", r.sim.ConfigFile())
	r.configure(map[string]any{"tenantId": someTenant})
	r.must(r.readVM())

	// A file that is caught half written does not end the logins.
	r.writeFile(r.sim.ConfigFile(), []byte(`{"tenantId":`))
	r.inject(sim.Fault{Kind: sim.ExpireLogin, Times: 1})
	r.must(r.readVM())
}

func TestWorkloadIdentityFromTheEnvironmentFollowsItsTokenFile(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.configure(map[string]any{"aadClientId": "overridden", "aadClientSecret": "unused"})
	file := r.writeFile("token", []byte(r.sim.Credentials()[0]))
	t.Setenv("AZURE_FEDERATED_TOKEN_FILE", file)
	t.Setenv("AZURE_CLIENT_ID", azuresim.ClientID)
	t.Setenv("AZURE_TENANT_ID", someTenant)
	r = r.restarted(azure.Options{})
	r.must(r.readVM())
	r.sim.SetPassword("rotated")
	r.writeFile(file, []byte("rotated"))
	r.must(r.readVM())
}

func TestManagedIdentityLogsIn(t *testing.T) {
	r := newRig(t, rigOptions{})
	t.Setenv("IDENTITY_ENDPOINT", r.sim.IdentityEndpoint())
	t.Setenv("IDENTITY_HEADER", r.sim.Credentials()[0])
	r.configure(map[string]any{"useManagedIdentityExtension": true, "aadClientSecret": "msi", "userAssignedIdentityID": azuresim.ClientID})
	r.must(r.restarted(azure.Options{}).readVM())
	r.configure(map[string]any{"useManagedIdentityExtension": true, "userAssignedIdentityID": someTenant})
	r.wantError(r.restarted(azure.Options{}).readVM(), cloud.Unauthenticated, "managed identity "+someTenant)
}

func TestCertificateLogsInOnceItIsTrusted(t *testing.T) {
	r := newRig(t, rigOptions{})
	certificate, bundle := r.newCertificate()
	file := r.writeFile("client.pem", bundle)
	r.configure(map[string]any{"aadClientSecret": nil, "aadClientCertPath": file, "tenantId": someTenant})
	r.wantError(r.restarted(azure.Options{}).readVM(), cloud.Unauthenticated, "AADSTS700027")
	r.sim.TrustCertificate(certificate)
	r.must(r.restarted(azure.Options{}).readVM())
	r.writeFile(file, []byte("not a certificate"))
	r.wantError(r.restarted(azure.Options{}).readVM(), cloud.Unauthenticated, file, "PEM")
}

func TestUnknownCertificateAuthorityGetsNoRequest(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.configure(map[string]any{"caFile": nil})
	r = r.restarted(azure.Options{})
	r.wantError(r.readVM(), cloud.Precondition, "caFile")
	r.wantFindings(r.DiagnoseAccess(r.ctx, nil), "set caFile")
	r.wantEqual("calls", r.sim.Calls().Counts().Total(), 0)
}

func TestExpiredTokenIsReplacedUnderAWrite(t *testing.T) {
	r := newRig(t, rigOptions{})
	change := r.attaching(r.disk("a"))
	r.inject(sim.Fault{Kind: sim.ExpireLogin, Operation: sim.ChangeDisks, Times: 1})
	r.inject(sim.Fault{Kind: sim.ExpireLogin, Operation: sim.Poll, Times: 1})
	r.apply(r.vms[0], change)
	r.wantEqual("tokens", r.callsTo("token"), 3)
}

func TestNoFaultPutsACredentialOrSignedURLInAnErrorOrLog(t *testing.T) {
	kinds := []sim.FaultKind{sim.Refuse, sim.Throttle, sim.ServerError, sim.LoseReply, sim.ExpireLogin}
	for _, operation := range []sim.Operation{sim.Login, sim.CreateDisk, sim.Poll} {
		for _, kind := range kinds {
			t.Run(fmt.Sprint(kind, " on ", operation), func(t *testing.T) {
				t.Parallel()
				var said bytes.Buffer
				r := newRig(t, rigOptions{})
				secrets := append(r.sim.Credentials(), "sim-opaque-signature", "api-version")
				r = r.restarted(azure.Options{Options: cloud.Options{Logger: slog.New(slog.NewTextHandler(&said, &slog.HandlerOptions{Level: slog.LevelDebug}))}})
				r.inject(sim.Fault{Kind: kind, Operation: operation})
				if kind == sim.ExpireLogin && operation == sim.Login {
					r.sim.SetPassword("another password")
				}
				_, err := r.CreateVolume(r.ctx, order("a", 1, nil))
				if err == nil {
					t.Fatal("the fault had no effect")
				}
				for _, secret := range append(secrets, r.sim.Credentials()...) {
					if text := said.String() + err.Error(); strings.Contains(text, secret) {
						t.Errorf("%q holds %q", text, secret)
					}
				}
			})
		}
	}
}

func TestEveryRoundTripIsObserved(t *testing.T) {
	var mu sync.Mutex
	var all, throttled int
	r := newRig(t, rigOptions{}).restarted(azure.Options{Options: cloud.Options{Observe: func(call cloud.Call) {
		mu.Lock()
		defer mu.Unlock()
		if all++; call.Throttled && call.Failed && call.Operation == "get disk" {
			throttled++
		}
	}}})
	r.inject(sim.Fault{Kind: sim.Throttle, Operation: sim.ReadDisk, Times: 1})
	r.apply(r.vms[0], r.attaching(r.disk("a")))
	r.wantEqual("round trips and throttles", []int{all, throttled}, []int{r.sim.Calls().Counts().Total(), 1})
}

func TestAPIVersionsComeFromTheConfig(t *testing.T) {
	r := newRig(t, rigOptions{})
	r.configure(map[string]any{"vmApiVersion": "1999-01-01", "diskApiVersion": "2023-04-02"})
	r = r.restarted(azure.Options{})
	r.disk("a")
	r.wantError(r.readVM(), cloud.Precondition, "1999-01-01", "vmApiVersion")
}

func TestAzureStackGetsItsOwnDefaults(t *testing.T) {
	r := newRig(t, rigOptions{switches: azuresim.Switches{NoAttachDetach: true}})
	r.configure(map[string]any{"cloud": "AzureStackCloud"})
	r = r.restarted(azure.Options{})
	a := r.disk("a")
	r.apply(r.vms[0], r.attaching(a))
	r.wantEqual("SKU and snapshot", []any{r.field(a.ID, "sku.name"), r.field(r.snapshot("s", a, nil).ID, "properties.incremental")}, []any{"Standard_LRS", nil})
	_, err := r.CreateVolume(r.ctx, order("b", 1, cloud.Parameters{"skuName": "StandardSSD_LRS"}))
	r.wantError(err, cloud.Invalid, "Azure Stack")
	_, err = r.CreateVolume(r.ctx, order("b", 1, cloud.Parameters{"skuName": "Premium_LRS", "maxShares": "2"}))
	r.wantError(err, cloud.Invalid, "no shared disks")
}

func TestAzureStackDetachesByLeavingTheDiskOut(t *testing.T) {
	for _, kind := range []azuresim.Kind{azuresim.Standalone, azuresim.Uniform} {
		r := newRig(t, rigOptions{vm: azuresim.VMSpec{Kind: kind}})
		r.configure(map[string]any{"cloud": "AzureStackCloud"})
		r = r.restarted(azure.Options{})
		vm, a, b := r.vms[0], r.disk("a"), r.disk("b")
		r.apply(vm, r.attaching(a, b))
		r.apply(vm, detaching(a))
		r.wantEqual("disks", r.plugged(vm), "[b@1]")
		r.apply(vm, detaching(b))
		r.wantEqual("disks and calls that it lacks", []any{r.plugged(vm), r.callsTo("attachDetach")}, "[[] 0]")
	}
}
