package guest

import (
	"encoding/hex"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	dmiDir   = "sys/devices/virtual/dmi/id"
	vmbusDir = "sys/devices/LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00"

	azureSystemController = "f8b3781a-1e82-4818-a1c3-63d806ec15bb"
	azureDataController   = "f8b3781b-1e82-4818-a1c3-63d806ec15bb"
	pvscsiBuses           = 4

	// decoyMajor is reserved for local use and has no driver, so opening a decoy fails.
	decoyMajor   = 60
	decoySectors = 64 << 21
)

// place is where sysfs shows one disk.
type place struct {
	// parent is the directory of the SCSI device, or of the NVMe controller.
	parent string
	// nsid is zero for SCSI.
	nsid int
}

func (g *Guest) path(parts ...string) string {
	return filepath.Join(g.Root(), filepath.Join(parts...))
}

func (g *Guest) boot() error {
	if _, err := os.Stat(g.path("sys/kernel")); err == nil {
		return fmt.Errorf("%s is a real sysfs", g.path("sys"))
	}
	// sys/ and dev/ themselves stay, since they may be mounted elsewhere.
	for _, dir := range []string{"sys", "dev"} {
		if err := os.MkdirAll(g.path(dir), 0o755); err != nil {
			return err
		}
	}
	for _, dir := range []string{"sys/block", "sys/bus", "sys/class", "sys/dev", "sys/devices"} {
		if err := os.RemoveAll(g.path(dir)); err != nil {
			return err
		}
	}
	for _, pattern := range []string{"dev/sd*", "dev/nvme*", "dev/disk"} {
		stale, _ := filepath.Glob(g.path(pattern)) // The patterns are sound.
		for _, path := range stale {
			if err := os.RemoveAll(path); err != nil {
				return err
			}
		}
	}
	files := &tree{root: g.Root()}
	g.showFirmware(files)
	g.showControllers(files)
	if files.err != nil {
		return files.err
	}
	return g.scan(func(Disk) bool { return true })
}

func (g *Guest) showFirmware(files *tree) {
	vendor, serial := "Microsoft Corporation", "0000-0017-4533-2260-7107-5893-12"
	if g.options.Kind == VSphere {
		pairs := hexPairs(strings.ReplaceAll(string(g.options.UUID), "-", ""))
		half := len(pairs) / 2
		vendor, serial = "VMware, Inc.", "VMware-"+strings.Join(pairs[:half], " ")+"-"+strings.Join(pairs[half:], " ")
	}
	files.write(dmiDir, "sys_vendor", vendor)
	files.write(dmiDir, "product_serial", serial)
	files.write(dmiDir, "product_uuid", g.options.UUID)
	files.link("sys/class/dmi/id", dmiDir)
}

// showControllers also shows the decoys: disks in slots that look like those of data disks.
func (g *Guest) showControllers(files *tree) {
	switch g.options.Kind {
	case AzureSCSI:
		system := g.vmbusHost(azureSystemController, 1)
		g.showHost(files, system, func(Disk) bool { return false })
		g.showHost(files, g.dataHost(0), func(Disk) bool { return true })
		for _, id := range []string{azureSystemController, azureDataController} {
			files.write(filepath.Join(vmbusDir, id), "device_id", "{"+id+"}")
		}
		g.showDecoy(files, scsiPlace(system, 0, 0), "sda", 0)
		g.showDecoy(files, scsiPlace(system, 0, 1), "sdb", 16)
	case AzureNVMe:
		g.showNVMeController(files, 0, "MSFT NVMe Accelerator v1.0", g.rescanNamespaces)
		g.showNVMeController(files, 1, "Microsoft NVMe Direct Disk v2", func() error { return nil })
		g.showDecoy(files, place{nvmeController(0), 1}, "nvme0n1", 0)
		g.showDecoy(files, place{nvmeController(1), 2}, "nvme1n1", 16)
	case VSphere:
		for bus := range pvscsiBuses {
			g.showHost(files, g.dataHost(bus), func(disk Disk) bool { return disk.Bus == bus })
		}
		// The boot disk has a host of its own, so that every slot is free for a cloud to use.
		system := "sys/devices/pci0000:00/0000:00:10.0/host32"
		g.showHost(files, system, func(Disk) bool { return false })
		g.showDecoy(files, scsiPlace(system, 0, 0), "sda", 0)
		showDiskUUID(files, scsiPlace(system, 0, 0).parent, "6000c29000000000000000000000b007")
	}
}

func (g *Guest) vmbusHost(id string, order int) string {
	return fmt.Sprintf("%s/%s/host%d", vmbusDir, id, (order+g.boots)%4)
}

