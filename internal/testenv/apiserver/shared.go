package apiserver

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/berth-csi/berth/internal/testenv"
)

var shared struct {
	inMain bool
	once   sync.Once
	server *Server
	err    error
}

// Main runs a package's tests, then stops the server that they shared:
//
//	func TestMain(m *testing.M) { apiserver.Main(m) }
func Main(m *testing.M) {
	shared.inMain = true
	m.Run()
	if shared.server == nil {
		return
	}
	if err := shared.server.Close(); err != nil {
		fmt.Fprintln(os.Stderr, "cannot clean up after the API server:", err)
	}
}

// Shared returns the package's one server, which the first call starts. Tests keep
// apart by using names of their own. Do not call it inside a synctest bubble.
func Shared(tb testing.TB) *Server {
	tb.Helper()
	if !shared.inMain {
		tb.Fatal("call apiserver.Main from TestMain")
	}
	shared.once.Do(func() {
		// Kubernetes 1.34 drops a VolumeAttachment's errorCode without this.
		shared.server, shared.err = Start(context.Background(), Options{Flags: []string{"--feature-gates=MutableCSINodeAllocatableCount=true"}})
	})
	if errors.Is(shared.err, ErrNotInstalled) {
		testenv.Lacks(tb, shared.err.Error())
	} else if shared.err != nil {
		tb.Fatal(shared.err)
	}
	return shared.server
}
