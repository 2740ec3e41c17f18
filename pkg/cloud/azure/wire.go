package azure

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"strconv"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// maxReplyBytes is far above the largest reply, a region's list of SKUs.
const maxReplyBytes = 64 << 20

// wire makes and reports every HTTP round trip of the back end.
type wire struct {
	client  *http.Client
	observe func(cloud.Call)
}

// exchange is the outcome of one round trip: a whole reply, or an error.
type exchange struct {
	status int
	header http.Header
	body   []byte
	err    error
}

func newWire(caFile string, observe func(cloud.Call)) (*wire, error) {
	secure := &tls.Config{MinVersion: tls.VersionTLS12}
	if caFile != "" {
		certificates, err := os.ReadFile(caFile)
		if err != nil {
			return nil, cloud.Errorf(cloud.Precondition, "cannot read the cloud config's caFile: %w; mount it, or remove the key", err)
		}
		if secure.RootCAs, err = x509.SystemCertPool(); err != nil {
			secure.RootCAs = x509.NewCertPool()
		}
		if !secure.RootCAs.AppendCertsFromPEM(certificates) {
			return nil, cloud.Errorf(cloud.Precondition, "caFile %s holds no certificate; save it as PEM", caFile)
		}
	}
	transport := &http.Transport{
		Proxy:               proxyFor,
		DialContext:         (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		TLSClientConfig:     secure,
		TLSHandshakeTimeout: 20 * time.Second,
		ForceAttemptHTTP2:   true,
		HTTP2:               &http.HTTP2Config{SendPingTimeout: 15 * time.Second},
		MaxConnsPerHost:     64,
		MaxIdleConnsPerHost: 64,
		IdleConnTimeout:     90 * time.Second,
	}
	// A redirect would repeat a write, or carry a credential elsewhere.
	noRedirects := func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &wire{&http.Client{Transport: transport, CheckRedirect: noRedirects}, observe}, nil
}

// proxyFor keeps a managed identity's login off the proxy, which cannot serve it.
func proxyFor(request *http.Request) (*url.URL, error) {
	if address, err := netip.ParseAddr(request.URL.Hostname()); err == nil && address.IsLinkLocalUnicast() {
		return nil, nil
	}
	return http.ProxyFromEnvironment(request)
}

// send reads the whole reply into outcome, and also returns it for the SDK to parse.
func (w *wire) send(operation string, request *http.Request, outcome *exchange) (*http.Response, error) {
	began := time.Now()
	response, err := w.client.Do(request)
	if err == nil {
		outcome.body, err = io.ReadAll(io.LimitReader(response.Body, maxReplyBytes))
		err = errors.Join(err, response.Body.Close())
	}
	if outcome.err = err; err == nil {
		outcome.status, outcome.header = response.StatusCode, response.Header
		response.Body = io.NopCloser(bytes.NewReader(outcome.body))
	}
	if w.observe != nil {
		w.observe(cloud.Call{
			Operation: operation,
			Duration:  time.Since(began),
			// Every create starts by learning that its name is free.
			Failed:    err != nil || outcome.status >= http.StatusBadRequest && outcome.status != http.StatusNotFound,
			Throttled: outcome.status == http.StatusTooManyRequests,
		})
	}
	if err != nil {
		return nil, err
	}
	return response, nil
}

// retryAfter reads the headers that the SDK does, and is zero without one.
func retryAfter(header http.Header) time.Duration {
	for _, form := range []struct {
		name string
		unit time.Duration
	}{{"Retry-After-Ms", time.Millisecond}, {"X-Ms-Retry-After-Ms", time.Millisecond}, {"Retry-After", time.Second}} {
		if count, err := strconv.ParseUint(header.Get(form.name), 10, 31); err == nil {
			return min(time.Duration(count)*form.unit, time.Hour)
		}
	}
	if at, err := http.ParseTime(header.Get("Retry-After")); err == nil {
		return min(max(0, time.Until(at)), time.Hour)
	}
	return 0
}
