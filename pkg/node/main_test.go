package node_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/berth-csi/berth/internal/server"
	"github.com/berth-csi/berth/pkg/cloud/vsphere"
	"github.com/berth-csi/berth/pkg/node"
)

// roleVariable makes the test binary play another part.
const roleVariable = "BERTH_TEST_ROLE"

func TestMain(m *testing.M) {
	switch role := os.Getenv(roleVariable); {
	case role == "plugin":
		exit(servePlugin(os.Args[1], os.Args[2], os.Args[3]))
	case role == "cut":
		exit(cutShort(os.Args[1], os.Args[2:]))
	case role == "" && os.Geteuid() == 0:
		// In a namespace of their own, the mounts end with the tests and nothing else copies them.
		runtime.LockOSThread()
		tests := inRole("tests", os.Args[1:]...)
		tests.Stdout, tests.SysProcAttr.Unshareflags = os.Stdout, syscall.CLONE_NEWNS
		exit(tests.Run())
	default:
		m.Run()
	}
}

func exit(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func inRole(role string, args ...string) *exec.Cmd {
	command := exec.Command("/proc/self/exe", args...)
	command.Env, command.Stderr = append(os.Environ(), roleVariable+"="+role), os.Stderr
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return command
}

func servePlugin(socket, hostRoot, stateDir string) error {
	guest, err := vsphere.NewGuest(vsphere.GuestOptions{HostRoot: hostRoot})
	if err != nil {
		return err
	}
	service, err := node.New(node.Options{Guest: guest, HostRoot: hostRoot, StateDir: stateDir, Logger: quiet})
	if err != nil {
		return err
	}
	listener, err := server.Listen("unix://" + socket)
	if err != nil {
		return err
	}
	return server.CSI{Node: service, Logger: quiet}.Serve(context.Background(), listener)
}

// cutShort runs a program and kills it once it has made that many writes. It fails
// even if the program ends first, as if the plugin had died just then.
func cutShort(writesText string, program []string) error {
	writes, err := strconv.Atoi(writesText)
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	pid, err := syscall.ForkExec(program[0], program, &syscall.ProcAttr{Files: []uintptr{0, 1, 2, 3}, Sys: &syscall.SysProcAttr{Ptrace: true}})
	if err != nil {
		return err
	}
	for {
		var status syscall.WaitStatus
		if _, err := syscall.Wait4(pid, &status, 0, nil); err != nil {
			return err
		} else if status.Exited() {
			return fmt.Errorf("ran to the end with code %d", status.ExitStatus())
		} else if status.Signaled() {
			return fmt.Errorf("cut short by %v", status.Signal())
		}
		counters, err := os.ReadFile(fmt.Sprintf("/proc/%d/io", pid))
		if err != nil {
			return err
		}
		_, rest, _ := strings.Cut(string(counters), "syscw: ")
		var made int
		if _, err = fmt.Sscan(rest, &made); err == nil && made >= writes {
			err = syscall.Kill(pid, syscall.SIGKILL)
		} else if err == nil {
			err = syscall.PtraceSyscall(pid, 0)
		}
		if err != nil {
			return err
		}
	}
}
