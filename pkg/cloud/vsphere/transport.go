package vsphere

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/vmware/govmomi/vim25"
	"github.com/vmware/govmomi/vim25/soap"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/cloud/vsphere/internal/config"
)

const (
	// maxConnections is for one vCenter, however many VMs are being changed.
	maxConnections = 32
	dialTimeout    = 10 * time.Second
	// callTimeout bounds one round trip. Long work is a task, and has no bound.
	callTimeout = 2 * time.Minute
)

// newSOAPClient makes no connection yet.
func newSOAPClient(server config.VCenter, userAgent string) (*soap.Client, error) {
	client := soap.NewClient(&url.URL{Scheme: "https", Host: server.Address(), Path: vim25.Path}, server.Insecure)
	client.UserAgent, client.Namespace, client.Version = userAgent, "urn:"+vim25.Namespace, vim25.Version
	transport := client.DefaultTransport()
	// govmomi's own dialer has no timeout, and shakes hands twice for a thumbprint.
	transport.DialTLSContext = nil
	transport.DialContext = (&net.Dialer{Timeout: dialTimeout}).DialContext
	transport.MaxConnsPerHost, transport.MaxIdleConnsPerHost = maxConnections, maxConnections
	// govmomi asks for the version of CNS without a context.
	transport.ResponseHeaderTimeout = callTimeout
	if server.Insecure {
		return client, nil
	}
	if server.CAFile != "" {
		if err := client.SetRootCAs(server.CAFile); err != nil {
			return nil, cloud.Errorf(cloud.Precondition, "cannot use the ca-file of vCenter %s: %w; mount a PEM file at that path", server.Host, err)
		}
	}
	if server.Thumbprint != "" {
		settings := transport.TLSClientConfig
		settings.InsecureSkipVerify = true // VerifyConnection takes its place.
		settings.VerifyConnection = func(state tls.ConnectionState) error {
			return verifyPinned(server, settings.RootCAs, state.PeerCertificates)
		}
	}
	return client, nil
}

// verifyPinned takes a certificate with the configured thumbprint or, as other
// vSphere clients do, one that a trusted CA has signed.
func verifyPinned(server config.VCenter, roots *x509.CertPool, chain []*x509.Certificate) error {
	bare := func(thumbprint string) string { return strings.ToUpper(strings.ReplaceAll(thumbprint, ":", "")) }
	actual := soap.ThumbprintSHA256(chain[0])
	if want := bare(server.Thumbprint); want == bare(actual) || want == bare(soap.ThumbprintSHA1(chain[0])) {
		return nil
	}
	options := x509.VerifyOptions{DNSName: server.Host, Roots: roots, Intermediates: x509.NewCertPool()}
	for _, certificate := range chain[1:] {
		options.Intermediates.AddCert(certificate)
	}
	if _, err := chain[0].Verify(options); err == nil {
		return nil
	}
	return &tls.CertificateVerificationError{UnverifiedCertificates: chain, Err: fmt.Errorf("its thumbprint is %s, not the configured one", actual)}
}

// observer reports round trips.
type observer func(cloud.Call)

// around runs one round trip.
func (o observer) around(ctx context.Context, operation string, roundTrip func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	began := time.Now()
	err := asFault(roundTrip(ctx))
	o(cloud.Call{Operation: operation, Duration: time.Since(began), Failed: err != nil, Throttled: isThrottled(err)})
	return err
}

// isThrottled knows the statuses with which vCenter's proxy sheds load. govmomi
// gives a status only as text.
func isThrottled(err error) bool {
	failed, ok := errors.AsType[*url.Error](err)
	return ok && (strings.HasPrefix(failed.Err.Error(), "429") || strings.HasPrefix(failed.Err.Error(), "503"))
}

// observedSOAP is a SOAP endpoint whose calls are bounded and reported.
type observedSOAP struct {
	next    soap.RoundTripper
	observe observer
	// turns makes a call wait for a connection before it is encoded, which is when it takes memory.
	turns chan struct{}
}

func newObservedSOAP(next soap.RoundTripper, observe observer) observedSOAP {
	return observedSOAP{next, observe, make(chan struct{}, maxConnections)}
}

func (o observedSOAP) RoundTrip(ctx context.Context, request, response soap.HasFault) error {
	return o.observe.around(ctx, strings.TrimSuffix(typeName(request), "Body"), func(ctx context.Context) error {
		select {
		case o.turns <- struct{}{}:
			defer func() { <-o.turns }()
		case <-ctx.Done():
			return ctx.Err()
		}
		return o.next.RoundTrip(ctx, request, response)
	})
}

// observedTags reports the REST calls of the tagging service.
type observedTags struct {
	next    http.RoundTripper
	observe observer
}

func (o observedTags) RoundTrip(request *http.Request) (*http.Response, error) {
	began := time.Now()
	response, err := o.next.RoundTrip(request)
	o.observe(cloud.Call{
		Operation: "Tagging",
		Duration:  time.Since(began),
		Failed:    err != nil || response.StatusCode >= http.StatusBadRequest,
		Throttled: err == nil && (response.StatusCode == http.StatusTooManyRequests || response.StatusCode == http.StatusServiceUnavailable),
	})
	return response, err
}
