package apiserver

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/berth-csi/berth/internal/testenv"
)

var lastName atomic.Int64

// UniqueName returns a name that no other test in this process has.
func UniqueName(prefix string) string { return fmt.Sprint(prefix, "-", lastName.Add(1)) }

// Creator is a typed client, such as the one that CoreV1().Nodes() returns.
type Creator[T any] interface {
	Create(context.Context, *T, metav1.CreateOptions) (*T, error)
}

// Create stores an object, or ends the test.
func Create[T any](tb testing.TB, client Creator[T], object *T) *T {
	tb.Helper()
	created, err := client.Create(tb.Context(), object, metav1.CreateOptions{})
	if err != nil {
		tb.Fatal(err)
	}
	return created
}

// Rule is an RBAC rule, with spaces between its resources and between its verbs.
func Rule(group, resources, verbs string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs)}
}

// ConfigWith returns the connection of a new user who has only these rights.
func (s *Server) ConfigWith(tb testing.TB, first rbacv1.PolicyRule, more ...rbacv1.PolicyRule) *rest.Config {
	tb.Helper()
	user := metav1.ObjectMeta{Name: UniqueName("user")}
	Create(tb, s.Client.RbacV1().ClusterRoles(), &rbacv1.ClusterRole{ObjectMeta: user, Rules: append([]rbacv1.PolicyRule{first}, more...)})
	Create(tb, s.Client.RbacV1().ClusterRoleBindings(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: user,
		RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: user.Name},
		Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: user.Name}},
	})
	testenv.Eventually(tb, func() error {
		review := Create(tb, s.Client.AuthorizationV1().SubjectAccessReviews(), &authorizationv1.SubjectAccessReview{
			Spec: authorizationv1.SubjectAccessReviewSpec{User: user.Name, ResourceAttributes: &authorizationv1.ResourceAttributes{
				Group: first.APIGroups[0], Resource: first.Resources[0], Verb: first.Verbs[0],
			}},
		})
		if !review.Status.Allowed {
			return fmt.Errorf("%s has no rights yet", user.Name)
		}
		return nil
	})
	config := rest.CopyConfig(s.Config)
	config.Impersonate.UserName = user.Name
	return config
}

// Events returns the events that `kubectl describe` would show for an object.
func (s *Server) Events(tb testing.TB, object metav1.Object) []corev1.Event {
	tb.Helper()
	events, err := s.Client.CoreV1().Events(object.GetNamespace()).List(tb.Context(), metav1.ListOptions{
		FieldSelector: "involvedObject.uid=" + string(object.GetUID()),
	})
	if err != nil {
		tb.Fatal(err)
	}
	return events.Items
}

// AwaitEvent waits until the object has an event with that reason and text.
func (s *Server) AwaitEvent(tb testing.TB, object metav1.Object, reason, text string) {
	tb.Helper()
	testenv.Eventually(tb, func() error {
		var others []string
		for _, event := range s.Events(tb, object) {
			if event.Reason == reason && strings.Contains(event.Message, text) {
				return nil
			}
			others = append(others, event.Reason+": "+event.Message)
		}
		return fmt.Errorf("%s has no event %s with %q, only %q", object.GetName(), reason, text, others)
	})
}
