package vsphere

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/berth-csi/berth/pkg/cloud"
)

// pathMap knows which First Class Disk each in-tree path became. Once a disk has
// moved, nothing else leads from its PersistentVolume to it.
type pathMap struct {
	records    Records
	migrations Migrations

	loaded   cached[struct{}]
	official cached[struct{}]

	mu     sync.Mutex
	byPath map[vmdkPath]cloud.DiskID
	byDisk map[cloud.DiskID]*inTreeDisk
	// missed says when a path was last found not to be registered.
	missed map[vmdkPath]time.Time
}

type inTreeDisk struct {
	paths []vmdkPath
	// stored is true once this process has written both kinds of record.
	stored bool
	// noOldHolder is true once no VM was seen to list the disk by path alone.
	noOldHolder bool
}

// load reads all records, once.
func (m *pathMap) load(ctx context.Context) error {
	_, err := m.loaded.get(ctx, anyAge, func() (struct{}, error) { return struct{}{}, m.reload(ctx) })
	return err
}

// reload reads Berth's own records first, since the first word on a path stands.
func (m *pathMap) reload(ctx context.Context) error {
	all, err := m.records.List(ctx, PathRecord)
	if err != nil {
		return recordError(PathRecord, "*", err)
	}
	for path, id := range all {
		m.noteWritten(path, id)
	}
	return m.reloadOfficial(ctx)
}

func (m *pathMap) reloadOfficial(ctx context.Context) error {
	if m.migrations == nil {
		return nil
	}
	_, err := m.official.get(ctx, fresh, func() (struct{}, error) {
		all, err := m.migrations.List(ctx)
		for path, id := range all {
			m.noteWritten(string(path), string(id))
		}
		return struct{}{}, migrationError(err)
	})
	return err
}

func migrationError(err error) error {
	if err == nil {
		return nil
	}
	return cloud.Errorf(cloud.Unavailable, "cannot use the CnsVSphereVolumeMigration objects: %w; check the controller's access to the Kubernetes API", err)
}

func (m *pathMap) noteWritten(writtenPath, writtenID string) {
	path, pathOK := parsePath(writtenPath)
	id, idOK := parseFCD(writtenID)
	if pathOK && idOK {
		m.note(path, id)
	}
}

func (m *pathMap) note(path vmdkPath, id cloud.DiskID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.byPath == nil {
		m.byPath, m.byDisk = map[vmdkPath]cloud.DiskID{}, map[cloud.DiskID]*inTreeDisk{}
	}
	if m.byPath[path] != "" {
		return
	}
	if m.byDisk[id] == nil {
		m.byDisk[id] = &inTreeDisk{}
	}
	m.byPath[path], m.byDisk[id].paths = id, append(m.byDisk[id].paths, path)
	delete(m.missed, path)
}

// known answers from memory, with "" for a path that it does not have.
func (m *pathMap) known(path vmdkPath) cloud.DiskID {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.byPath[path]
}

// lookUp also finds what another process has recorded since.
func (m *pathMap) lookUp(ctx context.Context, path vmdkPath) (cloud.DiskID, error) {
	if err := m.load(ctx); err != nil || m.known(path) != "" {
		return m.known(path), err
	}
	id, err := m.records.Get(ctx, PathRecord, path.String())
	if err != nil {
		return "", recordError(PathRecord, path.String(), err)
	}
	if m.noteWritten(path.String(), id); id == "" {
		err = m.reloadOfficial(ctx)
	}
	return m.known(path), err
}

// store records a path, as its PersistentVolume spells it, for Berth and for the official driver.
func (m *pathMap) store(ctx context.Context, spelled cloud.VolumeID, id cloud.DiskID) error {
	path, _ := parsePath(string(spelled))
	m.note(path, id)
	if m.about(id).stored {
		return nil
	}
	inForce, err := m.records.Add(ctx, PathRecord, path.String(), string(id))
	if err != nil {
		return recordError(PathRecord, path.String(), err)
	}
	if inForce != string(id) {
		return cloud.Errorf(cloud.Precondition, "%s is disk %s, but is on record as disk %.40s; delete the record's ConfigMap if that disk is gone", path, id, inForce)
	}
	if m.migrations != nil {
		if err := m.migrations.Add(ctx, spelled, id); err != nil {
			return migrationError(err)
		}
	}
	m.update(id, func(d *inTreeDisk) { d.stored = true })
	return nil
}

// forget removes the records of a disk that is gone.
func (m *pathMap) forget(ctx context.Context, id cloud.DiskID) error {
	if err := m.load(ctx); err != nil {
		return err
	}
	paths := m.about(id).paths
	if len(paths) > 0 && m.migrations != nil {
		if err := m.migrations.Delete(ctx, id); err != nil {
			return migrationError(err)
		}
	}
	for _, path := range paths {
		if err := m.records.Delete(ctx, PathRecord, path.String()); err != nil {
			return recordError(PathRecord, path.String(), err)
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, path := range paths {
		delete(m.byPath, path)
	}
	delete(m.byDisk, id)
	return nil
}

func (m *pathMap) about(id cloud.DiskID) inTreeDisk {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.byDisk[id]; d != nil {
		return *d
	}
	return inTreeDisk{}
}

// update does nothing for a disk that has no path.
func (m *pathMap) update(id cloud.DiskID, change func(*inTreeDisk)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.byDisk[id]; d != nil {
		change(d)
	}
}

func (m *pathMap) mayHaveOldHolder(id cloud.DiskID) bool {
	d := m.about(id)
	return len(d.paths) > 0 && !d.noOldHolder
}

func (m *pathMap) noteNoOldHolder(id cloud.DiskID) {
	m.update(id, func(d *inTreeDisk) { d.noOldHolder = true })
}

// isDueForLookUp is true for each unknown path once in a while.
func (m *pathMap) isDueForLookUp(path vmdkPath) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.byPath[path] != "" || time.Since(m.missed[path]) < recent {
		return false
	}
	if m.missed == nil {
		m.missed = map[vmdkPath]time.Time{}
	}
	maps.DeleteFunc(m.missed, func(_ vmdkPath, at time.Time) bool { return time.Since(at) > recent })
	m.missed[path] = time.Now()
	return true
}
