package sim

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// CreateDiskFile makes a sparse file of that size. If source is not empty, the
// file starts with that file's data.
func CreateDiskFile(path string, bytes int64, source string) (err error) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if source != "" {
		if err := copyExtents(file, source); err != nil {
			return err
		}
	}
	return file.Truncate(bytes)
}

// copyExtents skips holes, so that a copy of a large disk stays small.
func copyExtents(to *os.File, source string) error {
	from, err := os.Open(source)
	if err != nil {
		return err
	}
	defer from.Close()
	for end := int64(0); ; {
		start, err := from.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		if end, err = from.Seek(start, unix.SEEK_HOLE); err != nil {
			return err
		}
		if _, err := io.Copy(io.NewOffsetWriter(to, start), io.NewSectionReader(from, start, end-start)); err != nil {
			return err
		}
	}
}
