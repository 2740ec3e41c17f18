package rig

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/berth-csi/berth/internal/sim"
)

// Rig starts berth processes for one simulated cloud.
type Rig struct {
	// Berth is the path of the program.
	Berth string
	// Kind is the value for --cloud.
	Kind  string
	Cloud sim.Cloud
	// Dir receives sockets, logs and mounts. Sockets need a short path.
	Dir string

	mu      sync.Mutex
	servers []*Server
}

// Server is a running berth controller or node, and a connection to it.
type Server struct {
	*Process
	// Endpoint is of the form unix://PATH.
	Endpoint string
	Conn     *grpc.ClientConn
}

// Build returns $BERTH_BINARY, which make sets, or else builds berth into dir.
func Build(dir string) (string, error) {
	if built := os.Getenv("BERTH_BINARY"); built != "" {
		return built, nil
	}
	path := filepath.Join(dir, "berth")
	build := exec.Command("go", "build", "-ldflags=-s -w", "-o", path, "github.com/berth-csi/berth/cmd/berth")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("cannot build berth: %w\n%s", err, output)
	}
	return path, nil
}

// StartController starts a controller. A name that is used again gets the same
// socket and log.
func (r *Rig) StartController(ctx context.Context, name string, flags ...string) (*Server, Controller, error) {
	server, err := r.start(ctx, name, append([]string{"controller", "--cloud-config", r.Cloud.ConfigFile()}, flags...))
	if err != nil {
		return nil, Controller{}, err
	}
	return server, NewController(server.Conn), nil
}

// StartNode starts the node plugin of a VM, which must have a guest.
func (r *Rig) StartNode(ctx context.Context, vm sim.VM, flags ...string) (*Server, Node, error) {
	if vm.HostRoot == "" {
		return nil, Node{}, fmt.Errorf("VM %s has no guest", vm.Name)
	}
	kubeletDir := filepath.Join(r.Dir, vm.Name)
	args := []string{"node", "--host-root", vm.HostRoot, "--kubelet-dir", kubeletDir}
	if vm.MetadataURL != "" {
		args = append(args, "--metadata-url", vm.MetadataURL)
	}
	if err := os.MkdirAll(kubeletDir, 0o750); err != nil {
		return nil, Node{}, err
	}
	server, err := r.start(ctx, vm.Name, append(args, flags...))
	if err != nil {
		return nil, Node{}, err
	}
	return server, Node{csi.NewNodeClient(server.Conn), kubeletDir}, nil
}

func (r *Rig) start(ctx context.Context, name string, args []string) (*Server, error) {
	return r.StartServer(ctx, name, func(endpoint string) []string {
		return slices.Concat([]string{r.Berth}, args, []string{"--cloud", r.Kind, "--endpoint", endpoint})
	})
}

// StartServer starts any CSI plugin, and waits until it answers at the endpoint
// that its command was made for.
func (r *Rig) StartServer(ctx context.Context, name string, command func(endpoint string) []string) (*Server, error) {
	path := filepath.Join(r.Dir, name)
	server := &Server{Endpoint: "unix://" + path + ".sock"}
	var err error
	if server.Conn, err = Dial(server.Endpoint); err != nil {
		return nil, err
	}
	words := command(server.Endpoint)
	if server.Process, err = Start(path+".log", nil, words[0], words[1:]...); err != nil {
		return nil, errors.Join(err, server.Conn.Close())
	}
	r.mu.Lock()
	r.servers = append(slices.DeleteFunc(r.servers, (*Server).closeIfEnded), server)
	r.mu.Unlock()

	running, stop := server.while(ctx)
	defer stop()
	if _, err := csi.NewIdentityClient(server.Conn).Probe(running, &csi.ProbeRequest{}, grpc.WaitForReady(true)); err != nil {
		return nil, errors.Join(context.Cause(running), err)
	}
	return server, nil
}

func (s *Server) closeIfEnded() bool {
	select {
	case <-s.Ended():
		_ = s.Conn.Close() // Its owner may have closed it.
		return true
	default:
		return false
	}
}

// Dial connects to a CSI endpoint, and reconnects at once after a restart.
func Dial(endpoint string) (*grpc.ClientConn, error) {
	return grpc.NewClient(endpoint,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 5 * time.Millisecond, Multiplier: 1.5, MaxDelay: 100 * time.Millisecond},
			MinConnectTimeout: time.Minute,
		}))
}

// Close kills what still runs, and unmounts what is left under Dir.
func (r *Rig) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, server := range r.servers {
		server.Kill()
		server.closeIfEnded()
	}
	r.servers = nil
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(r.Dir))
	for _, mount := range slices.Backward(mounts) {
		err = errors.Join(err, unix.Unmount(mount.Mountpoint, unix.MNT_DETACH))
	}
	return err
}
