package doctor_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestTheManualQuotesOnlyMessagesThatExist(t *testing.T) {
	var source strings.Builder
	err := filepath.WalkDir("../..", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == "sim" || entry.Name() == ".git") {
			return filepath.SkipDir
		} else if err == nil && strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
			source.Write(must(os.ReadFile(path)))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	code := regexp.MustCompile(`%[-+.\d\[\]]*[a-z]`).ReplaceAllString(source.String(), "…")
	rows := regexp.MustCompile("(?m)^\\| `([^|]+)` \\|").FindAllStringSubmatch(string(must(os.ReadFile("../../docs/troubleshooting.md"))), -1)
	if len(rows) == 0 {
		t.Fatal("found no message in docs/troubleshooting.md")
	}
	for _, row := range rows {
		for message := range strings.SplitSeq(row[1], "`, `") {
			if !strings.Contains(code, message) {
				t.Errorf("docs/troubleshooting.md quotes %q, which the code does not say", message)
			}
		}
	}
}

func TestTheManualListsEachKindOfFinding(t *testing.T) {
	manual := string(must(os.ReadFile("../../docs/commands.md")))
	checks := regexp.MustCompile(`Check = "(.+)"`).FindAllStringSubmatch(string(must(os.ReadFile("report.go"))), -1)
	if len(checks) == 0 {
		t.Fatal("found no kind in report.go")
	}
	for _, check := range checks {
		if !strings.Contains(manual, "`"+check[1]+"`") {
			t.Errorf("docs/commands.md lacks %s", check[1])
		}
	}
}
