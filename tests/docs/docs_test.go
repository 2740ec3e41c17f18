// Package docs checks that what the manual points at exists.
package docs

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"
)

var (
	repository = os.DirFS("../..")

	link        = regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`)
	heading     = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInAnchor = regexp.MustCompile(`[^\w -]`)
	namedTest   = regexp.MustCompile("`(Test[A-Z]\\w+)`")
)

// files returns the content of every file whose name ends so.
func files(t *testing.T, suffix string) map[string]string {
	found := map[string]string{}
	err := fs.WalkDir(repository, ".", func(name string, _ fs.DirEntry, err error) error {
		if err == nil && strings.HasSuffix(name, suffix) {
			var content []byte
			content, err = fs.ReadFile(repository, name)
			found[name] = string(content)
		}
		return err
	})
	if err != nil || len(found) == 0 {
		t.Fatalf("no %s files: %v", suffix, err)
	}
	return found
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages := files(t, ".md")
	for name, text := range pages {
		for _, match := range link.FindAllStringSubmatch(text, -1) {
			target, anchor := name, match[2]
			if match[1] != "" {
				target = path.Join(path.Dir(name), match[1])
			}
			if _, err := fs.Stat(repository, target); err != nil || (anchor != "" && !hasAnchor(pages[target], anchor)) {
				t.Errorf("%s: %s leads nowhere", name, match[0])
			}
		}
	}
}

func hasAnchor(page, anchor string) bool {
	for _, match := range heading.FindAllStringSubmatch(page, -1) {
		if strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-") == anchor {
			return true
		}
	}
	return false
}

func TestNamedTestsExist(t *testing.T) {
	var sources strings.Builder
	for _, source := range files(t, "_test.go") {
		sources.WriteString(source)
	}
	for name, text := range files(t, ".md") {
		for _, match := range namedTest.FindAllStringSubmatch(text, -1) {
			if !strings.Contains(sources.String(), "func "+match[1]+"(") {
				t.Errorf("%s names %s, which does not exist", name, match[1])
			}
		}
	}
}
