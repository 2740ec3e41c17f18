// Package testenv finds what tests need from the machine. A test that lacks
// something is skipped with the reason, and fails when CI=true.
package testenv

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"
)

// Lacks ends a test that cannot run on this machine.
func Lacks(tb testing.TB, what string) {
	tb.Helper()
	if os.Getenv("CI") == "true" {
		tb.Fatalf("needs %s", what)
	}
	tb.Skipf("needs %s", what)
}

// RequireRoot ends the test unless it can make loop devices and mounts.
func RequireRoot(tb testing.TB) {
	tb.Helper()
	if os.Geteuid() != 0 {
		Lacks(tb, "root, for loop devices and mounts")
	}
}

// RequireTool returns the path of a program, or ends the test.
func RequireTool(tb testing.TB, name string) string {
	tb.Helper()
	path, err := FindTool(name)
	if err != nil {
		Lacks(tb, err.Error())
	}
	return path
}

// ToolsDir is where `make tools` installs programs: $BERTH_TOOLS, or a folder in
// the user's cache.
func ToolsDir() string {
	if dir := os.Getenv("BERTH_TOOLS"); dir != "" {
		return dir
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		cache = os.TempDir()
	}
	return filepath.Join(cache, "berth", "tools")
}

// FindTool looks for a program in ToolsDir, then on PATH.
func FindTool(name string) (string, error) {
	for _, candidate := range []string{
		filepath.Join(ToolsDir(), "bin", name),
		filepath.Join(ToolsDir(), "conda", "bin", name),
		name,
		filepath.Join("/usr/sbin", name),
	} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s, which `make tools` installs", name)
}

// Eventually waits until check returns nil, and fails the test with check's last
// error if that takes two minutes.
func Eventually(tb testing.TB, check func() error) {
	tb.Helper()
	deadline := time.Now().Add(2 * time.Minute)
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, 200*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(pause)
	}
}
