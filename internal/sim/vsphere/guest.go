package vsphere

import (
	"errors"
	"sync"
	"time"

	"github.com/berth-csi/berth/internal/sim/guest"
	"github.com/berth-csi/berth/pkg/cloud"
)

// guestView keeps a guest in step with its VM. It is nil without sim.Options.Guests.
type guestView struct {
	guest *guest.Guest
	// mu is taken before the simulator's lock, so that loop devices are made outside that.
	mu sync.Mutex
	// plugged gives the size of each disk that the guest has.
	plugged map[guest.Disk]int64
}

func newGuestView(root string, id cloud.VMUUID, lag time.Duration) (*guestView, error) {
	booted, err := guest.New(guest.Options{Root: root, Kind: guest.VSphere, UUID: id, Lag: lag})
	if err != nil {
		return nil, err
	}
	return &guestView{guest: booted, plugged: map[guest.Disk]int64{}}, nil
}

func (g *guestView) close() error {
	if g == nil {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.guest.Close()
}

// updateGuests shows the guests what has changed. It releases the lock meanwhile.
func (c *Cloud) updateGuests() error {
	stale := c.staleGuests
	if len(stale) == 0 {
		return nil
	}
	c.staleGuests = nil
	return c.unlocked(func() error {
		var errs []error
		for _, v := range stale {
			errs = append(errs, c.updateGuest(v))
		}
		return errors.Join(errs...)
	})
}

func (c *Cloud) updateGuest(v *vm) error {
	view := v.view
	view.mu.Lock()
	defer view.mu.Unlock()
	c.mu.Lock()
	wanted, gone := v.guestDisks(), c.objects[v.self] == nil || c.closed()
	c.mu.Unlock()
	if gone {
		return nil
	}
	var errs []error
	for d := range view.plugged {
		if wanted[d] == 0 {
			errs = append(errs, view.guest.Unplug(d.File))
		}
	}
	for d, bytes := range wanted {
		if had := view.plugged[d]; had == 0 {
			errs = append(errs, view.guest.Plug(d))
		} else if had != bytes {
			errs = append(errs, view.guest.Resize(d.File))
		}
	}
	view.plugged = wanted
	return errors.Join(errs...)
}

// guestDisks gives the size of each data disk that the VM's guest can see.
func (v *vm) guestDisks() map[guest.Disk]int64 {
	disks := map[guest.Disk]int64{}
	for _, s := range v.slots {
		if !v.on || s.disk.file == "" || !s.controller.isSCSI() {
			continue
		}
		seen := guest.Disk{File: s.disk.file, Bus: int(s.controller.bus), Unit: int(s.unit)}
		if !v.spec.DisableUUID {
			seen.UUID = s.disk.uuid
		}
		disks[seen] = s.disk.bytes
	}
	return disks
}

// Guest returns a VM's guest, for that package's own knobs. It is nil if there is none.
func (c *Cloud) Guest(id cloud.VMID) *guest.Guest {
	c.mu.Lock()
	defer c.mu.Unlock()
	v, err := c.vmByID(id)
	if err != nil || v.view == nil {
		return nil
	}
	return v.view.guest
}