func (g *Guest) dataHost(bus int) string {
	if g.options.Kind == VSphere {
		return fmt.Sprintf("sys/devices/pci0000:00/0000:00:%d.0/host%d", 15+bus, 2+(bus+g.boots)%pvscsiBuses)
	}
	return g.vmbusHost(azureDataController, 0)
}

func nvmeController(number int) string {
	return fmt.Sprintf("sys/devices/pci%04x:00/%04[1]x:00:00.0/nvme/nvme%d", 0xc05b+number, number)
}

func scsiPlace(host string, target, lun int) place {
	number := strings.TrimPrefix(filepath.Base(host), "host")
	return place{parent: fmt.Sprintf("%s/target%s:0:%d/%[2]s:0:%[3]d:%d", host, number, target, lun)}
}

func (g *Guest) placeOf(disk Disk) place {
	switch g.options.Kind {
	case AzureNVMe:
		return place{nvmeController(0), disk.LUN + 2}
	case VSphere:
		return scsiPlace(g.dataHost(disk.Bus), disk.Unit, 0)
	default:
		return scsiPlace(g.dataHost(0), 0, disk.LUN)
	}
}

func (g *Guest) udevLink(disk Disk) string {
	switch g.options.Kind {
	case AzureNVMe:
		return fmt.Sprintf("dev/disk/azure/data/by-lun/%d", disk.LUN)
	case VSphere:
		return "dev/disk/by-id/wwn-0x" + plainUUID(disk.UUID)
	default:
		return fmt.Sprintf("dev/disk/azure/scsi1/lun%d", disk.LUN)
	}
}

func (g *Guest) showHost(files *tree, host string, reaches func(Disk) bool) {
	dir := filepath.Join(host, "scsi_host", filepath.Base(host))
	driver := "storvsc_host"
	if g.options.Kind == VSphere {
		driver = "vmw_pvscsi"
	}
	files.write(dir, "proc_name", driver)
	files.link(dir+"/device", host)
	g.controllers = append(g.controllers, g.onWrite(files, dir, "scan", func() error { return g.scan(reaches) }))
	files.link("sys/class/scsi_host/"+filepath.Base(host), dir)
}

func (g *Guest) showNVMeController(files *tree, number int, model string, rescan func() error) {
	dir := nvmeController(number)
	files.write(dir, "model", fmt.Sprintf("%-40s", model))
	files.write(dir, "state", "live")
	g.controllers = append(g.controllers, g.onWrite(files, dir, "rescan_controller", rescan))
	files.link("sys/class/nvme/"+filepath.Base(dir), dir)
}

func (g *Guest) showDecoy(files *tree, at place, name string, minor uint32) {
	g.showBlock(files, at, name, unix.Mkdev(decoyMajor, minor), decoySectors)
	files.link("sys/block/"+name, at.blockDir(name))
}

func (p place) blockDir(name string) string {
	if p.nsid != 0 {
		return filepath.Join(p.parent, name)
	}
	return filepath.Join(p.parent, "block", name)
}

// showBlock shows all of a disk but its link in sys/block.
func (g *Guest) showBlock(files *tree, at place, name string, number uint64, sectors int64) {
	dir := at.blockDir(name)
	if at.nsid != 0 {
		files.write(dir, "nsid", at.nsid)
	} else {
		vendor, model := "Msft", "Virtual Disk"
		if g.options.Kind == VSphere {
			vendor, model = "VMware", "Virtual disk"
		}
		files.write(at.parent, "vendor", fmt.Sprintf("%-8s", vendor))
		files.write(at.parent, "model", fmt.Sprintf("%-16s", model))
		files.write(at.parent, "state", "running")
		files.link("sys/bus/scsi/devices/"+filepath.Base(at.parent), at.parent)
	}
	files.link(dir+"/device", at.parent)
	g.showNode(files, dir, number, sectors)
}

// showNode shows what a disk and a partition have in common.
func (g *Guest) showNode(files *tree, dir string, number uint64, sectors int64) {
	numbers := fmt.Sprintf("%d:%d", unix.Major(number), unix.Minor(number))
	files.write(dir, "dev", numbers)
	files.write(dir, "size", sectors)
	files.link("sys/dev/block/"+numbers, dir)
	if g.privileged {
		files.node("dev/"+filepath.Base(dir), number)
	}
}

func showDiskUUID(files *tree, dir, uuid string) {
	naa, err := hex.DecodeString(plainUUID(uuid))
	if err != nil || len(naa) == 0 {
		return
	}
	files.write(dir, "wwid", "naa."+plainUUID(uuid))
	files.writeBytes(dir, "vpd_pg83", append([]byte{0, 0x83, 0, byte(4 + len(naa)), 1, 3, 0, byte(len(naa))}, naa...))
}

func plainUUID(uuid string) string {
	return strings.ToLower(strings.NewReplacer("-", "", " ", "").Replace(uuid))
}
