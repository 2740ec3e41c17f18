cloud: $CLOUD
image: $BERTH_IMAGE
imagePullPolicy: Never
storageCapacity: $STORAGE_CAPACITY
failover: {enabled: true}

controller:
  # There is no pod network.
  hostNetwork: true
  extraVolumes: [{name: ca, hostPath: {path: $CA_FILE, type: File}}]
  extraVolumeMounts: [{name: ca, mountPath: $CA_FILE, readOnly: true}]

node:
  # Each node has its own VM behind these.
  hostRoot: $VM_ROOT
  metadataURL: "$METADATA_URL"
  maxUnavailable: 2
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: $NO_PLUGIN_LABEL, operator: DoesNotExist}]}]

attacher: {stockImage: "localhost/csi-attacher:test"}
provisioner:
  image: localhost/csi-provisioner:test
  extraArgs: &quick [--feature-gates=ReleaseLeaderElectionOnExit=true, --retry-interval-max=2s]
resizer: {image: "localhost/csi-resizer:test", extraArgs: *quick}
snapshotter: {image: "localhost/csi-snapshotter:test", extraArgs: *quick}
