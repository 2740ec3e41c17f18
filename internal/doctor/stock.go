package doctor

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
)

// volume is a PersistentVolume of the driver, or a disk written straight into a pod.
type volume struct {
	object string
	// pv is nil for an inline volume.
	pv *corev1.PersistentVolume
	// spec is the CSI form, and is nil if there is none.
	spec        *corev1.PersistentVolumeSpec
	unserved    []Finding
	attachments []*storagev1.VolumeAttachment

	disk       cloud.DiskID
	resolveErr error
}

// handle is fit to be shown: the URL of an unmanaged disk may end in a token.
func (v *volume) handle() cloud.VolumeID {
	if v.spec == nil || strings.Contains(v.spec.CSI.VolumeHandle, "://") {
		return ""
	}
	return cloud.VolumeID(v.spec.CSI.VolumeHandle)
}

// isUnresolved is true if the handle may name a disk, but it is not known which.
func (v *volume) isUnresolved() bool {
	kind := cloud.KindOf(v.resolveErr)
	return v.resolveErr != nil && kind != cloud.NotFound && kind != cloud.Invalid
}

// isOnItsWayOut is true while the provisioner deletes a disk, which goes before its PersistentVolume.
func (v *volume) isOnItsWayOut() bool {
	return v.pv != nil && (v.pv.DeletionTimestamp != nil || v.pv.Status.Phase == corev1.VolumeReleased)
}

// volumeOfPV is nil for a PersistentVolume of another driver.
func (e *exam) volumeOfPV(pv *corev1.PersistentVolume) *volume {
	spec, err := volumesource.OfPV(pv, e.driver)
	v := e.newVolume(describe("PersistentVolume", pv), spec, pv.Spec.AzureDisk, err)
	if v != nil {
		v.pv = pv
	}
	return v
}

// volumeOfPod is nil unless the pod's volume is an in-tree disk of the driver.
func (e *exam) volumeOfPod(pod *corev1.Pod, inline *corev1.Volume) *volume {
	spec, err := volumesource.OfInline(inline, pod.Namespace, e.driver)
	return e.newVolume("volume "+inline.Name+" of "+describe("Pod", pod), spec, inline.AzureDisk, err)
}

func (e *exam) newVolume(object string, spec *corev1.PersistentVolumeSpec, inTree *corev1.AzureDiskVolumeSource, err error) *volume {
	v := &volume{object: object, spec: spec}
	switch {
	case errors.Is(err, volumesource.ErrOtherDriver):
		return nil
	case inTree != nil && strings.Contains(inTree.DataDiskURI, "://"):
		v.unserved = []Finding{unmanagedFinding(object)}
	case err != nil:
		v.unserved = []Finding{fromError(CheckNotServed, object, err, "recreate it as a CSI volume")}
	default:
		v.unserved = handleFindings(object, spec.CSI.VolumeHandle)
		if len(v.unserved) == 0 {
			v.unserved = e.accessFindings(object, spec.AccessModes, spec.VolumeMode)
		}
		if isBlock := spec.VolumeMode != nil && *spec.VolumeMode == corev1.PersistentVolumeBlock; !isBlock && !isServedFileSystem(spec.CSI.FSType) {
			v.unserved = append(v.unserved, fileSystemFinding(object, spec.CSI.FSType))
		}
	}
	return v
}

// sourceKey is what a VolumeAttachment knows its volume by.
type sourceKey struct {
	pv     string
	inline cloud.VolumeID
}

func (v *volume) key() sourceKey {
	if v.pv != nil {
		return sourceKey{pv: v.pv.Name}
	}
	return sourceKey{inline: v.handle()}
}

func keyOf(attachment *storagev1.VolumeAttachment) sourceKey {
	switch source := attachment.Spec.Source; {
	case source.PersistentVolumeName != nil:
		return sourceKey{pv: *source.PersistentVolumeName}
	case source.InlineVolumeSpec != nil && source.InlineVolumeSpec.CSI != nil:
		return sourceKey{inline: cloud.VolumeID(source.InlineVolumeSpec.CSI.VolumeHandle)}
	default:
		return sourceKey{}
	}
}

// stock is every volume that Kubernetes knows, and every disk that the cloud has for it.
type stock struct {
	*exam
	volumes []*volume
	// disks is complete if listed is true.
	disks  map[cloud.DiskID]cloud.Volume
	listed bool
	// wantedOn has a key for each disk that a volume names: the nodes of its attachments.
	wantedOn map[cloud.DiskID][]string
	// elsewhere has the handles, in lower case, of the volumes of other drivers.
	elsewhere map[string]bool
	// doubtful is true if a volume could not be matched to its disk.
	doubtful bool

	holders map[cloud.VMID]Holder
	// located has the nodes whose VM is known.
	located map[string]bool
}

