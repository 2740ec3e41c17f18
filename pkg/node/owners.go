package node

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/berth-csi/berth/pkg/cloud"
	"github.com/berth-csi/berth/pkg/node/internal/device"
	"github.com/berth-csi/berth/pkg/node/internal/mounts"
)

const (
	recordVersion = 1
	recordPrefix  = "mount-"
)

// record says which volume a mount was made for. It is written before the mount and
// removed after it. It never chooses a device, and counts only while the mount table agrees.
type record struct {
	Version  int            `json:"version"`
	Boot     string         `json:"boot"`
	Path     string         `json:"path"`
	Volume   cloud.VolumeID `json:"volume"`
	Device   device.Number  `json:"device"`
	ReadOnly bool           `json:"readOnly"`
}

// owners knows whose each mount is. It keeps its records out of kubelet's paths,
// which another driver must be able to remove.
type owners struct {
	dir, boot string
	guest     cloud.Guest

	mu     sync.Mutex
	byPath map[string]record
}

func loadOwners(dir string, guest cloud.Guest) (*owners, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err := errors.Join(bootErr, os.MkdirAll(dir, 0o700)); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	o := &owners{dir: dir, boot: strings.TrimSpace(string(boot)), guest: guest, byPath: map[string]record{}}
	for _, entry := range entries {
		if file := filepath.Join(dir, entry.Name()); strings.HasPrefix(entry.Name(), recordPrefix) && !o.load(file) {
			_ = os.Remove(file) // A record that stays is passed over again.
		}
	}
	return o, nil
}

// load is false for a record that is damaged, or whose path has gone.
func (o *owners) load(file string) bool {
	var stored record
	if !readJSON(file, &stored) || stored.Version != recordVersion || file != o.file(stored.Path) {
		return false
	}
	if _, err := os.Lstat(stored.Path); errors.Is(err, os.ErrNotExist) {
		return false
	}
	if stored.Boot != o.boot {
		stored.Device = 0
	}
	o.byPath[stored.Path] = stored
	return true
}

func readJSON[Value any](file string, into *Value) bool {
	content, err := os.ReadFile(file)
	return err == nil && json.Unmarshal(content, into) == nil
}

func (o *owners) file(path string) string {
	return filepath.Join(o.dir, fmt.Sprintf("%s%.16x.json", recordPrefix, sha256.Sum256([]byte(path))))
}

// remember needs no fsync: a crash that loses the record loses the mount too.
func (o *owners) remember(at place, number device.Number, readOnly bool) error {
	fresh := record{recordVersion, o.boot, at.path, at.volume, number, readOnly}
	if old, _ := o.recordOf(at); old == fresh {
		return nil
	}
	content, err := json.Marshal(fresh)
	file := o.file(at.path)
	if err == nil {
		err = os.WriteFile(file+".new", content, 0o600)
	}
	if err == nil {
		err = os.Rename(file+".new", file)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.byPath[at.path] = fresh
	if err != nil {
		return fmt.Errorf("cannot record the mount: %w; free some space on the node", err)
	}
	return nil
}

func (o *owners) forget(path string) {
	_ = os.Remove(o.file(path)) // A record without its mount counts for nothing.
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.byPath, path)
}

// recordOf returns the record of a volume at a path.
func (o *owners) recordOf(at place) (record, bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	found := o.byPath[at.path]
	return found, found.Volume == at.volume
}

// of returns the volume that a mount was made for, or "" if that is not known.
func (o *owners) of(mount mounts.Mount) cloud.VolumeID {
	o.mu.Lock()
	own, recorded := o.byPath[mount.Path]
	o.mu.Unlock()
	if recorded && own.Device == mount.Device {
		return own.Volume
	}
	return o.namedByKubelet(mount.Path)
}

// namedByKubelet returns the volume that kubelet keeps a path for, or "".
func (o *owners) namedByKubelet(path string) cloud.VolumeID {
	var kubelets struct {
		VolumeHandle cloud.VolumeID `json:"volumeHandle"`
	}
	if file := kubeletRecord(path); file != "" && readJSON(file, &kubelets) {
		return o.guest.Canonical(kubelets.VolumeHandle)
	}
	return ""
}

// kubeletRecord returns the file in which kubelet names the volume at one of its
// paths. It covers the mounts that another driver made.
func kubeletRecord(path string) string {
	const name = "vol_data.json"
	if base := filepath.Base(path); base == "globalmount" || base == "mount" {
		return filepath.Join(filepath.Dir(path), name)
	}
	if root, rest, ok := strings.Cut(path, "/volumeDevices/publish/"); ok {
		return filepath.Join(root, "volumeDevices", filepath.Dir(rest), "data", name)
	}
	return ""
}

// foreign is true if a mount is known not to be the volume's.
func (o *owners) foreign(mount mounts.Mount, volume cloud.VolumeID) bool {
	owner := o.of(mount)
	return owner != volume && (owner != "" || mount.Device == 0)
}

// mountsOf returns the mounts that are known to be the volume's.
func (o *owners) mountsOf(table mounts.Table, volume cloud.VolumeID) mounts.Table {
	return table.Where(func(mount mounts.Mount) bool { return mount.Device != 0 && o.of(mount) == volume })
}
