# A thin disk on the datastore with most room that the pod's node can reach.
# To choose, add the parameter storagepolicyname or datastoreurl.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: berth
provisioner: csi.vsphere.vmware.com
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
---
# Set a claim's volumeAttributesClassName to this to change its disk's storage policy,
# which must exist in vCenter. Needs Kubernetes 1.34.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: berth-premium
driverName: csi.vsphere.vmware.com
parameters:
  storagepolicyname: Gold
---
# Needs the snapshot CRDs.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: berth
driver: csi.vsphere.vmware.com
deletionPolicy: Delete
