// Package configtext reads a config file the way editors save it.
package configtext

import (
	"bytes"
	"context"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Read returns the config as UTF-8 with plain line feeds and no byte order mark.
func Read(ctx context.Context, source cloud.ConfigSource) ([]byte, error) {
	raw, err := source.Read(ctx)
	if err != nil {
		return nil, cloud.Errorf(cloud.Precondition, "cannot read cloud config %s: %w", source.Name, err)
	}
	if len(raw) > cloud.MaxConfigBytes {
		return nil, cloud.Errorf(cloud.Precondition, "cloud config %s is larger than 1 MiB; check that it is the right file", source.Name)
	}
	// PowerShell's redirection writes UTF-16, which its byte order mark gives away.
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), raw)
	if err != nil {
		return nil, cloud.Errorf(cloud.Precondition, "cloud config %s is not text: %w; save it as UTF-8", source.Name, err)
	}
	text = bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n"))
	text = bytes.ReplaceAll(text, []byte("\r"), []byte("\n"))
	if len(bytes.TrimSpace(text)) == 0 {
		return nil, cloud.Errorf(cloud.Precondition, "cloud config %s is empty; check that it is the right file", source.Name)
	}
	return text, nil
}
