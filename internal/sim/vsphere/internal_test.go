package vsphere

import (
	"net/http"
	"net/http/httptest"
	"reflect"
	"strings"
	"testing"

	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/types"

	"github.com/berth-csi/berth/internal/sim"
)

// loggedIn returns a simulator, and a function that calls it without HTTP.
func loggedIn(t *testing.T) (*Cloud, func(service, ref, any) (any, error)) {
	t.Parallel()
	c, err := Start(sim.Options{Dir: t.TempDir(), VMs: 1})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	request := httptest.NewRequest(http.MethodPost, "/sdk", nil)
	s, err := (&call{Cloud: c, request: request, soap: &simulator.Method{}}).openSession(User, c.Password())
	if err != nil {
		t.Fatal(err)
	}
	return c, func(endpoint service, this ref, body any) (any, error) {
		value := reflect.ValueOf(body).Elem()
		value.FieldByName("This").Set(reflect.ValueOf(this))
		in := &call{Cloud: c, request: request, cookie: s.cookie, soap: &simulator.Method{Name: value.Type().Name(), This: this, Body: body}}
		return guarded(func() (any, error) { return in.serve(endpoint) })
	}
}

func TestEmptyRequestsCauseNoPanic(t *testing.T) {
	c, serve := loggedIn(t)
	for name, m := range c.methods {
		kind, ok := m.service.typeOf(name)
		if !ok {
			t.Fatalf("a request for %s cannot be decoded", name)
		}
		if name == "Logout" {
			continue
		}
		this := ref{Type: m.receivers[0], Value: c.vms[0].self.Value}
		if _, err := serve(m.service, this, reflect.New(kind).Interface()); err != nil && strings.Contains(err.Error(), "simulator failure") {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestOldTasksAreForgotten(t *testing.T) {
	c, serve := loggedIn(t)
	v, before := c.vms[0], len(c.objects)
	for range maxFinishedTasks + 100 {
		if _, err := serve(vimService, v.self, &types.ReconfigVM_Task{}); err != nil {
			t.Fatal(err)
		}
		<-v.queue.last
	}
	if kept, recent := len(c.objects)-before, len(v.managedEntity().RecentTask); kept != maxFinishedTasks || recent != recentFinished {
		t.Fatalf("%d tasks are kept, and %d are recent", kept, recent)
	}
}
