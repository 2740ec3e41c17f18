package vsphere

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"

	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/simulator/vpx"
	"github.com/vmware/govmomi/vapi/rest"
	vapi "github.com/vmware/govmomi/vapi/simulator"

	"github.com/berth-csi/berth/internal/sim"
)

const (
	restPrefix    = "/rest/com/vmware/cis/"
	sessionHeader = "vmware-api-session-id"
)

// tagging is govmomi's tagging service. Callers are let in by this package's sessions.
type tagging struct {
	handler http.Handler
	session string
	// ids are those of categories, under an empty tag name, and of tags.
	ids map[[2]string]string
}

func (c *Cloud) startTagging() (err error) {
	// govmomi's license manager writes to a global variable, so two could not start at once.
	content := c.content
	content.LicenseManager = nil
	ctx, _ := simulator.NewServiceInstance(simulator.NewContext(), content, vpx.RootFolder)
	_, handler := vapi.New(&url.URL{}, ctx.Map)
	c.tagging = &tagging{handler: handler, ids: map[[2]string]string{}}
	c.tagging.session, err = c.tagging.post("session", nil)
	return err
}

type fields = map[string]any

// post calls the service in this process, and returns the ID that it answers with.
func (t *tagging) post(path string, body fields) (string, error) {
	text, err := json.Marshal(body)
	if err != nil {
		return "", err
	}
	request, reply := httptest.NewRequest(http.MethodPost, restPrefix+path, bytes.NewReader(text)), httptest.NewRecorder()
	request.SetBasicAuth("simulator", "simulator")
	request.Header.Set(sessionHeader, t.session)
	t.handler.ServeHTTP(reply, request)
	if reply.Code != http.StatusOK {
		return "", fmt.Errorf("the tagging service answered %s with status %d", path, reply.Code)
	}
	var answer struct{ Value string }
	if reply.Body.Len() > 0 {
		err = json.Unmarshal(reply.Body.Bytes(), &answer)
	}
	return answer.Value, err
}

func (t *tagging) ensure(key [2]string, path string, spec fields) (id string, err error) {
	if t.ids[key] == "" {
		t.ids[key], err = t.post(path, fields{"create_spec": spec})
	}
	return t.ids[key], err
}

func (t *tagging) attach(to ref, category, tag string) error {
	categoryID, err := t.ensure([2]string{category}, "tagging/category", fields{"name": category, "cardinality": "MULTIPLE"})
	if err != nil {
		return err
	}
	tagID, err := t.ensure([2]string{category, tag}, "tagging/tag", fields{"name": tag, "category_id": categoryID})
	if err != nil {
		return err
	}
	_, err = t.post("tagging/tag-association/id:"+tagID+"?~action=attach", fields{"object_id": fields{"type": to.Type, "id": to.Value}})
	return err
}

// Tag puts a tag on the named datacenter, cluster, host or datastore, and makes the
// category and the tag if need be. It does not change sim.VM.Topology.
func (c *Cloud) Tag(name, category, tag string) error {
	return c.change(func() error {
		found, err := named[managed](c, name)
		if err != nil {
			return err
		}
		return c.tagging.attach(found.base().self, category, tag)
	})
}

func (c *Cloud) serveREST(w http.ResponseWriter, r *http.Request) {
	in := &call{Cloud: c, request: r, cookie: r.Header.Get(sessionHeader)}
	reply := httptest.NewRecorder()
	_, err := guarded(func() (any, error) { return nil, in.serveREST(reply) })
	if _, refused := errors.AsType[*fault](err); refused {
		err = httpStatus(http.StatusUnauthorized)
	} else if _, known := errors.AsType[httpStatus](err); err != nil && !known {
		err = httpStatus(http.StatusInternalServerError)
	}
	if !in.finishHTTP(w, err) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(reply.Code)
		_, _ = reply.Body.WriteTo(w)
	}
}

func (c *call) serveREST(reply http.ResponseWriter) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := c.request
	path, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, restPrefix), "/id:")
	operation, action := sim.Other, r.URL.Query().Get("~action")
	if path == "session" && r.Method == http.MethodPost && action == "" {
		operation = sim.Login
	}
	if err := c.admit(operation, strings.TrimSpace(r.Method+" "+path+" "+action), nil); err != nil {
		return err
	}
	switch {
	case c.fault.Kind == sim.Refuse:
		return httpStatus(http.StatusForbidden)
	case operation == sim.Login:
		user, password, _ := r.BasicAuth()
		s, err := c.openSession(user, password)
		if err != nil {
			return err
		}
		vapi.OK(reply, s.cookie)
	case c.session == nil:
		return httpStatus(http.StatusUnauthorized)
	case path == "session" && r.Method == http.MethodDelete:
		c.endSession(c.session)
	case path == "session":
		vapi.OK(reply, rest.Session{User: User, Created: c.session.LoginTime, LastAccessed: c.session.LastActiveTime})
	default:
		r = r.Clone(r.Context())
		r.Header.Set(sessionHeader, c.tagging.session)
		return c.unlocked(func() error {
			c.tagging.handler.ServeHTTP(reply, r)
			return nil
		})
	}
	return nil
}
