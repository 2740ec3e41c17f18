// Package apiserver runs a real etcd and kube-apiserver on loopback, for tests and
// the benchmark. There is no controller manager, scheduler or kubelet.
package apiserver

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/berth-csi/berth/internal/testenv"
)

const startTimeout = 5 * time.Minute

// ErrNotInstalled means that etcd or kube-apiserver was not found.
var ErrNotInstalled = errors.New("a program is missing")

// Options are optional settings.
type Options struct {
	// Flags are passed to kube-apiserver after its usual ones.
	Flags []string
	// HasControllers says that the caller runs a controller manager.
	HasControllers bool
}

// Server is a running API server. RBAC is on, so a copy of Config with Impersonate
// set has only that user's rights.
type Server struct {
	// Config has every right and no rate limit. Copy it before changing it.
	Config *rest.Config
	// Kubeconfig is the path of a file with the same connection.
	Kubeconfig string
	Client     kubernetes.Interface

	dir       string
	processes []*Process
}

// Start returns once the server is ready. ctx bounds only the start.
func Start(ctx context.Context, options Options) (*Server, error) {
	etcd, etcdErr := testenv.FindTool("etcd")
	apiserver, apiserverErr := testenv.FindTool("kube-apiserver")
	if err := errors.Join(etcdErr, apiserverErr); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotInstalled, err)
	}
	dir, err := os.MkdirTemp("", "berth-api-")
	if err != nil {
		return nil, err
	}
	s := &Server{dir: dir, Kubeconfig: filepath.Join(dir, "kubeconfig")}
	if err := s.start(ctx, etcd, apiserver, options); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Close ends both programs and removes their files.
func (s *Server) Close() error {
	for _, process := range slices.Backward(s.processes) {
		process.Kill()
	}
	return os.RemoveAll(s.dir)
}

func (s *Server) start(ctx context.Context, etcd, apiserver string, options Options) error {
	port, err := freePort()
	if err != nil {
		return err
	}
	if err := s.writeCredentials(port); err != nil {
		return err
	}
	// etcd wants host:port, and takes it for the name of a socket in its directory.
	const clients, peers = "unix://etcd:1", "unix://etcd:2"
	if err := s.run(etcd, "--data-dir=etcd", "--unsafe-no-fsync", "--log-level=warn",
		"--listen-client-urls="+clients, "--advertise-client-urls="+clients,
		"--listen-peer-urls="+peers, "--initial-advertise-peer-urls="+peers, "--initial-cluster=default="+peers,
	); err != nil {
		return err
	}
	etcdSocket := filepath.Join(s.dir, "etcd:1")
	if err := s.await(ctx, func(context.Context) error { _, err := os.Stat(etcdSocket); return err }); err != nil {
		return err
	}
	if !options.HasControllers {
		// Each of these leaves work for a controller manager.
		const disable = "--disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition"
		options.Flags = append([]string{disable}, options.Flags...)
	}
	if err := s.run(apiserver, append([]string{
		"--etcd-servers=unix://" + etcdSocket,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", fmt.Sprint("--secure-port=", port),
		// Nothing publishes or dials a service address.
		"--endpoint-reconciler-type=none", "--service-cluster-ip-range=192.0.2.0/24",
		"--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key",
		"--token-auth-file=tokens.csv", "--authorization-mode=RBAC",
		"--service-account-issuer=https://localhost", "--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key",
		"--allow-privileged",
	}, options.Flags...)...); err != nil {
		return err
	}
	return s.await(ctx, s.ready)
}

func (s *Server) run(program string, args ...string) error {
	process, err := StartProcess(s.dir, program, args...)
	if err == nil {
		s.processes = append(s.processes, process)
	}
	return err
}

func (s *Server) writeCredentials(port int) error {
	certificate, key, err := cert.GenerateSelfSignedCertKey("127.0.0.1", nil, nil)
	if err != nil {
		return err
	}
	accountsKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return err
	}
	token := rand.Text()
	for name, content := range map[string][]byte{
		"tls.crt": certificate, "tls.key": key, "accounts.key": accountsKey,
		"tokens.csv": []byte(token + ",admin,admin,system:masters\n"),
	} {
		if err := os.WriteFile(filepath.Join(s.dir, name), content, 0o600); err != nil {
			return err
		}
	}
	const name = "local"
	s.Config = &rest.Config{
		Host: fmt.Sprint("https://127.0.0.1:", port), BearerToken: token, QPS: -1,
		TLSClientConfig: rest.TLSClientConfig{CAData: certificate},
	}
	if s.Client, err = kubernetes.NewForConfig(s.Config); err != nil {
		return err
	}
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: s.Config.Host, CertificateAuthorityData: certificate}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: token}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name}},
		CurrentContext: name,
	}, s.Kubeconfig)
}

func (s *Server) ready(ctx context.Context) error {
	if err := s.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error(); err != nil {
		return err
	}
	for _, namespace := range []string{metav1.NamespaceDefault, metav1.NamespaceSystem} {
		if _, err := s.Client.CoreV1().Namespaces().Get(ctx, namespace, metav1.GetOptions{}); err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) await(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for {
		err := check(ctx)
		if err == nil {
			return nil
		}
		for _, process := range s.processes {
			if err := process.Err(); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("the API server did not become ready: %w", err)
		case <-time.After(200 * time.Millisecond):
		}
	}
}

func freePort() (int, error) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return 0, err
	}
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port, nil
}
