// Package testcluster runs a real Kubernetes cluster on this machine: a control
// plane, two nodes with kubelet and containerd, a simulated cloud, and Berth,
// built from the Dockerfile and installed from the chart. It needs root.
//
// A program that uses it runs itself again in three roles:
//
//	launcher       builds the images, and cleans up however the rest ends
//	└ cluster      PID 1 of new network, mount and PID namespaces; holds the simulator
//	  └ node (2)   PID 1 of further ones; runs containerd and kubelet
//
// It calls Enter first, which serves the two inner roles, and then Launch.
package testcluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/testenv"
)

const (
	// Dir holds all of the cluster's files. There is one cluster at a time.
	Dir = "/var/cache/berth-cluster"
	// Kubeconfig works inside the cluster's namespaces and on the host.
	Kubeconfig = Dir + "/kubeconfig"

	launcherPIDFile = Dir + "/launcher.pid"
	cloudVariable   = "BERTH_CLUSTER_CLOUD"
	nodeVariable    = "BERTH_CLUSTER_NODE"
	rootVariable    = "BERTH_CLUSTER_SOURCE"
	// logsVariable names a directory that receives the logs before they are removed.
	logsVariable = "BERTH_CLUSTER_LOGS"
	// hostNetworkFD is where the cluster's process finds the host's network namespace.
	hostNetworkFD = 3
)

// Enter returns at once in a program that a person started. In the cluster's
// process it starts the cluster, calls use, and exits with its result.
func Enter(use func(*Cluster) int) {
	if name := os.Getenv(nodeVariable); name != "" {
		fmt.Fprintln(os.Stderr, "the node stopped:", runNode(name))
		os.Exit(1)
	}
	if name := os.Getenv(cloudVariable); name != "" {
		os.Exit(runCluster(Kind(name), use))
	}
}

func runCluster(kind Kind, use func(*Cluster) int) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	result := make(chan int, 1)
	go func() {
		cluster, err := start(ctx, kind)
		if err != nil {
			fmt.Fprintln(os.Stderr, "cannot start the cluster:", err)
			result <- 1
			return
		}
		result <- use(cluster)
	}()
	// Nothing is stopped here: the kernel ends every process of the namespace with this one.
	select {
	case status := <-result:
		return status
	case <-ctx.Done():
		return 1
	}
}

// Launch runs this program again, with the same arguments, inside a new cluster.
// It returns when that has ended, or ctx has, and nothing is left.
func Launch(ctx context.Context, kind Kind) (err error) {
	source, err := sourceRoot()
	if err != nil {
		return err
	}
	lock, err := lockDir(unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return errors.New("a cluster is up already; `make cluster-down` removes it")
	} else if err != nil {
		return err
	}
	defer lock.Close()
	if err := cleanUp(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, saveLogs(string(kind)), cleanUp(), os.Remove(Dir)) }()
	if err := os.WriteFile(launcherPIDFile, []byte(strconv.Itoa(os.Getpid())), 0o600); err != nil {
		return err
	}
	if _, err := snapshotModule(ctx, source); err != nil {
		return err
	}
	if err := buildImages(ctx, source); err != nil {
		return fmt.Errorf("cannot build the images: %w", err)
	}
	if err := makeCgroups(); err != nil {
		return fmt.Errorf("cannot make cgroups: %w", err)
	}
	hostNetwork, err := os.Open("/proc/self/ns/net")
	if err != nil {
		return err
	}
	defer hostNetwork.Close()

	inner := exec.CommandContext(ctx, "/proc/self/exe", os.Args[1:]...)
	inner.Args[0] = os.Args[0]
	inner.Env = append(os.Environ(), cloudVariable+"="+string(kind), rootVariable+"="+source,
		"BERTH_TOOLS="+testenv.ToolsDir(), "TMPDIR="+Dir)
	inner.Stdout, inner.Stderr, inner.ExtraFiles = os.Stdout, os.Stderr, []*os.File{hostNetwork}
	return runEnclosed(inner, unix.CLONE_NEWNET)
}

// runEnclosed runs a command as PID 1, so that neither its children nor its mounts
// can outlive it or this process.
func runEnclosed(command *exec.Cmd, moreNamespaces uintptr) error {
	command.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWPID | moreNamespaces, Unshareflags: unix.CLONE_NEWNS, Pdeathsig: syscall.SIGKILL,
	}
	// The signal comes when the thread that started the child ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	return command.Run()
}

// Down removes the cluster that is up, or what a killed launcher has left.
func Down() error {
	lock, err := lockDir(unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		if err := stopLauncher(); err != nil {
			return err
		}
		lock, err = lockDir(0)
	}
	if err != nil {
		return err
	}
	defer lock.Close()
	return errors.Join(cleanUp(), os.RemoveAll(Dir))
}

func stopLauncher() error {
	text, err := os.ReadFile(launcherPIDFile)
	if err != nil {
		return fmt.Errorf("the cluster is just starting or stopping; try again: %w", err)
	}
	pid, err := strconv.Atoi(string(text))
	if err != nil {
		return fmt.Errorf("%s: %w", launcherPIDFile, err)
	}
	return unix.Kill(pid, unix.SIGTERM)
}

func lockDir(flags int) (*os.File, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the cluster needs root, for namespaces, mounts and loop devices")
	}
	if err := os.MkdirAll(Dir, 0o755); err != nil {
		return nil, err
	}
	dir, err := os.Open(Dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|flags); err != nil {
		return nil, errors.Join(err, dir.Close())
	}
	return dir, nil
}

func sourceRoot() (string, error) {
	goMod, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return "", fmt.Errorf("cannot run go: %w", err)
	}
	root := filepath.Dir(strings.TrimSpace(string(goMod)))
	if _, err := os.Stat(filepath.Join(root, chartDir)); err != nil {
		return "", fmt.Errorf("run this in Berth's source tree: %w", err)
	}
	return root, nil
}

func saveLogs(cloudName string) error {
	target := os.Getenv(logsVariable)
	if target == "" {
		return nil
	}
	return filepath.WalkDir(Dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || filepath.Ext(path) != ".log" {
			return err
		}
		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		return writeFile(filepath.Join(target, cloudName, strings.TrimPrefix(path, Dir)), content)
	})
}

func writeFile(path string, content []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(path, content, 0o600)
}

// await waits until check returns nil, and gives its last error if that takes too long.
func await(ctx context.Context, check func() error) error {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Minute)
	defer cancel()
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(200 * time.Millisecond):
		}
	}
}
