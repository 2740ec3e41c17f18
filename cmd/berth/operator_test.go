package main

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// runAs runs the program under a name, against an API server that answers each request with an error.
func runAs(t *testing.T, name string, args ...string) (string, error) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusInternalServerError)
		_, _ = w.Write([]byte(`{"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": "\u001b[2Jbroken"}`))
	}))
	defer server.Close()
	kubeconfig := filepath.Join(t.TempDir(), "kubeconfig")
	text := "clusters: [{name: c, cluster: {server: " + server.URL + "}}]\ncontexts: [{name: staging, context: {cluster: c}}]\ncurrent-context: staging"
	if err := os.WriteFile(kubeconfig, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	t.Setenv("KUBECONFIG", kubeconfig)
	var output strings.Builder
	root := asInvoked(rootCommand(), append([]string{"/bin/" + name}, args...))
	root.SetOut(&output)
	root.SetErr(&output)
	err := root.ExecuteContext(t.Context())
	return output.String(), err
}

func TestAnOperatorCommandThatCannotRunSaysWhy(t *testing.T) {
	for args, want := range map[string]string{
		"explain":                              "give pod/NAME or pvc/NAME",
		"explain deployment/web":               "give pod/NAME or pvc/NAME",
		"nodes -o yaml":                        "want table or json",
		"doctor --cloud aws":                   "want azure or vsphere",
		"doctor --skip-cloud --cloud-config f": "skip-cloud",
		"volumes --context none":               "check --kubeconfig and --context",
		"explain pod web":                      `\x1b[2Jbroken; check that kubectl reaches the cluster`,
	} {
		output, err := runAs(t, "berth", strings.Fields(args)...)
		if err == nil || errors.Is(err, errProblemsFound) || !strings.Contains(err.Error(), want) || output != "" {
			t.Errorf("berth %s printed %q and gave %v, want only an error with %q", args, output, err, want)
		}
	}
}

func TestItServesKubectlUnderAPluginsNames(t *testing.T) {
	for _, test := range []struct {
		args []string
		want string
	}{
		{[]string{"kubectl-berth", "volumes", "--help"}, "kubectl berth volumes [--orphans]"},
		{[]string{"kubectl_complete-berth", "explain", "p"}, "pod/\npvc/\n"},
		{[]string{"kubectl_complete-berth", "nodes", "--context", "s"}, "staging\n"},
		{[]string{"berth", "__complete", "doctor", "-o", ""}, "table\njson\n"},
		{[]string{"berth", "completion", "bash"}, "__start_berth"},
	} {
		if output, err := runAs(t, test.args[0], test.args[1:]...); err != nil || !strings.Contains(output, test.want) {
			t.Errorf("%q gave %v and printed:\n%.500s\nwant %q", test.args, err, output, test.want)
		}
	}
}
