package mounts

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Flags are a volume's mount options.
type Flags struct {
	// Direct is the official Azure driver's "directmount": neither format nor check.
	Direct bool
	bits   uintptr
	// data are the options that the file system itself reads.
	data []string
}

const atimeBits = unix.MS_NOATIME | unix.MS_RELATIME | unix.MS_STRICTATIME

// generic holds the options that mount(8) would not pass on to the file system.
var generic = map[string]struct{ set, clear uintptr }{
	"ro": {set: unix.MS_RDONLY}, "rw": {}, // "rw" never undoes a request for read-only.
	"nosuid": {set: unix.MS_NOSUID}, "suid": {clear: unix.MS_NOSUID},
	"nodev": {set: unix.MS_NODEV}, "dev": {clear: unix.MS_NODEV},
	"noexec": {set: unix.MS_NOEXEC}, "exec": {clear: unix.MS_NOEXEC},
	"sync": {set: unix.MS_SYNCHRONOUS}, "async": {clear: unix.MS_SYNCHRONOUS}, "dirsync": {set: unix.MS_DIRSYNC},
	"noatime": {unix.MS_NOATIME, atimeBits}, "atime": {clear: unix.MS_NOATIME},
	"relatime": {unix.MS_RELATIME, atimeBits}, "norelatime": {clear: unix.MS_RELATIME},
	"strictatime": {unix.MS_STRICTATIME, atimeBits}, "nostrictatime": {clear: unix.MS_STRICTATIME},
	"nodiratime": {set: unix.MS_NODIRATIME}, "diratime": {clear: unix.MS_NODIRATIME},
	"lazytime": {set: unix.MS_LAZYTIME}, "nolazytime": {clear: unix.MS_LAZYTIME},
	"iversion": {set: unix.MS_I_VERSION}, "noiversion": {clear: unix.MS_I_VERSION},
	"silent": {set: unix.MS_SILENT}, "loud": {clear: unix.MS_SILENT},
	"nosymfollow": {set: unix.MS_NOSYMFOLLOW}, "symfollow": {clear: unix.MS_NOSYMFOLLOW},
	"user": {set: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC}, "users": {set: unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC},
	"owner": {set: unix.MS_NOSUID | unix.MS_NODEV}, "group": {set: unix.MS_NOSUID | unix.MS_NODEV},
	"nousers": {}, "noowner": {}, "nogroup": {}, "X-mount.mkdir": {},
	"": {}, "defaults": {}, "auto": {}, "noauto": {}, "nofail": {}, "_netdev": {}, "nouser": {}, "nomand": {},
}

// forbidden options would bring in a second device, or do something other than mount.
var forbidden = []string{"bind", "rbind", "move", "remount", "loop", "offset", "source", "journal_dev", "journal_path", "logdev", "rtdev"}

// maxDataBytes is within the one page that the kernel reads; it would drop the rest unseen.
const maxDataBytes = 4000

// ParseFlags reads mount options. They can hold secrets, so no error repeats a value.
func ParseFlags(options []string, readOnly bool) (Flags, error) {
	var flags Flags
	if readOnly {
		flags.bits = unix.MS_RDONLY
	}
	text := strings.Join(options, ",")
	if len(text) > maxDataBytes || strings.ContainsRune(text, 0) {
		return Flags{}, cloud.Errorf(cloud.Invalid, "the mount options are longer than %d bytes or hold a NUL; correct mountOptions", maxDataBytes)
	}
	// A quoted SELinux context is split here too, and joined again as it was.
	for option := range strings.SplitSeq(text, ",") {
		option = strings.TrimSpace(option)
		key, _, _ := strings.Cut(option, "=")
		effect, isGeneric := generic[option]
		switch {
		case slices.Contains(forbidden, key):
			return Flags{}, cloud.Errorf(cloud.Invalid, "mount option %s is not allowed on a volume; remove it from mountOptions", key)
		case isGeneric:
			flags.bits = flags.bits&^effect.clear | effect.set
		case option == "directmount":
			flags.Direct = true
		case key != "comment" && !strings.HasPrefix(option, "x-"):
			flags.data = append(flags.data, option)
		}
	}
	return flags, nil
}

// ReadOnly is true if the mount is to be read-only.
func (f Flags) ReadOnly() bool { return f.bits&unix.MS_RDONLY != 0 }
