package vsphere

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"net/http"
	"os"
	"reflect"
	"strconv"
	"time"

	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/soap"
	"github.com/vmware/govmomi/vim25/types"
	"github.com/vmware/govmomi/vim25/xml"

	"github.com/berth-csi/berth/internal/sim"
)

const maxRequestBytes = 16 << 20

// service is one of vCenter's SOAP endpoints, by its XML namespace.
type service string

const (
	vimService  service = "vim25"
	cnsService  service = "vsan"
	pbmService  service = "pbm"
	vslmService service = "vslm"
)

func (c *Cloud) listen() error {
	certificate, err := c.newCertificate()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(c.Host(), "0"))
	if err != nil {
		return err
	}
	c.port = listener.Addr().(*net.TCPAddr).Port

	mux := http.NewServeMux()
	for path, endpoint := range map[string]service{
		"/sdk": vimService, "/vsanHealth": cnsService, "/pbm": pbmService, "/pbm/sdk": pbmService, "/vslm/sdk": vslmService,
	} {
		mux.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) { c.serveSOAP(endpoint, w, r) })
	}
	mux.HandleFunc("GET /sdk/vimServiceVersions.xml", c.serveVersions(vimService))
	mux.HandleFunc("GET /sdk/vsanServiceVersions.xml", c.serveVersions(cnsService))
	mux.HandleFunc("/rest/com/vmware/cis/", c.serveREST)
	c.server = &http.Server{
		Handler:           mux,
		ReadHeaderTimeout: time.Minute,
		// Clients that are killed in mid-handshake are routine here.
		ErrorLog: slog.NewLogLogger(slog.Default().Handler(), slog.LevelDebug),
	}
	secure := tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12})
	c.workers.Go(func() { _ = c.server.Serve(secure) })
	return nil
}

// newCertificate makes a self-signed certificate, and writes it to the CA file.
func (c *Cloud) newCertificate() (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: "Simulated vCenter " + c.Host()},
		IPAddresses:           []net.IP{net.ParseIP(c.Host())},
		NotBefore:             time.Now().Add(-time.Hour),
		NotAfter:              time.Now().AddDate(1, 0, 0),
		IsCA:                  true,
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return tls.Certificate{}, err
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, os.WriteFile(c.CAFile(), text, 0o644)
}

func (c *Cloud) serveVersions(endpoint service) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		c.calls.Record(sim.Call{Operation: sim.Other, Method: "ServiceVersions"})
		_, _ = fmt.Fprintf(w, `<namespaces version="1.0"><namespace><name>urn:%s</name><version>%s</version></namespace></namespaces>`,
			endpoint, c.settings.Version.apiVersion())
	}
}

func (c *Cloud) serveSOAP(endpoint service, w http.ResponseWriter, r *http.Request) {
	in := &call{Cloud: c, request: r, header: w.Header()}
	result, err := guarded(func() (any, error) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequestBytes))
		if err == nil {
			in.soap, err = simulator.UnmarshalBody(endpoint.typeOf, body)
		}
		if err != nil {
			return nil, faultf(&types.InvalidRequest{}, "Error parsing the request: %v", err)
		}
		in.cookie = endpoint.cookie(r, in.soap.Header)
		return in.serve(endpoint)
	})
	if in.finishHTTP(w, err) {
		return
	}
	status, reply := http.StatusOK, new(bytes.Buffer)
	if err == nil {
		err = encodeResult(reply, endpoint, in.soap.Name, result)
	}
	if err != nil {
		status = http.StatusInternalServerError
		reply.Reset()
		encodeFault(reply, localized(err))
	}
	w.Header().Set("Content-Type", "text/xml; charset=utf-8")
	w.WriteHeader(status)
	_, _ = io.WriteString(w, xml.Header+`<soapenv:Envelope xmlns:soapenv="http://schemas.xmlsoap.org/soap/envelope/" `+
		`xmlns:xsd="http://www.w3.org/2001/XMLSchema" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"><soapenv:Body>`)
	reply.WriteString("</soapenv:Body></soapenv:Envelope>")
	_, _ = reply.WriteTo(w)
}

// finishHTTP is true if the call ends below SOAP and REST: lost, or turned away by the proxy.
func (c *call) finishHTTP(w http.ResponseWriter, err error) bool {
	if c.fault.Kind == sim.LoseReply {
		panic(http.ErrAbortHandler)
	}
	status, ok := errors.AsType[httpStatus](err)
	if !ok {
		return false
	}
	if c.fault.Kind == sim.Throttle && c.fault.Delay > 0 {
		w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(c.fault.Delay.Seconds()))))
	}
	http.Error(w, status.Error(), int(status))
	return true
}

func (s service) typeOf(name string) (reflect.Type, bool) {
	if kind, ok := types.TypeFunc()(string(s) + ":" + name); ok {
		return kind, true
	}
	return types.TypeFunc()(name)
}

// cookie finds the session's secret. PBM and vslm look only in the SOAP header.
func (s service) cookie(r *http.Request, header soap.Header) string {
	if s == pbmService || s == vslmService {
		if header.Cookie != nil {
			return header.Cookie.Value
		}
	} else if cookie, err := r.Cookie(soap.SessionCookieName); err == nil {
		return cookie.Value
	}
	return ""
}

func encodeResult(to io.Writer, endpoint service, method string, result any) error {
	var response any = struct {
		Value any `xml:"returnval"`
	}{result}
	if kind := reflect.TypeOf(result); kind != nil && kind.Kind() == reflect.Slice && kind.Elem().Kind() == reflect.Interface {
		response = struct {
			Value any `xml:"returnval,typeattr"` //nolint:staticcheck // govmomi's fork of encoding/xml has this option.
		}{result}
	}
	name := xml.Name{Space: "urn:" + string(endpoint), Local: method + "Response"}
	return xml.NewEncoder(to).EncodeElement(response, xml.StartElement{Name: name})
}

func encodeFault(to *bytes.Buffer, fault *types.LocalizedMethodFault) {
	kind := reflect.TypeOf(fault.Fault).Elem().Name()
	to.WriteString("<soapenv:Fault><faultcode>ServerFaultCode</faultcode><faultstring>")
	_ = xml.EscapeText(to, []byte(fault.LocalizedMessage))
	to.WriteString("</faultstring><detail>")
	_ = xml.NewEncoder(to).EncodeElement(fault.Fault, xml.StartElement{
		Name: xml.Name{Space: "urn:vim25", Local: kind + "Fault"},
		Attr: []xml.Attr{{Name: xml.Name{Local: "xsi:type"}, Value: kind}},
	})
	to.WriteString("</detail></soapenv:Fault>")
}
