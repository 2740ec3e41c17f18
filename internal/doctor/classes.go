package doctor

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/berth-csi/berth/internal/volumesource"
	"github.com/berth-csi/berth/pkg/cloud"
)

// sidecarPrefix starts the parameters that the provisioner takes for itself.
const sidecarPrefix = "csi.storage.k8s.io/"

const recreateClass = "a class cannot be edited, so delete it and create it again, which leaves its volumes alone"

func (e *exam) checkClasses(ctx context.Context, machines []*machine) {
	classes := filter(e.cluster.classes, func(class *storagev1.StorageClass) bool { return volumesource.OwnsClass(class, e.driver) })
	for _, findings := range inParallel(classes, func(class *storagev1.StorageClass) []Finding { return e.classFindings(ctx, class, machines) }) {
		e.add(findings...)
	}
}

// classFindings says why a class of the driver can make no volume for the machines.
func (e *exam) classFindings(ctx context.Context, written *storagev1.StorageClass, machines []*machine) []Finding {
	object := describe("StorageClass", written)
	class, err := volumesource.OfClass(written, e.driver)
	if err != nil {
		return []Finding{fromError(CheckClass, object, err, recreateClass)}
	}
	parameters := cloud.Parameters{}
	for _, key := range slices.Sorted(maps.Keys(class.Parameters)) {
		name, forSidecar := strings.CutPrefix(key, sidecarPrefix)
		switch value := class.Parameters[key]; {
		case forSidecar && name != "fstype" && !strings.HasSuffix(name, "-secret-name") && !strings.HasSuffix(name, "-secret-namespace"):
			return []Finding{problem(CheckClass, object, "the provisioner refuses the unknown parameter %q", key).fix("did you mean %sfstype? Also, %s", sidecarPrefix, recreateClass)}
		case strings.EqualFold(name, "fstype") && !isServedFileSystem(value):
			return []Finding{fileSystemFinding(object, value)}
		case !forSidecar:
			parameters[key] = value
		}
	}
	if err := e.options.CheckParameters(e.platform.name, parameters); err != nil {
		finding := fromError(CheckClass, object, err, "correct the parameter")
		return []Finding{finding.fix("%s (%s)", finding.Fix, recreateClass)}
	}
	allowed := regionOfClass(object, class)
	if len(e.cluster.nodes) > 0 && !slices.ContainsFunc(e.cluster.nodes, allowed.admits) {
		// Labels come with the node plugin, and a pool may be scaled to zero.
		return []Finding{problem(CheckZone, object, "its allowedTopologies (%s) match no node", allowed).
			fix("add a node there, or compare the keys and values with kubectl get nodes --show-labels").noteIf(true)}
	}
	refs := refsOf(filter(machines, func(m *machine) bool { return allowed.admits(m.node) }))
	findings := fromCloud(CheckClass, e.diagnose(ctx, func(ctx context.Context, d cloud.Diagnoser) []cloud.Finding {
		return d.DiagnoseClass(ctx, parameters, refs)
	}))
	for i := range findings {
		findings[i].Object, findings[i].Cause = object, findings[i].Object+": "+findings[i].Cause
	}
	return findings
}

var fileSystems = []string{"ext4", "ext3", "ext2", "xfs"}

func isServedFileSystem(name string) bool {
	return name == "" || slices.Contains(fileSystems, strings.ToLower(name))
}

func fileSystemFinding(object, name string) Finding {
	return problem(CheckNotServed, object, "Berth does not mount the file system %q", name).
		fix("use one of %s, or volumeMode Block", strings.Join(fileSystems, ", "))
}

// accessFindings refuses the access modes that a disk cannot give.
func (e *exam) accessFindings(object string, modes []corev1.PersistentVolumeAccessMode, volumeMode *corev1.PersistentVolumeMode) []Finding {
	at := slices.IndexFunc(modes, func(mode corev1.PersistentVolumeAccessMode) bool {
		return mode == corev1.ReadWriteMany || mode == corev1.ReadOnlyMany
	})
	switch {
	case at < 0:
		return nil
	case !e.platform.sharedDisks:
		return []Finding{problem(CheckNotServed, object, "%s needs a file share, and Berth serves disks only", modes[at]).
			fix("use ReadWriteOnce, or an NFS volume")}
	case volumeMode == nil || *volumeMode != corev1.PersistentVolumeBlock:
		return []Finding{problem(CheckNotServed, object, "%s would mount one file system on several nodes", modes[at]).
			fix("use ReadWriteOnce, or volumeMode Block on a shared disk")}
	}
	return nil
}

// handleFindings knows the volumes that carry the driver's name but are no disk that it serves.
func handleFindings(object, handle string) []Finding {
	switch {
	case strings.HasPrefix(strings.ToLower(handle), "file:"):
		return []Finding{problem(CheckNotServed, object, "it is a vSAN file share, and Berth serves disks only").
			fix("mount the share as an NFS volume, or keep the official driver and install Berth under another driverName")}
	case strings.Contains(handle, "://"):
		return []Finding{unmanagedFinding(object)}
	}
	return nil
}

// unmanagedFinding leaves out the disk's URL, which may hold a token.
func unmanagedFinding(object string) Finding {
	return problem(CheckNotServed, object, "it is an unmanaged disk, a VHD in a storage account, and Berth serves managed disks only").
		fix("convert it with az disk create --source, and make a PersistentVolume for the new disk")
}

// nearest returns the name that takes the fewest edits to reach.
func nearest(written string, names []string) string {
	return slices.MinFunc(names, func(a, b string) int {
		return levenshtein.ComputeDistance(written, a) - levenshtein.ComputeDistance(written, b)
	})
}
