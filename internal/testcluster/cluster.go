package testcluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/sim/azure"
	"github.com/berth-csi/berth/internal/sim/vsphere"
	"github.com/berth-csi/berth/internal/testenv"
	"github.com/berth-csi/berth/internal/testenv/apiserver"
)

const (
	// The API's Service gets the first address of the range, which every node's
	// loopback device has. That stands in for kube-proxy.
	serviceRange   = "127.0.0.0/24"
	serviceAddress = "127.0.0.1:443"
	// The cluster's ports are opened on the host too, so they stay below its usual range.
	localPorts = "20000 29000"
)

// Cluster is a running cluster. Pods must use the host's network.
type Cluster struct {
	Kind Kind
	// Cloud has the VMs node-1 and node-2, each in a zone of its own.
	Cloud sim.Cloud
	// One of these is the same simulator, with the controls that only it has.
	Azure   *azure.Cloud
	VSphere *vsphere.Cloud
	Nodes   []*Node
	// Client and Dynamic have every right.
	Client  kubernetes.Interface
	Dynamic dynamic.Interface
	// Source is the root of Berth's source tree, where commands run.
	Source string

	network network
	caFile  string
}

func start(ctx context.Context, kind Kind) (c *Cluster, err error) {
	c = &Cluster{Kind: kind, Source: os.Getenv(rootVariable)}
	host := network{os.NewFile(hostNetworkFD, "the host's network")}
	if c.network, err = currentNetwork(); err != nil {
		return nil, err
	}
	if err := errors.Join(mount("proc", "/proc", ""), addLocalAddress("127.0.0.2"),
		os.WriteFile("/proc/sys/net/ipv4/ip_local_port_range", []byte(localPorts), 0)); err != nil {
		return nil, err
	}
	cloudAddress, err := c.startCloud()
	if err != nil {
		return nil, fmt.Errorf("cannot start the simulator: %w", err)
	}
	apiAddress, err := c.startAPIServer(ctx)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(host.forward(apiAddress, c.network, apiAddress), host.forward(cloudAddress, c.network, cloudAddress)); err != nil {
		return nil, fmt.Errorf("cannot open the cluster to the host: %w", err)
	}
	for i, vm := range c.Cloud.VMs() {
		node, err := c.newNode(i+1, vm.Name)
		if err != nil {
			return nil, err
		}
		c.Nodes = append(c.Nodes, node)
		if err := errors.Join(
			node.network.forward(serviceAddress, c.network, apiAddress),
			node.network.forward(apiAddress, c.network, apiAddress),
			node.network.forward(cloudAddress, c.network, cloudAddress),
			node.start(),
		); err != nil {
			return nil, err
		}
	}
	if err := c.startControllers(ctx); err != nil {
		return nil, err
	}
	if err := c.firstInstall(ctx); err != nil {
		return nil, fmt.Errorf("%w\n%s", err, c.Report(ctx))
	}
	return c, nil
}

func (c *Cluster) startAPIServer(ctx context.Context) (address string, err error) {
	server, err := apiserver.Start(ctx, apiserver.Options{HasControllers: true, Flags: []string{
		"--service-cluster-ip-range=" + serviceRange, "--kubelet-preferred-address-types=InternalIP",
	}})
	if err != nil {
		return "", err
	}
	c.Client = server.Client
	if c.Dynamic, err = dynamic.NewForConfig(server.Config); err != nil {
		return "", err
	}
	return strings.TrimPrefix(server.Config.Host, "https://"),
		errors.Join(os.Link(server.Kubeconfig, Kubeconfig), writeFile(Dir+"/ca.crt", server.Config.CAData))
}

