package chaos

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/clouds"
	"github.com/berth-csi/berth/internal/sim/rig"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

// Each planted credential has this in it, so that a part of one is found too.
const planted = "hunter2"

var (
	csiSecrets = map[string]string{"password": planted + "-in-a-CSI-secret"}
	mountFlags = []string{"password=" + planted + "-in-a-mount-flag", planted + "-as-a-mount-flag"}
)

// exposed reports each credential that is in a text, as it is or encoded.
func exposed(t *testing.T, where, text string, credentials ...string) {
	t.Helper()
	for _, credential := range append(credentials, planted) {
		for _, spelling := range []string{credential, url.QueryEscape(credential), base64.RawStdEncoding.EncodeToString([]byte(credential[:len(credential)/3*3]))} {
			if at := strings.Index(text, spelling); at >= 0 {
				t.Errorf("%s shows a credential: %s", where, text[max(0, at-300):min(len(text), at+100)])
				break
			}
		}
	}
}

// stakeout is a controller, a node plugin and an attacher, and all that they say.
type stakeout struct {
	t          *testing.T
	api        *apiserver.Server
	kind       clouds.Kind
	rig        *rig.Rig
	vm         sim.VM
	controller rig.Controller
	node       rig.Node
	metrics    []string
	failures   []error
}

func TestNoCredentialIsShown(t *testing.T) {
	testenv.RequireRoot(t)
	testenv.RequireTool(t, "mkfs.ext4")
	api, err := apiserver.Start(t.Context(), apiserver.Options{})
	if errors.Is(err, apiserver.ErrNotInstalled) {
		testenv.Lacks(t, err.Error())
	}
	check(t, err)
	t.Cleanup(func() { check(t, api.Close()) })
	for _, kind := range clouds.All() {
		t.Run(kind.Name, func(t *testing.T) {
			t.Parallel()
			s := &stakeout{t: t, api: api, kind: kind}
			rightConfig := s.startWithWrongPassword()
			if _, err := s.controller.Create(t.Context(), rig.Claim("refused")); s.failed(err) == nil {
				t.Fatal("a wrong password was taken")
			}
			s.failToAttachThroughKubernetes()
			check(t, os.WriteFile(s.rig.Cloud.ConfigFile(), rightConfig, 0o600))
			s.failToMount()
			s.sufferEachFault()
			s.search()
		})
	}
}

func (s *stakeout) failed(err error) error {
	s.failures = append(s.failures, err)
	return err
}

func (s *stakeout) flags() []string {
	address, err := freeAddress()
	check(s.t, err)
	s.metrics = append(s.metrics, address)
	return []string{"--log-level", "debug", "--http-endpoint", address, "--kubeconfig", s.api.Kubeconfig}
}

func (s *stakeout) startWithWrongPassword() (rightConfig []byte) {
	t, ctx, dir := s.t, s.t.Context(), memoryDir(s.t)
	simulated, err := s.kind.Start(sim.Options{Dir: filepath.Join(dir, "cloud"), VMs: 1, Guests: true, Speedup: 1000})
	check(t, err)
	s.rig, s.vm = &rig.Rig{Berth: berth(t), Kind: s.kind.Name, Cloud: simulated, Dir: filepath.Join(dir, "rig")}, simulated.VMs()[0]
	check(t, os.Mkdir(s.rig.Dir, 0o750))
	t.Cleanup(func() { check(t, errors.Join(s.rig.Close(), simulated.Close())) })
	rightConfig, err = os.ReadFile(simulated.ConfigFile())
	check(t, err)
	check(t, os.WriteFile(simulated.ConfigFile(), []byte(withPassword(t, simulated, planted+"-wrong")), 0o600))

	name := metav1.ObjectMeta{Name: s.kind.Name}
	_, err = s.api.Client.CoreV1().Nodes().Create(ctx, &corev1.Node{ObjectMeta: name}, metav1.CreateOptions{})
	check(t, err)
	_, err = s.api.Client.StorageV1().CSINodes().Create(ctx, &storagev1.CSINode{ObjectMeta: name, Spec: storagev1.CSINodeSpec{
		Drivers: []storagev1.CSINodeDriver{{Name: s.kind.Driver, NodeID: string(s.vm.NodeID)}},
	}}, metav1.CreateOptions{})
	check(t, err)

	var server *rig.Server
	server, s.controller, err = s.rig.StartController(ctx, "controller", s.flags()...)
	check(t, err)
	_, s.node, err = s.rig.StartNode(ctx, s.vm, append(s.flags(), "--node-name", s.kind.Name)...)
	check(t, err)
	attacher, err := rig.Start(filepath.Join(s.rig.Dir, "attacher.log"), nil, s.rig.Berth, append([]string{"attacher", "--csi-address", server.Endpoint}, s.flags()...)...)
	check(t, err)
	t.Cleanup(func() { attacher.Kill() })
	testenv.Eventually(t, func() error {
		if probe, err := csi.NewIdentityClient(server.Conn).Probe(ctx, &csi.ProbeRequest{}); !probe.GetReady().GetValue() {
			return errors.Join(errors.New("the controller is not active"), err)
		}
		return nil
	})
	return rightConfig
}

