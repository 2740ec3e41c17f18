package testcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/testenv"
)

const (
	containerdSocket = "/run/containerd/containerd.sock"
	// vmRoot is where each node finds its own VM's host root.
	vmRoot = "/run/vm"
	// restartKubelet is the signal that has a node kill its kubelet and start another.
	restartKubelet = unix.SIGHUP
)

// kernelSettings are what kubelet insists on. It reads them from private files, so
// that the host's stay as they are.
var kernelSettings = map[string]string{
	"vm/overcommit_memory": "1", "vm/panic_on_oom": "0",
	"kernel/panic": "10", "kernel/panic_on_oops": "1",
	"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
}

func nodeDir(name string) string { return filepath.Join(Dir, "nodes", name) }

// runNode is a node's PID 1. Its arguments are the VM's host root and the node's address.
func runNode(name string) error {
	// A cgroup namespace belongs to one thread, which must start every child.
	runtime.LockOSThread()
	hostRoot, address, dir := os.Args[1], os.Args[2], nodeDir(name)
	restarts := make(chan os.Signal, 1)
	signal.Notify(restarts, restartKubelet)
	if err := errors.Join(unix.Sethostname([]byte(name)), mountNode(dir, hostRoot), enterCgroups(name)); err != nil {
		return err
	}
	containerd, err := startDaemon(dir, "containerd", "--config="+filepath.Join(dir, "containerd.toml"))
	if err != nil {
		return err
	}
	if err := importImages(); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""); err != nil {
		return err
	}

	var kubelet atomic.Pointer[os.Process]
	go func() {
		for range restarts {
			if process := kubelet.Load(); process != nil {
				_ = process.Kill() // If it has ended, it is being restarted anyway.
			}
		}
	}()
	for {
		process, err := startDaemon(dir, "kubelet", "--config="+filepath.Join(dir, "kubelet.yaml"),
			"--kubeconfig="+Kubeconfig, "--node-ip="+address)
		if err != nil {
			return err
		}
		kubelet.Store(process)
		if reapUntil(process.Pid, containerd.Pid) == containerd.Pid {
			return errors.New("containerd ended")
		}
		time.Sleep(time.Second)
	}
}

// reapUntil collects orphans, as PID 1 must, until one of two children ends.
func reapUntil(one, other int) int {
	for {
		if pid, _ := unix.Wait4(-1, nil, 0, nil); pid == one || pid == other {
			return pid
		}
	}
}

func mountNode(dir, hostRoot string) error {
	err := errors.Join(
		mount("proc", "/proc", ""),
		mount("tmpfs", "/run", "mode=755"),
		bindDir(hostRoot, vmRoot),
		bindDir(filepath.Join(dir, "lib"), "/var/lib"),
		bindDir(filepath.Join(dir, "log"), "/var/log"),
	)
	for name, value := range kernelSettings {
		err = errors.Join(err, maskKernelSetting(name, value))
	}
	return errors.Join(err, maskKernelSetting("kernel/random/boot_id", uuid.NewString()))
}

func maskKernelSetting(name, value string) error {
	private := filepath.Join("/run/sysctl", name)
	return errors.Join(writeFile(private, []byte(value+"\n")), unix.Mount(private, "/proc/sys/"+name, "", unix.MS_BIND, ""))
}

func mount(fsType, target, options string) error {
	if err := errors.Join(os.MkdirAll(target, 0o755), unix.Mount(fsType, target, fsType, 0, options)); err != nil {
		return fmt.Errorf("cannot mount %s at %s: %w", fsType, target, err)
	}
	return nil
}

func bindDir(source, target string) error {
	if err := errors.Join(os.MkdirAll(source, 0o755), os.MkdirAll(target, 0o755), unix.Mount(source, target, "", unix.MS_BIND, "")); err != nil {
		return fmt.Errorf("cannot bind %s at %s: %w", source, target, err)
	}
	return nil
}

// startDaemon starts a tool, with its output added to a log in dir.
func startDaemon(dir, tool string, args ...string) (*os.Process, error) {
	path, err := testenv.FindTool(tool)
	if err != nil {
		return nil, fmt.Errorf("needs %w", err)
	}
	log, err := openLog(dir, tool)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	command := exec.Command(path, args...)
	command.Stdout, command.Stderr = log, log
	err = command.Start()
	return command.Process, err
}

func openLog(dir, name string) (*os.File, error) {
	return os.OpenFile(filepath.Join(dir, name+".log"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// importImages loads the images at a node's first boot.
func importImages() error {
	if err := await(context.Background(), func() error { _, err := os.Stat(containerdSocket); return err }); err != nil {
		return err
	}
	const done = "/var/lib/images-imported"
	if _, err := os.Stat(done); err == nil {
		return nil
	}
	archives, err := filepath.Glob(filepath.Join(imagesDir, "*.tar"))
	if err != nil {
		return err
	}
	for _, archive := range archives {
		if output, err := exec.Command("ctr", "--namespace=k8s.io", "images", "import", archive).CombinedOutput(); err != nil {
			return fmt.Errorf("cannot import %s: %w: %s", archive, err, output)
		}
	}
	return writeFile(done, nil)
}