func (c *Cluster) startControllers(ctx context.Context) error {
	const kubeconfig = "--kubeconfig=" + Kubeconfig
	_, managerErr := startDaemon(Dir, "kube-controller-manager", kubeconfig, "--secure-port=0", "--leader-elect=false",
		"--root-ca-file="+Dir+"/ca.crt", "--flex-volume-plugin-dir="+Dir+"/flexvolume", "--controllers=*,-serviceaccount-token-controller",
		"--kube-api-qps=200", "--kube-api-burst=400",
		"--node-monitor-period=1s", "--node-monitor-grace-period=15s", "--pvclaimbinder-sync-period=2s")
	_, schedulerErr := startDaemon(Dir, "kube-scheduler", kubeconfig, "--secure-port=0", "--leader-elect=false")
	if err := errors.Join(managerErr, schedulerErr); err != nil {
		return err
	}
	crds, err := c.SnapshotCRDs(ctx)
	if err != nil {
		return err
	}
	if _, err := c.Run(ctx, "kubectl", "create", "--validate=false", "--filename="+strings.Join(crds, ",")); err != nil {
		return err
	}
	_, err = startDaemon(Dir, "snapshot-controller", kubeconfig, "--kube-api-qps=200", "--kube-api-burst=400",
		"--leader-election", "--leader-election-namespace=kube-system", "--leader-election-lease-duration=5m", "--leader-election-renew-deadline=4m",
		"--retry-crd-interval-max=5m", "--retry-interval-max=2s", "--feature-gates=CSIVolumeGroupSnapshot=false")
	return err
}

// SnapshotCRDs returns the files that define the snapshot API.
func (c *Cluster) SnapshotCRDs(ctx context.Context) ([]string, error) {
	module, err := snapshotModule(ctx, c.Source)
	if err != nil {
		return nil, err
	}
	return filepath.Glob(filepath.Join(module, "config/crd/snapshot.*.yaml"))
}

// snapshotModule returns the directory of the snapshot API's module. Outside the
// cluster's network, it downloads the module if need be.
func snapshotModule(ctx context.Context, source string) (string, error) {
	dir, err := exec.CommandContext(ctx, "go", "-C", filepath.Join(source, "tools"), "list", "-f", "{{.Module.Dir}}",
		"github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1").Output()
	if err != nil {
		return "", fmt.Errorf("cannot find the snapshot CRDs' module: %w", err)
	}
	return strings.TrimSpace(string(dir)), nil
}

// Run runs a program, such as kubectl, helm or sh, against the cluster and returns
// its output. The error has what it wrote to standard error.
func (c *Cluster) Run(ctx context.Context, program string, args ...string) (string, error) {
	path, err := testenv.FindTool(program)
	if err != nil {
		return "", fmt.Errorf("needs %w", err)
	}
	var output, complaints bytes.Buffer
	command := exec.CommandContext(ctx, path, args...)
	command.Dir, command.Stdout, command.Stderr = c.Source, &output, &complaints
	command.Env = []string{"HOME=" + Dir, "TMPDIR=" + Dir, "KUBECONFIG=" + Kubeconfig, "PATH=" + ToolsPath() + ":" + os.Getenv("PATH")}
	if err := command.Run(); err != nil {
		return output.String(), fmt.Errorf("%s %s: %w: %s", program, strings.Join(args, " "), err, &complaints)
	}
	return output.String(), nil
}

// ToolsPath is the directory where `make tools` puts kubectl and helm.
func ToolsPath() string { return filepath.Join(testenv.ToolsDir(), "conda", "bin") }

// Node returns the node of that name, or nil.
func (c *Cluster) Node(name string) *Node {
	for _, node := range c.Nodes {
		if node.Name == name {
			return node
		}
	}
	return nil
}

// Report describes the nodes, the pods and Berth's recent logs, to explain a failure.
func (c *Cluster) Report(ctx context.Context) string {
	var report strings.Builder
	for _, args := range [][]string{
		{"get", "nodes,pods,volumeattachments", "--all-namespaces", "--output=wide"},
		{"events", "--namespace=" + c.Kind.Namespace(), "--types=Warning"},
		{"logs", "--namespace=" + c.Kind.Namespace(), "--selector=app.kubernetes.io/name=berth", "--all-containers", "--prefix", "--ignore-errors", "--tail=12"},
	} {
		output, err := c.Run(ctx, "kubectl", append(args, "--request-timeout=20s")...)
		report.WriteString(output)
		if err != nil {
			fmt.Fprintln(&report, err)
		}
	}
	return report.String()
}