// withPassword returns a simulator's config with another password.
func withPassword(t *testing.T, simulated sim.Cloud, password string) string {
	config, err := os.ReadFile(simulated.ConfigFile())
	check(t, err)
	right := fmt.Sprintf("%q", simulated.Credentials()[0])
	if !strings.Contains(string(config), right) {
		t.Fatal("the password is not in the config")
	}
	return strings.ReplaceAll(string(config), right, `"`+password+`"`)
}

// failToAttachThroughKubernetes waits until the refused login has become an event.
func (s *stakeout) failToAttachThroughKubernetes() {
	t, ctx, client := s.t, s.t.Context(), s.api.Client
	name := metav1.ObjectMeta{Name: s.kind.Name}
	disk, err := s.rig.Cloud.CreateDisk("static", rig.GiB, s.vm.ID)
	check(t, err)
	_, err = client.CoreV1().Secrets(metav1.NamespaceDefault).Create(ctx, &corev1.Secret{ObjectMeta: name, StringData: csiSecrets}, metav1.CreateOptions{})
	check(t, err)
	_, err = client.CoreV1().PersistentVolumes().Create(ctx, &corev1.PersistentVolume{ObjectMeta: name, Spec: corev1.PersistentVolumeSpec{
		Capacity:    corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}, MountOptions: mountFlags,
		ClaimRef: &corev1.ObjectReference{Namespace: metav1.NamespaceDefault, Name: name.Name},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
			Driver: s.kind.Driver, VolumeHandle: string(disk.ID), ControllerPublishSecretRef: &corev1.SecretReference{Namespace: metav1.NamespaceDefault, Name: name.Name},
		}},
	}}, metav1.CreateOptions{})
	check(t, err)
	_, err = client.StorageV1().VolumeAttachments().Create(ctx, &storagev1.VolumeAttachment{ObjectMeta: name, Spec: storagev1.VolumeAttachmentSpec{
		Attacher: s.kind.Driver, NodeName: name.Name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &name.Name},
	}}, metav1.CreateOptions{})
	check(t, err)
	testenv.Eventually(t, func() error {
		events, err := client.CoreV1().Events("").List(ctx, metav1.ListOptions{FieldSelector: "reason=AttachFailed,involvedObject.name=" + name.Name})
		if err == nil && len(events.Items) == 0 {
			err = errors.New("no event tells of the failed attach")
		}
		return err
	})
}

func (s *stakeout) failToMount() {
	t, ctx := s.t, s.t.Context()
	claim := rig.Claim("with-secrets")
	claim.Secrets, claim.VolumeCapabilities[0].GetMount().MountFlags = csiSecrets, mountFlags
	var volume rig.Volume
	testenv.Eventually(t, func() (err error) {
		volume, err = s.controller.Create(ctx, claim)
		return s.failed(err)
	})
	slot, err := s.controller.Attach(ctx, volume, s.vm.NodeID)
	check(t, err)
	for _, flags := range [][]string{mountFlags, {"logdev=" + planted}, {strings.Repeat(planted, 1000)}} {
		volume.Capability.GetMount().MountFlags = flags
		_, stageErr := s.node.NodeStageVolume(ctx, &csi.NodeStageVolumeRequest{
			VolumeId: string(volume.ID), PublishContext: slot, VolumeCapability: volume.Capability, StagingTargetPath: s.node.StagingPath(volume), Secrets: csiSecrets,
		})
		_, publishErr := s.node.NodePublishVolume(ctx, &csi.NodePublishVolumeRequest{
			VolumeId: string(volume.ID), PublishContext: slot, VolumeCapability: volume.Capability, Secrets: csiSecrets,
			StagingTargetPath: s.node.StagingPath(volume), TargetPath: s.node.TargetPath(volume),
		})
		if s.failed(stageErr) == nil || s.failed(publishErr) == nil {
			t.Errorf("mounted with the flags %.80q", flags)
		}
	}
}

