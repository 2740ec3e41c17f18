package doctor

import (
	"cmp"
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/berth-csi/berth/pkg/cloud"
)

// Volumes sets the cloud's disks beside the PersistentVolumes. With orphans, it
// lists only the disks and snapshots that nothing refers to, and stray attachments.
func Volumes(ctx context.Context, options Options, orphans bool) (*Report, error) {
	return examine(ctx, options, scope{pods: true, snapshots: orphans}, func(e *exam) error {
		stock := e.takeStock(ctx)
		stock.addHolders(ctx, e.locateMachines(ctx, e.cluster.nodes))
		rows := slices.Concat(stock.checkVolumes(), stock.unclaimedDisks())
		if orphans {
			rows = filter(rows, func(row VolumeRow) bool { return row.State == VolumeOrphan || row.State == VolumeStray })
			e.report.Findings = filter(e.report.Findings, func(f Finding) bool {
				return f.Check != CheckDisk && f.Check != CheckNotServed && f.Check != CheckAttachment
			})
			e.report.Snapshots = e.orphanSnapshots(ctx)
		}
		e.report.Volumes = append([]VolumeRow{}, rows...)
		return nil
	})
}

// checkVolumes reports on each volume that Kubernetes knows.
func (s *stock) checkVolumes() (rows []VolumeRow) {
	for _, volume := range s.volumes {
		row := VolumeRow{Disk: volume.disk, Holders: []Holder{}}
		if pv := volume.pv; pv != nil {
			row.PersistentVolume, row.Bytes, row.Created = pv.Name, pv.Spec.Capacity.Storage().Value(), knownTime(pv.CreationTimestamp.Time)
			if claim := pv.Spec.ClaimRef; claim != nil {
				row.Claim = claim.Namespace + "/" + claim.Name
			}
		}
		disk, exists := s.disks[volume.disk]
		switch {
		case len(volume.unserved) > 0:
			row.State = VolumeNotServed
			s.add(volume.unserved...)
		case exists:
			row = s.withDisk(row, disk)
			s.checkAttached(volume, row)
		case s.listed && !volume.isUnresolved():
			row.State = VolumeMissing
			s.add(missingDiskFinding(volume).noteIf(volume.isOnItsWayOut()))
		default:
			row.State, row.Disk = VolumeUnknown, cloud.DiskID(volume.handle())
			for _, attachment := range volume.attachments {
				row.Holders = append(row.Holders, Holder{Node: attachment.Spec.NodeName})
			}
		}
		rows = append(rows, row)
	}
	return rows
}

// withDisk adds what the cloud knows to a row, and reports what is wrong with the disk.
func (s *stock) withDisk(row VolumeRow, disk cloud.Volume) VolumeRow {
	row.Disk, row.Name, row.Bytes, row.Created = disk.Disk, disk.Name, disk.Bytes, cmp.Or(knownTime(disk.Created), row.Created)
	row.State = VolumeOK
	if disk.Trouble != "" {
		row.State = VolumeTroubled
		s.add(troubleFinding(disk))
	}
	for _, id := range disk.Holders {
		holder := s.holders[id]
		if holder.Stray = s.isStray(disk.Disk, holder); holder.Stray {
			row.State = VolumeStray
			s.add(strayFinding(disk, holder))
		}
		row.Holders = append(row.Holders, holder)
	}
	return row
}

// isStray is true only if no VolumeAttachment can account for the holder.
func (s *stock) isStray(disk cloud.DiskID, holder Holder) bool {
	return !s.elsewhere[strings.ToLower(string(disk))] && !s.doubtful && !slices.ContainsFunc(s.wantedOn[disk], func(node string) bool {
		return node == holder.Node || (holder.Node == "" && !s.located[node])
	})
}

// checkAttached finds a disk that was taken from under Kubernetes.
func (s *stock) checkAttached(volume *volume, row VolumeRow) {
	for _, attachment := range volume.attachments {
		node := attachment.Spec.NodeName
		held := slices.ContainsFunc(row.Holders, func(holder Holder) bool { return holder.Node == node })
		if attachment.Status.Attached && attachment.DeletionTimestamp == nil && s.located[node] && !held {
			s.add(lostAttachmentFinding(volume, node))
		}
	}
}

// unclaimedDisks reports the disks made for this cluster that no volume of the driver names.
func (s *stock) unclaimedDisks() (rows []VolumeRow) {
	if s.doubtful {
		s.skip("the search for orphans", "a PersistentVolume could not be matched to a disk, so any disk may be its own")
		return nil
	}
	waiting := filter(s.cluster.claims, func(claim *corev1.PersistentVolumeClaim) bool { return claim.Spec.VolumeName == "" })
	for _, disk := range s.disks {
		if _, wanted := s.wantedOn[disk.Disk]; wanted || s.elsewhere[strings.ToLower(string(disk.Disk))] {
			continue
		}
		rows = append(rows, VolumeRow{Disk: disk.Disk, Name: disk.Name, Holders: []Holder{}})
	}
	slices.SortFunc(rows, func(a, b VolumeRow) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Disk, b.Disk)) })
	for i, row := range rows {
		disk := s.disks[row.Disk]
		rows[i] = s.withDisk(row, disk)
		// The provisioner names a volume after its claim's UID, and makes the PersistentVolume last.
		if disk.Created.After(s.cluster.taken) || slices.ContainsFunc(waiting, func(claim *corev1.PersistentVolumeClaim) bool { return strings.Contains(disk.Name, string(claim.UID)) }) {
			rows[i].State = VolumeProvisioning
			continue
		}
		rows[i].State = VolumeOrphan
		s.add(problem(CheckOrphan, describeDisk(disk), "it was made for this cluster, and no PersistentVolume or pod refers to it").
			fix("it may hold data: to use it, make a PersistentVolume with the volumeHandle %s; otherwise delete it in the cloud", disk.ID))
	}
	return rows
}

func describeDisk(disk cloud.Volume) string { return "disk " + cmp.Or(disk.Name, string(disk.Disk)) }

func missingDiskFinding(volume *volume) Finding {
	return problem(CheckDisk, volume.object, "the cloud has no disk %s", volume.handle()).
		fix("check the volume's handle, and that the account may see the disk; if it was deleted, restore it from a snapshot or a backup")
}

func troubleFinding(disk cloud.Volume) Finding {
	return problem(CheckDisk, describeDisk(disk), "%s", disk.Trouble).fix("put that right in the cloud; Berth goes on trying")
}

func lostAttachmentFinding(volume *volume, node string) Finding {
	return problem(CheckAttachment, volume.object, "Kubernetes has it attached to node %s, but that node's VM does not hold the disk", node).
		fix("the attacher attaches it again within a minute or so; then delete the pod that uses it, so that it is mounted afresh")
}

func strayFinding(disk cloud.Volume, holder Holder) Finding {
	vm := cmp.Or(holder.VMName, string(holder.VM))
	if holder.Node == "" {
		return problem(CheckDiskHeld, describeDisk(disk), "it is held by VM %s, which is no node of this cluster", vm).
			fix("make sure that nothing on VM %s uses the disk, then detach it there; Berth takes no disk from such a VM", vm)
	}
	return problem(CheckDiskHeld, describeDisk(disk), "it is held by the VM of node %s, for which it has no VolumeAttachment", holder.Node).
		fix("make sure that nothing on %s uses the disk, then detach it from VM %s; Berth does so itself if a pod needs it elsewhere and the node is off, or ready and not using it", holder.Node, vm)
}