func (e *exam) takeStock(ctx context.Context) *stock {
	s := &stock{exam: e, disks: map[cloud.DiskID]cloud.Volume{}, wantedOn: map[cloud.DiskID][]string{}, elsewhere: map[string]bool{}}
	s.gatherVolumes()
	var known []cloud.VolumeID
	named := filter(s.volumes, func(v *volume) bool { return v.handle() != "" && len(handleFindings("", string(v.handle()))) == 0 })
	for _, v := range named {
		known = append(known, v.handle())
	}
	disks, err := e.listDisks(ctx, known)
	if err != nil {
		e.cannotList("disks", err)
		return s
	}
	s.listed = true
	for _, disk := range disks {
		s.disks[disk.Disk] = disk
	}
	for _, v := range inParallel(named, func(v *volume) *volume { v.disk, v.resolveErr = e.resolve(ctx, v.handle()); return v }) {
		if v.isUnresolved() {
			s.doubtful = true
			e.skip("the disk of "+v.object, v.resolveErr.Error())
		}
		nodes := s.wantedOn[v.disk]
		for _, attachment := range v.attachments {
			nodes = append(nodes, attachment.Spec.NodeName)
		}
		s.wantedOn[v.disk] = nodes
	}
	return s
}

func (s *stock) gatherVolumes() {
	byKey := map[sourceKey]*volume{}
	keep := func(v *volume) {
		if v != nil && (v.handle() == "" || byKey[v.key()] == nil) {
			byKey[v.key()], s.volumes = v, append(s.volumes, v)
		}
	}
	for _, pv := range s.cluster.volumes {
		v := s.volumeOfPV(pv)
		if keep(v); v == nil {
			s.noteElsewhere(pv)
		}
	}
	for _, pod := range s.cluster.pods {
		for i := range pod.Spec.Volumes {
			if inline := &pod.Spec.Volumes[i]; inline.AzureDisk != nil || inline.VsphereVolume != nil {
				keep(s.volumeOfPod(pod, inline))
			}
		}
	}
	for _, attachment := range s.cluster.attachments {
		// The attachment of an inline volume outlives its pod.
		if key := keyOf(attachment); key.inline != "" {
			keep(s.newVolume(describe("VolumeAttachment", attachment), attachment.Spec.Source.InlineVolumeSpec, nil, nil))
		}
		if v := byKey[keyOf(attachment)]; v != nil {
			v.attachments = append(v.attachments, attachment)
		}
	}
}

// noteElsewhere keeps a disk that was handed to another driver from being called an orphan.
func (s *stock) noteElsewhere(pv *corev1.PersistentVolume) {
	source := pv.Spec.CSI
	if spec, err := volumesource.OfPV(pv, s.platform.driver); err == nil {
		source = spec.CSI
	}
	if source != nil {
		s.elsewhere[strings.ToLower(source.VolumeHandle)] = true
	}
}

// addHolders names each VM that holds a disk.
func (s *stock) addHolders(ctx context.Context, machines []*machine) {
	s.holders, s.located = map[cloud.VMID]Holder{}, map[string]bool{}
	for _, m := range machines {
		if m.err == nil {
			s.holders[m.vm.Ref.ID], s.located[m.node.Name] = Holder{VM: m.vm.Ref.ID, VMName: m.vm.Name, Node: m.node.Name}, true
		}
	}
	strangers := map[cloud.VMID]bool{}
	for _, disk := range s.disks {
		for _, id := range disk.Holders {
			if _, known := s.holders[id]; !known {
				strangers[id] = true
			}
		}
	}
	for _, holder := range inParallel(slices.Collect(maps.Keys(strangers)), func(id cloud.VMID) Holder { return s.holderOf(ctx, id) }) {
		s.holders[holder.VM] = holder
	}
}

// holderOf reads a VM, and finds the node that has registered with its ID.
func (e *exam) holderOf(ctx context.Context, id cloud.VMID) Holder {
	vm, _ := e.readVM(ctx, cloud.VMRef{ID: id}) // One that cannot be read goes by its ID.
	holder := Holder{VM: id, VMName: vm.Name}
	for _, node := range e.cluster.nodes {
		nodeID := cmp.Or(e.cluster.registrations[node.Name].NodeID, string(e.platform.guessNodeID(node)))
		if slices.ContainsFunc(vm.NodeIDs, func(id cloud.NodeID) bool { return strings.EqualFold(string(id), nodeID) }) {
			holder.Node = node.Name
		}
	}
	return holder
}
