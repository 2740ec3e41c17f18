package cloud

import (
	"context"
	"io"
	"os"
)

// MaxConfigBytes is the size above which a cloud config is refused.
const MaxConfigBytes = 1 << 20

// ConfigSource is a cloud config file, wherever it is kept.
type ConfigSource struct {
	// Name says in messages where the config is from.
	Name string
	// Read returns the current content, as the user wrote it.
	Read func(ctx context.Context) ([]byte, error)
}

// ConfigFile is the config at a path.
func ConfigFile(path string) ConfigSource {
	return ConfigSource{Name: path, Read: func(context.Context) ([]byte, error) {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		// One byte over the limit is enough for the file to be refused.
		return io.ReadAll(io.LimitReader(file, MaxConfigBytes+1))
	}}
}

// SecretReader returns the data of a Kubernetes Secret.
type SecretReader func(ctx context.Context, namespace, name string) (map[string][]byte, error)
