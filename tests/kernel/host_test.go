//go:build kernel

package kernel

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/berth-csi/berth/internal/sim"
	"github.com/berth-csi/berth/internal/testenv"
)

// The guest prints lines that start with these, to reach QEMU's monitor and to give its verdict.
const monitorPrefix, passed = "QMP ", "GUEST PASSED"

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	var problems strings.Builder
	command := exec.Command(testenv.RequireTool(t, program), args...)
	command.Dir, command.Stderr = dir, &problems
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s %v: %v: %s", program, args, err, &problems)
	}
	return string(output)
}

// fetchKernel unpacks Debian's current kernel once, and returns its root and its release.
func fetchKernel(t *testing.T) (root, release string) {
	root = filepath.Join(testenv.ToolsDir(), "kernel")
	if _, err := os.Stat(root); err != nil {
		name := regexp.MustCompile(`linux-image-\d\S+`).FindString(run(t, "", "apt-cache", "depends", "linux-image-amd64"))
		must(t, os.MkdirAll(testenv.ToolsDir(), 0o755))
		work, err := os.MkdirTemp(testenv.ToolsDir(), "kernel-")
		must(t, err)
		defer os.RemoveAll(work)
		run(t, work, "apt-get", "download", name)
		run(t, work, "sh", "-c", "dpkg-deb -x ./*.deb root")
		run(t, work, "depmod", "-b", "root", strings.TrimPrefix(name, "linux-image-"))
		must(t, os.Rename(filepath.Join(work, "root"), root))
	}
	releases, err := os.ReadDir(filepath.Join(root, "lib/modules"))
	must(t, err)
	return root, releases[0].Name()
}

// buildInitramfs packs this test binary with the programs and modules that it needs.
func buildInitramfs(t *testing.T, dir, kernelRoot, release string) string {
	root := filepath.Join(dir, "root")
	add := func(from, to string) {
		content, err := os.ReadFile(from)
		must(t, err)
		must(t, os.MkdirAll(filepath.Dir(root+to), 0o755))
		must(t, os.WriteFile(root+to, content, 0o755))
	}
	self, err := os.Executable()
	must(t, err)
	programs := map[string]string{"test": self}
	for _, name := range []string{"busybox", "blkid", "mkfs.ext4", "e2fsck", "resize2fs"} {
		programs[name] = testenv.RequireTool(t, name)
	}
	for name, path := range programs {
		add(path, "/usr/sbin/"+name)
		libraries, _ := exec.Command("ldd", path).Output() // It fails on a static program.
		for _, library := range regexp.MustCompile(`/\S+`).FindAllString(string(libraries), -1) {
			add(library, library)
		}
	}

	script := "#!/usr/sbin/busybox sh\nexport PATH=/usr/sbin:/bin " + insideVariable + "=1\n" +
		"busybox mkdir -p /bin /proc /sys /dev /tmp /etc\n/usr/sbin/busybox --install -s /bin\nln -s /proc/mounts /etc/mtab\n" +
		"mount -t proc proc /proc\nmount -t sysfs sys /sys\nmount -t devtmpfs dev /dev\nmount -t tmpfs tmp /tmp\n"
	loaded := map[string]bool{}
	modules := run(t, "", "modprobe", "-d", kernelRoot, "-S", release, "--show-depends", "-a", "crc32c_generic", "vmw_pvscsi", "sd_mod", "nvme", "ext4")
	for _, module := range regexp.MustCompile(`/\S+`).FindAllString(modules, -1) {
		if name := "/modules/" + filepath.Base(module); !loaded[name] {
			loaded[name] = true
			add(module, name)
			script += "insmod " + name + " 2>/dev/null\n" // Some need processor features, and have stand-ins.
		}
	}
	script += "/usr/sbin/test -test.v -test.run TestInsideTheGuest && echo " + passed + "\npoweroff -f\n"
	must(t, os.WriteFile(root+"/init", []byte(script), 0o755))
	run(t, root, "sh", "-c", "find . | cpio --quiet -o -H newc > ../initramfs")
	return filepath.Join(dir, "initramfs")
}

func TestNodeOnARealKernel(t *testing.T) {
	if runtime.GOARCH != "amd64" {
		testenv.Lacks(t, "amd64, since the guest runs this same binary")
	}
	qemu, dir := testenv.RequireTool(t, "qemu-system-x86_64"), t.TempDir()
	kernelRoot, release := fetchKernel(t)
	monitor, err := net.Listen("unix", filepath.Join(dir, "qmp"))
	must(t, err)
	defer monitor.Close()

	args := []string{
		"-accel", "tcg", "-nic", "none", "-m", "512", "-display", "none", "-serial", "stdio", "-no-reboot", "-qmp", "unix:" + monitor.Addr().String(),
		"-kernel", filepath.Join(kernelRoot, "boot", "vmlinuz-"+release), "-initrd", buildInitramfs(t, dir, kernelRoot, release),
		"-append", "console=ttyS0 quiet panic=-1", "-smbios", "type=1,serial=" + serial, "-device", "pvscsi,id=scsi", "-device", "nvme,serial=1",
	}
	for name, bytes := range diskBytes {
		must(t, sim.CreateDiskFile(filepath.Join(dir, name), bytes, ""))
		args = append(args, "-blockdev", fmt.Sprintf("driver=file,node-name=%s,filename=%s", name, filepath.Join(dir, name)))
	}
	args = append(args, "-device", "nvme-ns,drive=lun0,nsid=2", "-device", "nvme-ns,drive=lun3,nsid=5")

	ctx, cancel := context.WithTimeout(t.Context(), 8*time.Minute)
	defer cancel()
	guest := exec.CommandContext(ctx, qemu, args...)
	guest.Stderr = os.Stderr
	console, err := guest.StdoutPipe()
	must(t, err)
	must(t, guest.Start())
	ok := relay(t, console, monitor)
	if must(t, guest.Wait()); !ok {
		t.Error("the tests in the guest did not pass")
	}
}

// relay passes the guest's commands to the monitor, and is true if the guest passed.
func relay(t *testing.T, console io.Reader, listener net.Listener) (ok bool) {
	var monitor net.Conn
	for lines := bufio.NewScanner(console); lines.Scan(); {
		line := strings.TrimSpace(lines.Text())
		t.Log(line)
		ok = ok || line == passed
		command, isCommand := strings.CutPrefix(line, monitorPrefix)
		if !isCommand {
			continue
		}
		if monitor == nil {
			accepted, err := listener.Accept()
			must(t, err)
			defer accepted.Close()
			monitor, command = accepted, `{"execute":"qmp_capabilities"}`+command
		}
		_, err := fmt.Fprintln(monitor, command)
		must(t, err)
	}
	return ok
}
