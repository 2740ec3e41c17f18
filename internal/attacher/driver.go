package attacher

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
)

const (
	probePeriod  = time.Second
	probeTimeout = 10 * time.Second
	// maxReplyBytes lets ListVolumes answer for a large cluster in one page.
	maxReplyBytes = 64 << 20
)

var errDriverAway = errors.New("the driver went away")

// driver is the CSI plugin at the other end of the socket.
type driver struct {
	address    string
	timeout    time.Duration
	connection *grpc.ClientConn
	identity   csi.IdentityClient
	controller csi.ControllerClient
}

func dial(address string, timeout time.Duration) (*driver, error) {
	path := strings.TrimPrefix(address, "unix://")
	if path == "" || strings.Contains(path, "://") {
		return nil, fmt.Errorf("CSI address %q is not a Unix socket; pass --csi-address PATH", address)
	}
	reconnect := backoff.DefaultConfig
	reconnect.BaseDelay, reconnect.MaxDelay = probePeriod/10, probePeriod
	// The dialer takes the path as it is, where gRPC would parse it as a URL.
	connection, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: reconnect, MinConnectTimeout: probeTimeout}),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)),
	)
	if err != nil {
		return nil, fmt.Errorf("cannot connect to %s: %w", address, err)
	}
	return &driver{address, timeout, connection, csi.NewIdentityClient(connection), csi.NewControllerClient(connection)}, nil
}

func (d *driver) close() { _ = d.connection.Close() }

// name waits for the driver to listen, which a standby does too.
func (d *driver) name(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, max(d.timeout, time.Minute))
	defer cancel()
	info, err := d.identity.GetPluginInfo(ctx, &csi.GetPluginInfoRequest{}, grpc.WaitForReady(true))
	if err != nil {
		return "", fmt.Errorf("no CSI driver answers at %s: %w; check --csi-address and the driver's log", d.address, err)
	}
	if info.GetName() == "" {
		return "", fmt.Errorf("the driver at %s reports no name; check --csi-address", d.address)
	}
	return info.GetName(), nil
}

// whileReady waits until the driver is ready, then runs work until it no longer
// is. A controller that restarts may come back as a standby, and the Lease must
// then pass to the attacher beside the active one.
func (d *driver) whileReady(ctx context.Context, work func(context.Context) error) error {
	if err := d.awaitReadiness(ctx, true); err != nil {
		return err
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		defer stop()
		_ = d.awaitReadiness(ctx, false) // It fails only when ctx has ended.
	}()
	return work(ctx)
}

func (d *driver) awaitReadiness(ctx context.Context, want bool) error {
	return wait.PollUntilContextCancel(ctx, probePeriod, true, func(ctx context.Context) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, probeTimeout)
		defer cancel()
		reply, err := d.identity.Probe(ctx, &csi.ProbeRequest{})
		if status.Code(err) == codes.DeadlineExceeded {
			return false, nil // A slow answer says nothing either way.
		}
		ready := err == nil && (reply.GetReady() == nil || reply.GetReady().GetValue())
		return ready == want, nil
	})
}

// abilities are the driver's optional capabilities.
type abilities struct {
	readOnly, singleNodeMultiWriter, listsPublishedNodes bool
}

func (d *driver) abilities(ctx context.Context) (abilities, error) {
	reply, err := d.controller.ControllerGetCapabilities(ctx, &csi.ControllerGetCapabilitiesRequest{})
	if ctx.Err() != nil || status.Code(err) == codes.Unavailable {
		return abilities{}, errDriverAway
	} else if err != nil {
		return abilities{}, fmt.Errorf("cannot read the capabilities of the driver at %s: %w; point --csi-address at a controller", d.address, err)
	}
	has := sets.New[csi.ControllerServiceCapability_RPC_Type]()
	for _, capability := range reply.GetCapabilities() {
		has.Insert(capability.GetRpc().GetType())
	}
	if !has.Has(csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME) {
		return abilities{}, fmt.Errorf("the driver at %s does not attach volumes; set attachRequired to false in its CSIDriver and run no attacher", d.address)
	}
	return abilities{
		readOnly:              has.Has(csi.ControllerServiceCapability_RPC_PUBLISH_READONLY),
		singleNodeMultiWriter: has.Has(csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER),
		listsPublishedNodes: has.HasAll(csi.ControllerServiceCapability_RPC_LIST_VOLUMES,
			csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES),
	}, nil
}

func (d *driver) publish(ctx context.Context, request *csi.ControllerPublishVolumeRequest) (map[string]string, error) {
	ctx, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	reply, err := d.controller.ControllerPublishVolume(ctx, request)
	return reply.GetPublishContext(), err
}

func (d *driver) unpublish(ctx context.Context, from target, secrets map[string]string) error {
	ctx, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	_, err := d.controller.ControllerUnpublishVolume(ctx, &csi.ControllerUnpublishVolumeRequest{
		VolumeId: from.volumeID, NodeId: from.nodeID, Secrets: secrets,
	})
	return err
}

// published returns every attachment that the driver knows of, folded.
func (d *driver) published(ctx context.Context) (sets.Set[target], error) {
	ctx, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	found := sets.New[target]()
	for token := ""; ; {
		page, err := d.controller.ListVolumes(ctx, &csi.ListVolumesRequest{StartingToken: token})
		if err != nil {
			return nil, err
		}
		for _, entry := range page.GetEntries() {
			for _, node := range entry.GetStatus().GetPublishedNodeIds() {
				found.Insert(target{entry.GetVolume().GetVolumeId(), node}.folded())
			}
		}
		if token = page.GetNextToken(); token == "" {
			return found, nil
		}
	}
}

// target is a volume on a node, as the driver names them.
type target struct {
	volumeID, nodeID string
}

// folded is for comparing: Azure changes the letter case of its IDs at will.
func (t target) folded() target {
	return target{strings.ToLower(t.volumeID), strings.ToLower(t.nodeID)}
}
