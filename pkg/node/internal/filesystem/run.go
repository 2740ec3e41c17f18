package filesystem

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/node/internal/device"
)

// devicePath is how a program names the device: the very one that was examined,
// whatever has become of its name in /dev.
const devicePath = "/proc/self/fd/3"

// maxOutputBytes leaves room for the next step in a Kubernetes event.
const maxOutputBytes = 512

// lifetime says what becomes of a program when the plugin is killed. Either way it
// holds the device's lock until it has ended.
type lifetime int

const (
	killWithPlugin lifetime = iota
	// outlivePlugin is for programs that rewrite a user's file system, and are safest left to finish.
	outlivePlugin
)

type result struct {
	name   string
	disk   *device.Handle
	output string
	// code is negative if the program did not start, or was killed.
	code int
	err  error
}

func run(disk *device.Handle, life lifetime, name string, args ...string) result {
	done := result{name: name, disk: disk, code: -1}
	// A pipe would kill a program that writes to it once the plugin has gone.
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		done.err = err
		return done
	}
	output := os.NewFile(uintptr(fd), name)
	defer output.Close()

	command := exec.Command(program(name), args...)
	command.Env = append(os.Environ(), "LC_ALL=C")
	command.Stdout, command.Stderr, command.ExtraFiles = output, output, []*os.File{disk.File()}
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if life == killWithPlugin {
		// The signal is sent when the thread that started the program ends.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		command.SysProcAttr.Pdeathsig = syscall.SIGKILL
	}
	done.err = command.Run()
	done.code = command.ProcessState.ExitCode()
	done.output = strings.ReplaceAll(excerpt(output), devicePath, disk.Path)
	return done
}

// excerpt keeps both ends of a long output: mkfs gives the cause first, and e2fsck last.
func excerpt(output *os.File) string {
	part := func(offset, length int64) string {
		text, _ := io.ReadAll(io.NewSectionReader(output, offset, length)) // The exit code decides.
		return string(text)
	}
	const half = maxOutputBytes / 2
	if size, _ := output.Seek(0, io.SeekEnd); size > maxOutputBytes {
		return part(0, half) + " ... " + part(size-half, half)
	}
	return part(0, maxOutputBytes)
}

func (r result) failure(next string) error {
	return cloud.Errorf(cloud.Precondition, "%s failed on %s (%w): %q; %s", r.name, r.disk, r.err, strings.Join(strings.Fields(r.output), " "), next)
}

// program also looks in /usr/sbin, which PATH often lacks.
func program(name string) string {
	if _, err := exec.LookPath(name); err != nil {
		return filepath.Join("/usr/sbin", name)
	}
	return name
}
