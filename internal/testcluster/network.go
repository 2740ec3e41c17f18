package testcluster

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/internal/testenv"
)

// network is a network namespace. Those of the cluster have only a loopback
// device, and reach one another through forwarded ports alone.
type network struct{ file *os.File }

func currentNetwork() (network, error) {
	file, err := os.Open("/proc/thread-self/ns/net")
	return network{file}, err
}

// newNetwork makes a namespace whose loopback device also has an address.
func (n network) newNetwork(address string) (made network, err error) {
	err = n.do(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		made, err = currentNetwork()
		return errors.Join(err, addLocalAddress(address))
	})
	return made, err
}

func addLocalAddress(address string) error {
	ip, err := testenv.FindTool("ip")
	if err != nil {
		return err
	}
	for _, args := range [][]string{{"link", "set", "lo", "up"}, {"address", "replace", address + "/32", "dev", "lo"}} {
		if output, err := exec.Command(ip, args...).CombinedOutput(); err != nil {
			return fmt.Errorf("ip %v: %w: %s", args, err, output)
		}
	}
	return nil
}

// do calls work on a thread in the namespace. Sockets and processes that it makes stay there.
func (n network) do(work func() error) error {
	runtime.LockOSThread()
	home, err := currentNetwork()
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer home.file.Close()
	if err = n.enter(); err == nil {
		err = work()
	}
	if homeErr := home.enter(); homeErr != nil {
		return errors.Join(err, homeErr) // Still locked, so the thread serves no other goroutine.
	}
	runtime.UnlockOSThread()
	return err
}

func (n network) enter() error { return unix.Setns(int(n.file.Fd()), unix.CLONE_NEWNET) }

func (n network) listen(address string) (listener net.Listener, err error) {
	err = n.do(func() (err error) {
		listener, err = net.Listen("tcp4", address)
		return err
	})
	return listener, err
}

// forward passes connections to an address here on to one in another namespace.
func (n network) forward(address string, other network, target string) error {
	listener, err := n.listen(address)
	if err != nil {
		return err
	}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go other.relay(client, target)
		}
	}()
	return nil
}

func (n network) relay(client net.Conn, target string) {
	defer client.Close()
	var server net.Conn
	if n.do(func() (err error) { server, err = net.Dial("tcp4", target); return err }) != nil {
		return
	}
	defer server.Close()
	// A failed copy ends the connection, which is how both sides learn of it.
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	}()
	_, _ = io.Copy(client, server)
}
