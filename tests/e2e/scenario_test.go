//go:build e2e

package e2e

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth-csi/berth/internal/testenv"
)

// scenario is a test with a namespace of its own. Its methods end the test when they fail.
type scenario struct {
	*testing.T
	// ctx outlives the test, for use in clean-ups too.
	ctx       context.Context
	namespace string
}

// newScenario makes the namespace. When the test ends, its pods and claims are
// deleted, and it fails if they leave a volume, an attachment or a disk behind.
func newScenario(t *testing.T) *scenario {
	t.Helper()
	s := &scenario{T: t, ctx: context.Background()}
	namespace, err := cluster.Client.CoreV1().Namespaces().Create(s.ctx,
		&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "test-"}}, metav1.CreateOptions{})
	s.must(err)
	s.namespace = namespace.Name
	s.eventually(func() error {
		_, err := cluster.Client.CoreV1().ServiceAccounts(s.namespace).Get(s.ctx, "default", metav1.GetOptions{})
		return err
	})
	t.Cleanup(s.tearDown)
	return s
}

func (s *scenario) tearDown() {
	failed := s.Failed()
	if failed {
		s.report()
	}
	defer func() {
		if s.Failed() && !failed {
			s.report()
		}
	}()
	volumes := s.volumes()
	now, all := metav1.DeleteOptions{}, metav1.ListOptions{}
	s.must(cluster.Client.AppsV1().StatefulSets(s.namespace).DeleteCollection(s.ctx, now, all))
	s.must(cluster.Client.CoreV1().Pods(s.namespace).DeleteCollection(s.ctx, now, all))
	s.must(cluster.Dynamic.Resource(volumeSnapshots).Namespace(s.namespace).DeleteCollection(s.ctx, now, all))
	s.must(cluster.Client.CoreV1().PersistentVolumeClaims(s.namespace).DeleteCollection(s.ctx, now, all))
	if failed {
		return
	}
	for _, volume := range volumes {
		s.eventually(func() error { return s.checkGone(volume) })
	}
}

func (s *scenario) report() {
	events, err := cluster.Run(s.ctx, "kubectl", "events", "--namespace="+s.namespace)
	s.Logf("%s%v\n%s", events, err, cluster.Report(s.ctx))
}

func (s *scenario) must(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *scenario) eventually(check func() error) {
	s.Helper()
	testenv.Eventually(s.T, check)
}

func (s *scenario) run(program string, args ...string) string {
	s.Helper()
	output, err := cluster.Run(s.ctx, program, args...)
	s.must(err)
	return output
}

// kubectl runs in the scenario's namespace, unless args name another.
func (s *scenario) kubectl(args ...string) string {
	s.Helper()
	return s.run("kubectl", append([]string{"--namespace=" + s.namespace}, args...)...)
}

// apply creates or changes the objects in a YAML text.
func (s *scenario) apply(format string, args ...any) {
	s.Helper()
	s.kubectl("apply", "--validate=false", "--filename="+s.tempFile("objects.yaml", fmt.Sprintf(format, args...)))
}

func (s *scenario) tempFile(name, content string) string {
	s.Helper()
	path := filepath.Join(s.TempDir(), name)
	s.must(os.WriteFile(path, []byte(content), 0o600))
	return path
}

// awaitEvent waits for an event about an object that has each of the texts.
func (s *scenario) awaitEvent(object string, texts ...string) {
	s.Helper()
	s.awaitEventIn(s.namespace, object, texts...)
}

func (s *scenario) awaitEventIn(namespace, object string, texts ...string) {
	s.Helper()
	s.eventually(func() error {
		events, err := cluster.Client.CoreV1().Events(namespace).List(s.ctx, metav1.ListOptions{FieldSelector: "involvedObject.name=" + object})
		if err != nil {
			return err
		}
		for _, event := range events.Items {
			if containsAll(event.Reason+" "+event.Message, texts...) {
				return nil
			}
		}
		return fmt.Errorf("no event about %s says %q", object, texts)
	})
}

func containsAll(text string, parts ...string) bool {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return false
		}
	}
	return true
}

// gone turns the result of a Get into nil if the object does not exist.
func gone(object metav1.Object, err error) error {
	if err == nil {
		return fmt.Errorf("%T %s is still there, with finalizers %v", object, object.GetName(), object.GetFinalizers())
	} else if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
