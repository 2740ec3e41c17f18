package testcluster

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/berth-csi/berth/internal/testenv"
)

const (
	// ShellImage has BusyBox, and sleeps unless it is given a command.
	ShellImage = "busybox:stable"
	// BerthImage is built from the Dockerfile.
	BerthImage = "localhost/berth:test"
	// StockAttacherVariable names an external-attacher program, which then gets an image too.
	StockAttacherVariable = "BERTH_STOCK_ATTACHER"

	imagesDir = Dir + "/images"
	buildDir  = Dir + "/build"
)

func sidecarImage(name string) string { return "localhost/" + name + ":test" }

// buildImages makes every image from what this machine has. No registry is asked.
func buildImages(ctx context.Context, source string) error {
	if err := errors.Join(os.Mkdir(imagesDir, 0o755), os.Mkdir(buildDir, 0o755)); err != nil {
		return err
	}
	programs := map[string]string{}
	if path := os.Getenv(StockAttacherVariable); path != "" {
		programs["csi-attacher"] = path
	}
	for _, name := range []string{"csi-provisioner", "csi-resizer", "csi-snapshotter"} {
		path, err := testenv.FindTool(name)
		if err != nil {
			return fmt.Errorf("needs %w", err)
		}
		programs[name] = path
	}
	for name, path := range programs {
		sidecar := newImage(sidecarImage(name), "/"+name)
		sidecar.addProgram("/"+name, path)
		if err := sidecar.save(filepath.Join(imagesDir, name+".tar")); err != nil {
			return err
		}
	}
	if err := buildShellImage(); err != nil {
		return err
	}
	return buildBerthImage(ctx, source)
}

func buildShellImage() error {
	busybox, err := testenv.FindTool("busybox")
	if err != nil {
		return fmt.Errorf("needs %w", err)
	}
	applets, err := exec.Command(busybox, "--list").Output()
	if err != nil {
		return fmt.Errorf("cannot run %s: %w", busybox, err)
	}
	shell := newImage(ShellImage, "sleep", "2147483647")
	shell.addProgram("/bin/busybox", busybox)
	for applet := range strings.FieldsSeq(string(applets)) {
		shell.addLink("/bin/"+applet, "busybox")
	}
	return shell.save(filepath.Join(imagesDir, "busybox.tar"))
}

// buildBerthImage runs the Dockerfile. Its Go stage gets this machine's toolchain,
// flags and caches, so that it compiles little.
func buildBerthImage(ctx context.Context, source string) error {
	var goEnv struct{ GOROOT, GOMODCACHE, GOCACHE, GOFLAGS string }
	text, err := exec.CommandContext(ctx, "go", "env", "-json", "GOROOT", "GOMODCACHE", "GOCACHE", "GOFLAGS").Output()
	if err == nil {
		err = json.Unmarshal(text, &goEnv)
	}
	if err != nil {
		return fmt.Errorf("cannot read Go's settings: %w", err)
	}
	download := exec.CommandContext(ctx, "go", "list", "-deps", "./cmd/berth")
	download.Dir = source
	if output, err := download.CombinedOutput(); err != nil {
		return fmt.Errorf("cannot get the modules: %w: %s", err, output)
	}
	goImage := newImage("localhost/go:test")
	goImage.addProgram("/bin/sh", "/bin/sh")
	goImage.addDir("/tmp", 0o1777)
	goImage.config.Env = []string{"PATH=" + goEnv.GOROOT + "/bin", "GOMODCACHE=" + goEnv.GOMODCACHE, "GOCACHE=" + goEnv.GOCACHE, "GOPROXY=off"}
	base, err := baseImage(source)
	if err != nil {
		return err
	}
	goArchive, baseArchive := filepath.Join(buildDir, "go.tar"), filepath.Join(buildDir, "base.tar")
	if err := errors.Join(goImage.save(goArchive), base.save(baseArchive)); err != nil {
		return err
	}
	// buildah needs a /proc of its own PID namespace.
	build := exec.CommandContext(ctx, "unshare", "--mount-proc", "buildah", "--root="+buildDir+"/storage", "--runroot="+buildDir+"/run", "--storage-driver=vfs",
		"build", "--isolation=chroot", "--layers=false",
		"--build-arg=GO_IMAGE=docker-archive:"+goArchive, "--build-arg=BASE_IMAGE=docker-archive:"+baseArchive,
		"--build-arg=PACKAGES=", "--build-arg=GOFLAGS="+goEnv.GOFLAGS,
		"--volume="+goEnv.GOROOT+":"+goEnv.GOROOT+":ro", "--volume="+goEnv.GOMODCACHE+":"+goEnv.GOMODCACHE+":ro",
		"--volume="+goEnv.GOCACHE+":"+goEnv.GOCACHE,
		"--tag=docker-archive:"+filepath.Join(imagesDir, "berth.tar")+":"+BerthImage, source)
	var output bytes.Buffer
	build.Env, build.Stdout, build.Stderr = append(os.Environ(), "TMPDIR="+buildDir), &output, &output
	if err := runEnclosed(build, 0); err != nil {
		return fmt.Errorf("buildah: %w\n%s", err, &output)
	}
	return os.RemoveAll(buildDir)
}

var (
	dockerfilePackages = regexp.MustCompile(`(?m)^ARG PACKAGES="(.+)"$`)
	neededAtRunTime    = regexp.MustCompile(`(?m)^(/usr)?/s?bin/.+$|^/etc/mke2fs.conf$`)
	sharedLibrary      = regexp.MustCompile(`(/\S+) \(0x`)
)

// baseImage has the programs of the Debian packages that the Dockerfile names, and
// a shell. A program that Berth needs and those lack is therefore missed here too.
func baseImage(source string) (*image, error) {
	dockerfile, err := os.ReadFile(filepath.Join(source, "Dockerfile"))
	if err != nil {
		return nil, err
	}
	packages := dockerfilePackages.FindSubmatch(dockerfile)
	if packages == nil {
		return nil, errors.New("the Dockerfile has no ARG PACKAGES line")
	}
	files, err := exec.Command("dpkg-query", append([]string{"--listfiles"}, strings.Fields(string(packages[1]))...)...).CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("needs the Debian packages %s: %w", packages[1], err)
	}
	base := newImage("localhost/base:test")
	paths := append(neededAtRunTime.FindAllString(string(files), -1), "/bin/sh")
	for _, path := range paths {
		base.addFile(path, path)
	}
	base.addLibraries(paths...)
	return base, nil
}

func (i *image) addProgram(path, source string) {
	i.addFile(path, source)
	i.addLibraries(source)
}

func (i *image) addLibraries(programs ...string) {
	output, _ := exec.Command("ldd", programs...).Output() // It fails for a static program or a script.
	for _, match := range sharedLibrary.FindAllStringSubmatch(string(output), -1) {
		i.addFile(match[1], match[1])
	}
}
