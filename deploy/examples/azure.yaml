# A disk in the zone of the pod that first uses it.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: berth
provisioner: disk.csi.azure.com
parameters:
  skuName: StandardSSD_LRS
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
---
# A disk that can follow its pod to any zone.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: berth-zrs
provisioner: disk.csi.azure.com
parameters:
  skuName: StandardSSD_ZRS
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
---
# Set a claim's volumeAttributesClassName to this to change its disk's SKU, which happens
# once no pod uses it. Needs Kubernetes 1.34.
apiVersion: storage.k8s.io/v1
kind: VolumeAttributesClass
metadata:
  name: berth-premium
driverName: disk.csi.azure.com
parameters:
  skuName: Premium_LRS
---
# Needs the snapshot CRDs.
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: berth
driver: disk.csi.azure.com
deletionPolicy: Delete