// sufferEachFault lets each kind strike reads, writes, polls and logins.
func (s *stakeout) sufferEachFault() {
	faults := s.rig.Cloud.Faults()
	for i, kind := range faultKinds {
		for j, operation := range []sim.Operation{sim.ReadDisk, sim.List, sim.CreateDisk, sim.Poll} {
			faults.Inject(sim.Fault{Kind: kind, Operation: operation, Delay: time.Millisecond})
			s.createAndList(fmt.Sprint("faulty-", i, "-", j))
			faults.Clear()
		}
	}
	for _, kind := range []sim.FaultKind{sim.LoseReply, sim.ServerError, sim.Throttle, sim.Refuse} {
		faults.Inject(sim.Fault{Kind: sim.ExpireLogin, Times: 1})
		faults.Inject(sim.Fault{Kind: kind, Operation: sim.Login})
		s.createAndList("locked-out")
		faults.Clear()
	}
}

func (s *stakeout) createAndList(name string) {
	ctx, cancel := context.WithTimeout(s.t.Context(), 2*time.Second)
	defer cancel()
	claim := rig.Claim(name)
	claim.Secrets = csiSecrets
	_, createErr := s.controller.Create(ctx, claim)
	_, listErr := s.controller.ListSnapshots(ctx, &csi.ListSnapshotsRequest{Secrets: csiSecrets})
	s.failures = append(s.failures, createErr, listErr)
}

func (s *stakeout) search() {
	t, said := s.t, map[string]string{"an error": errors.Join(s.failures...).Error()}
	for _, name := range []string{"controller", "attacher", s.vm.Name} {
		log, err := os.ReadFile(filepath.Join(s.rig.Dir, name+".log"))
		check(t, err)
		said["the log of "+name] = string(log)
	}
	if !strings.Contains(said["the log of controller"], "DEBUG") {
		t.Error("the controller's log has no debug line")
	}
	for _, address := range s.metrics {
		said["the metrics at "+address] = scrape(t, address)
	}
	for _, path := range []string{"/api/v1/events", "/api/v1/nodes", "/api/v1/namespaces/default/configmaps", "/apis/storage.k8s.io/v1/volumeattachments"} {
		objects, err := s.api.Client.Discovery().RESTClient().Get().AbsPath(path).SetHeader("Accept", "application/json").DoRaw(t.Context())
		check(t, err)
		said[path] = string(objects)
	}
	credentials := append(s.rig.Cloud.Credentials(), s.api.Config.BearerToken)
	if len(credentials) < 4 {
		t.Errorf("only %d credentials are known, so the simulator handed out too few", len(credentials))
	}
	for where, text := range said {
		exposed(t, where, text, credentials...)
	}
}

// brokenConfigs returns the ways in which a person may spoil the line that holds the password.
func brokenConfigs(config string) (broken []string) {
	quoted := `"` + planted + `"`
	before, after, _ := strings.Cut(config, quoted)
	for _, spoilt := range []string{
		planted, `"` + planted, planted + `"`, `"\q` + planted + `"`, "x#" + planted, `"x" ` + planted, `"x"` + "\n" + planted + "\n", `"x"` + "\n" + planted + " = 1\n",
		`["` + planted + `"]`, `{"` + planted + `": 1}`, `"` + planted + "\x00\"", `"` + planted + "\xff\"",
	} {
		broken = append(broken, before+spoilt+after)
	}
	broken = append(broken, before+`"`+planted, planted, strings.Replace(config, "127.0.0.1", "user:"+planted+"@127.0.0.1", 1))
	for _, password := range []string{"*" + planted, "!" + planted + " x", "[" + planted + "]", `"` + planted, "x: " + planted, "!!int " + planted, "x\n    " + planted} {
		broken = append(broken, "vcenter:\n  lab:\n    server: 127.0.0.1\n    port: 0x\n    user: someone\n    password: "+password+"\n")
	}
	return broken
}

func TestABrokenConfigShowsNoPassword(t *testing.T) {
	for _, kind := range clouds.All() {
		t.Run(kind.Name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			simulated, err := kind.Start(sim.Options{Dir: dir})
			check(t, err)
			lab := &rig.Rig{Berth: berth(t), Kind: kind.Name, Cloud: simulated, Dir: dir}
			t.Cleanup(func() { check(t, errors.Join(lab.Close(), simulated.Close())) })
			for i, config := range brokenConfigs(withPassword(t, simulated, planted)) {
				check(t, os.WriteFile(simulated.ConfigFile(), []byte(config), 0o600))
				server, controller, err := lab.StartController(t.Context(), fmt.Sprint(i), "--log-level", "debug")
				if err == nil {
					// It is only the wrong password, then.
					_, err = controller.Create(t.Context(), rig.Claim("refused"))
					err = fmt.Errorf("%w\n%s", err, server.Log())
					server.Kill()
				}
				exposed(t, fmt.Sprintf("with the config %q, the controller", config), err.Error())
			}
		})
	}
}
