package testcluster

import (
	"embed"
	"errors"
	"fmt"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/nodefacts"
	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/pkg/cloud"
)

// metadataAddress is where each node finds its own VM's instance metadata.
const metadataAddress = "127.0.0.1:8169"

//go:embed config
var nodeConfig embed.FS

// Node is a Kubernetes node on a simulated VM of the same name. It has no providerID.
type Node struct {
	Name string

	cluster *Cluster
	address string
	network network
	init    *exec.Cmd
}

func (c *Cluster) newNode(number int, name string) (n *Node, err error) {
	n = &Node{Name: name, cluster: c, address: fmt.Sprint("10.200.0.", number)}
	if n.network, err = c.network.newNetwork(n.address); err != nil {
		return nil, err
	}
	kubelet := n.address + ":10250"
	return n, errors.Join(
		n.writeConfig(),
		addLocalAddress(n.address),
		c.network.forward(kubelet, n.network, kubelet),
		n.serveMetadata(),
	)
}

func (n *Node) writeConfig() error {
	dir := nodeDir(n.Name)
	values := map[string]string{"NODE_DIR": dir, "SHELL_IMAGE": ShellImage, "STARTUP_TAINT": nodefacts.StartupTaint(n.cluster.Kind.Driver())}
	entries, err := nodeConfig.ReadDir("config")
	for _, entry := range entries {
		text, readErr := nodeConfig.ReadFile("config/" + entry.Name())
		err = errors.Join(err, readErr, writeFile(filepath.Join(dir, entry.Name()), fill(string(text), values)))
	}
	return err
}

func (n *Node) serveMetadata() error {
	if n.VM().MetadataURL == "" {
		return nil
	}
	listener, err := n.network.listen(metadataAddress)
	if err != nil {
		return err
	}
	proxy := &httputil.ReverseProxy{Rewrite: func(request *httputil.ProxyRequest) {
		// Read each time, since the VM can be rebuilt. Without one, the request fails.
		if target, err := url.Parse(n.VM().MetadataURL); err == nil {
			request.SetURL(target)
		}
	}}
	go func() { _ = http.Serve(listener, proxy) }() // It serves until this process ends.
	return nil
}

// VM returns the true state of the node's VM, and the zero VM if that was deleted.
func (n *Node) VM() sim.VM {
	for _, vm := range n.cluster.Cloud.VMs() {
		if vm.Name == n.Name {
			return vm
		}
	}
	return sim.VM{}
}

// Boot powers on a node that was killed. Its disks come back under new names. It
// does not wait for kubelet.
func (n *Node) Boot() error {
	vm := n.VM().ID
	if err := n.cluster.Cloud.SetPower(vm, cloud.PoweredOn); err != nil {
		return err
	}
	return errors.Join(n.cluster.guest(vm).Reboot(), n.start())
}

func (n *Node) start() error {
	log, err := openLog(nodeDir(n.Name), "init")
	if err != nil {
		return err
	}
	defer log.Close()
	n.init = exec.Command("/proc/self/exe", n.VM().HostRoot, n.address)
	n.init.Args[0] = n.Name
	n.init.Env = []string{nodeVariable + "=" + n.Name, "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "BERTH_TOOLS=" + os.Getenv("BERTH_TOOLS")}
	n.init.Dir, n.init.Stdout, n.init.Stderr = "/", log, log
	n.init.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC, Unshareflags: unix.CLONE_NEWNS, Setsid: true,
	}
	return n.network.do(n.init.Start)
}

// Kill ends every process of the node at once. The cloud still has its VM as running.
func (n *Node) Kill() error {
	if err := n.init.Process.Kill(); err != nil {
		return err
	}
	_, err := n.init.Process.Wait()
	return err
}

// RestartKubelet kills the node's kubelet. Another starts a second later.
func (n *Node) RestartKubelet() error { return n.init.Process.Signal(restartKubelet) }

// KillContainer ends a container's processes with SIGKILL, which Kubernetes never
// sends without a warning. The ID is the one in a pod's status.
func (n *Node) KillContainer(id string) error {
	hierarchies, err := readCgroups()
	if err != nil {
		return err
	}
	cgroup := filepath.Join(hierarchies[0].Parent, n.Name, "k8s.io", strings.TrimPrefix(id, "containerd://"))
	pids, err := os.ReadFile(filepath.Join(cgroup, "cgroup.procs"))
	for field := range strings.FieldsSeq(string(pids)) {
		if pid, _ := strconv.Atoi(field); pid > 0 {
			err = errors.Join(err, unix.Kill(pid, unix.SIGKILL))
		}
	}
	return err
}

// failure returns what the node's PID 1 said before it gave up, if it has.
func (n *Node) failure() error {
	if text, _ := os.ReadFile(filepath.Join(nodeDir(n.Name), "init.log")); len(text) > 0 {
		return fmt.Errorf("%s: %s", n.Name, text)
	}
	return nil
}
