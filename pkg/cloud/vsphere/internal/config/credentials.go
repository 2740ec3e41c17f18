package config

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth-csi/berth/pkg/cloud"
)

// credentials returns a vCenter's login. Those in a Secret or a secrets directory
// win over those in the file, as they do for the cloud provider.
func (s section) credentials(ctx context.Context, host string, secrets cloud.SecretReader) (string, Password, error) {
	stored, place, err := s.storedCredentials(ctx, secrets)
	if err != nil {
		return "", Password{}, err
	}
	user, password := findLogin(stored, host)
	user, password = strings.TrimSpace(cmp.Or(user, s.User)), cmp.Or(password, s.Password)
	if user != "" && password != "" {
		return user, NewPassword(password), nil
	}
	missing := "password"
	if user == "" {
		missing = "user"
	}
	if place != "" {
		return "", Password{}, fmt.Errorf("%[1]s has no %[2]s for vCenter %[3]s; add the keys %[3]s.username and %[3]s.password", place, missing, host)
	}
	return "", Password{}, fmt.Errorf("vCenter %s has no %s; set user and password, in quotes, or name a Secret with secret-name and secret-namespace", host, missing)
}

// storedCredentials returns the keys of the Secret or directory that the section
// names, and that place's name for messages.
func (s section) storedCredentials(ctx context.Context, secrets cloud.SecretReader) (data map[string][]byte, place string, err error) {
	switch {
	case s.SecretName != "" && secrets != nil:
		namespace := cmp.Or(s.SecretNamespace, "kube-system")
		place = "Secret " + namespace + "/" + s.SecretName
		if data, err = secrets(ctx, namespace, s.SecretName); err != nil {
			return nil, "", fmt.Errorf("cannot read %s: %w; check that it exists and that the controller may get it", place, err)
		}
	case s.SecretsDirectory != "":
		place = "directory " + s.SecretsDirectory
		if data, err = readSecretsDirectory(ctx, s.SecretsDirectory); err != nil {
			return nil, "", fmt.Errorf("cannot read the secrets directory: %w; mount the Secret there", err)
		}
	case s.SecretName != "":
		return nil, "", fmt.Errorf("the credentials are in Secret %s, but there is no Kubernetes API to read it from; pass --kubeconfig, or put them in the file", s.SecretName)
	}
	return data, place, nil
}

// readSecretsDirectory reads the credential keys of a mounted Secret.
func readSecretsDirectory(ctx context.Context, directory string) (map[string][]byte, error) {
	entries, err := os.ReadDir(directory)
	if err != nil {
		return nil, err
	}
	data := map[string][]byte{}
	for _, entry := range entries {
		name := entry.Name()
		if !strings.Contains(name, "username") && !strings.Contains(name, "password") && !strings.HasPrefix(name, "server_") {
			continue
		}
		if data[name], err = cloud.ConfigFile(filepath.Join(directory, name)).Read(ctx); err != nil {
			return nil, err
		}
	}
	return data, nil
}

// findLogin knows the keys HOST.username and HOST.password, and the form for hosts
// that cannot be part of a key: server_X, username_X and password_X.
func findLogin(data map[string][]byte, host string) (user, password string) {
	// A Secret made with echo or an editor ends in a line break that nobody meant.
	value := func(key string) string { return strings.TrimRight(string(data[key]), "\r\n") }
	for _, key := range slices.Sorted(maps.Keys(data)) {
		if suffix, found := strings.CutPrefix(key, "server_"); found && sameHost(value(key), host) {
			return value("username_" + suffix), value("password_" + suffix)
		}
		switch strings.ToLower(key) {
		case host + ".username":
			user = value(key)
		case host + ".password":
			password = value(key)
		}
	}
	return user, password
}
