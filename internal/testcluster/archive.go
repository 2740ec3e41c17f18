package testcluster

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

// image is a container image of one layer, made of this machine's files.
type image struct {
	name   string
	config imageConfig

	layer bytes.Buffer
	files *tar.Writer
	has   map[string]bool
	err   error
}

type imageConfig struct {
	Entrypoint, Env []string
}

func newImage(name string, entrypoint ...string) *image {
	i := &image{name: name, has: map[string]bool{"/": true}, config: imageConfig{
		Entrypoint: entrypoint, Env: []string{"PATH=/usr/local/bin:/usr/local/go/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
	}}
	i.files = tar.NewWriter(&i.layer)
	return i
}

// add stores an entry and its parent directories, unless the path is taken.
func (i *image) add(path string, header tar.Header, content []byte) {
	if i.has[path] {
		return
	}
	i.has[path] = true
	i.addDir(filepath.Dir(path), 0o755)
	header.Name = strings.TrimPrefix(path, "/")
	i.err = errors.Join(i.err, writeEntry(i.files, header, content))
}

func (i *image) addDir(path string, mode int64) {
	i.add(path, tar.Header{Typeflag: tar.TypeDir, Mode: mode}, nil)
}

func (i *image) addLink(path, target string) {
	i.add(path, tar.Header{Typeflag: tar.TypeSymlink, Linkname: target, Mode: 0o777}, nil)
}

// addFile copies a file of this machine, following links.
func (i *image) addFile(path, source string) {
	if i.has[path] {
		return
	}
	content, err := os.ReadFile(source)
	i.err = errors.Join(i.err, err)
	i.add(path, tar.Header{Mode: 0o755}, content)
}

// save writes the image in the format of `docker save`.
func (i *image) save(path string) error {
	type rootFS struct {
		Type   string   `json:"type"`
		Layers []string `json:"diff_ids"`
	}
	closeErr := i.files.Close()
	config, configErr := json.Marshal(struct {
		OS           string      `json:"os"`
		Architecture string      `json:"architecture"`
		Config       imageConfig `json:"config"`
		RootFS       rootFS      `json:"rootfs"`
	}{"linux", runtime.GOARCH, i.config, rootFS{"layers", []string{fmt.Sprintf("sha256:%x", sha256.Sum256(i.layer.Bytes()))}}})
	manifest := fmt.Appendf(nil, `[{"Config": "config.json", "RepoTags": [%q], "Layers": ["layer.tar"]}]`, i.name)
	if err := errors.Join(i.err, closeErr, configErr); err != nil {
		return fmt.Errorf("%s: %w", i.name, err)
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	archive := tar.NewWriter(file)
	return errors.Join(
		writeEntry(archive, tar.Header{Name: "manifest.json", Mode: 0o644}, manifest),
		writeEntry(archive, tar.Header{Name: "config.json", Mode: 0o644}, config),
		writeEntry(archive, tar.Header{Name: "layer.tar", Mode: 0o644}, i.layer.Bytes()),
		archive.Close(), file.Close(),
	)
}

func writeEntry(archive *tar.Writer, header tar.Header, content []byte) error {
	header.Size = int64(len(content))
	if err := archive.WriteHeader(&header); err != nil {
		return err
	}
	_, err := archive.Write(content)
	return err
}
