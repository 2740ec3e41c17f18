package server

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
)

type scripted struct {
	csi.UnimplementedControllerServer
	onDelete func()
}

func (s scripted) DeleteVolume(context.Context, *csi.DeleteVolumeRequest) (*csi.DeleteVolumeResponse, error) {
	s.onDelete()
	return &csi.DeleteVolumeResponse{}, nil
}

func serve(ctx context.Context, t *testing.T, ready func() bool, onDelete func()) *grpc.ClientConn {
	endpoint := "unix://" + filepath.Join(t.TempDir(), "s")
	listener, err := Listen(endpoint)
	if err != nil {
		t.Fatal(err)
	}
	ended := make(chan error, 1)
	go func() {
		ended <- CSI{Identity: Identity{Ready: ready}, Controller: scripted{onDelete: onDelete}, Logger: slog.New(slog.DiscardHandler)}.Serve(ctx, listener)
	}()
	conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		conn.Close()
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
	return conn
}

func deleteVolume(t *testing.T, conn *grpc.ClientConn) codes.Code {
	_, err := csi.NewControllerClient(conn).DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{})
	return status.Code(err)
}

func TestStandbyIsNotReadyAndRefusesWork(t *testing.T) {
	var active atomic.Bool
	conn := serve(t.Context(), t, active.Load, func() {})
	for _, want := range []codes.Code{codes.Unavailable, codes.OK} {
		probe, err := csi.NewIdentityClient(conn).Probe(t.Context(), &csi.ProbeRequest{})
		if code := deleteVolume(t, conn); err != nil || probe.GetReady().GetValue() != active.Load() || code != want {
			t.Fatalf("active %t: probe %v, %v; delete %s", active.Load(), probe, err, code)
		}
		active.Store(true)
	}
}

func TestPanicFailsOnlyItsCall(t *testing.T) {
	conn := serve(t.Context(), t, nil, func() { panic("boom") })
	for range 2 {
		if code := deleteVolume(t, conn); code != codes.Internal {
			t.Fatalf("got %s", code)
		}
	}
}

func TestShutdownLetsARunningCallFinish(t *testing.T) {
	ctx, shutDown := context.WithCancel(t.Context())
	defer shutDown()
	var conn atomic.Pointer[grpc.ClientConn]
	conn.Store(serve(ctx, t, nil, func() {
		before := conn.Load().GetState()
		shutDown()
		conn.Load().WaitForStateChange(t.Context(), before)
	}))
	if code := deleteVolume(t, conn.Load()); code != codes.OK {
		t.Fatalf("got %s", code)
	}
}

func TestListenReplacesNoFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "notes")
	if err := os.WriteFile(path, []byte("mine"), 0o600); err != nil {
		t.Fatal(err)
	}
	for _, endpoint := range []string{"unix://" + path, "tcp://127.0.0.1:0", "unix://", path} {
		if _, err := Listen(endpoint); err == nil {
			t.Errorf("%s was accepted", endpoint)
		}
	}
	if content, _ := os.ReadFile(path); string(content) != "mine" {
		t.Fatal("the file is gone")
	}
}
