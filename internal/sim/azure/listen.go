package azure

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"
)

func (c *Cloud) listen() error {
	certificate, err := writeCertificate(c.CAFile())
	if err != nil {
		return err
	}
	secure := &tls.Config{Certificates: []tls.Certificate{certificate}, NextProtos: []string{"h2", "http/1.1"}}
	if err := c.serve(&c.url, c.serveARM, secure); err != nil {
		return err
	}
	return c.serve(&c.metadataURL, c.serveMetadata, nil)
}

// serve sets url before the first request can read it.
func (c *Cloud) serve(url *string, handler http.HandlerFunc, secure *tls.Config) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	*url = "http://" + listener.Addr().String()
	if secure != nil {
		*url = "https://" + listener.Addr().String()
		listener = tls.NewListener(listener, secure)
	}
	// Clients are killed and connections dropped on purpose, which is not worth a log line.
	server := &http.Server{Handler: handler, ErrorLog: log.New(io.Discard, "", 0)}
	c.servers = append(c.servers, server)
	go func() { _ = server.Serve(listener) }()
	return nil
}

// writeCertificate makes a self-signed certificate for loopback. Its key stays in memory.
func writeCertificate(path string) (tls.Certificate, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return tls.Certificate{}, err
	}
	template := &x509.Certificate{
		Subject:               pkix.Name{CommonName: "Azure simulator"},
		NotBefore:             time.Now().Add(-time.Hour),
		NotAfter:              time.Now().AddDate(1, 0, 0),
		KeyUsage:              x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
		ExtKeyUsage:           []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		IPAddresses:           []net.IP{net.IPv4(127, 0, 0, 1)},
		DNSNames:              []string{"localhost"},
		IsCA:                  true,
		BasicConstraintsValid: true,
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return tls.Certificate{}, err
	}
	err = os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o644)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}, err
}
