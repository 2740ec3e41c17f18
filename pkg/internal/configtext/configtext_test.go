package configtext

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/berth-csi/berth/pkg/cloud"
)

func read(t *testing.T, content string) (string, error) {
	path := filepath.Join(t.TempDir(), "config")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	text, err := Read(t.Context(), cloud.ConfigFile(path))
	return string(text), err
}

func TestEncodingsAndLineEndsChangeNothing(t *testing.T) {
	for _, content := range []string{"a\nb", "\xef\xbb\xbfa\r\nb", "a\rb", "\xff\xfea\x00\r\x00\n\x00b\x00", "\xfe\xff\x00a\x00\n\x00b"} {
		if text, err := read(t, content); text != "a\nb" || err != nil {
			t.Errorf("%q read as %q, %v", content, text, err)
		}
	}
}

func TestEmptyOrHugeFileIsRefused(t *testing.T) {
	for want, content := range map[string]string{"is empty": " \r\n", "larger than 1 MiB": strings.Repeat("a", cloud.MaxConfigBytes+1)} {
		if _, err := read(t, content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}
